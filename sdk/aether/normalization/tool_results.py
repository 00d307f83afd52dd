"""Detects a tool result that reports a failure, although the tool raised no exception."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_ERROR_FLAGS = ("is_error", "isError")
_TOOL_CALL_ID_FIELDS = ("tool_call_id", "toolUseId")
_MARKER_FIELDS = frozenset((*_ERROR_FLAGS, *_TOOL_CALL_ID_FIELDS, "jsonrpc"))
_DEFAULT_MESSAGE = "the tool returned an error result"
_PLAIN_TYPES = frozenset({type(None), bool, int, float, list, tuple})


def get_returned_error(result: object) -> str | None:
    """Return the non-empty error message if `result` is flagged as an error, or else None. Never raises.

    `result` can be an exception, a mapping, an object or its JSON text. The flags are `isError` (MCP),
    `is_error` (Anthropic), and `status: "error"` in a tool message (LangChain, Bedrock). A JSON-RPC
    response has failed if it has an `error` or a flagged `result`. Any other `status` or `error` field, and a
    nested flag, can be data that the tool read successfully.
    """
    if type(result) in _PLAIN_TYPES or (type(result) is dict and _MARKER_FIELDS.isdisjoint(result)):
        return None
    if type(result) is bytes:
        return get_returned_error(result.decode(errors="replace")) if result.startswith(b"{") else None
    if type(result) is str and not result[:100].lstrip().startswith("{"):
        return None
    with suppress(Exception):
        if issubclass(type(result), BaseException):  # as `gather(..., return_exceptions=True)` returns it
            return str(result) or type(result).__name__
        if isinstance(result, str):
            # Every flag contains "rror", and one search takes a fifth of the time.
            if "rror" not in result or not any(field in result for field in _MARKER_FIELDS):
                return None
            result = json.loads(result)
        if _get_field(result, "jsonrpc") == "2.0":
            if error := _get_field(result, "error"):
                return _extract_text(_get_field(error, "message")) or _DEFAULT_MESSAGE
            result = _get_field(result, "result")
        if _is_flagged(result):
            return _extract_text(_get_field(result, "content")) or _DEFAULT_MESSAGE
    return None


def _is_flagged(result: object) -> bool:
    # Only the first flag that is present is read: where both exist, `isError` is a deprecated alias.
    flags = (_get_field(result, name) for name in _ERROR_FLAGS)
    if next((flag for flag in flags if flag is not None), None) is True:
        return True
    status = _get_field(result, "status")
    is_error_status = isinstance(status, str) and status == "error"
    return is_error_status and any(_get_field(result, name) for name in _TOOL_CALL_ID_FIELDS)


def _get_field(value: object, name: str) -> Any:
    """Does not call `__getattr__`, which a lazy proxy can implement with I/O."""
    if isinstance(value, (dict, Mapping)):
        return value.get(name)
    try:
        return object.__getattribute__(value, name)
    except Exception:
        return None


def _extract_text(content: object) -> str:
    blocks = content if isinstance(content, list | tuple) else [content]
    texts = (block if isinstance(block, str) else _get_field(block, "text") for block in blocks)
    return "\n".join(text for text in texts if isinstance(text, str)).strip()
