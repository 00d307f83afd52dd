"""A run or a session as a conversation."""

from typing import Any, Literal

from pydantic import Field

from aether.wire.response import ResponseModel


class TranscriptToolCall(ResponseModel):
    id: str | None = None
    name: str
    arguments: Any = Field(None, description="Parsed JSON, or the model's text if that is not valid JSON.")
    step_id: str | None = Field(None, description="The step that executed or blocked the call.")


class TranscriptMessage(ResponseModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = Field(description="A structured value is JSON text, and an image is `[image]`.")
    tool_calls: list[TranscriptToolCall] = Field(default_factory=list)
    run_id: str
    step_id: str | None = Field(
        None, description="The step that produced the message, or else the first that received it."
    )
    tool_call_id: str | None = Field(None, description="The call that a tool message answers.")
    tool_name: str | None = None
    is_error: bool = Field(False, description="The tool failed or was blocked.")
    reasoning: str | None = None
