"""What a person is told of a value that made a rule fire. The command line imports this, so it stays light."""

import msgspec


class JudgedValue(msgspec.Struct, frozen=True):
    """A value in a call that nobody vouches for, and where it came from."""

    argument: str
    """A top-level name or a dotted path."""
    value: str
    origin: str | None
    """Such as `tool:fetch_page`. None if it is in nothing that the agent was given."""
    event: str | None
    """The id of the event whose result held it."""
    reason: str
    """One sentence, with no full stop."""
