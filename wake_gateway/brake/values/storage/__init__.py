"""Where each agent's journal and marks are kept."""
