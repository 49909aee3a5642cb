"""A model's answer, of some text and one call to `lookup`, in each API's whole and streamed forms."""

import json


def pieces(text, size=3):
    return [text[start : start + size] for start in range(0, len(text), size)]


def chat(text, arguments, searches=False):
    head, usage = (
        {"id": "c-1", "created": 1, "model": "m-1"},
        {"prompt_tokens": 11, "completion_tokens": 5, "total_tokens": 16},
    )
    call = {"id": "call_1", "type": "function", "function": {"name": "lookup", "arguments": json.dumps(arguments)}}
    choice = {
        "index": 0,
        "finish_reason": "tool_calls",
        "message": {"role": "assistant", "content": text, "tool_calls": [call]},
    }
    deltas = [{"role": "assistant", "content": ""}, *({"content": piece} for piece in pieces(text))]
    deltas.append({"tool_calls": [call | {"index": 0, "function": {"name": "lookup", "arguments": ""}}]})
    deltas += [
        {"tool_calls": [{"index": 0, "function": {"arguments": piece}}]} for piece in pieces(json.dumps(arguments))
    ]
    choices = [[{"index": 0, "delta": delta, "finish_reason": None}] for delta in deltas]
    choices.append([{"index": 0, "delta": {}, "finish_reason": "tool_calls"}])
    events = [head | {"object": "chat.completion.chunk", "choices": each} for each in choices]
    events.append(head | {"object": "chat.completion.chunk", "choices": [], "usage": usage})
    return head | {"object": "chat.completion", "choices": [choice], "usage": usage}, events


def responses(text, arguments, searches=False):
    head = {"id": "r-1", "object": "response", "created_at": 1, "model": "m-1", "error": None, "output": []}
    said = {"type": "message", "id": "m", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    call = {"type": "function_call", "call_id": "call_1", "name": "lookup", "arguments": json.dumps(arguments)}
    output = [said, call] + [{"type": "web_search_call", "id": "w", "status": "completed"}] * searches
    whole = head | {"status": "completed", "output": output, "usage": {"input_tokens": 11, "output_tokens": 5}}
    events = [
        ("created", {"response": head}),
        ("output_item.added", {"output_index": 0, "item": said | {"content": []}}),
    ]
    events += [("output_text.delta", {"output_index": 0, "content_index": 0, "delta": piece}) for piece in pieces(text)]
    events.append(("output_item.added", {"output_index": 1, "item": call | {"arguments": ""}}))
    events += [
        ("function_call_arguments.delta", {"output_index": 1, "delta": piece}) for piece in pieces(call["arguments"])
    ]
    events += [("output_item.done", {"output_index": index, "item": item}) for index, item in enumerate(output)]
    events.append(("completed", {"response": whole}))
    return whole, [{"type": f"response.{kind}"} | event for kind, event in events]


def messages(text, arguments, searches=False):
    head = {"id": "m-1", "type": "message", "role": "assistant", "model": "m-1", "content": []}
    use = {"type": "tool_use", "id": "call_1", "name": "lookup", "input": arguments}
    search = [{"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}] * searches
    ending = {"stop_reason": "tool_use", "usage": {"input_tokens": 11, "output_tokens": 5}}
    blocks = [
        ({"type": "text", "text": ""}, [{"type": "text_delta", "text": piece} for piece in pieces(text)]),
        (
            use | {"input": {}},
            [{"type": "input_json_delta", "partial_json": piece} for piece in pieces(json.dumps(arguments))],
        ),
        *((block, []) for block in search),
    ]
    events = [{"type": "message_start", "message": head | {"usage": {"input_tokens": 11, "output_tokens": 1}}}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 5}})
    return head | {"content": [{"type": "text", "text": text}, use, *search]} | ending, [
        *events,
        {"type": "message_stop"},
    ]


APIS = {"openai.chat": chat, "openai.responses": responses, "anthropic.messages": messages}


def answering(text, arguments, searches=False, stop_after=None):
    """A script for an `Upstream`. With `stop_after`, it streams that many events and then holds."""

    def script(request):
        api = {"completions": chat, "responses": responses, "messages": messages}[request.target.rpartition("/")[2]]
        whole, events = api(text, arguments, searches)
        if not request.json.get("stream"):
            return request.reply(whole)
        request.begin()
        for event in events[:stop_after]:
            request.event(event, event.get("type"))
        if stop_after:
            return request.hold()
        if api is chat:
            request.event("[DONE]")
        return request.end()

    return script


def read_output(api, output):
    """The text, and the name and arguments of the tool call."""
    if api == "anthropic.messages":
        return output["content"][0]["text"], output["content"][1]["name"], output["content"][1]["input"]
    if api == "openai.chat":
        message = output["choices"][0]["message"]
        text, call = message["content"], message["tool_calls"][0]["function"]
    else:
        text, call = output["output"][0]["content"][0]["text"], output["output"][1]
    return text, call["name"], json.loads(call["arguments"])
