"""The rules of wake.toml: whether each fires on a call, and what the agent is then told."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

from wake_gateway.brake.policy.arguments import Ambiguous, ArgumentReader, with_nul_texts
from wake_gateway.brake.policy.flow import EVERY, FlowRules, Origin
from wake_gateway.brake.policy.judged import JudgedValue
from wake_gateway.brake.policy.selector import Selector, SelectorIndex
from wake_gateway.brake.policy.verdict import Call, Denial
from wake_gateway.config.brake import FlowRule, Rule
from wake_gateway.config.file import Settings
from wake_gateway.config.policies.conditions import Condition, Undecided, condition_for, whole_text
from wake_gateway.protocols.http import MAX_CAUSES

ORIGINS_IN_MESSAGE = 3

_CUT_AT_NUL = "some servers would end a text at its NUL character"


class Firing(NamedTuple):
    """A rule that fired on a call, and why."""

    rule: Rule
    failure: str | None = None
    """Why its `when` gave no answer."""
    ambiguity: str | None = None
    origins: Sequence[Origin] = ()
    """Those that a flow rule forbids."""
    values: tuple[JudgedValue, ...] = ()

    @property
    def cause(self) -> str:
        return f"policy:{self.rule.id}"

    @property
    def asks(self) -> bool:
        """A person can't tell what ambiguous arguments mean either."""
        return self.rule.action == "ask" and self.ambiguity is None


class CompiledRule:
    """One rule or flow rule, ready to be tried on the calls that it selects."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self._when = when = None if rule.when is None else condition_for(rule.when)
        self.reads = when.reads if when else frozenset()
        self._reader = ArgumentReader(when.optional_keys) if when and "args" in self.reads else None
        self._needs_content = rule.action == "ask" or bool(self.reads & {"args", "model"})
        self._is_about_request = (
            type(rule) is Rule and rule.tools is None and self.reads.isdisjoint(("tool", "origins"))
        )
        self._reads_only_args = self.reads <= {"args"}

    def fire(self, call: Call, origins: Collection[Origin]) -> Firing | None:
        # A handshake, a listing or a poll has no arguments to judge or to show.
        if self._needs_content and call.tool is None and not (call.is_message or call.arguments):
            return None
        if (when := self._when) is None:
            return Firing(self.rule)
        # The model call itself is judged too, and its body is what a rule that names no tool means by `args`.
        if call.is_run_by_provider and self._is_about_request:
            return None
        # A variable that can't be known is left out, so that it matters only if the answer depends on it.
        unknown: list[Exception] = []
        variables = {} if self._reads_only_args else self._variables(call, origins, unknown)
        cut_short = None
        if self._reader is not None:
            try:
                if call.is_run_by_provider:
                    raise Undecided("the model's provider would run the tool, with arguments that Wake can't see")
                text = bytes(call.arguments or b"")
                if when.may_be_costly:
                    when.check_cost(text)
                arguments = self._reader.read(text, when.members)
                if rb"\u0000" in text:
                    cut_short = with_nul_texts(arguments, lambda each: each.partition("\0")[0])
                    arguments = with_nul_texts(arguments, whole_text)
                variables["args"] = arguments
            except (Undecided, Ambiguous) as error:
                unknown.insert(0, error.with_traceback(None))
        try:
            if self._holds_for(when, call, variables):
                return Firing(self.rule)
            # A server written in C reads "/etc/passwd\0.txt" as "/etc/passwd", so that reading must pass too.
            if cut_short is not None and self._holds_for(when, call, variables | {"args": cut_short}):
                return Firing(self.rule, ambiguity=_CUT_AT_NUL)
        except Undecided as error:
            why = unknown[0] if unknown else error
            return Firing(self.rule, ambiguity=str(why)) if isinstance(why, Ambiguous) else Firing(self.rule, str(why))
        return None

    def _holds_for(self, when: Condition, call: Call, variables: dict[str, Any]) -> bool:
        return when.holds(variables) or bool(call.caller.unearned and self._holds_if_earned(when, call, variables))

    def _holds_if_earned(self, when: Condition, call: Call, variables: dict[str, Any]) -> bool:
        """An unearned name may stop a call, but must not exempt one."""
        if self.reads.isdisjoint(("caller", "under")):
            return False
        caller = call.caller
        earned = {"caller": "" if caller.name in caller.unearned else caller.name}
        under = {"under": sorted(caller.under - caller.unearned)} if "under" in variables else {}
        return when.holds(variables | earned | under)

    def _variables(self, call: Call, origins: Collection[Origin], unknown: list[Exception]) -> dict[str, Any]:
        """All but `args`. For each that the rule reads and can't be known, `unknown` gains the reason."""
        caller = call.caller
        variables: dict[str, Any] = {"route": call.route, "caller": caller.name}

        def give(name: str, value: Sequence[str] | None, why_not: str | None) -> None:
            if why_not is None and "\0" in "".join(value or ()):
                why_not = f"{name} holds a NUL character"  # The CEL library would read no further.
            if why_not is None:
                variables[name] = value
            else:
                unknown.append(Undecided(why_not))

        if "tool" in self.reads:
            give("tool", call.tool or "", "the provider may call tools that aren't named" if call.is_any_tool else None)
        if "model" in self.reads:
            give("model", call.model, "the call names no model" if call.model is None else None)
        if "under" in self.reads:
            give("under", sorted(caller.under), "the chain of actors is cut" if caller.chain_truncated else None)
        if "origins" in self.reads:
            give("origins", sorted({name for _, name in origins}), _why_every(origins))
        return variables


class RuleSet:
    """The [[rules]] and [[flow.rules]] of one configuration."""

    def __init__(self, rules: Sequence[Rule] = (), flow_rules: Sequence[FlowRule] = ()) -> None:
        self.written = (*rules, *flow_rules)
        self.call_rules = [CompiledRule(rule) for rule in rules]
        self.flow_rules = [CompiledRule(rule) for rule in flow_rules]
        self.selectors = SelectorIndex([Selector.of(rule) for rule in rules])
        reads_origins = any("origins" in each.reads for each in (*self.call_rules, *self.flow_rules))
        self.flow = FlowRules(flow_rules, watches_all=reads_origins)

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.rules, settings.flow.rules)


def reason_for(firing: Firing) -> str:
    """Names the rule, and says why it fired, with no full stop."""
    rule, reasons = firing.rule, []
    if firing.values:
        reasons += [each.reason for each in firing.values[:ORIGINS_IN_MESSAGE]]
    elif firing.origins:
        names = sorted({name for _, name in firing.origins})
        shown = ", ".join(name[:100] for name in names[:ORIGINS_IN_MESSAGE])
        reasons.append(_why_every(firing.origins) or f"it may not follow content from {shown}")
    if firing.ambiguity:
        reasons.append(f"its arguments are ambiguous, since {firing.ambiguity}")
    if firing.failure:
        reasons.append(f"the rule's condition could not be checked ({firing.failure})")
    text = f"the {rule.title}"
    text += f": {', and '.join(reasons)}" if reasons else ""
    return text + (f"{'.' if reasons else ':'} {rule.message.strip().rstrip('.')}" if rule.message else "")


def denial_for(firings: Sequence[Firing]) -> Denial:
    """Explains the first, and has the causes of all."""
    first = firings[0]
    details: dict[str, Any] = {}
    if every := next((why for why, name in first.origins if name == EVERY), None):
        details = {"origins": [EVERY], "every_origin": every}
    elif first.origins:
        details = {"origins": sorted({name for _, name in first.origins})}
    if values := list(dict.fromkeys(value for each in firings for value in each.values)):
        details["values"] = values
    if why := first.ambiguity or first.failure:
        details["undecided"] = why
        advice = "If the arguments are at fault, correct them and call again. Otherwise tell the user."
    elif every:
        advice = "Do not retry it."
    elif first.origins:
        advice = "Do not retry it or pass it to another agent."
    else:
        advice = "Do not retry it or work around the rule. Tell the user."
    causes = tuple(each.cause for each in firings[:MAX_CAUSES])
    return Denial(causes, f"Wake refused this call under {reason_for(first)}. {advice}", details)


def _why_every(origins: Collection[Origin]) -> str | None:
    reasons = (f"the caller counts as having read everything, because {why}" for why, name in origins if name == EVERY)
    return next(reasons, None)
