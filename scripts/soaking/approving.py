"""Answers requests for approval, through each replica in turn."""

import itertools
import json
import time
from contextlib import suppress

from scripts.soaking.evidence import REPLICAS, Answer
from wake_collector.errors import WakeError

POLL_SECONDS = 0.25
ACTIONS = ("approve", "deny", "approve", None)
"""By a ticket's number. None leaves its request to expire."""


def answer_requests(fleet, stop):
    """It approves a ticket at most once, even if the command failed, since that may have been stored all the same."""
    approved, turns = set(), itertools.cycle(range(REPLICAS))
    while not stop.wait(POLL_SECONDS):
        control = fleet.controls[replica := next(turns)]
        with suppress(WakeError):
            for request in control.call("approvals"):
                ticket = json.loads(request["arguments"])["ticket"]
                if action := "deny" if ticket in approved else ACTIONS[ticket % len(ACTIONS)]:
                    if action == "approve":
                        approved.add(ticket)
                    answer = Answer(request["id"], ticket, action, replica, time.time_ns())
                    fleet.evidence.answers.append(answer)
                    control.call(action, id=answer.id)
                    answer.confirmed_ns = time.time_ns()
