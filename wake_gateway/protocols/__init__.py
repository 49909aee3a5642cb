"""MCP, A2A and model APIs: bytes in, calls out. Nothing here does I/O."""
