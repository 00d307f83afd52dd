"""The routes under `/workflows/{tenant_id}/{workflow_id}`."""

from collections.abc import Mapping, Sequence
from typing import TypedDict, Unpack

from aether.client import Client
from aether.evidence import Evidence
from aether.typed_client.base import (
    BaseApi,
    Paging,
    RequestBody,
    TimeArgument,
    TimeFilters,
    TimePaging,
    encode_segment,
)
from aether.wire.alerts import Alert, AlertAction, AlertStateFilter, AlertType, PinnedReference, UnpinResult
from aether.wire.check import CheckResult
from aether.wire.comparison import (
    Comparison,
    ComparisonOptions,
    GateOptions,
    GateResult,
    VariantDimension,
    VariantList,
)
from aether.wire.facts import Graph, GraphDimension
from aether.wire.feedback import Feedback
from aether.wire.guardrails import (
    Backtest,
    Incident,
    PolicyDocument,
    PolicyMode,
    PolicyRule,
    RevokedWaiver,
    StoredPolicy,
    Waiver,
)
from aether.wire.history import AdjacentRuns, HistoryTotals, RunDetail, RunSummary, RunWithText
from aether.wire.response import EmptyResponse, Page
from aether.wire.retention import DeletionProgress
from aether.wire.run import ScoreValue
from aether.wire.scores import ScoreDirection, ScoreDirectionRequest
from aether.wire.sessions import SessionPage
from aether.wire.transcript import TranscriptMessage
from aether.wire.workflows import Timeline, TimelineGrain, UsageGrouping, UsageReport


class HistoryFilters(TypedDict, total=False):
    """A sequence matches any of its values, except that every `metadata` and `score` must match."""

    since: TimeArgument | None
    until: TimeArgument | None
    status: Sequence[str] | None
    severity: Sequence[str] | None
    verdict: Sequence[str] | None
    environment: Sequence[str] | None
    tool: Sequence[str] | None
    model: Sequence[str] | None
    prompt: Sequence[str] | None
    version: Sequence[str] | None
    tag: Sequence[str] | None
    session_id: Sequence[str] | None
    user_id: Sequence[str] | None
    metadata: Sequence[str] | None
    score: Sequence[str] | None
    search: str | None
    text: str | None
    q: str | None


class HistoryPageFilters(HistoryFilters, Paging):
    pass


class SessionFilters(Paging, total=False):
    since: TimeArgument | None
    until: TimeArgument | None
    user_id: str | None
    session_id: str | None


class AlertFilters(TimePaging, total=False):
    type: AlertType | None
    state: AlertStateFilter | None
    environment: str | None


class IncidentFilters(TimePaging, total=False):
    verdict: str | None


class WorkflowIncidentFilters(IncidentFilters, total=False):
    run_id: str | None


class PeriodFilters(TimeFilters, total=False):
    environment: str | None


class SeriesFilters(PeriodFilters, total=False):
    time_zone: str | None


class UsageFilters(SeriesFilters, Paging):
    pass


class BacktestOptions(PeriodFilters, total=False):
    runs: int | None


class GraphOptions(TimeFilters, total=False):
    of: GraphDimension | None
    as_of: TimeArgument | None
    environment: str | None
    limit: int | None


class WorkflowApi(BaseApi):
    def __init__(self, client: Client, tenant_id: str, workflow_id: str) -> None:
        super().__init__(client, f"/workflows/{encode_segment(tenant_id)}/{encode_segment(workflow_id)}")
        self.tenant_id, self.workflow_id = tenant_id, workflow_id

    # Runs

    def list_runs(self, **filters: Unpack[HistoryPageFilters]) -> Page[RunSummary]:
        return self._send_request(Page[RunSummary], "GET", "/history", filters)

    def list_run_texts(self, **filters: Unpack[HistoryPageFilters]) -> Page[RunWithText]:
        return self._send_request(Page[RunWithText], "GET", "/history/texts", filters)

    def get_history_totals(self, **filters: Unpack[HistoryFilters]) -> HistoryTotals:
        return self._send_request(HistoryTotals, "GET", "/history/totals", filters)

    def get_run(self, run_id: str, *, payloads: bool = True) -> RunDetail:
        params = None if payloads else {"payloads": False}
        return self._send_request(RunDetail, "GET", f"/runs/{encode_segment(run_id)}", params)

    def get_run_transcript(self, run_id: str) -> list[TranscriptMessage]:
        path = f"/runs/{encode_segment(run_id)}/transcript"
        return self._send_request(list[TranscriptMessage], "GET", path)

    def list_sessions(self, **filters: Unpack[SessionFilters]) -> SessionPage:
        return self._send_request(SessionPage, "GET", "/sessions", filters)

    def get_session_transcript(
        self, session_id: str, *, since: TimeArgument | None = None, until: TimeArgument | None = None
    ) -> list[TranscriptMessage]:
        path = f"/sessions/{encode_segment(session_id)}/transcript"
        return self._send_request(list[TranscriptMessage], "GET", path, {"since": since, "until": until})

    def get_adjacent_runs(self, run_id: str, **filters: Unpack[HistoryFilters]) -> AdjacentRuns:
        return self._send_request(AdjacentRuns, "GET", f"/runs/{encode_segment(run_id)}/adjacent", filters)

    def delete_run(self, run_id: str) -> DeletionProgress:
        return self._send_request(DeletionProgress, "DELETE", f"/runs/{encode_segment(run_id)}")

    def get_run_observations(self, run_id: str) -> Evidence:
        return self._send_request(Evidence, "GET", f"/runs/{encode_segment(run_id)}/observations")

    def get_timeline(self, grain: TimelineGrain | None = None, **filters: Unpack[SeriesFilters]) -> Timeline:
        return self._send_request(Timeline, "GET", "/timeline", {"grain": grain, **filters})

    def get_usage(self, by: UsageGrouping = "model", **filters: Unpack[UsageFilters]) -> UsageReport:
        return self._send_request(UsageReport, "GET", "/usage", {"by": by, **filters})

    def get_graph(self, **options: Unpack[GraphOptions]) -> Graph:
        return self._send_request(Graph, "GET", "/graph", options)

    def list_variants(self) -> VariantList:
        return self._send_request(VariantList, "GET", "/variants")

    def compare_variants(
        self,
        by: VariantDimension,
        a: str,
        b: str,
        options: ComparisonOptions | None = None,
        **time_range: Unpack[TimeFilters],
    ) -> Comparison:
        params = options.model_dump(exclude_unset=True) if options else {}
        params |= time_range
        return self._send_request(Comparison, "GET", "/compare", {"by": by, "a": a, "b": b, **params})

    def compare_experiment(self, name: str, options: GateOptions | None = None) -> GateResult:
        params = options.model_dump(exclude_unset=True) if options else None
        return self._send_request(
            GateResult, "GET", f"/experiments/{encode_segment(name)}/comparison", params
        )

    # Score directions

    def list_score_directions(self) -> Page[ScoreDirection]:
        return self._send_request(Page[ScoreDirection], "GET", "/scores")

    def put_score_direction(self, name: str, request: ScoreDirectionRequest) -> ScoreDirection:
        return self._send_request(ScoreDirection, "PUT", f"/scores/{encode_segment(name)}", body=request)

    def delete_score_direction(self, name: str) -> ScoreDirection:
        """Restore the default, and return it."""
        return self._send_request(ScoreDirection, "DELETE", f"/scores/{encode_segment(name)}")

    # Feedback

    def list_feedback(self, run_id: str) -> Page[Feedback]:
        return self._send_request(Page[Feedback], "GET", f"/runs/{encode_segment(run_id)}/feedback")

    def put_feedback(
        self, run_id: str, scores: Mapping[str, ScoreValue], comment: str | None = None
    ) -> Feedback:
        """Replace the caller's feedback on the run."""
        body = {"scores": dict(scores), "comment": comment}
        return self._send_request(Feedback, "PUT", f"/runs/{encode_segment(run_id)}/feedback", body=body)

    def delete_feedback(self, run_id: str) -> EmptyResponse:
        return self._send_request(EmptyResponse, "DELETE", f"/runs/{encode_segment(run_id)}/feedback")

    # Alerts

    def list_alerts(self, **filters: Unpack[AlertFilters]) -> Page[Alert]:
        return self._send_request(Page[Alert], "GET", "/alerts", filters)

    def get_alert(self, alert_id: int) -> Alert:
        return self._send_request(Alert, "GET", f"/alerts/{alert_id}")

    def update_alert(
        self,
        alert_id: int,
        action: AlertAction,
        *,
        note: str | None = None,
        hours: float | None = None,
        expected_history_length: int | None = None,
    ) -> Alert:
        """`hours` is the duration of a snooze. A wrong `expected_history_length` is a conflict."""
        options = {"note": note, "hours": hours, "expected_history_length": expected_history_length}
        body = {name: value for name, value in options.items() if value is not None}
        return self._send_request(Alert, "POST", f"/alerts/{alert_id}/{action}", body=body)

    def list_references(self, *, environment: str | None = None) -> Page[PinnedReference]:
        return self._send_request(Page[PinnedReference], "GET", "/reference", {"environment": environment})

    def pin_reference(self, **period: Unpack[PeriodFilters]) -> PinnedReference:
        return self._send_request(PinnedReference, "PUT", "/reference", body=period)

    def unpin_reference(self, *, environment: str | None = None) -> UnpinResult:
        return self._send_request(UnpinResult, "DELETE", "/reference", {"environment": environment})

    # Guardrails

    def get_policy(self, version: int | None = None) -> StoredPolicy:
        return self._send_request(StoredPolicy, "GET", "/guardrails/policy", {"version": version})

    def put_policy(self, policy: RequestBody, *, expected_version: int | None = None) -> StoredPolicy:
        params = {"expected_version": expected_version}
        return self._send_request(StoredPolicy, "PUT", "/guardrails/policy", params, body=policy)

    def list_policy_versions(self, **paging: Unpack[Paging]) -> Page[StoredPolicy]:
        return self._send_request(Page[StoredPolicy], "GET", "/guardrails/versions", paging)

    def list_policy_rules(self) -> Page[PolicyRule]:
        return self._send_request(Page[PolicyRule], "GET", "/guardrails/rules")

    def get_policy_mode(self) -> PolicyMode:
        return self._send_request(PolicyMode, "GET", "/guardrails/mode")

    def check_calls(self, check: RequestBody) -> CheckResult:
        return self._send_request(CheckResult, "POST", "/guardrails/check", body=check)

    def backtest_policy(self, policy: RequestBody, **options: Unpack[BacktestOptions]) -> Backtest:
        return self._send_request(Backtest, "POST", "/guardrails/backtest", options, body=policy)

    def suggest_policy(
        self, *, environment: str | None = None, until: TimeArgument | None = None, fresh: bool | None = None
    ) -> PolicyDocument:
        params = {"environment": environment, "until": until, "fresh": fresh}
        return self._send_request(PolicyDocument, "GET", "/guardrails/suggestion", params)

    def list_incidents(self, **filters: Unpack[WorkflowIncidentFilters]) -> Page[Incident]:
        return self._send_request(Page[Incident], "GET", "/guardrails/incidents", filters)

    def accept_incident(self, incident_id: int, note: str | None = None) -> Incident:
        path = f"/guardrails/incidents/{incident_id}/accept"
        return self._send_request(Incident, "POST", path, body={"note": note})

    def create_waiver(self, rule: str, reason: str, expires_at: TimeArgument) -> Waiver:
        body = {"rule": rule, "reason": reason, "expires_at": expires_at}
        return self._send_request(Waiver, "POST", "/guardrails/waivers", body=body)

    def list_waivers(self, **paging: Unpack[Paging]) -> Page[Waiver]:
        return self._send_request(Page[Waiver], "GET", "/guardrails/waivers", paging)

    def revoke_waiver(self, waiver_id: int) -> RevokedWaiver:
        return self._send_request(RevokedWaiver, "DELETE", f"/guardrails/waivers/{waiver_id}")
