"""Turns the MCP servers in a client's file into routes, for `wake import`."""
