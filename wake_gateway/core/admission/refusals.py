"""What is said and recorded when Wake ends an exchange itself: for an error, a refusal or a cut."""

import logging
from collections.abc import Callable

from wake_collector.errors import WakeError
from wake_gateway.core import metrics
from wake_gateway.core.gateway import Gateway
from wake_gateway.core.handlers.base import ProtocolHandler
from wake_gateway.core.handlers.denials import denied_event
from wake_gateway.core.limits.shares import NoRoom, Share
from wake_gateway.protocols.codings import CodingError
from wake_gateway.protocols.http import Problem, Refused

logger = logging.getLogger("wake")

_FAULT = Problem(500, "Wake refused this call, because of a fault in the gateway. Its operator's log has the cause.")


def problem_for(error: Exception, *, was_sent: bool) -> Problem:
    """What the caller is told. A fault of the gateway's own is logged, and its cause kept from the caller."""
    if isinstance(error, NoRoom) and was_sent:
        return error.after_sending
    if isinstance(error, Refused):
        return error.problem
    if isinstance(error, CodingError):
        return Problem(502, f"Wake can't pass this reply on: {error}.")
    if isinstance(error, WakeError):
        return Problem(503, f"Wake stopped this call: {error}.")
    metrics.FAULTS.inc()
    logger.error("Wake ended a call because of a fault of its own.", exc_info=error)
    return _FAULT


def record_denial(
    gateway: Gateway, handler: ProtocolHandler, share: Share, problem: Problem, cut: Callable[[], None] | None
) -> None:
    """`cut` ends the call's own record, and is given if the call had been sent."""
    context, is_cut = handler.context, cut is not None
    metrics.count_denial(problem.causes[0], is_cut=is_cut)
    if not is_cut:
        metrics.count_request(context.route, "refused")
        if gateway.breakers.counts_refusals and problem.status == 403:
            gateway.breakers.refused(handler.calls(), problem.causes[0])
        if not share.may_log_refusal():
            gateway.refusals.add(context, problem)
            return
    try:
        try:
            denied = handler.denied_calls()
        finally:
            if cut is not None:
                cut()
        events = [denied_event(context, each, problem, is_cut=is_cut) for each in denied]
    except Exception:
        gateway.sink.lose("unloggable", 1)
        raise
    # A batch's refusal is one for each of its calls.
    for place, event in enumerate(events):
        if is_cut or not place or share.may_log_refusal():
            gateway.applier.apply((event,))
        else:
            gateway.refusals.add(context, problem)
