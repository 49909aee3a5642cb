"""Some clients run `Bash` when a model asks for `bash`, so a rule on one spelling covers the others."""

from collections.abc import Collection

from msgspec.structs import replace

from wake_gateway.brake.policy.verdict import Call


def in_each_spelling(call: Call, patterns: Collection[str]) -> list[Call]:
    """The call, and then the same call under each name in `patterns` that differs from its own only in case."""
    tool = call.tool or ""
    others = () if tool in patterns else sorted(each for each in patterns if each.casefold() == tool.casefold())
    return [call, *(replace(call, tool=each, incidental=True) for each in others)]
