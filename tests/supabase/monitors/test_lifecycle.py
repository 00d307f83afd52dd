"""When a monitor's alert opens and closes, and what it says."""

import pytest

from support.monitored_runs import make_monitor, make_recent_run
from support.runs import make_tool_step


def evaluate_after(api, tenant, minutes):
    """Moves the tenant's stored times back by `minutes`, and evaluates its monitors."""
    condition = f"where workflow in (select id from aether.workflows where tenant_id = '{tenant}')"
    age = f"interval '{minutes} minutes'"
    api.execute_sql(
        f"""update aether.minute_rollups set minute = minute - {age} {condition};
        update aether.monitors set breached_at = breached_at - {age} {condition};
        update aether.alerts set closed_at = closed_at - {age} {condition};
        select aether.evaluate_monitor(monitor) from aether.monitors as monitor {condition} and not paused"""
    )


def list_alerts(api, workflow_url):
    return api.get(f"{workflow_url}/alerts", type="monitor")["items"][::-1]


def list_states(api, workflow_url):
    return [alert["state"] for alert in list_alerts(api, workflow_url)]


@pytest.fixture
def firing_monitor(api, tenant, workflow_url):
    """A monitor of a workflow with no runs, which fires for as long as none arrives."""
    monitor = api.post(f"{workflow_url}/monitors", make_monitor("run_count", "<", 1))
    assert monitor["state"] == "firing"
    return monitor


def test_job_fires_once_and_resolves_only_after_the_recovery_period(api, tenant, workflow_url):
    monitor = api.post(f"{workflow_url}/monitors", make_monitor(min_count=2, window_seconds=300))
    api.ingest_runs([make_recent_run(tenant, 0, 0, status="failed")])
    evaluate_after(api, tenant, 0)
    assert api.get(f"{workflow_url}/monitors/{monitor['id']}")["state"] == "no_data"
    api.ingest_runs([make_recent_run(tenant, 1, 0)])
    api.execute_sql("select aether.evaluate_monitors()")
    [alert] = list_alerts(api, workflow_url)
    assert alert["summary"] == "Watch: the error rate is 50% over the last 5 minutes (2 runs), above 10%."
    assert (alert["example_run_ids"], alert["monitor_id"]) == (["run-0"], monitor["id"])

    api.post(f"{workflow_url}/alerts/{alert['id']}/acknowledge")
    api.ingest_runs([make_recent_run(tenant, index, 0) for index in range(2, 12)])
    evaluate_after(api, tenant, 0)
    api.ingest_runs([make_recent_run(tenant, 12, 0, status="failed")])
    evaluate_after(api, tenant, 0)
    assert list_states(api, workflow_url) == ["acknowledged"]
    evaluate_after(api, tenant, 10)
    assert list_states(api, workflow_url) == ["resolved"]


@pytest.mark.parametrize(
    ("action", "expected_states"),
    [("snooze", ["snoozed"]), ("accept", ["accepted"]), ("resolve", ["resolved", "open"])],
)
def test_alert_opens_again_only_a_window_after_it_was_resolved(
    api, tenant, workflow_url, firing_monitor, action, expected_states
):
    api.post(f"{workflow_url}/alerts/{firing_monitor['alert_id']}/{action}")
    evaluate_after(api, tenant, 14)
    assert list_states(api, workflow_url) == expected_states[:1]
    evaluate_after(api, tenant, 1)
    assert list_states(api, workflow_url) == expected_states


def test_alert_can_be_reopened_until_its_monitor_fires_again(api, tenant, workflow_url, firing_monitor):
    alert_url = f"{workflow_url}/alerts/{firing_monitor['alert_id']}"
    api.post(f"{alert_url}/accept")
    assert api.post(f"{alert_url}/reopen")["state"] == "open"
    api.post(f"{alert_url}/resolve")
    evaluate_after(api, tenant, 15)
    assert api.admin.post(f"{alert_url}/reopen").status_code == 409
    assert list_states(api, workflow_url) == ["resolved", "open"]


@pytest.mark.parametrize(
    ("changes", "expected_states"),
    [
        ({"name": "Renamed"}, ["open"]),
        ({"paused": True}, ["resolved"]),
        ({"operator": ">"}, ["resolved"]),
        ({"threshold": 5}, ["resolved", "open"]),
        (None, ["resolved"]),
    ],
)
def test_edit_pause_and_delete_resolve_the_alert(
    api, tenant, workflow_url, firing_monitor, changes, expected_states
):
    url = f"{workflow_url}/monitors/{firing_monitor['id']}"
    if changes:
        api.put(url, make_monitor("run_count", "<", 1) | changes)
    else:
        api.admin.delete(url).raise_for_status()
        assert api.admin.get(url).status_code == 404
    evaluate_after(api, tenant, 0)
    assert list_states(api, workflow_url) == expected_states


def test_firing_and_resolution_reach_a_webhook(api, tenant, workflow_url):
    webhook = api.post("/webhooks", {"tenant_id": tenant, "url": f"{api.url}/receiver"})
    monitor = api.post(f"{workflow_url}/monitors", make_monitor("run_count", "<", 1))
    api.admin.delete(f"{workflow_url}/monitors/{monitor['id']}").raise_for_status()
    deliveries = api.execute_sql(
        "select kind from aether.deliveries where webhook = %s order by id", webhook["id"]
    )
    api.admin.delete(f"/webhooks/{webhook['id']}").raise_for_status()
    assert [delivery["kind"] for delivery in deliveries] == ["monitor", "monitor_resolved"]


def test_assessment_backlog_is_not_a_shortfall(api, tenant, workflow_url):
    api.post("/api/ingest", {"runs": [make_recent_run(tenant, 0)]})
    api.post(f"{workflow_url}/monitors", make_monitor("run_count", "<", 1))
    api.execute_sql(
        """update aether.assessment_queue set enqueued_at = now() - interval '2 minutes'
        where workflow in (select id from aether.workflows where tenant_id = %s)""",
        tenant,
    )
    evaluate_after(api, tenant, 0)
    assert list_states(api, workflow_url) == []


@pytest.mark.parametrize(
    ("metric", "threshold", "expected"),
    [
        ("cost_usd", 0.2, "spend is $0.25 over the last 15 minutes (1 run), above $0.20."),
        ("latency_p95_ms", 2000, "p95 latency is 30.5 s over the last 15 minutes (1 run), above 2 s."),
        (
            "tool_error_rate",
            0.005,
            "the tool error rate is 100% over the last 15 minutes (1 call), above 0.5%."
            " `refund` has the most errors: 1.",
        ),
    ],
)
def test_summary_has_plain_units(api, tenant, workflow_url, metric, threshold, expected):
    failed_call = make_tool_step("refund") | {"output_payload": {"is_error": True}}
    api.ingest_runs([make_recent_run(tenant, 0, latency_ms=30_500, tool_steps=[failed_call])])
    api.post(f"{workflow_url}/monitors", make_monitor(metric, ">", threshold))
    [alert] = list_alerts(api, workflow_url)
    assert (alert["summary"], alert["example_run_ids"]) == (f"Watch: {expected}", ["run-0"])


@pytest.mark.parametrize(
    ("fields", "status", "field"),
    [
        ({}, 409, "name"),
        ({"metric": "errors"}, 422, "metric"),
        ({"threshold": 5}, 422, "threshold"),
        ({"window_seconds": 90}, 422, "window_seconds"),
        ({"tool": "refund"}, 422, "tool"),
        ({"metric": "run_count", "operator": "<", "min_count": 1}, 422, "min_count"),
    ],
)
@pytest.mark.usefixtures("firing_monitor")
def test_invalid_definition_is_rejected_by_field(api, workflow_url, fields, status, field):
    response = api.admin.post(f"{workflow_url}/monitors", json=make_monitor(**fields))
    assert response.status_code == status
    assert f"{field}:" in response.json()["detail"]
