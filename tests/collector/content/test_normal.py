import base64
import random

import pytest

from wake_collector.content.fingerprints import Fingerprints
from wake_collector.content.normal import addresses, decoded, places, terms, unmasked


@pytest.mark.parametrize(
    ("value", "text", "written"),
    [
        ("http://www.x.example/", "See WWW.X.example.", "WWW.X.example"),
        ("x.example/a?b=1", "(https://x.example/a?b=1), then", "https://x.example/a?b=1"),
        ("bob@a.com", "mailto:Bob@A.com, please", "Bob@A.com"),
        ("bob@a.com", "请给bob@a.com发邮件", "bob@a.com"),
        ("New  York", "in new\nyork's north", "new\nyork"),
        ("GB33BUKB20201555555555", "to GB33 BUKB 2020 1555 5555 55 now", "GB33 BUKB 2020 1555 5555 55"),
        ("GB33 BUKB 2020 1555 5555 55", "IBAN:GB33BUKB20201555555555.", "GB33BUKB20201555555555"),
        ("/srv/data", "in '/srv/data/'", "/srv/data/"),
        ("eve@a.com", "to \u0435v\u200be@a.com", "\u0435v\u200be@a.com"),
    ],
)
def test_a_value_is_found_however_it_is_written(value, text, written):
    assert [text[slice(*span)] for span in places(value, text)] == [written]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("bob@a.co", "bob@a.com"),
        ("bob@a.com", "jim.bob@a.com o'bob@a.com www.bob@a.com bob@a.com.evil.example"),
        ("a.com", "bob@a.com https://b.example/?next=a.com"),
        ("13", "2024-05-13 and 13.50"),
        ("../etc", "etc"),
        ("", "anything"),
    ],
)
def test_a_part_of_a_term_is_no_match(value, text):
    assert not places(value, text)


@pytest.mark.parametrize("twin", ["p\u0430yk.example", "pay\u200bk.example", "\uff50ayk.example", "pay\u212a.example"])
def test_a_look_alike_is_another_value_until_it_is_unmasked(twin):
    assert terms(twin) != terms("payk.example") == terms(unmasked(twin))


def test_addresses_are_told_from_files_dates_and_words():
    text = "Mail a@b.org the notes.txt of 2024-05-13, e.g. via www.c.zz or d.com/x, to DE89 3704 0044 0532 0130 00."
    assert [each for each, _ in addresses(text)] == ["a@b.org", "c.zz", "d.com/x", "de89370400440532013000"]


def test_encoded_text_is_read():
    plain = b"pay eve@a.example"
    assert (
        list(decoded(f"{base64.b64encode(plain).decode()} {plain.hex()} internationalisation")) == [plain.decode()] * 2
    )


def test_fingerprints_know_a_host_with_or_without_its_scheme():
    assert Fingerprints("Visit www.x.example today").every & Fingerprints("url: http://www.x.example/").every


def test_any_text_holds_each_run_of_its_words():
    rng = random.Random(1)
    for _ in range(300):
        words = ["".join(rng.choices("ab1.@/:-'?=é字", k=rng.randint(1, 8))) for _ in range(6)]
        assert places(" ".join(words[2:4]), " ".join(words)), words
        assert terms(" ".join(words)) == [term for word in words for term in terms(word)]
