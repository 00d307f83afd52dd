"""Claude Code's spans, whose attributes have no namespace and are identified by the span's name."""

from typing import Any

from aether.normalization.spans.attributes import parse_json_string
from aether.normalization.spans.span import Attributes, StepFields
from aether.normalization.token_usage import read_anthropic_usage

SPAN_PREFIX = "claude_code."
_USAGE_NAMES = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cache_read_tokens": "cache_read_input_tokens",
    "cache_creation_tokens": "cache_creation_input_tokens",
}
_ARGUMENT_NAMES = {"full_command": "command", "file_path": "file_path", "skill_name": "skill"}


def translate_attributes(span_name: str, attributes: Attributes) -> None:
    """Add the GenAI convention's equivalents to `attributes`."""
    standard: dict[str, Any] = {}
    match span_name.removeprefix(SPAN_PREFIX):
        case "interaction":
            standard = {"aether.kind": "other", "input.value": attributes.pop("user_prompt", None)}
        case "llm_request":
            usage = read_anthropic_usage(
                {name: _parse_count(attributes.pop(key, None)) for key, name in _USAGE_NAMES.items()}
            )
            standard = {
                "gen_ai.operation.name": "chat",
                "gen_ai.request.model": attributes.get("model"),
                "gen_ai.usage.input_tokens": usage.get("input_tokens"),
                "gen_ai.usage.output_tokens": usage.get("output_tokens"),
                "gen_ai.usage.cache_read.input_tokens": usage.get("cached_input_tokens"),
                "gen_ai.usage.cache_creation.input_tokens": usage.get("cache_write_tokens"),
            }
        case "tool":
            standard = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": attributes.get("tool_name"),
                "gen_ai.tool.call.arguments": _pop_arguments(attributes) or None,
            }
        case _:  # the phases of a tool call, and hooks
            standard = {"aether.kind": "other"}
    attributes |= {name: value for name, value in standard.items() if value is not None}


def get_reported_error(attributes: Attributes) -> str | None:
    is_failed = str(attributes.get("success")).lower() == "false"
    return str(attributes.get("error") or "") if is_failed else None


def apply_tool_outcomes(steps: list[StepFields]) -> None:
    """A tool span does not have its own outcome, which is on its permission and execution spans."""
    tool_steps = {step["step_id"]: step for step in steps if step["name"] == f"{SPAN_PREFIX}tool"}
    for step in steps if tool_steps else ():
        if (tool_step := tool_steps.get(step.get("parent_step_id"))) is None:
            continue
        if step["name"] == f"{SPAN_PREFIX}tool.execution" and step.get("status") == "failed":
            tool_step |= {name: step[name] for name in ("status", "error") if name in step}
        elif step.get("metadata", {}).get("decision") == "reject":
            tool_step["status"] = "blocked"


def _parse_count(value: Any) -> Any:
    """JavaScript has one number type, and some collectors convert attributes to strings."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 16 else value


def _pop_arguments(attributes: Attributes) -> Any:
    if tool_input := attributes.pop("tool_input", None):
        has_heading = isinstance(tool_input, str) and tool_input.startswith("[TOOL INPUT")
        return parse_json_string(tool_input.partition("\n")[2] if has_heading else tool_input)
    return {name: attributes.pop(key) for key, name in _ARGUMENT_NAMES.items() if key in attributes}
