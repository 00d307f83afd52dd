"""An alert's history, concurrent operators, and undoing Resolve and Accept."""

import pytest

from support.traffic import list_shift_alerts, subscribe_webhook


@pytest.fixture
def list_events(api, tenant):
    return subscribe_webhook(api, tenant)


@pytest.fixture
def alert_url(api, workflow_url, traffic, list_events):
    """The URL path of an open shift alert, after a pinned reference period."""
    api.ingest_runs(traffic.generate_runs(60))
    api.put(f"{workflow_url}/reference")
    api.ingest_runs(traffic.generate_runs(30, refund=0.9))
    (shift,) = list_shift_alerts(api, workflow_url)
    return f"{workflow_url}/alerts/{shift['id']}"


def test_a_note_stays_with_its_author_and_a_stale_action_is_rejected(api, tenant, alert_url):
    operator = api.create_role_client("operator", tenant)
    api.post(f"{alert_url}/acknowledge", {"note": "looking"})
    stale = operator.post(f"{alert_url}/accept", json={"expected_history_length": 0})
    assert stale.status_code == 409
    assert "changed by admin in the meantime, and is acknowledged" in stale.json()["detail"]
    alert = operator.post(f"{alert_url}/resolve", json={"expected_history_length": 1}).json()
    assert (alert["note"], alert["changed_by"] != "admin") == (None, True)
    assert [(entry["action"], entry["actor"], entry["note"]) for entry in alert["history"]] == [
        ("acknowledge", "admin", "looking"),
        ("resolve", alert["changed_by"], None),
    ]


@pytest.mark.parametrize(("action", "run_count"), [("accept", 60), ("resolve", 5)])
def test_a_reopened_shift_has_its_earlier_baseline(
    api, workflow_url, traffic, alert_url, list_events, action, run_count
):
    pinned_periods = api.get(f"{workflow_url}/reference")["items"]
    api.post(f"{alert_url}/{action}")
    api.ingest_runs(traffic.generate_runs(run_count, refund=0.9 if action == "accept" else 0.12))
    assert api.post(f"{alert_url}/reopen")["state"] == "open"
    assert api.get(f"{workflow_url}/reference")["items"] == pinned_periods
    api.ingest_runs(traffic.generate_runs(30, refund=0.9))
    assert [alert["state"] for alert in list_shift_alerts(api, workflow_url)] == ["open"]
    # Against the accepted baseline, this reversion would be a new shift.
    api.ingest_runs(traffic.generate_runs(60))
    (alert,) = list_shift_alerts(api, workflow_url)
    assert (alert["history"][-1]["action"], alert["history"][-1]["actor"]) == ("resolve", None)
    assert list_events() == ["shift", "shift_resolved"] * 2
    assert "its condition ended" in api.admin.post(f"{alert_url}/reopen").json()["detail"]


def test_a_shift_that_was_raised_again_is_not_reopened(api, workflow_url, traffic, alert_url):
    api.post(f"{alert_url}/resolve")
    api.ingest_runs(traffic.generate_runs(50, refund=0.9))
    successor = list_shift_alerts(api, workflow_url)[-1]
    response = api.admin.post(f"{alert_url}/reopen")
    assert response.status_code == 409 and f"alert {successor['id']} was raised" in response.json()["detail"]
