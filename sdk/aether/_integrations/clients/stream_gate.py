"""Reads a model's stream as it passes, and withholds its tool calls until they have been checked."""

import json
import re

from pydantic_core import to_json

from aether._guardrails.check_flow import CheckFlow
from aether._integrations.clients.model_call import ModelCall
from aether._integrations.clients.stream_frames import FrameFormat, ServerSentEvents
from aether._logging import log_internal_error
from aether.normalization.model_apis.base import EventKind, JsonObject, parse_json

# An event of any API that ends a choice or the stream, reports an error or has usage contains one of these.
_STATE_MARKERS = rb'\[DONE]|message_stop|"response"|"error"|"usage"|"finish_reason": ?"\w'
_STATE_PATTERN = re.compile(_STATE_MARKERS)
_STATE_OR_TOOL_PATTERN = re.compile(_STATE_MARKERS + rb'|"tool_|"function_call"|"item"|\\u00[4-7]')


class StreamGate:
    """Takes the chunks of an HTTP body, and returns the frames that the application may receive.

    Frames keep their order, so all that follow a withheld frame are withheld too. The last frame always is,
    so that the step has ended by the time the application receives it.
    """

    def __init__(self, call: ModelCall, frame_format: FrameFormat, should_hide_usage: bool) -> None:
        self.call, self._format, self._should_hide_usage = call, frame_format, should_hide_usage
        self._accumulator = call.api.create_accumulator()
        call.build_stream_body = self._build_partial_body
        self._deferred_chunks: list[bytes] = []
        """Chunks of whole frames that have passed, and that the accumulator has yet to read."""
        self._can_defer = False
        self._buffer = b""
        self._released_frames: list[bytes] = []
        self._withheld_frames: list[bytes] = []
        self._finish_frame = b""
        """Waits for the next frame, which has the usage, since an application may stop reading here."""
        self._has_seen_token = self._has_seen_tool_call = self._is_complete = False
        self._read_error: Exception | None = None
        self.needs_mode = False
        """Whether the first tool call has arrived, so that `apply_mode` is to be called."""
        self.needs_completion = False
        """Whether the last event has arrived, so that `complete` is to be run."""

    def pass_delta_chunk(self, chunk: bytes) -> bytes | None:
        """Return the output for a chunk that only continues text or arguments, or None for `add_chunk`.

        Such chunks are parsed later and together, which saves 15% of the gate's CPU time.
        """
        if not self._can_defer or not chunk.endswith(b"\n\n"):
            return None
        if self._should_hide_usage:
            chunk = chunk.replace(b',"usage":null', b"")
        if (_STATE_PATTERN if self._has_seen_tool_call else _STATE_OR_TOOL_PATTERN).search(chunk):
            return None
        self._deferred_chunks.append(chunk)
        if self._withheld_frames:
            self._withheld_frames.append(chunk)
            return b""
        return chunk

    def add_chunk(self, chunk: bytes | None) -> None:
        """`chunk` is None at the end of the body."""
        self._read_deferred_chunks()
        buffer, start = self._buffer + (chunk or b""), 0
        while start < len(buffer) and (end := self._format.find_frame_end(buffer, start)) is not None:
            self._add_frame(buffer[start:end])
            start = end
        self._buffer = buffer[start:]
        if chunk is None:
            self._add_frame(self._buffer)
            self._queue_finish_frame()
            self.needs_completion = not self._is_complete
        self._can_defer = (
            self._has_seen_token
            and not (self._buffer or self._finish_frame or self.needs_completion or self._is_complete)
            and isinstance(self._format, ServerSentEvents)
        )

    def take_output(self) -> bytes:
        output, self._released_frames = b"".join(self._released_frames), []
        return output

    def apply_mode(self) -> None:
        """Stop withholding if the policy cannot block a call."""
        self.needs_mode = False
        if not self.needs_completion and not self.call.may_block_tools():
            self._release_frames()

    def complete(self) -> CheckFlow[None]:
        self.needs_completion, self._is_complete = False, True
        yield from self.call.complete(self._build_body)
        self._release_frames()

    def _build_body(self) -> JsonObject:
        if self._read_error:
            raise self._read_error
        return self._accumulator.build_body()

    def _build_partial_body(self) -> JsonObject:
        self._read_deferred_chunks()
        return self._accumulator.build_body()

    def _read_deferred_chunks(self) -> None:
        buffer, start, self._deferred_chunks = b"".join(self._deferred_chunks), 0, []
        try:
            while start < len(buffer) and (end := self._format.find_frame_end(buffer, start)) is not None:
                self._read_frame(buffer[start:end])
                start = end
        except Exception as error:
            log_internal_error(error)
            self._read_error = error

    def _release_frames(self) -> None:
        self._released_frames += self._withheld_frames
        self._withheld_frames, self.call.has_withheld_calls = [], False

    def _add_frame(self, frame: bytes) -> None:
        self._queue_finish_frame()
        kind = EventKind.METADATA
        if not self._is_complete:
            try:
                kind, frame = self._read_frame(frame)
            except Exception as error:
                log_internal_error(error)
                kind, self._read_error = EventKind.TOOL_CALL, error  # The frame may hold a call.
        if not self._has_seen_token and kind in (EventKind.CONTENT, EventKind.TOOL_CALL):
            self._has_seen_token = True
            self.call.record_first_token()
        if kind is EventKind.TOOL_CALL and not self._has_seen_tool_call:
            self._has_seen_tool_call = self.needs_mode = self.call.has_withheld_calls = True
        elif kind is EventKind.END:
            self.needs_completion = True
        elif kind is EventKind.ERROR:
            # The library raises at this frame. Calls before it may be incomplete, and are not checked.
            if self.call.has_withheld_calls and self.call.may_block_tools():
                self._withheld_frames = []
            else:
                self._release_frames()
            self.call.end()
            self._released_frames.append(frame)
            self._is_complete, self.needs_mode, self.needs_completion = True, False, False
            return
        if kind is EventKind.FINISH_REASON and self._should_hide_usage:
            self._finish_frame = frame
        else:
            self._queue_frame(frame)

    def _queue_finish_frame(self) -> None:
        if self._finish_frame:
            self._queue_frame(self._finish_frame)
            self._finish_frame = b""

    def _queue_frame(self, frame: bytes) -> None:
        if self.needs_completion or self.call.has_withheld_calls:
            self._withheld_frames.append(frame)
        else:
            self._released_frames.append(frame)

    def _read_frame(self, frame: bytes) -> tuple[EventKind, bytes]:
        data = self._format.read_data(frame)
        if data.startswith(b"[DONE]"):
            return EventKind.END, frame
        try:
            event = parse_json(data)
        except ValueError:  # A comment, or text that the library cannot parse either.
            return EventKind.METADATA, frame
        if not isinstance(event, dict):
            return EventKind.METADATA, frame
        if self._should_hide_usage and "usage" in event:
            frame = _remove_usage(event, frame)
        return self._accumulator.add_event(event), frame


def _remove_usage(event: JsonObject, frame: bytes) -> bytes:
    """Undo `include_usage`, which adds a last chunk without choices, and a null `usage` to the others."""
    if event["usage"] is None:
        del event["usage"]
        try:
            return b"data: %b\n\n" % to_json(event)
        except ValueError:  # A lone surrogate, which only the slower encoder can escape.
            return b"data: %b\n\n" % json.dumps(event).encode()
    return frame if event.get("choices") or event.get("error") else b""
