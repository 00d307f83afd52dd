"""A recorded model step in a form that does not depend on the API or framework that recorded it."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self
from uuid import uuid4

from aether.normalization.messages.model import ToolCall, format_value
from aether.normalization.messages.parsing import add_response_role, parse_messages


class Answer(NamedTuple):
    step: Mapping[str, Any]
    model: str
    text: str
    calls: list[ToolCall]
    """Each has an id."""

    @classmethod
    def from_step(cls, step: Mapping[str, Any], requested_model: str) -> Self:
        output = step["output_payload"]
        messages = [item for item in parse_messages(add_response_role(output)) if item.role == "assistant"]
        text = "".join(message.content for message in messages) if messages else format_value(output)
        calls = [
            ToolCall(call.name, call.arguments or {}, call.id or create_id("call"))
            for message in messages
            for call in message.tool_calls
        ]
        return cls(step, step.get("model") or requested_model, text, calls)

    @property
    def output(self) -> Any:
        return self.step["output_payload"]

    def get_token_count(self, name: str) -> int:
        return self.step.get(f"{name}_tokens") or 0

    def get_finish_reason(self, *valid_reasons: str) -> str | None:
        """Return the recorded reason if it is one of `valid_reasons`."""
        reason = self.step.get("finish_reason")
        return reason if reason in valid_reasons else None

    def build_openai_usage(self, input_name: str, output_name: str) -> dict[str, Any]:
        input_count, output_count = self.get_token_count("input"), self.get_token_count("output")
        return {
            f"{input_name}_tokens": input_count,
            f"{output_name}_tokens": output_count,
            "total_tokens": input_count + output_count,
            f"{input_name}_tokens_details": {"cached_tokens": self.get_token_count("cached_input")},
            f"{output_name}_tokens_details": {"reasoning_tokens": self.get_token_count("reasoning")},
        }


def create_id(prefix: str) -> str:
    return f"{prefix}_{uuid4().hex}"
