"""Routes that run a command, and where routes' variables come from."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wake_gateway.config.file import UNKNOWN_UPSTREAM, load_config
from wake_gateway.config.toml import ConfigError, expand_variables

ROUTE = '[routes.files]\nkind = "mcp"\ncommand = ["serve", "."]\n'


def route_in(folder, text, **options):
    (folder / "wake.toml").write_text(text)
    return load_config(folder / "wake.toml", **options).routes["files"]


def test_a_server_runs_in_the_folder_of_the_file_unless_told_otherwise(tmp_path):
    assert route_in(tmp_path, ROUTE).cwd == tmp_path
    assert route_in(tmp_path, ROUTE + 'cwd = "data"').cwd == tmp_path / "data"


@pytest.mark.parametrize(
    "keys",
    [
        'command = ["${WAKE_TEST_UNSET}"]',
        'command = ["serve"]\nenv = { KEY = "${WAKE_TEST_UNSET}" }',
        'command = ["serve"]\ncwd = "${WAKE_TEST_UNSET}"',
        'upstream = "${WAKE_TEST_UNSET}/mcp"',
    ],
)
def test_only_the_gateway_needs_a_routes_variables(tmp_path, keys):
    text = f'[routes.files]\nkind = "mcp"\n{keys}'

    assert route_in(tmp_path, text).upstream in ("", UNKNOWN_UPSTREAM)
    with pytest.raises(ConfigError, match=r"routes.files.\S+ uses \$\{WAKE_TEST_UNSET\}"):
        route_in(tmp_path, text, serving=True)


def test_the_secrets_file_gives_what_the_environment_lacks(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "secrets.toml").write_text('WAKE_TEST_A = "${kept}"\nWAKE_TEST_B = "stored"')
    monkeypatch.setenv("WAKE_TEST_B", "exported")
    text = 'data_dir = "data"\n' + ROUTE + 'env = { A = "${WAKE_TEST_A}", B = "${WAKE_TEST_B}" }'

    assert route_in(tmp_path, text, serving=True).env == {"A": "${kept}", "B": "exported"}

    (tmp_path / "data" / "secrets.toml").write_text("WAKE_TEST_A = 1")
    assert route_in(tmp_path, text).env["A"] == "${WAKE_TEST_A}"
    with pytest.raises(ConfigError, match="WAKE_TEST_A: expected a quoted string"):
        route_in(tmp_path, text, serving=True)


@pytest.mark.parametrize(
    ("text", "expanded"),
    [("${A:-x}", "a"), ("${EMPTY:-x}", "x"), ("${B:-}", ""), ("${B:-${A}}/${A}", "a/a"), ("$A ${", "$A ${")],
)
def test_a_variable_may_have_a_default(text, expanded):
    assert expand_variables(text, "", variables={"A": "a", "EMPTY": ""}) == expanded


@given(st.text())
def test_a_variables_value_is_never_expanded(value):
    assert expand_variables("<${A}${B:-${A}}>", "", variables={"A": value}) == f"<{value}{value}>"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ROUTE + 'upstream = "http://127.0.0.1:1/"', "upstream is for a server on HTTP"),
        (ROUTE + 'headers = { a = "b" }', "headers is for a server on HTTP"),
        (ROUTE.replace('"mcp"', '"a2a"'), 'needs kind = "mcp"'),
        (ROUTE.replace('["serve", "."]', '"serve ."'), "routes.files.command: expected a list"),
        (ROUTE.replace('"serve", "."', ""), "or else command"),
        (ROUTE.replace("serve", " "), "command starts with the program"),
        (ROUTE.replace("serve", "a\\u0000"), "NUL"),
        (ROUTE + "env = { PORT = 80 }", "expected a quoted string"),
        (ROUTE + 'env = { "A=B" = "" }', "env: a name"),
        (ROUTE + "timeout = 30", "not a length of time"),
        ('[routes.files]\nkind = "mcp"\nupstream = "http://127.0.0.1:1/"\ncwd = "."', "cwd is for a stdio server"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)):
        route_in(tmp_path, text, serving=True)
