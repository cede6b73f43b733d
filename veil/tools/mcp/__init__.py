"""Veil as a client of MCP servers. Importing these modules imports `mcp`, so it waits for a server."""
