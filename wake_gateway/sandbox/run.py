"""Sets one run up, in order: its link to the gateway, its files, its sandbox, its charter and its command."""

import asyncio
import os
import secrets
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from hashlib import sha256
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from wake.schema.names import names_under_any
from wake_collector.errors import WakeError
from wake_gateway.brake.control.client import Control
from wake_gateway.brake.control.results import ChangeResult
from wake_gateway.config.file import Config
from wake_gateway.sandbox import clients, environment, git
from wake_gateway.sandbox.attachment import Attachment
from wake_gateway.sandbox.files import credentials, guards, policy
from wake_gateway.sandbox.files.marks import marked
from wake_gateway.sandbox.files.view import View
from wake_gateway.sandbox.files.watch import EMPTY_FILE, GuardWatch
from wake_gateway.sandbox.link import Guard, Ports, SandboxSpec, Welcome
from wake_gateway.sandbox.process import SandboxProcess, find_bubblewrap
from wake_gateway.sandbox.providers import PROVIDERS
from wake_gateway.sandbox.session import Session
from wake_gateway.sandbox.terminal import Terminal

HOME, CA_FILE = "/run/wake/home", "/run/wake/ca.pem"
LOGGED_ARGUMENTS, LOGGED_CHARACTERS = 32, 256


class RunRequest(msgspec.Struct, frozen=True):
    """What the operator asked `wake run` for."""

    agent: str
    command: tuple[str, ...]
    subject: str | None = None
    charter_file: Path | None = None
    charter: dict[str, Any] | None = None
    read: tuple[Path, ...] = ()
    write: tuple[Path, ...] = ()
    variables: dict[str, str] = {}
    is_confined: bool = True


class Run:
    """One `wake run`. Making it checks what can be checked without Wake, and changes nothing."""

    def __init__(self, request: RunRequest, show: Callable[[str], None]) -> None:
        self._request, self._show = request, show
        self._variables = environment.inherited(os.environ)
        folder, name = Path.cwd(), secrets.token_hex(5)
        self._view = view = policy.chosen_view(folder, request.read, request.write) if request.is_confined else None
        self._writable = sorted(each for each in view.chosen if view.mounts[each] == "write") if view else []
        self._bubblewrap = find_bubblewrap(self._writable) if view else ""
        token_id = str(uuid.uuid4())
        self._charter = None if request.charter is None else _for_one_run(request.charter, request, name, token_id)
        self._spec = SandboxSpec(
            id=f"sandbox-{name}",
            agent=request.agent,
            subject=request.subject,
            token_id=token_id,
            since=time.time(),
            command=[_logged(each) for each in request.command[:LOGGED_ARGUMENTS]],
            folder=_logged(folder, 4096),
            writable=[_logged(each, 4096) for each in self._writable],
            is_confined=request.is_confined,
            charter=str(self._charter["id"]) if self._charter else None,
        )

    def execute(self, config: Config) -> int:
        """Returns the command's exit status."""
        attachment = Attachment(control := Control(config), self._spec)
        # The gateway lists the sandbox until its link closes, and may be stopped before this process exits.
        with attachment.connection:
            return self._execute(config, control, attachment)

    def _execute(self, config: Config, control: Control, attachment: Attachment) -> int:
        view, welcome = self._view, attachment.welcome
        if welcome.stopped:
            raise WakeError(
                f"{self._spec.agent} was not started, because of {welcome.stopped}. See `wake halts` and `wake lift`, "
                "after `wake up` if Wake isn't running"
            )
        self._check_model_route(welcome)
        with ExitStack() as cleanup:
            bubblewrap, files = self._confine(view, config, welcome, cleanup) if view else ([], {})
            watch, terminal, spec = GuardWatch(view), Terminal(), self._spec
            process = SandboxProcess(bubblewrap, _ports(config) if view else Ports(0, 0, 0, 0), terminal.streams, files)
            cleanup.callback(process.end)
            if self._charter:
                source = Path(self._request.charter_file or "charter").name
                for note in control.ask(ChangeResult, "put_charter", terms=self._charter, source=source).notes:
                    self._show(note)
            session = Session(
                spec,
                process,
                terminal,
                watch,
                launch=lambda: self._launch(process, config, welcome),
                attach=lambda: Attachment(control, spec),
                show=self._show,
            )
            return asyncio.run(session.run(attachment))

    def _confine(
        self, view: View, config: Config, welcome: Welcome, cleanup: ExitStack
    ) -> tuple[list[str], dict[str, bytes]]:
        """The command line of bubblewrap, and the files to put in the sandbox."""
        required = [*guards.of_config(config), *guards.of_python(), *welcome.guards]
        if charter := self._request.charter_file:
            required.append(Guard(str(charter.absolute()), "the run's charter"))
        view.guard(required)
        for folder in filter(Path.is_dir, self._writable):
            required += cleanup.enter_context(marked(folder, config.path.resolve()))
        policy.complete(view, self._request.command[0], (self._variables | self._request.variables).get("PATH", ""))
        hidden = self._hide_credentials(view, config)
        view.guard(required)
        guarded = [_logged(path, 4096) for path in view.required if view.mounts.get(path) in ("read", "hidden")]
        self._spec = msgspec.structs.replace(self._spec, guarded=guarded)
        own = ["--bind", str(self._home(config)), HOME, "--ro-bind", str(_ca_file(config)), CA_FILE]
        # These look empty, since Git and Codex stop at a file that they can't open.
        (empty := config.home / "run" / "empty").touch()
        for path in (EMPTY_FILE, *(each for each in map(Path.resolve, hidden) if view.is_shared(each.parent))):
            own += ["--ro-bind", str(empty), str(path)]
        folder = Path.cwd()
        files = git.files(each.relative_to(folder) for each in hidden if each.is_relative_to(folder))
        return [self._bubblewrap, *view.arguments(), *own, "--remount-ro", "/", "--chdir", str(folder)], files

    def _hide_credentials(self, view: View, config: Config) -> list[Path]:
        known = credentials.known_secrets(config)
        hidden = [path for folder in sorted(view.chosen) for path in policy.narrow(view, folder, known)]
        if view.is_shared(own := config.path.resolve()) and own not in view.chosen and credentials.holds_secret(own):
            view.restrict(own, "hidden")
            hidden.append(own)
        for name in map(os.path.relpath, hidden):
            self._show(f"hid {name} from the agent, since it holds a credential. `--read {name}` shows it.")
        return hidden

    def _home(self, config: Config) -> Path:
        """Each agent keeps a home for each user that it acts for, which nothing outside a sandbox reads."""
        agent, subject = self._request.agent, self._request.subject
        homes = config.home / "run" / "homes"
        homes.mkdir(mode=0o700, parents=True, exist_ok=True)
        home = homes / f"{quote(agent, safe='')[:64]}-{sha256(repr((agent, subject)).encode()).hexdigest()[:12]}"
        home.mkdir(exist_ok=True)
        clients.prepare_home(home)
        return home

    def _launch(self, process: SandboxProcess, config: Config, welcome: Welcome) -> None:
        request, view, routes = self._request, self._view, welcome.routes
        url = environment.url_at(process.ports.routes)
        command = clients.configured(request.command, url, routes, is_confined=view is not None)
        home, ca_file = (HOME, CA_FILE) if view else (str(Path.home()), str(_ca_file(config)))
        variables = clients.QUIET | self._variables | {"HOME": home, "PWD": str(Path.cwd())}
        variables |= {"GIT_CONFIG_SYSTEM": git.CONFIG_FILE} if view else {}
        variables |= environment.leading_to_wake(request.agent, process.ports, routes, ca_file) | request.variables
        process.launch(command, variables, [str(each) for each in (view.chosen if view else ()) if each.is_socket()])

    def _check_model_route(self, welcome: Welcome) -> None:
        name = clients.PROVIDER_OF_CLIENT.get(Path(self._request.command[0]).name)
        if name and not environment.route_of(name, welcome.routes):
            key = next(iter(PROVIDERS[name].keys))
            self._show(
                f"no model route of {self._spec.agent}'s leads to {name}. Add [routes.{name}] to wake.toml, or stop "
                f"Wake and set {key} for `wake run`."
            )


def _for_one_run(terms: dict[str, Any], request: RunRequest, name: str, token_id: str) -> dict[str, Any]:
    """The charter under an id of its own and on this run's token, so that each run has its own counts."""
    named, under = terms.get("agents"), names_under_any(filter(None, (request.agent, request.subject)))
    if named and not (isinstance(named, list) and any(each in named for each in under)):
        raise WakeError(f"{request.charter_file} is a charter for {named}, and doesn't cover {request.agent}")
    kept = {key: value for key, value in terms.items() if key != "agents"}
    return kept | {"id": f"{terms.get('id', 'run')}-{name}", "tokens": [token_id]}


def _ports(config: Config) -> Ports:
    """The gateway's own numbers, so that a client which is set up for Wake on this machine works inside too."""
    gateway = config.gateway
    proxy = gateway.proxy_listen.port if gateway.proxy_listen else 0
    return Ports(gateway.listen.port, proxy, gateway.rules_listen.port, config.collector.listen.port)


def _ca_file(config: Config) -> Path:
    return config.home / "public" / "proxy-ca.pem"


def _logged(text: object, length: int = LOGGED_CHARACTERS) -> str:
    return os.fsencode(str(text)).decode(errors="replace")[:length]
