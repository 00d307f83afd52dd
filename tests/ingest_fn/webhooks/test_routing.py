from datetime import UTC, datetime, timedelta

from support.runs import make_run, make_tool_step
from support.webhooks import (
    PAGERDUTY_FIELDS,
    change_alert,
    enqueue_events,
    list_queued_kinds,
    open_alert,
    set_alert_severity,
)


def test_severe_run_is_sent_with_a_link_to_its_alert_and_scrubbed_on_deletion(
    api, tenant, workflow_url, receiver, create_webhook
):
    webhook = create_webhook()
    api.ingest_runs([make_run(tenant, index, steps=[make_tool_step("lookup")]) for index in range(100)])
    steps = [make_tool_step(name) for name in ("lookup", "export_customers", "send_payment")]
    started_at = (datetime.now(UTC) - timedelta(minutes=1)).isoformat()
    run = make_run(tenant, 100, steps=steps) | {"started_at": started_at, "finished_at": None}
    api.ingest_runs([run])
    [alert] = api.get(f"{workflow_url}/alerts", type="run")["items"]
    api.run_jobs()
    [message] = receiver.messages
    [event] = message["events"]
    assert (message["type"], event["summary"]) == ("run", alert["summary"])
    assert (event["severity"], event["environment"]) == (alert["severity"], "default")
    assert event["url"].endswith(f"&workflow_id=support&view=alerts&alert={alert['id']}")

    api.admin.delete(f"{workflow_url}/runs/{run['run_id']}").raise_for_status()
    [delivery] = api.get(f"/webhooks/{webhook['id']}/deliveries")["items"]
    assert delivery["events"][0]["summary"].startswith("Runs were flagged for")


def test_run_alert_is_sent_once_for_each_escalation_from_high(api, tenant, create_webhook):
    webhook, critical_webhook = create_webhook(), create_webhook(min_severity="critical")
    alert_id = open_alert(api, tenant, "run", "medium")
    assert list_queued_kinds(api, webhook) == []
    for severity in ("high", "high", "critical", "critical"):
        set_alert_severity(api, alert_id, severity)
    change_alert(api, tenant, alert_id, "resolve")
    assert list_queued_kinds(api, webhook) == ["run", "run", "run_resolved"]
    assert list_queued_kinds(api, critical_webhook) == ["run", "run_resolved"]


def test_run_alerts_are_rate_limited_by_severity_and_environment(api, tenant, receiver, create_webhook):
    create_webhook()
    alert_ids = [open_alert(api, tenant, "run") for _ in range(8)]
    other_ids = [open_alert(api, tenant, "run", "critical"), open_alert(api, tenant, "run", environment="eu")]
    change_alert(api, tenant, alert_ids[6], "resolve")
    api.execute_sql("update aether.alert_recipients set notified_at = now() - interval '61 minutes'")
    set_alert_severity(api, alert_ids[7], "high")
    api.run_jobs()
    [message] = receiver.messages
    assert [event["detail"]["alert_id"] for event in message["events"]] == [
        *alert_ids[:5],
        *other_ids,
        alert_ids[7],
    ]
    assert "Further high run alerts" in message["events"][4]["summary"]


def test_resolution_goes_to_the_recipients_of_the_trigger(api, tenant, create_webhook):
    pager = create_webhook(min_severity="high", environments=["prod"])
    staging_channel, resolutions = (
        create_webhook(environments=["staging"]),
        create_webhook(events=["shift_resolved"]),
    )
    high_id, medium_id = open_alert(api, tenant), open_alert(api, tenant, severity="medium")
    late_webhook = create_webhook()
    api.execute_sql("update aether.alerts set severity = 'low' where id = %s", high_id)
    change_alert(api, tenant, high_id, "accept")
    change_alert(api, tenant, medium_id, "resolve")
    assert list_queued_kinds(api, pager) == ["shift", "shift_resolved"]
    assert list_queued_kinds(api, resolutions) == ["shift_resolved"] * 2
    assert list_queued_kinds(api, staging_channel) == list_queued_kinds(api, late_webhook) == []


def test_monitor_of_every_environment_matches_any_route(api, tenant, create_webhook):
    webhook = create_webhook(environments=["prod"])
    change_alert(api, tenant, open_alert(api, tenant, "monitor", environment=""), "resolve")
    assert list_queued_kinds(api, webhook) == ["monitor", "monitor_resolved"]


def test_escalation_during_a_snooze_is_sent_when_the_alert_reopens(api, tenant, create_webhook):
    webhook = create_webhook()
    alert_id = open_alert(api, tenant, severity="medium")
    change_alert(api, tenant, alert_id, "snooze")
    set_alert_severity(api, alert_id, "high")
    assert list_queued_kinds(api, webhook) == ["shift"]
    change_alert(api, tenant, alert_id, "reopen")
    assert list_queued_kinds(api, webhook) == ["shift", "shift"]


def test_only_an_executed_blocked_call_is_a_high_incident(api, tenant, receiver, create_webhook):
    create_webhook(min_severity="high", environments=["prod"])
    enqueue_events(api, tenant, "incident", "stopped", verdict="block", stopped=True, environment="prod")
    enqueue_events(api, tenant, "incident", "warned", verdict="warn", stopped=False, environment="prod")
    enqueue_events(api, tenant, "incident", "staging", verdict="block", stopped=False, environment="staging")
    enqueue_events(api, tenant, "incident", "executed", verdict="block", stopped=False, environment="prod")
    api.run_jobs()
    assert [event["summary"] for message in receiver.messages for event in message["events"]] == ["executed"]


def test_resolution_is_not_combined_into_a_message_before_its_trigger(api, tenant, receiver, create_webhook):
    create_webhook()
    first_id = open_alert(api, tenant)
    api.run_jobs()
    change_alert(api, tenant, first_id, "resolve")
    second_id = open_alert(api, tenant)
    change_alert(api, tenant, second_id, "resolve")
    api.run_jobs()
    kinds = [
        message["type"]
        for message in receiver.messages
        for event in message["events"]
        if event["detail"]["alert_id"] == second_id
    ]
    assert kinds == ["shift", "shift_resolved"]


def test_no_alert_is_dropped_from_a_combined_message(api, tenant, receiver, create_webhook):
    create_webhook()
    for _ in range(12):
        open_alert(api, tenant)
    api.run_jobs()
    assert sorted(len(message["events"]) for message in receiver.messages) == [2, 10]


def test_pagerduty_receives_a_resolution_that_it_does_not_list(api, tenant, create_webhook):
    pager, channel = create_webhook(events=["shift"], **PAGERDUTY_FIELDS), create_webhook(events=["shift"])
    change_alert(api, tenant, open_alert(api, tenant), "resolve")
    assert list_queued_kinds(api, pager) == ["shift", "shift_resolved"]
    assert list_queued_kinds(api, channel) == ["shift"]
