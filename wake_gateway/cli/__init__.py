"""The wake command: one file per group of commands."""
