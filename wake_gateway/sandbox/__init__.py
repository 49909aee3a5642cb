"""`wake run`: a command in a bubblewrap sandbox whose only network is the gateway."""
