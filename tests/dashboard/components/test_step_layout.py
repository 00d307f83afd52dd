from hypothesis import given, strategies

from aether.wire.assessment import Assessment, Explanation, GuardrailResult, Signal, Violation
from aether.wire.history import RunDetail, RunMeasures
from aether_dashboard.components.step_layout import compute_step_rows
from support.dashboard_data import make_run_model


def compute_rows(*steps, **assessment_fields):
    measures = RunMeasures.model_construct(
        step_latencies_ms=[step.get("latency_ms") for step in steps], step_costs=None
    )
    detail = RunDetail.model_construct(
        run=make_run_model(*steps), measures=measures, assessment=Assessment(**assessment_fields)
    )
    return compute_step_rows(detail)


def test_children_follow_their_parent_and_untimed_steps_are_sequential():
    rows = compute_rows(
        {"name": "first", "parent_step_id": "p", "latency_ms": 10},
        {"name": "parent", "step_id": "p", "started_at": "2026-04-01T00:00:01Z", "latency_ms": 40},
        {"name": "next", "latency_ms": 5},
        {"name": "second", "parent_step_id": "p"},
    )
    assert [(row.step.name, row.depth, row.start_ms) for row in rows] == [
        ("parent", 0, 1000),
        ("first", 1, 1000),
        ("second", 1, 1010),
        ("next", 0, 1040),
    ]


@given(
    strategies.lists(
        strategies.tuples(strategies.sampled_from("abcd"), strategies.sampled_from([None, *"abcde"])),
        max_size=8,
    )
)
def test_every_step_has_one_row_for_any_ids(id_pairs):
    rows = compute_rows(
        *({"name": "x", "step_id": step_id, "parent_step_id": parent_id} for step_id, parent_id in id_pairs)
    )
    assert sorted(row.index for row in rows) == list(range(len(id_pairs)))


def test_deep_nesting_does_not_exceed_recursion_limit():
    rows = compute_rows(*({"name": "x", "parent_step_id": f"s{index}"} for index in range(2000)))
    assert rows[-1].depth == 1999


def test_findings_are_attached_to_their_steps_with_explanations():
    violation = Violation(kind="blocked_action", summary="", step_id="s2", waived=True)
    signals = [
        Signal(kind="tool_drift", severity="high", score=1, summary="", step_id="s2"),
        Signal(kind="slow", severity="low", score=1, summary=""),
    ]
    explanations = [Explanation(signal_kind="slow"), Explanation(signal_kind="tool_drift")]
    result = GuardrailResult(mode="warn", verdict="pass", violations=[violation])
    first_row, second_row = compute_rows(
        {"name": "a"},
        {"name": "b"},
        guardrail_result=result,
        signals=signals,
        graph_explanations=explanations,
    )
    assert first_row.findings == []
    assert [(finding.level, finding.explanation) for finding in second_row.findings] == [
        ("waived", None),
        ("high", explanations[1]),
    ]
