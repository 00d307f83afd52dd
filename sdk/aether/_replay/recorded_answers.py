"""Matches the model calls of a replayed case with those of its recording."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from aether.decision_diff import get_capture_gap
from aether.exceptions import NotRecorded
from aether.normalization.messages.parsing import (
    MessageCache,
    find_message_list,
    read_items,
    read_system_prompt,
)


class Prompt:
    """The parts of a request, in any format, that select its recorded answer."""

    def __init__(self, request: Any) -> None:
        self._request = request
        self._cache: MessageCache = {}
        self._messages = find_message_list(request, self._cache)

    @cached_property
    def user_text(self) -> str | None:
        """The latest user message. None if the request is unknown."""
        if self._messages is None:
            return self._request.strip() if isinstance(self._request, str) else None
        for item in reversed(self._messages.items):
            for message in reversed(read_items([item], self._cache)):
                if message.role == "user":
                    return message.content.strip()
        return ""

    @cached_property
    def system_text(self) -> str:
        if self._messages is None:
            return ""
        messages = read_system_prompt(self._messages.system_prompt)
        messages += read_items(self._messages.items[:1], self._cache)
        return "".join(message.content for message in messages if message.role == "system")


class RecordedAnswers:
    def __init__(self, runs: Sequence[Mapping[str, Any]]) -> None:
        self._unused = [
            (Prompt(step.get("input_payload")), step) for run in runs for step in list_model_steps(run)
        ]

    def claim_answer(self, request: Any) -> Mapping[str, Any]:
        """Return the next recorded step that answers the same user message. Raises NotRecorded.

        Among those, one with the same system prompt is preferred, since agents can run concurrently.
        """
        prompt = Prompt(request)
        matches = [entry for entry in self._unused if entry[0].user_text in (prompt.user_text, None)]
        if not matches:
            raise NotRecorded(self._describe_mismatch())
        entry = next((match for match in matches if match[0].system_text == prompt.system_text), matches[0])
        self._unused.remove(entry)
        step = entry[1]
        if step.get("output_payload") is None:
            raise NotRecorded("the model's answer was not recorded")
        if gap := "masked" if step.get("user_masked") else get_capture_gap(step["output_payload"]):
            raise NotRecorded(f"the model's recorded answer was {gap}")
        return step

    def _describe_mismatch(self) -> str:
        if not self._unused:
            return "the recording has no further model call"
        if gap := get_capture_gap(self._unused[0][1].get("input_payload")):
            return f"the model call cannot be matched, because the recorded request was {gap}"
        return "no remaining model call with this user message was recorded"


def list_model_steps(run: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the innermost model steps, except failed ones, whose retries follow them, and embeddings."""
    steps = [step for step in run.get("steps") or () if step.get("kind") == "llm"]
    parent_ids = {step.get("parent_step_id") for step in steps} - {None}
    return [
        step
        for step in steps
        if step.get("step_id") not in parent_ids
        and step.get("status") != "failed"
        and step.get("name") != "embeddings"
    ]
