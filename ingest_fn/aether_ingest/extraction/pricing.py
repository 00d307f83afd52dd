"""The cost of a model call, from AETHER_MODEL_PRICES or else from the genai-prices package."""

from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from math import isnan, nan
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter, ValidationError

from aether.normalization.model_names import select_monitored_model
from aether.settings import ConfigurationError, get_variable
from aether.wire.fields import Amount, format_validation_error
from aether.wire.run import Step
from aether_ingest.extraction.price_matching import find_price_list_entry, is_free_model

_STANDARD_SERVICE_TIERS = ("", "auto", "default", "standard", "standard_only", "on_demand")
_PRICE_CONTEXT_KEYS = ("service_tier", "processing", "speed")
_UNRECORDED_OUTPUT_PRICES = ("output_image_mtok", "output_video_mtok")


class Price(BaseModel, extra="forbid"):
    """US dollars per million tokens."""

    input_mtok: Amount
    output_mtok: Amount
    cache_read_mtok: Amount | None = None
    cache_write_mtok: Amount | None = None
    cache_write_1h_mtok: Amount | None = None
    input_audio_mtok: Amount | None = None
    output_audio_mtok: Amount | None = None


class PriceTier(NamedTuple):
    """US dollars per token and per request, for a call with more than `threshold` input tokens.

    An unknown rate is NaN.
    """

    threshold: int
    input: float
    cache_read: float
    cache_write: float
    cache_write_1h: float
    input_audio: float
    output: float
    output_audio: float
    reasoning: float
    request: float


@cache
def load_price_overrides() -> dict[str, dict[str, Any]]:
    """Parse AETHER_MODEL_PRICES into prices by model name."""
    try:
        prices = TypeAdapter(dict[str, Price]).validate_json(get_variable("AETHER_MODEL_PRICES") or "{}")
    except ValidationError as error:
        raise ConfigurationError(f"AETHER_MODEL_PRICES: {format_validation_error(error)}") from None
    return {model: price.model_dump(exclude_none=True) for model, price in prices.items()}


def _get_rate(price: Any, threshold: int) -> float:
    """`price` is a number, None, or the tiered price of genai-prices."""
    if not hasattr(price, "tiers"):
        return float(price or 0)
    return float(next((tier.price for tier in price.tiers[::-1] if threshold >= tier.start), price.base))


def _get_list_prices(
    model: str, provider: str | None, service_tier: str, timestamp: datetime
) -> dict[str, Any] | None:
    """Return None if the model has no price per token in `service_tier`. A NaN price is unknown."""
    if (entry := find_price_list_entry(model, provider)) is None:
        return None
    context = None
    if service_tier not in _STANDARD_SERVICE_TIERS:
        context = dict.fromkeys(_PRICE_CONTEXT_KEYS, service_tier)
        if not entry.is_own_listing or not any(
            variant.when.items() <= context.items()
            and (variant.constraint is None or variant.constraint.active(timestamp))
            for variant in entry.model_info.price_variants or ()
        ):
            return None
    listed_prices = vars(entry.model_info.get_prices(timestamp, context))
    prices = {key: price for key, price in listed_prices.items() if price is not None}
    if prices and not prices.keys() & {"input_mtok", "requests_kcount"}:
        return None  # billed by duration, character or page
    if any(key in prices for key in _UNRECORDED_OUTPUT_PRICES):
        prices["output_mtok"] = nan
    # Gemini lists an audio price only where it differs from the text price.
    input_audio_price = prices.get("input_mtok") if "gemini" in entry.model_info.id else nan
    defaults = {"cache_write_1h_mtok": nan, "input_audio_mtok": input_audio_price, "output_audio_mtok": nan}
    return defaults | prices if prices else {}


@lru_cache(4096)
def _get_price_tiers(
    model: str,
    requested_model: str | None,
    provider: str | None,
    service_tier: str | None,
    date_ordinal: int,
    half_hour: int,
) -> list[PriceTier]:
    """Return the tiers, highest first. List prices depend on the date, and some on the time of day."""
    overrides = load_price_overrides()
    prices = overrides.get(model)
    if prices is None and requested_model:
        prices = overrides.get(select_monitored_model(model, requested_model, provider))
    if prices is None and is_free_model(model, provider):
        prices = {}
    if prices is None:
        timestamp = datetime.fromordinal(date_ordinal).replace(tzinfo=UTC) + timedelta(minutes=30 * half_hour)
        prices = _get_list_prices(model, provider, (service_tier or "").lower(), timestamp)
    if prices is None:
        return []
    input_price, output_price = prices.get("input_mtok"), prices.get("output_mtok")
    write_price = prices.get("cache_write_mtok", input_price)
    token_prices = [
        input_price,
        prices.get("cache_read_mtok", input_price),
        write_price,
        prices.get("cache_write_1h_mtok", write_price),
        prices.get("input_audio_mtok", input_price),
        output_price,
        prices.get("output_audio_mtok", output_price),
        prices.get("output_reasoning_mtok", output_price),
    ]
    thresholds = {tier.start for price in token_prices for tier in getattr(price, "tiers", ())}
    return [
        PriceTier._make(
            [
                threshold,
                *(_get_rate(price, threshold) / 1e6 for price in token_prices),
                _get_rate(prices.get("requests_kcount"), threshold) / 1e3,
            ]
        )
        for threshold in sorted({-1, *thresholds}, reverse=True)
    ]


def compute_step_cost(step: Step, timestamp: datetime) -> float | None:
    """Return the cost in US dollars at `timestamp` (UTC), or None if a price or a count is not known.

    The Decimal arithmetic of genai-prices would take longer than all the rest of ingestion, so this uses
    floats. A test compares the two results for every listed model.
    """
    if not step.model:
        return None
    half_hour = timestamp.hour * 2 + timestamp.minute // 30
    for tier in _get_price_tiers(
        step.model, step.requested_model, step.provider, step.service_tier, timestamp.toordinal(), half_hour
    ):
        if (step.input_tokens or 0) > tier.threshold:
            cost = _compute_input_cost(step, tier) + _compute_output_cost(step, tier) + tier.request
            return None if isnan(cost) else cost
    return None


def _compute_input_cost(step: Step, tier: PriceTier) -> float:
    """Return NaN if a subtotal exceeds its total or has no rate."""
    input_tokens, audio_tokens = step.input_tokens or 0, step.input_audio_tokens or 0
    read_tokens, write_tokens = step.cached_input_tokens or 0, step.cache_write_tokens or 0
    uncached_tokens = input_tokens - read_tokens - write_tokens
    if uncached_tokens < -0.5:  # The counts of a check are means, which have rounding errors.
        return nan
    cost = uncached_tokens * tier.input + read_tokens * tier.cache_read + write_tokens * tier.cache_write
    if one_hour_tokens := step.cache_write_1h_tokens:
        is_possible = one_hour_tokens <= write_tokens
        cost += one_hour_tokens * (tier.cache_write_1h - tier.cache_write) if is_possible else nan
    if audio_tokens and tier.input_audio != tier.input:
        # No count tells how many of the cached tokens are audio.
        is_known = audio_tokens <= input_tokens and not read_tokens
        cost += audio_tokens * (tier.input_audio - tier.input) if is_known else nan
    return cost


def _compute_output_cost(step: Step, tier: PriceTier) -> float:
    """Return NaN if a subtotal exceeds its total or has no rate."""
    audio_tokens, reasoning_tokens = step.output_audio_tokens or 0, step.reasoning_tokens or 0
    text_tokens = (step.output_tokens or 0) - audio_tokens - reasoning_tokens
    if text_tokens < -0.5:
        return nan
    cost = text_tokens * tier.output if text_tokens else 0
    if audio_tokens:
        cost += audio_tokens * tier.output_audio
    if reasoning_tokens:
        cost += reasoning_tokens * tier.reasoning
    return cost
