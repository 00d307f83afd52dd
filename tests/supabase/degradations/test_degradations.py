"""Degradation alerts: detection, summaries, recovery, and their interplay with shift detection."""

from datetime import UTC, datetime, timedelta

import pytest

from support.runs import make_run, make_tool_step
from support.traffic import TrafficGenerator, get_run_index, list_shift_alerts, subscribe_webhook

TIMEOUT = {"status": "failed", "error": "timed out after 30 s"}
REFUSAL = "I'm sorry, but I can't help with that."


def build_run(tenant, index, tool_fields=None, **fields):
    steps = [
        {"name": "plan", "kind": "llm", "cost_usd": fields.pop("cost_usd", 0.02)},
        make_tool_step("search") | {"output_payload": [1]} | (tool_fields or {}),
    ]
    return make_run(tenant, index, steps=steps, output_payload="Your parcel is on its way.") | fields


def build_runs(tenant, indexes, fault_indexes=(), fault=None, **fields):
    return [build_run(tenant, i, **fields | (fault if i in fault_indexes else {})) for i in indexes]


def send_scores(api, tenant, name, values_by_index):
    key = {"tenant_id": tenant, "workflow_id": "support", "name": name}
    scores = [key | {"run_id": f"run-{index}", "value": value} for index, value in values_by_index.items()]
    api.post("/api/ingest", {"scores": scores})
    api.execute_sql("select aether.assess_late_scores()")


@pytest.mark.parametrize(
    ("fault", "severity", "finding"),
    [
        ({"tool_fields": TIMEOUT}, "high", 'that call it (was 0%), most often with "timed out after 30 s"'),
        ({"tool_fields": {"output_payload": {"is_error": True, "content": "bad"}}}, "high", "`search` fails"),
        ({"tool_fields": {"output_payload": "No results found"}}, "high", "`search` returns nothing"),
        ({"status": "failed"}, "high", "the status is failed"),
        ({"output_payload": REFUSAL}, "high", "the answer is a refusal"),
        ({"latency_ms": 31_000}, "medium", "they take about 31 s, and a typical run took 1 s"),
        ({"cost_usd": 0.04}, "medium", "cost of a run is $0.04 (was $0.02)"),
    ],
)
def test_an_incident_is_one_alert_that_its_recovery_resolves(
    api, tenant, workflow_url, fault, severity, finding
):
    fault_indexes = [index for index in range(50, 75) if index % 5 != 4]
    api.ingest_runs(build_runs(tenant, range(125), fault_indexes, fault))
    (alert,) = list_shift_alerts(api, workflow_url)
    assert (alert["onset_run_id"], alert["severity"], alert["state"]) == ("run-50", severity, "resolved")
    assert get_run_index(alert["detected_run_id"]) <= 60
    assert finding in alert["summary"]
    assert {get_run_index(run_id) for run_id in alert["example_run_ids"]} <= set(fault_indexes)


def test_a_workflow_that_fails_from_its_first_run_notifies_once(api, tenant, workflow_url):
    list_events = subscribe_webhook(api, tenant)
    runs = build_runs(tenant, range(60), range(25), {"status": "failed", "tool_fields": TIMEOUT})
    for run in runs:
        run["started_at"] = run["finished_at"] = datetime.now(UTC).isoformat()
    api.ingest_runs(runs)
    (alert,) = list_shift_alerts(api, workflow_url)
    assert alert["summary"].startswith("Since run-0, `search` fails in 100% of the runs that call it, most")
    assert list_events() == ["shift", "shift_resolved"]


def test_a_later_fault_of_another_tool_has_its_own_alert(api, tenant, workflow_url):
    runs = build_runs(tenant, range(100), range(30, 100), {"tool_fields": TIMEOUT})
    for index, run in enumerate(runs):
        run["steps"].append(make_tool_step("refund") | {"output_payload": [1] if index < 85 else []})
    api.ingest_runs(runs)
    subjects = [alert["changes"][0]["subject"] for alert in list_shift_alerts(api, workflow_url)]
    assert subjects == ["search", "refund"]


@pytest.mark.parametrize(
    ("name", "before", "after", "finding"),
    [
        ("thumbs", True, False, "the score `thumbs` is false"),
        ("toxicity", 0.1, 0.7, "the score `toxicity` is above 0.1"),
        ("verdict", "pass", "fail", 'the score `verdict` is "fail"'),
        ("tone", 2, 5, "the score `tone` is above 2"),
        ("helpfulness", 2, 5, None),
        ("verdict", "fail", "pass", None),
    ],
)
def test_a_late_score_alerts_unless_it_improves(api, tenant, workflow_url, name, before, after, finding):
    api.ingest_runs(build_runs(tenant, range(95)))
    send_scores(api, tenant, name, {index: after if 40 <= index < 65 else before for index in range(65)})
    alerts = list_shift_alerts(api, workflow_url)
    assert [finding in alert["summary"] for alert in alerts] == ([True] if finding else [])
    if finding:
        send_scores(api, tenant, name, dict.fromkeys(range(65, 95), before))
        assert [alert["state"] for alert in list_shift_alerts(api, workflow_url)] == ["resolved"]


def test_feedback_from_people_is_tested_with_the_scores_that_runs_carry(api, tenant, workflow_url):
    api.ingest_runs(
        build_runs(tenant, range(40), scores={"thumbs": True}) + build_runs(tenant, range(40, 48))
    )
    for index in range(40, 48):
        api.put(f"{workflow_url}/runs/run-{index}/feedback", {"scores": {"thumbs": False}})
    api.execute_sql("select aether.assess_late_scores()")
    (alert,) = list_shift_alerts(api, workflow_url)
    assert (alert["onset_run_id"], alert["severity"]) == ("run-40", "high")


def test_late_scores_of_a_resolved_incident_raise_no_second_alert(api, tenant, workflow_url):
    api.ingest_runs(build_runs(tenant, range(90), range(40, 60), {"output_payload": REFUSAL}))
    send_scores(api, tenant, "thumbs", {index: not 40 <= index < 60 for index in range(90)})
    assert [alert["state"] for alert in list_shift_alerts(api, workflow_url)] == ["resolved"]


@pytest.mark.parametrize(("action", "states"), [("accept", ["accepted"]), ("resolve", ["resolved", "open"])])
def test_a_persistent_fault_is_raised_again_unless_it_is_accepted(api, tenant, workflow_url, action, states):
    runs = build_runs(tenant, range(80), range(30, 80), {"tool_fields": {"output_payload": []}})
    api.ingest_runs(runs[:45])
    api.post(f"{workflow_url}/alerts/{list_shift_alerts(api, workflow_url)[0]['id']}/{action}")
    api.ingest_runs(runs[45:])
    assert [alert["state"] for alert in list_shift_alerts(api, workflow_url)] == states


def test_reopening_an_accepted_fault_restores_its_tests(api, tenant, workflow_url):
    runs = build_runs(tenant, range(130), range(30, 80), {"tool_fields": {"output_payload": []}})
    api.ingest_runs(runs[:45])
    alert_url = f"{workflow_url}/alerts/{list_shift_alerts(api, workflow_url)[0]['id']}"
    api.post(f"{alert_url}/accept")
    api.ingest_runs(runs[45:70])
    api.post(f"{alert_url}/reopen")
    assert api.execute_sql("select from aether.degradation_tests where alert = %s", api.get(alert_url)["id"])
    api.ingest_runs(runs[70:80])
    assert [(alert["state"], alert["run_count"]) for alert in list_shift_alerts(api, workflow_url)] == [
        ("open", 50)
    ]
    api.ingest_runs(runs[80:])
    assert [alert["state"] for alert in list_shift_alerts(api, workflow_url)] == ["resolved"]


def test_error_text_is_deleted_with_its_runs(api, tenant, workflow_url):
    api.ingest_runs(build_runs(tenant, range(40), range(30, 40), {"tool_fields": TIMEOUT}))
    (alert,) = list_shift_alerts(api, workflow_url)
    assert alert["changes"][0]["error_text"] == TIMEOUT["error"]
    for run_id in alert["example_run_ids"]:
        api.admin.delete(f"{workflow_url}/runs/{run_id}").raise_for_status()
    stored = api.execute_sql("select * from aether.alerts where id = %s", alert["id"])
    assert "`search` fails" in stored[0]["summary"]
    assert TIMEOUT["error"] not in str(stored)


def test_the_alert_of_a_tool_that_is_no_longer_called_resolves(api, tenant, workflow_url):
    api.ingest_runs(build_runs(tenant, range(10), tool_fields=TIMEOUT))
    (alert,) = list_shift_alerts(api, workflow_url)
    api.execute_sql(
        "update aether.degradation_tests set last_position = -200, updated_at = now() - interval '2 days'"
        " where alert = %s",
        alert["id"],
    )
    api.execute_sql("select aether.expire_degradation_tests()")
    assert list_shift_alerts(api, workflow_url)[0]["state"] == "resolved"


def test_a_new_topic_leads_the_summary(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant, interval=timedelta(minutes=1))
    api.ingest_runs(
        traffic.generate_runs(60) + traffic.generate_runs(20, task="close my account", escalate=1)
    )
    assert list_shift_alerts(api, workflow_url)[0]["summary"].startswith('Inputs changed: "account" is in')


def test_a_rare_tool_that_has_always_failed_raises_no_alert(api, tenant, workflow_url):
    runs = build_runs(tenant, range(120))
    for run in runs[::8]:
        run["steps"].append(make_tool_step("refund") | {"output_payload": "Error: not eligible"})
    api.ingest_runs(runs)
    assert list_shift_alerts(api, workflow_url) == []
