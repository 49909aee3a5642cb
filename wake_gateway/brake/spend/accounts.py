"""Takes calls' charges from accounts. A busy account is drawn on in blocks, so that few calls need the store.

The store counts a block as used before any call has it, so neither replicas nor a crash can pass a limit.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from wake_gateway.bounded import BoundedDict
from wake_gateway.brake.spend.ledger import BLOCK_SECONDS, Block, Entry, Ledger
from wake_gateway.brake.spend.limits import Account, Charge, Shortfall
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.state.store import Store

WATCHED_ACCOUNTS = 10_000

type Settled = Sequence[tuple[Entry, int]]


class Accounts:
    """The ledger, and the blocks that this gateway holds. Use it on the event loop."""

    def __init__(self, store: Store, warn: Callable[[str, StateError], None]) -> None:
        self._store, self._warn = store, warn
        self._ledger = Ledger(store.databases["wake_counts"])
        self._blocks: dict[Account, Block] = {}
        self._asked_at = BoundedDict[Account, float](WATCHED_ACCOUNTS)
        self._refilling: set[Account] = set()
        self._settling: set[Future[None]] = set()

    def draw(self, charges: Sequence[Charge], now: float) -> list[Entry] | None:
        """Takes all the charges from blocks, or none."""
        entries: list[Entry] = []
        for charge in charges:
            block, amount = self._blocks.get(charge.account), charge.amount + charge.spare
            if block is None or block.free < amount or now >= block.until:
                self.settle([(entry, 0) for entry in entries])
                return None
            block.free -= amount
            if charge.is_final:
                block.spent += amount
            entries.append(Entry(charge.account, amount, block.row, None if charge.is_final else block.open_row))
        return entries

    async def take(self, charges: Sequence[Charge], now: float) -> list[Entry] | Shortfall:
        """Takes all the charges, or none. Raises StateError."""
        lacking = [charge for charge in charges if not self._covers(charge, now)]
        drawn, taken = self.draw([charge for charge in charges if charge not in lacking], now) or [], None
        try:
            taken = await self._from_store(lacking, now) if lacking else []
            # Nothing is refused for room that this gateway holds itself.
            while isinstance(taken, Shortfall) and (block := self._blocks.pop(taken.account, None)):
                await self._store.query(self._ledger.settle, [block.settlement()])
                taken = await self._from_store(lacking, now)
        finally:
            if not isinstance(taken, list):
                self.settle([(entry, 0) for entry in drawn])
        return taken if isinstance(taken, Shortfall) else drawn + taken

    def settle(self, settled: Settled) -> None:
        """Puts each amount in the place of what its entry reserved."""
        stored = []
        for entry, amount in settled:
            block, unused = self._blocks.get(entry.account), entry.amount - amount
            if block is not None and unused < 0:
                # The call used more than it reserved, so the block's room may be gone.
                self._close(block)
            elif (
                block is not None
                and block.free + unused <= block.size
                and entry.row == block.row
                and entry.open_row in (None, block.open_row)
            ):
                block.free += unused
                block.spent += amount if entry.open_row else -unused
                continue
            stored.append((entry, amount))
        if stored:
            self._settle_soon(stored)

    async def give_back(self) -> None:
        """Returns every block, and finishes the settlements under way. Raises StateError."""
        if settling := self._settling.copy():
            await asyncio.wait([asyncio.wrap_future(each) for each in settling])
        blocks, self._blocks = self._blocks, {}
        if blocks:
            await self._store.query(self._ledger.settle, [block.settlement() for block in blocks.values()])

    def close_blocks(self) -> None:
        for block in list(self._blocks.values()):
            self._close(block)

    def forget(self) -> None:
        """Forfeits every block, since the state may no longer be the one that counted them."""
        self._blocks = {}

    async def sweep(self, now: float) -> None:
        await self._store.run_background(self._ledger.sweep, now)

    def _covers(self, charge: Charge, now: float) -> bool:
        block = self._blocks.get(charge.account)
        return block is not None and block.free >= charge.amount + charge.spare and now < block.until

    async def _from_store(self, charges: Sequence[Charge], now: float) -> list[Entry] | Shortfall:
        busy = set()
        # An operator reads a charter's counts, so those are always exact.
        for account in (charge.account for charge in charges if charge.account.charter_row is None):
            if now - self._asked_at.get(account, 0) < 2 * BLOCK_SECONDS and account not in self._refilling:
                busy.add(account)
            self._asked_at.put(account, now)
        self._refilling |= busy
        try:
            taken = await self._store.query(self._ledger.reserve, charges, now, busy)
        finally:
            self._refilling -= busy
        if isinstance(taken, Shortfall):
            return taken
        entries, blocks = taken
        for block in blocks:
            if earlier := self._blocks.get(block.account):
                self._close(earlier)
            self._blocks[block.account] = block
            asyncio.get_running_loop().call_later(block.until - now, self._close, block)
        return entries

    def _close(self, block: Block) -> None:
        if self._blocks.get(block.account) is block:
            del self._blocks[block.account]
            self._settle_soon([block.settlement()])

    def _settle_soon(self, settled: Settled) -> None:
        if (write := self._store.submit_write(self._write, settled)) is not None:
            self._settling.add(write)
            write.add_done_callback(self._settling.discard)

    def _write(self, settled: Settled) -> None:
        try:
            self._ledger.settle(settled)
        except StateError as error:
            self._warn("Wake could not settle a call, so all that it reserved stays counted", error)
