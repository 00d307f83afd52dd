"""Each message is stored once, and every reader gets the payloads as they were sent."""

import json
import uuid

import psycopg
import pytest

from aether_ingest.ingestion.pipeline import encode_rows
from aether_ingest.ingestion.rows import reduce_run
from support.chat_runs import (
    SYSTEM_MESSAGE,
    TOOLS,
    list_stored_values,
    make_chat_run,
    make_messages,
    read_stored_steps,
)
from support.runs import make_tool_step
from support.spans import format_trace_id, make_export_request, make_span, to_otlp_json

MESSAGES = make_messages(*(f"message {index} of the conversation" for index in range(8)))


def make_turn_runs(tenant, **fields):
    return [make_chat_run(tenant, turn, MESSAGES[: 2 * turn + 1], **fields) for turn in range(4)]


def ingest_batch(api, *runs):
    return api.post("/api/ingest", {"runs": runs})


def count_copies(api, tenant, *values):
    stored_values = list_stored_values(api, tenant)
    return [stored_values.count(value) for value in values]


@pytest.mark.parametrize(
    "batches", [[[0], [1], [2], [3]], [[3], [2], [1], [0]], [[2], [0, 3, 1]], [[0, 1, 2, 3]]]
)
def test_a_session_stores_each_message_once_in_any_order(api, tenant, batches):
    runs = make_turn_runs(tenant, session_id="chat")
    for batch in batches:
        ingest_batch(api, *(runs[turn] for turn in batch))
    assert count_copies(api, tenant, SYSTEM_MESSAGE, TOOLS, *MESSAGES[:7]) == [1] * 9
    assert read_stored_steps(api, tenant) == {run["run_id"]: run["steps"] for run in runs}


def test_sessions_share_only_the_prompt_and_tools_and_workflows_share_nothing(api, tenant):
    scopes = [{"session_id": "a"}, {"session_id": "b"}, {}, {}, {"session_id": "a", "workflow_id": "other"}]
    ingest_batch(api, *(make_chat_run(tenant, n, MESSAGES, **scope) for n, scope in enumerate(scopes)))
    assert count_copies(api, tenant, SYSTEM_MESSAGE, TOOLS, MESSAGES[0]) == [2, 2, 5]


def test_a_turns_question_and_answer_are_stored_only_as_messages(api, tenant):
    question, answer, follow_up = make_messages("Where is my order? " * 9, "It ships today. " * 9, "Thanks")
    first_run = make_chat_run(
        tenant,
        0,
        [question],
        session_id="chat",
        input_payload=question["content"],
        output_payload=answer["content"],
    )
    first_run["steps"][0]["output_payload"] = answer
    ingest_batch(api, first_run)
    ingest_batch(api, make_chat_run(tenant, 1, [question, answer, follow_up], session_id="chat"))
    [stored] = api.execute_sql(
        """select body::text, aether.read_run_body(workflow, run_id) as run
        from aether.runs join aether.workflows on id = workflow where tenant_id = %s and run_id = 'run-0'""",
        tenant,
    )
    assert question["content"] not in stored["body"] and answer["content"] not in stored["body"]
    assert count_copies(api, tenant, question, answer) == [1, 1]
    for name in ("input_payload", "output_payload", "steps"):
        assert stored["run"][name] == first_run[name]


def make_run_with_each_reference(tenant):
    order = {"order_id": "#W2378156", "note": 'a "quoted" \\ line\nand 退款 ' * 8}
    history = [
        *make_messages("yes", "Are you sure?", "yes", "@shared:v0"),
        {"role": "tool", "tool_call_id": "1", "content": json.dumps(order)},
    ]
    run = make_chat_run(
        tenant, 0, history[:1], history[:3], history, session_id="chat", agent_name="@shared:v0"
    )
    text_payload = json.dumps([SYSTEM_MESSAGE, *history], indent=1)
    run["steps"] += [
        {"step_id": "text", "name": "chat", "kind": "llm", "input_payload": text_payload},
        {"step_id": "object", "name": "find", "kind": "tool", "output_payload": order},
        {"step_id": "string", "name": "find", "kind": "tool", "output_payload": json.dumps(order)},
    ]
    return run


def test_every_reader_gets_the_payloads_as_they_were_sent(api, tenant, workflow_url):
    run = make_run_with_each_reference(tenant)
    ingest_batch(api, run)
    [stored] = api.execute_sql(
        """select body::text, marker, aether.read_run_content(workflow, run_id) as content
        from aether.runs join aether.workflows on id = workflow where tenant_id = %s""",
        tenant,
    )
    assert all(stored["marker"] + kind in stored["body"] for kind in "vtpj")
    step_rows = api.execute_sql(
        "select step from aether_steps where tenant_id = %s order by position", tenant
    )
    assert [row["step"] for row in step_rows] == read_stored_steps(api, tenant)["run-0"] == run["steps"]
    api_steps = api.get(f"{workflow_url}/runs/run-0")["run"]["steps"]
    assert [api_step | step for api_step, step in zip(api_steps, run["steps"], strict=True)] == api_steps
    assert api.get(f"/tenants/{tenant}/export", list="runs")["items"][0]["steps"] == run["steps"]
    assert ingest_batch(api, run, stored["content"])["duplicates"] == 2


def test_a_member_reads_expanded_steps_of_their_own_tenant_only(api, tenant):
    run, user_id = make_chat_run(tenant, 0, MESSAGES), str(uuid.uuid4())
    ingest_batch(api, run, make_chat_run(f"{tenant}-other", 0, MESSAGES))
    api.execute_sql("insert into aether.members (user_id, tenant_id) values (%s, %s)", user_id, tenant)
    with psycopg.connect(api.database_url) as connection:
        connection.execute("set local role authenticated")
        connection.execute(
            "select set_config('request.jwt.claims', %s, true)", [json.dumps({"sub": user_id})]
        )
        assert connection.execute("select step from aether_steps").fetchall() == [(run["steps"][0],)]
        assert connection.execute("select run -> 'steps' from aether_observations").fetchall() == [
            (run["steps"],)
        ]


@pytest.mark.parametrize(
    ("query", "reads_blocks"),
    [
        ("select name, model, latency_ms, cost_usd from aether_steps", False),
        ("select run_id, status from aether_observations", False),
        ("select step from aether_steps", True),
    ],
)
def test_only_a_payload_column_reads_message_blocks(api, query, reads_blocks):
    assert ("message_blocks" in str(api.execute_sql(f"explain {query}"))) == reads_blocks


def test_a_run_stored_with_full_payloads_is_a_duplicate_of_its_resend(api, tenant):
    run = make_chat_run(tenant, 0, MESSAGES[:1], MESSAGES, session_id="chat")
    row = reduce_run(run)
    row.body, row.shared = json.dumps(json.loads(row.body) | {"steps": run["steps"]}).encode(), None
    api.execute_sql("select public.aether_call('store_runs', %s)", encode_rows([row]).decode())
    assert ingest_batch(api, run)["duplicates"] == 1
    assert list_stored_values(api, tenant) == []
    assert read_stored_steps(api, tenant) == {"run-0": run["steps"]}


def test_a_rejected_run_and_a_dry_run_store_no_message(api, tenant):
    ingest_batch(api, make_chat_run(tenant, 0, MESSAGES[:3], session_id="chat"))
    different_run = make_chat_run(tenant, 0, [*MESSAGES[:2], *MESSAGES[4:7]], session_id="chat")
    next_run = make_chat_run(tenant, 1, MESSAGES[4:5], session_id="chat")
    [rejection] = ingest_batch(api, different_run, next_run)["rejected"]
    assert rejection["code"] == "already_exists"
    api.observe_run(make_chat_run(tenant, 2, MESSAGES, session_id="chat"), dry_run=True)
    assert count_copies(api, tenant, *MESSAGES) == [1, 1, 1, 0, 1, 0, 0, 0]
    assert read_stored_steps(api, tenant)["run-1"] == next_run["steps"]


def test_each_attempt_keeps_its_own_messages(api, tenant, workflow_url):
    runs = make_turn_runs(tenant, run_id="retried", session_id="chat")
    ingest_batch(api, runs[1])
    ingest_batch(api, runs[0], runs[3], runs[2])
    stored_steps = read_stored_steps(api, tenant)
    assert [stored_steps[attempt_id] for attempt_id in sorted(stored_steps)] == [
        runs[turn]["steps"] for turn in (3, 0, 1, 2)
    ]
    api.admin.delete(f"{workflow_url}/runs/retried").raise_for_status()
    assert list_stored_values(api, tenant) == []


def test_a_guardrail_reads_a_long_argument_of_a_run_with_references(api, tenant, workflow_url):
    rule = {"action": "send", "argument": "text", "matches": "(padding )+"}
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "warn", "argument_conditions": [rule]})
    for number, (suffix, expected_verdict) in enumerate([("", "pass"), ("refund", "warn")]):
        run = make_chat_run(tenant, number, MESSAGES)
        run["steps"].append(make_tool_step("send", text="padding " * 20 + suffix))
        assert api.observe_run(run)["guardrail_result"]["verdict"] == expected_verdict


def test_late_spans_extend_a_run_with_references(api, tenant):
    def export_span(number, parent, history):
        attributes = {"openinference.span.kind": "LLM", "input.value": json.dumps({"messages": history})}
        request = make_export_request(
            make_span(number, parent, attributes), resource={"aether.tenant_id": tenant}
        )
        api.post("/v1/traces", to_otlp_json(request))
        api.execute_sql("update aether.traces set due_at = now() where tenant_id = %s", tenant)
        api.run_jobs()
        return read_stored_steps(api, tenant)[format_trace_id(1)]

    export_span(1, None, [SYSTEM_MESSAGE, *MESSAGES[:1]])
    first_step = export_span(2, 1, [SYSTEM_MESSAGE, *MESSAGES[:3]])[-1]
    steps = export_span(3, 1, [SYSTEM_MESSAGE, *MESSAGES])
    assert first_step in steps
    assert all(message["content"] in json.dumps(steps[-1]) for message in MESSAGES)
    assert json.dumps(list_stored_values(api, tenant)).count(MESSAGES[1]["content"]) == 1
