"""Commands that put an MCP client behind Wake."""
