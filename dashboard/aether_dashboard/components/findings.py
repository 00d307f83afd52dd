"""A run's assessment: its severity and verdict, and its findings (policy violations and drift signals)."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup

from aether.wire.assessment import Assessment, Explanation, Signal, Verdict, Violation, describe_outcome
from aether.wire.history import RunDetail
from aether_dashboard.components.formatting import (
    UNKNOWN_VALUE,
    format_count,
    format_duration,
    format_label,
    format_number,
    format_usd,
)
from aether_dashboard.components.markup import (
    Stat,
    build_badge,
    build_collapsible,
    build_collapsible_list,
    build_link,
    build_tag,
)
from aether_dashboard.components.payloads import build_labeled_value
from aether_dashboard.urls import build_run_url

VISIBLE_FINDING_COUNT = 3
# A budget's summary has both of its amounts, and its states would add only the policy's key.
_BUDGET_KINDS = (
    "step_count_guardrail_violation",
    "latency_guardrail_violation",
    "token_budget_violation",
    "cost_budget_violation",
)
_STATE_LABELS = {"latency_ms": "Latency", "cost_usd": "Cost", "pinned": "In the policy"}
_MEASURE_FORMATTERS = {"latency_ms": format_duration, "cost_usd": format_usd}


@dataclass(frozen=True)
class Finding:
    kind: str
    level: str
    """`violation`, `waived`, or the severity of a signal."""
    summary: str
    step_id: str | None
    explanation: Explanation | None
    stopped: bool | None = None
    source_step_id: str | None = None
    """The step whose result an argument came from."""


def _get_level(item: Violation | Signal) -> str:
    if isinstance(item, Signal):
        return item.severity
    return "waived" if item.waived else "violation"


def _attach_explanations(
    items: Sequence[Violation | Signal], explanations: list[Explanation]
) -> list[Finding]:
    """Pair the n-th item of each kind with the n-th explanation of that kind."""
    explanations_by_kind = defaultdict(list)
    for explanation in explanations:
        explanations_by_kind[explanation.signal_kind].append(explanation)
    findings = []
    for item in items:
        queue = explanations_by_kind[item.kind]
        paired = queue.pop(0) if queue else None
        stopped = item.stopped if isinstance(item, Violation) else None
        source_step_id = item.source_step_id if isinstance(item, Signal) else None
        findings.append(
            Finding(item.kind, _get_level(item), item.summary, item.step_id, paired, stopped, source_step_id)
        )
    return findings


def collect_findings(assessment: Assessment) -> list[Finding]:
    """Return the violations followed by the signals."""
    result = assessment.guardrail_result
    violations = _attach_explanations(result.violations, result.graph_explanations) if result else []
    return violations + _attach_explanations(assessment.signals, assessment.graph_explanations)


def get_assessment_stats(assessment: Assessment) -> list[Stat]:
    if not assessment.assessed:
        return [Stat(label, UNKNOWN_VALUE, "not assessed") for label in ("Severity", "Verdict")]
    baseline_size = format_count(assessment.baseline_run_count, "run")
    severity = Stat("Severity", assessment.severity.capitalize(), f"against {baseline_size}")
    if result := assessment.guardrail_result:
        if result.verdict == Verdict.BLOCK and result.stopped is not None:
            return [
                severity,
                Stat("Verdict", "Stopped" if result.stopped else "Not stopped", "violated a block rule"),
            ]
        outcome = describe_outcome(result.stopped) if result.verdict != Verdict.PASS else None
        return [severity, Stat("Verdict", result.verdict.capitalize(), outcome or f"{result.mode} mode")]
    return [severity, Stat("Verdict", UNKNOWN_VALUE, "no policy")]


def build_level_badge(finding: Finding) -> Markup | None:
    if finding.level != "violation":
        return build_badge(finding.level)
    return build_badge(
        describe_outcome(finding.stopped) or finding.level, "accent" if finding.stopped else "danger"
    )


def format_state(state: object, current_state: object) -> object:
    """Convert the top-level keys of an explanation's `state` to labels, and format the values of its measure.

    The measure, if there is one, is the only key of `current_state`. Nested keys come from the agent.
    """
    if not isinstance(state, dict):
        return state
    measure = next(iter(current_state), None) if isinstance(current_state, dict) else None
    format_measure = _MEASURE_FORMATTERS.get(measure or "", format_number)
    return {
        _STATE_LABELS.get(key) or format_label(key): (
            format_measure(value) if key in (measure, "mean") and isinstance(value, int | float) else value
        )
        for key, value in state.items()
    }


def build_finding_card(finding: Finding, step_link: Markup | None = None) -> Markup:
    header = build_tag(
        "div.flex-row", build_level_badge(finding), build_tag("span.grow", finding.summary), step_link
    )
    if not (explanation := finding.explanation):
        return build_tag("div.list-item", header)
    states = {"This run": explanation.current_state, "Expected": explanation.baseline_state}
    panels = [
        build_labeled_value(label, format_state(state, explanation.current_state))
        for label, state in states.items()
        if state is not None and finding.kind not in _BUDGET_KINDS
    ]
    facts = [
        build_tag("li", fact) for fact in (*explanation.graph_facts, f"Kind: {format_label(finding.kind)}")
    ]
    details = build_collapsible(
        header, build_tag("div.side-by-side", panels), build_tag("ul.muted.small", facts)
    )
    return build_tag("div.list-item", details)


def build_findings_list(assessment: Assessment, detail: RunDetail | None = None) -> Markup | None:
    """With a stored run's `detail`, each finding links to its step. Returns None if there are no findings."""
    cards = []
    for finding in collect_findings(assessment):
        step_ids = {"Go to source": finding.source_step_id, "Go to step": finding.step_id}
        links = [
            build_link(label, build_run_url(detail.run, detail.attempt_id or detail.run.run_id, step=step_id))
            for label, step_id in step_ids.items()
            if detail and step_id
        ]
        cards.append(build_finding_card(finding, Markup("").join(links)))
    return build_collapsible_list(cards, VISIBLE_FINDING_COUNT) if cards else None
