"""The collector: it checks and signs events, keeps the log, and answers questions about it."""
