"""MCP servers that the gateway runs itself, and speaks to on their standard input and output."""
