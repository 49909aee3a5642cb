"""Which limits apply to a request, and what their refusals say."""

import math
from collections import Counter
from collections.abc import Sequence

import msgspec

from wake.schema.names import outermost
from wake_gateway.brake.policy.charters import CompiledCharter
from wake_gateway.brake.policy.selector import CallNames, SelectionCache, Selector, SelectorIndex, chosen
from wake_gateway.brake.policy.verdict import Call, Denial
from wake_gateway.config.policies.spend import LimitSettings, Unit
from wake_gateway.config.values import format_time


class Account(msgspec.Struct, frozen=True, cache_hash=True):
    """One count: a limit's for one name over a sliding period, or a charter's budget of tokens or dollars."""

    name: str
    """Tells it from every other, in the store."""
    cause: str
    unit: Unit
    allowed: int
    per: float = 0
    """In seconds. Zero for a charter's budget, which never refills."""
    charter_row: tuple[int, str] | None = None
    terms: str = ""
    """What it allows to whom, in words."""

    def denial(self, why: str, **details: object) -> Denial:
        kind, _, name = self.cause.partition(":")
        details = {kind: name, **details} | ({"why": "budget", "detail": why} if self.charter_row else {})
        return Denial((self.cause,), f"Wake refused this call under the {kind} {name}, {self.terms}: {why}", details)


class Charge(msgspec.Struct, frozen=True):
    """What a call needs of an account. If there is room, up to `spare` more is reserved."""

    account: Account
    amount: int
    spare: int = 0
    is_final: bool = False
    """Whether the amount is known already, so that nothing is settled later."""


class Shortfall(msgspec.Struct, frozen=True):
    """An account has no room for an amount."""

    account: Account
    wanted: int
    used: int
    room_at: float | None
    """When enough has left the period. None if that never happens."""
    may_clear: bool
    """Whether calls in progress, which mostly use less than they reserved, could make room."""

    def denial(self) -> Denial:
        account, unit = self.account, self.account.unit
        why = f"it has used {unit.describe(self.used)}"
        if unit is not Unit.CALLS:
            why += f", and this call could use {unit.describe(self.wanted)}"
        if self.may_clear:
            why += ". Calls in progress have reserved some of that, so try again when they have ended"
        elif unit is not Unit.CALLS and self.used < account.allowed:
            why += ". A call with a lower cap on its output tokens, or a shorter input, may fit"
        if self.room_at is None:
            return account.denial(f"{why}." if self.may_clear else f"{why}. Do not retry it unchanged.")
        when = format_time(math.ceil(self.room_at))
        advice = "at the latest" if self.may_clear else "and not before"
        return account.denial(f"{why}. There is room for it again at {when}, {advice}.", room_at=when)


class Limits:
    """The limits of one configuration, indexed."""

    def __init__(self, limits: Sequence[LimitSettings]) -> None:
        self._counted = [(limit, name) for limit in limits for name in dict.fromkeys(limit.callers or (None,))]
        self._selectors = SelectorIndex(
            [
                Selector((name,) if name else None, limit.receivers, limit.routes, limit.tools, limit.path_prefixes)
                for limit, name in self._counted
            ]
        )
        self.local_patterns = self._selectors.local_patterns
        self._selected = SelectionCache(self._select)
        self._alone = SelectionCache(lambda call: self._count([call]))

    def accounts(self, calls: Sequence[Call], *, is_model_call: bool) -> dict[Account, int]:
        """The accounts that a request draws on, each with the number of calls that it counts as there."""
        if is_model_call:
            return dict.fromkeys(self.model_accounts(calls), 1)
        return {charge.account: charge.amount for charge in self.charges(calls)}

    def charges(self, calls: Sequence[Call]) -> Sequence[Charge]:
        """What a request uses, unless it is a call to a model."""
        return self._alone.of(calls[0]) if len(calls) == 1 else self._count(calls)

    def model_accounts(self, calls: Sequence[Call]) -> Sequence[Account]:
        """A request that is judged under several names is still one call."""
        if len(calls) == 1:
            return self._selected.of(calls[0])
        return list({account: None for call in calls for account in self._selected.of(call)})

    def _count(self, calls: Sequence[Call]) -> Sequence[Charge]:
        counts = Counter[Account]()
        for call in calls:
            if (call.tool is not None or call.is_message) and not call.continues:
                for account in self._selected.of(call):
                    if account.unit is Unit.CALLS:
                        counts[account] += not call.incidental
        return [Charge(account, max(count, 1), is_final=True) for account, count in counts.items()]

    def _select(self, call: Call) -> Sequence[Account]:
        selected = chosen(self._selectors.matching_all(CallNames.of(call)), self._counted)
        return [_account(limit, name or outermost(call.caller.name)) for limit, name in selected]


def charter_accounts(charter: CompiledCharter) -> list[Account]:
    accounts = []
    for unit, counter in charter.model_budgets:
        row, terms = (counter.serial, counter.key), f"whose budget is {unit.describe(counter.limit)}"
        accounts.append(Account(f"charter {row}", charter.id, unit, counter.limit, 0, row, terms))
    return accounts


def _account(limit: LimitSettings, name: str) -> Account:
    unit, amount = limit.unit, limit.amount
    terms = f"which allows {name} {unit.describe(amount)} in {limit.per}"
    return Account(f"limit {limit.id} {unit} {name}", f"limit:{limit.id}", unit, amount, limit.per.seconds, None, terms)
