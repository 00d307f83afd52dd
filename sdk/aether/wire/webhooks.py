"""Webhooks and their delivery log."""

from typing import Any, Literal

from pydantic import Field

from aether.wire.response import ResponseModel, Timestamp

WebhookFormat = Literal["json", "slack", "pagerduty"]
WebhookSeverity = Literal["low", "medium", "high", "critical"]
WebhookEventKind = Literal[
    "shift",
    "shift_resolved",
    "silence",
    "silence_resolved",
    "run",
    "run_resolved",
    "monitor",
    "monitor_resolved",
    "incident",
    "approval_request",
]
EVENT_LABELS = {
    "shift": "Behaviour shift",
    "shift_resolved": "Shift closed",
    "silence": "Silence",
    "silence_resolved": "Silence closed",
    "run": "Run alert",
    "run_resolved": "Run alert closed",
    "monitor": "Monitor alert",
    "monitor_resolved": "Monitor alert closed",
    "incident": "Guardrail incident",
    "approval_request": "Approval request",
    "acknowledged": "Alert acknowledged",
    "test": "Test message",
}


class Webhook(ResponseModel):
    id: int
    name: str | None
    tenant_id: str
    workflow_id: str | None
    host: str = Field(description="The rest of the URL may be a secret, and is never returned.")
    destination_suffix: str = Field(
        "", description="The last 4 characters, and at most a quarter, of the routing key or the URL's path."
    )
    format: WebhookFormat
    events: list[WebhookEventKind]
    all_events: bool = Field(description="It also receives the kinds of event that later releases add.")
    min_severity: WebhookSeverity
    environments: list[str] | None = Field(description="Null for every environment.")
    header_names: list[str] = Field(description="The values of custom headers are never returned.")
    is_failing: bool = Field(description="The newest message that had an attempt was not delivered.")
    created_by: str
    created_at: Timestamp


class WebhookDetail(Webhook):
    delivery_count: int


class CreatedWebhook(Webhook):
    secret: str = Field(description="The signing secret, returned only here.")


class WebhookEvent(ResponseModel):
    summary: str
    run_id: str | None
    detail: dict[str, Any] = Field(description="The keys depend on the kind of event.")
    occurred_at: Timestamp


class DeliveryAttempt(ResponseModel):
    at: Timestamp
    delivered: bool
    status: int | None = Field(default=None, description="The HTTP status, if there was a response.")
    error: str | None = Field(default=None, description="The cause, if there was no response.")


class Delivery(ResponseModel):
    id: int
    webhook: int
    workflow_id: str | None
    kind: Literal[WebhookEventKind, "acknowledged", "test"]
    events: list[WebhookEvent] = Field(description="The first 10 of `event_count`.")
    event_count: int
    state: Literal["pending", "delivered", "failed"]
    attempts: int
    next_attempt_at: Timestamp
    log: list[DeliveryAttempt]
    created_at: Timestamp
