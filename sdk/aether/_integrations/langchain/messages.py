"""Converts LangChain messages to step fields."""

from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolCall
from langchain_core.outputs import LLMResult

from aether.normalization.token_usage import read_langchain_response


def convert_message(message: BaseMessage) -> dict[str, Any]:
    optional_fields = {name: getattr(message, name, None) for name in ("tool_calls", "tool_call_id")}
    return {"role": message.type, "content": message.content} | {
        name: value for name, value in optional_fields.items() if value
    }


def parse_model_response(response: LLMResult) -> tuple[dict[str, Any], list[ToolCall]]:
    """Return the output fields of a model's step, and the tool calls that the model requested."""
    generation = response.generations[0][0]
    message = getattr(generation, "message", None)
    if not isinstance(message, AIMessage):
        return {"output_payload": generation.text}, []
    fields = read_langchain_response(message.usage_metadata, message.response_metadata)
    return {"output_payload": convert_message(message), **fields}, message.tool_calls
