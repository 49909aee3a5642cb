"""The index of the log, the edges derived from it, and the questions that it answers."""
