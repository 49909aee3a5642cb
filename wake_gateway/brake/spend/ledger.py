"""Keeps the accounts of limits in the store's table of counts. Its methods block, and raise StateError.

An account's rows share a `serial` that is a hash of its name, far above any charter's. A row's `key` starts with the
time at which it stops counting, and ends in "used" or, for the part that calls in progress have reserved, "open".
"""

import math
from collections.abc import Container, Iterable, Sequence
from typing import Any

import msgspec

from wake_collector.errors import WakeError
from wake_gateway.brake.spend.limits import Account, Charge, Shortfall
from wake_gateway.brake.state.database import Database, SqlConnection
from wake_gateway.brake.state.runtime import digest

SLOTS = 60
"""A period slides in this many steps, and an amount counts for up to one step longer than the period."""
OPEN_SECONDS = 600
"""A reservation that is older is taken for a crashed gateway's. It still counts, but no call waits for it."""
BLOCK_SECONDS = 2
"""The longest that a gateway keeps a block. Calls wait longer than this for room."""
BLOCK_SHARE = 1000
"""A block is at most this many times smaller than the account's room, which bounds what a crash forfeits."""

_FIRST_SERIAL = 1 << 62
_LOCK = "0"
_ADD = (
    "INSERT INTO wake_counts VALUES (?, ?, ?) "
    "ON CONFLICT (serial, key) DO UPDATE SET used = wake_counts.used + excluded.used"
)
_ADJUST = "UPDATE wake_counts SET used = used + ? WHERE serial = ? AND key = ?"


class Entry(msgspec.Struct, frozen=True, gc=False):
    """An amount that was taken from an account, and the rows that hold it."""

    account: Account
    amount: int
    row: tuple[int, str]
    open_row: tuple[int, str] | None


class Block(msgspec.Struct, gc=False):
    """An amount that the store counts as used and open already, and that this gateway hands to calls `until` then."""

    account: Account
    size: int
    row: tuple[int, str]
    open_row: tuple[int, str]
    until: float
    free: int
    spent: int = 0
    """What calls have used for good, though the store still has it as open."""

    def settlement(self) -> tuple[Entry, int]:
        """What gives the rest back. Calls that are still in progress settle their own parts."""
        return Entry(self.account, self.free + self.spent, self.row, self.open_row), self.spent


class _NoRoom(WakeError):
    """Rolls back a transaction."""


class Ledger:
    """Takes amounts from accounts, all or none, and corrects them later."""

    def __init__(self, database: Database[Any]) -> None:
        self._database = database

    def reserve(
        self, charges: Iterable[Charge], now: float, busy: Container[Account] = ()
    ) -> tuple[list[Entry], list[Block]] | Shortfall:
        """It also takes a block from each `busy` account that has plenty of room."""
        entries, blocks = list[Entry](), list[Block]()
        try:
            with self._database.transaction() as connection:
                # Replicas take accounts in one order, so that they can't deadlock.
                for charge in sorted(charges, key=lambda each: each.account.name):
                    if isinstance(taken := _take(connection, charge, now, charge.account in busy), Shortfall):
                        shortfall = taken
                        raise _NoRoom
                    entries.append(taken[0])
                    blocks += filter(None, taken[1:])
        except _NoRoom:
            return shortfall
        return entries, blocks

    def settle(self, settled: Sequence[tuple[Entry, int]]) -> None:
        """Puts each amount in the place of what its entry reserved. Like `reserve`, it goes by the accounts' names."""
        with self._database.transaction() as connection:
            for entry, amount in sorted(settled, key=lambda each: each[0].account.name):
                connection.execute(_ADJUST, (amount - entry.amount, *entry.row))
                if entry.open_row:
                    connection.execute(_ADJUST, (-entry.amount, *entry.open_row))

    def sweep(self, now: float) -> None:
        """Row by row, since a statement that held several could deadlock with a call."""
        sql = "SELECT serial, key FROM wake_counts WHERE serial >= ? AND key < ?"
        for row in self._database.read(sql, _FIRST_SERIAL, _key(now)):
            self._database.write("DELETE FROM wake_counts WHERE serial = ? AND key = ?", *row)


def _take(
    connection: SqlConnection, charge: Charge, now: float, is_busy: bool
) -> tuple[Entry, Block | None] | Shortfall:
    account = charge.account
    serial = _FIRST_SERIAL | int.from_bytes(digest(account.name)[:8]) >> 2
    # Writing this row makes every other replica wait with this account until the transaction ends.
    connection.execute(_ADD, (serial, _LOCK, 0))
    sql = "SELECT key, used FROM wake_counts WHERE serial = ? AND key > ? ORDER BY key"
    rows = connection.execute(sql, (serial, _key(now))).fetchall()
    slots = [(key, amount) for key, amount in rows if key.endswith("used")]
    if row := account.charter_row:
        counted = connection.execute("SELECT used FROM wake_counts WHERE serial = ? AND key = ?", row).fetchall()
        used = counted[0][0] if counted else 0
    else:
        row = serial, f"{_key(counted_until(now, account.per))} used"
        used = sum(amount for _, amount in slots)
    if (excess := used + charge.amount - account.allowed) > 0:
        reserved = min(sum(amount for key, amount in rows if key.endswith("open")), used)
        ends = ((int(key.split()[0]) / 1000, amount) for key, amount in slots)
        return Shortfall(account, charge.amount, used, room_at(ends, excess), excess <= reserved)
    amount = charge.amount + min(charge.spare, -excess)
    lasts = 2 * BLOCK_SECONDS if charge.is_final else OPEN_SECONDS
    open_row, block = (serial, f"{_key(counted_until(now, lasts))} open"), None
    ahead = (account.allowed - used - amount) // BLOCK_SHARE if is_busy else 0
    if ahead > amount:
        # A call that came after the slot's end would count for less than the period.
        block = Block(account, ahead, row, open_row, min(now + BLOCK_SECONDS, _slot_end(now, account.per)), ahead)
    ahead = block.size if block else 0
    connection.execute(_ADD, (*row, amount + ahead))
    if opened := ahead if charge.is_final else amount + ahead:
        connection.execute(_ADD, (*open_row, opened))
    return Entry(account, amount, row, None if charge.is_final else open_row), block


def room_at(slots: Iterable[tuple[float, int]], excess: int) -> float | None:
    """When `excess` has left the period. Each slot is the time at which an amount leaves, the earliest first."""
    for until, amount in slots:
        if (excess := excess - amount) <= 0:
            return until
    return None


def counted_until(now: float, period: float) -> float:
    return _slot_end(now, period) + period


def _slot_end(now: float, period: float) -> float:
    step = period / SLOTS
    return (math.floor(now / step) + 1) * step


def _key(moment: float) -> str:
    return f"{math.ceil(moment * 1000):015d}"
