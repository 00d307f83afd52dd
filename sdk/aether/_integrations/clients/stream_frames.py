"""Splits a streamed HTTP body into frames, each of which holds at most one event."""

import base64
import re
from contextlib import suppress
from typing import Protocol

from aether.normalization.model_apis.base import parse_json

_BLANK_LINE = re.compile(rb"(?>\r\n|\n|\r){2}")
_AWS_CONTENT_TYPE = "application/vnd.amazon.eventstream"
_AWS_PRELUDE_BYTES = 12
_AWS_CHECKSUM_BYTES = 4


class FrameFormat(Protocol):
    def find_frame_end(self, buffer: bytes, start: int) -> int | None:
        """Return the end of the frame at index `start`, or None if the frame is incomplete."""

    def read_data(self, frame: bytes) -> bytes: ...


def select_frame_format(content_type: str) -> FrameFormat:
    return _AwsEventStream() if content_type.startswith(_AWS_CONTENT_TYPE) else ServerSentEvents()


class ServerSentEvents:
    def find_frame_end(self, buffer: bytes, start: int) -> int | None:
        # The pattern is needed only for CR line endings, and takes ten times as long as `find`.
        end = buffer.find(b"\n\n", start)
        if end >= 0 and buffer.find(b"\r", start, end) < 0:
            return end + 2
        match = _BLANK_LINE.search(buffer, start)
        return match.end() if match else None

    def read_data(self, frame: bytes) -> bytes:
        if (
            frame.startswith(b"data:") and b"\r" not in frame and frame.find(b"\n") == len(frame) - 2
        ):  # the usual form
            return frame[5:].strip()
        lines = frame.removeprefix(b"\xef\xbb\xbf").splitlines()
        return b"\n".join([line[5:] for line in lines if line.startswith(b"data:")]).strip()


class _AwsEventStream:
    """Bedrock's binary framing: the total length, the headers' length, headers, a payload and checksums."""

    def find_frame_end(self, buffer: bytes, start: int) -> int | None:
        end = start + max(int.from_bytes(buffer[start : start + 4]), _AWS_PRELUDE_BYTES)
        return end if end <= len(buffer) else None

    def read_data(self, frame: bytes) -> bytes:
        payload = frame[_AWS_PRELUDE_BYTES + int.from_bytes(frame[4:8]) : -_AWS_CHECKSUM_BYTES]
        with suppress(ValueError, LookupError, TypeError):
            return base64.b64decode(parse_json(payload)["bytes"])
        return b'{"type":"error","error":%b}' % payload
