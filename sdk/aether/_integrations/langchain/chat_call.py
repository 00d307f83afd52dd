"""One call of a LangChain chat model, in the terms of a model client's call."""

from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, Self, cast

from langchain_core.messages import AIMessageChunk, BaseMessage, message_chunk_to_message
from langchain_core.outputs import ChatGeneration, LLMResult

from aether._integrations.clients.model_call import ModelCall
from aether._integrations.langchain.messages import convert_message, parse_model_response
from aether._integrations.langchain.monitored_graph import find_graph_handler
from aether._integrations.layers import ModelClaim, get_claimed_step, model_claim_variable, omit_client_fields
from aether._integrations.session import bind_context_variable, suppress_internal_errors
from aether._tracing.step import Step
from aether.normalization.model_apis.base import (
    JsonObject,
    ModelApi,
    ModelResponse,
    ToolCall,
    ToolResult,
    create_tool_result,
)

_NATIVE_OUTPUT_METHODS = ("json_schema", "json_mode")
"""With any other method, `with_structured_output` encodes the output as a tool call."""


class _ChatApi:
    """Reads LangChain's objects, as a `ModelApi` reads a provider's JSON."""

    def __init__(self, step_name: str, messages: list[BaseMessage], output_format: Any) -> None:
        self.STEP_NAME, self._messages = step_name, messages
        self._has_output_tool = bool(output_format) and (
            (output_format.get("kwargs") or {}).get("method") not in _NATIVE_OUTPUT_METHODS
        )
        self.step: Step | None = None

    def read_response(self, body: JsonObject) -> ModelResponse:
        results = [
            parse_model_response(LLMResult(generations=[[generation]]))
            for generation in body.get("generations", ())
        ]
        if not results:
            return ModelResponse({})
        metadata = body["generations"][0].message.response_metadata
        fields = {
            "finish_reason": metadata.get("finish_reason") or metadata.get("stop_reason"),
        } | results[0][0]
        calls = [
            ToolCall(call["id"] or "", call["name"], call["args"]) for _, calls in results for call in calls
        ]
        return ModelResponse(
            omit_client_fields(self.step, fields) if self.step else fields,
            [] if self._has_output_tool else calls,
        )

    def read_tool_results(self, request: JsonObject) -> list[ToolResult]:
        return [
            create_tool_result(call_id, message.content, getattr(message, "status", None) == "error")
            for message in self._messages
            if (call_id := getattr(message, "tool_call_id", None)) is not None
        ]


class ChatCall(ModelCall):
    _chunks: list[Any]
    withheld_chunks: list[Any]
    """The chunks from the first tool call onwards, which the application receives after the check."""

    @classmethod
    def start_for_model(
        cls, model: Any, input: Any, options: dict[str, Any], callback_manager: object, output_format: Any
    ) -> Self | None:
        """Return None if a framework records the call, or if nothing is recorded."""
        claim = get_claimed_step()
        if (claim and claim[1]) or find_graph_handler(callback_manager):
            return None
        try:
            messages = model._convert_input(input).to_messages()
        except Exception:
            return None  # The model rejects this input too.
        parameters: dict[str, Any] = {}
        with suppress_internal_errors():
            parameters = model._get_ls_params(**options)
        request = {"model": parameters.get("ls_model_name"), "messages": list(map(convert_message, messages))}
        request |= {name: options[name] for name in ("tools", "tool_choice") if name in options}
        api = _ChatApi(model.get_name(), messages, output_format)
        if call := cls.create(cast(ModelApi, api), parameters.get("ls_provider") or "langchain", request):
            call.start(SimpleNamespace(content=request))
            api.step, call._chunks, call.withheld_chunks = call._step, [], []
            call.build_stream_body = call.build_body
        return call

    def claim_client_calls(self) -> AbstractContextManager[None]:
        return bind_context_variable(model_claim_variable, ModelClaim(lambda: self._step))

    def add_chunk(self, chunk: Any) -> bool:
        """Return whether the application may receive `chunk` now."""
        self._chunks.append(chunk)
        has_calls = bool(getattr(chunk, "tool_call_chunks", None) or getattr(chunk, "tool_calls", None))
        if self._first_token_ms is None and (has_calls or chunk.content):
            self.record_first_token()
        if self.has_withheld_calls or (has_calls and (self.is_mode_stale() or self.may_block_tools())):
            self.has_withheld_calls = True
            self.withheld_chunks.append(chunk)
        return not self.has_withheld_calls

    def build_body(self) -> JsonObject:
        if not self._chunks:
            return {}
        first_chunk, *other_chunks = self._chunks
        # A model that cannot stream yields one whole message.
        message = first_chunk + other_chunks if isinstance(first_chunk, AIMessageChunk) else first_chunk
        return {"generations": [ChatGeneration(message=message_chunk_to_message(message))]}
