"""A small fleet that shows Wake at work."""
