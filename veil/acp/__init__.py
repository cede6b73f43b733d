"""`veil acp`: Veil as an editor's agent, by the Agent Client Protocol."""
