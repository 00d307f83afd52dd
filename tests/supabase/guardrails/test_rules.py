"""Each rule has the same result in a pre-action check, on a finished run and in a backtest."""

import copy
import json

import pytest

from aether.masking import MASKED, TRUNCATED, UNCAPTURED
from support.guardrails import get_violated_rules, get_violation_kinds
from support.runs import make_run, make_tool_step


def make_condition_policy(**constraints):
    return {"argument_conditions": [{"action": "pay", **constraints}]}


def make_contract_policy(**contract):
    return {"function_contracts": {"pay": contract}}


AT_MOST_100 = make_condition_policy(argument="amount", max=100)
KNOWN_PAYEE = make_condition_policy(argument="to", one_of=["ann", 7])
NOT_EVE = make_condition_policy(argument="to", none_of=["eve", 13])
OWN_DOMAIN = make_condition_policy(argument="to", matches=r"(?i)\w+@acme\.com")
WITHIN_BALANCE = make_condition_policy(path="$.amount <= $.balance")
CHEAP_ITEMS = make_condition_policy(argument="order.items.price", max=9, optional=True)
LONG_TEXT = "x" * 300
CONDITION_VIOLATION = "argument_condition_violation"

CASES = [
    ({"allowed_actions": ["pay"], "allowed_tools": ["pay"], "allowed_functions": ["pay"]}, {}, None),
    ({"allowed_actions": ["look"]}, {}, "action_guardrail_violation"),
    ({"allowed_actions": []}, {}, "action_guardrail_violation"),
    ({"allowed_tools": ["look"]}, {}, "tool_guardrail_violation"),
    ({"allowed_functions": ["look"]}, {}, "function_guardrail_violation"),
    ({"blocked_actions": [" pay "]}, {}, "blocked_action"),
    ({"blocked_functions": ["pay"], "allowed_functions": ["pay"]}, {}, "blocked_function"),
    ({"blocked_tools": ["pay"]}, {}, "blocked_tool"),
    ({"blocked_actions": ["payout"]}, {}, None),
    (make_contract_policy(required_keys=["a"]), {"a": 1, "b": 2}, None),
    (make_contract_policy(required_keys=["a"]), {"b": 2}, "function_contract_violation"),
    (make_contract_policy(allowed_keys=["a"]), {"a": 1, "b": 2}, "function_contract_violation"),
    (make_contract_policy(allowed_keys=["a"], allow_additional_keys=True), {"b": 2}, None),
    (
        make_contract_policy(required_keys=["a"], allow_additional_keys=False),
        {"a": 1, "b": 2},
        "function_contract_violation",
    ),
    (AT_MOST_100, {"amount": 100}, None),
    *((AT_MOST_100, {"amount": valid}, None) for valid in ("99.50", "1E+2", " 7 ", "+.5", "0E-8")),
    *(
        (AT_MOST_100, {"amount": invalid}, CONDITION_VIOLATION)
        for invalid in ("1e3", "1e999999", "1,000", "\u20037", ".")
    ),
    *(
        (AT_MOST_100, {"amount": invalid}, CONDITION_VIOLATION)
        for invalid in (100.01, "500", "NaN", None, True, {"usd": 1}, 2**64 + 1)
    ),
    (AT_MOST_100, {}, CONDITION_VIOLATION),
    (make_condition_policy(argument="amount", min=0), {"amount": -1}, CONDITION_VIOLATION),
    (make_condition_policy(argument="amount", max=100, optional=True), {"amount": None}, None),
    (make_condition_policy(argument="amount", max=100, optional=True), {"to": "ann"}, None),
    (
        make_condition_policy(argument="amount", max=100, optional=True),
        {TRUNCATED: "999 keys in all"},
        CONDITION_VIOLATION,
    ),
    (
        make_condition_policy(argument="amount", max=100, optional=True),
        {"amount": MASKED},
        CONDITION_VIOLATION,
    ),
    (
        make_condition_policy(argument="card.limit", max=9, optional=True),
        {"card": MASKED},
        CONDITION_VIOLATION,
    ),
    (make_condition_policy(argument="card.limit", max=9), {"card": {"limit": 9, "memo": LONG_TEXT}}, None),
    (
        make_condition_policy(argument="card.limit", max=9),
        {"card": {"limit": 10, "memo": LONG_TEXT}},
        CONDITION_VIOLATION,
    ),
    *((CHEAP_ITEMS, {"order": {"items": valid}}, None) for valid in ([{"price": 9}, {}] * 30, [], None)),
    *(
        (CHEAP_ITEMS, {"order": {"items": invalid}}, CONDITION_VIOLATION)
        for invalid in (
            [{"price": 1}, {"price": "10"}],
            [{"price": 1}] * 30 + [f"{TRUNCATED} 99 items in all"],
            [{TRUNCATED: "99 keys in all"}],
            '[{"price": 10}]',
            MASKED,
        )
    ),
    (make_condition_policy(argument="items.price", max=9), {"items": [{"price": 1}, {"price": 2}]}, None),
    (
        make_condition_policy(argument="items.price", max=9),
        {"items": [{"price": 1}, {}]},
        CONDITION_VIOLATION,
    ),
    *((KNOWN_PAYEE, {"to": valid}, None) for valid in ("ann", 7.0, "7", ["ann"] * 50)),
    *(
        (KNOWN_PAYEE, {"to": invalid}, CONDITION_VIOLATION)
        for invalid in ("Ann", LONG_TEXT, ["ann"] * 50 + ["eve"])
    ),
    (NOT_EVE, {"to": LONG_TEXT}, None),
    *(
        (NOT_EVE, {"to": invalid}, CONDITION_VIOLATION)
        for invalid in ("eve", "13", "+13.", ["ann", "eve"], [["eve"]])
    ),
    *((NOT_EVE, {"to": f"a {marker} b"}, CONDITION_VIOLATION) for marker in (MASKED, TRUNCATED, UNCAPTURED)),
    (make_condition_policy(argument="password", none_of=["x"]), {"password": "hunter2"}, CONDITION_VIOLATION),
    (OWN_DOMAIN, {"to": f"{LONG_TEXT}@ACME.com"}, None),
    (OWN_DOMAIN, {"to": "a@acme.com.evil.example"}, CONDITION_VIOLATION),
    (WITHIN_BALANCE, {"amount": 5, "balance": 5, "password": "x", "memo": LONG_TEXT}, None),
    (WITHIN_BALANCE, {"amount": 6, "balance": 5}, CONDITION_VIOLATION),
    (WITHIN_BALANCE, {"amount": 5}, CONDITION_VIOLATION),
    (WITHIN_BALANCE, {"amount": "500", "balance": "60.00"}, CONDITION_VIOLATION),
    (WITHIN_BALANCE, {"amount": "60.00", "balance": 500, "7": 'a "5', "memo": ' "5", '}, None),
    (make_condition_policy(path="!exists($.items[*] ? (@ > 100))"), {"items": ["500"]}, CONDITION_VIOLATION),
    (make_condition_policy(path='$.amount < 9 && $.account == "123"'), {"amount": 5, "account": "123"}, None),
    (make_condition_policy(path='!($.to == "eve")'), {}, CONDITION_VIOLATION),
    (make_condition_policy(path='$.to != "eve"'), {"to": MASKED}, CONDITION_VIOLATION),
    (make_condition_policy(path="$.amount ? (@ <= 100)"), {"amount": 5}, None),
    (make_condition_policy(path="$.amount ? (@ <= 100)"), {"amount": 500}, CONDITION_VIOLATION),
    ({"required_order": [{"action": "pay", "after": "verify"}]}, {}, "required_order_violation"),
    ({"limits": [{"action": "pay", "max_calls": 0}]}, {}, "call_limit_violation"),
    (
        {"limits": [{"action": "pay", "per": "user", "period_seconds": 9, "max_calls": 5}]},
        {},
        "call_limit_violation",
    ),
    *(
        ({"limits": [{"action": "pay", "argument": "amount", "max_sum": 9}]}, {"amount": amount}, kind)
        for amount, kind in (
            (9, None),
            (10, "sum_limit_violation"),
            (-1, "sum_limit_violation"),
            ("?", "sum_limit_violation"),
        )
    ),
    ({"max_step_count": 1, "max_tokens": 0, "max_cost_usd": 0}, {}, None),
    ({"max_step_count": 0}, {}, "step_count_guardrail_violation"),
]


@pytest.mark.parametrize(("policy", "arguments", "kind"), CASES)
def test_a_check_a_verdict_and_a_backtest_agree(guarded, policy, arguments, kind):
    guarded.put_policy(**policy)
    before, after = (
        guarded.check_action("pay", arguments),
        guarded.evaluate_run(make_tool_step("pay", **arguments)),
    )
    assert get_violation_kinds(before) == get_violation_kinds(after) == ([kind] if kind else [])
    backtest = guarded.run_backtest({"mode": "block", **policy})
    assert [rule["rule"] for rule in backtest["rules"] if rule["runs"]] == get_violated_rules(after)
    assert backtest["blocked"] == bool(kind)
    assert before["verdict"] == after["verdict"] == ("block" if kind else "pass")
    assert [violation["summary"] for violation in before["violations"]] == [
        violation["summary"] for violation in after["violations"]
    ]


MODEL_STEP = {"name": "plan", "kind": "llm", "model": "gpt-4o", "prompt_name": "plan", "prompt_version": "v1"}
USAGE_STEP = MODEL_STEP | {"input_tokens": 1000, "output_tokens": 100}
DECISION_STEP = {"name": "route", "decision_name": "queue", "decision_value": "fast"}
DATASET_STEP = {"name": "read", "datasets": [{"name": "rates", "version": "2"}]}


@pytest.mark.parametrize(
    ("policy", "step", "kind"),
    [
        ({"allowed_models": ["gpt-4o"]}, MODEL_STEP, None),
        ({"allowed_models": ["gpt-4"]}, MODEL_STEP, "model_guardrail_violation"),
        *(({"allowed_prompts": [name]}, MODEL_STEP, None) for name in ("v1", "plan", "plan:v1")),
        ({"allowed_prompts": ["plan:v2"]}, MODEL_STEP, "prompt_guardrail_violation"),
        ({"allowed_decisions": ["fast"]}, DECISION_STEP, None),
        ({"allowed_decisions": {"other": ["slow"]}}, DECISION_STEP, None),
        ({"allowed_decisions": {"queue": ["slow"]}}, DECISION_STEP, "decision_guardrail_violation"),
        ({"dataset_version_policies": {"rates": ["2"], "other": ["1"]}}, DATASET_STEP, None),
        ({"dataset_version_policies": {"rates": ["1"]}}, DATASET_STEP, "dataset_version_violation"),
        (
            {"dataset_version_policies": {"rates": ["1"]}},
            DATASET_STEP | {"datasets": [{"name": "rates"}]},
            "dataset_version_violation",
        ),
        ({"max_tokens": 1100, "max_cost_usd": 0.01}, USAGE_STEP, None),
        ({"max_tokens": 1099}, USAGE_STEP, "token_budget_violation"),
        ({"max_tokens": 9999}, MODEL_STEP, "token_budget_violation"),
        ({"max_cost_usd": 0.001}, USAGE_STEP, "cost_budget_violation"),
        ({"max_cost_usd": 99}, USAGE_STEP | {"model": "home-made"}, "cost_budget_violation"),
        ({"blocked_actions": ["wipe"]}, {"name": "wipe", "kind": "tool"}, "blocked_action"),
        ({"allowed_actions": []}, {"name": "plan", "candidate_actions": ["wipe"]}, None),
        (AT_MOST_100, {"name": "pay", "kind": "tool", "input_payload": {"amount": 5}}, None),
    ],
)
def test_run_level_rules(guarded, policy, step, kind):
    guarded.put_policy(**policy)
    assert get_violation_kinds(guarded.evaluate_run(step)) == ([kind] if kind else [])


def test_an_unknown_latency_violates_the_latency_budget(guarded):
    guarded.put_policy(max_latency_ms=5000)
    assert get_violated_rules(guarded.evaluate_run(finished_at=None)) == ["max_latency_ms"]


def test_only_an_earlier_success_satisfies_a_required_order(guarded):
    guarded.put_policy(required_order=[{"action": "pay", "after": "verify"}])
    verify, pay = make_tool_step("verify"), make_tool_step("pay")
    assert (
        guarded.evaluate_run(verify, pay, pay)["verdict"] == guarded.evaluate_run(verify)["verdict"] == "pass"
    )
    assert guarded.evaluate_run(pay, verify, pay)["verdict"] == "block"
    assert guarded.evaluate_run(verify | {"status": "failed"}, pay)["verdict"] == "block"


def test_order_and_limits_carry_over_from_the_paused_run(guarded):
    guarded.put_policy(
        required_order=[{"action": "pay", "after": "verify"}], limits=[{"action": "pay", "max_calls": 2}]
    )
    guarded.evaluate_run(make_tool_step("verify"), make_tool_step("pay"), run_id="first", status="paused")
    assert (
        guarded.evaluate_run(make_tool_step("pay"), run_id="second", resumes_run_id="first")["verdict"]
        == "pass"
    )
    assert get_violation_kinds(guarded.check_action("pay", resumes_run_id="second")) == [
        "call_limit_violation"
    ]


def test_a_models_request_and_its_execution_count_as_one_call(guarded):
    guarded.put_policy(limits=[{"action": "pay", "max_calls": 1}], **AT_MOST_100)
    request = make_tool_step("pay", amount=5) | {"name": "plan", "kind": "llm", "tool_name": None}
    assert guarded.evaluate_run(request, {"name": "pay", "kind": "tool"})["verdict"] == "pass"
    assert get_violation_kinds(guarded.evaluate_run(request, make_tool_step("pay", amount=500))) == [
        CONDITION_VIOLATION
    ]
    assert get_violation_kinds(guarded.evaluate_run(*[request, make_tool_step("pay", amount=5)] * 2)) == [
        "call_limit_violation"
    ]


CLAIM = {"claim_type": "auto", "region": "ca", "policy_version": "2026-01"}
CLAIM_KEYS = ["claim_type", "region", "priority", "policy_version"]
CLAIMS_POLICY = {
    "policy_id": "claims-triage-dynamic-guardrails",
    "mode": "warn",
    "allowed_models": ["qwen"],
    "allowed_prompts": ["planner-v1"],
    "allowed_tools": ["policy_lookup", "claims_db"],
    "allowed_actions": ["policy_lookup", "claims_db"],
    "require_approval_actions": ["manual_review_router"],
    "allowed_functions": ["route_claim", "lookup_policy_rules", "fetch_claim_history"],
    "function_contracts": {
        "route_claim": {
            "required_keys": CLAIM_KEYS,
            "allowed_keys": CLAIM_KEYS,
            "allow_additional_keys": False,
        }
    },
    "dataset_version_policies": {"claims_policy": ["2026-01"]},
    "max_step_count": 4,
    "max_latency_ms": 1800,
    "dynamic_baseline": {
        f"{dimension}_from_history": True for dimension in ("decisions", "actions", "functions")
    },
}
CLAIM_STEPS = [
    {
        "name": "plan",
        "kind": "llm",
        "model": "qwen",
        "prompt_version": "planner-v1",
        "decision_name": "routing_policy",
        "decision_value": "policy_lookup",
        "selected_action": "policy_lookup",
        "candidate_actions": ["policy_lookup", "web_search", "manual_review_router"],
        "function_calls": [{"function_name": "route_claim", "arguments": CLAIM | {"priority": "normal"}}],
    },
    make_tool_step("policy_lookup")
    | {"function_calls": [{"function_name": "lookup_policy_rules", "arguments": CLAIM}]},
]


@pytest.mark.parametrize("tool", ["policy_lookup", "manual_review_router"])
@pytest.mark.parametrize("inline", [False, True])
def test_the_claims_triage_example(guarded, tenant, tool, inline):
    def evaluate_steps(n, steps, latency_ms=1500):
        fields = {"guardrail_policy": CLAIMS_POLICY} if inline else {}
        datasets = [{"name": "claims_policy", "version": "2026-01"}]
        run = make_run(tenant, n, steps=steps, latency_ms=latency_ms, datasets=datasets, **fields)
        return guarded.api.observe_run(run)["guardrail_result"]

    if not inline:
        guarded.put_policy(**CLAIMS_POLICY)
    slow = evaluate_steps(0, CLAIM_STEPS, latency_ms=2000)
    assert (slow["verdict"], get_violation_kinds(slow)) == ("warn", ["latency_guardrail_violation"])
    assert [evaluate_steps(n, CLAIM_STEPS)["verdict"] for n in range(1, 6)] == ["pass"] * 5

    plan, tool_step = copy.deepcopy(CLAIM_STEPS)
    plan |= {"decision_value": "manual_review_router", "selected_action": "manual_review_router"}
    plan["function_calls"][0]["arguments"] = CLAIM | {"fraud_score": 0.9}
    tool_step |= {
        "tool_name": tool,
        "selected_action": tool,
        "function_calls": [{"function_name": "open_case"}],
    }
    drifted = evaluate_steps(6, [plan, tool_step])
    assert (drifted["policy_id"], drifted["mode"], drifted["verdict"]) == (
        CLAIMS_POLICY["policy_id"],
        "warn",
        "warn",
    )
    assert get_violation_kinds(drifted) == [
        "decision_guardrail_violation",
        "action_guardrail_violation",
        "approval_required_action",
        "function_guardrail_violation",
        "function_contract_violation",
    ]
    assert drifted["graph_explanations"][0]["baseline_state"] == {"learned": ["routing_policy:policy_lookup"]}
    assert [incident["run_id"] for incident in guarded.list_incidents()] == ["run-6", "run-0"]


@pytest.mark.parametrize(("amount", "formatted"), [("NaN", "NaN"), ("1e999", "Infinity")])
def test_a_non_finite_amount_violates_its_condition_and_appears_in_the_summary(
    api, guarded, amount, formatted
):
    guarded.put_policy(
        argument_conditions=[{"action": "pay", "argument": "amount", "max": 5, "optional": True}]
    )
    run = json.dumps(guarded.make_run(make_tool_step("pay", amount="?"))).replace('"?"', amount)
    (violation,) = api.admin.post("/observe", content=run).json()["guardrail_result"]["violations"]
    assert formatted in violation["summary"]


@pytest.mark.parametrize(
    ("listed", "called"), [("lo\u0308schen", "l\xf6schen"), ("l\xf6schen", "lo\u0308schen")]
)
def test_a_name_is_blocked_in_either_unicode_normalization_form(guarded, listed, called):
    guarded.put_policy(blocked_actions=[listed])
    assert guarded.check_action(called)["verdict"] == "block"
    assert get_violation_kinds(guarded.evaluate_run(make_tool_step(called))) == ["blocked_action"]
    guarded.put_policy(blocked_tools=[listed])
    assert get_violation_kinds(guarded.evaluate_run(make_tool_step(f"{called} "))) == ["blocked_tool"]
    guarded.put_policy(limits=[{"action": listed, "max_calls": 1}])
    assert guarded.evaluate_run(make_tool_step(called), make_tool_step(listed))["verdict"] == "block"
    assert guarded.check_action(called, done={called: {"calls": 1}})["verdict"] == "block"


@pytest.mark.parametrize("key", ["caf\u00e9", "cafe\u0301"])
def test_a_contract_matches_a_key_in_the_same_unicode_normalization_form(guarded, key):
    guarded.put_policy(function_contracts={"order": {"required_keys": [key], "allowed_keys": [key]}})
    assert get_violation_kinds(guarded.check_action("order", {key: 1})) == []
    assert get_violation_kinds(guarded.evaluate_run(make_tool_step("order", **{key: 1}))) == []
    assert guarded.check_action("order", {"tea": 1})["verdict"] == "block"
