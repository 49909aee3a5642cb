"""Calls become events, which wait in the spool until the collector has them."""
