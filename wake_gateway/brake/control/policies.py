"""The rules, limits and breakers of a configuration, each in the same form."""

import msgspec

from wake_gateway.config.brake import FlowRule, Rule
from wake_gateway.config.file import Settings
from wake_gateway.config.policies.breakers import BreakerSettings
from wake_gateway.config.policies.spend import LimitSettings

_ACTIONS = {"deny": "refuses", "ask": "asks", "halt": "halts", "notify": "notifies"}


class PolicyReport(msgspec.Struct, frozen=True):
    """One rule, flow rule, limit or breaker."""

    id: str
    kind: str
    cause: str
    """What the log calls it."""
    action: str
    report_only: bool
    terms: dict[str, str]
    """Its other settings that are given, each as text."""
    allows: str = ""
    """A limit's amount and period, as its refusals word them."""


def policies_in(settings: Settings) -> list[PolicyReport]:
    rules = (*settings.rules, *settings.flow.rules)
    return [*map(_report, rules), *map(_report, settings.limits), *map(_report, settings.breakers)]


def _report(table: Rule | LimitSettings | BreakerSettings) -> PolicyReport:
    terms = {
        field.name: ", ".join(value) or "none" if isinstance(value, tuple) else str(value)
        for field in msgspec.structs.fields(table)
        if (value := getattr(table, field.name)) != field.default or field.name == "per"
        if field.name not in ("id", "action", "report_only")
    }
    if isinstance(table, Rule):
        kind = "flow rule" if isinstance(table, FlowRule) else "rule"
        return PolicyReport(table.id, kind, f"policy:{table.id}", _ACTIONS[table.action], table.report_only, terms)
    if isinstance(table, LimitSettings):
        allows = f"{table.unit.describe(table.amount)} in {table.per}"
        return PolicyReport(table.id, "limit", f"limit:{table.id}", _ACTIONS["deny"], False, terms, allows)
    return PolicyReport(table.id, "breaker", f"breaker:{table.id}", _ACTIONS[table.action], False, terms)
