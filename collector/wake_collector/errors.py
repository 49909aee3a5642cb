"""The base of every error that is meant for a person."""


class WakeError(Exception):
    """Its text says what happened and what to do, so the command line shows it without a traceback."""
