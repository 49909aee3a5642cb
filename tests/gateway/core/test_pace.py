import asyncio
from time import perf_counter

import pytest

from wake_gateway.core.pace import MAX_WAITING_BYTES, Pace


@pytest.mark.anyio
async def test_bodies_that_wait_their_turn_take_up_room_until_it_comes():
    pace = Pace()
    pace.note(perf_counter() + 1)
    await pace.wait(MAX_WAITING_BYTES)
    assert pace.has_room(MAX_WAITING_BYTES)

    pace._resting_until = perf_counter() + 3600
    waiting = asyncio.create_task(pace.wait(MAX_WAITING_BYTES))
    await asyncio.sleep(0)
    assert not pace.has_room(1)

    waiting.cancel()
    await asyncio.gather(waiting, return_exceptions=True)
    assert pace.has_room(1)
