"""Converts a provider's usage object to step fields."""

from typing import Any


def read_openai_usage(usage: Any) -> dict[str, int]:
    """Read the usage of Chat Completions, Responses or embeddings. The input count includes cached tokens."""
    if not isinstance(usage, dict):
        return {}
    input_details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    output_details = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
    fields = _build_fields(
        _get_count(usage, "prompt_tokens", "input_tokens"),
        _get_count(usage, "completion_tokens", "output_tokens"),
        cached_input_tokens=_get_count(input_details, "cached_tokens")
        or _get_count(usage, "prompt_cache_hit_tokens", "cached_tokens"),
        # LiteLLM adds Anthropic's names to OpenAI's inclusive counts.
        cache_write_tokens=_get_count(input_details, "cache_write_tokens", "cache_creation_tokens")
        or _get_count(usage, "cache_creation_input_tokens"),
        reasoning_tokens=_get_count(output_details, "reasoning_tokens"),
        input_audio_tokens=_get_count(input_details, "audio_tokens"),
        output_audio_tokens=_get_count(output_details, "audio_tokens"),
    )
    include_reasoning_tokens(fields, usage.get("total_tokens"))
    return fields


def read_anthropic_usage(usage: Any) -> dict[str, int]:
    """Read the usage of Messages, whose input count excludes cache reads and writes."""
    if not isinstance(usage, dict):
        return {}
    uncached_tokens = _get_count(usage, "input_tokens")
    cache_read_tokens = _get_count(usage, "cache_read_input_tokens") or 0
    cache_write_tokens = _get_count(usage, "cache_creation_input_tokens") or 0
    return _build_fields(
        None if uncached_tokens is None else uncached_tokens + cache_read_tokens + cache_write_tokens,
        _get_count(usage, "output_tokens"),
        cached_input_tokens=cache_read_tokens,
        cache_write_tokens=cache_write_tokens,
        cache_write_1h_tokens=_get_count(usage.get("cache_creation"), "ephemeral_1h_input_tokens"),
        reasoning_tokens=_get_count(usage.get("output_tokens_details"), "thinking_tokens"),
    )


def read_gemini_usage(usage: Any) -> dict[str, int]:
    """Read `usage_metadata`, in snake case or camel case. Its output count excludes thinking tokens."""
    if not isinstance(usage, dict):
        return {}
    usage = {name.replace("_", "").lower(): value for name, value in usage.items()}
    if (prompt_tokens := _get_count(usage, "prompttokencount")) is None:
        return {}
    reasoning_tokens = _get_count(usage, "thoughtstokencount") or 0
    return _build_fields(
        prompt_tokens + (_get_count(usage, "tooluseprompttokencount") or 0),
        (_get_count(usage, "candidatestokencount") or 0) + reasoning_tokens,
        cached_input_tokens=_get_count(usage, "cachedcontenttokencount"),
        reasoning_tokens=reasoning_tokens,
        input_audio_tokens=_sum_audio_tokens(usage.get("prompttokensdetails")),
        output_audio_tokens=_sum_audio_tokens(usage.get("candidatestokensdetails")),
    )


def _sum_audio_tokens(details: Any) -> int:
    return sum(
        _get_count(item, "token_count", "tokenCount") or 0
        for item in (details if isinstance(details, list) else ())
        if isinstance(item, dict) and str(item.get("modality")).upper().endswith("AUDIO")
    )


def read_langchain_usage(usage: Any) -> dict[str, Any]:
    """Read `usage_metadata`, whose totals are inclusive. Subtotals can have the service tier as a prefix."""
    if not isinstance(usage, dict):
        return {}
    if usage.get("total_cost") == 0:  # A hit in LangChain's own cache repeats the original call's counts.
        return {"input_tokens": 0, "output_tokens": 0, "cost_usd": 0}
    input_details, output_details = usage.get("input_token_details"), usage.get("output_token_details")
    tier = next((name for name in ("flex", "priority") if _get_count(input_details, name) is not None), None)
    one_hour_tokens = _get_count(input_details, "ephemeral_1h_input_tokens") or 0
    fields: dict[str, Any] = _build_fields(
        _get_count(usage, "input_tokens"),
        _get_count(usage, "output_tokens"),
        cached_input_tokens=_get_count(input_details, "flex_cache_read", "priority_cache_read", "cache_read"),
        cache_write_tokens=(_get_count(input_details, "ephemeral_5m_input_tokens") or 0) + one_hour_tokens
        or _get_count(input_details, "flex_cache_creation", "priority_cache_creation", "cache_creation"),
        cache_write_1h_tokens=one_hour_tokens,
        reasoning_tokens=_get_count(output_details, "flex_reasoning", "priority_reasoning", "reasoning"),
        input_audio_tokens=_get_count(input_details, "audio"),
        output_audio_tokens=_get_count(output_details, "audio"),
    )
    include_reasoning_tokens(fields, usage.get("total_tokens"))
    return fields | {"service_tier": tier} if tier else fields


def read_langchain_response(usage: Any, response_metadata: Any) -> dict[str, Any]:
    """Return the usage, service tier and answering model of a LangChain message."""
    metadata = response_metadata if isinstance(response_metadata, dict) else {}
    model = metadata.get("model_name") or metadata.get("model")
    names = {"model": _collapse_repetition(model), "service_tier": read_service_tier(metadata)}
    return {field: name for field, name in names.items() if name} | read_langchain_usage(usage)


def read_service_tier(response: dict[str, Any]) -> str | None:
    """OpenAI has the tier in the response and Anthropic in its usage, where fast mode is a separate field."""
    usage = response["usage"] if isinstance(response.get("usage"), dict) else {}
    if usage.get("speed") == "fast":
        return "fast"
    return _collapse_repetition(response.get("service_tier") or usage.get("service_tier"))


def _collapse_repetition(name: Any) -> str | None:
    """LangChain concatenates the metadata strings of a stream's chunks, so a name can be repeated."""
    return name[: (name + name).find(name, 1)] if isinstance(name, str) and name else None


def include_reasoning_tokens(fields: dict[str, int], total_tokens: Any) -> None:
    """Some providers count reasoning tokens in `total_tokens` but not in the output."""
    if "reasoning_tokens" in fields and "output_tokens" in fields:
        output_tokens = fields["output_tokens"] + fields["reasoning_tokens"]
        if total_tokens == fields.get("input_tokens", 0) + output_tokens:
            fields["output_tokens"] = output_tokens


def _get_count(usage: Any, *names: str) -> int | None:
    """Return the first of `names` that is a non-negative integer in `usage`."""
    if isinstance(usage, dict):
        for name in names:
            if type(count := usage.get(name)) is int and count >= 0:
                return count
    return None


def _build_fields(
    input_tokens: int | None, output_tokens: int | None, **subtotals: int | None
) -> dict[str, int]:
    """Omit unknown totals, and subtotals that are unknown or zero."""
    totals = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    return {name: count for name, count in totals.items() if count is not None} | {
        name: count for name, count in subtotals.items() if count
    }
