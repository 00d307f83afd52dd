"""The result of an experiment, which explains a failure in a test, a terminal or a pull request."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from aether import gate_report
from aether.client import Client
from aether.settings import build_dashboard_url, load_settings
from aether.typed_client import ExperimentApi, WorkflowApi, iterate_items
from aether.wire.comparison import GateResult, MetricComparison
from aether.wire.experiments import CaseComparison, ScoreChange, StoredResult

MAX_REPORTED_CASES = 10
_MAX_DETAIL_CHARACTERS = 300


class CaseProblem(NamedTuple):
    case_id: str
    input_preview: str
    description: str


@dataclass(frozen=True, repr=False)
class ExperimentResult:
    """True if the experiment passed the gate."""

    gate: GateResult
    results: Sequence[StoredResult]
    """The status, output and scores of each trial."""
    problems: Sequence[CaseProblem]
    """The cases that failed, regressed or missed a minimum, with the largest regression first."""
    url: str | None
    """The experiment's page in the dashboard."""

    @property
    def passed(self) -> bool:
        return self.gate.exit_status == 0

    @property
    def scores(self) -> dict[str, float]:
        """The mean of each score."""
        return {
            metric.metric.removeprefix("score: "): metric.value_b
            for metric in self.gate.metrics
            if metric.group == "outcome"
            and metric.metric.startswith("score: ")
            and metric.value_b is not None
        }

    def assert_passed(self) -> None:
        """Raise AssertionError with the verdict and the worst cases, unless the gate passed."""
        __tracebackhide__ = True
        if not self.passed:
            raise AssertionError(str(self))

    def format_markdown(self) -> str:
        sections = [gate_report.format_markdown(self.gate)]
        if self.problems:
            rows = ([*map(gate_report.quote_markdown, case)] for case in self.problems[:MAX_REPORTED_CASES])
            sections.append(gate_report.format_markdown_table(("Case", "Input", "Problem"), rows) + "\n")
        if omission := self.describe_omitted_cases():
            sections.append(omission + "\n")
        if self.url:
            sections.append(f"[Open the experiment]({self.url})\n")
        return "\n".join(sections)

    def describe_omitted_cases(self) -> str:
        omitted_count = len(self.problems) - MAX_REPORTED_CASES
        return f"And {omitted_count:,} more with a problem." if omitted_count > 0 else ""

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        """Short, because pytest truncates the objects of a failed `assert` to 240 characters."""
        failures = [
            _describe_metric(metric) for metric in self.gate.metrics if metric.gate not in (None, "passed")
        ]
        failures += [f"case {case.case_id}: {case.description}" for case in self.problems[: bool(failures)]]
        return f"<{'; '.join([gate_report.describe_verdict(self.gate), *failures])}>"

    def __str__(self) -> str:
        lines = [f"{gate_report.describe_verdict(self.gate)}. {self.gate.summary}"]
        lines += [
            f"  {_describe_metric(metric)}"
            for metric in self.gate.metrics
            if metric.gate or (metric.group == "outcome" and metric.metric.startswith("score: "))
        ]
        lines += [
            f"  case {case.case_id} ({case.input_preview[:60]!r}): {case.description}"
            for case in self.problems[:MAX_REPORTED_CASES]
        ]
        lines += [self.describe_omitted_cases(), gate_report.describe_sensitivity(self.gate), self.url or ""]
        return "\n".join(filter(None, lines))


def _describe_metric(metric: MetricComparison) -> str:
    cells = {name: get_cell(metric) for name, get_cell in gate_report.METRIC_COLUMNS.items()}
    values = cells["b"] if metric.value_a is None else f"{cells['a']} to {cells['b']}"
    return f"{metric.metric} {values}, {cells['gate'] or 'not gated'}"


def _is_short_of_minimum(score: ScoreChange, gate: GateResult) -> bool:
    """Whether the case is on the same side of the score's threshold as the mean that failed it."""
    for metric in gate.metrics:
        if (
            metric.metric == f"score: {score.name}"
            and metric.threshold is not None
            and metric.value_b is not None
        ):
            return (
                metric.gate in ("below_minimum", "regressed")
                and isinstance(score.candidate, int | float)
                and (score.candidate - metric.threshold) * (metric.value_b - metric.threshold) > 0
            )
    return False


def _format_score(value: float | str | None) -> str:
    return f"{value:.3g}" if isinstance(value, int | float) else str(value)


def _describe_problems(case: CaseComparison, results: list[StoredResult], gate: GateResult) -> Iterator[str]:
    for result in results:
        if result.status != "success":
            yield f"{result.status}: {result.error}"
        for name, score in result.scores.items():
            if score.error:
                yield f"scorer {name} failed: {score.error}"
    for change in case.scores:
        if change.candidate is not None and (change.direction < 0 or _is_short_of_minimum(change, gate)):
            values = [
                _format_score(value) for value in (change.baseline, change.candidate) if value is not None
            ]
            reasons = (
                result.scores[change.name].reason for result in results if change.name in result.scores
            )
            reason = next(filter(None, reasons), None)
            yield f"{change.name} {' to '.join(dict.fromkeys(values))}" + (f" ({reason})" if reason else "")


def load_experiment_result(client: Client, tenant_id: str, workflow_id: str, name: str) -> ExperimentResult:
    api = ExperimentApi(client, tenant_id, workflow_id)
    gate = WorkflowApi(client, tenant_id, workflow_id).compare_experiment(name)
    results = list(iterate_items(api.list_results, name, limit=1000))
    results_by_case = defaultdict(list)
    for result in results:
        results_by_case[result.case_id].append(result)
    problems = []
    for case in iterate_items(api.list_case_comparisons, name, limit=1000):
        if details := dict.fromkeys(_describe_problems(case, results_by_case[case.case_id], gate)):
            description = "; ".join(" ".join(detail[:_MAX_DETAIL_CHARACTERS].split()) for detail in details)
            problems.append(CaseProblem(case.case_id, case.input_preview, description))
    dashboard_url = load_settings().dashboard_url
    page = {"view": "experiment", "tenant_id": tenant_id, "workflow_id": workflow_id, "name": name}
    return ExperimentResult(
        gate, results, problems, dashboard_url and build_dashboard_url(dashboard_url, **page)
    )
