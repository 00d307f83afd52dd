"""The diff between the steps of a run and those of a baseline run."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from markupsafe import Markup

from aether.wire.run import Step
from aether_dashboard.components.markup import build_badge, build_collapsible, build_table, build_tag
from aether_dashboard.components.payloads import build_labeled_value, format_preview
from aether_dashboard.components.sequence_alignment import align_sequences

# A difference in one of these fields makes a step `changed`.
STRUCTURAL_FIELDS = (
    *("status", "model", "prompt_name", "prompt_version", "tool_name", "decision_value", "selected_action"),
    *("datasets", "error"),
)
# A difference in these is shown on request only.
CONTENT_LABELS = {"function_calls": "arguments", "input_payload": "input", "output_payload": "output"}
DIFF_KIND_TONES = {"added": "warning", "missing": "danger", "changed": "accent", "same": "neutral"}


class FieldChange(NamedTuple):
    baseline: object
    current: object


@dataclass(frozen=True)
class StepDiff:
    step_name: str
    kind: str
    """A key of DIFF_KIND_TONES."""
    structural_changes: dict[str, FieldChange] = field(default_factory=dict)
    content_changes: dict[str, FieldChange] = field(default_factory=dict)


def _format_call_signatures(step: Step) -> str:
    return ", ".join(
        f"{call.function_name}({', '.join(sorted(call.arguments))})" for call in step.function_calls
    )


def _get_compared_values(step: Step) -> dict[str, object]:
    """Return the JSON value of each compared field, by label."""
    document = step.model_dump(mode="json", include={*STRUCTURAL_FIELDS, *CONTENT_LABELS})
    return {
        **{name.replace("_", " "): document[name] for name in STRUCTURAL_FIELDS},
        "call": _format_call_signatures(step),
        **{label: document[name] for name, label in CONTENT_LABELS.items()},
    }


def _diff_step_pair(step: Step, baseline_step: Step) -> StepDiff:
    baseline_values = _get_compared_values(baseline_step)
    changes = {
        label: FieldChange(baseline_values[label], value)
        for label, value in _get_compared_values(step).items()
        if value != baseline_values[label]
    }
    content_changes = {label: changes.pop(label) for label in CONTENT_LABELS.values() if label in changes}
    return StepDiff(step.name, "changed" if changes else "same", changes, content_changes)


def diff_steps(steps: list[Step], baseline_steps: list[Step]) -> list[StepDiff]:
    """Align the steps by name, and compare each aligned pair."""
    diffs = []
    for index_pair in align_sequences([step.name for step in baseline_steps], [step.name for step in steps]):
        match index_pair:
            case int(baseline_index), int(index):
                diffs.append(_diff_step_pair(steps[index], baseline_steps[baseline_index]))
            case int(baseline_index), None:
                diffs.append(StepDiff(baseline_steps[baseline_index].name, "missing"))
            case None, int(index):
                diffs.append(StepDiff(steps[index].name, "added"))
    return diffs


def summarize_step_diffs(diffs: list[StepDiff]) -> str:
    counts = Counter(diff.kind for diff in diffs)
    return ", ".join(f"{counts[kind]:,} {kind}" for kind in DIFF_KIND_TONES if counts[kind]) or "no steps"


def _build_diff_row(diff: StepDiff) -> tuple[object, ...]:
    structural_lines = [
        build_tag(
            "div",
            build_tag("span.muted", f"{label}: "),
            build_tag("del", format_preview(change.baseline) or "none"),
            " → ",
            build_tag("ins", format_preview(change.current) or "none"),
        )
        for label, change in diff.structural_changes.items()
    ]
    content_panels = [
        build_tag(
            "div.side-by-side",
            build_labeled_value(f"Other run's {label}", change.baseline),
            build_labeled_value(f"This run's {label}", change.current),
        )
        for label, change in diff.content_changes.items()
    ]
    content_summary = build_tag("span.muted", f"Different {', '.join(diff.content_changes)}")
    presence_note = {"added": "Only in this run", "missing": "Only in the other run"}.get(diff.kind)
    return (
        build_badge(diff.kind, DIFF_KIND_TONES[diff.kind]),
        build_tag("div.truncate.name", diff.step_name, title=diff.step_name),
        [
            presence_note,
            structural_lines,
            content_panels and build_collapsible(content_summary, content_panels),
        ],
    )


def build_step_diff_table(diffs: list[StepDiff]) -> Markup:
    return build_table({"": "", "Step": "", "What differs": "main.wrap"}, map(_build_diff_row, diffs))
