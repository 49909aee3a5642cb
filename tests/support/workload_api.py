"""A stand-in for the SPIRE agent: the real Workload API, over gRPC on a Unix socket."""

import json
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from spiffe._proto import workload_pb2, workload_pb2_grpc

from tests.support.credentials import Ca, Signer


def _der(certificates):
    return b"".join(each.public_bytes(Encoding.DER) for each in certificates)


class WorkloadApi(workload_pb2_grpc.SpiffeWorkloadAPIServicer):
    """Change `ca`, `roots`, `signers`, `federated` or `paths`, then call `rotate` to push new SVIDs and bundles."""

    def __init__(self, paths=("/wake/gateway", "/wake/collector"), domain="example.org"):
        # A socket's path must be short, and pytest's folders are not.
        self._folder = tempfile.TemporaryDirectory(prefix="spire")
        self.address = f"unix://{self._folder.name}/api.sock"
        self.table = f'[identity]\nworkload_api = "{self.address}"\n'
        self.paths, self.ca = paths, Ca(domain)
        self.roots, self.signers, self.federated = [self.ca.root], [Signer()], []
        self.serves_jwt = True
        self._changed = threading.Condition()
        self._version, self._server = 0, None
        self.rotate()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()

    def start(self):
        self._server = grpc.server(ThreadPoolExecutor(16))
        workload_pb2_grpc.add_SpiffeWorkloadAPIServicer_to_server(self, self._server)
        self._server.add_insecure_port(self.address)
        self._server.start()

    def stop(self):
        self._server.stop(0).wait()

    def rotate(self, **options):
        with self._changed:
            self.svids = {path: self.ca.issue(path, **options) for path in self.paths}
            self._version += 1
            self._changed.notify_all()

    def FetchX509SVID(self, request, context):
        for _ in self._changes(context):
            if not self.svids:
                context.abort(grpc.StatusCode.PERMISSION_DENIED, "no identity issued")
            svids = [
                workload_pb2.X509SVID(
                    spiffe_id=f"spiffe://{self.ca.domain}{path}",
                    x509_svid=_der(leaf.certificates),
                    x509_svid_key=leaf.key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption()),
                    bundle=_der(self.roots),
                )
                for path, leaf in self.svids.items()
            ]
            federated = {f"spiffe://{ca.domain}": _der([ca.root]) for ca in self.federated}
            yield workload_pb2.X509SVIDResponse(svids=svids, federated_bundles=federated)

    def FetchJWTBundles(self, request, context):
        if not self.serves_jwt:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "no JWT-SVIDs here")
        for _ in self._changes(context):
            keys = json.dumps({"keys": [signer.jwk for signer in self.signers]}).encode()
            yield workload_pb2.JWTBundlesResponse(bundles={f"spiffe://{self.ca.domain}": keys})

    def _changes(self, context):
        if ("workload.spiffe.io", "true") not in context.invocation_metadata():
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "security header missing from request")
        sent = None
        while context.is_active():
            with self._changed:
                if sent == self._version and not self._changed.wait(0.1):
                    continue
                sent = self._version
            yield
