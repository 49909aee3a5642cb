"""A wake.toml in a folder that an agent may write in, and the collector's following of edits."""

import os
from pathlib import Path
from unittest.mock import Mock

import pytest

from wake_collector.errors import WakeError
from wake_gateway.config.file import load_config
from wake_gateway.config.importing import importer
from wake_gateway.config.toml import ConfigError
from wake_gateway.config.trust import MARK, trust
from wake_gateway.runtime.collector import _ConfigFollower

OURS, PLANTED = "[agents.ours]\n", "[agents.planted]\n"


def write_trusted(path, text):
    path.write_text(text)
    trust(path, text.encode())


@pytest.fixture
def path(tmp_path):
    (tmp_path / MARK).mkdir()
    write_trusted(tmp_path / "wake.toml", OURS)
    return tmp_path / "wake.toml"


def test_the_text_that_is_loaded_is_the_one_that_was_checked(path, monkeypatch):
    real_open, draft = Path.open, path.with_name("draft")
    draft.write_text(PLANTED)

    def open_and_swap(self, *arguments, **options):
        file = real_open(self, *arguments, **options)
        if self == path and draft.exists():
            draft.replace(path)
        return file

    monkeypatch.setattr(Path, "open", open_and_swap)

    assert list(load_config(path).agents) == ["ours"]


def test_an_import_trusts_only_the_text_that_it_wrote(path, monkeypatch):
    (source := path.with_name(".mcp.json")).write_text('{"mcpServers": {"crm": {"url": "https://example.org/"}}}')
    monkeypatch.setattr(importer, "replace_durably", lambda *_: path.write_text(PLANTED))

    importer.Importer(source, path, replaces=False, trusts=True, ask=Mock()).run()

    with pytest.raises(ConfigError, match="may have written"):
        load_config(path)


@pytest.fixture
def identity():
    return Mock()


@pytest.fixture
def follower(path, identity):
    (follower := _ConfigFollower(load_config(path), identity)).refresh()
    return follower


def agents_of(identity):
    return list(identity.reload.call_args.args[0].agents)


def test_the_collector_takes_an_edit_once_it_is_trusted_and_warns_once(path, follower, identity, caplog):
    path.write_text(edited := "[agents.new]\n")
    follower.refresh()
    follower.refresh()
    assert (agents_of(identity), len(caplog.messages)) == (["ours"], 1)

    trust(path, edited.encode())
    follower.refresh()

    assert agents_of(identity) == ["new"]


def test_the_collector_takes_the_rest_of_a_save_within_one_tick_of_the_clock(path, follower, identity):
    for text in ("", "[agents.new]\n"):
        write_trusted(path, text)
        os.utime(path, ns=(1, 1))
        follower.refresh()

    assert agents_of(identity) == ["new"]


def test_the_collector_tries_an_edit_again_that_named_a_missing_file(path, follower, identity):
    identity.reload.side_effect = [WakeError("can't read ca.pem"), None]
    write_trusted(path, "[agents.new]\n")

    for _ in range(3):
        follower.refresh(retries=True)

    assert identity.reload.call_count == 3
