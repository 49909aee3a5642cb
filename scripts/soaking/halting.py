"""Halts and lifts one agent over and over, through each replica in turn."""

import itertools
import threading
import time

from scripts.soaking.evidence import HOSTED, REPLICAS, TARGET, Halt
from tests.support.ports import wait_for
from wake_collector.errors import WakeError

HOLD_SECONDS = FREE_SECONDS = 0.08
HOSTED_FREE_SECONDS = 3


class Halter:
    def __init__(self, fleet):
        self.shunned = None
        """A replica not to ask."""
        self.lifted = threading.Lock()
        """Whoever holds it knows that the target is free, and that the next change will be a halt."""
        self.lapsed = set()
        """The names of replicas that some halt was confirmed without."""
        self._controls, self._halts = fleet.controls, fleet.evidence.halts
        self._turns = itertools.cycle(range(REPLICAS))

    def halt(self, *agents):
        """None unless it was confirmed."""
        asked_ns = time.time_ns()
        replica, outcome = self._change("halt", agents=agents, force=True, reason="soak")
        if outcome is None:
            return None
        halt = Halt(outcome["id"], list(agents), replica, asked_ns, time.time_ns(), outcome["cut"])
        self._halts.append(halt)
        self.lapsed |= {each["name"] for each in outcome["replicas"] if each["state"] == "lost its lease"}
        return halt

    def repeat(self, stop):
        hosted_at = time.monotonic()
        while not stop.wait(FREE_SECONDS):
            agents = (TARGET, HOSTED) if time.monotonic() > hosted_at + HOSTED_FREE_SECONDS else (TARGET,)
            with self.lifted:
                if halt := self.halt(*agents):
                    time.sleep(HOLD_SECONDS)
                    halt.lift_asked_ns = time.time_ns()
                    replica, outcome = self._change("lift", id=halt.id)
                    halt.lifted_at = replica if outcome else None
                if not halt or halt.lifted_at is None:
                    wait_for(self._lift_leftovers, "the replicas to lift the halts that weren't confirmed")
            if HOSTED in agents:
                hosted_at = time.monotonic()

    def _change(self, method, **params):
        replica = next(each for each in self._turns if each != self.shunned)
        try:
            outcome = self._controls[replica].call(method, **params)
        except WakeError:
            return replica, None
        return replica, outcome if outcome["confirmed"] else None

    def _lift_leftovers(self):
        """A halt that failed may have been stored all the same, or be held in one replica's memory."""
        try:
            for replica, control in enumerate(self._controls):
                for halt in control.call("halts") if replica != self.shunned else ():
                    if TARGET in halt["agents"]:
                        control.call("lift", id=halt["id"])
        except WakeError:
            return False
        return True
