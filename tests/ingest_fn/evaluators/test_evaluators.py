"""Evaluators on a real database and a scripted model endpoint."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from aether import Client
from aether.scorers import apply_scorers, resolve_scorers
from aether.wire.run import Run
from aether_ingest.jobs import evaluations
from aether_stack.cli.main import main
from support.deployment import ADMIN
from support.judge_server import API_KEY, echo_answer, make_completion
from support.monitored_runs import make_monitor
from support.runs import make_run, make_tool_step

DEFINITION = {"name": "helpful", "prompt": "Was the agent helpful?", "sample_rate": 1}


def make_judged_run(tenant, number, value=True, **fields):
    """`echo_answer` gives this run `value`."""
    answer = json.dumps({"reason": f"reason {number}", "value": value})
    return make_run(tenant, number, **{"steps": [], "input_payload": "Hi", "output_payload": answer} | fields)


def drain_queue(db):
    while evaluations.process_batch(db):
        pass


@pytest.fixture
def workflow(model_api, judge, tenant, workflow_url):
    """Shortcuts for the evaluator `helpful` of this test's workflow."""
    url = f"{workflow_url}/evaluators/helpful"

    def ingest_values(*values, start=0):
        model_api.ingest_runs([make_judged_run(tenant, n, value) for n, value in enumerate(values, start)])

    def get_scores():
        query = "select run_id, coalesce(label, value::text) as value from aether_scores where tenant_id = %s"
        return {row["run_id"]: row["value"] for row in model_api.execute_sql(query, tenant)}

    return SimpleNamespace(
        url=url,
        create=lambda **fields: model_api.post(f"{workflow_url}/evaluators", DEFINITION | fields),
        update=lambda **fields: model_api.put(url, DEFINITION | fields),
        get_status=lambda: model_api.get(url),
        list_evaluations=lambda: model_api.get(f"{url}/evaluations", limit=1000)["items"],
        expire_leases=lambda: model_api.execute_sql("update aether.evaluations set due_at = now()"),
        run_job=lambda: drain_queue(model_api.db),
        ingest_values=ingest_values,
        get_scores=get_scores,
    )


def test_scores_new_runs_once_with_reasons(model_api, judge, workflow, workflow_url):
    workflow.ingest_values(True)
    workflow.create()
    workflow.ingest_values(False, "maybe", start=1)
    model_api.run_jobs()
    workflow.expire_leases()
    workflow.run_job()
    assert (workflow.get_scores(), len(judge.requests)) == ({"run-1": "0"}, 2)
    assert model_api.get(f"{workflow_url}/runs/run-1")["score_comments"] == {"helpful": "reason 1"}
    assert "true or false" in workflow.list_evaluations()[0]["error"]
    status = workflow.get_status()
    assert status["counts"] == {"pending": 0, "scored": 1, "failed": 1, "skipped": 0}
    assert status["spent_today_usd"] == pytest.approx(2 * (100 * 15 + 20 * 75) / 1e6)
    instructions, data = (message["content"] for message in judge.requests[0]["messages"])
    assert DEFINITION["prompt"] in instructions and "reason 1" not in instructions
    assert json.loads(data)["transcript"][0] == {"role": "user", "content": "Hi"}


def test_score_fires_a_monitor(model_api, tenant, workflow, workflow_url):
    workflow.create()
    model_api.post(f"{workflow_url}/monitors", make_monitor("score:helpful", "<", 0.5, min_count=1))
    now = datetime.now(UTC).isoformat()
    model_api.ingest_runs([make_judged_run(tenant, 0, False, started_at=now, finished_at=now)])
    model_api.run_jobs()
    model_api.execute_sql("select aether.evaluate_monitor(monitor) from aether.monitors as monitor")
    assert len(model_api.get(f"{workflow_url}/alerts", type="monitor")["items"]) == 1


def test_samples_by_rate_and_environment_and_not_while_paused(model_api, tenant, workflow):
    workflow.create(sample_rate=0.1, environment="default", paused=True)
    workflow.ingest_values(*[True] * 20, start=200)
    workflow.update(sample_rate=0.1, environment="default")
    workflow.ingest_values(*[True] * 100)
    model_api.ingest_runs([make_judged_run(tenant, n, environment="dev") for n in range(100, 130)])
    workflow.run_job()
    numbers = [int(run_id.removeprefix("run-")) for run_id in workflow.get_scores()]
    assert 4 <= len(numbers) <= 18 and max(numbers) < 100


def test_failures_are_retried_and_never_reveal_the_key(model_api, judge, workflow, caplog):
    caplog.set_level(logging.DEBUG, "httpx")
    workflow.create()
    workflow.ingest_values(True)
    judge.respond = lambda _: (503, {"error": {"message": f"overloaded for {API_KEY}"}})
    for state in ("pending", "pending", "pending", "failed"):
        workflow.expire_leases()
        workflow.run_job()
        [evaluation] = workflow.list_evaluations()
        assert evaluation["state"] == state and "503: overloaded" in evaluation["error"]
    assert (len(judge.requests), workflow.get_scores(), workflow.get_status()["spent_today_usd"]) == (
        4,
        {},
        0,
    )
    assert API_KEY not in evaluation["error"] + caplog.text + repr(model_api.db.settings)
    # A reasoning model of OpenAI rejects max_tokens.
    judge.respond = lambda request: (400, {}) if "max_tokens" in request else echo_answer(request)
    assert model_api.post(f"{workflow.url}/retries") == {"queued": 1}
    workflow.run_job()
    assert workflow.get_scores() == {"run-0": "1"}


def test_lease_excludes_other_instances_until_it_expires(model_api, judge, workflow):
    workflow.create()
    workflow.ingest_values(True)

    def take_over_lease(_):
        judge.respond = echo_answer
        assert evaluations.process_batch(model_api.db) == 0
        workflow.expire_leases()
        workflow.run_job()
        return make_completion({"reason": "late", "value": False})

    judge.respond = take_over_lease
    workflow.run_job()
    assert workflow.get_scores() == {"run-0": "1"}


def test_budget_holds_for_concurrent_instances_without_price_or_usage(model_api, judge, workflow):
    workflow.create(daily_budget_usd=0.5)  # each call may cost about $0.165
    workflow.ingest_values(*[True] * 16)
    judge.respond = lambda request: echo_answer(request) | {"usage": None}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(drain_queue, [model_api.db] * 4))
    workflow.ingest_values(True, start=16)
    workflow.expire_leases()
    workflow.run_job()
    status = workflow.get_status()
    assert status["budget_exhausted"] and 0.45 < status["spent_today_usd"] <= 0.5
    assert (len(judge.requests), status["counts"]) == (
        3,
        {"pending": 0, "scored": 3, "failed": 0, "skipped": 14},
    )
    model_api.execute_sql("update aether.model_spending set day = day - 1")
    model_api.execute_sql("update aether.evaluators set exhausted_on = exhausted_on - 1")
    workflow.ingest_values(True, start=17)
    workflow.run_job()
    assert "run-17" in workflow.get_scores() and len(judge.requests) == 4


def test_call_waits_for_the_reservations_of_other_calls(model_api, workflow, workflow_url):
    workflow.ingest_values(True, True, True)
    trial = model_api.post(f"{workflow_url}/evaluator-trials", DEFINITION | {"daily_budget_usd": 0.2})
    assert [item["value"] for item in trial["items"]] == [True] * 3


def test_run_deleted_during_the_call_gets_no_score(model_api, judge, workflow, workflow_url):
    workflow.create()
    workflow.ingest_values(True)

    def delete_run(request):
        assert model_api.admin.delete(f"{workflow_url}/runs/run-0").is_success
        return echo_answer(request)

    judge.respond = delete_run
    workflow.run_job()
    assert (len(judge.requests), workflow.get_scores(), workflow.list_evaluations()) == (1, {}, [])


def test_each_attempt_keeps_its_own_score(model_api, tenant, workflow):
    workflow.create()
    for number, value in enumerate((False, True)):
        model_api.ingest_runs([make_judged_run(tenant, number, value, run_id="retried")])
        workflow.run_job()
    assert workflow.get_scores() == {"retried": "1", "retried~attempt-20260401T000000000000Z": "0"}


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({}, True, False),
        ({"name": "hallucination", "output_type": "number", "min_value": 1, "max_value": 5}, 2, 4.5),
        ({"output_type": "label", "labels": ["Pass", "Fail"]}, "pass", "FAIL"),
    ],
)
def test_agreement_is_cohens_kappa(model_api, workflow, workflow_url, fields, good, bad):
    url = f"{workflow_url}/evaluators/{workflow.create(**fields)['name']}"
    workflow.ingest_values(good, good, good, good, bad, bad)
    workflow.run_job()
    for number, is_up in enumerate((True, True, True, False, False)):
        model_api.put(f"{workflow_url}/runs/run-{number}/feedback", {"scores": {"thumbs": is_up}})
    kappa = pytest.approx((0.8 - (0.8 * 0.6 + 0.2 * 0.4)) / (1 - (0.8 * 0.6 + 0.2 * 0.4)))
    expected = [{"feedback_name": "thumbs", "run_count": 5, "agreed_count": 4, "kappa": kappa}]
    assert model_api.put(url, DEFINITION | fields | {"sample_rate": 0.5})["agreements"] == expected
    assert model_api.put(url, DEFINITION | fields | {"prompt": "Another judge"})["agreements"] == []


def test_trial_judges_ten_runs_and_saves_nothing(model_api, workflow, workflow_url):
    workflow.ingest_values(*[True] * 11, 7)
    model_api.put(f"{workflow_url}/runs/run-0/feedback", {"scores": {"thumbs": False}})
    items = model_api.post(f"{workflow_url}/evaluator-trials", DEFINITION)["items"]
    assert [item["run_id"] for item in items] == [f"run-{n}" for n in (0, *range(11, 2, -1))]
    assert [item["value"] for item in items] == [True, None, *[True] * 8]
    assert items[0]["feedback"] == {"thumbs": 0} and items[1]["error"]
    assert workflow.get_scores() == {"run-0": "0"}
    assert model_api.get(f"{workflow_url}/evaluators")["items"] == []


def test_saved_judge_and_policy_score_a_run_that_is_not_stored(
    model_api, judge, tenant, workflow, workflow_url
):
    workflow.create(paused=True)
    model_api.put(f"{workflow_url}/guardrails/policy", {"mode": "warn", "blocked_actions": ["refund"]})
    run = Run(**make_judged_run(tenant, 0, steps=[make_tool_step("refund")]))
    case = SimpleNamespace(case_id="c", input="Hi", expected_output="A greeting")
    scorers = resolve_scorers(["judge:helpful", "judge:unknown", "passes_policy"])
    with Client(model_api.url, *ADMIN) as client:
        scoring = apply_scorers(scorers, case, run.output_payload, run=run, client=client)
    assert (scoring.scores, list(scoring.errors)) == ({"helpful": True, "passes_policy": False}, ["unknown"])
    assert scoring.reasons["helpful"] == "reason 0" and "refund" in scoring.reasons["passes_policy"]
    assert json.loads(judge.requests[0]["messages"][1]["content"])["expected_output"] == "A greeting"


def test_cli_manages_evaluators_and_applies_scorers(
    model_api, tenant, workflow, workflow_url, monkeypatch, tmp_path, capsys
):
    def run_action(action, *arguments):
        status = main(["evaluators", action, tenant, "support", *arguments])
        return status, capsys.readouterr().out

    for name, value in model_api.get_environment().items():
        monkeypatch.setenv(name, value)
    assert run_action("create", "helpful", "--prompt", "Helpful?", "--label", "yes", "--label", "no")[0] == 0
    run_action("update", "helpful", "--output-type", "boolean", "--sample-rate", "1")
    model_api.ingest_runs([make_judged_run(tenant, 0, steps=[make_tool_step("pay")], user_id="ann")])
    workflow.run_job()
    assert "reason 0" in run_action("results", "helpful")[1]
    assert "reason 0" in run_action("try", "helpful")[1]
    run_action("pause", "helpful")
    assert "paused" in run_action("list")[1]
    limit = {"action": "pay", "per": "user", "period_seconds": 60, "max_calls": 0}
    model_api.put(
        f"{workflow_url}/guardrails/policy", {"limits": [limit], "require_approval_actions": ["pay"]}
    )
    (path := tmp_path / "production_scorers.py").write_text(
        "def size(case, output): return len(case.input), 'why'"
    )
    scorers = ["--scorer", f"{path}:size", "--scorer", "passes_policy", "--scorer", "exact_match"]
    status, text = run_action("apply", *scorers)
    assert status == 1 and "no expected_output" in text
    detail = model_api.get(f"{workflow_url}/runs/run-0")
    assert detail["scores"] == {"helpful": 1, "passes_policy": 1, "size": 2}
    assert detail["score_comments"]["size"] == "why"


def test_without_an_endpoint_an_evaluator_waits_and_says_why(api, tenant, workflow_url):
    api.post(f"{workflow_url}/evaluators", DEFINITION)
    api.ingest_runs([make_judged_run(tenant, 0)])
    assert evaluations.process_batch(api.db) == 0
    assert api.get(f"{workflow_url}/evaluators")["model"] is None
    error = api.admin.post(f"{workflow_url}/evaluator-trials", json=DEFINITION).json()
    assert error["code"] == "model_not_configured" and "AETHER_LLM_BASE_URL" in error["detail"]
