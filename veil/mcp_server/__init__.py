"""`veil mcp`: Veil's agents as tools for other agents, by the Model Context Protocol."""
