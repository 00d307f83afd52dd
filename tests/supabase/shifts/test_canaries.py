"""A new version, prompt or model is compared with the one that runs beside it."""

import pytest

from support.runs import make_tool_step
from support.traffic import TrafficGenerator, get_run_index, list_shift_alerts

VARIANTS = {
    "workflow_version": {"workflow_version": "v2"},
    "prompt": {"llm": {"prompt_version": "v2"}},
    "model": {"llm": {"model": "small-2"}},
}


def generate_split(traffic, count, share=0, is_faulty=True, variant=VARIANTS["workflow_version"]):
    """Runs of v1, which checks before each refund, and a `share` of `variant`, which skips that if faulty."""
    runs = []
    for _ in range(count):
        is_canary = traffic.random.random() < share
        run = traffic.generate_run(refund=0.4, **{"workflow_version": "v1"} | (variant if is_canary else {}))
        if run["steps"][-1]["name"] == "refund" and not (is_canary and is_faulty):
            run["steps"].insert(-1, make_tool_step("check_policy"))
        runs.append(run)
    return runs


def list_states(api, workflow_url):
    return [(alert["compared_with"], alert["state"]) for alert in list_shift_alerts(api, workflow_url)]


def test_a_canary_that_skips_a_check_raises_one_alert_until_it_is_withdrawn(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    runs = generate_split(traffic, 60) + generate_split(traffic, 200, 0.1)
    api.ingest_runs(runs)
    (alert,) = list_shift_alerts(api, workflow_url)
    canary_runs = [run for run in runs if run["workflow_version"] == "v2"]
    faulty_ids = [run["run_id"] for run in canary_runs if run["steps"][-1]["name"] == "refund"]
    assert alert["summary"].startswith(
        f"Since {canary_runs[0]['run_id']}, workflow version v2 differs from v1:"
        " `refund` is called without `check_policy` in "
    )
    assert (alert["causes"][0]["name"], alert["state"]) == ("v2", "open")
    assert set(alert["example_run_ids"]) <= set(faulty_ids)
    assert sum(get_run_index(id) <= get_run_index(alert["detected_run_id"]) for id in faulty_ids) <= 8

    api.ingest_runs(generate_split(traffic, 140))
    assert list_states(api, workflow_url) == [("concurrent", "resolved")]


@pytest.mark.parametrize(("kind", "name"), [("prompt", "planner v2"), ("model", "small-2")])
def test_a_prompt_or_model_is_a_canary_in_any_batching(api, tenant, kind, name):
    summaries = []
    for batch_size in (140, 33):
        traffic = TrafficGenerator(tenant, workflow_id=f"batch-{batch_size}")
        runs = generate_split(traffic, 55) + generate_split(traffic, 85, 0.25, variant=VARIANTS[kind])
        for start in range(0, len(runs), batch_size):
            api.ingest_runs(runs[start : start + batch_size])
        (alert,) = list_shift_alerts(api, f"/workflows/{tenant}/batch-{batch_size}")
        summaries.append((alert["detected_run_id"], alert["summary"]))
    assert summaries[0] == summaries[1]
    assert f"{kind} {name} differs from" in summaries[0][1]


def test_a_rollout_and_its_rollback_raise_no_second_alert(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    api.ingest_runs(
        generate_split(traffic, 55) + generate_split(traffic, 100, 0.2) + generate_split(traffic, 100, 1)
    )
    assert list_states(api, workflow_url) == [("concurrent", "open")]
    api.ingest_runs(generate_split(traffic, 70))
    assert list_states(api, workflow_url) == [("concurrent", "resolved")]


def test_a_canary_that_is_fixed_under_the_same_version_is_resolved(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    api.ingest_runs(generate_split(traffic, 55) + generate_split(traffic, 80, 0.3))
    assert list_states(api, workflow_url) == [("concurrent", "open")]
    api.ingest_runs(generate_split(traffic, 160, 0.3, is_faulty=False))
    assert list_states(api, workflow_url) == [("concurrent", "resolved")]


def test_an_accepted_canary_is_tested_again_after_its_alert_is_reopened(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    api.ingest_runs(generate_split(traffic, 55) + generate_split(traffic, 80, 0.3))
    alert_url = f"{workflow_url}/alerts/{list_shift_alerts(api, workflow_url)[0]['id']}"
    api.post(f"{alert_url}/accept")
    api.ingest_runs(generate_split(traffic, 10, 0.3))
    api.post(f"{alert_url}/reopen")
    api.ingest_runs(generate_split(traffic, 160, 0.3, is_faulty=False))
    assert list_states(api, workflow_url) == [("concurrent", "resolved")]


def test_overlapping_versions_that_behave_the_same_raise_no_alert(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    runs = generate_split(traffic, 240)
    for index, run in enumerate(runs):
        run["workflow_version"] = f"commit-{(index + traffic.random.randrange(60)) // 60}"
    api.ingest_runs(runs)
    assert list_shift_alerts(api, workflow_url) == []


def test_a_split_that_predates_canary_analysis_raises_no_alert(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    api.ingest_runs(generate_split(traffic, 60, 0.2) + generate_split(traffic, 5))
    api.execute_sql(
        "delete from aether.variants using aether.workflows where id = workflow and tenant_id = %s", tenant
    )
    api.ingest_runs(generate_split(traffic, 5) + generate_split(traffic, 100, 0.2))
    assert list_shift_alerts(api, workflow_url) == []
