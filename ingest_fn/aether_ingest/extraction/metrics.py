"""A run's latency, payload size, token counts and cost. An unknown value is None, never zero."""

from itertools import chain
from operator import attrgetter
from typing import Any, Literal

from msgspec import Struct
from msgspec.json import encode
from msgspec.structs import asdict

from aether.normalization.usage import (
    AggregateDetector,
    StepUsage,
    add_ancestor_ids,
    has_model_usage,
    has_token_counts,
    is_search_call,
)
from aether.wire.run import MeasureStatus, Run, Status, Step
from aether_ingest.extraction.pricing import compute_step_cost

MetricName = Literal["latency", "tokens", "cost"]

_METRIC_COLUMNS: dict[MetricName, str] = {
    "latency": "latency_ms",
    "tokens": "input_tokens",
    "cost": "cost_usd",
}
_STATUSES_BY_DESCENDING_CERTAINTY = (
    MeasureStatus.MEASURED,
    MeasureStatus.REPORTED,
    MeasureStatus.ESTIMATED,
    MeasureStatus.SYNTHETIC,
)
_get_summed_fields = attrgetter("calls", "unpriced_calls", "input_tokens", "output_tokens", "cost_usd")


def _is_available(activity: Run | Step, metric: MetricName) -> bool:
    return activity.measure_status.get(metric) != "unavailable"


def compute_latency_ms(activity: Run | Step) -> float | None:
    """Return the latency of a run or step. The view `aether_steps` applies the same rule in SQL."""
    if not _is_available(activity, "latency"):
        return None
    if activity.latency_ms is None and activity.started_at and activity.finished_at:
        elapsed_ms = (activity.finished_at - activity.started_at).total_seconds() * 1000
        # A model call cannot take zero time, so such a run has the same timestamp in both fields.
        is_untimed = (
            elapsed_ms == 0 and isinstance(activity, Run) and any(step.model for step in activity.steps)
        )
        return None if elapsed_ms < 0 or is_untimed else round(elapsed_ms, 3)
    return activity.latency_ms


def _select_billable_steps(steps: list[Step]) -> list[tuple[int, Step, bool]]:
    """Return (index, step, has token counts) for each step that consumes tokens or has a cost.

    A step that only aggregates the usage of its descendants is excluded.
    """
    billable = [
        (index, step, has_tokens)
        for index, step in enumerate(steps)
        if (has_tokens := has_token_counts(step.input_tokens, step.output_tokens, step.measure_status))
        or step.cost_usd is not None
        or (step.model and step.status is Status.SUCCESS)
    ]
    child_steps = [step for _, step, _ in billable if step.parent_step_id]
    if not child_steps:
        return billable
    parent_ids = {step.step_id: step.parent_step_id for step in steps if step.parent_step_id}
    ancestor_ids: set[str] = set()
    for step in child_steps:
        add_ancestor_ids(ancestor_ids, step.step_id, step.parent_step_id, parent_ids)
    if not any(step.step_id in ancestor_ids for _, step, _ in billable):
        return billable
    aggregate_ids = _find_aggregate_ids(steps)
    return [entry for entry in billable if entry[1].step_id not in aggregate_ids]


def _find_aggregate_ids(steps: list[Step]) -> set[str | None]:
    child_steps: dict[str | None, list[Step]] = {}
    step_ids = {step.step_id for step in steps}
    for step in steps:
        parent_id = step.parent_step_id if step.parent_step_id in step_ids else None
        child_steps.setdefault(parent_id, []).append(step)
    parents_first = child_steps.pop(None, [])
    for step in parents_first:
        parents_first += child_steps.pop(step.step_id, ())
    parents_first += chain.from_iterable(child_steps.values())  # the steps in or below a cycle
    detector, aggregate_ids = AggregateDetector(), set()
    for step in reversed(parents_first):
        has_tokens = has_token_counts(step.input_tokens, step.output_tokens, step.measure_status)
        counts = (step.input_tokens, step.output_tokens) if has_tokens else (None, None)
        has_usage = has_model_usage(has_tokens, step.model, step.cost_usd)
        usage = StepUsage(step.step_id, step.parent_step_id, step.kind, step.model, *counts, has_usage)
        if detector.add_step(usage):
            aggregate_ids.add(step.step_id)
    return aggregate_ids


class _ModelUsage(Struct):
    """A run's totals for one model."""

    model: str
    calls: int = 0
    unpriced_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_input_tokens: int = 0
    cost_usd: float = 0


def _compute_usage_columns(run: Run) -> dict[str, Any]:
    usage_by_model: dict[str, _ModelUsage] = {}
    step_costs: list[float | None] = [None] * len(run.steps)
    are_tokens_available, is_cost_available = _is_available(run, "tokens"), _is_available(run, "cost")
    has_any_tokens = has_missing_tokens = False
    for index, step, has_tokens in _select_billable_steps(run.steps):
        model, cost = step.model or "", step.cost_usd
        has_tokens = has_tokens and are_tokens_available
        if cost is None and has_tokens:
            cost = compute_step_cost(step, step.started_at or run.started_at)
        is_unmetered = (cost is None or not has_tokens) and is_search_call(step.kind, model)
        if is_unmetered and cost is None:
            continue
        usage = usage_by_model.get(model) or usage_by_model.setdefault(model, _ModelUsage(model))
        usage.calls += 1
        if has_tokens:
            has_any_tokens = True
            usage.input_tokens += step.input_tokens or 0
            usage.output_tokens += step.output_tokens or 0
            usage.cached_input_tokens += step.cached_input_tokens or 0
        elif model and not is_unmetered:
            has_missing_tokens = True
        if cost is not None and is_cost_available and _is_available(step, "cost"):
            step_costs[index] = cost
            usage.cost_usd += cost
        else:
            usage.unpriced_calls += 1
    if not usage_by_model and run.incomplete and not is_cost_available:
        # The steps that had usage were dropped, so the totals are unknown instead of zero.
        usage_by_model[""] = _ModelUsage("", calls=1, unpriced_calls=1)
    if not usage_by_model:
        return {}
    totals = map(sum, zip(*map(_get_summed_fields, usage_by_model.values()), strict=True))
    call_count, unpriced_count, input_tokens, output_tokens, cost_usd = totals
    are_tokens_known = has_any_tokens and not has_missing_tokens
    return {
        "input_tokens": input_tokens if are_tokens_known else None,
        "output_tokens": output_tokens if are_tokens_known else None,
        "cost_usd": None if unpriced_count else cost_usd,
        "step_costs": step_costs if call_count > unpriced_count else None,
        "model_usage": [asdict(usage) for usage in usage_by_model.values()],
    }


def measure_payload_bytes(run: Run) -> int:
    """Return the size of the payloads and call arguments as compact JSON."""
    payloads = [run.input_payload, run.output_payload]
    for step in run.steps:
        payloads += (step.input_payload, step.output_payload)
        for call in step.function_calls:
            payloads.append(call.arguments)
    return len(encode(list(filter(None, payloads)))) - len("[]")


def compute_metrics(run: Run) -> dict[str, Any]:
    """Return the metric columns of `aether.runs`, except `payload_bytes`."""
    return {
        "step_count": len(run.steps),
        "latency_ms": compute_latency_ms(run),
        **_compute_usage_columns(run),
    }


def get_metric_statuses(run: Run, columns: dict[str, Any]) -> dict[MetricName, MeasureStatus]:
    """Return the source of each total: the run's `measure_status`, or else its least certain step's."""
    billable_steps = [step for _, step, _ in _select_billable_steps(run.steps)]

    def get_run_status(metric: MetricName) -> MeasureStatus:
        if columns[_METRIC_COLUMNS[metric]] is None:
            return MeasureStatus.UNAVAILABLE
        if run.simulated:
            return MeasureStatus.SYNTHETIC
        if metric in run.measure_status:
            return run.measure_status[metric]
        if metric == "latency":
            return MeasureStatus.MEASURED if run.latency_ms is None else MeasureStatus.REPORTED
        step_statuses = (_get_step_status(step, metric) for step in billable_steps)
        return max(step_statuses, key=_STATUSES_BY_DESCENDING_CERTAINTY.index)

    return {metric: get_run_status(metric) for metric in _METRIC_COLUMNS}


def _get_step_status(step: Step, metric: MetricName) -> MeasureStatus:
    is_estimated = metric == "cost" and step.cost_usd is None
    default = MeasureStatus.ESTIMATED if is_estimated else MeasureStatus.REPORTED
    declared = step.measure_status.get(metric, default)
    return declared if declared in _STATUSES_BY_DESCENDING_CERTAINTY else default
