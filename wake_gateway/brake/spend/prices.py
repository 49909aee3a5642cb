"""What a model's tokens cost: from wake.toml, or else from the tables that genai-prices carries."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from wake_collector.content.models.usage import Usage
from wake_gateway.config.policies.spend import NANODOLLARS, PriceSettings

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

MAX_MODEL_LENGTH = 256
DEFAULT_MAX_OUTPUT = 128_000
"""The most tokens in one reply, of a model that nothing says more about."""

# genai-prices doesn't have these.
_MAX_OUTPUT = {"gpt-3.5": 4096, "gpt-4-": 8192, "gpt-4o": 16_384, "gpt-4.1": 32_768, "gemini-": 65_536}
# OpenTelemetry's names, where genai-prices has another.
_PROVIDER_IDS = {
    "aws.bedrock": "aws",
    "azure.ai.inference": "azure",
    "azure.ai.openai": "azure",
    "gcp.gemini": "google",
    "gcp.vertex_ai": "google",
    "mistral_ai": "mistral",
    "x_ai": "x-ai",
}
_PER_TOKEN = NANODOLLARS / 1e6


class Rates(msgspec.Struct, frozen=True):
    """USD per million tokens, and per thousand requests."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    requests: float = 0

    def cost(self, usage: Usage) -> int:
        """In nanodollars."""
        fresh = max(usage.input - usage.cache_read - usage.cache_write, 0)
        total = fresh * self.input + usage.output * self.output + self.requests * 1000
        total += usage.cache_read * (self.input if self.cache_read is None else self.cache_read)
        total += usage.cache_write * (self.input if self.cache_write is None else self.cache_write)
        return round(total * _PER_TOKEN)

    def worst_cost(self, usage: Usage) -> int:
        """Whatever the provider's cache does with the input."""
        dearest = max(self.input, self.cache_read or 0, self.cache_write or 0)
        return round((usage.input * dearest + usage.output * self.output + self.requests * 1000) * _PER_TOKEN)


class Prices:
    """Finds a model's rates. The gateway's limits and `wake usage` both ask it."""

    def __init__(self, configured: Mapping[str, PriceSettings]) -> None:
        self._configured = configured
        self._given = {
            name: Rates(it.input, it.output, it.cache_read, it.cache_write) for name, it in configured.items()
        }

    def is_ready_for(self, model: str) -> bool:
        """False if `rates` would first have to `load_library`, which takes about half a second."""
        return model in self._configured or load_library.cache_info().currsize > 0

    def rates(self, provider: str, model: str, input_tokens: int, when: float) -> Rates | None:
        """None if the model has no price. Some cost more for a long input, or at some hours."""
        if given := self._given.get(model):
            return given
        if len(model) <= MAX_MODEL_LENGTH:
            for start, rates in _tiers(provider, model, int(when // 60)):
                if input_tokens > start:
                    return rates
        return None

    def max_output(self, model: str) -> int:
        if (given := self._configured.get(model)) and given.max_output_tokens is not None:
            return given.max_output_tokens
        return next((most for start, most in _MAX_OUTPUT.items() if model.startswith(start)), DEFAULT_MAX_OUTPUT)


@cache
def load_library() -> "Sequence[Provider]":
    from genai_prices.data import providers

    return providers


@lru_cache(1024)
def _tiers(provider: str, model: str, minute: int) -> Sequence[tuple[int, Rates | None]]:
    """The rates for more than so many input tokens, the longest input first."""
    if (listed := _listed(provider, model.lower())) is None:
        return ()
    price = listed.get_prices(datetime.fromtimestamp(minute * 60, UTC))
    parts = (price.input_mtok, price.output_mtok, price.cache_read_mtok, price.cache_write_mtok, price.requests_kcount)
    tiers = []
    for start in sorted({-1, *(tier.start for part in parts for tier in getattr(part, "tiers", ()))}, reverse=True):
        fresh, output, cache_read, cache_write, requests = (_at_tier(part, start + 1) for part in parts)
        rates = None if fresh is None else Rates(fresh, output or 0, cache_read, cache_write, requests or 0)
        tiers.append((start, rates))
    return tiers


@lru_cache(1024)
def _listed(provider: str, model: str) -> "ModelInfo | None":
    """The library's own search remembers every name that it fails to find, and callers choose the names."""
    if provider == "ollama" or not model:
        return None
    providers, wanted = list(load_library()), _PROVIDER_IDS.get(provider, provider)
    # Many servers speak another's API, so the model's maker is asked next, and then the reseller of "maker/model".
    likely = [each for each in providers if each.id == wanted]
    likely += [each for each in providers if each.model_match and each.model_match.is_match(model)]
    likely += [each for each in providers if each.id == ("openrouter" if "/" in model else "openai")]
    return next(filter(None, (each.find_model(model, all_providers=providers) for each in likely)), None)


def _at_tier(price: Any, input_tokens: int) -> float | None:
    if hasattr(price, "tiers"):
        price = next((tier.price for tier in reversed(price.tiers) if input_tokens > tier.start), price.base)
    return None if price is None else float(price)
