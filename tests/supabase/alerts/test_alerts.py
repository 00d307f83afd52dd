"""The alert lifecycle, through the API."""

from datetime import timedelta

import pytest

from support.runs import START, make_run, make_tool_step
from support.traffic import TrafficGenerator, list_shift_alerts, subscribe_webhook


@pytest.fixture
def list_events(api, tenant):
    return subscribe_webhook(api, tenant)


@pytest.fixture
def alert_url(api, workflow_url, traffic, list_events):
    """The URL path of an open shift alert."""
    api.ingest_runs(traffic.generate_runs(60) + traffic.generate_runs(30, refund=0.9))
    (shift,) = list_shift_alerts(api, workflow_url)
    return f"{workflow_url}/alerts/{shift['id']}"


def list_shift_states(api, workflow_url):
    return [item["state"] for item in list_shift_alerts(api, workflow_url)]


def test_a_shift_resolves_when_behaviour_reverts_and_the_reversion_is_not_a_shift(
    api, workflow_url, traffic, alert_url, list_events
):
    api.ingest_runs(traffic.generate_runs(100, refund=0.9))
    assert list_shift_states(api, workflow_url) == ["open"]
    api.ingest_runs(traffic.generate_runs(100))
    assert list_shift_states(api, workflow_url) == ["resolved"]
    assert list_events() == ["shift", "shift_resolved"]


def test_a_recurring_shift_is_a_new_alert(api, workflow_url, traffic, alert_url):
    api.ingest_runs(traffic.generate_runs(30) + traffic.generate_runs(20, refund=0.9))
    assert list_shift_states(api, workflow_url) == ["resolved", "open"]


def test_the_older_of_two_shifts_can_resolve_first(api, workflow_url, traffic, alert_url):
    api.ingest_runs(
        traffic.generate_runs(40, refund=0.9, escalate=0.9) + traffic.generate_runs(80, escalate=0.9)
    )
    assert list_shift_states(api, workflow_url) == ["resolved", "open"]
    api.ingest_runs(traffic.generate_runs(80))
    assert list_shift_states(api, workflow_url) == ["resolved", "resolved"]


def test_an_acknowledged_shift_keeps_its_state_until_it_resolves(api, workflow_url, traffic, alert_url):
    changed = api.post(f"{alert_url}/acknowledge", {"note": "looking"})
    assert (changed["state"], changed["changed_by"], changed["note"]) == ("acknowledged", "admin", "looking")
    api.ingest_runs(traffic.generate_runs(60, refund=0.9))
    assert list_shift_states(api, workflow_url) == ["acknowledged"]
    api.ingest_runs(traffic.generate_runs(40))
    assert list_shift_states(api, workflow_url) == ["resolved"]


def test_an_accepted_shift_becomes_the_baseline_and_reverting_is_a_new_shift(
    api, workflow_url, traffic, alert_url
):
    api.post(f"{alert_url}/accept")
    api.ingest_runs(traffic.generate_runs(100, refund=0.9))
    assert list_shift_states(api, workflow_url) == ["accepted"]
    api.ingest_runs(traffic.generate_runs(30))
    assert list_shift_states(api, workflow_url) == ["accepted", "open"]


@pytest.mark.parametrize(("refund", "expected"), [(0.12, ["resolved"]), (0.9, ["resolved", "open"])])
def test_a_manually_resolved_shift_is_raised_again_only_if_it_persists(
    api, workflow_url, traffic, alert_url, refund, expected
):
    api.post(f"{alert_url}/resolve")
    api.ingest_runs(traffic.generate_runs(50, refund=refund))
    assert list_shift_states(api, workflow_url) == expected


def test_an_alert_reopens_and_triggers_webhooks_when_its_snooze_expires(api, alert_url, list_events):
    api.post(f"{alert_url}/snooze", {"hours": 1})
    api.execute_sql("select aether.expire_alerts()")
    assert api.get(alert_url)["state"] == "snoozed"
    api.post(f"{alert_url}/snooze", {"hours": 1e-9})
    api.execute_sql("select aether.expire_alerts()")
    assert api.get(alert_url)["state"] == "open"
    assert list_events() == ["shift", "shift"]


def test_state_changes_require_an_operator_are_audited_and_cannot_snooze_a_closed_alert(
    api, tenant, alert_url
):
    assert api.create_role_client("viewer", tenant).post(f"{alert_url}/accept").status_code == 403
    operator = api.create_role_client("operator", tenant)
    actions = ("snooze", "reopen", "accept", "accept", "snooze")
    assert [operator.post(f"{alert_url}/{action}").status_code for action in actions] == [
        200,
        200,
        200,
        200,
        409,
    ]
    audit_actions = [entry["action"] for entry in api.get("/audit", tenant_id=tenant)["items"]]
    assert audit_actions[:3] == ["alert.accept", "alert.reopen", "alert.snooze"]


def test_another_workflow_cannot_access_an_alert(api, tenant, alert_url):
    api.ingest_runs([make_run(tenant, workflow_id="other")])
    foreign_path = alert_url.replace("/support/", "/other/")
    assert (
        api.admin.get(foreign_path).status_code == api.admin.post(f"{foreign_path}/accept").status_code == 404
    )
    assert api.create_role_client("viewer", f"{tenant}-other").get("/alerts").json()["items"] == []


def test_imported_runs_raise_alerts_but_trigger_no_webhook(api, tenant, workflow_url, list_events):
    imported_traffic = TrafficGenerator(tenant)
    api.ingest_runs(
        imported_traffic.generate_runs(60)
        + imported_traffic.generate_runs(30, refund=0.9)
        + imported_traffic.generate_runs(40)
    )
    assert [(item["state"], item["imported"]) for item in list_shift_alerts(api, workflow_url)] == [
        ("resolved", True)
    ]
    assert list_events() == []


def test_a_dry_run_raises_no_alert(api, tenant, workflow_url):
    api.ingest_runs(
        [make_run(tenant, index, steps=[make_tool_step("a" if index < 30 else "b")]) for index in range(34)]
    )
    last = make_run(tenant, 34, steps=[make_tool_step("b")])
    api.observe_run(last, dry_run=True)
    assert list_shift_alerts(api, workflow_url) == []
    api.observe_run(last)
    assert list_shift_states(api, workflow_url) == ["open"]


def test_alerts_are_filtered_and_paginated_across_workflows(api, tenant, workflow_url, alert_url):
    other = TrafficGenerator(tenant, workflow_id="other")
    api.ingest_runs(other.generate_runs(40) + other.generate_runs(20, fail=1))
    api.post(f"{alert_url}/accept")
    first = api.get("/alerts", tenant_id=tenant, type="shift", limit=1)
    second = api.get("/alerts", tenant_id=tenant, type="shift", limit=1, cursor=first["next"])
    assert [page["items"][0]["workflow_id"] for page in (first, second)] == ["support", "other"]
    assert second["next"] is None
    assert api.get("/alerts", tenant_id=tenant, type="shift", state="live")["items"] == second["items"]
    assert api.get(f"{workflow_url}/alerts", environment="prod")["items"] == []


def test_drift_from_a_pinned_period_is_reported_until_accepted(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    api.ingest_runs(traffic.generate_runs(100) + traffic.generate_runs(30, refund=0.9))
    api.post(f"{workflow_url}/alerts/{list_shift_alerts(api, workflow_url)[0]['id']}/accept")
    period = {"since": START.isoformat(), "until": (START + timedelta(minutes=995)).isoformat()}
    assert api.put(f"{workflow_url}/reference", period)["runs"] == 100

    api.ingest_runs(traffic.generate_runs(80, refund=0.9))
    _, drift = list_shift_alerts(api, workflow_url)
    assert drift["summary"].startswith("Compared with the pinned reference period, `refund` is called")
    api.post(f"{workflow_url}/alerts/{drift['id']}/accept")
    api.ingest_runs(traffic.generate_runs(80, refund=0.9))
    assert (list_shift_states(api, workflow_url), api.get(f"{workflow_url}/reference")["items"]) == (
        ["accepted", "accepted"],
        [],
    )


def test_pinning_requires_30_runs_and_one_environment(api, tenant, workflow_url):
    def get_pin_error(**period):
        response = api.admin.put(f"{workflow_url}/reference", json=period)
        return response.status_code, response.json()["detail"]

    assert get_pin_error()[0] == 404
    api.ingest_runs([make_run(tenant, index, environment="prod" if index else "test") for index in range(40)])
    assert get_pin_error() == (422, "environment: name one of prod, test")
    assert get_pin_error(environment="test") == (
        422,
        "since: a reference needs 30 runs, and that period has 1",
    )
    assert api.put(f"{workflow_url}/reference", {"environment": "prod"})["runs"] == 39
    assert api.admin.delete(f"{workflow_url}/reference").json() == {"removed": 1}


def test_flagged_runs_with_one_cause_share_an_alert_that_resolves_after_an_idle_day(
    api, tenant, workflow_url
):
    api.ingest_runs([make_run(tenant, index) for index in range(300)])
    slow = [
        make_run(tenant, index, latency_ms=60_000 if index % 100 == 0 else 1000) for index in range(300, 402)
    ]
    api.ingest_runs([*slow, make_run(tenant, 402, steps=[make_tool_step("delete_everything")])])
    side_effect_alert, latency_alert = api.get(f"{workflow_url}/alerts", type="run")["items"]
    assert (latency_alert["run_count"], latency_alert["example_run_ids"]) == (2, ["run-300", "run-400"])
    assert side_effect_alert["example_run_ids"] == ["run-402"]

    api.execute_sql(
        "update aether.alerts set updated_at = now() - interval '25 hours' where id = %s", latency_alert["id"]
    )
    api.execute_sql("select aether.expire_alerts()")
    assert [item["state"] for item in api.get(f"{workflow_url}/alerts", type="run")["items"]] == [
        "open",
        "resolved",
    ]
