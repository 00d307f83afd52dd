"""Events for the PagerDuty Events API v2."""

import hashlib
from typing import Any

from pydantic_core import to_json

from aether_ingest.webhooks.payloads import Message, format_event_scope, truncate_text

EVENTS_URL = "https://events.pagerduty.com/v2/enqueue"
MAX_SUMMARY_LENGTH = 1_024
MAX_FIELD_LENGTH = 255
SEVERITIES: dict[str | None, str] = {"critical": "critical", "high": "error", "medium": "warning"}


def _build_dedup_key(message: Message) -> str:
    """One key for an alert. Other events share one by kind, environment and severity: a burst pages once."""
    event = message["events"][0]
    scope: list[str | None] = [message["tenant_id"], message["workflow_id"]]
    if alert_id := event["detail"].get("alert_id"):
        subject = f"alert-{alert_id}"
    else:
        subject = message["type"]
        scope += [event["environment"], event["severity"]]
    return f"aether-{subject}-{hashlib.sha256(to_json(scope)).hexdigest()[:16]}"


def build_pagerduty_event(message: Message, routing_key: str) -> dict[str, Any]:
    """The outbox never combines an alert's event with another for this format."""
    envelope = {"routing_key": routing_key, "dedup_key": _build_dedup_key(message)}
    if message["type"].endswith("_resolved"):
        return envelope | {"event_action": "resolve"}
    if message["type"] == "acknowledged":
        return envelope | {"event_action": "acknowledge"}
    event = message["events"][0]
    suffix = f" ({truncate_text(format_event_scope(message, event), MAX_FIELD_LENGTH)})"
    details = {**event["detail"], "run_id": event["run_id"], "event_count": message["count"]}
    payload = {
        "summary": truncate_text(event["summary"], MAX_SUMMARY_LENGTH - len(suffix)) + suffix,
        "severity": SEVERITIES.get(event["severity"], "info"),
        "source": truncate_text(f"{message['tenant_id']}/{message['workflow_id']}", MAX_FIELD_LENGTH),
        "timestamp": event["occurred_at"],
        "class": message["type"],
        "custom_details": details | {"summaries": [other["summary"] for other in message["events"]]},
    }
    if event["environment"]:
        payload["group"] = event["environment"]
    trigger: dict[str, Any] = {**envelope, "event_action": "trigger", "payload": payload, "client": "Aether"}
    if url := event["url"]:
        trigger |= {"client_url": url, "links": [{"href": url, "text": "Open in Aether"}]}
    return trigger
