"""Classification of tool results and answers."""

import pytest

from aether.wire.run import Run, Step
from aether_ingest.extraction.outcomes import extract_outcomes
from aether_ingest.extraction.tool_outcomes import ToolOutcome, classify_tool_result
from support.runs import make_run, make_tool_step


def classify_result(result, **fields):
    return classify_tool_result(Step(name="search", output_payload=result, **fields))


def extract_run_outcomes(**fields):
    return extract_outcomes(Run.model_validate(make_run("acme", **fields)))


@pytest.mark.parametrize(
    ("result", "error_text"),
    [
        ({"is_error": True, "content": "quota exceeded"}, "quota exceeded"),
        ('{"isError": true, "content": [{"type": "text", "text": "no route"}]}', "no route"),
        ({"is_error": True, "message": "backend down"}, "backend down"),
        ("Error: order\nnot found", "Error: order not found"),
        ("Error executing tool search", "Error executing tool search"),
        ("httpx.ReadTimeoutError: 30 s", "httpx.ReadTimeoutError: 30 s"),
        ("503 Service Unavailable", "503 Service Unavailable"),
        ("Traceback (most recent call last):\n  File x\nKeyError: 'id'", "KeyError: 'id'"),
        ({"error": {"code": 7, "message": "denied"}}, "denied"),
        ({"errors": [{"message": "bad query"}], "data": None}, "bad query"),
        ({"success": False}, ""),
        ({"status_code": 502, "detail": "upstream"}, "upstream"),
    ],
)
def test_an_error_result_with_status_success_is_an_error(result, error_text):
    assert classify_result(result) == ToolOutcome(is_error=True, error_text=error_text)


@pytest.mark.parametrize(
    "result",
    [
        *([], {}, "", " ", None, "[]", "{}", "null", "No results found", "No matching orders were found."),
        *("Your search returned 0 results", {"results": [], "total": 0, "query": "shoes"}, {"result": None}),
        *('{"data": {"items": []}, "meta": {"page": 1}}', {"content": [{"type": "text", "text": "[]"}]}),
    ],
)
def test_a_result_without_content_is_empty(result):
    assert classify_result(result) == ToolOutcome(is_empty=True)


@pytest.mark.parametrize(
    "result",
    [0, False, "ok", [0], {"id": 7}, {"error": None, "items": [1]}, "Error rates fell in May", "Nora Lee"],
)
def test_an_ordinary_result_is_neither_an_error_nor_empty(result):
    assert classify_result(result) == ToolOutcome()


def test_a_failed_step_is_an_error_with_its_own_message():
    assert classify_result(None, status="failed", error="x" * 500) == ToolOutcome(True, False, "x" * 160)


def test_calls_are_totalled_by_tool_and_a_blocked_call_is_not_counted():
    results = ["Error: no such order", "Error: timed out", [], [1]]
    steps = [make_tool_step("search") | {"output_payload": result} for result in results]
    steps.append(make_tool_step("refund") | {"status": "blocked"})
    totals = {"calls": 4, "errors": 2, "empty": 1, "error_text": "Error: timed out", "outage": True}
    assert extract_run_outcomes(steps=steps) == {"tools": [{"name": "search"} | totals]}


@pytest.mark.parametrize(("input_payload", "empty_count"), [(None, 0), ("hello", 1)])
def test_a_missing_result_is_empty_only_in_a_run_with_content(input_payload, empty_count):
    assert extract_run_outcomes(input_payload=input_payload)["tools"][0]["empty"] == empty_count


@pytest.mark.parametrize(
    ("answer", "is_refusal", "is_apology"),
    [
        ("I’m sorry, but I can’t help with that.", True, True),
        ("I am currently unable to process this request.", True, False),
        ("That is not something I can do.", True, False),
        ("I must respectfully decline.", True, False),
        ("Lo siento, no puedo ayudar con eso.", True, True),
        ("My apologies for the delay. Your refund is on its way.", False, True),
        ("I can help with that.", False, False),
    ],
)
def test_refusals_and_apologies_are_distinguished(answer, is_refusal, is_apology):
    outcomes = extract_run_outcomes(output_payload={"role": "assistant", "content": answer})
    assert (outcomes["refusal"], outcomes["apology"]) == (is_refusal, is_apology)
