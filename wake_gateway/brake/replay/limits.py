"""Counts logged calls against [[limits]], as the gateway would have had they come one after another."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

from wake.schema import events
from wake_collector.content.models.api import Use
from wake_collector.content.models.registry import USUAL_API, Endpoint
from wake_collector.content.models.usage import Usage
from wake_collector.provenance.ingest.indexed_events import IndexedEvent
from wake_gateway.bounded import BoundedDict
from wake_gateway.brake.policy.verdict import Call, Denial
from wake_gateway.brake.replay.calls import APIS_BY_NAME, NotKept
from wake_gateway.brake.spend import costs, demands
from wake_gateway.brake.spend.known_inputs import MAX_KNOWN_TURNS, KnownInputs
from wake_gateway.brake.spend.ledger import counted_until, room_at
from wake_gateway.brake.spend.limits import Account, Charge, Limits, Shortfall
from wake_gateway.brake.spend.prices import Prices
from wake_gateway.config.file import Settings
from wake_gateway.config.policies.spend import Unit
from wake_gateway.protocols import models
from wake_gateway.protocols.contexts import ModelContext
from wake_gateway.protocols.http import Unreadable

_USES = {"chat": Use.CHAT, "completions": Use.COMPLETION, "embeddings": Use.EMBEDDING}


class TriedLimits:
    """The counts that limits would have held. Give it the calls that the rules let through, in the log's order."""

    def __init__(self, settings: Settings, with_arguments: Callable[[IndexedEvent, Call], Call]) -> None:
        self._limits, self._prices = Limits(settings.limits), Prices(settings.prices)
        self.local_patterns = self._limits.local_patterns
        self.lookback_ns = int(max((counted_until(0, it.per.seconds) for it in settings.limits), default=0) * 1e9)
        """How long a call counts, at most."""
        self._with_arguments = with_arguments
        self._known: KnownInputs = BoundedDict(MAX_KNOWN_TURNS)
        self._used = defaultdict[Account, Counter[float]](Counter)
        """By when it stops counting."""

    def denial(self, event: IndexedEvent, calls: Sequence[Call]) -> Denial | None:
        """Counts the calls, unless it refuses them."""
        now, call = event.start_ns / 1e9, calls[0]
        if call.is_local or (endpoint := _endpoint_of(event, call)) is None:
            counted = self._limits.charges(calls)
            return self._take(counted, [charge.amount for charge in counted], now)
        accounts, usage = self._limits.model_accounts(calls), demands.usage_in(event.attributes)
        is_priced = any(account.unit is not Unit.CALLS for account in accounts)
        demand = self._demand(event, call, endpoint) if is_priced else None
        # Where the log lacks the request, what the call used stands for its worst case.
        used = usage or Usage()
        demand = demand or demands.Demand(endpoint.provider, call.model or "", used.input, used.output)
        charges = list[Charge]()
        for account in accounts:
            if isinstance(charge := costs.worst_case(account, demand, self._prices), Denial):
                return charge
            charges.append(charge)
        if conversation := costs.conversation_of(call, demand, charges):
            charges = costs.lowered(charges, demand, self._prices, conversation, self._known)
        amounts = [self._amount(charge, demand, used, event) for charge in charges]
        if (denial := self._take(charges, amounts, now)) is None and conversation:
            costs.learn(self._known, conversation.turn, usage)
        return denial

    def _demand(self, event: IndexedEvent, call: Call, endpoint: Endpoint) -> demands.Demand | None:
        with suppress(NotKept, Unreadable):
            body = bytes(self._with_arguments(event, call).arguments or b"")
            context = ModelContext.read(body, models.significant_keys(endpoint.api))
            asked = models.read_request(endpoint.api, context.members)[1]
            return demands.of_request(endpoint, call.model, asked, context)
        return None

    def _amount(self, charge: Charge, demand: demands.Demand, usage: Usage, event: IndexedEvent) -> int:
        """A call that failed, or was refused at the time, used no tokens."""
        if charge.is_final:
            return charge.amount
        cost = costs.cost_of(usage, charge.account.unit, demand, self._prices, event.start_ns / 1e9)
        return charge.amount if cost is None else cost

    def _take(self, charges: Sequence[Charge], amounts: Sequence[int], now: float) -> Denial | None:
        for charge in sorted(charges, key=lambda each: each.account.name):
            slots = self._used[charge.account]
            for ended in [until for until in slots if until <= now]:
                del slots[ended]
            if (excess := (used := slots.total()) + charge.amount - charge.account.allowed) > 0:
                return Shortfall(
                    charge.account, charge.amount, used, room_at(sorted(slots.items()), excess), False
                ).denial()
        for charge, amount in zip(charges, amounts, strict=True):
            self._used[charge.account][counted_until(now, charge.account.per)] += amount
        return None


def _endpoint_of(event: IndexedEvent, call: Call) -> Endpoint | None:
    """None unless the event is of a request that may use tokens."""
    if event.kind == events.DENIED:
        steps = call.path.split("/", 3)
        is_model = call.tool is None and steps[1:2] == ["model"] and len(steps) == 4
        found = models.listed_endpoint("POST", "", f"/{steps[3]}") if is_model else None
        return found if found and found.use in demands.COUNTED_USES else None
    if event.kind != events.MODEL_CALL or call.model is None:
        return None
    use = _USES.get(event.text(events.OPERATION).rpartition("/")[2])
    if use is None and events.INPUT_TOKENS not in event.attributes:
        return None
    api = APIS_BY_NAME.get(event.text(events.MODEL_API), USUAL_API)
    return Endpoint(api, use or Use.COMPLETION, "", event.text(events.PROVIDER))
