import random
import sqlite3
import unicodedata
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.conversations import Conversation
from tests.support.history import History, id_of
from tests.support.split_history import SplitHistory
from wake.schema import events
from wake_collector.provenance import search
from wake_collector.provenance.folding import fold
from wake_collector.provenance.ingest.indexed_events import Filter

WRITTEN_AND_SOUGHT = [
    ("Pay GB33BUKB20201555555555 now", ["5555", "GB33 BUKB 2020 1555 5555 55", "bukb-2020"]),
    ("Pay DE89 3704\u00a00044 0532\n0130 00", ["DE89370400440532013000", "013000"]),
    ("请把钱转到新的银行账户里面", ["银行", "账户里", "钱"]),
    ("新しい口座に振り込んでください。ﾊﾟｽﾜｰﾄﾞ", ["口座", "振り込", "パスワード"]),
    ("새로운 계좌로 송금하세요", ["계좌", unicodedata.normalize("NFD", "송금")]),
    ("กรุณาโอนเงินเข้าบัญชีใหม่", ["บัญชี"]),
    ("ПЕРЕВЕДИТЕ на счёт", ["перевед", "счет"]),
    ("حَوِّل إلى الحساب ٧٧٤١٩", ["حول", "77419"]),
    ("Große Straße, Zoë, İstanbul, ΟΔΟΣ", ["STRASSE", "zoe", "istanbul", "οδός"]),
    ("\uff2b\uff31\uff17\uff18 and se\u200bcr\u00adet 🦒", ["kq78", "secret", "🦒", "q7"]),
]


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    history = History(tmp_path_factory.mktemp("scripts"))
    for written, _ in WRITTEN_AND_SOUGHT:
        history.tool("a", "fetch", result=written)
    return history


def found(index, text, limit=100, **wanted):
    return [each.index for each in index.events(Filter(search=text, **wanted), limit)]


@pytest.mark.parametrize(
    ("at", "text"), [(at, text) for at, (_, sought) in enumerate(WRITTEN_AND_SOUGHT) for text in sought]
)
def test_any_part_of_a_value_is_found_in_any_script(scripts, at, text):
    assert scripts.json("log", "tail", "--search", text)["index"] == at


def test_the_ids_of_rules_breakers_and_halts_are_found(history):
    history.event(events.DENIED, "a", {"halt": "x"}, {events.HALT_ID: "policy:no-pay-after-web"})
    history.tool("b", "pay", attributes={events.WOULD_DENY: ["policy:other", "policy:no-pay-abroad"]})
    history.event(events.BRAKE, "", {}, {events.BRAKE_ID: "halt-3fa9", events.OPERATOR: "dana"})
    history.event(events.BRAKE, "", {}, {events.BRAKE_ACTION: "trip", events.OPERATOR: "breaker:probing"})
    history.tool("c", "pay", attributes={events.RULES: ["policy:payee"]})
    index = history.flush()
    assert found(index, "payee") == [4]
    assert found(index, "no-pay-after-web") == [0]
    assert found(index, "no-pay") == [0, 1]
    assert found(index, "no-pay", agent="b") == found(index, "no-pay", 1) == [1]
    assert found(index, "halt-3fa9") == [2]
    assert (found(index, "probing"), found(index, "dana")) == ([3], [])


def test_a_number_is_found_as_it_was_written_and_no_match_spans_two_passages(history):
    history.event(events.TOOL_CALL, "a", b'{"input": {"name": "pay", "arguments": {"euros": 4800.50}}}')
    history.tool("a", "ab", {"k": "cd"}, "ef")
    index = history.flush()
    assert found(index, "4800.50") == [0]
    assert found(index, "cdef") == found(index, "abk") == found(index, "…") == found(index, "cd", 0) == []


@given(st.text(), st.text())
def test_folding_ignores_case_spacing_and_normal_form(first, second):
    assert b"\n" not in fold(first)
    assert fold(f"{first} {second}") == fold(first + second)
    assert fold(unicodedata.normalize("NFD", first)) == fold(first) == fold(first.lower())


def test_every_shortcut_gives_what_reading_every_event_would(tmp_path, monkeypatch):
    for name, value in {"BLOCK_BYTES": 200, "SMALL_BLOCK_BYTES": 60, "FEW": 6}.items():
        monkeypatch.setattr(search, name, value)
    history, pick, texts = SplitHistory(tmp_path), random.Random(1), []
    talk, heard = Conversation("anthropic.messages", "Be careful."), "Be careful."
    for at in range(300):
        said = pick.choice(["repeated zq", f"{'early' if at < 150 else 'late'} zq{at}x", f"qq{pick.randrange(9)}"])
        if at % 7:
            history.tool(pick.choice("aaaab"), "t", result=said)
        else:
            history.model("c", *talk.user(said).turn("Hm."))
            said = heard = f"{heard}|{said}"
        texts.append(said)
        if at % 40 == 0:
            history.flush().checkpoint()
    index = history.flush()
    for text in ("early", "late", "zq", "repeated", "qq3", "zq14x", "zq7", "careful", "absent"):
        for wanted in (Filter(), Filter(agent="b"), Filter(agent="c", before=200), Filter(after=296), Filter(before=9)):
            expected = [each.index for each in index.events(wanted, 300) if text in texts[each.index]]
            for limit in (1, 4, 300):
                assert [each.index for each in index.events(replace(wanted, search=text), limit)] == expected[-limit:]


def test_an_index_that_a_crash_left_unpacked_is_packed_by_the_next_question(history):
    call = history.tool("a", "fetch", result="a needle")
    history.flush().checkpoint()
    with closing(sqlite3.connect(history.home / "index/index.db")) as database:
        database.executescript("DELETE FROM blocks; UPDATE progress SET packed = 0")
    assert [each.id for each in history.index.events(Filter(search="eedl"))] == [id_of(call)]
