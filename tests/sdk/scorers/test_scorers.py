"""Applying scorers to an output, and the built-in scorers that need no deployment."""

import asyncio
import sys
import threading
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pytest

from aether.scorers import Scoring, apply_scorers, resolve_scorers
from aether.wire.run import Run
from support.runs import make_run, make_tool_step


def score_output(scorers, output="yes", expected_output="yes", **options):
    case = SimpleNamespace(case_id="c1", input="question", expected_output=expected_output)
    return apply_scorers(resolve_scorers(scorers), case, output, **options)


def make_scorer(result):
    def quality(case, output):
        return result

    return quality


@pytest.mark.parametrize(
    ("result", "scores", "reasons"),
    [
        (False, {"quality": False}, {}),
        (np.True_, {"quality": True}, {}),
        (Decimal("0.5"), {"quality": 0.5}, {}),
        ((3, "because"), {"quality": 3.0}, {"quality": "because"}),
        ({"score": "polite", "reason": "because"}, {"quality": "polite"}, {"quality": "because"}),
        ({"a": (True, "because"), "b": np.float32(2)}, {"a": True, "b": 2.0}, {"a": "because"}),
        ({"a": 1, "reason": "because"}, {"a": 1.0}, {"a": "because"}),
    ],
)
def test_result_forms(result, scores, reasons):
    scoring = score_output([make_scorer(result)])
    assert scoring == Scoring(scores, reasons)
    assert list(map(type, scoring.scores.values())) == list(map(type, scores.values()))


@pytest.mark.parametrize(
    "result",
    [None, float("nan"), 10**400, " ", "x" * 201, [1], {}, {"a": 1, "b": None}, {"": 1}, (1, 2), object()],
)
def test_invalid_result_is_an_error_and_leaves_other_scorers_alone(result):
    scoring = score_output([make_scorer(result), "exact_match"])
    assert (scoring.scores, list(scoring.errors)) == ({"exact_match": True}, ["quality"])


def test_exception_exit_and_timeout_are_errors():
    async def raise_error(case, output):
        raise KeyError("answer")

    scoring = score_output([raise_error, lambda case, output: sys.exit(2)])
    assert scoring == Scoring(errors={"raise_error": "KeyError: 'answer'", "scorer_2": "SystemExit: 2"})
    release = threading.Event()
    scoring = score_output([lambda case, output: release.wait()], timeout=0.01)
    release.set()
    assert scoring == Scoring(errors={"scorer_1": "timed out after 0.01 s"})


def test_async_scorers_share_one_loop_even_inside_a_running_loop():
    async def get_loop_id(case, output):
        return str(id(asyncio.get_running_loop()))

    async def score_in_loop():
        return score_output([get_loop_id])

    assert asyncio.run(score_in_loop()).scores == score_output([get_loop_id]).scores != {}


@pytest.mark.parametrize(
    ("scorers", "message"),
    [
        (["exact"], "one of exact_match"),
        (["contains"] * 2, "two scorers"),
        ([lambda output: 1], "must accept"),
    ],
)
def test_unusable_scorer_is_rejected_before_any_case(scorers, message):
    with pytest.raises(ValueError, match=message):
        resolve_scorers(scorers)


@pytest.mark.parametrize(
    ("name", "output", "expected_output", "value"),
    [
        ("exact_match", " Paris\n", "Paris", True),
        ("exact_match", "paris", "Paris", False),
        ("exact_match", 42.0, "42", True),
        ("exact_match", True, 1, False),
        ("exact_match", '{"b": 1, "a": 2}', {"a": 2, "b": 1}, True),
        ("exact_match", {"role": "assistant", "content": "Paris"}, "Paris", True),
        ("exact_match", {"answer": "Paris", "id": 1}, {"answer": "Paris", "id": 2}, False),
        ("exact_match", None, None, None),
        ("contains", "Refunded to CAFÉ card", ["café", "refund"], True),
        ("contains", "Refunded", ["café", "refund"], False),
        ("contains", "Refunded", "", None),
        ("valid_json", '{"a": 1}', None, True),
        ("valid_json", {"a": 1}, None, True),
        ("valid_json", '{"a": NaN}', None, False),
        ("valid_json", {"role": "assistant", "content": "not JSON"}, None, False),
        ("valid_json", object(), None, False),
    ],
)
def test_builtin_scorers(name, output, expected_output, value):
    scoring = score_output([name], output, expected_output)
    assert scoring.scores.get(name) is value
    assert (name in scoring.errors, name in scoring.reasons) == (value is None, value is False)


def test_same_tool_calls_names_the_first_difference():
    def build_run(*amounts):
        return Run(**make_run("acme", steps=[make_tool_step("refund", amount=amount) for amount in amounts]))

    def compare_calls(*amounts):
        return score_output(["same_tool_calls"], run=build_run(*amounts), recorded_run=build_run(5, 6))

    assert compare_calls(5.0, 6).scores == {"same_tool_calls": True}
    assert compare_calls(5).reasons == {
        "same_tool_calls": 'call 2: expected refund({"amount": 6}), got no call'
    }
    assert compare_calls(5, 6, 7).scores == compare_calls(6, 5).scores == {"same_tool_calls": False}
    assert "no recorded run" in score_output(["same_tool_calls"]).errors["same_tool_calls"]
