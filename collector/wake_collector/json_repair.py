"""Mends JSON text that other parsers take and msgspec rejects."""

import re

_ESCAPES = re.compile(r"(\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..)|\\u[dD][89a-fA-F][0-9a-fA-F]{2}")


def as_unicode(text: bytes) -> bytes:
    """JavaScript writes half of a cut emoji as a lone surrogate. That, like a stray byte, becomes U+FFFD."""
    return _ESCAPES.sub(lambda found: found[1] or "\ufffd", text.decode("utf-8-sig", "replace")).encode()
