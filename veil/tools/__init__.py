"""The tools that Veil offers to agents, one module per family."""
