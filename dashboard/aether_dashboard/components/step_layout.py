"""The order, depth and start offset of each step in a run's waterfall."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import zip_longest

from aether.wire.history import RunDetail
from aether.wire.run import Step
from aether_dashboard.components.findings import Finding, collect_findings


@dataclass
class StepRow:
    step: Step
    index: int
    """The index of the step in `Run.steps`."""
    latency_ms: float | None
    cost_usd: float | None
    depth: int = 0
    start_ms: float = 0
    """The offset from the start of the run."""
    findings: list[Finding] = field(default_factory=list)


def compute_step_rows(detail: RunDetail) -> list[StepRow]:
    """Return the steps depth-first. A step without `started_at` starts when its previous sibling ends."""
    run, measures = detail.run, detail.measures
    step_measures = zip_longest(run.steps, measures.step_latencies_ms, measures.step_costs or [])
    rows = [
        StepRow(step, index, latency_ms, cost_usd)
        for index, (step, latency_ms, cost_usd) in enumerate(step_measures)
    ]
    rows_by_id = {row.step.step_id: row for row in reversed(rows)}  # The first of duplicate ids wins.
    for finding in collect_findings(detail.assessment):
        if finding.step_id in rows_by_id:
            rows_by_id[finding.step_id].findings.append(finding)
    children_by_parent_id = defaultdict(list)
    for row in rows:
        children_by_parent_id[row.step.parent_step_id].append(row)

    # Traverse from the roots, then from every row, to include steps that are in a parent cycle.
    roots = [row for row in rows if row.step.parent_step_id not in rows_by_id]
    stack: list[tuple[StepRow, StepRow | None]] = [(row, None) for row in reversed(roots + rows)]
    visited_rows: dict[int, StepRow] = {}
    next_child_start_ms: dict[int | None, float] = {None: 0}
    while stack:
        row, parent = stack.pop()
        if row.index in visited_rows:
            continue
        parent_index = parent.index if parent else None
        if row.step.started_at:
            row.start_ms = (row.step.started_at - run.started_at).total_seconds() * 1000
        else:
            row.start_ms = next_child_start_ms[parent_index]
        row.depth = parent.depth + 1 if parent else 0
        next_child_start_ms[parent_index] = row.start_ms + (row.latency_ms or 0)
        next_child_start_ms[row.index] = row.start_ms
        visited_rows[row.index] = row
        stack += [(child, row) for child in reversed(children_by_parent_id.pop(row.step.step_id, []))]
    return list(visited_rows.values())
