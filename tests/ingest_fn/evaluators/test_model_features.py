"""Parsing a judgment, bounding a transcript, explaining an alert, and searching facts by meaning."""

import json
import threading
import time

import pytest
from pydantic_core import to_json

from aether.wire.evaluators import EvaluatorDefinition
from aether.wire.run import Run
from aether_ingest.evaluators.endpoint import ModelError, request_completion
from aether_ingest.evaluators.judge import parse_judgment
from aether_ingest.evaluators.run_summary import summarize_run
from support.chat_runs import make_chat_run, make_messages
from support.judge_server import embed_topics, make_completion
from support.runs import make_run, make_tool_step

NUMBER_JUDGE = EvaluatorDefinition(name="quality", prompt="Rate it.", output_type="number")


@pytest.mark.parametrize(
    "text",
    [
        *(f'{{"reason": "r", "value": {value}}}' for value in ("true", "1.5", "NaN", '"1"', "null")),
        '{"value": 1}',
        'The user wrote {"reason": "r", "value": 1}',
        "[1]",
    ],
)
def test_malformed_answer_is_an_error(text):
    with pytest.raises(ModelError, match="a number from 0 to 1"):
        parse_judgment(NUMBER_JUDGE, text)


def test_fenced_answer_is_accepted_and_its_reason_is_storable():
    judgment = parse_judgment(NUMBER_JUDGE, '```json\n{"reason": "a\\u0000b", "value": 0}\n```')
    assert (judgment.value, judgment.reason) == (0, "a\u2400b")


@pytest.mark.parametrize(("message_count", "length"), [(2, 100_000), (1_000, 300)])
def test_transcript_is_bounded_and_keeps_both_ends(message_count, length):
    texts = [f"<{index} {'é' * length} {index}>" for index in range(message_count)]
    encoded = to_json(summarize_run(Run(**make_chat_run("acme", 0, make_messages(*texts))), 24_000)).decode()
    assert 12_000 < len(encoded.encode()) < 24_100
    assert "<0 " in encoded and f" {message_count - 1}>" in encoded and "omitted" in encoded


def test_call_ends_at_its_deadline(model_api, judge):
    release = threading.Event()
    judge.respond = lambda _: release.wait(60)
    with pytest.raises(ModelError, match="did not answer") as raised:
        request_completion(model_api.db.settings, [], None, time.monotonic() + 0.3)
    release.set()
    assert raised.value.is_retryable and raised.value.may_be_billed


def test_explanation_names_the_runs_that_the_model_read(model_api, judge, tenant, workflow_url):
    steps = [make_tool_step("escalate")]
    model_api.ingest_runs([make_run(tenant, n, **({"steps": steps} if n >= 100 else {})) for n in range(160)])
    alert = model_api.get(f"{workflow_url}/alerts", type="shift")["items"][0]
    url = f"{workflow_url}/alert-explanations/{alert['id']}"
    judge.respond = lambda _: make_completion("<think>hm</think>It escalates.")
    explanation, data = model_api.post(url), json.loads(judge.requests[0]["messages"][1]["content"])
    assert (explanation["text"], data["alert"][0]) == ("It escalates.", alert["summary"])
    assert explanation["run_ids"] == [run["run_id"] for run in data["example_runs"]] != []
    assert explanation["before_run_ids"] == [run["run_id"] for run in data["runs_from_before"]] != []
    judge.respond = lambda _: make_completion("It esc", finish_reason="length")
    assert model_api.admin.post(url).json()["code"] == "model_failed"


def test_facts_match_by_meaning_and_else_by_words(model_api, judge, tenant, workflow_url):
    def search_facts(query):
        return model_api.get("/facts", tenant_id=tenant, workflow_id="support", query=query, dimension="tool")

    model_api.ingest_runs([make_run(tenant, steps=[make_tool_step("lookup"), make_tool_step("refund")])])
    judge.respond = embed_topics
    [match] = search_facts("money back")["items"]
    assert (match["value"], match["similarity"]) == ("refund", 1)
    judge.requests.clear()
    assert search_facts("weather")["items"] == []
    assert [request["input"] for request in judge.requests] == [["weather"]]
    [word_match] = search_facts("refund")["items"]
    judge.respond = lambda _: (500, {})
    page = search_facts("refund")
    assert page["items"] == [word_match] and "500" in page["embedding_error"]
    model_api.admin.delete(f"{workflow_url}/runs/run-0")
    assert model_api.execute_sql("select 1 from aether.fact_embeddings") == []
