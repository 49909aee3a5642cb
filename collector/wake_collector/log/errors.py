"""What can go wrong with a log."""

from wake_collector.errors import WakeError


class LogError(WakeError):
    """The log could not be reached, read or written. That says nothing against its content."""


class LogBusy(LogError):
    """Another writer holds the log. Trying again succeeds once that writer has closed or died."""


class LogDamaged(LogError):
    """What is stored is not what the log's key signed. `file` and `index` say where, when that is known."""

    def __init__(self, message: str, file: str | None = None, index: int | None = None) -> None:
        super().__init__(message)
        self.file = file
        self.index = index
