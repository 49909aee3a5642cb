"""Asks the brake whether a call may go, holds one that a rule asks a person about, and records a refusal."""
