"""The verdict on a request's calls. It reads no store and no clock, so it also works without a gateway."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from wake_gateway.brake.policy.flow import TRUNCATED_CHAIN, Origin
from wake_gateway.brake.policy.rules import Firing, RuleSet, denial_for, reason_for
from wake_gateway.brake.policy.selector import chosen
from wake_gateway.brake.policy.snapshot import PolicySnapshot
from wake_gateway.brake.policy.verdict import ALLOWED, Ask, Call, Judgement, Verdict
from wake_gateway.identity.caller import Caller

_UNSEEN = Judgement(problem="Wake can't see the values that it would be given")

type Judgements = Mapping[int, Mapping[int, Judgement]]
"""By the position of a call, and then by the place of a flow rule."""


def evaluate(
    calls: Sequence[Call],
    snapshot: PolicySnapshot,
    origins: Mapping[Caller, Collection[Origin]],
    now: float,
    judgements: Judgements | None = None,
) -> Verdict:
    """Checks halts, rules, flow rules and charters, in that order. A refusal by any beats a rule that asks.

    A caller that is not in `origins` has none. `judgements` has what `rules_to_judge` asks for.
    """
    matches = []
    for position, call in enumerate(calls):
        if (match := snapshot.match(call)).halted:
            return Verdict(match.halted, position)
        matches.append((position, call, match))
    fired: list[tuple[int, Firing]] = []
    for position, call, match in matches:
        for rule in match.call_rules:
            if firing := rule.fire(call, _origins_before(call, origins) if match.reads_origins else ()):
                fired.append((position, firing))
    for position, call, match in matches:
        if match.rules and (held := _origins_before(call, origins)):
            judged = judgements.get(position, {}) if judgements else {}
            fired += [(position, each) for each in _flow_firings(snapshot.rules, match.rules, call, held, judged)]
    verdict = _verdict_on(fired) if fired else ALLOWED
    for position, _, match in () if verdict.denial else matches:
        if match.charters and (denial := match.charter_denial(now)):
            return Verdict(denial, position, verdict.reported)
    return verdict


def rules_to_judge(call: Call, snapshot: PolicySnapshot, origins: Mapping[Caller, Collection[Origin]]) -> int:
    """The flow rules whose verdict on a call depends on where its values came from."""
    selected = snapshot.match(call).rules & snapshot.flow.judging_values
    if not selected or call.is_run_by_provider or not _has_values(call):
        return 0
    return _violated(snapshot.rules, selected, _origins_before(call, origins))


def _has_values(call: Call) -> bool:
    """A handshake, a listing and a call to a model have none."""
    return call.is_message or call.tool is not None


def _origins_before(call: Call, origins: Mapping[Caller, Collection[Origin]]) -> Collection[Origin]:
    held = (TRUNCATED_CHAIN,) if call.caller.chain_truncated else origins.get(call.caller, ())
    return {*held, *call.follows} if call.follows else held


def _violated(rules: RuleSet, selected: int, origins: Collection[Origin]) -> int:
    violated, violated_by = 0, rules.flow.violated_by
    for origin in origins:
        violated |= violated_by(origin) & selected
    return violated


def _flow_firings(
    rules: RuleSet, selected: int, call: Call, origins: Collection[Origin], judged: Mapping[int, Judgement]
) -> Iterator[Firing]:
    flow, violated = rules.flow, _violated(rules, selected, origins)
    for place, judgement in judged.items():
        if not (judgement.values or judgement.problem):
            violated &= ~(1 << place)
    if not _has_values(call):
        violated &= ~flow.judging_values
    for place in chosen(violated, range(len(flow.rules))):
        if (firing := rules.flow_rules[place].fire(call, origins)) is None:
            continue
        if flow.judging_values >> place & 1:
            judgement = judged.get(place, _UNSEEN)
            firing = firing._replace(values=judgement.values)
            if judgement.problem:
                firing = (
                    firing._replace(ambiguity=judgement.problem)
                    if judgement.is_ambiguous
                    else firing._replace(failure=judgement.problem)
                )
        yield firing._replace(origins=sorted(origin for origin in origins if flow.violated_by(origin) >> place & 1))


def _verdict_on(fired: Sequence[tuple[int, Firing]]) -> Verdict:
    reported = tuple(firing.cause for _, firing in fired if firing.rule.report_only)
    enforced = [(position, firing) for position, firing in fired if not firing.rule.report_only]
    if refusing := [(position, firing) for position, firing in enforced if not firing.asks]:
        first = refusing[0][0]
        return Verdict(denial_for([firing for position, firing in refusing if position == first]), first, reported)
    asked = tuple(Ask(position, firing.cause, reason_for(firing), firing.values) for position, firing in enforced)
    return Verdict(reported=reported, asked=asked)
