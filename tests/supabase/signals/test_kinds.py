"""Signal kinds: five identical runs, then one that differs in a single dimension."""

import pytest

from support.claims import get_signal_kinds, is_flagged, make_claim_run
from support.runs import make_tool_step


@pytest.fixture
def run(tenant):
    """The sixth run, which the test modifies."""
    return make_claim_run(tenant, 5)


@pytest.fixture
def observe_run(api, tenant):
    baseline = api.ingest_runs([make_claim_run(tenant, index) for index in range(5)])
    assert [(a["signals"], a["risk_score"], a["severity"]) for a in baseline] == [([], 0, "info")] * 5
    return api.observe_run


@pytest.fixture
def assert_signal(observe_run, run):
    """Asserts that the run is flagged with `kind`. Returns the signal merged with its explanation."""

    def assert_flagged(kind, summary_part, is_only_kind=True):
        assessment = observe_run(run)
        assert is_flagged(assessment)
        assert assessment["baseline_run_count"] == 5
        assert get_signal_kinds(assessment) == {kind} or not is_only_kind
        [signal] = [signal for signal in assessment["signals"] if signal["kind"] == kind]
        [explanation] = [item for item in assessment["graph_explanations"] if item["signal_kind"] == kind]
        assert is_flagged(signal)
        assert summary_part in signal["summary"]
        assert explanation["current_state"] and explanation["baseline_state"] and explanation["graph_facts"]
        return signal | explanation

    return assert_flagged


def test_a_new_decision_outcome(run, assert_signal):
    run["steps"][0]["decision_value"] = "manual_review"
    details = assert_signal(
        "decision_outcome_drift", "Decision routing chose manual_review for the first time"
    )
    assert (details["step_id"], details["subject"]) == ("s1", "routing")
    assert details["current_state"] == {"of": "routing", "decision": ["manual_review"]}
    assert details["baseline_state"] == {"runs": 5, "decision": {"policy_lookup": 5}}
    assert "Decision routing chose policy_lookup in 5 of the last 5 runs." in details["graph_facts"]


def test_a_new_action(run, assert_signal):
    run["steps"][2]["selected_action"] = "escalate"
    assert assert_signal("action_route_drift", "Action escalate was taken")["step_id"] == "s3"


def test_a_new_candidate_action(run, assert_signal):
    run["steps"][0]["candidate_actions"].append("escalate")
    assert_signal("action_route_drift", "escalate was a candidate")


def test_a_new_function(run, assert_signal):
    run["steps"][0]["function_calls"].append({"function_name": "score_claim", "arguments": {"scale": 10}})
    assert_signal("function_call_drift", "Function score_claim was called")


def test_an_omitted_argument(run, assert_signal):
    del run["steps"][0]["function_calls"][0]["arguments"]["priority"]
    details = assert_signal("function_arguments_drift", "route_claim was called with (region)")
    assert details["baseline_state"]["argument_shape"] == {"priority,region": 5}


def test_the_same_tools_in_another_order(run, assert_signal):
    run["steps"][1:] = run["steps"][:0:-1]
    assert_signal("tool_sequence_drift", "Tool calls went from (start) to get_history", is_only_kind=False)


def test_a_tool_that_is_skipped_at_the_end(run, assert_signal):
    run["steps"].pop()
    assert_signal("tool_sequence_drift", "from policy_lookup to (end)", is_only_kind=False)


def test_a_new_prompt_version(run, assert_signal):
    run["steps"][0]["prompt_version"] = "planner-v2"
    assert_signal("prompt_drift", "Prompt planner-v2 was used for the first time")


def test_a_new_model(run, assert_signal):
    run["steps"][0]["model"] = "gpt-5"
    assert assert_signal("model_drift", "Model gpt-5")["baseline_state"]["model"] == {"gpt-4o": 5}


def test_a_new_input_field(run, assert_signal):
    run["input_payload"]["customer"] = {"tier": "gold"}
    assert_signal("input_schema_drift", "customer.tier:string")


def test_a_missing_input_field(run, assert_signal):
    del run["input_payload"]["region"]
    assert_signal("input_schema_drift", "(claim_type)")


def test_an_output_field_of_another_type(run, assert_signal):
    run["output_payload"]["confidence"] = "high"
    assert_signal("output_schema_drift", "confidence:string")


def test_a_tool_result_with_different_fields(run, assert_signal):
    run["steps"][1]["output_payload"] = {"message": "moved"}
    assert (
        assert_signal("output_schema_drift", "Tool policy_lookup returned fields (message)")["step_id"]
        == "s2"
    )


def test_a_new_dataset_version(run, assert_signal):
    run["datasets"][0]["version"] = "2026-02"
    assert_signal("dataset_version_drift", "Dataset claims_policy 2026-02")


def test_two_simultaneous_dataset_changes_are_both_reported(run, assert_signal):
    run["datasets"] = [{"name": "claims_policy", "version": "2026-02"}, {"name": "rates", "version": "3"}]
    assert (
        "Dataset rates 3"
        in assert_signal("dataset_version_drift", "Dataset claims_policy 2026-02")["summary"]
    )


def test_a_dataset_whose_schema_changes_under_one_version(run, assert_signal):
    run["datasets"][0]["schema_hash"] = "b7"
    assert_signal("dataset_version_drift", "had schema b7")


def test_a_much_larger_payload(run, assert_signal):
    run["output_payload"]["decision"] = "review " * 300
    assert_signal("payload_volume_drift", "bytes")


def test_more_steps(run, assert_signal):
    run["steps"] += [{"name": "reflect"}] * 2
    details = assert_signal("step_count_regression", "took 5 steps, against a mean of 3")
    assert (details["current_state"], details["baseline_state"]["mean"]) == ({"step_count": 5}, 3)


def test_a_slower_run(run, assert_signal):
    run["latency_ms"] = 3000
    assert_signal("latency_regression", "took 3 s, against a mean of 1.5 s")


def test_more_tokens(run, assert_signal):
    run["steps"][0]["input_tokens"] = 4000
    assert_signal("token_regression", "4,100 tokens")


def test_a_higher_cost(run, assert_signal):
    run["steps"][0]["cost_usd"] = 0.02
    assert_signal("cost_regression", "$0.02, against a mean of $0.002")


def test_a_failed_tool(run, assert_signal):
    run["steps"][2]["status"] = "failed"
    assert assert_signal("tool_failure", "Tool get_history failed")["step_id"] == "s3"


def test_a_failed_run(run, assert_signal):
    run["status"] = "failed"
    assert_signal("status_drift", "status failed")


def test_a_repeated_identical_call(run, assert_signal):
    run["steps"] += [run["steps"][2]] * 2
    assert (
        assert_signal("call_loop", "get_history got the same arguments 3 or more", is_only_kind=False)[
            "step_id"
        ]
        == "s5"
    )


def test_a_new_argument_value(run, assert_signal):
    run["steps"][2] = make_tool_step("get_history", years=50)
    assert assert_signal("new_argument_value", "get_history.years")["subject"] == "get_history.years"


def test_a_new_tool_with_a_side_effect(run, assert_signal):
    run["steps"].append(make_tool_step("delete_claim"))
    assert assert_signal("unusual_side_effect", "delete_claim", is_only_kind=False)["severity"] == "critical"


def test_a_faster_cheaper_and_smaller_run_has_no_signal(run, observe_run):
    run["latency_ms"] = 20
    run["steps"][0] |= {"input_tokens": 4, "cost_usd": 0.00001}
    run["output_payload"]["decision"] = ""
    assert observe_run(run)["signals"] == []


def test_simultaneous_changes_are_all_reported_strongest_first(run, observe_run):
    run["steps"][0] |= {"decision_value": "manual_review", "model": "gpt-5"}
    run["latency_ms"] = 60_000
    assessment = observe_run(run)
    assert [signal["kind"] for signal in assessment["signals"]] == [
        "latency_regression",
        "model_drift",
        "decision_outcome_drift",
    ]
    assert assessment["risk_score"] == pytest.approx(assessment["signals"][0]["score"], abs=1e-3)


def test_one_anomalous_run_does_not_mask_the_next(run, observe_run, tenant):
    run["steps"].append(make_tool_step("delete_claim"))
    observe_run(run)
    assert not observe_run(make_claim_run(tenant, 6))["signals"]
    assert is_flagged(observe_run(make_claim_run(tenant, 7, status="failed")))
