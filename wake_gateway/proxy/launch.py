"""Runs mitmdump with Wake's addon, in this process."""

import sys
from importlib.metadata import files
from pathlib import Path

from mitmproxy.tools.main import mitmdump

from wake_collector.errors import WakeError


def addon_file() -> Path:
    installed = [Path(str(file.locate())) for file in files("wake-gateway") or () if file.match("addons/wake.py")]
    # A checkout's own copy comes first, since an editable install doesn't follow edits to it.
    for path in (Path(__file__).parents[2] / "addons" / "wake.py", *installed):
        if path.is_file():
            return path.resolve()
    raise WakeError("this installation has lost addons/wake.py. Install wake-gateway again")


def run_gateway(config_path: Path, arguments: list[str]) -> None:
    sys.argv[0] = "wake gateway"
    mitmdump(["-s", str(addon_file()), "--set", f"wake_config={config_path}", *arguments])
