"""Webhooks that release 1 created, and its function as a sender on the current schema."""

import json

from aether_stack.database.migrator import apply_migrations
from support.deployment import start_deployment
from support.release import start_released_function
from support.webhooks import PAGERDUTY_FIELDS, change_alert, list_queued_kinds, open_alert

INSERT_LIVE_ALERT_SQL = """
insert into aether.alerts (
    workflow, baseline, type, severity, environment, summary, onset_at, detected_at, last_seen_at, imported
) select id, 0, 'shift', 'high', 'prod', 'Shifted.', now(), now(), now(), false
from aether.workflows where (tenant_id, workflow_id) = ('acme', 'support')
returning id
"""


def test_released_webhooks_gain_events_and_released_function_sends_only_what_it_can(
    postgres_17, restore_database, webhook_receiver
):
    url, (receiver_url, requests) = restore_database(postgres_17), webhook_receiver
    fields = {"tenant_id": "acme", "url": receiver_url}
    with start_released_function(url) as released:
        slack = released.post("/webhooks", fields | {"format": "slack"})
        chosen = released.post("/webhooks", fields | {"events": ["shift", "shift_resolved"]})
        [live_alert] = released.execute_sql(INSERT_LIVE_ALERT_SQL)
        apply_migrations(url)
        created_after_migration = released.post("/webhooks", fields)
        with start_deployment(url) as api:
            pager = api.post("/webhooks", fields | PAGERDUTY_FIELDS)
            with_headers = api.post("/webhooks", fields | {"headers": {"X-Key": "k"}})
            open_alert(api, "acme", "run")
            change_alert(api, "acme", live_alert["id"], "resolve")
            assert list_queued_kinds(api, slack) == ["run", "shift_resolved"]
            assert list_queued_kinds(api, chosen) == ["shift_resolved"]
            assert list_queued_kinds(api, created_after_migration) == ["run"]

            def list_states():
                return [
                    api.get(f"/webhooks/{webhook['id']}/deliveries")["items"][-1]["state"]
                    for webhook in (chosen, created_after_migration, slack, pager, with_headers)
                ]

            released.post("/jobs/run")
            assert list_states() == ["delivered"] * 2 + ["pending"] * 3
            assert released.admin.post(f"/webhooks/{pager['id']}/test").status_code == 409
            api.run_jobs()
            assert list_states() == ["delivered"] * 5
    assert sum("routing_key" in json.loads(body) for body, _ in requests) == 1
