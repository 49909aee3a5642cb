"""The memory benchmark stands in for the recorder's queue, and has to keep up with how the SDK calls that."""

from scripts.benchmarks import memory


def test_the_memory_benchmark_counts_every_event_that_it_times():
    assert len(list(memory.store_rows("a note", {"text": "a fact"}, rounds=1))) == 2
    assert memory.claude_step(2) >= 0
