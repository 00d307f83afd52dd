from aether_dashboard.components.findings import format_state


def test_state_of_a_measure_has_labels_and_units():
    current = {"latency_ms": 3046.804874}
    assert format_state(current, current) == {"Latency": "3.05 s"}
    baseline = {"runs": 20, "mean": 812.3456, "runs_as_high": 0}
    assert format_state(baseline, current) == {"Runs": 20, "Mean": "812 ms", "Runs as high": 0}


def test_names_from_the_agent_are_unchanged():
    baseline = {"tool_transition": {"get_order": 5}}
    assert format_state(baseline, {"of": "plan"}) == {"Tool transition": {"get_order": 5}}
