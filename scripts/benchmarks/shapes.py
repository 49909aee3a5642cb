"""Other kinds and sizes of traffic through Wake with everything on, beside bare mitmdump."""

import hashlib
import timeit
from functools import partial

import trustme

from scripts.benchmarks.row import Row
from scripts.benchmarks.traffic import load, texts
from scripts.benchmarks.traffic.proxies import EVENTS, Bench, side_by_side
from tests.support.stack import route
from wake_collector.redaction.redactor import redact

BARE = "bare mitmdump"


def hash_and_scan(body):
    """µs for a request like this and its reply."""
    return 2 * min(timeit.repeat(lambda: (hashlib.sha256(body), redact(body)), number=1, repeat=20)) * 1e6


def rows(quick):
    rounds = 1 if quick else 3
    with Bench() as bench:
        wake, bare, streaming = bench.wake(), bench.mitmdump(), bench.streaming_mitmdump()

        def compare(ours, theirs, body, count, connections=32, baseline=bare):
            return side_by_side(
                rounds,
                lambda: wake.cost([load.request(ours, body, wake.token)], count, connections),
                lambda: baseline.cost([load.request(theirs, body)], count, connections),
            )

        cost, baseline = compare("/a2a/a2a", "/a2a/1024", texts.message(1024), 1500)
        yield Row("1 KB A2A message, CPU per call", cost, "µs", baseline, BARE, at_most=1)
        cost, baseline = compare("/model/model/chat/completions", "/model/1024", texts.chat(1024), 1500)
        yield Row("1 KB model call, CPU per call", cost, "µs", baseline, BARE, at_most=1)
        cost, baseline = compare(
            "/model/events/chat/completions", f"/events/{EVENTS}", texts.chat(1024, stream=True), 16, 8, streaming
        )
        yield Row("Model stream, CPU per SSE event", cost / EVENTS, "µs", baseline / EVENTS, BARE, at_most=0.4)
        copier, stream = bench.copier(), [load.request(f"/events/{EVENTS}", texts.chat(1024, stream=True))]
        [floor] = side_by_side(rounds, lambda: copier.cost(stream, 16, 8))
        yield Row("  a proxy that only copies bytes", floor / EVENTS, "µs", baseline / EVENTS, BARE)
        for name, size, count, connections in (("100 KB", 100 << 10, 400, 32), ("4 MiB", 4 << 20, 24, 4)):
            body = texts.tool_call(size)

            def new_content(proxy, target, token="none", body=body, count=count, connections=connections):
                requests = [load.request(target, texts.renewed(body), token) for _ in range(count)]
                return proxy.cost(requests, count, connections)

            cost, baseline, floor = side_by_side(
                rounds,
                partial(new_content, wake, f"/mcp/mcp{size}", wake.token),
                partial(new_content, bare, f"/mcp/{size}"),
                partial(new_content, copier, f"/mcp/{size}"),
            )
            work = f"{name} of new content each way, CPU per call"
            yield Row(work, cost, "µs", baseline, BARE)
            yield Row(f"{work}, less one hash and scan", cost - hash_and_scan(body), "µs", baseline, BARE, at_most=1.2)
            yield Row("  a proxy that only copies bytes", floor, "µs", baseline, BARE)
    yield from over_tls(rounds)
    yield from forward_proxy(rounds)


def over_tls(rounds):
    body = texts.tool_call(1024)
    with Bench() as bench:
        wake, bare = bench.wake("tls = true"), bench.mitmdump("--set", "request_client_cert=true")
        wake.stack.wake("token", "support", "--svid", "--out", bench.folder / "svid.pem")
        tls = load.trusting()
        tls.load_cert_chain(bench.folder / "svid.pem")
        cost, baseline = side_by_side(
            rounds,
            lambda: wake.cost([load.request("/mcp/mcp1024", body, wake.token)], 2000, tls=tls),
            lambda: bare.cost([load.request("/mcp/1024", body)], 2000, tls=tls),
        )
        yield Row("1 KB tools/call over mTLS, CPU per call", cost, "µs", baseline, BARE, at_most=1)


def forward_proxy(rounds):
    body, authority = texts.tool_call(1024), trustme.CA()
    with Bench() as bench:
        authority.cert_pem.write_to_path(ca := bench.folder / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := bench.folder / "up.pem")
        host, secure = f"127.0.0.1:{bench.upstream}", f"127.0.0.1:{bench.serve('upstream', pem)}"
        over_https = route("secure", "mcp", f"https://{secure}/mcp/1024", f'ca = "{ca}"')
        wake = bench.wake('proxy_listen = "{proxy}"', listener="proxy", more=over_https)
        bare = bench.mitmdump("--set", f"ssl_verify_upstream_trusted_ca={ca}", mode="regular")
        plain = [load.request(f"{bench.url}/mcp/1024", body, wake.token, host, "proxy-authorization")]
        inside = [load.request("/mcp/1024", body, host=secure, token_header="x-unused")]
        tunnel = {"tls": load.trusting(), "connect": (secure, wake.token)}
        for name, requests, options in (("in plain HTTP", plain, {}), ("inside CONNECT", inside, tunnel)):
            cost, baseline = side_by_side(
                rounds, *(partial(proxy.cost, requests, 3000, **options) for proxy in (wake, bare))
            )
            yield Row(f"1 KB tools/call by the forward proxy, {name}, CPU per call", cost, "µs", baseline, BARE, 0.5)
