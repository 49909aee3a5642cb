"""The [flow] and [state] tables."""

from wake_gateway.config.values import Duration, Name, Section


class FlowRule(Section, frozen=True):
    id: Name
    callers: tuple[Name, ...] = ()
    receivers: tuple[Name, ...] = ()
    routes: tuple[Name, ...] = ()
    tools: tuple[Name, ...] = ()
    path_prefixes: tuple[Name, ...] = ()
    forbid_origins: tuple[Name, ...] = ()
    allow_origins: tuple[Name, ...] | None = None
    report_only: bool = False


class FlowSettings(Section, frozen=True):
    window: Duration = Duration("15m")
    rules: tuple[FlowRule, ...] = ()


class StateSettings(Section, frozen=True):
    url: str | None = None
