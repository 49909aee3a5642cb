"""How other servers might read a body, built on the standard library's parser and not on Wake's."""

import json
from contextlib import suppress
from itertools import product


def tools_called(body):
    """Every tool that some reasonable server would run for this body."""
    names = set()
    encodings = {"utf-8-sig", json.detect_encoding(body)}
    for encoding, order, fold in product(encodings, (list, reversed), (str, str.casefold)):
        decoder = json.JSONDecoder(
            strict=False, object_pairs_hook=lambda pairs, order=order, fold=fold: {fold(k): v for k, v in order(pairs)}
        )
        text = body.decode(encoding, errors="replace")
        # Some servers read one value after another, and act on each.
        with suppress(ValueError, RecursionError):
            while text := text.lstrip():
                value, end = decoder.raw_decode(text)
                names.update(filter(None, map(_tool, value if isinstance(value, list) else [value])))
                text = text[end:]
    return names


def _tool(message):
    if not isinstance(message, dict) or _trimmed(message.get("method")).casefold() != "tools/call":
        return None
    params = message.get("params")
    return _trimmed(params.get("name") if isinstance(params, dict) else params[0] if params else None)


def _trimmed(name):
    return str(name).partition("\0")[0].strip()


def require_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    json.loads(text.decode(), parse_constant=refuse, parse_int=str)
