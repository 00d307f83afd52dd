"""Shift detection: onset estimation, reported changes and cause attribution."""

from datetime import UTC, datetime, timedelta

import pytest

from support.runs import make_run, make_tool_step
from support.traffic import TrafficGenerator, get_run_index, list_shift_alerts, subscribe_webhook


def query_detector_state(api, tenant, expression):
    source = "aether.shift_detector_state join aether.workflows on id = workflow where tenant_id = %s"
    return api.execute_sql(f"select {expression} as value from {source}", tenant)[0]["value"]


def test_a_shift_is_one_alert_with_its_onset_rates_cause_and_examples(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    runs = traffic.generate_runs(200, llm={"prompt_version": "v1"})
    runs += traffic.generate_runs(200, refund=0.61, llm={"prompt_version": "v2"})
    api.ingest_runs(runs)

    (alert,) = list_shift_alerts(api, workflow_url)
    assert alert["onset_run_id"] == "run-200"
    assert 200 < get_run_index(alert["detected_run_id"]) < 240
    assert alert["run_count"] == 400 - get_run_index(alert["onset_run_id"])
    change = alert["changes"][0]
    assert (change["dimension"], change["value"]) == ("tool", "refund")
    assert (change["before"], change["after"]) == pytest.approx((0.12, 0.61), abs=0.12)
    assert alert["summary"].startswith(
        f"Since {alert['onset_run_id']}, `refund` is called in {change['after']:.0%} of runs"
    )
    assert alert["summary"].endswith("Prompt planner v2 first appeared in run-200.")

    def get_refund_flags(run_ids):
        return {any(step["name"] == "refund" for step in runs[get_run_index(id)]["steps"]) for id in run_ids}

    assert (get_refund_flags(alert["example_run_ids"]), get_refund_flags(alert["before_run_ids"])) == (
        {True},
        {False},
    )


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        ("model", {}, {"llm": {"model": "small-2"}}),
        ("workflow_version", {"workflow_version": "1.0"}, {"workflow_version": "1.1"}),
        ("dataset", {}, {"datasets": [{"name": "prices", "version": "7"}]}),
    ],
)
def test_a_configuration_change_at_the_onset_is_reported_as_the_cause(
    api, tenant, workflow_url, kind, before, after
):
    traffic = TrafficGenerator(tenant)
    api.ingest_runs(traffic.generate_runs(80, **before) + traffic.generate_runs(30, refund=0.9, **after))
    (alert,) = list_shift_alerts(api, workflow_url)
    assert [(cause["kind"], cause["first_run_id"]) for cause in alert["causes"]] == [(kind, "run-80")]


def test_a_change_long_before_the_onset_is_not_a_cause(api, tenant, workflow_url):
    traffic, newer = TrafficGenerator(tenant), {"model": "small-2"}
    api.ingest_runs(
        traffic.generate_runs(100)
        + traffic.generate_runs(100, llm=newer)
        + traffic.generate_runs(30, refund=0.9, llm=newer)
    )
    (alert,) = list_shift_alerts(api, workflow_url)
    assert abs(get_run_index(alert["onset_run_id"]) - 200) <= 3
    assert alert["causes"] == []
    assert "Nothing recorded changed" in alert["summary"]


def test_a_persistent_input_change_is_a_low_alert_with_cause_input_mix(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    api.ingest_runs(traffic.generate_runs(150) + traffic.generate_runs(70, task="close my account"))
    (alert,) = list_shift_alerts(api, workflow_url)
    assert (alert["severity"], alert["causes"][0]["kind"]) == ("low", "input_mix")


def test_an_input_change_does_not_mask_a_change_in_the_agent(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    api.ingest_runs(
        traffic.generate_runs(150) + traffic.generate_runs(20, task="close my account", escalate=0.9)
    )
    (alert,) = list_shift_alerts(api, workflow_url)
    assert alert["severity"] == "medium"
    assert "escalate" in [change["value"] for change in alert["changes"]]


def test_a_higher_failure_rate_has_high_severity(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    api.ingest_runs(traffic.generate_runs(100) + traffic.generate_runs(20, fail=0.8))
    assert [alert["severity"] for alert in list_shift_alerts(api, workflow_url)] == ["high"]


@pytest.mark.parametrize(
    ("change", "measure"), [({"words": 12}, "answer_length"), ({"latency": 2500}, "latency_ms")]
)
def test_a_shifted_measure_is_reported_with_its_values(api, tenant, workflow_url, change, measure):
    traffic = TrafficGenerator(tenant)
    api.ingest_runs(traffic.generate_runs(100) + traffic.generate_runs(40, **change))
    (alert,) = list_shift_alerts(api, workflow_url)
    (measure_change,) = [item for item in alert["changes"] if item["value"] == measure]
    assert measure_change["after_value"] / measure_change["before_value"] == pytest.approx(
        2.5 if "latency" in change else 0.4, rel=0.2
    )


def test_a_shift_in_a_deterministic_workflow_is_detected_within_five_runs(api, tenant, workflow_url):
    changed = [make_run(tenant, index, steps=[make_tool_step("other")]) for index in range(30, 35)]
    api.ingest_runs([make_run(tenant, index) for index in range(30)] + changed)
    assert [
        (item["onset_run_id"], item["detected_run_id"]) for item in list_shift_alerts(api, workflow_url)
    ] == [("run-30", "run-34")]


def test_a_second_shift_is_detected_while_the_first_is_open(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    api.ingest_runs(
        traffic.generate_runs(100)
        + traffic.generate_runs(50, refund=0.8)
        + traffic.generate_runs(50, refund=0.8, escalate=0.7)
    )
    items = [(alert["state"], alert["changes"][0]["value"]) for alert in list_shift_alerts(api, workflow_url)]
    assert items == [("open", "refund"), ("open", "escalate")]


def test_a_slow_drift_is_one_alert_against_the_reference_period(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    api.ingest_runs(
        traffic.generate_runs(200)
        + [traffic.generate_run(refund=0.12 + index / 2500) for index in range(1800)]
    )
    (alert,) = list_shift_alerts(api, workflow_url)
    assert (alert["compared_with"], alert["state"]) == ("reference", "open")
    assert alert["changes"][0]["value"] == "refund"
    assert alert["changes"][0]["after"] > 0.5


def test_a_shift_is_detected_in_a_sampled_high_volume_workflow(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant, interval=timedelta(milliseconds=80))
    api.ingest_runs(traffic.generate_runs(2200) + traffic.generate_runs(200, refund=0.7))
    (alert,) = list_shift_alerts(api, workflow_url)
    assert abs(get_run_index(alert["onset_run_id"]) - 2200) <= 30
    assert query_detector_state(api, tenant, "stride") == 3


def test_environments_are_monitored_independently(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    api.ingest_runs(
        traffic.generate_runs(60, environment="prod")
        + traffic.generate_runs(60, environment="test", refund=1)
    )
    assert list_shift_alerts(api, workflow_url) == []


def test_batching_and_per_run_settings_change_no_alert(api, tenant):
    def ingest_and_list_alerts(workflow, batch_size, **fields):
        traffic = TrafficGenerator(tenant, workflow_id=workflow, **fields)
        runs = (
            traffic.generate_runs(63)
            + traffic.generate_runs(44, refund=0.9)
            + traffic.generate_runs(41)
            + traffic.generate_runs(22, fail=1)
        )
        for start in range(0, len(runs), batch_size):
            api.observe_run(runs[start]) if batch_size == 1 else api.ingest_runs(
                runs[start : start + batch_size]
            )
        items = api.get(f"/workflows/{tenant}/{workflow}/alerts")["items"]
        excluded_fields = ("id", "workflow_id", "created_at", "closed_at")
        return [
            {key: value for key, value in alert.items() if key not in excluded_fields}
            | {"history": [entry["action"] for entry in alert["history"]]}
            for alert in items[::-1]
        ]

    single_batch = ingest_and_list_alerts("at-once", 200)
    shift_alerts = [alert for alert in single_batch if alert["type"] == "shift"]
    assert [alert["state"] for alert in shift_alerts] == ["resolved", "open"]
    assert single_batch != shift_alerts
    assert ingest_and_list_alerts("one-by-one", 1) == ingest_and_list_alerts("in-sevens", 7) == single_batch
    settings = {"observations_before_guardrails": 1000, "max_observations": 2, "sliding_window_days": 0.001}
    assert [
        alert for alert in ingest_and_list_alerts("own", 200, **settings) if alert["type"] == "shift"
    ] == shift_alerts


def test_the_history_is_bounded_when_every_run_has_new_tools(api, tenant, workflow_url):
    api.ingest_runs(
        [
            make_run(tenant, index, steps=[make_tool_step(f"t{index}-{i}") for i in range(10)])
            for index in range(60)
        ]
    )
    assert query_detector_state(api, tenant, "cardinality((recent_history).features)") == 2000
    assert list_shift_alerts(api, workflow_url) == []


def test_a_wording_change_is_reported_but_its_text_is_not_stored_in_the_history(api, tenant, workflow_url):
    api.ingest_runs(
        [make_run(tenant, index, output_payload="Hi Jo" if index < 30 else "Yo Jo") for index in range(40)]
    )
    assert 'the answer opens with "yo' in list_shift_alerts(api, workflow_url)[0]["summary"]
    assert "yo" not in query_detector_state(api, tenant, "(recent_history).features::text")


def test_deleted_runs_are_removed_from_alerts(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    runs = traffic.generate_runs(100) + traffic.generate_runs(
        30, task="close my account", escalate=1, llm={"model": "small-2"}
    )
    api.ingest_runs(runs)
    assert all(
        fragment in str(list_shift_alerts(api, workflow_url))
        for fragment in ("first appeared in run-100", "Inputs changed")
    )
    api.execute_sql(
        "select aether.remove_runs_from_alerts(id, %s) from aether.workflows where tenant_id = %s",
        *([run["run_id"] for run in runs], tenant),
    )
    alert_rows = api.execute_sql(
        "select summary, causes, onset_run_id, detected_run_id from aether_alerts where tenant_id = %s",
        tenant,
    )
    assert not any(fragment in str(alert_rows) for fragment in ("run-", "Inputs changed"))
    assert list_shift_alerts(api, workflow_url)[0]["summary"].endswith(
        "Model small-2 first appeared in a deleted run."
    )


def test_a_branch_specific_model_is_not_a_cause_when_its_branch_grows(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    runs = traffic.generate_runs(100) + traffic.generate_runs(40, refund=0.8)
    for run in runs:
        if any(step["name"] == "refund" for step in run["steps"]):
            run["steps"].append({"name": "word", "kind": "llm", "model": "large-1", "prompt_name": "apology"})
    api.ingest_runs(runs)
    assert [alert["causes"] for alert in list_shift_alerts(api, workflow_url)] == [[]]


@pytest.mark.parametrize("share", [0.7, 1])
def test_a_model_that_failing_runs_never_reach_is_not_a_cause(api, tenant, workflow_url, share):
    traffic = TrafficGenerator(tenant)
    runs = traffic.generate_runs(140)
    for run in runs[100:]:
        if traffic.random.random() < share:
            run["steps"] = [make_tool_step("sign_in") | {"status": "failed"}]
    api.ingest_runs(runs)
    assert [(alert["severity"], alert["causes"]) for alert in list_shift_alerts(api, workflow_url)] == [
        ("high", [])
    ]


def test_a_staged_rollout_is_one_alert_that_names_the_model(api, tenant, workflow_url):
    traffic, canary = TrafficGenerator(tenant), {"llm": {"model": "large-1"}, "refund": 1}
    shares = [0.1] * 150 + [0.55] * 100 + [1] * 100
    api.ingest_runs(
        [traffic.generate_run(**(canary if traffic.random.random() < share else {})) for share in shares]
    )
    assert [alert["causes"][0]["name"] for alert in list_shift_alerts(api, workflow_url)] == ["large-1"]


@pytest.mark.parametrize("started_at", ["1970-01-01T00:00:00Z", "2999-01-01T00:00:00Z"])
def test_one_skewed_timestamp_neither_suppresses_a_shift_nor_dates_it_in_the_future(
    api, tenant, workflow_url, started_at
):
    list_events = subscribe_webhook(api, tenant)
    traffic = TrafficGenerator(
        tenant, start=datetime.now(UTC) - timedelta(hours=1), interval=timedelta(minutes=1)
    )
    runs = traffic.generate_runs(40, fail=0) + traffic.generate_runs(5, fail=1)
    runs[-1]["started_at"] = started_at
    api.ingest_runs(runs)
    (alert,) = list_shift_alerts(api, workflow_url)
    assert (alert["detected_run_id"], list_events()) == ("run-44", ["shift"])
    assert datetime.fromisoformat(alert["detected_at"]) <= datetime.now(UTC)


def test_an_agent_that_sends_pacific_time_as_utc_still_triggers_webhooks(api, tenant):
    list_events = subscribe_webhook(api, tenant)
    traffic = TrafficGenerator(
        tenant, start=datetime.now(UTC) - timedelta(hours=9), interval=timedelta(minutes=1)
    )
    api.ingest_runs(traffic.generate_runs(40, fail=0) + traffic.generate_runs(5, fail=1))
    assert list_events() == ["shift"]
