"""The key that keeps whoever reads the state from testing guesses at what agents read and sent."""

import hmac
import secrets
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from wake_collector.durable import create_once
from wake_collector.errors import WakeError
from wake_gateway.brake.state.database import StateError
from wake_gateway.identity.local import ROOT_FILE

KEY_FILE = Path("keys/state.key")
SECRET_BYTES, ID_BYTES = 32, 8
NAME_BYTES = 16
"""One block of AES."""

_BLOCK = struct.Struct("<q8x")


class StateKey:
    """Encrypts rows, and names the rows that are looked up by a fingerprint. Any thread may use it."""

    def __init__(self, secret: bytes) -> None:
        self.id = _derived(secret, b"id")[:ID_BYTES]
        """Tells it from another key, and is no secret."""
        self._rows = AESSIV(_derived(secret, b"rows"))
        # Equal fingerprints must get equal names, so each is a block of its own.
        self._names = Cipher(algorithms.AES(_derived(secret, b"names")), modes.ECB())
        self._digests = _derived(secret, b"digests")

    def encrypt(self, data: bytes, place: bytes) -> bytes:
        """The result can be decrypted only for the same `place`."""
        return self.id + self._rows.encrypt(data, [place])

    def decrypt(self, stored: bytes, place: bytes) -> bytes | None:
        """None if another key encrypted it. Raises StateError."""
        try:
            return self._rows.decrypt(stored[ID_BYTES:], [place]) if stored.startswith(self.id) else None
        except InvalidTag:
            raise StateError("the brake's state holds a damaged row") from None

    def names(self, fingerprints: Collection[int]) -> bytes:
        """`NAME_BYTES` for each of these 64-bit fingerprints, in order."""
        return self._names.encryptor().update(b"".join(map(_BLOCK.pack, fingerprints)))

    def fingerprints(self, names: Iterable[bytes]) -> Iterator[int]:
        """Undoes `names`. Another key's name gives a random number."""
        return (each for (each,) in _BLOCK.iter_unpack(self._names.decryptor().update(b"".join(names))))

    def digest(self, data: bytes) -> str:
        return _derived(self._digests, data).hex()


def load_key(home: Path) -> StateKey:
    """Makes the key if there is none."""
    path = home / KEY_FILE
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            create_once(path, f"{_new_secret(home).hex()}\n".encode())
        with suppress(ValueError):
            if len(secret := bytes.fromhex(path.read_text("utf-8-sig"))) == SECRET_BYTES:
                return StateKey(secret)
    except OSError as error:
        advice = "" if home.exists() else ". Run `wake init`"
        raise WakeError(f"can't use the key {path}: {error.strerror}{advice}") from None
    raise WakeError(f"the key {path} is damaged. Restore it, or write a new one with `openssl rand -hex 32`")


def _new_secret(home: Path) -> bytes:
    """Replicas on the local trust domain share its authority, so each comes to the same key by itself."""
    root = home / ROOT_FILE
    return _derived(root.read_bytes(), b"wake state key") if root.exists() else secrets.token_bytes(SECRET_BYTES)


def _derived(secret: bytes, purpose: bytes) -> bytes:
    return hmac.digest(secret, purpose, "sha256")
