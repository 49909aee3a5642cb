"""wake erase."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click

from wake_collector.errors import WakeError
from wake_gateway.cli.options import config_option, json_option
from wake_gateway.cli.output import print_json, say
from wake_gateway.cli.progress import ProgressDisplay
from wake_gateway.display import first_few, plain

if TYPE_CHECKING:
    from wake_collector.erasure.request import EraseAnswer
    from wake_collector.erasure.survey import Plan
    from wake_gateway.runtime.erasing import Left

MAX_SHOWN = 10
MAX_REASON_CHARACTERS = 500


@click.command()
@click.argument("names", metavar="[EVENT]...", nargs=-1)
@click.option("--agent", metavar="NAME", help="This agent and its sub-agents, with the messages to and from them.")
@click.option("--subject", metavar="SUB", help="Calls that were made for this subject.")
@click.option("--search", "text", metavar="TEXT", help="Every payload that holds this text, in any case.")
@click.option("--reason", default="", help="Why. It is signed into the log, and can never be erased.")
@click.option("-y", "--yes", is_flag=True, help="Don't ask first.")
@json_option
@config_option
def erase(
    names: tuple[str, ...],
    agent: str | None,
    subject: str | None,
    text: str | None,
    reason: str,
    yes: bool,
    as_json: bool,
    config_path: str | None,
) -> None:
    """Remove payloads from the log, the index and the spool, for good.

    The events stay, and the log still verifies. What can't be erased is listed, and the exit status is then 1.
    """
    from wake_collector.erasure.selection import Selection
    from wake_collector.provenance.index import Index
    from wake_gateway.config.file import load_config
    from wake_gateway.runtime.erasing import Erasing

    _check(names, {"--agent": agent, "--subject": subject, "--search": text}, reason)
    config, progress, answer = load_config(config_path), ProgressDisplay(), None
    index = Index(config.home, config.log.location(config.home), progress)
    indexes = frozenset(index.event(name).index for name in names)
    selection = Selection(indexes, (agent or "").strip(), (subject or "").strip(), text or "")
    with Erasing(config, selection, progress) as erasing:
        plan, left = erasing.plan()
        has_work = bool(plan.events or plan.files)
        if has_work and not (as_json and yes):
            say("\n".join(_preview(plan)), error=as_json)
        if has_work and not yes:
            say("\n".join([*_shared(plan), *_left(left, "This would leave")]), error=as_json)
            if not sys.stdin.isatty():
                if as_json:
                    print_json(_report(plan, None, left))
                raise WakeError("nothing was erased: there is no terminal to ask on. Add --yes to erase without asking")
            if not click.confirm("Erase them? This can't be undone", err=True):
                raise WakeError("nothing was erased")
        answer, left = erasing.carry_out(plan, reason) if has_work else (None, left + erasing.scrub_index())
    if as_json:
        print_json(_report(plan, answer, left))
    else:
        lines = [_outcome(plan, answer), *_shared(plan), *_left(left, "Not erased:")]
        if (plan.events or plan.already_erased) and not text:
            lines.append(
                "Other events may repeat the same words. `wake erase --search TEXT` finds every one that does."
            )
        if answer and (url := config.collector.forward_url):
            lines.append(f"Wake can't erase the copies that it forwarded to {url}.")
        say("\n".join(lines))
    if left:
        sys.exit(1)


def _check(names: Sequence[str], options: dict[str, str | None], reason: str) -> None:
    from wake_collector.erasure.search import MAX_TEXT_CHARACTERS, TextSearch, is_blank

    given = {name: value for name, value in options.items() if value is not None}
    if len(given) + bool(names) != 1:
        raise click.UsageError("give events, or exactly one of --agent, --subject and --search")
    for name, value in (given | ({"--reason": reason} if reason.strip() else {})).items():
        limit = MAX_REASON_CHARACTERS if name == "--reason" else MAX_TEXT_CHARACTERS
        if is_blank(value) or len(value) > limit or value != value.encode(errors="replace").decode():
            raise click.UsageError(f"{name} must be text that is not blank, of at most {limit:,} characters")
    if (text := given.get("--search")) and TextSearch(text, lambda _: None).is_in(reason.encode()):
        raise click.UsageError("--reason holds the text to erase, and a reason stays in the log for good")


def _preview(plan: "Plan") -> Iterator[str]:
    from wake_gateway.config.values import format_time

    yield f"To erase: the payloads of {_count(len(plan.events), 'event')}."
    for each in plan.events[:MAX_SHOWN]:
        # What an agent chose must not start a line of its own.
        label = plain(f"{each.id[:8]}  {each.kind}  {each.agent}")
        yield f"  @{each.index}  {format_time(each.received_ns / 1e9)}  {label}"
    if rest := Counter(each.agent for each in plan.events[MAX_SHOWN:]):
        agents = _some([f"{count:,} of {agent!r}" for agent, count in rest.most_common()])
        yield f"  and {rest.total():,} more: {agents}"
    orphans = f" No logged event needs {len(plan.orphans):,} of them now." * bool(plan.orphans)
    yield f"To delete: {_count(len(plan.files), 'file')} of {sum(plan.files.values()):,} bytes.{orphans}"


def _outcome(plan: "Plan", answer: "EraseAnswer | None") -> str:
    if answer is None:
        before = f" {_count(plan.already_erased, 'event')} had been erased before." * bool(plan.already_erased)
        return f"Nothing was erased: no payload that can be erased matches.{before}"
    return (
        f"Erased the payloads of {_count(answer.events, 'event')}, and deleted {_count(answer.files, 'file')} of "
        f"{answer.bytes:,} bytes. The erasure event is {_some(answer.erasures)}."
    )


def _shared(plan: "Plan") -> Iterator[str]:
    if plan.shared_files:
        yield (
            f"Some of their text stays: {_count(plan.shared_files, 'file')} that they share with "
            f"{_count(len(plan.sharers), 'other event')} ({_some([f'@{each}' for each in plan.sharers])}). "
            "To remove it, erase those events too. --json lists them all."
        )


def _left(left: Sequence["Left"], heading: str) -> Iterator[str]:
    return (f"{heading} {each.what}.\n  {len(each.items):,}: {_some(each.items)}" for each in left)


def _report(plan: "Plan", answer: "EraseAnswer | None", left: Sequence["Left"]) -> dict[str, object]:
    return {
        "selected": plan.events,
        "already_erased": plan.already_erased,
        "erased": answer.events if answer else 0,
        "deleted_files": answer.files if answer else 0,
        "deleted_bytes": answer.bytes if answer else 0,
        "erasure_events": answer.erasures if answer else [],
        "shared_files": plan.shared_files,
        "shared_with": [f"@{each}" for each in plan.sharers],
        "left": left,
    }


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _some(items: Sequence[str]) -> str:
    return first_few(items, MAX_SHOWN)
