"""Lists these views' endpoints for the server."""

from collections.abc import Awaitable, Callable
from typing import Any

from wake_collector.console.sources import Sources
from wake_collector.console.views.approvals import ApprovalsApi
from wake_collector.console.views.conversation import ConversationApi
from wake_collector.console.views.rules import RulesApi
from wake_collector.console.views.usage import UsageApi
from wake_collector.provenance.index import Index

type Endpoints = list[Callable[[Any], Awaitable[object]]]


def endpoints(sources: Sources, index: Index) -> tuple[Endpoints, Endpoints]:
    """Those to GET, and those to POST."""
    inbox, rules = ApprovalsApi(sources, index), RulesApi(sources, index)
    usage, talk = UsageApi(sources, index), ConversationApi(index)
    queries: Endpoints = [inbox.approvals, inbox.request, usage.usage, usage.usage_csv]
    queries += [rules.policies, rules.firings, rules.trial, rules.fired, rules.tools, talk.conversation, talk.verdicts]
    return queries, [inbox.passage, inbox.approve, inbox.deny, rules.approve_tool]
