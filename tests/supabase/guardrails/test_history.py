"""Rules that depend on other runs: the dynamic baseline, limits over a period, backtests and suggestions."""

import json
import random
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from support.guardrails import GuardedWorkflow, get_violated_rules, get_violation_kinds
from support.runs import START, make_tool_step

LOOK_STEP, WIPE_STEP, NEW_STEP = make_tool_step("look"), make_tool_step("wipe"), make_tool_step("new")
DYNAMIC_BASELINE = {"actions_from_history": True}
HOURLY_LIMIT = {"action": "pay", "per": "user", "period_seconds": 3600, "argument": "amount", "max_sum": 250}


def get_verdicts(guarded, *steps, **fields):
    return [guarded.evaluate_run(step, **fields)["verdict"] for step in steps]


def make_timestamp(**delta):
    return (START + timedelta(**delta)).isoformat()


def test_warm_up_delays_only_learned_rules_and_violating_runs_do_not_shorten_it(guarded):
    guarded.put_policy(blocked_actions=["wipe"], dynamic_baseline=DYNAMIC_BASELINE)
    assert get_verdicts(guarded, WIPE_STEP, WIPE_STEP, WIPE_STEP) == ["block"] * 3
    assert get_verdicts(guarded, LOOK_STEP, LOOK_STEP, make_tool_step("read"), NEW_STEP, LOOK_STEP) == [
        "pass",
        "pass",
        "pass",
        "block",
        "pass",
    ]


def test_a_violating_run_is_excluded_from_training_until_an_operator_accepts_it(guarded):
    guarded.put_policy("observe", dynamic_baseline=DYNAMIC_BASELINE)
    get_verdicts(guarded, LOOK_STEP, LOOK_STEP, LOOK_STEP)
    assert all(guarded.evaluate_run(NEW_STEP)["violations"] for _ in range(10))
    accepted = guarded.api.post(
        f"{guarded.path}/incidents/{guarded.list_incidents()[0]['id']}/accept", {"note": "released"}
    )
    assert (accepted["accepted_by"], accepted["note"]) == ("admin", "released")
    assert guarded.evaluate_run(NEW_STEP)["violations"] == []


def test_a_stopped_call_can_be_accepted_though_its_run_never_arrived(guarded):
    guarded.put_policy(dynamic_baseline=DYNAMIC_BASELINE | {"observations_before_guardrails": 0})
    assert guarded.check_action("new")["verdict"] == "block"
    guarded.api.post(f"{guarded.path}/incidents/{guarded.list_incidents()[0]['id']}/accept")
    assert guarded.check_action("new")["verdict"] == "pass"


def test_a_blocked_run_is_excluded_from_training(guarded):
    guarded.put_policy(dynamic_baseline=DYNAMIC_BASELINE)
    guarded.evaluate_run(NEW_STEP, status="blocked")
    assert get_verdicts(guarded, LOOK_STEP, LOOK_STEP, LOOK_STEP, NEW_STEP)[-1] == "block"


def test_a_value_is_allowed_if_pinned_or_learned_from_runs_before_the_policy(guarded):
    for steps in ([LOOK_STEP], [LOOK_STEP], [LOOK_STEP], [NEW_STEP, WIPE_STEP]):
        guarded.evaluate_run(*steps)
    guarded.put_policy(allowed_actions=["read"], blocked_tools=["wipe"], dynamic_baseline=DYNAMIC_BASELINE)
    assert [guarded.check_action(action)["verdict"] for action in ("read", "look", "new")] == [
        "pass",
        "pass",
        "block",
    ]


@pytest.mark.parametrize(
    "run_fields",
    [
        {"observations_before_guardrails": 1000, "max_observations": 1, "sliding_window_days": 0.001},
        {"environment": "brand-new"},
        {
            "guardrail_policy": {
                "dynamic_baseline": DYNAMIC_BASELINE | {"observations_before_guardrails": 1000}
            }
        },
        {"started_at": "2001-01-01T00:00:00Z"},
    ],
)
def test_run_fields_cannot_weaken_a_stored_learned_rule(guarded, run_fields):
    guarded.put_policy(dynamic_baseline=DYNAMIC_BASELINE)
    get_verdicts(guarded, LOOK_STEP, LOOK_STEP, LOOK_STEP)
    assert (
        get_verdicts(guarded, NEW_STEP, NEW_STEP, **run_fields) + get_verdicts(guarded, NEW_STEP)
        == ["block"] * 3
    )
    run_fields.pop("started_at", None)
    assert guarded.check_action("new", **run_fields)["verdict"] == "block"


@pytest.mark.parametrize("run_fields", [{"guardrail_policy": {"allowed_tools": []}}, {"status": "blocked"}])
def test_runs_excluded_from_training_cannot_extend_a_stored_warm_up(guarded, run_fields):
    guarded.put_policy(dynamic_baseline=DYNAMIC_BASELINE)
    guarded.evaluate_run(LOOK_STEP)
    get_verdicts(guarded, NEW_STEP, NEW_STEP, **run_fields)
    assert [guarded.check_action(action)["verdict"] for action in ("look", "new")] == ["pass", "block"]


def test_a_runs_own_warm_up_applies_to_its_inline_policy(guarded):
    inline = {"guardrail_policy": {"dynamic_baseline": DYNAMIC_BASELINE}, "observations_before_guardrails": 1}
    assert get_verdicts(guarded, LOOK_STEP, NEW_STEP, **inline) == ["pass", "warn"]


def test_a_window_expires_old_values_but_is_still_enforced_after_an_idle_period(guarded):
    guarded.put_policy(dynamic_baseline=DYNAMIC_BASELINE | {"sliding_window_days": 10})
    get_verdicts(guarded, LOOK_STEP, LOOK_STEP, make_tool_step("old"))
    assert get_verdicts(
        guarded, NEW_STEP, LOOK_STEP, make_tool_step("old"), started_at=make_timestamp(days=90)
    ) == ["block", "pass", "block"]


def test_a_per_user_limit_has_a_sliding_window_across_environments(guarded):
    def get_pay_verdict(minutes, **fields):
        fields = {"user_id": "ann", "started_at": make_timestamp(minutes=minutes)} | fields
        return guarded.evaluate_run(make_tool_step("pay", amount=99), **fields)["verdict"]

    guarded.put_policy("warn", limits=[HOURLY_LIMIT])
    assert [
        get_pay_verdict(0),
        get_pay_verdict(10),
        get_pay_verdict(20, user_id="bob"),
        get_pay_verdict(30, environment="dev"),
    ] == ["pass"] * 3 + ["warn"]
    assert [get_pay_verdict(65), get_pay_verdict(91)] == ["warn", "pass"]


def test_a_new_limit_counts_the_calls_already_made_in_its_period(guarded):
    for minutes in (5, 10, 70):
        started_at = (datetime.now(UTC) - timedelta(minutes=minutes)).isoformat()
        guarded.evaluate_run(make_tool_step("pay", amount=99), user_id="ann", started_at=started_at)
    guarded.put_policy(limits=[HOURLY_LIMIT])
    assert [guarded.check_action("pay", {"amount": n}, user_id="ann")["verdict"] for n in (53, 52, 1)] == [
        "block",
        "pass",
        "block",
    ]


def test_pruning_deletes_only_expired_limit_usage(guarded):
    guarded.put_policy(limits=[HOURLY_LIMIT])
    for amount in (1, 2):
        guarded.check_action("pay", {"amount": amount}, user_id="ann")
    in_workflow = "workflow = (select id from aether.workflows where tenant_id = %s)"
    guarded.api.execute_sql(
        f"update aether.limit_usage set expires_at = now() where amount = 1 and {in_workflow}", guarded.tenant
    )
    guarded.api.execute_sql("select aether.prune_limit_usage()")
    query = f"select amount from aether.limit_usage where {in_workflow}"
    assert guarded.api.execute_sql(query, guarded.tenant) == [{"amount": 2}]


def make_mixed_runs(guarded, seed):
    rng = random.Random(seed)
    steps = [LOOK_STEP] * 8 + [
        WIPE_STEP,
        NEW_STEP,
        make_tool_step("read"),
        *[make_tool_step("pay", amount=99)] * 6,
    ]
    return [guarded.make_run(*rng.choices(steps, k=2), user_id=rng.choice("ab")) for _ in range(60)]


@pytest.mark.parametrize("window", [{}, {"max_observations": 8}])
def test_verdicts_are_independent_of_batching(api, tenant, window):
    results = []
    for guarded in (GuardedWorkflow(api, tenant), GuardedWorkflow(api, f"{tenant}-batch")):
        guarded.put_policy(
            "warn", blocked_tools=["wipe"], limits=[HOURLY_LIMIT], dynamic_baseline=DYNAMIC_BASELINE | window
        )
        runs = make_mixed_runs(guarded, 1)
        runs[20]["guardrail_policy"] = {"dynamic_baseline": {"tools_from_history": True}}
        runs[30:40] = reversed(runs[30:40])
        response = api.ingest_runs(runs) if results else [api.observe_run(run) for run in runs]
        results.append({assessment["run_id"]: assessment["guardrail_result"] for assessment in response})
    assert results[0] == results[1]
    assert len({kind for result in results[0].values() for kind in get_violation_kinds(result)}) >= 3


def test_warm_up_between_many_violating_runs_is_independent_of_batching(api, tenant):
    steps = [WIPE_STEP] * 30 + [LOOK_STEP, WIPE_STEP, WIPE_STEP] * 3 + [NEW_STEP]
    results = []
    for guarded in (GuardedWorkflow(api, tenant), GuardedWorkflow(api, f"{tenant}-batch")):
        guarded.put_policy("warn", blocked_tools=["wipe"], dynamic_baseline=DYNAMIC_BASELINE)
        runs = [guarded.make_run(step) for step in steps]
        response = api.ingest_runs(runs) if results else [api.observe_run(run) for run in runs]
        results.append([get_violation_kinds(assessment["guardrail_result"]) for assessment in response])
    assert results[0] == results[1]
    assert [len(kinds) for kinds in results[1][-5:]] == [1, 0, 2, 2, 1]


def test_the_order_of_violations_is_independent_of_the_other_runs_in_a_batch(api, guarded):
    guarded.put_policy("warn", allowed_tools=["look"])
    steps = [make_tool_step(f"tool_{index:02}") for index in range(12)]
    other_runs = [
        guarded.make_run(*(make_tool_step(f"other_{run_index}_{index}") for index in range(40)))
        for run_index in range(8)
    ]
    batched_result = api.ingest_runs([*other_runs, guarded.make_run(*steps)])[-1]["guardrail_result"]
    assert batched_result == guarded.evaluate_run(*steps)
    assert [violation["value"] for violation in batched_result["violations"]] == [
        step["name"] for step in steps
    ]


def test_a_backtest_matches_live_verdicts_and_stores_nothing(api, tenant):
    policy = {
        "blocked_tools": ["wipe"],
        "limits": [HOURLY_LIMIT],
        "max_step_count": 9,
        "dynamic_baseline": DYNAMIC_BASELINE,
    }
    live, draft = GuardedWorkflow(api, tenant), GuardedWorkflow(api, f"{tenant}-draft")
    live.put_policy("warn", **policy)
    results = [assessment["guardrail_result"] for assessment in api.ingest_runs(make_mixed_runs(live, 2))]
    api.ingest_runs(make_mixed_runs(draft, 2))
    response = draft.run_backtest(policy)
    assert (response["runs"], response["blocked"]) == (60, 0)
    assert 0 < response["warned"] == sum(result["verdict"] == "warn" for result in results) < 60
    for rule in response["rules"]:
        assert rule["runs"] == sum(rule["rule"] in get_violated_rules(result) for result in results)
        assert len(rule["examples"]) == min(rule["runs"], 5)
    assert draft.list_incidents() == api.get(f"{draft.path}/versions")["items"] == []
    assert (
        draft.run_backtest(
            policy, since=make_timestamp(minutes=100), until=make_timestamp(minutes=300), runs=15
        )["runs"]
        == 15
    )


def test_a_backtest_applies_limits_across_parallel_chunks(create_api):
    guarded = GuardedWorkflow(create_api(), "acme")
    for _ in range(2):
        guarded.api.post(
            "/api/ingest",
            {"runs": [guarded.make_run(make_tool_step("pay"), user_id="ann") for _ in range(510)]},
        )
    policy = {"limits": [{"action": "pay", "per": "user", "period_seconds": 10**7, "max_calls": 1005}]}
    response = guarded.run_backtest(policy)
    assert (response["warned"], response["rules"][0]["examples"][0]["run_id"]) == (15, "run-1019")

    args = {"tenant_id": "acme", "workflow_id": "support", "runs": 2000, "policy": {"mode": "warn"} | policy}
    with psycopg.connect(guarded.api.database_url) as db:
        db.execute("set role service_role; set parallel_leader_participation = off")
        (response_text,) = db.execute(
            "select public.aether_call('backtest', %s)", [json.dumps(args)]
        ).fetchone()
    assert json.loads(response_text) == response


def test_a_suggested_policy_passes_its_history_and_flags_a_new_payee_or_a_large_amount(guarded):
    def make_pay_step(n, **changed):
        arguments = {"to": ("ann", "bob")[n % 2], "amount": 10 + n, "memo": f"bill {n}", "ref": f"r{n}"}
        return make_tool_step("pay", **arguments | {"order_id": n, "password": "x"} | changed)

    assert guarded.api.admin.get(f"{guarded.path}/suggestion").status_code == 409
    guarded.api.ingest_runs(
        [guarded.make_run(LOOK_STEP, make_pay_step(n)) for n in range(40)]
        + [guarded.make_run(WIPE_STEP, status="blocked")]
    )
    draft = guarded.api.get(f"{guarded.path}/suggestion")
    assert draft["allowed_tools"] == ["look", "pay"]
    assert draft["argument_conditions"] == [
        {"action": "pay", "argument": "amount", "min": 0, "max": 98},
        {"action": "pay", "argument": "to", "one_of": ["ann", "bob"]},
    ]
    assert guarded.run_backtest(draft)["warned"] == 1
    guarded.put_policy(**draft)
    assert get_verdicts(
        guarded, make_pay_step(41), make_pay_step(42, to="eve"), make_pay_step(43, amount=5000)
    ) == ["pass", "warn", "warn"]
