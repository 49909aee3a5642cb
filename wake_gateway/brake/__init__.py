"""Halts, flow rules, charters and quarantines, their state, and the ports that serve them."""
