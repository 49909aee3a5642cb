import secrets

import pytest

from tests.support import providers
from tests.support.model_calls import ask, last_call, may_pay, streamed, usage_of

SEARCH = [{"type": "web_search"}]


@pytest.fixture
def name():
    return f"resp_{secrets.token_hex(8)}"


def response(name, status="completed", searches=False):
    whole = providers.responses("Pay them.", {}, searches)[0] | {"id": name, "status": status}
    whole["output"][0]["id"] = f"msg_{name}"
    return whole if status == "completed" else whole | {"output": [], "usage": None}


def uses_of(name):
    return [
        ("GET", f"/responses/{name}", b""),
        ("GET", f"/openai/v1/responses/{name}?stream=true", b""),
        ("DELETE", f"/responses/{name}", b""),
        ("POST", f"/responses/{name}/cancel", b""),
        ("GET", f"/responses/{name}/input_items", b""),
        ("POST", "/responses", {"previous_response_id": name}),
        ("POST", "/responses/compact", {"previous_response_id": name}),
        ("POST", "/responses/input_tokens", {"previous_response_id": name}),
        ("POST", "/responses", {"input": [{"type": "item_reference", "id": f"msg_{name}"}], "store": False}),
        ("POST", "/responses", {"input": [{"id": f"msg_{name}"}]}),
    ]


def causes(rig, agent, uses):
    return {rig.request(agent, method, f"/model/llm{path}", body).hang_up().cause for method, path, body in uses}


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_response_is_for_its_owner_alone(rig, agent, name, stream):
    events = [{"type": "response.completed", "response": response(name)}]
    streamed(rig, agent, "responses", events) if stream else ask(rig, agent, "responses").reply(response(name))

    assert [use for use in uses_of(name) if causes(rig, "fleet/other", [use]) != {"not-owner"}] == []
    assert causes(rig, agent, uses_of(name)) == causes(rig, f"{agent}/helper", uses_of(name)) == {None}


def test_a_conversation_is_for_its_owner_alone_and_brings_its_origins(rig, agent, name):
    uses = [
        ("GET", f"/conversations/{name}/items", b""),
        ("POST", f"/conversations/{name}/items", {"items": []}),
        ("DELETE", f"/conversations/{name}", b""),
        ("POST", "/responses", {"conversation": {"id": name}}),
    ]
    rig.post(agent, "/model/llm/conversations", {}).reply({"object": "conversation", "id": name})
    assert (causes(rig, "fleet/other", uses), causes(rig, agent, uses)) == ({"not-owner"}, {None})

    ask(rig, agent, "responses", conversation=name).reply(response("r1", searches=True))
    ask(rig, agent, "responses", conversation=name).reply(response("r2"))

    assert last_call(rig).origins == ["tool:web_search"]


def test_anthropics_threads_and_containers_are_for_their_owner_alone(rig, agent, name):
    reply = {"type": "message", "id": name, "container": {"id": name}}
    uses = [
        ("POST", "/messages", {"thread": {"previous_message_id": name}}),
        ("POST", "/messages", {"container": name}),
    ]

    ask(rig, agent, "messages", thread={"type": "create"}).reply(reply)

    assert (causes(rig, "fleet/other", uses), causes(rig, agent, uses)) == ({"not-owner"}, {None})


def test_what_a_background_response_may_have_read_enters_with_the_call_that_continues_it(rig, agent, name):
    ask(rig, agent, "responses", background=True, tools=SEARCH).reply(response(name, "queued"))
    assert may_pay(rig, agent)
    rig.restart()

    ask(rig, agent, "responses", previous_response_id=name).reply(response("next"))

    assert (last_call(rig).origins, may_pay(rig, agent)) == (["tool:web_search"], False)


@pytest.mark.parametrize("searches", [False, True])
def test_a_background_response_is_counted_once_and_gives_the_origins_that_it_shows(rig, agent, name, searches):
    ask(rig, agent, "responses", background=True, tools=SEARCH).reply(response(name, "queued"))

    for status in ("in_progress", "completed", "completed"):
        rig.get(agent, f"/model/llm/responses/{name}").reply(response(name, status, searches))
    ask(rig, agent, "responses", previous_response_id=name).reply(response("next"))

    began, *looks, later = rig.events("model_call")
    assert list(map(usage_of, [began, *looks])) == [{}, {}, {"input": 11, "output": 5}, {}]
    assert [(each.parents, each["gen_ai.response.id"]) for each in looks] == [([began.id], name)] * 3
    assert (later.origins, may_pay(rig, agent)) == (["tool:web_search"] * searches, not searches)


def test_a_halt_cancels_the_background_responses_that_still_run(rig, agent, name):
    for each in (name, "ended"):
        rig.post(agent, "/model/llm/responses?api-version=1", {"background": True}).reply(response(each, "queued"))
    rig.get(agent, "/model/llm/responses/ended").reply(response("ended"))

    rig.halt(agent)

    assert [(each.method, each.target) for each in rig.around.own_requests] == [
        ("POST", f"/v1/responses/{name}/cancel?api-version=1")
    ]
    assert rig.events("denied")[-1].payload["asked_to_cancel"] == name


@pytest.mark.parametrize(("count", "status"), [(4096, None), (4097, 400)])
def test_a_request_may_name_thousands_of_stored_items(rig, agent, name, count, status):
    items = [{"type": "item_reference", "id": f"{name}_{number}"} for number in range(count)]

    assert ask(rig, agent, "responses", input=items).hang_up().status == status


def test_a_lookup_gets_the_origins_of_what_its_path_names_whatever_its_body_names(rig, agent, name):
    ask(rig, agent, "responses").reply(response(name, searches=True))
    ask(rig, agent, "responses").reply(response(f"{name}_clean"))

    rig.post(agent, f"/model/llm/responses/{name}/cancel", {"previous_response_id": f"{name}_clean"}).reply(
        response(name)
    )
    assert last_call(rig).origins == ["tool:web_search"]

    ask(rig, agent, "responses", previous_response_id=name).reply(response("next"))
    assert last_call(rig).origins == ["tool:web_search"]
