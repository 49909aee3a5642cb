"""How long work reports its progress."""

from collections.abc import Callable

type Progress = Callable[[str, int, int], None]
"""Takes the name of a stage, how much of it is done, and its total."""
