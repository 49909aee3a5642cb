"""Asks the brake whether a call may go, and holds one that a rule asks a person about."""
