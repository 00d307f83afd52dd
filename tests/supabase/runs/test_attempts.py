"""A job that is retried under its own run_id."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import permutations

import psycopg
import pytest

from support.deployment import wait_until
from support.guardrails import GuardedWorkflow, get_violated_rules
from support.runs import START, make_run, make_tool_step

BLOCK_DELETE = {"blocked_actions": ["delete"]}


@pytest.fixture
def workflow(api, tenant):
    return GuardedWorkflow(api, tenant)


def make_attempt(tenant, index, *steps, **fields):
    return make_run(tenant, index, **{"run_id": "job", "steps": list(steps)} | fields)


def list_attempts(api, workflow_url):
    attempts = api.get(f"{workflow_url}/runs/job")["attempts"]
    return [api.get(f"{workflow_url}/runs/{attempt['attempt_id']}") for attempt in attempts]


def count_rows_by_table(api, tenant):
    counts = {}
    for row in api.execute_sql("select aether.list_tables_with_column('run_id')::text as name"):
        query = f"select from {row['name']} join aether.workflows w on workflow = w.id where w.tenant_id = %s"
        counts[row["name"]] = api.execute_sql(f"select count(*) from ({query}) as matched", tenant)[0][
            "count"
        ]
    return {name: count for name, count in counts.items() if count}


@pytest.mark.parametrize("is_batch", [True, False])
@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_each_attempt_is_kept_and_assessed(api, tenant, workflow, workflow_url, order, is_batch):
    workflow.put_policy(**BLOCK_DELETE)
    attempts = [
        make_attempt(tenant, index, make_tool_step(name), scores={"index": index})
        for index, name in enumerate(["lookup", "delete", "lookup"])
    ]
    sent = [attempts[index] for index in order]
    assessments = api.ingest_runs(sent) if is_batch else [api.observe_run(run) for run in sent]

    verdicts = ["pass", "block", "pass"]
    assert [item["guardrail_result"]["verdict"] for item in assessments] == [verdicts[i] for i in order]
    assert {item["run_id"] for item in assessments} == {"job"}
    stored = list_attempts(api, workflow_url)
    assert [item["assessment"]["guardrail_result"]["verdict"] for item in stored] == verdicts
    assert [item["scores"] for item in stored] == [{"index": index} for index in range(3)]
    assert stored[-1] == api.get(f"{workflow_url}/runs/job")
    (incident,) = workflow.list_incidents(run_id="job")
    (blocked,) = api.get(f"{workflow_url}/history", verdict="block")["items"]
    for item in (incident, blocked):
        assert (item["run_id"], item["attempt_id"]) == ("job", stored[1]["attempt_id"])
    assert api.get("/workflows", tenant_id=tenant)["items"][0]["runs"] == 3
    assert api.post("/api/ingest", {"runs": attempts}) == {"accepted": 0, "duplicates": 3, "rejected": []}
    query = "select run_id from aether_observations where tenant_id = %s and original_run_id = 'job'"
    assert {row["run_id"] for row in api.execute_sql(query, tenant)} == {
        item["attempt_id"] for item in stored
    }


def test_batch_with_a_retry_is_assessed_in_order(api, tenant):
    runs = [make_attempt(tenant, 0), make_attempt(tenant, 1), make_run(tenant, 2), make_attempt(tenant, 3)]
    assert [item["baseline_run_count"] for item in api.ingest_runs(runs)] == [0, 1, 2, 3]


def test_concurrent_senders_store_each_attempt_once(api, tenant, workflow_url):
    runs = [make_attempt(tenant, index % 6) for index in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda run: api.post("/api/ingest", {"runs": [run]}, assess=True), runs))
    assert sum(result["accepted"] for result in results) == 6
    assert [item["assessment"]["assessed"] for item in list_attempts(api, workflow_url)] == [True] * 6


def test_score_means_the_latest_attempt_and_a_decision_the_one_at_its_time(api, tenant, workflow_url):
    key = {"tenant_id": tenant, "workflow_id": "support", "run_id": "job"}
    decisions = [
        key | {"chosen": {"action": name}, "timestamp": (START + timedelta(minutes=minutes)).timestamp()}
        for name, minutes in (("first", 1), ("second", 11))
    ]
    api.post("/api/ingest", {"decisions": decisions})
    api.ingest_runs([make_attempt(tenant, 1), make_attempt(tenant, 0)])
    api.post("/api/ingest", {"scores": [key | {"name": "rating", "value": 5}]})
    first, second = list_attempts(api, workflow_url)
    assert (first["scores"], second["scores"]) == ({}, {"rating": 5})
    for attempt, name in ((first, "first"), (second, "second")):
        assert [decision["chosen"]["action"] for decision in attempt["decisions"]] == [name]


@pytest.mark.parametrize("arrival", ["between", "after", "reversed"])
def test_checks_count_for_their_own_attempt(api, tenant, workflow, workflow_url, arrival):
    limits = [
        {"action": "refund", "max_calls": 1, "per": "run"},
        {"action": "refund", "max_calls": 2, "per": "user", "period_seconds": 3600},
    ]
    workflow.put_policy(limits=limits, **BLOCK_DELETE)
    runs = [make_attempt(tenant, index, make_tool_step("refund"), user_id="ann") for index in range(3)]

    def check_action(action, run):
        return workflow.check_action(action, run_id="job", user_id="ann", run_started_at=run["started_at"])

    assert check_action("refund", runs[0])["verdict"] == "pass"
    assert check_action("delete", runs[0])["verdict"] == "block"
    if arrival == "between":
        api.observe_run(runs[0])
    assert check_action("refund", runs[1])["verdict"] == "pass"
    api.ingest_runs([runs[1], runs[0]] if arrival == "reversed" else runs[:2])

    first, second = (item["assessment"]["guardrail_result"] for item in list_attempts(api, workflow_url))
    assert (first["verdict"], second["verdict"]) == ("block", "pass")
    (violation,) = check_action("refund", runs[2])["violations"]
    assert "would reach 3 for this user" in violation["summary"]


def test_check_of_a_retry_concurrent_with_the_previous_attempt(api, tenant, workflow, workflow_url):
    workflow.put_policy(**BLOCK_DELETE)
    first, second = make_attempt(tenant, 0), make_attempt(tenant, 1)
    waiting_query = "select from pg_locks where relation = 'aether.incidents'::regclass and not granted"
    with ThreadPoolExecutor(1) as pool, psycopg.connect(api.database_url) as connection:
        # The check has chosen its attempt id, and cannot commit until the first attempt is stored.
        connection.execute("lock aether.incidents in share mode")
        check = pool.submit(
            workflow.check_action, "delete", run_id="job", run_started_at=second["started_at"]
        )
        wait_until(lambda: api.execute_sql(waiting_query))
        assert api.post("/api/ingest", {"runs": [first]})["accepted"] == 1
    assert check.result()["verdict"] == "block"
    api.ingest_runs([first])
    api.ingest_runs([second])
    attempts = api.get(f"{workflow_url}/runs/job")["attempts"]
    assert [attempt["guardrail_verdict"] for attempt in attempts] == ["pass", "block"]


def test_checks_without_a_start_time_are_assigned_by_their_time(api, tenant, workflow, workflow_url):
    limit = {"action": "refund", "max_calls": 2, "per": "user", "period_seconds": 3600}
    workflow.put_policy(limits=[limit], **BLOCK_DELETE)
    for is_retry in (False, True):
        run = make_attempt(tenant, 0, make_tool_step("refund"), user_id="ann", finished_at=None)
        run["started_at"] = datetime.now(UTC).isoformat()
        assert workflow.check_action("refund", run_id="job", user_id="ann")["verdict"] == "pass"
        if is_retry:
            workflow.check_action("delete", run_id="job")
        api.observe_run(run)
    first, second = (item["assessment"]["guardrail_result"] for item in list_attempts(api, workflow_url))
    assert (first["verdict"], len(get_violated_rules(second))) == ("pass", 1)
    assert count_rows_by_table(api, tenant)["aether.limit_usage"] == 2


def test_score_that_precedes_its_attempt_does_not_replace_another(api, tenant, workflow_url):
    first, second = make_attempt(tenant, 0, scores={"rating": 1}), make_attempt(tenant, 1)
    api.observe_run(first)
    score = {"tenant_id": tenant, "workflow_id": "support", "run_id": "job", "name": "rating", "value": 5}
    api.post("/api/ingest", {"scores": [score | {"run_started_at": second["started_at"]}]})
    api.observe_run(second)
    assert [item["scores"] for item in list_attempts(api, workflow_url)] == [{"rating": 1}, {"rating": 5}]


def test_approval_covers_only_the_attempt_that_used_it(api, tenant, workflow, workflow_url):
    workflow.put_policy(require_approval_actions=["refund"])
    runs = [make_attempt(tenant, index, make_tool_step("refund", amount=5)) for index in range(3)]
    api.observe_run(runs[0])
    fields = {"run_id": "job", "run_started_at": runs[1]["started_at"]}
    workflow.check_action("refund", {"amount": 5}, **fields)
    assert workflow.decide_approval("approve")["run_id"] == "job"
    assert workflow.check_action("refund", {"amount": 5}, **fields)["verdict"] == "pass"
    api.ingest_runs(runs[1:])
    attempts = api.get(f"{workflow_url}/runs/job")["attempts"]
    assert [attempt["guardrail_verdict"] for attempt in attempts] == ["block", "pass", "block"]


def test_retry_in_progress_is_listed_as_open(api, tenant):
    api.observe_run(make_attempt(tenant, 0))
    retry = make_attempt(tenant, 1)
    api.post("/api/ingest", {"open_runs": [retry]})
    assert len(api.get("/workflows", tenant_id=tenant)["items"][0]["open_runs"]) == 1
    api.observe_run(retry)
    assert api.get("/workflows", tenant_id=tenant)["items"][0]["open_runs"] == []


@pytest.mark.parametrize("target", ["run", "earlier attempt", "user"])
def test_attempts_are_deleted_together(api, tenant, workflow, workflow_url, target):
    workflow.put_policy(**BLOCK_DELETE)
    runs = [
        make_attempt(tenant, index, make_tool_step("delete"), user_id=f"user-{index}", scores={"a": 1})
        for index in range(3)
    ]
    api.ingest_runs(runs[:2])
    workflow.check_action("delete", run_id="job", run_started_at=runs[2]["started_at"])
    path = {
        "run": f"{workflow_url}/runs/job",
        "earlier attempt": f"{workflow_url}/runs/{list_attempts(api, workflow_url)[0]['attempt_id']}",
        "user": f"/tenants/{tenant}/users/user-0",
    }[target]
    assert api.admin.delete(path).json() == {"deleted": 1, "remaining": 0}
    rejections = api.post("/api/ingest", {"runs": runs})["rejected"]
    assert [rejection["code"] for rejection in rejections] == ["record_deleted"] * 3
    workflow.check_action("delete", run_id="job", run_started_at=runs[2]["started_at"])
    assert count_rows_by_table(api, tenant) == {}
    assert api.get("/workflows", tenant_id=tenant)["items"][0]["runs"] == 0


def test_each_attempt_expires_by_its_own_start(create_api, tenant, workflow_url):
    api = create_api()
    times = [datetime.now(UTC) - timedelta(days=days) for days in (40, 20)]
    for time in times:
        run = make_attempt(tenant, 0, started_at=time.isoformat(), finished_at=None, scores={"a": 1})
        decision = {"tenant_id": tenant, "workflow_id": "support", "run_id": "job", "chosen": {"action": "a"}}
        api.post("/api/ingest", {"decisions": [decision | {"timestamp": time.timestamp() + 1}]})
        api.ingest_runs([run])
    api.put(f"/tenants/{tenant}/retention", {"days": 30})
    api.run_jobs()
    (remaining,) = list_attempts(api, workflow_url)
    assert datetime.fromisoformat(remaining["run"]["started_at"]) == times[1]
    row_counts = count_rows_by_table(api, tenant)
    assert [row_counts[f"aether.{table}"] for table in ("runs", "scores", "decisions")] == [1, 1, 1]
    assert api.get("/workflows", tenant_id=tenant)["items"][0]["runs"] == 1
    api.put(f"/tenants/{tenant}/retention", {"days": 10})
    api.run_jobs()
    assert count_rows_by_table(api, tenant) == {}


@pytest.mark.parametrize(
    ("stored", "resent", "is_duplicate"),
    [
        ({"password": "hunter2"}, {"password": "hunter2"}, True),
        ({"symbol": "[masked]"}, {"symbol": "USDC"}, True),
        ({"pin": 1234}, {"pin": "[masked]"}, True),
        ({"text": "A=[masked],rest"}, {"text": "A=[masked]"}, True),
        ({"text": "abcdef"}, {"text": "abc[truncated]"}, True),
        ({"text": "abcdef"}, {"text": "xyz[truncated]"}, False),
        ({"symbol": "[masked]", "n": 1}, {"symbol": "USDC", "n": 2}, False),
        ({"text": "pw=[masked] refund 5"}, {"text": "pw=[masked] refund 500"}, False),
        ({"text": "[masked] to ann"}, {"text": "[masked] to bob"}, False),
        ({"text": "a [masked] 5 [masked]"}, {"text": "a [masked] 6 [masked]"}, False),
        ({"text": "a [masked] b 12 c"}, {"text": "a USDC b [masked] c"}, True),
        ({"text": "a [masked] b 12 c"}, {"text": "a USDC b [masked] d"}, False),
        ({"text": "abcdef"}, {"text": "abc [truncated] 6 characters in all"}, True),
        ({"t": "a [truncated] 6 characters in all"}, {"t": "a [truncated] 7 characters in all"}, False),
        ({"name": "abc[truncated]#1f"}, {"name": "abc[truncated]#2e"}, False),
        ({"number": 1234}, {"number": "[masked]number#"}, True),
        ({"[masked]": 1}, {"[masked]": 1, "b": 2}, False),
        ({"items": [1]}, {"items": [1, 2]}, False),
        ({"a": None}, {"a": "text"}, False),
        ({"a": 1}, {"a": 1, "b": 2}, False),
    ],
)
def test_resend_is_compared_regardless_of_masking(api, tenant, stored, resent, is_duplicate):
    api.observe_run(make_run(tenant, input_payload=stored))
    result = api.post("/api/ingest", {"runs": [make_run(tenant, input_payload=resent)]})
    assert (result["duplicates"], len(result["rejected"])) == (is_duplicate, not is_duplicate)


def test_run_can_resume_an_earlier_attempt_of_itself(api, tenant, workflow):
    order = {"action": "refund", "after": "verify"}
    workflow.put_policy(required_order=[order], limits=[{"action": "refund", "max_calls": 1}])
    api.observe_run(make_attempt(tenant, 0, make_tool_step("verify"), status="paused"))
    resumed = make_attempt(tenant, 1, make_tool_step("refund"), resumes_run_id="job")
    fields = {"run_id": "job", "resumes_run_id": "job", "run_started_at": resumed["started_at"]}
    assert workflow.check_action("refund", **fields)["verdict"] == "pass"
    assert api.observe_run(resumed)["guardrail_result"]["violations"] == []
