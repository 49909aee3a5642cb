"""Which of several events that fit equally well is the source, when anything tells them apart."""

from collections.abc import Callable, Sequence

import msgspec

from wake_collector.provenance.derive.steps import GatewayStep

# The latest of several is taken only when the one before it is this many times as old.
CLEAR_LEAD = 6
# Differences in age below this are noise.
JITTER_NS = 2_000_000
# Sources that said different things compete until the earlier one is at least this old.
COMPETING_NS = 60_000_000_000
MAX_LEADS = 3
IDENTICAL = "identical calls"


class Choice(msgspec.Struct, frozen=True):
    """The chosen source, and why. When it isn't `sure`, the sources are only leads: possible edges."""

    sources: Sequence[GatewayStep] = ()
    sure: bool = True
    reason: str = ""


def choose(step: GatewayStep, candidates: Sequence[GatewayStep], *, alike: bool) -> Choice:
    """`alike` says that the candidates are repeats of one call, with one result."""
    if len(candidates) < 2:
        return Choice(candidates)
    if traced := [each for each in candidates if each.trace == step.trace]:
        return Choice([min(traced, key=lambda each: abs(each.age_ns(step)))], reason="same trace")
    candidates = _preferring(candidates, lambda each: each.receiver == step.actor)
    candidates = _preferring(candidates, lambda each: each.token == step.token and each.actor == step.actor)
    nearest, *others = sorted(candidates, key=lambda each: abs(each.age_ns(step)))
    if not others:
        return Choice([nearest], reason="same caller")
    needed = CLEAR_LEAD * max(abs(nearest.age_ns(step)), JITTER_NS)
    if abs(others[0].age_ns(step)) > (needed if alike else max(needed, COMPETING_NS)):
        return Choice([nearest], reason="by far the latest")
    return Choice([nearest, *others], sure=False, reason=one_of(len(candidates), alike=alike))


def one_of(count: int, *, alike: bool = False) -> str:
    return f"one of {count} {IDENTICAL if alike else 'that fit'}"


def _preferring(candidates: Sequence[GatewayStep], fits: Callable[[GatewayStep], bool]) -> Sequence[GatewayStep]:
    return [each for each in candidates if fits(each)] or candidates
