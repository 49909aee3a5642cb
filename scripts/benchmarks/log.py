"""The log: the cost of appending and of verifying, and memory and disk as it grows."""

import json
import multiprocessing
import os
import resource
import shutil
import subprocess
import tempfile
import time
from base64 import b64decode
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from scripts.benchmarks.row import Row
from tests.support.bucket import used_seaweedfs
from tests.support.logs import WAKE, SignedLog, read_all
from wake_collector import keys
from wake_collector.log.storage import open_storage
from wake_collector.log.writer import LogWriter
from wake_collector.record.entry import parse_entry
from wake_collector.record.signing import ECDSA_SHA256

PAYLOAD = json.dumps({"input": {"name": "lookup", "arguments": {"id": 7}}, "output": "word " * 180}).encode()
BATCH = 500


def rows(quick):
    with tempfile.TemporaryDirectory() as folder:
        log = SignedLog(Path(folder))
        # Neither the writer nor the verifier remembers an entry, so repeating one batch spares only the signing.
        batch = [log.entry(payload=PAYLOAD)[0] for _ in range(BATCH)]
        yield from small_appends(log, batch[0])
        yield from growth(log, batch, *((20_000, 60_000) if quick else (100_000, 1_000_000)))
        if not quick and shutil.which("weed"):
            yield from bucket_appends(log, batch)


def bucket_appends(log, batch, rounds=40):
    (log.folder / "s3").mkdir()
    with used_seaweedfs(log.folder / "s3") as server:
        storage = open_storage(f"s3://{server.bucket}/log")
        with LogWriter(storage, log.signer) as writer:
            for entries in (batch[:1], batch):
                began = time.perf_counter()
                for _ in range(rounds):
                    writer.append(entries)
                took = (time.perf_counter() - began) / rounds
                yield Row(f"append of {len(entries)} to SeaweedFS on loopback", took * 1e3, "ms")
        assert len(read_all(storage, log.signer.verifier)) == rounds * (1 + BATCH)


def small_appends(log, entry, count=1000):
    storage = open_storage(log.folder / "small")
    with LogWriter(storage, log.signer) as writer:
        began = time.perf_counter()
        for _ in range(count):
            writer.append([entry])
        took = time.perf_counter() - began
    assert writer.size == count
    with (log.folder / "plain").open("wb", buffering=0) as file:
        began = time.perf_counter()
        for _ in range(count):
            file.write(entry)
            os.fsync(file.fileno())
        plain = time.perf_counter() - began
    yield Row("append of one entry", took / count * 1e3, "ms", plain / count * 1e3, "one write and fsync")
    used = sum(path.stat().st_blocks * 512 for path in storage.root.rglob("*"))
    yield Row(f"disk after {count:,} such appends", used / 1e6, "MB", count * len(entry) / 1e6, "their entries")


def growth(log, batch, small, large):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as writer:
        _, _, writer_before = writer.submit(write, log.home, batch, small).result()
        *_, verifier_before = verify(log, small)
        wall, cpu, writer_after = writer.submit(write, log.home, batch, large).result()
    added = large - small
    yield Row(f"appends in batches of {BATCH}, durable", added / wall, "entries/s", at_least=6000)
    yield Row("writer CPU per entry", cpu / added * 1e6, "µs")
    yield Row(f"writer memory at {large:,} entries", writer_after, "MB", writer_before, f"at {small:,}", at_most=1.1)

    before = verification_seconds(log, batch)
    wall, cpu, verifier_after = verify(log, large)
    signature = (before + verification_seconds(log, batch)) / 2
    yield Row("verify CPU per entry", cpu / large * 1e6, "µs", signature * 1e6, "one P-256 verification", at_most=1.5)
    yield Row(f"verify, on {cpu / wall:.1f} cores", large / wall, "entries/s")
    yield Row(
        f"verify memory at {large:,} entries", verifier_after, "MB", verifier_before, f"at {small:,}", at_most=1.1
    )


def write(home, batch, size):
    """Wall and CPU seconds to grow the log to `size`, and this process's largest memory meanwhile."""
    wall, cpu, process, peak = time.perf_counter(), time.process_time(), psutil.Process(), 0
    with LogWriter(open_storage(home / "log"), keys.log_signer(home)) as writer:
        while writer.size < size:
            writer.append(batch)
            peak = max(peak, process.memory_info().rss)
    assert writer.size == size
    return time.perf_counter() - wall, time.process_time() - cpu, peak / 1e6


def verify(log, size):
    """Wall and CPU seconds of the whole command, and the memory of the largest of its processes."""
    wall, cpu, peak = time.perf_counter(), children_cpu(), 0
    command = [WAKE, "log", "verify", log.path, "--trust", log.public, "--json"]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            try:
                peak = max(peak, *(each.memory_info().rss for each in [process, *process.children()]))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.1)
        report = json.loads(process.stdout.read())
    assert (report["ok"], report["valid"]) == (True, size)
    return time.perf_counter() - wall, children_cpu() - cpu, peak / 1e6


def children_cpu():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def verification_seconds(log, batch, rounds=10):
    key = log.gateway.svid.key.public_key()
    signed = [(b64decode(entry.signature), entry.signed) for entry in map(parse_entry, batch)] * rounds
    began = time.process_time()
    for signature, message in signed:
        key.verify(signature, message, ECDSA_SHA256)
    return (time.process_time() - began) / len(signed)
