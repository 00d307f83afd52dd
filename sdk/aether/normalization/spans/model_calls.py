"""The model and usage of a span, from its attributes and from the provider's response if it has one."""

import re
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from aether.limits import MAX_AMOUNT, MAX_COUNT
from aether.normalization.spans import conventions
from aether.normalization.spans.attributes import (
    parse_dict_literal,
    parse_json_string,
    pop_attribute,
    pop_fields,
)
from aether.normalization.spans.span import Attributes, StepFields
from aether.normalization.token_usage import (
    include_reasoning_tokens,
    read_anthropic_usage,
    read_gemini_usage,
    read_langchain_response,
    read_langchain_usage,
    read_openai_usage,
    read_service_tier,
)

RESPONSE_ID = "gen_ai.response.id"

_validate_count = TypeAdapter[int](Annotated[int, Field(ge=0, le=MAX_COUNT)]).validator.validate_python
_validate_amount = TypeAdapter[float](Annotated[float, Field(ge=0, le=MAX_AMOUNT)]).validator.validate_python
_FIELD_BY_ATTRIBUTE = {name: field for field, names in conventions.TOKENS.items() for name in names}
_RESPONSE_ID_PREFIXES = ("chatcmpl", "cmpl-", "resp_", "msg_", "gen-")
_EXCLUSIVE_API = re.compile(r"anthropic|claude|bedrock|aws|amazon", re.IGNORECASE)
"""Matches the provider or model of an API whose own input count excludes cached tokens."""
_INCLUSIVE_API = re.compile(r"openai|azure|gpt|\bo\d|google|gcp|gemini|deepseek|grok", re.IGNORECASE)
"""With these, more cached tokens than input tokens is an invalid report, which is not priced."""


def pop_model_fields(attributes: Attributes, kind: str, output: Any) -> StepFields:
    """Return the model, usage and cost, and remove their attributes. `output` is the span's parsed output."""
    fields = pop_fields(attributes, _FIELD_BY_ATTRIBUTE, _validate_count)
    if (cost := pop_attribute(attributes, conventions.COST, _validate_amount)) is not None:
        fields["cost_usd"] = cost
    # Ignore the model of an agent span, which is often an alias of the full name on its child spans.
    if kind != "llm" and "input_tokens" not in fields and not _is_rerank_span(attributes):
        return fields

    response = _read_response(output) if kind == "llm" else {}
    if response_id := response.pop(RESPONSE_ID, None) or attributes.get("ai.response.id"):
        attributes.setdefault(RESPONSE_ID, response_id)
    response |= _read_langsmith_usage(attributes) | _read_vercel_usage(attributes, fields)
    has_response_model = any(attributes.get(name) for name in conventions.RESPONSE_MODEL)
    model = pop_attribute(attributes, conventions.MODEL, str)
    response_model = response.pop("model", None) or attributes.get("llm.response.model_name")
    if has_response_model or not isinstance(response_model, str) or response_model == model:
        fields["model"] = model
    else:
        fields |= {"model": response_model, "requested_model": model}
    fields["provider"] = pop_attribute(attributes, conventions.PROVIDER, str)
    tier = response.pop("service_tier", None) or pop_attribute(attributes, conventions.SERVICE_TIER, str)
    fields["service_tier"] = "fast" if attributes.get("speed") == "fast" else tier

    if response.get("cost_usd") == 0:  # a local cache hit
        return {name: value for name, value in fields.items() if name not in conventions.TOKENS} | response
    total_tokens = next((attributes[name] for name in conventions.TOTAL_TOKENS if name in attributes), None)
    # The response's counts are already inclusive, and have subtotals that instrumentations omit.
    fields |= response
    if "input_tokens" not in response:
        _include_cached_tokens(fields, attributes, total_tokens)
    if "output_tokens" not in response:
        include_reasoning_tokens(fields, total_tokens)
        is_gemini = "gemini" in str(fields["model"]).lower()
        if is_gemini and fields.get("reasoning_tokens", 0) > fields.get("output_tokens", 0):
            fields["output_tokens"] = fields.get("output_tokens", 0) + fields["reasoning_tokens"]
    return fields


def _is_rerank_span(attributes: Attributes) -> bool:
    return "rerank" in str(attributes.get("gen_ai.operation.name") or attributes.get("ai.operationId"))


def _include_cached_tokens(fields: StepFields, attributes: Attributes, total_tokens: Any) -> None:
    """By convention the input count includes cached tokens, but some libraries copy one that does not."""
    cached_tokens = fields.get("cached_input_tokens", 0) + fields.get("cache_write_tokens", 0)
    if not cached_tokens or "input_tokens" not in fields:
        return
    input_tokens = fields["input_tokens"]
    is_exclusive = total_tokens == input_tokens + cached_tokens + fields.get("output_tokens", 0)
    api_name = f"{fields['provider']} {fields['model']}"
    if _EXCLUSIVE_API.search(api_name):
        # Version 6 of the Vercel AI SDK made its count inclusive, and added inputTokenDetails.
        is_vercel_5 = "ai.operationId" in attributes and conventions.VERCEL_UNCACHED_TOKENS not in attributes
        is_exclusive |= input_tokens < cached_tokens or is_vercel_5
    elif not _INCLUSIVE_API.search(api_name):
        is_exclusive |= input_tokens < cached_tokens
    if is_exclusive:
        fields["input_tokens"] += cached_tokens


def _read_response(output: Any) -> StepFields:
    match output:
        case {"generations": [[dict(generation), *_], *_]}:
            return _read_langchain_result(generation.get("message"), output.get("llm_output"))
        case {"llm_output": dict(llm_output)}:
            return _read_langchain_result(None, llm_output)
        case {"usage": {"cache_read_input_tokens": _} | {"cache_creation_input_tokens": _} as usage} if (
            "prompt_tokens" not in usage
        ):
            fields = read_anthropic_usage(usage)
        case {"usage_metadata": usage} | {"usageMetadata": usage}:
            fields = read_gemini_usage(usage)
        case dict():
            fields = read_openai_usage(output.get("usage"))
        case _:
            return {}
    # A structured output can have any keys, so they are trusted only next to the provider's usage.
    response_id = str(output.get("id") or output.get("response_id") or "")
    names = {
        "model": output.get("model") if fields else None,
        "service_tier": read_service_tier(output) if fields else None,
        RESPONSE_ID: response_id if fields or response_id.startswith(_RESPONSE_ID_PREFIXES) else None,
    }
    return _select_reported_counts(fields) | {name: value for name, value in names.items() if value}


def _select_reported_counts(fields: StepFields) -> StepFields:
    """A response that was assembled from a stream can have placeholder zeros."""
    return fields if fields.get("input_tokens") or "cost_usd" in fields else {}


def _read_langchain_result(message: Any, llm_output: Any) -> StepFields:
    message = _get_object(_get_object(message).get("kwargs", message))
    metadata = _get_object(llm_output) | _get_object(message.get("response_metadata"))
    fields = read_langchain_response(message.get("usage_metadata"), metadata)
    return fields | {RESPONSE_ID: metadata.get("id")}


def _read_langsmith_usage(attributes: Attributes) -> StepFields:
    if usage := attributes.get("langsmith.metadata.usage_metadata"):
        return read_langchain_usage(parse_json_string(usage))
    details = {
        name: parse_dict_literal(attributes[f"gen_ai.usage.{name}"])
        for name in ("input_token_details", "output_token_details")
        if f"gen_ai.usage.{name}" in attributes
    }
    return read_langchain_usage(details) if details else {}


def _read_vercel_usage(attributes: Attributes, fields: StepFields) -> StepFields:
    """Return the counts that are only in the provider's metadata."""
    if "ai.response.providerMetadata" not in attributes:
        return {}
    metadata = _get_object(parse_json_string(attributes["ai.response.providerMetadata"]))
    anthropic, openai = _get_object(metadata.get("anthropic")), _get_object(metadata.get("openai"))
    bedrock = _get_object(_get_object(metadata.get("bedrock")).get("usage"))
    counts = {
        "cached_input_tokens": anthropic.get("cacheReadInputTokens")
        or bedrock.get("cacheReadInputTokens")
        or openai.get("cachedPromptTokens"),
        "cache_write_tokens": anthropic.get("cacheCreationInputTokens")
        or bedrock.get("cacheWriteInputTokens"),
    }
    usage: StepFields = {name: count for name, count in counts.items() if type(count) is int and count > 0}
    usage |= _select_reported_counts(read_anthropic_usage(anthropic.get("usage")))
    usage |= _select_reported_counts(
        read_gemini_usage(_get_object(metadata.get("google")).get("usageMetadata"))
    )
    if anthropic and "output_tokens" in fields:  # A stream's metadata has the count of its first event.
        usage.pop("output_tokens", None)
    if tier := openai.get("serviceTier") or read_service_tier(anthropic):
        usage["service_tier"] = tier
    return usage


def _get_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
