"""Determines the calls of the task that play a case's user turns."""

import io
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from aether._experiments.outcome import ReplayCase
from aether._replay.recorded_answers import Prompt, list_model_steps
from aether.normalization.messages.parsing import MessageCache, find_message_list, parse_messages, read_items


class TurnPlayer(io.TextIOBase):
    """Also the task's standard input, from which a chat loop reads the later turns."""

    def __init__(self, case: ReplayCase) -> None:
        self._case = case
        self._pending_turns: deque[str] = deque()
        self._first_turn = ""
        self.has_been_read = False
        if len(case.recording) <= 1:
            self._load_turns()

    def readline(self, size: int | None = -1, /) -> str:  # type: ignore[override]
        self.has_been_read = True
        return f"{self._pending_turns.popleft()}\n" if self._pending_turns else ""

    def read(self, size: int | None = -1, /) -> str:
        return "".join(iter(self.readline, ""))

    def iterate_inputs(self, replayed_runs: Sequence[Mapping[str, Any]]) -> Iterator[Any]:
        """Yield the argument of each call. `replayed_runs` grows as the task runs."""
        case = self._case
        yield case.input
        for run in case.recording[1:]:
            yield _get_run_input(run)
        if not self._pending_turns or self.has_been_read or len(_list_user_turns(replayed_runs)) > 1:
            return  # The task has driven the conversation itself.
        while self._pending_turns:
            yield self._build_input(self._pending_turns.popleft())

    def _load_turns(self) -> None:
        case = self._case
        conversations = _list_conversations(case.recording)
        turns = list(case.turns or _list_user_turns(case.recording))
        for message in reversed(
            parse_messages(case.recording[0].get("output_payload")) if conversations else []
        ):
            if message.role != "user" or turns[-1:] != [message.content]:
                break
            turns.pop()  # The agent never got it, as with the farewell that ends an imported chat.
        # A user message that only ever opens a request is the agent's own prompt for another model call.
        prompts = {texts[0] for texts in conversations} - {
            text for texts in conversations for text in texts[1:]
        }
        self._first_turn = turns[0] if turns else ""
        input_texts = [text for text in _list_strings(case.input) if text != self._first_turn]
        later_turns = [turn for turn in turns[1:] if turn not in prompts]
        is_in_input = not isinstance(case.input, str) and all(
            any(turn in text for text in input_texts) for turn in later_turns
        )
        if not is_in_input:
            self._pending_turns += later_turns

    def _build_input(self, turn: str) -> Any:
        """Return the case's input with `turn` in place of the first turn."""
        first_input = self._case.input
        if not isinstance(first_input, str) and self._first_turn in _list_strings(first_input):
            return _replace_string(first_input, self._first_turn, turn)
        if isinstance(first_input, str) and first_input and first_input in self._first_turn:
            prefix, _, suffix = self._first_turn.partition(first_input)  # the agent's prompt template
            return turn.removeprefix(prefix).removesuffix(suffix)
        return turn


def _get_run_input(run: Mapping[str, Any]) -> Any:
    if run.get("input_payload") is not None:
        return run["input_payload"]
    return next((Prompt(step.get("input_payload")).user_text for step in list_model_steps(run)), None)


def _list_conversations(runs: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """Return the user messages of each model request that has any, and those that the provider keeps."""
    conversations: list[list[str]] = []
    cache: MessageCache = {}
    for step in (step for run in runs for step in list_model_steps(run)):
        request = step.get("input_payload")
        items = found.items if (found := find_message_list(request, cache)) else []
        texts = [message.content for message in read_items(items, cache) if message.role == "user"]
        if isinstance(request, dict) and (request.get("previous_response_id") or request.get("conversation")):
            texts = (conversations[-1] if conversations else []) + texts
        if texts:
            conversations.append(texts)
    return conversations


def _list_user_turns(runs: Sequence[Mapping[str, Any]]) -> list[str]:
    return max(_list_conversations(runs), key=len, default=[])


def _list_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _list_strings(item)


def _replace_string(value: Any, old_text: str, new_text: str) -> Any:
    if isinstance(value, dict):
        return {key: _replace_string(item, old_text, new_text) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_string(item, old_text, new_text) for item in value]
    return new_text if isinstance(value, str) and value == old_text else value
