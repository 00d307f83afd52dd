"""Add the spans of a trace to the run that an SDK recorded."""

from datetime import datetime, timedelta
from typing import Any

from aether.limits import MAX_STEPS
from aether.normalization.spans.recorded_calls import RECORDED_ATTRIBUTE, is_same_call
from aether.normalization.spans.span import StepFields
from aether.normalization.usage import TOKEN_FIELDS
from aether_ingest.ingestion.adapters.otlp.decoding import TracePart

JOINED = "aether.joined"
"""The key in a step's metadata that tells a joined span from a step that the SDK recorded."""
REPLACED = "aether.replaced"
"""The key in the metadata of a span that replaced a cancelled step. `aether.revert_joined_spans` reads it."""
MAX_TIME_DIFFERENCE = timedelta(seconds=2)
"""Between two records of one call. Clocks differ, and `log_step` is called after the call has ended."""


def remove_recorded_spans(parts: list[TracePart]) -> list[TracePart]:
    """Return `parts` without the spans that the SDK has recorded itself."""
    return [
        part | {"spans": [span for span in part["spans"] if RECORDED_ATTRIBUTE not in span["attributes"]]}
        for part in parts
    ]


def join_steps(sdk_run: dict[str, Any], span_steps: list[StepFields]) -> dict[str, Any]:
    """Return `sdk_run` with those of `span_steps` that record a call which it does not have."""
    steps: list[StepFields] = list(sdk_run.get("steps", ()))
    step_ids = {step["step_id"] for step in steps}
    sdk_steps = [step for step in steps if JOINED not in step.get("metadata", {})]
    unmatched_steps = [step for step in sdk_steps if step.get("kind") in ("llm", "tool")]
    model_steps = [step for step in unmatched_steps if step["kind"] == "llm"]
    replacement_ids: dict[str | None, str] = {}
    new_steps = []
    for span_step in span_steps:
        if span_step["step_id"] in step_ids:
            # The run closed first and cancelled this step, so only the exported span has its outcome.
            for index, step in enumerate(steps):
                if step["step_id"] == span_step["step_id"] and _is_missing_outcome(step, span_step):
                    steps[index] = span_step | {
                        "parent_step_id": step.get("parent_step_id"),
                        "metadata": span_step.get("metadata", {})
                        | {JOINED if JOINED in step.get("metadata", {}) else REPLACED: True},
                    }
        elif duplicate := _find_same_call(span_step, unmatched_steps):
            unmatched_steps.remove(duplicate)
            replacement_ids[span_step["step_id"]] = duplicate["step_id"]
        elif span_step.get("kind", "other") == "other" and _overlaps_any(span_step, model_steps):
            # The usage of an agent's span repeats that of its calls, which are not its children here.
            usage_fields = (*TOKEN_FIELDS, "cost_usd", "model")
            new_steps.append({name: value for name, value in span_step.items() if name not in usage_fields})
        else:
            new_steps.append(span_step)
    steps += [
        step
        | {"parent_step_id": replacement_ids.get(parent_id := step.get("parent_step_id"), parent_id)}
        | {"metadata": step.get("metadata", {}) | {JOINED: True}}
        for step in new_steps
    ]
    return sdk_run | {"steps": steps[:MAX_STEPS]} | ({"incomplete": True} if len(steps) > MAX_STEPS else {})


def _is_missing_outcome(step: StepFields, span_step: StepFields) -> bool:
    is_outcome_missing = step.get("status") == "cancelled" and step.get("input_tokens") is None
    return is_outcome_missing and step.get("kind", "other") == span_step.get("kind", "other")


def _find_same_call(span_step: StepFields, steps: list[StepFields]) -> StepFields | None:
    if span_step.get("kind") not in ("llm", "tool"):
        return None
    return next(
        (step for step in steps if is_same_call(span_step, step) and _has_time_overlap(span_step, step)), None
    )


def _overlaps_any(span_step: StepFields, steps: list[StepFields]) -> bool:
    return "input_tokens" in span_step and any(_has_time_overlap(span_step, step) for step in steps)


def _has_time_overlap(first: StepFields, second: StepFields) -> bool:
    """A step without timestamps may overlap any other."""
    if not (first.get("started_at") and second.get("started_at")):
        return True
    starts = [datetime.fromisoformat(step["started_at"]) for step in (first, second)]
    ends = [datetime.fromisoformat(step.get("finished_at") or step["started_at"]) for step in (first, second)]
    return max(starts) - min(ends) <= MAX_TIME_DIFFERENCE
