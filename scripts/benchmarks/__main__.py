"""Runs the benchmarks in this folder, one at a time, and prints each figure beside its baseline."""

import argparse
import importlib
from pathlib import Path

names = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py") if "\ndef rows(" in path.read_text())
parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
parser.add_argument("--quick", action="store_true", help="smaller sizes and fewer rounds")
parser.add_argument("chosen", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}; default: all")

if __name__ == "__main__":
    arguments = parser.parse_args()
    if unknown := set(arguments.chosen) - set(names):
        parser.error(f"no benchmark named {', '.join(unknown)}")
    for name in arguments.chosen or names:
        print(f"# {name}", flush=True)
        for row in importlib.import_module(f"scripts.benchmarks.{name}").rows(arguments.quick):
            print(row, flush=True)
