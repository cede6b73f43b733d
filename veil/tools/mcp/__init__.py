"""Veil as a client of MCP servers. All but `prompts` import `mcp`, which is slow: they wait for a server."""
