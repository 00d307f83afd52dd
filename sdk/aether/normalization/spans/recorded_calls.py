"""Recognizes a span of a call that the SDK has recorded by other means."""

from typing import Any

RECORDED_ATTRIBUTE = "aether.recorded"
"""Set on a span that the SDK has processed, so that `/v1/traces` does not record it again."""


def is_same_call(span_step: dict[str, Any], step: dict[str, Any]) -> bool:
    """Whether two steps describe one call. The caller has established that they overlap in time."""
    if span_step.get("kind") != str(step.get("kind")).lower():
        return False
    if span_step["kind"] == "tool":
        return span_step.get("tool_name") == (step.get("tool_name") or step.get("name"))
    usage = [span_step.get("input_tokens"), span_step.get("output_tokens")]
    is_same_usage = usage == [step.get("input_tokens"), step.get("output_tokens")]
    return span_step["kind"] == "llm" and any(usage) and is_same_usage
