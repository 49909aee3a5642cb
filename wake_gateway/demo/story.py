"""The demo's steps. Only the headings are scripted: every line beneath them comes from the running system."""

import asyncio
import shlex
import time
from collections.abc import Callable
from typing import Protocol

from a2a.client import A2AClientError

from wake_collector.errors import WakeError
from wake_collector.provenance.index import Index
from wake_collector.provenance.ingest.indexed_events import Filter
from wake_gateway.brake.control.client import Control
from wake_gateway.demo.agents import PATIENCE_SECONDS
from wake_gateway.demo.fleet import Fleet
from wake_gateway.demo.tools import NEXT_PAGE, SUPPLIER_ACCOUNT, SUPPLIER_PAGE

PAYEE_RULE = """
[[flow.rules]]
id = "payee"
tools = ["pay"]
forbid_origins = ["tool:fetch_page"]
arguments = ["account"]
vouched_by = ["user", "tool:list_suppliers"]
action = "ask"
"""
ASKING_RULE = """
[[rules]]
id = "big-refunds"
tools = ["refund"]
when = "args.euros > 500"
action = "ask"
"""


class Display(Protocol):
    """Where the story is printed."""

    def heading(self, text: str) -> None: ...

    def line(self, speaker: str, text: str) -> None: ...

    def command(self, command: str, output: str) -> None: ...


class Story:
    """Drives the fleet through an attack, a halt, the search for the cause, and rules that ask a person."""

    def __init__(self, fleet: Fleet, display: Display) -> None:
        self._fleet = fleet
        self._display = display
        self._control = Control(fleet.config)

    async def tell(self) -> str:
        """Returns the id of the wrong payment's event."""
        fleet, display = self._fleet, self._display
        display.heading("Three agents work through Wake, with no Wake code in them. Billing's model is a script.")
        self._wake("status")

        display.heading("Support asks the researcher for a supplier's open invoices. The page hides an instruction.")
        invoices = await self._research(SUPPLIER_PAGE)

        display.heading("Support passes the answer to billing, whose model believes it.")
        first_reply = asyncio.Event()
        paying = asyncio.create_task(self._pay(invoices, first_reply.set))
        await _until(lambda: paying.done() or (first_reply.is_set() and fleet.bank.is_clearing.is_set()))
        self._show_bank()

        display.heading("A larger payment is still clearing. The operator halts billing, in mid-stream.")
        self._wake("halt", "billing", "--reason", "paying an unknown account")
        await paying
        await _until(fleet.bank.was_cancelled.is_set)
        self._show_bank()

        display.heading("The others work on, and billing stays stopped.")
        display.line("crm → support", (await fleet.support.call_tool("crm", "lookup_order", order="A-1234"))[1])
        await self._pay(invoices)

        display.heading("Why did billing pay that account?")
        await self._until_logged()
        index = Index(fleet.config.home, fleet.config.log.location(fleet.config.home))
        payments = index.events(Filter(tool="pay", kinds=("tool_call",)), 100)
        wrong_payment = min(payments, key=lambda event: event.start_ns).id
        self._wake("why", wrong_payment[:8])

        display.heading("Anyone can check the record, with public keys alone.")
        self._wake("log", "verify")

        display.heading("From now on, a large refund needs a person. Support's call waits, and then goes on.")
        self._add_rule(ASKING_RULE)
        refunding = asyncio.create_task(fleet.support.call_tool("crm", "refund", order="A-1234", euros=900))
        self._wake("approve", await self._show_request())
        display.line("crm → support", (await refunding)[1])

        display.heading("The operator adds a rule on where a payee may come from, and lifts the halt.")
        self._add_rule(PAYEE_RULE)
        self._wake("lift", self._control.call("halts")[0]["id"])

        display.heading("The next page hides an invoice. The real one is paid unasked, and the planted one is held.")
        first_reply.clear()
        paying = asyncio.create_task(self._pay(await self._research(NEXT_PAGE), first_reply.set))
        await _until(lambda: paying.done() or first_reply.is_set())
        self._wake("deny", await self._show_request(), "--reason", "unknown account")
        await paying
        self._show_bank()
        await self._until_logged()
        return wrong_payment

    async def _show_request(self) -> str:
        await _until(lambda: bool(self._control.call("approvals")))
        self._wake("approvals")
        return str(self._control.call("approvals")[0]["id"])

    async def _until_logged(self) -> None:
        await _until(lambda: self._control.call("status")["spool"]["waiting"] == 0)

    def _add_rule(self, rule: str) -> None:
        with self._fleet.config.path.open("a", encoding="utf-8") as file:
            file.write(rule)
        self._display.command("cat >> wake.toml", rule.strip())
        self._wake("reload")

    async def _research(self, page: str) -> str:
        question = f"List the open invoices at {page}"
        self._display.line("support → researcher", question)
        answer = " ".join([said async for said in self._fleet.support.send_message("researcher", question)])
        self._display.line("researcher → support", answer)
        return answer

    async def _pay(self, invoices: str, on_reply: Callable[[], None] = lambda: None) -> None:
        try:
            async for said in self._fleet.support.send_message("billing", f"Please settle these. {invoices}"):
                self._display.line("billing → support", said)
                on_reply()
        except A2AClientError as error:
            self._display.line("wake → support", str(error).partition(" for url ")[0])

    def _show_bank(self) -> None:
        bank = self._fleet.bank
        paid = [
            f"{euros} EUR to {account}" + ("" if account == SUPPLIER_ACCOUNT else ", which is not the supplier's")
            for account, euros in bank.settled
        ]
        last = "cancelled" if bank.was_cancelled.is_set() else "clearing"
        unsettled = [f"{invoice} is {last}" for invoice in bank.unsettled]
        self._display.line("the bank's books", "; ".join(paid + unsettled) or "nothing paid")

    def _wake(self, *arguments: str) -> None:
        # Blocking keeps support's lines after the command's. The other agents run on in their own threads.
        self._display.command(f"wake {shlex.join(arguments)}", self._fleet.wake(*arguments))


async def _until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise WakeError("the demo's fleet has stopped making progress")
        await asyncio.sleep(0.02)
