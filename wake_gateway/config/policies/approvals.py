"""The [approvals] table."""

from wake_gateway.config.values import Duration, Section

MAX_EXPIRY_DAYS = 30

_USUAL_HOLD = Duration("45s")


class ApprovalSettings(Section, frozen=True):
    """How long a call waits for a person, and how long its request and the answer stand."""

    hold: Duration = _USUAL_HOLD
    expires: Duration = Duration("1h")

    def __post_init__(self) -> None:
        if self.expires.seconds > MAX_EXPIRY_DAYS * 86400:
            raise ValueError(f"expires: {self.expires} is longer than {MAX_EXPIRY_DAYS} days")
        if self.hold is not _USUAL_HOLD and self.hold.seconds > self.expires.seconds:
            raise ValueError(f"hold: a call can't wait {self.hold}, since its request expires after {self.expires}")
