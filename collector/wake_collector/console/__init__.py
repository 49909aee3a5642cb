"""The operator's console: a page on loopback that reads the log and works the brake."""
