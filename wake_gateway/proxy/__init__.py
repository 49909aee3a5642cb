"""The adapters between sockets and the core. Only this package imports mitmproxy."""
