"""Rules for counting tokens, shared by the SDK (for an open run) and the function (for a finished run).

Many frameworks repeat the usage of model calls on the enclosing steps. Such an aggregate step is not counted.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple, Self

TOKEN_FIELDS = (
    *("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_tokens", "cache_write_1h_tokens"),
    *("reasoning_tokens", "input_audio_tokens", "output_audio_tokens"),
)


def has_token_counts(
    input_tokens: float | None, output_tokens: float | None, measure_status: Mapping[Any, str]
) -> bool:
    has_count = input_tokens is not None or output_tokens is not None
    return has_count and measure_status.get("tokens") != "unavailable"


def has_model_usage(has_tokens: bool, model: str | None, cost_usd: float | None) -> bool:
    """Whether an ancestor can repeat a step's usage. A cost without a model, such as a fee, is excluded."""
    return has_tokens or bool(model and cost_usd)


def is_search_call(kind: str, model: str | None) -> bool:
    """Rerankers and search services bill per query. Without a price, they leave a run's totals known."""
    name = (model or "").lower()
    return "rerank" in name or (kind == "retrieval" and "embed" not in name)


def add_ancestor_ids(
    step_ids: set[str], step_id: str | None, parent_id: str | None, parent_ids: Mapping[Any, str]
) -> None:
    """Add the ancestors of a step to `step_ids`. If `parent_ids` has a cycle, the step is not added."""
    while parent_id and parent_id not in step_ids and parent_id != step_id:
        step_ids.add(parent_id)
        parent_id = parent_ids.get(parent_id)


class StepUsage(NamedTuple):
    step_id: str | None
    parent_id: str | None
    kind: str
    model: str | None
    input_tokens: float | None
    output_tokens: float | None
    has_model_usage: bool


@dataclass(slots=True)
class _Totals:
    input_tokens: float = 0
    output_tokens: float = 0
    models: set[str | None] = field(default_factory=set)
    """Empty if no step has been added."""

    def add(self, other: Self) -> None:
        self.input_tokens += other.input_tokens
        self.output_tokens += other.output_tokens
        self.models |= other.models

    def covers(self, step: StepUsage) -> bool:
        """One count is enough, because layers disagree on including cached and reasoning tokens."""
        return (
            self.input_tokens >= (step.input_tokens or 0)
            or 0 < (step.output_tokens or 0) <= self.output_tokens
        )


@dataclass(slots=True)
class _Descendants:
    direct: _Totals = field(default_factory=_Totals)
    total: _Totals = field(default_factory=_Totals)
    """Also includes the calls that tools made."""

    def is_repeated_by(self, step: StepUsage) -> bool:
        direct = self.direct
        if step.kind != "llm":
            # An agent's count can span several runs, so it need not equal the total of its model calls.
            return direct.output_tokens > 0 or (bool(self.total.models) and self.total.covers(step))
        # A model call does not include the calls of the tools that it requested.
        if not direct.models:
            return False
        if not (step.input_tokens and step.model) or direct.models & {step.model, None}:
            return direct.output_tokens > 0 or direct.covers(step)
        return (
            direct.input_tokens in (step.input_tokens, inf) or 0 < direct.output_tokens == step.output_tokens
        )


class AggregateDetector:
    """Tells a step that repeats the usage of its descendants from one that has usage of its own."""

    def __init__(self) -> None:
        self._descendants: dict[str | None, _Descendants] = {}
        self._added_steps: dict[str | None, tuple[str | None, str]] = {}

    def add_step(self, step: StepUsage) -> bool:
        """Return whether `step` is an aggregate. Only descendants that were added earlier are considered."""
        descendants = self._descendants.pop(step.step_id, None)
        is_aggregate = descendants is not None and descendants.is_repeated_by(step)
        if not step.parent_id:
            return is_aggregate
        self._added_steps[step.step_id] = step.parent_id, step.kind
        if step.has_model_usage and not is_aggregate:
            # A call with only a cost can account for any number of its ancestor's tokens.
            has_tokens = step.input_tokens is not None or step.output_tokens is not None
            counts = (step.input_tokens or 0, step.output_tokens or 0) if has_tokens else (inf, inf)
            usage = _Totals(*counts, {step.model})
            descendants = descendants or _Descendants()
            descendants.direct.add(usage)
            descendants.total.add(usage)
        if descendants:
            self._add_to_ancestor(step, descendants)
        return is_aggregate

    def remove_step(self, step_id: str) -> None:
        self._descendants.pop(step_id, None)
        self._added_steps.pop(step_id, None)

    def _add_to_ancestor(self, step: StepUsage, descendants: _Descendants) -> None:
        """Add to the nearest ancestor that has not been added yet. The loop is bounded in case of a cycle."""
        ancestor_id, is_inside_tool = step.parent_id, step.kind == "tool"
        for _ in self._added_steps:
            if ancestor_id not in self._added_steps:
                break
            ancestor_id, kind = self._added_steps[ancestor_id]
            is_inside_tool |= kind == "tool"
        ancestor = self._descendants.setdefault(ancestor_id, _Descendants())
        ancestor.total.add(descendants.total)
        if not is_inside_tool:
            ancestor.direct.add(descendants.direct)
