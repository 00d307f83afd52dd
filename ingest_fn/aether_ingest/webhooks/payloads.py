"""The JSON format of a webhook's message, from which the other formats are built."""

from typing import TypedDict

from aether.settings import build_dashboard_url
from aether_ingest.operations import ClaimedDelivery, ClaimedEvent


class MessageEvent(ClaimedEvent):
    severity: str | None
    environment: str | None
    url: str | None


class Message(TypedDict):
    """The body of a webhook in the JSON format."""

    type: str
    tenant_id: str
    workflow_id: str
    count: int
    events: list[MessageEvent]


def _build_event_url(delivery: ClaimedDelivery, event: ClaimedEvent, ui_url: str) -> str:
    if delivery["kind"] == "test":
        return build_dashboard_url(ui_url, view="settings", tab="webhooks")
    query: dict[str, str | None] = {"run_id": event["run_id"]}
    if alert_id := event["detail"].get("alert_id"):
        query = {"view": "alerts", "alert": str(alert_id)}
    elif delivery["kind"] == "approval_request":  # its run is not stored yet
        query = {"view": "guardrails"}
    return build_dashboard_url(
        ui_url, tenant_id=delivery["tenant_id"], workflow_id=delivery["workflow_id"], **query
    )


def build_json_message(delivery: ClaimedDelivery, ui_url: str | None) -> Message:
    return {
        "type": delivery["kind"],
        "tenant_id": delivery["tenant_id"],
        "workflow_id": delivery["workflow_id"],
        "count": delivery["event_count"],
        "events": [
            {
                **event,
                "severity": event["detail"].get("severity"),
                "environment": event["detail"].get("environment"),
                "url": ui_url and _build_event_url(delivery, event, ui_url),
            }
            for event in delivery["events"]
        ],
    }


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def format_event_scope(message: Message, event: MessageEvent) -> str:
    """For example, "high · prod · acme / support"."""
    workflow = f"{message['tenant_id']} / {message['workflow_id']}"
    return " · ".join(filter(None, (event["severity"], event["environment"], workflow)))
