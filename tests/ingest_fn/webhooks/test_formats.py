"""The models state the constraints that PagerDuty and Slack document.

PagerDuty: reference/events-v2/openapiv3.json in PagerDuty/api-schema, with the length limits of
docs/events-API-v2 in PagerDuty/developer-docs. Slack: Block Kit's section, context and text objects.
"""

import logging
from typing import Annotated, Any, Literal

import pytest
from pydantic import AwareDatetime, BaseModel, Field, HttpUrl, TypeAdapter
from standardwebhooks import Webhook

from aether_ingest.webhooks.headers import validate_headers
from support.webhooks import (
    PAGERDUTY_FIELDS,
    ROUTING_KEY,
    change_alert,
    enqueue_events,
    make_deliveries_due,
    open_alert,
)


class ClosedModel(BaseModel, extra="forbid"):
    pass


class PagerDutyPayload(ClosedModel):
    summary: str = Field(min_length=1, max_length=1_024)
    source: str = Field(min_length=1)
    severity: Literal["critical", "error", "warning", "info"]
    timestamp: AwareDatetime | None = None
    group: str = ""
    event_class: str = Field("", alias="class")
    custom_details: dict[str, Any] = Field(default_factory=dict)


class PagerDutyLink(ClosedModel):
    href: HttpUrl
    text: str = ""


class PagerDutyUpdate(ClosedModel):
    routing_key: str = Field(min_length=32, max_length=32)
    dedup_key: str = Field(min_length=1, max_length=255)
    event_action: Literal["acknowledge", "resolve"]


class PagerDutyTrigger(PagerDutyUpdate):
    event_action: Literal["trigger"]
    payload: PagerDutyPayload
    client: str = ""
    client_url: HttpUrl | None = None
    links: list[PagerDutyLink] = Field(default_factory=list)


class SlackPlainText(ClosedModel):
    type: Literal["plain_text"]
    text: str = Field(min_length=1, max_length=3_000)
    emoji: bool = False


class SlackMarkdown(ClosedModel):
    type: Literal["mrkdwn"]
    text: str = Field(min_length=1, max_length=3_000)
    verbatim: bool = False


class SlackSection(ClosedModel):
    type: Literal["section"]
    text: SlackPlainText | SlackMarkdown


class SlackContext(ClosedModel):
    type: Literal["context"]
    elements: list[SlackPlainText | SlackMarkdown] = Field(min_length=1, max_length=10)


SLACK_BLOCKS = TypeAdapter(Annotated[list[SlackSection | SlackContext], Field(min_length=1, max_length=50)])
PAGERDUTY_EVENTS = TypeAdapter(list[PagerDutyTrigger | PagerDutyUpdate])


def test_pagerduty_receives_each_alert_in_order_under_its_own_key(api, tenant, receiver, create_webhook):
    create_webhook(**PAGERDUTY_FIELDS)
    alert_id = open_alert(api, tenant)
    open_alert(api, tenant, "run", "critical", summary="x" * 5_000)
    change_alert(api, tenant, alert_id, "acknowledge")
    change_alert(api, tenant, alert_id, "resolve")
    api.run_jobs()
    events = PAGERDUTY_EVENTS.validate_python(receiver.messages)
    own_events = [event for event in events if event.dedup_key == events[-1].dedup_key]
    assert [event.event_action for event in own_events] == ["trigger", "acknowledge", "resolve"]
    assert own_events[0].payload.summary == f"`refund` fails (high · prod · {tenant} / support)"
    assert own_events[0].payload.severity == "error"
    assert str(own_events[0].links[0].href).endswith(f"view=alerts&alert={alert_id}")
    [other_event] = [event for event in events if event not in own_events]
    assert (other_event.payload.severity, len(other_event.payload.summary)) == ("critical", 1_024)


@pytest.mark.parametrize(
    ("status", "expected_actions"), [(429, ["trigger", "trigger", "resolve"]), (400, ["trigger", "resolve"])]
)
def test_pagerduty_trigger_is_retried_before_its_resolution_unless_it_is_invalid(
    api, tenant, receiver, create_webhook, status, expected_actions
):
    webhook_path = f"/webhooks/{create_webhook(**PAGERDUTY_FIELDS)['id']}"
    receiver.status = status
    alert_id = open_alert(api, tenant)
    api.run_jobs()
    assert api.get(webhook_path)["is_failing"]
    receiver.status = 202
    change_alert(api, tenant, alert_id, "resolve")
    api.run_jobs()
    make_deliveries_due(api)
    api.run_jobs()
    assert [message["event_action"] for message in receiver.messages] == expected_actions
    assert not api.get(webhook_path)["is_failing"]


def test_pagerduty_combines_incidents_only_within_an_environment(api, tenant, receiver, create_webhook):
    webhook = create_webhook(**PAGERDUTY_FIELDS)
    enqueue_events(api, tenant, "incident", event_count=30, environment="prod")
    enqueue_events(api, tenant, "incident", environment="staging")
    api.run_jobs()
    api.post(f"/webhooks/{webhook['id']}/test")
    events = PAGERDUTY_EVENTS.validate_python(receiver.messages)
    counts = {event.payload.group: event.payload.custom_details["event_count"] for event in events}
    assert counts == {"prod": 30, "staging": 1, "": 1}
    assert len({event.dedup_key for event in events}) == 3


def test_slack_message_leads_with_the_summary_and_fits_block_kit(api, tenant, receiver, create_webhook):
    create_webhook(format="slack")
    alert_id = open_alert(api, tenant)
    api.run_jobs()
    enqueue_events(api, tenant, "incident", "&" * 5_000, workflow_id="語" * 200, event_count=30)
    api.run_jobs()
    (section, context), _ = (SLACK_BLOCKS.validate_python(message["blocks"]) for message in receiver.messages)
    assert receiver.messages[0]["text"] == f"`refund` fails (high · prod · {tenant} / support)"
    assert section.text.text == "`refund` fails"
    assert context.elements[0].text == f"Behaviour shift · high · prod · {tenant} / support"
    assert context.elements[1].text.endswith(f"alert={alert_id}|Open in Aether>")


def test_headers_and_routing_key_are_sent_and_never_returned(api, tenant, receiver, create_webhook, caplog):
    caplog.set_level(logging.DEBUG)
    webhook = create_webhook(headers={"Authorization": "Bearer t0ken"}, **PAGERDUTY_FIELDS)
    path, receiver.status = f"/webhooks/{webhook['id']}", 500
    responses = [webhook, api.post(f"{path}/test"), api.get(path), api.get(f"{path}/deliveries")]
    responses += [api.get("/webhooks"), api.admin.delete(path).text, api.get("/audit", tenant_id=tenant)]
    [(headers, body)] = receiver.requests
    assert headers["authorization"] == "Bearer t0ken"
    assert Webhook(webhook["secret"]).verify(body, headers)["routing_key"] == ROUTING_KEY
    assert webhook["header_names"] == ["Authorization"]
    for secret in ("t0ken", ROUTING_KEY):
        assert secret not in str(responses) + caplog.text


@pytest.mark.parametrize(
    "headers",
    [
        *(
            {"X-Key": value}
            for value in ("t0ken\r\nHost: a", "t0ken\n", "t0ken\0", "t0kené", " ", "x" * 4_097)
        ),
        *({name: "t0ken"} for name in ("X: t0ken", "X\r\nY", "X\n", "", "HOST", "Webhook-Signature")),
        {"X-Key": "t0ken", "x-key": "t0ken"},
        {f"X-{index}": "t0ken" for index in range(21)},
    ],
)
def test_invalid_headers_are_rejected_without_their_content(headers):
    with pytest.raises(ValueError, match="header") as error:
        validate_headers(headers)
    assert "t0ken" not in str(error.value)


def test_invalid_webhook_is_rejected_without_its_secrets(api, tenant):
    for field, fields in [
        ("headers", {"headers": {"X-Key": "t0ken\r\nHost: a"}}),
        ("routing_key", {"format": "pagerduty"}),
        ("routing_key", {"format": "pagerduty", "routing_key": "t0ken t0ken"}),
        ("routing_key", {"routing_key": "t0ken"}),
        ("url", {"url": None}),
    ]:
        response = api.admin.post("/webhooks", json={"tenant_id": tenant, "url": api.url} | fields)
        assert response.status_code == 422
        assert field in response.json()["detail"]
        assert "t0ken" not in response.text
