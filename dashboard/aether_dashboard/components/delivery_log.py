"""A webhook's delivery log."""

from http import HTTPStatus

from markupsafe import Markup

from aether.wire.webhooks import EVENT_LABELS, Delivery, WebhookEvent
from aether_dashboard.components.formatting import format_count, format_datetime
from aether_dashboard.components.markup import build_badge, build_tag


def _build_state_badge(delivery: Delivery) -> Markup | None:
    if delivery.state == "pending":
        return build_badge("failing", "danger") if delivery.log else build_badge("queued", "warning")
    return build_badge(delivery.state)


def _format_attempts(delivery: Delivery) -> str:
    if not delivery.log:
        return "No attempt yet."
    attempt = delivery.log[-1]
    phrase = HTTPStatus(attempt.status).phrase if attempt.status and attempt.status in HTTPStatus else ""
    outcome = attempt.error or f"HTTP {attempt.status} {phrase}".strip()
    text = f"{format_count(len(delivery.log), 'attempt')}, last at {format_datetime(attempt.at)}: {outcome}."
    if delivery.state == "pending":
        text += f" Next at {format_datetime(delivery.next_attempt_at)}."
    return text


def _build_event(event: WebhookEvent) -> Markup:
    scope = " · ".join(filter(None, (event.detail.get("severity"), event.detail.get("environment"))))
    return build_tag("div", event.summary, " ", build_tag("span.muted.small", scope))


def _build_delivery(delivery: Delivery) -> Markup:
    omitted_count = delivery.event_count - len(delivery.events)
    header = build_tag(
        "div.flex-row.wrapping",
        _build_state_badge(delivery),
        build_tag("b", EVENT_LABELS[delivery.kind]),
        build_tag("span.muted", delivery.workflow_id),
        build_tag("span.muted.end", format_datetime(delivery.created_at)),
    )
    return build_tag(
        "div.list-item",
        header,
        [_build_event(event) for event in delivery.events],
        omitted_count > 0
        and build_tag("div.muted", f"The message counted {omitted_count:,} more without their text."),
        build_tag("div.muted.small", _format_attempts(delivery)),
    )


def build_delivery_log(deliveries: list[Delivery]) -> Markup:
    return build_tag("div.list-group", [_build_delivery(delivery) for delivery in deliveries])
