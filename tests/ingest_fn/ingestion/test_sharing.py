import json
import random

import pytest
from pydantic_core import to_json

from aether.limits import MAX_EXPANDED_BYTES, MAX_NESTING
from aether.masking import mask_json
from aether.wire.run import Run
from aether_ingest.errors import ApiException
from aether_ingest.extraction.argument_flows import TRACED_RUN_FACT
from aether_ingest.extraction.behaviour_metrics import compute_behaviour_metrics
from aether_ingest.extraction.facts import extract_facts
from aether_ingest.extraction.metrics import measure_payload_bytes
from aether_ingest.history_parsing import MIN_RECORD_BYTES, parse_histories
from aether_ingest.ingestion import pipeline
from aether_ingest.ingestion.rows import reduce_run
from aether_ingest.ingestion.shared_values import parse_body
from aether_ingest.json_parsing import parse_batch
from support.runs import make_run

SYSTEM_PROMPT = "You are the support agent of a shop. Follow the refund policy. " * 8
TOOLS = [{"name": f"tool_{n}", "description": "Reads an order.", "parameters": {}} for n in range(3)]
SECRET = "sk-" + "a1B2" * 8
TEXTS = [
    *("yes", "", "退款已处理 😀", 'a "quote", a \\ and a\nnewline', '"},{"role":"user"}],"x', '"key": [{'),
    *("@shared:v0", '"@shared:t0-1"', "NaN", f"use {SECRET}", "what is the password?", "x" * 1_200),
    *(
        '{"order": "#W2378156", "total": 1.50, "items": [{"id": 1}, {"id": 2}]}',
        r'["\ud800", "password=hunter22"]',
    ),
]
# Python considers some of these equal, although their JSON differs.
EXTRAS = [
    1,
    1.0,
    True,
    1e-7,
    1e22,
    10**30,
    None,
    {"a": 1, "b": 2},
    {"b": 2, "a": 1},
    {"api_key": "abc"},
    [[{}]],
]
MESSAGE_FORMS = {
    "openai": lambda role, text: {"role": role, "content": text},
    "responses": lambda role, text: {"type": "message", "role": role, "content": [{"text": text}]},
    "anthropic": lambda role, text: {"content": [{"type": "text", "text": text}], "role": role},
    "gemini": lambda role, text: {"role": role, "parts": [{"text": text}]},
    "langchain": lambda role, text: {"lc": 1, "id": [f"{role.title()}Message"], "kwargs": {"content": text}},
    "otel": lambda role, text: {"role": role, "parts": [{"type": "text", "content": text}]},
    "openinference": lambda role, text: {"message.role": role, "message.content": text},
}
REQUEST_FORMS = {
    "list": lambda messages: messages,
    "batch": lambda messages: [messages],
    "request": lambda messages: {"system": SYSTEM_PROMPT, "messages": messages, "tools": TOOLS, "n": 1},
    "state": lambda messages: {"state": {"chat": messages}},
    "mixed": lambda messages: ["[truncated]", *messages, "Authorization", {"role": "user"}],
    "document": lambda messages: {"context": SYSTEM_PROMPT, "messages": messages},
    "string": json.dumps,
    "indented": lambda messages: json.dumps({"messages": messages, "tools": TOOLS}, indent=1),
    "trailing": lambda messages: [*messages, {"role": "user", "content": f"Turn {len(messages)}"}],
}
# Masking depends on these keys.
SENSITIVE_FORMS = [lambda messages: {"secret": messages}, lambda messages: {"vendor_key": messages}]


def make_model_step(payload, **fields):
    return {"name": "chat", "kind": "llm", "input_payload": payload, **fields}


def make_random_run(seed):
    rng = random.Random(seed)
    make_message = rng.choice(list(MESSAGE_FORMS.values()))
    make_request = rng.choice([*REQUEST_FORMS.values(), *SENSITIVE_FORMS])
    texts = rng.sample(TEXTS, 4)
    histories, steps = [[make_message("system", SYSTEM_PROMPT)] for _ in range(2)], []
    for _ in range(rng.randint(1, 12)):
        history, text = rng.choice(histories), rng.choice(texts)
        history.append(make_message("user", text) | {"extra": rng.choice(EXTRAS)})
        if rng.random() < 0.2:
            del history[rng.randrange(len(history))]
        answer = make_message("assistant", rng.choice(texts))
        output = rng.choice([answer, {"choices": [{"message": answer}]}, text])
        steps.append(make_model_step(make_request(list(history)), output_payload=output, prompt_text=text))
        result = json.loads(text) if text.startswith("{") and seed % 2 else text
        steps.append({"name": "read", "kind": "tool", "input_payload": {"id": 1}, "output_payload": result})
        history.append(answer)
    return make_run("t", steps=steps, input_payload=rng.choice(texts), metadata={rng.choice(texts): 1})


def make_conversation(turn_count, message_form="openai", request_form="request", agent_count=1):
    make_message, make_request = MESSAGE_FORMS[message_form], REQUEST_FORMS[request_form]
    histories, steps = [[make_message("system", SYSTEM_PROMPT)] for _ in range(agent_count)], []
    for turn in range(turn_count):
        history = histories[turn % agent_count]
        history.append(make_message("user", "yes"))
        answer = make_message("assistant", f"Answer {turn:04}. " * 10)
        steps.append(make_model_step(make_request(list(history)), output_payload=answer))
        history.append(answer)
    return make_run("t", steps=steps)


def make_shared_run(values, payload, tenant="t", marker="@shared:"):
    return make_run(tenant) | {
        "steps": {"marker": marker, "values": values, "items": [make_model_step(payload)]}
    }


def expand_row(row):
    return to_json(parse_body(row.body, row.shared)) if row.shared else row.body


def count_row_bytes(record):
    row = reduce_run(record)
    return len(row.body) + sum(map(len, row.shared.values))


def make_nested_list(depth):
    return json.loads("[" * depth + "0" + "]" * depth)


@pytest.mark.parametrize("seed", range(150))
def test_row_equals_the_run_that_is_masked_and_measured_in_full(seed):
    sent = json.dumps(make_random_run(seed), indent=(None, 1)[seed % 2], ensure_ascii=seed % 3 == 0).encode()
    full_body = Run.model_validate(json.loads(sent)).model_dump_json(exclude_defaults=True).encode()
    expected = Run.model_validate_json(mask_json(full_body))
    parsed, _ = parse_histories(sent)
    assert to_json(parsed) == to_json(json.loads(sent))

    row = reduce_run(parsed)

    assert expand_row(row) == expected.model_dump_json(exclude_defaults=True).encode()
    assert SECRET.encode() not in expand_row(row)
    assert row.columns["payload_bytes"] == measure_payload_bytes(expected)
    assert row.columns["facts"] == [*extract_facts(expected), TRACED_RUN_FACT]
    assert row.columns["measures"] == compute_behaviour_metrics(expected)
    assert reduce_run(json.loads(sent)) == row


@pytest.mark.parametrize("request_form", REQUEST_FORMS)
def test_shared_form_gives_the_row_of_the_full_form(request_form):
    row = reduce_run(make_conversation(5, request_form=request_form))
    record = json.loads(row.body)
    values = [json.loads(value) for value in row.shared.values]
    record["steps"] = {"marker": row.shared.marker, "values": values, "items": record["steps"]}
    assert reduce_run(record) == row


@pytest.mark.parametrize(
    "options",
    [
        *({"message_form": name} for name in MESSAGE_FORMS),
        *({"request_form": name} for name in REQUEST_FORMS),
        {"agent_count": 2},
    ],
    ids=str,
)
def test_ten_times_the_turns_is_at_most_twelve_times_the_bytes(options):
    short_bytes, long_bytes = (count_row_bytes(make_conversation(count, **options)) for count in (20, 200))
    assert long_bytes <= 12 * short_bytes


@pytest.mark.parametrize("request_form", ["request", "indented"])
def test_only_system_prompts_and_tools_are_workflow_wide(request_form):
    shared = reduce_run(make_conversation(3, request_form=request_form)).shared
    for value, scope in zip(shared.values, shared.scopes, strict=True):
        assert (scope == "w") == (b"support agent" in value or b"tool_" in value), value


@pytest.mark.parametrize("is_parsed", [False, True])
def test_tool_result_is_stored_once(is_parsed):
    result = {"order": "#W2378156", "status": "delivered", "address": "592 Elm Avenue"}
    tool_step = {
        "name": "read",
        "kind": "tool",
        "output_payload": result if is_parsed else json.dumps(result),
    }
    model_step = make_model_step([{"role": "tool", "content": json.dumps(result)}])
    row = reduce_run(make_run("t", steps=[tool_step, model_step]))
    assert b"".join([row.body, *row.shared.values]).count(b"Elm Avenue") == 1


def test_batch_whose_rows_exceed_the_limit_is_rejected(api, tenant, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_EXPANDED_BYTES", 100_000)
    runs = [make_shared_run(["x" * 1_000], ["@shared:v0"] * 60, tenant) for _ in range(2)]
    assert api.admin.post("/api/ingest", json={"runs": runs}).status_code == 413
    assert api.post("/api/ingest", {"runs": runs[:1]})["accepted"] == 1


@pytest.mark.parametrize("field", ["input_payload", "output_payload", "metadata"])
def test_repeated_long_string_is_stored_at_most_twice(field):
    row = reduce_run(make_run("t", steps=[make_model_step(None) | {field: {"document": SYSTEM_PROMPT}}] * 9))
    assert b"".join([row.body, *row.shared.values]).count(SYSTEM_PROMPT.encode()) == 2
    assert expand_row(row).count(SYSTEM_PROMPT.encode()) == 9


def test_secret_is_masked_by_the_key_above_its_reference():
    row = reduce_run(make_shared_run(["hunter22"], {"password": "@shared:v0", "word": "@shared:v0"}))
    assert json.loads(expand_row(row))["steps"][0]["input_payload"] == {
        "password": "[masked]",
        "word": "hunter22",
    }


def test_repeated_message_is_parsed_once():
    record = parse_batch(json.dumps({"runs": [make_conversation(20)]}).encode())["runs"][0]
    first, *_, last = (step["input_payload"] for step in record["steps"])
    assert first["messages"][0] is last["messages"][0]
    assert first["tools"] is last["tools"]


def test_group_ends_when_its_shared_runs_have_expanded_past_the_limit():
    reference = "@shared:t" + ",".join(["0"] * (pipeline.MAX_EXPANDED_GROUP_BYTES // 2_000))
    runs = [make_shared_run(["x" * 1_000], reference) for _ in range(5)]
    assert [len(group) for group in pipeline._split_into_groups(runs, has_shared_form=True)] == [2, 2, 1]


@pytest.mark.parametrize(("extra_depth", "is_accepted"), [(0, True), (1, False)])
def test_nesting_limit_applies_to_histories_and_references(extra_depth, is_accepted):
    message = {
        "role": "user",
        "text": "x" * MIN_RECORD_BYTES,
        "a": make_nested_list(MAX_NESTING - 5 + extra_depth),
    }
    body = json.dumps({"runs": [make_run("t", steps=[make_model_step([message])])]}).encode()
    assert isinstance(parse_batch(body)["runs"][0], dict) == is_accepted
    shared_run = make_shared_run([message], ["@shared:v0"])
    if is_accepted:
        assert reduce_run(shared_run).shared
    else:
        with pytest.raises(ApiException, match="nested more than"):
            reduce_run(shared_run)


@pytest.mark.parametrize(
    "reference",
    ["", "v", "v2", "v1-0", "v-1", "v0,", "v0-1", "t0", "x0", "p0", "p0/b", "p1/a", "j0/a", "j0/role"],
)
def test_invalid_reference_is_rejected(reference):
    with pytest.raises(ApiException) as error:
        reduce_run(make_shared_run([{"role": "user", "a": 1}, "text"], f"@shared:{reference}"))
    assert error.value.status_code == 422


def test_routes_accept_the_shared_form_and_return_the_full_form(api, tenant, workflow_url):
    messages = [{"role": "user", "content": "@shared:v0"}, {"role": "assistant", "content": "Hello"}]
    payload = {"messages": ["@shared1:v0-1,0"], "note": "@shared:v1"}
    record = make_shared_run(messages, payload, tenant, marker="@shared1:")
    expected = {"messages": [*messages, messages[0]], "note": "@shared:v1"}

    assert api.post("/observe", record)["run_id"] == "run-0"

    assert api.get(f"{workflow_url}/runs/run-0")["run"]["steps"][0]["input_payload"] == expected
    full_record = record | {"steps": [make_model_step(expected)]}
    assert api.post("/api/ingest", {"runs": [record, full_record]})["duplicates"] == 2


def test_run_that_expands_past_the_limit_is_rejected_alone(api, tenant):
    reference = "@shared:t" + ",".join(["0"] * (MAX_EXPANDED_BYTES // 100_000))
    runs = [make_shared_run(["x" * 100_000], reference, tenant), make_run(tenant, 1)]
    response = api.post("/api/ingest", {"runs": runs})
    assert response["accepted"] == 1
    assert [(item["id"], item["code"]) for item in response["rejected"]] == [("run-0", "payload_too_large")]
