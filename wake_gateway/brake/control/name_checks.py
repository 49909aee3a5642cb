"""Checks the names that an operator gives against the agents and tokens that are known."""

import difflib
from collections.abc import Sequence

from wake.schema.names import lineage, names_under, names_under_any, outermost
from wake_collector.errors import WakeError
from wake_gateway.brake.brake import Brake
from wake_gateway.brake.control.results import ChangeResult
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.state.runtime import Namespace

NAMES_TO_COMPARE = 2000


async def unknown_among(brake: Brake, names: Sequence[str]) -> dict[str, str]:
    """Each name that is under no listed or seen agent, with a sentence that offers the nearest names."""
    unlisted = [name for name in names if not brake.agents.knows(name)]
    if not unlisted:
        return {}
    await brake.agents.save()
    known = brake.agents.names()

    def read() -> dict[str, str]:
        # A user can be halted too, and an agent may be known to its SDK alone.
        others = set(brake.agents.stored(Namespace.NAMES, map(outermost, unlisted)))
        others.update(outermost(agent) for process in brake.processes.present() for agent in process.agents)
        candidates = {each.lower(): each for each in [*known[:NAMES_TO_COMPARE], *sorted(others)[:NAMES_TO_COMPARE]]}
        return {name: _unknown(name, candidates) for name in unlisted if outermost(name) not in others}

    return await brake.store.run_priority(read)


def _unknown(name: str, candidates: dict[str, str]) -> str:
    holder = outermost(name)
    near = [candidates[each] + name[len(holder) :] for each in difflib.get_close_matches(holder.lower(), candidates)]
    advice = f"Did you mean {' or '.join(near)}?" if near else "`wake agents` shows who has."
    return f"no agent named {name} is listed or has called. {advice}"


async def require_known(brake: Brake, names: Sequence[str]) -> None:
    if unknown := await unknown_among(brake, names):
        raise WakeError(f"{' '.join(unknown.values())} Nothing was changed. To use the name as it is, add --force.")


async def unknown_in_rules(brake: Brake) -> list[str]:
    """Warnings about unknown names. They are no errors, since a rule may name a user, or an agent yet to call."""
    rules = brake.replica.snapshot.rules.written
    named = [(rule.title, name) for rule in rules for name in (*(rule.callers or ()), *(rule.receivers or ()))]
    try:
        unknown = await unknown_among(brake, [name for _, name in named if not name.endswith("*")])
    except StateError:
        return []
    return [f"{rule}: {unknown[name]}" for rule, name in named if name in unknown]


async def unseen_tokens(brake: Brake, tokens: Sequence[str], outcome: ChangeResult) -> list[str]:
    """Only warns, since a stolen token is best halted before its first use, and replicas save their callers late."""
    if not tokens or (len(tokens) == 1 and outcome.cut):
        return []
    await brake.agents.save()
    seen = set(await brake.store.run_priority(brake.agents.stored, Namespace.TOKENS, tokens))
    outcome.unseen += [token for token in tokens if token not in seen]
    return [
        f"No call with the token {token} is known. If its id is mistyped, this halt doesn't stop it."
        for token in tokens
        if token not in seen
    ]


async def out_of_reach(brake: Brake, names: Sequence[str], outcome: ChangeResult) -> list[str]:
    """Says of each halted sub-agent that has no credentials of its own that the gateway can't stop it."""
    children = [name for name in names if len(lineage(name)) > 1]
    if not children:
        return []
    await brake.agents.save()
    family = names_under_any(children)
    seen = set(await brake.store.run_priority(brake.agents.stored, Namespace.NAMES, family))
    # Another replica may not have saved a caller yet.
    seen |= names_under_any(group.caller for group in outcome.cuts)
    notes = []
    for name in (each for each in children if each not in seen):
        if name not in outcome.unseen:
            outcome.unseen.append(name)
        parents = sorted(names_under(name)[1:], key=len, reverse=True)
        parent = next((each for each in parents if each in seen), parents[-1])
        hosts = [each for each in outcome.processes if each.confirmed and set(each.agents) & {name, *parents}]
        inside = (
            "The SDK stops it from inside, while the agent's code is sound" if hosts else "No SDK process has this halt"
        )
        notes.append(
            f"{name} has never called with credentials of its own. The gateway alone can't stop calls that it makes "
            f"with {parent}'s. {inside}. To be sure: wake halt {parent}"
        )
        notes += await brake.store.run_priority(_spelling_hints, brake, name)
    return notes


def _spelling_hints(brake: Brake, name: str) -> list[str]:
    # Instances all look alike, and one that is like another is no typo.
    if "#" in name:
        return []
    start = f"{outermost(name)}/"
    relatives = [each for each in brake.agents.stored(Namespace.NAMES) if each.startswith(start) and "#" not in each]
    relatives = [each for each in relatives[-NAMES_TO_COMPARE:] if each not in names_under(name)]
    near = difflib.get_close_matches(name[len(start) :], [each[len(start) :] for each in relatives], 1, 0.75)
    return [f"Did you mean {start}{each}? It has called, and this halt doesn't cover it." for each in near]
