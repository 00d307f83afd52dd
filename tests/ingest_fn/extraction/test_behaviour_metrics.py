from aether.wire.run import Run
from aether_ingest.extraction.behaviour_metrics import compute_behaviour_metrics
from support.runs import make_run, make_tool_step


def compute_run_metrics(**fields):
    return compute_behaviour_metrics(Run.model_validate(make_run("t", **fields)))


def get_feature_values(metrics, dimension):
    return {name.split("\t")[2] for name in metrics if name.startswith(f"{dimension}\t")}


def make_model_step(text=None):
    return {"name": "agent", "kind": "llm", "output_payload": text}


def test_turns_and_calls_are_counted():
    call = make_tool_step("search", query="a")
    metrics = compute_run_metrics(
        steps=[
            make_model_step("Let me look"),
            call,
            call,
            make_model_step(),
            make_tool_step("open"),
            make_model_step("Done"),
        ]
    )
    expected = {"model_turns": 3, "tool_calls": 3, "repeated_calls": 1, "calls_per_turn": 1.5}
    expected |= {"turns_with_text": 0.5, "turn_length": 11, "answer_length": 4}
    assert metrics.items() >= expected.items()


def test_style_metrics_ignore_chat_message_metadata():
    metrics = compute_run_metrics(output_payload=[{"role": "assistant", "content": "I’ve sent it: 2 files!"}])
    assert get_feature_values(metrics, "opening") == {"i’ve", "i’ve sent"}
    assert (get_feature_values(metrics, "ending"), get_feature_values(metrics, "mark")) == (
        {"!"},
        {"’", ":", "!"},
    )


def test_inputs_that_differ_only_in_digits_have_the_same_signature():
    signatures = [
        get_feature_values(compute_run_metrics(input_payload={"text": f"Refund order {n}"}), "input")
        for n in (1, 23)
    ]
    assert signatures == [{"refund order"}] * 2


def test_undefined_metrics_are_omitted_instead_of_zero():
    assert not {"calls_per_turn", "turn_length", "argument_length"} & compute_run_metrics(steps=[]).keys()
