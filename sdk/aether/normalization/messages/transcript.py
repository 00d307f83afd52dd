"""Builds the transcript of a run, or of consecutive runs, from their input, steps and output."""

import re
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Protocol

from aether.normalization.calls import SUCCESSFUL_STATUSES, get_executed_tool
from aether.normalization.messages.conversation import Conversation, Entry, KeyCounts, get_text_key
from aether.normalization.messages.model import Message, Role, ToolCall, format_value
from aether.normalization.messages.parsing import (
    MessageCache,
    MessageList,
    add_response_role,
    find_message_list,
    read_items,
    read_system_prompt,
)
from aether.normalization.messages.plain_payloads import (
    format_step_result,
    format_turn,
    split_text,
)
from aether.normalization.spans.attributes import parse_json_string

MAX_TRACKED_HISTORIES = 8
"""The number of interleaved conversations whose repeated prefix is skipped without being read."""
_TEXT_ACTION = re.compile(r"^Action: (.+)", re.MULTILINE)


class RecordedStep(Protocol):
    """The fields of `aether.wire.run.Step` that a transcript needs."""

    name: str
    step_id: str | None
    parent_step_id: str | None
    kind: Any
    status: Any
    started_at: Any
    finished_at: Any
    error: str | None
    tool_name: str | None
    prompt_text: str | None
    function_calls: Any
    input_payload: Any
    output_payload: Any


class RecordedRun(Protocol):
    """The fields of `aether.wire.run.Run` that a transcript needs."""

    run_id: str
    resumes_run_id: str | None
    steps: list[Any]
    input_payload: Any
    output_payload: Any


def build_transcript(run: RecordedRun) -> list[Message]:
    """Return each message of `run` once, oldest first."""
    builder = TranscriptBuilder()
    builder.add_run(run)
    return builder.messages


class TranscriptBuilder:
    """Accumulates the transcript of runs that are added oldest first."""

    def __init__(self) -> None:
        self._conversation = Conversation()
        self.messages = self._conversation.messages
        self._histories: deque[tuple[list[Any], KeyCounts]] = deque(maxlen=MAX_TRACKED_HISTORIES)
        self._cache: MessageCache = {}
        self._last_output: list[Message] = []
        self._last_prompt: tuple[str | None, list[Message]] = None, []
        self._last_run_id: str | None = None

    def add_run(self, run: RecordedRun, run_id: str | None = None) -> None:
        """`run_id` replaces the run's own in its messages, such as with an attempt id."""
        conversation = self._conversation
        is_retry = run.run_id == self._last_run_id
        conversation.start_run(run_id or run.run_id, is_resumed=is_retry or run.resumes_run_id is not None)
        self._cache, self._last_run_id = {}, run.run_id
        self._last_output = self._last_output if is_retry else []
        requests = _find_requests(run.steps, self._cache)
        response = find_message_list(run.output_payload, self._cache)
        if not requests and response and self._has_opening(response):
            return self._add_final_state(run, response)
        run_input = find_message_list(run.input_payload, self._cache)
        input_messages = read_items(run_input.items, self._cache) if run_input else []
        # An input that is only the latest turn follows the history that the steps hold.
        is_input_first = not requests or any(message.role == "assistant" for message in input_messages)
        if is_input_first and run_input:
            self._merge_request(run_input)
        elif is_input_first:
            self._merge_plain_input(run.input_payload)
        self._add_steps(run.steps, requests)
        conversation.step_id = None
        if not is_input_first:
            text = "" if run_input else split_text(run.input_payload, "user")[0]
            for message in reversed(input_messages or [Message("user", text)]):
                if message.role == "user" and message.content and not conversation.has_seen_in_run(message):
                    conversation.insert_opening(message)
        self._add_run_output(run.output_payload, response, has_requests=bool(requests))
        if not requests and not run_input:
            self._append_other_fields(run.input_payload, "user")
        return None

    def _has_opening(self, response: MessageList) -> bool:
        return any(item.role in ("user", "system") for item in read_items(response.items[:1], self._cache))

    def _add_final_state(self, run: RecordedRun, state: MessageList) -> None:
        """Add a run whose only message list is its output. Its steps are linked to those messages."""
        conversation = self._conversation
        conversation.keeps_answered_calls = True
        steps = [step for step in run.steps if step.kind not in ("llm", "retrieval")]
        actions = _find_text_actions(steps, state.items[:-1], self._cache) or {0: len(state.items) - 1}
        step_ranges = pairwise([0, *list(actions)[1:], len(steps)])
        for item_count, (start, end) in zip(actions.values(), step_ranges, strict=True):
            self._merge_request(MessageList(state.items[:item_count], state.system_prompt))
            self._add_steps(steps[start:end], {})
            conversation.step_id = None
        conversation.keeps_answered_calls = False
        self._merge_request(state)
        answers = [item for item in conversation.list_run_messages() if item.role == "assistant"]
        model_steps = [step for step in run.steps if step.kind == "llm"]
        for answer, step in zip(reversed(answers), reversed(model_steps), strict=False):
            answer.step_id = step.step_id

    def _add_steps(self, steps: Sequence[RecordedStep], requests: dict[int, MessageList]) -> None:
        conversation = self._conversation
        end_indexes = _find_last_descendants(steps)
        tools = [_get_tool_name(step, includes_retrieval=not requests) for step in steps]
        child_tools = {(step.parent_step_id, tool) for step, tool in zip(steps, tools, strict=True) if tool}
        running_tools: dict[int, list[tuple[RecordedStep, Entry]]] = {}
        for index, (step, tool) in enumerate(zip(steps, tools, strict=True)):
            conversation.step_id = step.step_id
            if tool and (step.step_id, tool) not in child_tools:
                arguments = step.function_calls[0].arguments if step.function_calls else step.input_payload
                entry = conversation.start_tool_step(tool, {} if arguments is None else arguments)
                end = end_indexes[index]
                if end + 1 < len(steps) and _is_agent_of_tool(steps[end + 1], step):
                    end = end_indexes[end + 1]
                running_tools.setdefault(end, []).append((step, entry))
            elif step.kind == "llm" or index in requests:
                self._add_model_step(step, requests.get(index))
            # A tool's result follows the messages of the agent that the tool ran.
            for tool_step, entry in reversed(running_tools.pop(index, ())):
                has_failed = tool_step.status not in (*SUCCESSFUL_STATUSES, "paused")
                content = format_step_result(tool_step.output_payload) or tool_step.error or ""
                conversation.set_step_result(entry, content, is_error=has_failed)

    def _add_model_step(self, step: RecordedStep, request: MessageList | None) -> None:
        message_count = len(self.messages)
        if request:
            self._merge_request(request, step.prompt_text)
        else:
            self._merge_plain_input(step.input_payload)
        if response := find_message_list(add_response_role(step.output_payload), self._cache):
            output = read_items(response.items, self._cache)
            if any(message.role in ("user", "system") for message in output):  # a framework's whole state
                return self._merge_request(response)
        else:
            text = format_turn(step.output_payload, "assistant") if step.kind == "llm" else ""
            calls = tuple(ToolCall(call.function_name, call.arguments) for call in step.function_calls)
            output = [Message("assistant", text, calls)] if text or calls else []
        # Two instrumentations of one call record the same output, with no new message between.
        if len(self.messages) > message_count or not _is_same_output(output, self._last_output):
            for message in output:
                self._conversation.add_output(message)
        self._last_output = output
        return None

    def _merge_plain_input(self, payload: Any) -> None:
        last = self.messages[-1] if self.messages else None
        text = format_turn(payload, "user")
        if text and not (last and last.role == "tool" and last.content == text):
            self._conversation.merge_system_prompts([])
            self._conversation.merge_history([Message("user", text)], {})

    def _merge_request(self, request: MessageList, prompt_text: str | None = None) -> None:
        items, prompts = request.items, read_system_prompt(request.system_prompt)
        first_messages = read_items(items[:1], self._cache)
        if first_messages and first_messages[0].role == "system":  # It may change with every call.
            items, prompts = items[1:], prompts + first_messages
        self._conversation.merge_system_prompts(prompts or self._read_prompt_text(prompt_text))
        for index, (prefix, counts) in enumerate(self._histories):
            # List equality compares by identity first, so shared messages are not read.
            if len(prefix) < len(items) and items[: len(prefix)] == prefix:
                suffix = read_items(items[len(prefix) :], self._cache)
                if any(message.role == "assistant" for message in suffix):
                    del self._histories[index]
                    self._histories.appendleft((items, counts))
                    return self._conversation.merge_history(suffix, counts)
        self._histories.appendleft((items, counts := {}))
        return self._conversation.merge_history(read_items(items, self._cache), counts)

    def _read_prompt_text(self, text: str | None) -> list[Message]:
        if text != self._last_prompt[0]:
            self._last_prompt = text, read_system_prompt(parse_json_string(text))
        return self._last_prompt[1]

    def _add_run_output(self, payload: Any, response: MessageList | None, *, has_requests: bool) -> None:
        conversation = self._conversation
        answers = [
            item for item in conversation.list_run_messages() if item.role == "assistant" and item.content
        ]
        if response:
            output = read_items(response.items, self._cache)
            if any(message.role != "assistant" for message in output):
                return self._merge_request(response)
        else:
            text, rest = split_text(payload, "assistant")
            output = [Message("assistant", text or ("" if has_requests and answers else format_value(rest)))]
        # The output usually repeats the last answer, which makes the keys of the others unnecessary.
        last_answer = answers[-1].content if answers else ""
        output = [message for message in output if message.content not in ("", last_answer)]
        answer_keys = set(map(get_text_key, answers if output else ()))
        for message in output:
            if get_text_key(message) not in answer_keys:
                conversation.add_output(message)
        if not response and not has_requests:
            self._append_other_fields(payload, "assistant")
        return None

    def _append_other_fields(self, payload: Any, role: Role) -> None:
        """Show the fields beside the text, such as an order id, when no message list has them."""
        text, rest = split_text(payload, role)
        for message in self._conversation.list_run_messages() if text and rest else ():
            if message.role == role and message.content == text:
                message.content += f"\n\n{format_value(rest)}"
                break


def _is_agent_of_tool(step: RecordedStep, tool_step: RecordedStep) -> bool:
    """Some instrumentations record a tool's agent outside the tool's step, within its duration."""
    times = [tool_step.started_at, step.started_at, step.finished_at, tool_step.finished_at]
    return step.kind == "other" and None not in times and times == sorted(times)


def _is_same_output(first: list[Message], second: list[Message]) -> bool:
    def build_keys(messages: list[Message]) -> list[object]:
        return [
            (item.content.strip(), [(call.name, call.arguments) for call in item.tool_calls])
            for item in messages
        ]

    return len(first) == len(second) and build_keys(first) == build_keys(second)


def _find_text_actions(
    steps: Sequence[RecordedStep], items: list[Any], cache: MessageCache
) -> dict[int, int]:
    """Map each tool step's index to the count of `items` up to the one that requests it in ReAct text."""
    actions: dict[int, int] = {}
    requested_tools = deque(
        (item_count, tool)
        for item_count, item in enumerate(items, 1)
        for message in read_items([item], cache)
        if message.role == "assistant"
        for tool in _TEXT_ACTION.findall(message.content)[:1]
    )
    for index, step in enumerate(steps):
        if requested_tools and requested_tools[0][1].strip() == step.tool_name:
            actions[index] = requested_tools.popleft()[0]
    return actions


def _get_tool_name(step: RecordedStep, *, includes_retrieval: bool) -> str | None:
    if step.kind == "guardrail" and step.status == "blocked":
        return step.tool_name
    if step.kind == "retrieval" and includes_retrieval and step.output_payload is not None:
        return step.tool_name or step.name
    return get_executed_tool(step.kind, step.name, step.tool_name)


def _find_requests(steps: Sequence[RecordedStep], cache: MessageCache) -> dict[int, MessageList]:
    """Return the message lists of model steps by step index or, if none has one, of the innermost steps."""
    requests = {
        index: found
        for index, step in enumerate(steps)
        if step.kind == "llm" and (found := find_message_list(step.input_payload, cache))
    }
    if requests:
        return requests
    requests = {
        index: found
        for index, step in enumerate(steps)
        if step.kind in ("other", "system", "handoff")
        and (found := find_message_list(step.input_payload, cache))
    }
    parent_ids = {steps[index].parent_step_id for index in requests}
    parent_ids |= {step.parent_step_id for step in steps if step.kind == "llm" and step.output_payload}
    return {index: found for index, found in requests.items() if steps[index].step_id not in parent_ids}


def _find_last_descendants(steps: Sequence[RecordedStep]) -> list[int]:
    """Return, for each step, the greatest index among it and its descendants."""
    end_by_step_id: dict[str | None, int] = {}
    end_indexes = list(range(len(steps)))
    for index in reversed(end_indexes.copy()):
        step = steps[index]
        end_indexes[index] = end = end_by_step_id.get(step.step_id, index)
        if step.parent_step_id is not None:
            end_by_step_id[step.parent_step_id] = max(end, end_by_step_id.get(step.parent_step_id, 0))
    return end_indexes
