"""The bodies that the gateway's benchmarks send: prose with quotes, line breaks and non-ASCII letters."""

import json
import random
import secrets

SENTENCE = 'the order for "Acme" shipped on Tuesday, naïvely; invoice #2041 is due.\n See {details} at once'
WORDS = SENTENCE.split(" ")


def prose(size):
    words = random.Random(size).choices(WORDS, k=size // 5 + 1)
    return " ".join(words)[: size * 92 // 100]


def encoded(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def renewed(body):
    """The same JSON with a word changed in every 64 KiB of its prose, so that no part of it has been seen before."""
    changed, word = bytearray(body), bytes(97 + each % 26 for each in secrets.token_bytes(7))
    for start in range(0, len(body), 64 << 10):
        if (at := body.find(b"shipped", start, start + (64 << 10))) >= 0:
            changed[at : at + len(word)] = word
    return bytes(changed)


def tool_call(size, tool="lookup", **more):
    return encoded(
        {
            "jsonrpc": "2.0",
            "id": 1,
            "method": "tools/call",
            "params": {"name": tool, "arguments": {"text": prose(size)} | more},
        }
    )


def tool_result(size):
    return {"content": [{"type": "text", "text": "REAL " + prose(size)}], "isError": False, "resultType": "complete"}


def message(size):
    said = {"messageId": "m-1", "role": "ROLE_USER", "parts": [{"text": prose(size)}]}
    return encoded({"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": said}})


def message_result(size):
    return {"message": {"messageId": "m-2", "role": "ROLE_AGENT", "parts": [{"text": "REAL " + prose(size)}]}}


def chat(size, **members):
    return encoded({"model": "m-1", "messages": [{"role": "user", "content": prose(size)}], **members})


def completion(size):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "REAL " + prose(size)}}
    return encoded(
        {"id": "c", "model": "m-1", "choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 9}}
    )


def chat_chunk(word=""):
    choice = {"index": 0, "delta": {"content": f" REAL {word}"}, "finish_reason": None}
    return encoded({"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m-1", "choices": [choice]})
