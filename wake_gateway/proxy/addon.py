"""The addon that mitmproxy loads."""

import logging

from mitmproxy import ctx
from mitmproxy.addonmanager import Loader

from wake_collector.errors import WakeError
from wake_gateway.config.file import load_config
from wake_gateway.proxy import host
from wake_gateway.proxy.service import Service

logger = logging.getLogger("wake")


class Wake:
    def __init__(self) -> None:
        self._service: Service | None = None
        # The stock adapter's hooks go here, to keep their place among the user's other addons.
        self.addons: list[object] = []

    def load(self, loader: Loader) -> None:
        host.hold_listeners()
        host.outlive_output()
        loader.add_option("wake_config", str, "", "The wake.toml to use. Default: $WAKE_CONFIG, else this folder's.")
        loader.add_option(
            "wake_adapter",
            str,
            "auto",
            "What carries routes. auto is direct, the faster, unless other addons or options need mitmproxy's flows.",
            choices=("auto", "direct", "stock"),
        )

    async def running(self) -> None:
        """mitmproxy exits with status 1 when an error is logged here."""
        host.hold_scripts()
        try:
            host.check_options()
            config = load_config(ctx.options.wake_config, serving=True)
            why_stock = host.why_flows_are_needed(self)
            if why_stock and ctx.options.wake_adapter == "auto":
                logger.info("Routes go through mitmproxy's own flows, which are slower, because %s.", why_stock)
            is_direct = ctx.options.wake_adapter == "direct" or (ctx.options.wake_adapter == "auto" and not why_stock)
            self._service = Service(config, is_direct=is_direct, keeps_builtins=bool(why_stock))
            self.addons.append(self._service.hooks)
            await self._service.start()
        except (WakeError, OSError) as error:
            logger.error("wake: %s", error)
            await self.done()

    async def done(self) -> None:
        if (service := self._service) is not None:
            self._service = None
            await service.stop()
