"""Finds a model in the price list of the provider that served it. Another seller's price is never used."""

import re
from functools import lru_cache
from typing import NamedTuple

lazy from genai_prices.data_snapshot import find_provider_by_id, get_snapshot  # This takes half a second.
lazy from genai_prices.types import ModelInfo, Provider

_LOCAL_PROVIDER = re.compile(r"ollama|lm[-_ ]?studio|llama[-_.]?(cpp|file)|gpt4all")
_PROVIDER_ALIASES = {"x_ai": "x-ai", "togetherai": "together", "fireworks_ai": "fireworks", "gcp": "google"}
_CLIENT_PROVIDERS = frozenset({"openai", "anthropic", "google"})
"""Instrumentations report these for any model that is called through the provider's client or framework."""
_FRAMEWORK_NAME = re.compile(r"lang(chain|graph)|litellm|llama.?index|crewai|strands|pydantic|autogen|agno")
_PROPRIETARY_MODEL = re.compile(r"claude|gemini|grok|(ft:)?gpt-(?!oss)|o\d|text-embedding-(3|ada)")
"""A gateway can only forward these to their vendor. Any host can serve other models at its own price."""
_RESOURCE_PREFIX = re.compile(r"^arn:aws[^/]*/|^(.*/)?(projects|publishers)/.*/models/|^models/")
_BEDROCK_ID = re.compile(
    r"([a-z-]+\.)?(ai21|amazon|anthropic|cohere|deepseek|google|meta|minimax|mistral|moonshot(ai)?|nvidia"
    r"|openai|qwen|writer|xai|zai)\.[a-z]"
)
_LOCAL_TAG = re.compile(r":(latest|[\dx.]+[bm]\b.*|.*cloud)$|\.gguf$")
_PROVIDER_PREFIX = re.compile(r"([\w.-]+)[/:](.+)")
MAX_PREFIX_COUNT = 10


class PriceListEntry(NamedTuple):
    model_info: ModelInfo
    is_own_listing: bool
    """False if the provider resells the model at the standard price of its vendor, as Azure does."""


def is_free_model(model: str, provider: str | None) -> bool:
    """Whether no provider bills the call: a model on a local runtime, or OpenRouter's `:free` variant."""
    name = model.lower()
    prefix = match[1] if (match := _PROVIDER_PREFIX.match(name)) else ""
    is_local = _LOCAL_PROVIDER.search(f"{provider} {prefix}".lower()) and not name.endswith("cloud")
    return bool(is_local) or name.endswith(":free")


@lru_cache(1024)
def find_price_list_entry(model: str, provider_name: str | None) -> PriceListEntry | None:
    name = _RESOURCE_PREFIX.sub("", model.lower())
    provider = _find_provider(provider_name or "")
    if _LOCAL_TAG.search(name) or name.count("/") + name.count(":") > MAX_PREFIX_COUNT:
        return None
    is_reseller = provider is not None and provider.id not in _CLIENT_PROVIDERS
    if not is_reseller and _BEDROCK_ID.match(unqualified_name := name.rpartition("/")[2]):
        return _find_entry(_find_provider("aws"), unqualified_name)
    if entry := _find_entry(provider, name):
        return entry
    if match := _PROVIDER_PREFIX.match(name):
        prefix_provider = _find_provider(match[1])
        if provider and is_reseller:  # The prefix is the provider's name or a route, as in bedrock/converse/.
            is_redundant = prefix_provider is provider or provider.id in ("aws", "azure")
            return find_price_list_entry(match[2], provider.id) if is_redundant else None
        if prefix_provider and (_is_vendor_implied(provider_name) or _PROPRIETARY_MODEL.match(match[2])):
            return find_price_list_entry(match[2], prefix_provider.id)
        if match[1] != "ft" and _PROPRIETARY_MODEL.match(match[2]):
            return find_price_list_entry(match[2], None)
    if is_reseller or not (_is_vendor_implied(provider_name) or _PROPRIETARY_MODEL.match(name)):
        return None
    return _find_entry(_find_vendor(name), name)


def _is_vendor_implied(provider_name: str | None) -> bool:
    """Whether `provider_name` is missing or names a library, so that only the model identifies the seller."""
    if not provider_name or _FRAMEWORK_NAME.search(provider_name.lower()):
        return True
    provider = _find_provider(provider_name)
    return provider is not None and provider.id in _CLIENT_PROVIDERS


def _find_provider(provider_name: str) -> Provider | None:
    """Instrumentations qualify the name, as in `groq.chat` and `azure.ai.openai`."""
    name = provider_name.lower()
    if name.startswith(("azure", "az.")):
        name = "azure"
    elif "bedrock" in name:
        name = "aws"
    providers = get_snapshot().providers
    first_segment = name.partition(".")[0]
    return find_provider_by_id(
        providers, _PROVIDER_ALIASES.get(first_segment, first_segment)
    ) or find_provider_by_id(providers, name)


def _find_vendor(name: str) -> Provider | None:
    if name.startswith(("ft:", "text-embedding-3", "text-embedding-ada", "chatgpt-")):
        return _find_provider("openai")
    providers = get_snapshot().providers
    return next((item for item in providers if item.model_match and item.model_match.is_match(name)), None)


def _find_entry(provider: Provider | None, name: str) -> PriceListEntry | None:
    if provider and (model_info := provider.find_model(name, all_providers=get_snapshot().providers)):
        return PriceListEntry(model_info, any(model_info is listed for listed in provider.models))
    return None
