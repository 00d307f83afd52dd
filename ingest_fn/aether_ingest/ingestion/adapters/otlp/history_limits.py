"""Applies the size limits to a step so that each message of its history has a limit of its own."""

from typing import Any

from aether.message_shapes import WORKFLOW_KEYS, is_message_object
from aether.normalization.spans.span import StepFields
from aether.normalization.truncation import truncate_fields
from aether_ingest.ingestion.sharing import MAX_DEPTH, MAX_WRAPPER_ITEMS


class StepTruncator:
    """Truncates the steps of one trace. A message that several steps share is examined once."""

    def __init__(self) -> None:
        # By the id of the original, which the entry keeps in use.
        self._messages: dict[int, tuple[Any, Any]] = {}

    def truncate_step(self, step: StepFields) -> StepFields:
        histories: list[tuple[tuple[str | int, ...], list[Any]]] = []
        if step.get("kind") != "tool" and "input_payload" in step:
            step["input_payload"] = _detach_histories(step["input_payload"], ("input_payload",), histories)
        step = truncate_fields(step)
        for path, messages in histories:
            if (placeholder := _find_placeholder(step, path)) is not None:
                get_entry = self._messages.get
                placeholder += [(get_entry(id(item)) or self._add_message(item))[1] for item in messages]
        return step

    def _add_message(self, message: Any) -> tuple[Any, Any]:
        entry = self._messages[id(message)] = (message, truncate_fields({"message": message})["message"])
        return entry


def _detach_histories(
    value: Any, path: tuple[str | int, ...], histories: list[tuple[tuple[str | int, ...], list[Any]]]
) -> Any:
    """Return a copy of `value` whose message lists and tool lists are empty. Append them to `histories`."""
    if len(path) > MAX_DEPTH + 1:
        return value
    if type(value) is dict:
        return {
            key: _detach_histories(item, (*path, key), histories) if type(item) in (dict, list) else item
            for key, item in value.items()
        }
    if type(value) is not list or not value:
        return value
    if (
        is_message_object(value[0])
        or is_message_object(value[-1])
        or (path[-1] in WORKFLOW_KEYS and type(value[0]) is dict)
    ):
        histories.append((path, value))
        return []
    if len(value) > MAX_WRAPPER_ITEMS:
        return value
    return [_detach_histories(item, (*path, index), histories) for index, item in enumerate(value)]


def _find_placeholder(value: Any, path: tuple[str | int, ...]) -> list[Any] | None:
    """Return the empty list at `path`, or None if truncation has removed it."""
    try:
        for key in path:
            value = value[key]
    except LookupError, TypeError:
        return None
    return value if value == [] else None
