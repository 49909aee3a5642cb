"""The CA whose certificates the forward proxy shows inside tunnels."""

from pathlib import Path

from mitmproxy import certs
from mitmproxy.options import CONF_BASENAME, KEY_SIZE

from wake_collector.log.durable import create_once


def folder(home: Path) -> Path:
    return home / "keys" / "proxy"


def create(home: Path) -> None:
    store = folder(home)
    if not (store / f"{CONF_BASENAME}-ca.pem").exists():
        store.mkdir(mode=0o700, parents=True, exist_ok=True)
        certs.CertStore.create_store(store, CONF_BASENAME, KEY_SIZE, organization="Wake", cn="Wake forward proxy")
        for path in store.iterdir():
            path.chmod(0o600)
    create_once(home / "public" / "proxy-ca.pem", (store / f"{CONF_BASENAME}-ca-cert.pem").read_bytes(), 0o644)
