"""The routes that are not under one workflow's path."""

from collections.abc import Mapping, Sequence
from typing import Unpack

from aether.evidence import Report
from aether.settings import DEVICE_HEADER
from aether.typed_client.base import (
    BaseApi,
    Paging,
    RequestBody,
    TimeArgument,
    TimeFilters,
    TimePaging,
    encode_segment,
)
from aether.typed_client.workflow import AlertFilters, IncidentFilters
from aether.wire.access import ApiKey, AuditEntry, CallerIdentity, CreatedApiKey, Member, Session
from aether.wire.alerts import Alert
from aether.wire.archive import ArchiveStatus
from aether.wire.assessment import Assessment, IngestResult
from aether.wire.decision import ReplayDiff
from aether.wire.facts import FactPage
from aether.wire.guardrails import ApprovalRequest, ApprovalRequestState, Incident
from aether.wire.response import CountedPage, DataEnvelope, EmptyResponse, Page
from aether.wire.retention import DeletionProgress, ExportedRecord, ExportList, Retention, RetentionPreview
from aether.wire.stored_decisions import (
    DecisionDetail,
    DecisionListItem,
    DecisionReceipt,
    OpportunityCost,
    ReplayReceipt,
    StoredReplay,
)
from aether.wire.system import Health, JobsResult, PendingTrace, SeedResult
from aether.wire.webhooks import CreatedWebhook, Delivery, Webhook, WebhookDetail
from aether.wire.workflows import WorkflowOpenRun, WorkflowSummary


class TenantFilters(Paging, total=False):
    tenant_id: str | None


class WorkflowFilters(TenantFilters, total=False):
    workflow_id: str | None


class AllAlertFilters(WorkflowFilters, AlertFilters):
    pass


class AllIncidentFilters(TenantFilters, IncidentFilters):
    pass


class AuditFilters(TenantFilters, TimeFilters):
    pass


class RangeFilters(WorkflowFilters, TimeFilters, total=False):
    """A time range, in one workflow or in all."""


class ApprovalFilters(RangeFilters, total=False):
    state: ApprovalRequestState | None
    id: Sequence[int] | None
    pending: bool | None


class SeriesFilters(RangeFilters, total=False):
    time_zone: str | None


class WorkflowSummaryFilters(SeriesFilters, total=False):
    usage: bool | None


class ReplayFilters(TenantFilters, total=False):
    index: int | None


class DecisionFilters(RangeFilters, total=False):
    run_id: str | None
    name: str | None
    action: str | None


class FactFilters(TimePaging, total=False):
    query: str | None
    as_of: TimeArgument | None
    environment: str | None
    dimension: Sequence[str] | None


class DeploymentApi(BaseApi):
    def get_health(self) -> Health:
        return self._send_request(Health, "GET", "/health")

    def run_jobs(self, *, retry_set_aside: bool | None = None) -> JobsResult:
        return self._send_request(JobsResult, "POST", "/jobs/run", {"retry_set_aside": retry_set_aside})

    def seed_demo(self, tenant_id: str, workflow_id: str, environment: str = "default") -> SeedResult:
        body = {"tenant_id": tenant_id, "workflow_id": workflow_id, "environment": environment}
        return self._send_request(SeedResult, "POST", "/demo/seed", body=body)

    # Access

    def get_current_caller(self) -> CallerIdentity:
        return self._send_request(CallerIdentity, "GET", "/me")

    def create_session(self, *, device_secret: str | None = None) -> Session:
        headers = {DEVICE_HEADER: device_secret} if device_secret else None
        return self._send_request(Session, "POST", "/sessions", headers=headers)

    def delete_session(self) -> EmptyResponse:
        return self._send_request(EmptyResponse, "DELETE", "/sessions")

    def create_key(self, name: str, role: str, tenant_id: str | None = None) -> CreatedApiKey:
        body = {"name": name, "role": role, "tenant_id": tenant_id}
        return self._send_request(CreatedApiKey, "POST", "/keys", body=body)

    def list_keys(self, **filters: Unpack[TenantFilters]) -> Page[ApiKey]:
        return self._send_request(Page[ApiKey], "GET", "/keys", filters)

    def revoke_key(self, username: str) -> ApiKey:
        return self._send_request(ApiKey, "DELETE", f"/keys/{encode_segment(username)}")

    def list_audit_entries(self, **filters: Unpack[AuditFilters]) -> Page[AuditEntry]:
        return self._send_request(Page[AuditEntry], "GET", "/audit", filters)

    def list_members(self, **filters: Unpack[TenantFilters]) -> Page[Member]:
        return self._send_request(Page[Member], "GET", "/members", filters)

    def add_member(self, tenant_id: str, user_id: str) -> Member:
        return self._send_request(Member, "PUT", _build_member_path(tenant_id, user_id))

    def remove_member(self, tenant_id: str, user_id: str) -> Member:
        return self._send_request(Member, "DELETE", _build_member_path(tenant_id, user_id))

    # Runs

    def ingest_batch(self, batch: RequestBody, *, assess: bool | None = None) -> IngestResult:
        return self._send_request(IngestResult, "POST", "/api/ingest", {"assess": assess}, body=batch)

    def observe_run(
        self, run: RequestBody, *, adapter: str | None = None, dry_run: bool | None = None
    ) -> Assessment:
        params = {"adapter": adapter, "dry_run": dry_run}
        return self._send_request(Assessment, "POST", "/observe", params, body=run)

    def list_workflows(self, **filters: Unpack[WorkflowSummaryFilters]) -> Page[WorkflowSummary]:
        return self._send_request(Page[WorkflowSummary], "GET", "/workflows", filters)

    def list_open_runs(self, **filters: Unpack[WorkflowFilters]) -> CountedPage[WorkflowOpenRun]:
        return self._send_request(CountedPage[WorkflowOpenRun], "GET", "/open-runs", filters)

    def list_pending_traces(self, **filters: Unpack[TenantFilters]) -> Page[PendingTrace]:
        return self._send_request(Page[PendingTrace], "GET", "/traces/pending", filters)

    def list_facts(self, tenant_id: str, workflow_id: str, **filters: Unpack[FactFilters]) -> FactPage:
        params = {"tenant_id": tenant_id, "workflow_id": workflow_id, **filters}
        return self._send_request(FactPage, "GET", "/facts", params)

    def analyze_evidence(self, evidence: RequestBody) -> DataEnvelope[Report]:
        return self._send_request(DataEnvelope[Report], "POST", "/v1/observability/analyze", body=evidence)

    # Alerts and guardrails

    def list_all_alerts(self, **filters: Unpack[AllAlertFilters]) -> Page[Alert]:
        return self._send_request(Page[Alert], "GET", "/alerts", filters)

    def list_all_incidents(self, **filters: Unpack[AllIncidentFilters]) -> Page[Incident]:
        return self._send_request(Page[Incident], "GET", "/incidents", filters)

    def list_approvals(self, **filters: Unpack[ApprovalFilters]) -> Page[ApprovalRequest]:
        return self._send_request(Page[ApprovalRequest], "GET", "/approvals", filters)

    def approve_request(self, approval_id: int, note: str | None = None) -> ApprovalRequest:
        path = f"/approvals/{approval_id}/approve"
        return self._send_request(ApprovalRequest, "POST", path, body={"note": note})

    def deny_request(self, approval_id: int, note: str | None = None) -> ApprovalRequest:
        path = f"/approvals/{approval_id}/deny"
        return self._send_request(ApprovalRequest, "POST", path, body={"note": note})

    # Decisions

    def record_decision(self, decision: RequestBody) -> DecisionReceipt:
        return self._send_request(DecisionReceipt, "POST", "/decisions", body=decision)

    def list_decisions(self, **filters: Unpack[DecisionFilters]) -> Page[DecisionListItem]:
        return self._send_request(Page[DecisionListItem], "GET", "/decisions", filters)

    def get_decision(self, decision_id: str, *, tenant_id: str | None = None) -> DecisionDetail:
        path = _build_decision_path(decision_id)
        return self._send_request(DecisionDetail, "GET", path, {"tenant_id": tenant_id})

    def get_replay_diff(
        self,
        decision_id: str,
        *,
        action: str | None = None,
        index: int | None = None,
        tenant_id: str | None = None,
    ) -> ReplayDiff:
        params = {"action": action, "index": index, "tenant_id": tenant_id}
        return self._send_request(ReplayDiff, "GET", f"{_build_decision_path(decision_id)}/replay", params)

    def store_replay(
        self, decision_id: str, replay: RequestBody, *, tenant_id: str | None = None
    ) -> ReplayReceipt:
        path = f"{_build_decision_path(decision_id)}/replays"
        return self._send_request(ReplayReceipt, "POST", path, {"tenant_id": tenant_id}, body=replay)

    def list_replays(self, decision_id: str, **filters: Unpack[ReplayFilters]) -> CountedPage[StoredReplay]:
        path = f"{_build_decision_path(decision_id)}/replays"
        return self._send_request(CountedPage[StoredReplay], "GET", path, filters)

    def list_opportunity_costs(self, **filters: Unpack[SeriesFilters]) -> CountedPage[OpportunityCost]:
        return self._send_request(CountedPage[OpportunityCost], "GET", "/opportunity-costs", filters)

    # Webhooks

    def create_webhook(
        self,
        tenant_id: str,
        url: str | None = None,
        *,
        workflow_id: str | None = None,
        format: str = "json",
        events: Sequence[str] | None = None,
        name: str | None = None,
        min_severity: str | None = None,
        environments: Sequence[str] | None = None,
        headers: Mapping[str, str] | None = None,
        routing_key: str | None = None,
    ) -> CreatedWebhook:
        """Without `events` it receives every kind. The format `pagerduty` needs `routing_key`, not `url`."""
        fields = {
            "tenant_id": tenant_id,
            "workflow_id": workflow_id,
            "url": url,
            "format": format,
            "events": events,
            "name": name,
            "min_severity": min_severity,
            "environments": environments,
            "headers": None if headers is None else dict(headers),
            "routing_key": routing_key,
        }
        body = {key: value for key, value in fields.items() if value is not None}
        return self._send_request(CreatedWebhook, "POST", "/webhooks", body=body)

    def get_webhook(self, webhook_id: int) -> WebhookDetail:
        return self._send_request(WebhookDetail, "GET", f"/webhooks/{webhook_id}")

    def list_webhooks(self, **filters: Unpack[TenantFilters]) -> Page[Webhook]:
        return self._send_request(Page[Webhook], "GET", "/webhooks", filters)

    def delete_webhook(self, webhook_id: int) -> Webhook:
        return self._send_request(Webhook, "DELETE", f"/webhooks/{webhook_id}")

    def send_test_event(self, webhook_id: int) -> Delivery:
        return self._send_request(Delivery, "POST", f"/webhooks/{webhook_id}/test")

    def list_deliveries(self, webhook_id: int, **paging: Unpack[Paging]) -> Page[Delivery]:
        return self._send_request(Page[Delivery], "GET", f"/webhooks/{webhook_id}/deliveries", paging)

    # Retention, deletion and export

    def get_retention(self, tenant_id: str) -> Retention:
        return self._send_request(Retention, "GET", f"{_build_tenant_path(tenant_id)}/retention")

    def preview_retention(self, tenant_id: str, days: int) -> RetentionPreview:
        path = f"{_build_tenant_path(tenant_id)}/retention/preview"
        return self._send_request(RetentionPreview, "GET", path, {"days": days})

    def set_retention(self, tenant_id: str, days: int | None) -> Retention:
        path = f"{_build_tenant_path(tenant_id)}/retention"
        return self._send_request(Retention, "PUT", path, body={"days": days})

    def get_archive(self, tenant_id: str) -> ArchiveStatus:
        return self._send_request(ArchiveStatus, "GET", f"{_build_tenant_path(tenant_id)}/archive")

    def set_archive(self, tenant_id: str, days: int | None) -> ArchiveStatus:
        path = f"{_build_tenant_path(tenant_id)}/archive"
        return self._send_request(ArchiveStatus, "PUT", path, body={"days": days})

    def delete_user(self, tenant_id: str, user_id: str) -> DeletionProgress:
        path = f"{_build_tenant_path(tenant_id)}/users/{encode_segment(user_id)}"
        return self._send_request(DeletionProgress, "DELETE", path)

    def delete_tenant(self, tenant_id: str, *, confirm: str) -> DeletionProgress:
        return self._send_request(
            DeletionProgress, "DELETE", _build_tenant_path(tenant_id), {"confirm": confirm}
        )

    def export_records(
        self,
        tenant_id: str,
        *,
        list: ExportList = "runs",
        workflow_id: str | None = None,
        cursor: str | None = None,
    ) -> Page[ExportedRecord]:
        params = {"list": list, "workflow_id": workflow_id, "cursor": cursor}
        return self._send_request(
            Page[ExportedRecord], "GET", f"{_build_tenant_path(tenant_id)}/export", params
        )


def _build_tenant_path(tenant_id: str) -> str:
    return f"/tenants/{encode_segment(tenant_id)}"


def _build_member_path(tenant_id: str, user_id: str) -> str:
    return f"{_build_tenant_path(tenant_id)}/members/{encode_segment(user_id)}"


def _build_decision_path(decision_id: str) -> str:
    return f"/decisions/{encode_segment(decision_id)}"
