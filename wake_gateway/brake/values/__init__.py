"""Follows content through agents, and judges a call by where its values came from. docs/values.md has the rules."""
