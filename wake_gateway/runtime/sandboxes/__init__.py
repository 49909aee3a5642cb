"""The gateway's side of `wake run`."""
