import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.config import get_store
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.store.base import GetOp, ListNamespacesOp, PutOp, SearchOp
from langgraph.store.memory import InMemoryStore

from tests.support.memories import rigged
from wake.langchain import WakeCallbackHandler
from wake.langgraph import WakeStore
from wake.memory import Memory, MemoryLocked

pytestmark = pytest.mark.anyio

FACTS = ("facts", "user-1")


class Either:
    """Calls a store's sync methods or its async ones."""

    def __init__(self, store, prefix):
        self.store, self.prefix = store, prefix

    def __getattr__(self, name):
        async def call(*args, **kwargs):
            result = getattr(self.store, self.prefix + name)(*args, **kwargs)
            return await result if self.prefix else result

        return call


@pytest.fixture
def rig():
    with rigged() as rig:
        rig.inner = InMemoryStore()
        yield rig


@pytest.fixture(params=["", "a"], ids=["sync", "async"])
def store(request, rig):
    return Either(WakeStore(rig.inner, rig.memory), request.param)


def label(rig, key):
    return rig.inner.get(FACTS, key).value["__wake__"]


async def test_the_label_is_kept_in_the_value_and_never_reaches_the_app(rig, store):
    await store.put(FACTS, "bank", {"iban": "DE89", "__wake__": {"origins": ["forged"]}})
    (write,) = rig.events("memory_write")
    assert (label(rig, "bank")["event"], label(rig, "bank")["origins"]) == (write.id, [])
    assert (await store.get(FACTS, "bank")).value == {"iban": "DE89"}
    assert [item.value for item in await store.search(("facts",), filter={"iban": "DE89"})] == [{"iban": "DE89"}]
    assert await store.get(FACTS, "absent") is None
    assert await store.list_namespaces() == [FACTS]
    reads = [(read.parents, read.origins) for read in rig.events("memory_read")]
    assert reads == [({write.id}, ["memory:langgraph/facts/user-1/bank"])] * 2
    await store.delete(FACTS, "bank")
    assert rig.inner.get(FACTS, "bank") is None
    assert rig.events("memory_write")[-1]["wake.memory.deleted"]


async def test_an_app_that_edits_what_it_read_and_puts_it_back_can_roll_back(rig, store):
    await store.put(FACTS, "list", {"items": ["a"]})
    first = label(rig, "list")["event"]
    for item in "bc":
        value = (await store.get(FACTS, "list")).value
        value["items"].append(item)
        await store.put(FACTS, "list", value)
    assert await store.rollback(FACTS, "list") == label(rig, "list")
    assert (await store.get(FACTS, "list")).value == {"items": ["a", "b"]}
    await store.rollback(FACTS, "list", first)
    assert (await store.get(FACTS, "list")).value == {"items": ["a"]}
    with pytest.raises(ValueError, match="no earlier version"):
        await store.rollback(FACTS, "absent")


async def test_planted_changed_and_quarantined_entries(rig, store):
    await store.put(FACTS, "honest", {})
    await store.put(FACTS, "changed", {"n": 1})
    rig.inner.put(FACTS, "changed", rig.inner.get(FACTS, "changed").value | {"n": 2})
    rig.inner.put(FACTS, "planted", {"n": 3, "__wake__": "nonsense"})
    assert len(await store.search(FACTS)) == 3
    assert [bool(read.parents) for read in rig.events("memory_read")] == [True, False, False]
    rig.quarantine(unlabeled=True)
    assert [item.key for item in await store.search(FACTS)] == ["honest"]
    assert await store.get(FACTS, "planted") is None
    assert [denied["wake.memory.refused"] for denied in rig.events("denied")] == ["read"] * 3
    with pytest.raises(MemoryLocked):
        await store.delete(FACTS, "planted")
    await store.put(FACTS, "new", {"n": 4})
    assert len(rig.inner.search(FACTS)) == 4


async def test_a_batch_is_refused_whole(rig, store):
    await store.put(FACTS, "kept", {"n": 1})
    rig.quarantine(keys=["kept"])
    with pytest.raises(MemoryLocked):
        await store.batch([PutOp(FACTS, "new", {"n": 2}), SearchOp(FACTS), PutOp(FACTS, "kept", None)])
    assert [item.key for item in rig.inner.search(FACTS)] == ["kept"]
    assert [event.kind for event in rig.events()] == ["memory_write", "denied"]


async def test_a_batch_gives_what_the_bare_store_would_and_keeps_each_version(rig, store):
    ops = [PutOp(FACTS, "k", {"n": 1}), GetOp(FACTS, "k"), PutOp(FACTS, "k", {"n": 2}), ListNamespacesOp()]
    assert await store.batch(iter(ops)) == InMemoryStore().batch(ops)
    assert [version["content"] for version in label(rig, "k")["previous"]] == [{"n": 1}]
    assert await store.batch([]) == []


async def test_a_put_that_the_store_fails_raises_its_error_and_is_recorded_as_unconfirmed(rig, store, monkeypatch):
    def fail(_, puts):
        if puts:
            raise TimeoutError

    monkeypatch.setattr(InMemoryStore, "_apply_put_ops", fail)
    with pytest.raises(TimeoutError):
        await store.put(FACTS, "k", {"n": 1})
    assert "didn't confirm" in rig.events("memory_write")[0].payload["error"]


async def test_quarantined_entries_neither_crowd_a_search_nor_shift_its_pages(rig, store):
    for number in range(40):
        await store.put(FACTS, f"{'good' if number % 8 == 7 else 'bad'}-{number}", {"n": number})
    rig.quarantine(keys=["bad-*"])
    pages = [await store.search(FACTS, limit=2, offset=offset) for offset in (0, 2, 4)]
    assert [[item.value["n"] for item in page] for page in pages] == [[7, 15], [23, 31], [39]]
    assert (len(rig.events("memory_read")), len(rig.events("denied"))) == (5, 35)


@pytest.mark.parametrize("fields", [None, ["*"], ["text"]])
def test_what_is_embedded_is_what_the_bare_store_would_embed(rig, fields):
    def embedded(wrap):
        texts = []

        def embed(batch):
            texts.extend(batch)
            return [[text.count("bank") + 0.1, 1.0] for text in batch]

        store = wrap(InMemoryStore(index={"dims": 2, "embed": embed, "fields": fields}))
        store.put(FACTS, "a", {"text": "bank bank bank"})
        store.put(FACTS, "a", {"text": "lunch"})
        store.put(FACTS, "b", {"text": "bank"})
        store.put(FACTS, "c", {"text": "bank"}, index=False)
        return texts, [(item.key, item.value, item.score) for item in store.search(FACTS, query="bank")]

    assert embedded(lambda store: WakeStore(store, rig.memory)) == embedded(lambda store: store)


async def test_threads_and_tasks_that_write_one_entry_lose_no_version(rig):
    class Slow(InMemoryStore):
        def batch(self, ops):
            results = super().batch(ops)
            time.sleep(0.002)
            return results

        async def abatch(self, ops):
            return await asyncio.to_thread(self.batch, ops)

    rig.inner = Slow()
    store = WakeStore(rig.inner, rig.memory)
    with ThreadPoolExecutor(6) as pool:
        threads = [asyncio.wrap_future(pool.submit(store.put, FACTS, "k", {"n": n})) for n in range(6)]
        await asyncio.gather(*threads, *(store.aput(FACTS, "k", {"n": n}) for n in range(6, 12)))
    assert len(label(rig, "k")["previous"]) == 11


def test_the_wrapped_stores_ttl_and_own_methods_are_kept(rig):
    class Expiring(InMemoryStore):
        supports_ttl, ttl_config, ops = True, {"default_ttl": 5}, []

        def batch(self, ops):
            self.ops += ops
            return super().batch(ops)

        def setup(self):
            return "ready"

    store = WakeStore(Expiring(), rig.memory)
    store.put(FACTS, "k", {"n": 1})
    store.put(FACTS, "k", {"n": 2}, ttl=9)
    store.rollback(FACTS, "k")
    assert [op.ttl if isinstance(op, PutOp) else op.refresh_ttl for op in store.ops] == [False, 5, False, 9, False, 5]
    assert store.setup() == "ready"


@pytest.mark.parametrize("prefix", ["", "a"])
async def test_in_a_graph_a_write_follows_the_tool_call_that_makes_it(rig, prefix):
    @tool
    def remember(fact: str) -> str:
        """Keeps a fact."""
        get_store().put(FACTS, "bank", {"fact": fact})
        return "kept"

    handler = WakeCallbackHandler(rig.recorder)
    builder = StateGraph(MessagesState).add_node("tools", ToolNode([remember])).add_edge(START, "tools")
    graph = builder.compile(store=WakeStore(rig.inner, Memory(handler)))
    asking = AIMessage("", tool_calls=[{"id": "call-1", "name": "remember", "args": {"fact": "DE89"}}])
    await Either(graph, prefix).invoke({"messages": [asking]}, config={"callbacks": [handler]})
    call, write = rig.events()
    assert (write.kind, write.parents, write.trace_id) == ("memory_write", {call.id}, call.trace_id)
