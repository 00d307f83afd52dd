"""Collect and print the results of `observe`."""

from dataclasses import asdict, dataclass

from aether.wire.assessment import Assessment, IngestResult, Severity, Verdict, describe_outcome
from aether_stack import output
from aether_stack.cli.upload import QueuedRecord, SourceLocation

MAX_PRINTED_ASSESSMENTS = 10
MAX_PRINTED_REJECTIONS = 100
_FLAGGED_SEVERITIES = (Severity.MEDIUM, Severity.HIGH, Severity.CRITICAL)


@dataclass
class UploadCounts:
    """The field names are keys of the `--json` output."""

    accepted: int = 0
    duplicates: int = 0
    assessed: int = 0
    flagged: int = 0
    violating: int = 0
    stopped: int = 0
    scores: int = 0
    decisions: int = 0


class UploadReport:
    def __init__(self, *, as_json: bool) -> None:
        self.batch_count = 0
        self.rejections: list[dict[str, object]] = []
        self._as_json = as_json
        self._counts = UploadCounts()
        self._assessments: list[Assessment] = []

    def add_rejection(self, location: SourceLocation, reason: str, record_id: str | None = None) -> None:
        self.rejections.append({**location._asdict(), "id": record_id, "reason": reason})
        if len(self.rejections) <= MAX_PRINTED_REJECTIONS:
            id_suffix = f" ({record_id})" if record_id else ""
            output.print_error(output.escape_control_characters(f"{location}{id_suffix}: {reason}"))

    def add_result(self, batch: list[QueuedRecord], result: IngestResult) -> None:
        self.batch_count += 1
        match batch[0].list_name:
            case "runs":
                self._counts.accepted += result.accepted
                self._counts.duplicates += result.duplicates
            case "scores":
                self._counts.scores += len(batch) - len(result.rejected)
            case "decisions":
                self._counts.decisions += len(batch) - len(result.rejected)
        for rejection in result.rejected:
            self.add_rejection(batch[rejection.index].location, rejection.reason, rejection.id)
        for assessment in result.assessments or ():
            self._add_assessment(assessment)

    def _add_assessment(self, assessment: Assessment) -> None:
        self._counts.assessed += assessment.assessed
        self._counts.flagged += assessment.severity in _FLAGGED_SEVERITIES
        if (result := assessment.guardrail_result) and result.verdict != Verdict.PASS:
            self._counts.violating += 1
            self._counts.stopped += bool(result.stopped)
        if self._as_json or len(self._assessments) <= MAX_PRINTED_ASSESSMENTS:
            self._assessments.append(assessment)

    def print_summary(self) -> None:
        counts, rejection_count = self._counts, len(self.rejections)
        if self._as_json:
            assessments = [assessment.to_json_object() for assessment in self._assessments]
            output.print_json({**asdict(counts), "rejected": self.rejections, "assessments": assessments})
            return
        if rejection_count > MAX_PRINTED_REJECTIONS:
            output.print_error(
                f"and {rejection_count - MAX_PRINTED_REJECTIONS:,} more; --json lists them all"
            )
        if len(self._assessments) <= MAX_PRINTED_ASSESSMENTS:
            for assessment in self._assessments:
                _print_assessment(assessment)
        print(
            f"{counts.accepted:,} stored, {counts.duplicates:,} already there, {rejection_count:,} refused.",
            f"{counts.assessed:,} assessed: {counts.flagged:,} flagged, {counts.violating:,} broke a policy.",
        )
        if counts.violating:
            not_stopped_count = counts.violating - counts.stopped
            print(f"Of those, {counts.stopped:,} stopped and {not_stopped_count:,} violated, not stopped.")
        if counts.scores or counts.decisions:
            print(f"With them, {counts.scores:,} scores and {counts.decisions:,} decisions.")


def _print_assessment(assessment: Assessment) -> None:
    if not assessment.assessed:
        output.print_line(f"{assessment.run_id}: not assessed: {assessment.reason}")
        return
    guardrail_result = assessment.guardrail_result
    verdict = f"verdict {guardrail_result.verdict}" if guardrail_result else "no policy"
    if guardrail_result and (outcome := describe_outcome(guardrail_result.stopped)):
        verdict += f" ({outcome})"
    output.print_line(
        f"{assessment.run_id}: severity {assessment.severity}, risk {assessment.risk_score:.2f}, {verdict}"
    )
    for signal in assessment.signals:
        output.print_line(f"  {signal.kind}: {signal.summary}")
    for violation in guardrail_result.violations if guardrail_result else ():
        output.print_line(f"  {violation.kind}: {violation.summary}")
