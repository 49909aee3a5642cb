"""The form in which a search compares text: its letters, digits and emoji, whatever their case, accents and spacing."""

import re
import unicodedata
from functools import cache

_ASCII_LEFT_OUT = bytes(code for code in range(128) if not chr(code).isalnum())
# The rest stays as it is: ASCII that is folded already, small Russian letters, kana, Chinese characters and Hangul.
_TO_FOLD = re.compile(r"[^\x00-\x7f\u0430-\u0438\u043a-\u044f\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fff\uac00-\ud7a3]+")
# Chinese and Japanese have one every few characters, and `_fold_run` would take a call to drop each.
_COMMON_PUNCTUATION = [mark.encode() for mark in "。、，"]
# Marks that people leave out when they type: accents, the vowels of Hebrew and Arabic, and variation selectors.
_OPTIONAL = re.compile("[\u0300-\u036f\u0591-\u05c7\u0640\u064b-\u065f\u0670\ufe00-\ufe0f\U000e0100-\U000e01ef]")


def fold(text: str) -> bytes:
    """UTF-8, in which one text is part of another exactly when its bytes are."""
    folded = text.encode(errors="ignore").translate(None, _ASCII_LEFT_OUT).lower()
    if folded.isascii():
        return folded
    for mark in _COMMON_PUNCTUATION:
        folded = folded.replace(mark, b"")
    return unicodedata.normalize("NFC", _TO_FOLD.sub(_fold_run, folded.decode())).encode()


def _fold_run(found: re.Match[str]) -> str:
    return "".join(map(_fold_character, found[0]))


@cache
def _fold_character(character: str) -> str:
    plain = _OPTIONAL.sub("", unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold()))
    kept = (each for each in plain if unicodedata.category(each).startswith(("L", "M", "N", "So")))
    return unicodedata.normalize("NFC", "".join(str(unicodedata.decimal(each, each)) for each in kept))
