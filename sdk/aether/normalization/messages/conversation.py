"""Merges the histories that model calls receive, so that each message appears once.

Text, tool calls and tool results are matched separately, because formats group them differently. A history
is matched by counting equal values and not by position, so it may be trimmed, summarized or reordered.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aether.normalization.messages.model import Message, ToolCall

type Key = tuple[str, str]
type KeyCounts = dict[Key, int]

_encode_arguments = json.JSONEncoder(sort_keys=True, default=str, check_circular=False).encode


@dataclass(slots=True, eq=False)
class Entry:
    """A text or a tool call in the conversation."""

    sequence: int
    message: Message
    call: ToolCall | None = None
    result: Message | None = None
    is_result_final: bool = False
    """The result is as a model received it, and not as its step recorded it."""
    answered_prompts: tuple[str, ...] = ()
    """The system prompts under which a model has answered this user message."""


def get_text_key(message: Message) -> Key:
    if message.role == "assistant":  # Clients join the text parts of a response with different separators.
        return "assistant", message.content.replace("\n", "").replace(" ", "")
    return message.role, message.content.strip()


def _get_call_key(name: str, arguments: Any) -> Key:
    return f"call {name}", _encode_arguments(arguments)


def _list_call_keys(message: Message) -> list[Key]:
    return [_get_call_key(call.name, call.arguments) for call in message.tool_calls]


class Conversation:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.run_id: str | None = None
        self.step_id: str | None = None
        self.keeps_answered_calls = False
        """Whether a tool step can still be linked to a call whose result is in a merged history."""
        self._entries: dict[Key, list[Entry]] = {}
        self._calls_by_id: dict[str, Entry] = {}
        self._unexecuted_calls: defaultdict[str, list[Entry]] = defaultdict(list)
        self._unrequested_calls: defaultdict[str, list[Entry]] = defaultdict(list)
        """Calls that are known only from their tool step, by tool name."""
        self._sequence = self._run_start_sequence = self._run_start_index = 0
        self._run_keys: set[Key] = set()
        self._opening: Entry | None = None
        self._question: Entry | None = None
        """The user message that the latest history ended with."""
        self._system_prompt = ""
        self._is_resumed = self._has_output = False

    def start_run(self, run_id: str, *, is_resumed: bool) -> None:
        self.run_id, self.step_id, self._is_resumed = run_id, None, is_resumed
        self._run_start_sequence, self._run_start_index = self._sequence, len(self.messages)
        self._run_keys, self._opening, self._has_output = set(), None, False
        if not is_resumed:
            self._unexecuted_calls.clear()

    def list_run_messages(self) -> list[Message]:
        return self.messages[self._run_start_index :]

    def has_seen_in_run(self, message: Message) -> bool:
        return get_text_key(message) in self._run_keys

    def insert_opening(self, message: Message) -> None:
        """Insert `message` before the current run's other messages, after its system prompts."""
        entry = self._add_text(message, get_text_key(message))
        entry.sequence = self._run_start_sequence
        self._move_last_to_run_start()

    def merge_system_prompts(self, prompts: Sequence[Message]) -> None:
        if len(prompts) == 1 and prompts[0].content == self._system_prompt:
            return
        self._system_prompt = prompts[0].content if prompts else ""
        for prompt in prompts:
            if (key := get_text_key(prompt)) not in self._entries:
                self._add_text(prompt, key)
                if not self._has_output:
                    self._move_last_to_run_start()

    def merge_history(self, history: Sequence[Message], counts: KeyCounts) -> None:
        """Add the new messages of `history`. `counts` covers any earlier part of it, and is updated."""
        keyed_messages = [(message, get_text_key(message), _list_call_keys(message)) for message in history]
        remaining: KeyCounts = {}
        reply_index = -1
        for index, (message, text_key, call_keys) in enumerate(keyed_messages):
            reply_index = index if message.role == "assistant" else reply_index
            for key in (text_key, *call_keys):
                remaining[key] = remaining.get(key, 0) + 1

        def find_entry(key: Key) -> Entry | None:
            """A history that has fewer occurrences than the conversation has the latest ones."""
            index = counts.get(key, 0)
            counts[key] = index + 1
            remaining[key] -= 1
            entries = self._entries.get(key, ())
            return entries[max(index, len(entries) - remaining[key] - 1)] if index < len(entries) else None

        reply: Entry | None = None
        open_calls: list[Entry] = []
        for index, (message, text_key, call_keys) in enumerate(keyed_messages):
            if message.role == "tool" and (call := self._find_call(message, open_calls)):
                self._merge_result(call, message)
                continue
            entry = None
            if message.content or message.role == "tool":
                self._run_keys.add(text_key)
                entry = find_entry(text_key)
                is_question = message.role == "user" and index > reply_index
                if entry is None or (is_question and self._is_new_turn(entry, reply)):
                    entry = self._add_text(message, text_key)
                if message.role == "user":
                    self._question, self._opening = entry, self._opening or entry
            if message.role == "assistant":
                open_calls = [] if index and history[index - 1].role != "assistant" else open_calls
                for requested, key in zip(message.tool_calls, call_keys, strict=True):
                    known = self._match_call(requested, find_entry(key))
                    entry = known or self._add_call(requested, key, entry.message if entry else None, message)
                    open_calls.append(entry)
                reply = entry or reply

    def add_output(self, message: Message) -> None:
        """Add a message that the current step produced."""
        self._has_output = True
        if message.role == "tool" and (call := self._find_call(message, [])):
            return self._merge_result(call, message)
        owner = None
        if message.content or not message.tool_calls:
            owner = self._add_text(message, get_text_key(message)).message
        for requested in message.tool_calls:
            key = _get_call_key(requested.name, requested.arguments)
            owner = self._add_call(requested, key, owner, message).message
        if self._question and not message.tool_calls:
            self._question.answered_prompts += (self._system_prompt,)
        return None

    def start_tool_step(self, name: str, arguments: Any) -> Entry:
        """Return the call that the current step executes, adding it if no model is known to request it."""
        pending = self._unexecuted_calls[name]
        if pending:
            entry = next(
                (item for item in pending if item.call and item.call.arguments == arguments), pending[0]
            )
        else:
            last = self.messages[-1] if len(self.messages) > self._run_start_index else None
            owner = last if last and last.role == "assistant" else None
            entry = self._add_call(ToolCall(name, arguments), _get_call_key(name, arguments), owner)
            self._unrequested_calls[name].append(entry)
        pending.remove(entry)
        if entry.call:
            entry.call.step_id = self.step_id
        return entry

    def set_step_result(self, entry: Entry, content: str, *, is_error: bool) -> None:
        if entry.result is None:
            entry.result = self._append_result(entry, content)
        entry.result.step_id = entry.call.step_id if entry.call else None
        entry.result.is_error |= is_error

    def _is_new_turn(self, entry: Entry, reply: Entry | None) -> bool:
        """Whether a user message at the end of a history is said again, although it equals `entry`."""
        if reply is not None:
            return entry.sequence < reply.sequence
        if entry.message.run_id != self.run_id:
            return not (self._is_resumed and entry is self._question)
        # Without a history, a retry or a second opinion repeats the opening or the unanswered message.
        return entry is not self._opening and (
            entry is not self._question or self._system_prompt in entry.answered_prompts
        )

    def _match_call(self, requested: ToolCall, equal_entry: Entry | None) -> Entry | None:
        entry = self._calls_by_id.get(requested.id or "")
        # Some providers reuse ids, so an id decides only among calls that are equal or still unanswered.
        if not (
            entry
            and entry.call
            and entry.call.name == requested.name
            and (not entry.is_result_final or (equal_entry and entry.call.arguments == requested.arguments))
        ):
            entry = equal_entry
        unrequested = self._unrequested_calls.get(requested.name, [])
        if entry is None and unrequested:  # A step's arguments can be masked or converted.
            entry = unrequested[0]
            self._entries.setdefault(_get_call_key(requested.name, requested.arguments), []).append(entry)
        if entry in unrequested:
            unrequested.remove(entry)
        if entry and entry.call and requested.id:
            self._calls_by_id[requested.id] = entry
            entry.call.id = entry.call.id or requested.id
        return entry

    def _find_call(self, result: Message, open_calls: list[Entry]) -> Entry | None:
        """Return the call that `result` answers: by id, or else the first open call of its tool."""
        entry = self._calls_by_id.get(result.tool_call_id or "") or next(
            (item for item in open_calls if item.call and result.tool_name in (None, item.call.name)), None
        )
        if entry in open_calls:
            open_calls.remove(entry)
        return entry

    def _merge_result(self, entry: Entry, result: Message) -> None:
        if entry.is_result_final or entry.call is None:
            return
        entry.is_result_final = True
        if entry.result is None:
            entry.result = self._append_result(entry, result.content)
            entry.result.is_error = result.is_error
            pending = self._unexecuted_calls[entry.call.name]
            if not self.keeps_answered_calls and entry in pending:
                pending.remove(entry)
        entry.result.content = result.content or entry.result.content
        entry.result.tool_call_id = entry.call.id
        entry.result.is_error |= result.is_error

    def _append_result(self, entry: Entry, content: str) -> Message:
        call_id, name = (entry.call.id, entry.call.name) if entry.call else (None, None)
        return self._append_copy(Message("tool", tool_call_id=call_id, tool_name=name), content)

    def _append_copy(self, source: Message, content: str) -> Message:
        message = Message(
            source.role,
            content,
            (),
            source.tool_call_id,
            source.tool_name,
            source.is_error,
            source.reasoning,
            self.step_id,
            self.run_id,
        )
        self.messages.append(message)
        return message

    def _add_text(self, source: Message, key: Key) -> Entry:
        self._run_keys.add(key)
        return self._add_entry(key, self._append_copy(source, source.content))

    def _add_call(
        self, requested: ToolCall, key: Key, owner: Message | None, source: Message | None = None
    ) -> Entry:
        if owner is None or owner is not self.messages[-1]:
            owner = self._append_copy(source or Message("assistant"), "")
        entry = self._add_entry(key, owner)
        entry.call = ToolCall(requested.name, requested.arguments, requested.id)
        owner.tool_calls += (entry.call,)
        self._unexecuted_calls[requested.name].append(entry)
        if requested.id:
            self._calls_by_id[requested.id] = entry
        return entry

    def _add_entry(self, key: Key, message: Message) -> Entry:
        self._sequence += 1
        entry = Entry(self._sequence, message)
        self._entries.setdefault(key, []).append(entry)
        return entry

    def _move_last_to_run_start(self) -> None:
        message, index = self.messages.pop(), self._run_start_index
        while index < len(self.messages) and self.messages[index].role == "system":
            index += 1
        self.messages.insert(index, message)
