"""What it costs to tell who is calling."""

import tempfile
import time
import tracemalloc
from pathlib import Path

import jwt

from scripts.benchmarks.row import Row
from tests.support.credentials import DpopKey
from tests.support.identities import URL, configure, local_leaf, presenting
from wake_gateway.identity.authority import issue_token, issuer_key
from wake_gateway.identity.service import Identity


def identify(identity, presented):
    try:
        identity.identify(presented).send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("it suspended")


def micros(work, items):
    start = time.process_time()
    results = [work(item) for item in items]
    spent = time.process_time() - start
    assert all(results)
    return spent / len(items) * 1e6


def rows(quick):
    size = 2_000 if quick else 10_000
    with tempfile.TemporaryDirectory() as folder:
        config = configure(Path(folder), "[agents.support]\n[agents.billing]")
        identity, key = Identity(config), issuer_key(config.home)
        public = key.public_key()
        tokens = [issue_token(config, f"support/worker#{n}", "user-1", ["billing"]).text for n in range(size)]
        leaves = [local_leaf(config, f"/agent/support/{n}") for n in range(size // 10)]

        def admitted(presented):
            return identify(identity, presented).admitted

        def cost(texts):
            # Each request brings its header afresh, with no hash computed yet.
            return micros(admitted, [presenting(text) for text in texts])

        decode = micros(lambda text: jwt.decode(text, public, ["ES256"], audience="wake"), tokens[:2000])
        yield Row("A new token with a chain", cost(tokens), "µs", decode, "PyJWT's decode", at_most=2)
        yield Row("A known token", cost(tokens[:1] * size * 5), "µs", decode, "PyJWT's decode", at_most=0.03)
        yield Row(f"A known token among {size:,}", cost(tokens * 5), "µs", decode, "PyJWT's decode", at_most=0.03)
        shown = [presenting(leaf=leaf) for leaf in leaves]
        yield Row("A new X.509-SVID", micros(admitted, shown), "µs")
        yield Row("A known X.509-SVID", micros(admitted, shown * 50), "µs")

        holder = DpopKey()
        claims = jwt.decode(tokens[0], options={"verify_signature": False}) | {"cnf": {"jkt": holder.thumbprint}}
        bound = jwt.encode(claims, key, "ES256")
        proofs = [presenting(bound, dpop=holder.proof(bound, URL)) for _ in range(size // 5)]
        yield Row("A known token with a DPoP proof", micros(admitted, proofs), "µs", decode, "PyJWT's decode", 1.5)

        identity.reload(config)
        tracemalloc.start()
        cost(tokens[:1000])
        yield Row("Memory for a known caller", tracemalloc.get_traced_memory()[0] / 1000, "bytes")
        tracemalloc.stop()
