"""Links between two agents with no gateway between them."""

import pytest
from a2a.helpers import new_text_message

from tests.support.intake import Intake, Served
from tests.support.peers import ask, peer
from wake import Recorder
from wake import a2a as wake_a2a

pytestmark = pytest.mark.anyio

ANSWER = "The supplier was founded in 1921."


@pytest.mark.parametrize("as_task", [False, True])
@pytest.mark.parametrize("streaming", [False, True])
async def test_the_receiver_joins_the_trace_and_the_sender_descends_from_its_reply(as_task, streaming):
    async def research(question):
        with researcher.model_call("small", question) as call:
            call.output = ANSWER
        return ANSWER

    with Intake() as intake, peer(research, as_task=as_task, streaming=streaming) as url:
        support, researcher = Recorder("support", intake.url), Recorder("researcher", intake.url)
        with support.run():
            with support.tool_call("ask") as call:
                call.output = await ask(url, "Who is the supplier?", direct=True)
            support.model_call("small", f"Given that {call.output}").end()
        sent, worked, read = intake.events(support, researcher)
    assert sent.trace_id == worked.trace_id == read.trace_id
    assert (sent.parents, worked.parents, read.parents) == (set(), {sent.id}, {sent.id, worked.id})


def test_a_message_keeps_its_own_metadata_and_has_no_link_outside_a_run():
    message = new_text_message("Hello")
    message.metadata.update({"mine": 1, "dev.wake/parents": ["old"]})
    assert "traceparent" not in wake_a2a.link(message).metadata
    with Intake() as intake:
        recorder = Recorder("support", intake.url)
        with recorder.run():
            assert set(wake_a2a.link(message).metadata) == {"mine", "traceparent"}
        assert recorder.flush(90)


async def test_a_token_file_is_read_for_each_request_and_never_follows_a_redirect(tmp_path, monkeypatch):
    class Door(Served):
        def answer(self, request, _body):
            seen.append(request.headers["authorization"])
            return (307, b"", {"location": other.url}) if request.path == "/away" else (200, {})

    seen, file = [], tmp_path / "token"
    monkeypatch.setenv("WAKE_TOKEN", "for-the-collector")
    with Door() as door, Door() as other:
        async with wake_a2a.http_client(token_file=file, follow_redirects=True, trust_env=False) as http:
            for token, path in (("first\n", "/"), ("second\n", "/away")):
                file.write_text(token)
                await http.get(door.url + path)
        async with wake_a2a.http_client(trust_env=False) as http:
            await http.get(door.url)
    assert seen == ["Bearer first", "Bearer second", None, None]
