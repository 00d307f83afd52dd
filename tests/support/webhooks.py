"""A local webhook receiver, and events and alerts to send to it."""

import json

from starlette.requests import Request
from starlette.responses import Response

ROUTING_KEY = "0123456789abcdef" * 2
PAGERDUTY_FIELDS = {"format": "pagerduty", "routing_key": ROUTING_KEY}


class Receiver:
    def __init__(self):
        self.requests, self.status = [], 200

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            request = Request(scope, receive)
            self.requests.append((dict(request.headers), await request.body()))
            await Response(status_code=self.status, headers={"location": "/elsewhere"})(scope, receive, send)

    @property
    def messages(self):
        return [json.loads(body) for _, body in self.requests]


def enqueue_events(
    api, tenant, kind, summary="something happened", workflow_id="support", event_count=1, **detail
):
    query = "select aether.enqueue_webhook_event(aether.ensure_workflow(%s, %s), %s, %s, 'run 1', %s::jsonb)"
    query += " from generate_series(1, %s)"
    api.execute_sql(query, tenant, workflow_id, kind, summary, json.dumps(detail), event_count)


def make_deliveries_due(api):
    api.execute_sql("update aether.deliveries set next_attempt_at = now() where state = 'pending'")


def open_alert(
    api, tenant, alert_type="shift", severity="high", environment="prod", summary="`refund` fails"
):
    """Insert an alert of the workflow `support` as a detector does, and return its id."""
    query = """
        insert into aether.alerts (
            workflow, baseline, type, severity, environment, summary, onset_at, detected_at, last_seen_at,
            imported
        ) values (aether.ensure_workflow(%s, 'support'), 0, %s, %s, %s, %s, now(), now(), now(), false)
        returning id, aether.enqueue_alert_event(alerts)
    """
    return api.execute_sql(query, tenant, alert_type, severity, environment, summary)[0]["id"]


def set_alert_severity(api, alert_id, severity):
    query = (
        "update aether.alerts as a set severity = %s where id = %s returning aether.enqueue_alert_event(a)"
    )
    api.execute_sql(query, severity, alert_id)


def change_alert(api, tenant, alert_id, action):
    api.post(f"/workflows/{tenant}/support/alerts/{alert_id}/{action}")


def list_queued_kinds(api, webhook):
    """Return the kind of each event in the webhook's delivery log, oldest first."""
    deliveries = api.get(f"/webhooks/{webhook['id']}/deliveries")["items"][::-1]
    return [delivery["kind"] for delivery in deliveries for _ in delivery["events"]]
