"""What a sandbox sees of the machine's files, and how those that Wake relies on stay out of the agent's hands."""
