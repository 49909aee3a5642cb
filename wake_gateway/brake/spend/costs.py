"""What a model call is charged: its worst case before it is sent, and what it used afterwards. It does no I/O."""

from collections.abc import Iterable, Sequence
from time import time

from msgspec.structs import replace

from wake_collector.content.models.usage import Usage
from wake_gateway.brake.policy.verdict import Call, Denial
from wake_gateway.brake.spend.demands import Demand, EstimatedUsage, by_model
from wake_gateway.brake.spend.known_inputs import Conversation, KnownInputs, Turn
from wake_gateway.brake.spend.limits import Account, Charge
from wake_gateway.brake.spend.prices import MAX_MODEL_LENGTH, Prices
from wake_gateway.config.policies.spend import Unit

UNSEEN_INPUT_TOKENS = 200_000
"""Reserved, as far as there is room, for input that a provider adds to a request."""
MAX_SETTLED = 10**16
"""Whatever a provider claims, sums must fit the store's integers."""
LONG_INPUT_TOKENS = 4096
LARGE_SHARE = 100
"""A long context is worth a closer bound when this many calls like it wouldn't fit in the limit."""


def conversation_of(call: Call, demand: Demand, charges: Sequence[Charge]) -> Conversation | None:
    """None unless earlier turns may lower the charges. Fallbacks' counts are sums, and Ollama's leave out its cache."""
    if demand.input < LONG_INPUT_TOKENS or demand.context is None or demand.fallbacks or demand.provider == "ollama":
        return None
    is_large = any(not charge.is_final and charge.amount * LARGE_SHARE > charge.account.allowed for charge in charges)
    return Conversation(f"{call.caller.name} {call.path}", demand.context) if is_large else None


def lowered(
    charges: Sequence[Charge], demand: Demand, prices: Prices, conversation: Conversation, known: KnownInputs
) -> list[Charge]:
    closer = replace(demand, input=min(demand.input, conversation.most_input(known) or demand.input))
    found = (worst_case(charge.account, closer, prices) for charge in charges)
    return [new if isinstance(new, Charge) else old for new, old in zip(found, charges, strict=True)]


def learn(known: KnownInputs, turn: Turn, usage: Usage | None) -> None:
    if usage and usage.input and not isinstance(usage, EstimatedUsage):
        known.put(turn, usage.input)


def cost_of(usage: Usage, unit: Unit, demand: Demand, prices: Prices, when: float) -> int | None:
    """In tokens or nanodollars. None if a model has no price."""
    if unit is Unit.TOKENS or not (usage.input or usage.output):
        return usage.input + usage.output
    total = 0
    for model, used in by_model(usage):
        # Where the reply names no model with a price, it may have been the dearest.
        cost = _dearest([(model, None)], used, demand, prices, when) if model else -1
        if cost < 0 and (cost := _dearest(demand.attempts, used, demand, prices, when)) < 0:
            return None
        total += cost
    return min(total, MAX_SETTLED)


def _dearest(attempts: Iterable[tuple[str, object]], used: Usage, demand: Demand, prices: Prices, when: float) -> int:
    """-1 if none of the models has a price."""
    cost = -1
    for model, _ in attempts:
        if rates := prices.rates(demand.provider, model, used.input, when):
            cost = max(cost, rates.cost(used))
    return cost


def worst_case(account: Account, demand: Demand, prices: Prices) -> Charge | Denial:
    if account.unit is Unit.CALLS:
        return Charge(account, 1, is_final=True)
    if isinstance(least := _worst_amount(account, demand, demand.input, prices), Denial):
        return least
    if not demand.has_unseen_input:
        return Charge(account, least)
    most = _worst_amount(account, demand, demand.input + UNSEEN_INPUT_TOKENS, prices)
    return most if isinstance(most, Denial) else Charge(account, least, max(most - least, 0))


def _worst_amount(account: Account, demand: Demand, tokens: int, prices: Prices) -> int | Denial:
    """Each model that is tried may use its whole cap before it declines. Refuses one that lacks a price it needs."""
    amount = 0
    for model, cap in demand.attempts:
        output = min((prices.max_output(model) if cap is None else cap) * demand.replies, MAX_SETTLED)
        if account.unit is Unit.TOKENS:
            amount += tokens + output
        elif rates := prices.rates(demand.provider, model, tokens, time()):
            amount += rates.worst_cost(Usage(tokens, output))
        elif demand.model and not model:
            return account.denial("a fallback that the provider chooses has no price. Name each one.", unpriced="")
        else:
            return _unpriced(account, model)
    return amount


def _unpriced(account: Account, model: str) -> Denial:
    name = model[:MAX_MODEL_LENGTH]
    why = f"the model {name!r} has no price" if name else "the request names no model, so it has no price"
    return account.denial(f"{why}. Use another model, or ask the operator to add it to [prices].", unpriced=name)
