import pytest

import aether
from aether.normalization.usage import add_ancestor_ids
from aether.wire.check import Check
from aether.wire.run import Run
from aether_ingest.extraction.metrics import compute_metrics
from aether_ingest.ingestion.checks import reduce_check


@pytest.mark.parametrize(
    ("parent_ids", "expected"),
    [
        ({"b": "a"}, {"a", "b"}),
        ({"b": "a", "a": "b"}, {"a", "b"}),
        ({"b": "c"}, {"b"}),
    ],
    ids=["chain", "cycle above the step", "cycle through the step"],
)
def test_ancestor_traversal_terminates_and_excludes_the_step(parent_ids, expected):
    ancestor_ids = set()
    add_ancestor_ids(ancestor_ids, "c", "b", parent_ids)
    assert ancestor_ids == expected


@pytest.mark.parametrize(
    ("child_fields", "expected_tokens"),
    [
        ({"model": "gpt-4o", "input_tokens": 10, "output_tokens": 1}, 11),
        ({"cost_usd": 0.25}, 33),
        ({"cached_input_tokens": 5}, 33),
        ({"input_tokens": 0, "measure_status": {"tokens": "unavailable"}}, 33),
    ],
    ids=["model call", "fee", "only cached tokens", "unavailable tokens"],
)
def test_check_and_finished_run_have_the_same_totals(delivered_runs, child_fields, expected_tokens):
    with aether.run("support", "acme") as run:
        with aether.step("agent", "llm", model="gpt-4o", input_tokens=30, output_tokens=3):
            aether.log_step("child", "other", **child_fields)
        report = run.build_usage_report()
    check = reduce_check(Check.model_validate(report | {"calls": [{"action": "refund"}]}))
    [record] = delivered_runs()
    metrics = compute_metrics(Run.model_validate(record))
    assert check["tokens"] == metrics["input_tokens"] + metrics["output_tokens"] == expected_tokens
    assert check["cost_usd"] == pytest.approx(metrics["cost_usd"])
