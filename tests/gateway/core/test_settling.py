"""The end of a call under a limit."""

import pytest

from tests.support.rig import ROUTES, Rig
from tests.support.spending import CHAT, chunk, limit, reply, request
from wake_gateway.brake.spend import meter

ENDINGS = {
    "answered": lambda rig, talk: talk.reply(reply(10, 5)),
    "abandoned": lambda rig, talk: talk.begin().event(chunk("word")).hang_up(),
    "cut": lambda rig, talk: talk.begin().event(chunk("word")) and rig.halt("support"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_fault_in_settling_a_limit_loses_no_event(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(meter._Reserved, "settle", lambda *_: 1 / 0)
    with Rig(tmp_path, ROUTES + limit("tokens = 9000")) as rig:
        ENDINGS[ending](rig, rig.post("support", CHAT, request(stream=ending != "answered")))

        [call] = rig.events("model_call")
        assert call.payload["output"]["choices"]
        assert len(rig.events("denied")) == (ending == "cut")
        assert not rig.around.lost
        assert "ZeroDivisionError" in rig.around.faults.pop()
