"""Finds the messages in a payload: a request, a response, a framework's state or a bare list."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import batched, chain, filterfalse
from typing import Any, NamedTuple

from aether.normalization.messages.formats import is_standalone_part, read_message
from aether.normalization.messages.model import Message
from aether.normalization.messages.parts import get_first_value, read_parts
from aether.normalization.spans import conventions
from aether.normalization.spans.attributes import parse_json_string, pop_flattened_list

MAX_SEARCH_DEPTH = 5
SYSTEM_PROMPT_KEYS = (
    *("system_prompt", "systemPrompt", "system_instruction", "systemInstruction"),
    *("system_instructions", "gen_ai.system_instructions"),
)
_SYSTEM_KEYS = ("system", "instructions", *SYSTEM_PROMPT_KEYS)
"""The first two are a system prompt only beside a message list or a prompt."""
_MESSAGE_KEYS = ("messages", "contents", "input", "choices", "candidates", "generations", "output", "message")
_PROMPT_KEYS = ("input", "contents", "prompt")
_REQUEST_KEYS = frozenset({*_SYSTEM_KEYS, *_PROMPT_KEYS, "config", "prompts"})
"""A request that has a prompt in place of a message list has one of these."""
_HISTORY_KEYS = ("history", "chat_history")
_LATEST_TURN_KEYS = ("message", "input", "question", "query", "prompt")
_FLATTENED_PREFIXES = (*conventions.INPUT_LISTS, *conventions.OUTPUT_LISTS)
_CHOICE_KEYS = frozenset({"message", "delta", "text", "content", "index", "logprobs", "gen_ai.system"})
_SKIPPED_KEYS = frozenset({*_SYSTEM_KEYS, *_MESSAGE_KEYS, "tools", "functions", "config", "metadata"})
_SPEAKER_PREFIX = re.compile(r"(?:^|\n)(System|Human|AI): ")

type MessageCache = dict[int, tuple[Any, list[Message] | None]]
"""The messages of each item by its `id()`, with the item so that the id stays valid."""


class MessageList(NamedTuple):
    items: list[Any]
    """The messages as they were sent."""
    system_prompt: Any = None
    """A system prompt that is outside the list."""


def parse_messages(payload: Any) -> list[Message]:
    """Return the messages in `payload`, or an empty list if it holds none."""
    cache: MessageCache = {}
    found = find_message_list(payload, cache)
    return read_system_prompt(found.system_prompt) + read_items(found.items, cache) if found else []


def find_message_list(payload: Any, cache: MessageCache, depth: int = MAX_SEARCH_DEPTH) -> MessageList | None:
    """Return the first list of messages in `payload`. Reads at most three items of each list."""
    if isinstance(payload, str):
        payload = parse_json_string(_unquote_json_text(payload))
    if not depth or not payload:
        return None
    if isinstance(payload, list):
        for item in (*payload[:2], payload[-1]):
            if _read_cached(item, cache) is not None:
                return MessageList(payload)
        return find_message_list(payload[0], cache, depth - 1)  # the first of several choices or prompts
    if not isinstance(payload, dict):
        return None
    if "messages" not in payload and _read_cached(payload, cache) is not None:
        return MessageList([payload])
    keys: Iterable[str] = payload
    if not _SKIPPED_KEYS.isdisjoint(payload):
        keys = chain(
            filter(payload.__contains__, _MESSAGE_KEYS), filterfalse(_SKIPPED_KEYS.__contains__, payload)
        )
    for key in keys:
        value = payload[key]
        is_container = value[:1] in "[{ \t\r\n" if isinstance(value, str) else isinstance(value, (dict, list))
        if is_container and (found := find_message_list(value, cache, depth - 1)):
            items = _append_latest_turn(found.items, payload, cache) if key in _HISTORY_KEYS else found.items
            return MessageList(items, found.system_prompt or _find_system_prompt(payload))
    if not _REQUEST_KEYS.isdisjoint(payload) and (found := _convert_prompt(payload)):
        return found
    if "." in "".join(payload):  # a span's attributes
        return find_message_list(pop_flattened_list(dict(payload), _FLATTENED_PREFIXES), cache, depth - 1)
    return None


def _convert_prompt(payload: dict[str, Any]) -> MessageList | None:
    prompt, system_prompt = get_first_value(payload, *_PROMPT_KEYS), _find_system_prompt(payload)
    if system_prompt and prompt is None:
        prompt = get_first_value(payload, "user_prompt", "user") if len(payload) == 2 else None
    if isinstance(prompt, str | list) and (system_prompt or "model" in payload):
        return MessageList([{"role": "user", "content": prompt}], system_prompt)
    match payload:
        case {"prompts": [str(text), *_]} if _SPEAKER_PREFIX.match(text):
            return MessageList(_split_flattened_chat(text))
    return None


def add_response_role(output: Any) -> Any:
    """Return a model step's `output` with the assistant's role, if it is in a form that can omit the role."""
    match output := parse_json_string(output):
        case {"role": str()} | [{"role": str()}, *_]:
            return output
        case {"candidates": [{"content": {"parts": list(parts)} as content}, *_]} if not content.get("role"):
            return {"role": "assistant", "parts": parts}
        case {"content": [{"type": str()}, *_]} if "type" not in output:
            return output | {"role": "assistant"}
        case [{"type": "text", "text": _} | {"type": "thinking", "thinking": _}, *_]:
            return {"role": "assistant", "content": output}
        case {"generations": [[{"text": str(text)} as generation, *_], *_]} if "message" not in generation:
            return {"role": "assistant", "content": text}
        case {"choices": [dict(choice)]} | [dict(choice)] if _CHOICE_KEYS.issuperset(choice):
            return choice | {"finish_reason": None}
    return output


def _split_flattened_chat(text: str) -> list[dict[str, str]]:
    """LangChain joins a chat into one text for completion models and callbacks, with a prefix per speaker."""
    turns = batched(_SPEAKER_PREFIX.split(text)[1:], 2, strict=True)
    return [{"role": speaker.lower(), "content": content} for speaker, content in turns]


def _unquote_json_text(text: str) -> str:
    """Return the JSON text in `text` if it was encoded twice."""
    if text.startswith(('"[', '"{')) and isinstance(parsed := parse_json_string(f"[{text}]"), list):
        return str(parsed[0])
    return text


def _append_latest_turn(history: list[Any], request: dict[str, Any], cache: MessageCache) -> list[Any]:
    """A chat API or a chain can take the user's latest message beside the history."""
    text = get_first_value(request, *_LATEST_TURN_KEYS)
    if not isinstance(text, str) or any(
        (message.role, message.content) == ("user", text) for message in read_items(history[-1:], cache)
    ):
        return history
    return [*history, {"role": "user", "content": text}]


def _read_cached(item: Any, cache: MessageCache) -> list[Message] | None:
    if (entry := cache.get(id(item))) is None:
        entry = cache[id(item)] = (item, read_message(item))
    return entry[1]


def _find_system_prompt(request: dict[str, Any]) -> Any:
    config = request.get("config")
    if config is None and request.keys().isdisjoint(_SYSTEM_KEYS):
        return None
    return get_first_value(request, *_SYSTEM_KEYS) or (
        get_first_value(config, *_SYSTEM_KEYS) if isinstance(config, dict) else None
    )


def read_system_prompt(prompt: Any) -> list[Message]:
    if isinstance(prompt, dict):
        prompt = prompt.get("parts", prompt)
    elif isinstance(prompt, str) and prompt.startswith('[{"type"'):  # OTel's parts, as JSON text
        prompt = parse_json_string(prompt)
    return [message for message in read_parts("system", prompt) if message.content] if prompt else []


def read_items(items: Sequence[Any], cache: MessageCache) -> list[Message]:
    """Return the messages of `items`. The standalone parts of one model response become one message."""
    messages: list[Message] = []
    for item in items:
        for message in _read_cached(item, cache) or ():
            if (
                messages
                and message.role == "assistant" == (previous := messages[-1]).role
                and (is_standalone_part(item) or not (previous.content or previous.tool_calls))
            ):
                messages[-1] = replace(
                    previous,
                    content="\n".join(filter(None, (previous.content, message.content))),
                    tool_calls=previous.tool_calls + message.tool_calls,
                    reasoning="\n".join(filter(None, (previous.reasoning, message.reasoning))) or None,
                )
            else:
                messages.append(message)
    return messages
