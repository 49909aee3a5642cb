"""Everything that Wake decides about an exchange, free of I/O. The adapters in `proxy` move the bytes."""
