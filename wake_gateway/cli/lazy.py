"""A command's module loads only when it is used, so that `wake halt` starts at once."""

import importlib
import keyword
from collections.abc import Mapping
from typing import Any, cast

import click


class LazyGroup(click.Group):
    """A group of commands. `modules` maps each command to the module that has a function of the same name."""

    def __init__(self, *, modules: Mapping[str, str], **options: Any) -> None:
        super().__init__(**options)
        self._modules = modules

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self._modules, *self.commands]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._modules:
            return super().get_command(ctx, cmd_name)
        module = importlib.import_module(f"{__package__}.commands.{self._modules[cmd_name]}")
        return cast(click.Command, getattr(module, f"{cmd_name}_" if keyword.iskeyword(cmd_name) else cmd_name))
