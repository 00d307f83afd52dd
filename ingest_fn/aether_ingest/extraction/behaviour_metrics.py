"""Metrics of an agent's behaviour in a run, other than which tools it called.

A replacement model usually calls the same tools, but differs in output length, wording and the number of
calls per turn. docs/drift.md lists the metrics.
"""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

from aether.wire.run import Run, Status, StepKind

MAX_DEPTH = 6
MAX_ITEMS = 20
MAX_OUTPUT_PREFIX_LENGTH = 2_000
MAX_PUNCTUATION_MARKS = 24
INPUT_EDGE_LENGTH = 70
# Keys of a chat message that contain metadata rather than content.
MESSAGE_METADATA_KEYS = frozenset({"role", "type", "id", "finish_reason", "tool_calls"})

_WORD = re.compile(r"[^\W\d_]{1,24}(?:['’][^\W\d_]{1,3})?")
_PUNCTUATION = re.compile(r"[^\w\s]")
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)")


def compute_behaviour_metrics(run: Run) -> dict[str, float]:
    """Return the metrics by name. A name in the format of a fact is a binary feature, with the value 1."""
    model_steps = []
    turn_lengths = []  # The text length of each model step that directly precedes a tool step.
    calls = []
    tool_step_count = failed_step_count = 0
    previous_step = None
    for step in run.steps:
        if step.kind is StepKind.LLM:
            model_steps.append(step)
        elif step.kind is StepKind.TOOL:
            tool_step_count += 1
            if model_steps and previous_step is model_steps[-1]:
                turn_lengths.append(len(_extract_text(model_steps[-1].output_payload)))
        failed_step_count += step.status is Status.FAILED
        for call in step.function_calls:
            calls.append((call.function_name, repr(call.arguments)))
        previous_step = step

    metrics: dict[str, float] = {
        "model_turns": len(model_steps),
        "tool_calls": tool_step_count,
        "repeated_calls": len(calls) - len(set(calls)),
        "failed_steps": failed_step_count,
    }
    if calls:
        metrics["argument_length"] = sum(len(arguments) for _, arguments in calls) // len(calls)
    if turn_lengths:
        text_turn_count = sum(map(bool, turn_lengths))
        metrics["calls_per_turn"] = round(tool_step_count / len(turn_lengths), 2)
        metrics["turns_with_text"] = round(text_turn_count / len(turn_lengths), 2)
        if text_turn_count:
            metrics["turn_length"] = sum(turn_lengths) // text_turn_count

    metrics.update(_compute_style_metrics(extract_answer(run)))
    if input_signature := _compute_input_signature(_extract_text(run.input_payload)):
        metrics[f"input\t\t{input_signature}"] = 1
    return metrics


def extract_answer(run: Run) -> str:
    """Return the text of the run's output, or else of its last model step."""
    output = run.output_payload
    if output is None:
        output = next(
            (step.output_payload for step in reversed(run.steps) if step.kind is StepKind.LLM), None
        )
    return _extract_text(output).strip()


def _compute_style_metrics(output: str) -> dict[str, float]:
    """Length, first words, last character and punctuation distinguish models in any language or topic."""
    metrics: dict[str, float] = {"answer_length": len(output)}
    if not output:
        return metrics
    prefix = output[:MAX_OUTPUT_PREFIX_LENGTH]
    metrics["answer_lines"] = output.count("\n") + 1
    metrics["sentence_length"] = len(prefix.split()) // max(1, len(_SENTENCE_END.findall(prefix)))
    first_words = _WORD.findall(prefix[:60].lower())[:2]
    for index in range(len(first_words)):
        metrics[f"opening\t\t{' '.join(first_words[: index + 1])}"] = 1
    if not output[-1].isalnum():
        metrics[f"ending\t\t{output[-1]}"] = 1
    for character in sorted(set(_PUNCTUATION.findall(prefix)))[-MAX_PUNCTUATION_MARKS:]:
        metrics[f"mark\t\t{character}"] = 1
    return metrics


def _compute_input_signature(text: str) -> str:
    """Return the words at both ends of `text`. Inputs that differ only in digits have the same signature."""
    if len(text) > 2 * INPUT_EDGE_LENGTH:
        text = f"{text[:INPUT_EDGE_LENGTH]} {text[-INPUT_EDGE_LENGTH:]}"
    return " ".join(_WORD.findall(text.lower()))


def _extract_text(payload: Any) -> str:
    """Join the strings in `payload`, in document order."""
    return payload if type(payload) is str else " ".join(_collect_strings(payload, MAX_DEPTH, []))


def _collect_strings(payload: Any, remaining_depth: int, strings: list[str]) -> list[str]:
    entries: Iterable[tuple[Any, Any]]
    if type(payload) is dict:
        entries = payload.items()
    elif type(payload) is list:
        entries = enumerate(payload)
    else:
        return strings
    for key, item in entries if len(payload) <= MAX_ITEMS else islice(entries, MAX_ITEMS):
        if key in MESSAGE_METADATA_KEYS or not item:
            continue
        item_type = type(item)
        if item_type is str:
            strings.append(item)
        elif remaining_depth and (item_type is dict or item_type is list):
            _collect_strings(item, remaining_depth - 1, strings)
    return strings
