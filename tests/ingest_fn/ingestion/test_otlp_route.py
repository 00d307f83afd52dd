import base64
import gzip
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from urllib.parse import quote

import pytest
from google.rpc.status_pb2 import Status

from aether_ingest import operations
from aether_ingest.ingestion import pipeline
from aether_ingest.jobs import traces
from support.otlp_client import PROTOBUF_HEADERS, OtlpClient
from support.runs import make_run
from support.spans import (
    format_trace_id,
    make_chat_span,
    make_export_request,
    make_span,
    make_tool_span,
    to_otlp_json,
)

SECRET = "sk-" + "aB3dE6gH9jK2mN5pQ8sT1vW4"


@pytest.fixture
def otlp(api, tenant):
    client = OtlpClient(api, tenant)
    with client.agent:
        yield client


EXPORTER_SCRIPT = """
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
tracer = provider.get_tracer("test")
with tracer.start_as_current_span("agent"):
    tracer.start_span("refund", attributes={"gen_ai.tool.name": "refund"}).end()
"""


def test_standard_exporter_needs_only_environment_variables(api, otlp, tenant):
    credentials = base64.b64encode(":".join(api.create_key("agent")).encode()).decode()
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": api.url,
        "OTEL_EXPORTER_OTLP_HEADERS": f"Authorization={quote(f'Basic {credentials}')}",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_SERVICE_NAME": "support",
        "OTEL_RESOURCE_ATTRIBUTES": f"aether.tenant_id={tenant}",
    }
    subprocess.run([sys.executable, "-c", EXPORTER_SCRIPT], env=os.environ | variables, check=True)
    otlp.run_jobs_after(10)
    (item,) = otlp.list_runs()
    stored = otlp.get_run(int(item["run_id"], 16))
    assert [step.get("tool_name") for step in stored["run"]["steps"]] == [None, "refund"]
    assert stored["assessment"]["assessed"]


def test_json_request_gets_a_json_response(otlp):
    response = otlp.agent.post("/v1/traces", json=to_otlp_json(make_export_request(make_span(1))))
    assert (response.json(), response.headers["content-type"]) == ({}, "application/json")
    assert otlp.agent.post("/v1/traces", json={}).json() == {}
    assert [trace["span_count"] for trace in otlp.list_pending_traces()] == [1]


def test_trace_is_assessed_ten_seconds_after_its_last_new_span(otlp):
    otlp.export_spans(make_span(1))
    otlp.advance_clock(9)
    otlp.export_spans(make_span(2, 1))
    otlp.run_jobs_after(2)
    assert otlp.list_runs() == []
    otlp.run_jobs_after(8)
    assert otlp.get_run()["assessment"]["assessed"]
    assert not otlp.get_run()["run"].get("incomplete")
    assert otlp.select_rows("traces") == otlp.select_rows("trace_parts") == []


def test_trace_without_root_waits_ten_minutes_and_is_incomplete_until_the_root_arrives(otlp):
    otlp.export_spans(make_chat_span(2, 1))
    otlp.run_jobs_after(540)
    assert otlp.list_runs() == []
    otlp.run_jobs_after(60)
    assert otlp.get_run()["run"]["incomplete"]
    otlp.export_spans(make_span(1, status={"code": 2, "message": "gave up"}))
    otlp.run_jobs_after(10)
    run = otlp.get_run()["run"]
    assert (run.get("incomplete", False), run["status"], len(run["steps"])) == (False, "failed", 2)
    assert [(row["incomplete"], row["status"]) for row in otlp.select_rows("runs")] == [(False, "failed")]


def test_trace_with_remote_parent_waits_one_minute_and_is_complete(otlp):
    otlp.export_spans(make_span(2, 1, flags=0x300))
    otlp.run_jobs_after(20)
    assert otlp.list_runs() == []
    otlp.run_jobs_after(40)
    assert not otlp.get_run()["run"].get("incomplete")


def test_run_is_independent_of_request_order(otlp):
    for trace, order in enumerate(permutations(range(3)), 1):
        spans = [
            make_span(1, trace=trace),
            make_chat_span(2, 1, trace=trace),
            make_tool_span(3, 2, "refund", trace=trace),
        ]
        for index in order:
            otlp.export_spans(spans[index])
    otlp.run_jobs_after(10)
    steps = [otlp.get_run(trace)["run"]["steps"] for trace in range(1, 7)]
    assert len(otlp.list_runs()) == 6
    assert len(steps[0]) == 3
    assert all(item == steps[0] for item in steps)


def test_multi_service_trace_is_one_run_in_the_root_workflow(otlp):
    otlp.export_spans(make_span(2, 1, flags=0x300), resource={"service.name": "billing"})
    otlp.export_spans(make_span(1))
    otlp.run_jobs_after(10)
    otlp.export_spans(make_span(3, 2), resource={"service.name": "billing"})
    otlp.run_jobs_after(0)
    assert (len(otlp.get_run()["run"]["steps"]), otlp.list_runs("billing")) == (3, [])


def test_retries_are_idempotent_and_do_not_reset_the_idle_timeout(otlp):
    spans = [make_span(1), make_chat_span(2, 1)]
    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(lambda _: otlp.export_spans(*spans).rejected_spans, range(4)))
    otlp.advance_clock(10)
    otlp.export_spans(*spans)
    assert [trace["span_count"] for trace in otlp.list_pending_traces()] == [2]
    otlp.run_jobs_after(0)
    stored = otlp.select_rows("runs")
    otlp.export_spans(spans[1])
    otlp.run_jobs_after(0)
    assert otlp.select_rows("runs") == stored
    assert (stored[0]["input_tokens"], otlp.list_pending_traces()) == (10, [])


def test_parent_that_aggregates_child_tokens_is_not_counted(otlp):
    otlp.export_spans(make_chat_span(1, None, 30), make_chat_span(2, 1, 10), make_chat_span(3, 1, 20))
    otlp.run_jobs_after(10)
    assert otlp.select_rows("runs")[0]["input_tokens"] == 30


def test_late_span_updates_the_run_and_rollups_but_not_the_baseline(otlp):
    otlp.export_spans(make_span(1), make_chat_span(2, 1))
    otlp.run_jobs_after(10)
    baseline, (before,) = otlp.select_rows("baselines"), otlp.select_rows("runs")
    otlp.export_spans(make_chat_span(3, 1, start=3600), make_tool_span(4, 1, "refund", start=3601))
    otlp.run_jobs_after(0)
    (after,) = otlp.select_rows("runs")
    assert [step.get("kind") for step in otlp.get_run()["run"]["steps"]] == ["other", "llm", "llm", "tool"]
    assert (otlp.select_rows("baselines"), after["facts"]) == (baseline, before["facts"])
    assert {(row["runs"], row["tokens"]) for row in otlp.select_rows("rollups")} == {(1, 30)}


def test_late_span_is_evaluated_against_pinned_rules(api, otlp, workflow_url):
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "block", "blocked_functions": ["refund"]})
    otlp.export_spans(make_span(1))
    otlp.run_jobs_after(10)
    assert api.get(f"{workflow_url}/guardrails/incidents")["items"] == []
    for late_span in (make_tool_span(2, 1, "refund", start=3600), make_span(3, 1, start=3700)):
        otlp.export_spans(late_span)
        otlp.run_jobs_after(0)
        assert [
            incident["run_id"] for incident in api.get(f"{workflow_url}/guardrails/incidents")["items"]
        ] == [format_trace_id(1)]


def test_late_call_counts_toward_limits_with_earlier_calls(api, otlp, workflow_url):
    api.put(
        f"{workflow_url}/guardrails/policy",
        {"limits": [{"action": "refund", "argument": "amount", "max_sum": 100}]},
    )
    otlp.export_spans(make_span(1))
    for number, expected_incident_count in ((2, 0), (3, 0), (4, 1)):
        otlp.export_spans(make_tool_span(number, 1, "refund", '{"amount": 40}'))
        otlp.run_jobs_after(10)
        assert len(api.get(f"{workflow_url}/guardrails/incidents")["items"]) == expected_incident_count


def test_secrets_are_masked_before_staging(otlp):
    attributes = {"http.request.header.authorization": ["hunter2"], "input.value": f"use {SECRET}"}
    call = make_tool_span(2, 1, "login", '{"password": "hunter2"}', status={"code": 2, "message": SECRET})
    otlp.export_spans(
        make_span(1, None, attributes | {"llm.token_count.prompt": "7"}),
        call,
        resource={"api_key": "hunter2"},
    )
    staged = str(otlp.select_rows("trace_parts"))
    otlp.run_jobs_after(10)
    for text in (staged, str(otlp.select_rows("runs"))):
        assert "login" in text
        assert "hunter2" not in text
        assert SECRET not in text
    assert otlp.get_run()["run"]["steps"][0]["input_tokens"] == 7


def test_values_that_postgres_rejects_are_stored_with_markers(otlp):
    nested_json = "[" * 199 + "]" * 199
    attributes = {"a\x00": "b\x00", "nan": float("nan"), "big": 2**53 + 1, "output.value": nested_json}
    otlp.export_spans(
        make_span(1, None, attributes), make_tool_span(2, 1, "t", r'{"text": "\u0000\ud83e", "n": NaN}')
    )
    otlp.run_jobs_after(10)
    root, tool = otlp.get_run()["run"]["steps"]
    assert root["metadata"] == {"a␀": "b␀", "nan": "NaN", "big": 2**53 + 1}
    assert "[truncated] nested" in str(root["output_payload"])
    assert tool["function_calls"][0]["arguments"] == {"text": "␀\ufffd", "n": "NaN"}


def test_oversized_values_are_truncated_with_their_original_size(otlp):
    attributes = {"input.value": '{"image": "%s"}' % ("QUJD" * 5000), "output.value": "word " * 4_000_000}
    body = gzip.compress(make_export_request(make_span(1, None, attributes)).SerializeToString(), 1)
    otlp.agent.post("/v1/traces", content=body, headers=PROTOBUF_HEADERS | {"content-encoding": "gzip"})
    otlp.run_jobs_after(10)
    run = otlp.get_run()["run"]
    assert run["input_payload"]["image"].endswith("[truncated] 20000 characters in all")
    assert run["output_payload"].endswith("[truncated] 20000000 characters in all")


def test_future_timestamp_does_not_delay_the_trace(otlp):
    otlp.export_spans(make_span(1, start=400 * 365 * 86_400, seconds=-5))
    otlp.run_jobs_after(10)
    assert otlp.get_run()["assessment"]["assessed"]


def test_invalid_span_is_rejected_individually(otlp):
    invalid_span = make_span(2, 1)
    invalid_span.span_id = b"short"
    partial_success = otlp.export_spans(make_span(1), invalid_span)
    assert (partial_success.rejected_spans, partial_success.error_message[:16]) == (1, "spans[1]: spanId")
    assert [trace["span_count"] for trace in otlp.list_pending_traces()] == [1]


def test_invalid_workflow_id_is_rejected_with_the_attribute_name(otlp):
    partial_success = otlp.export_spans(make_span(1), resource={"aether.workflow_id": "w" * 300})
    assert (partial_success.rejected_spans, partial_success.error_message[:19]) == (1, "aether.workflow_id:")


def test_key_can_export_only_for_its_tenant(otlp):
    document = to_otlp_json(make_export_request(make_span(1), resource={"aether.tenant_id": "other"}))
    assert otlp.agent.post("/v1/traces", json=document).status_code == 403
    document["resourceSpans"] += to_otlp_json(make_export_request(make_span(1, trace=2)))["resourceSpans"]
    assert otlp.agent.post("/v1/traces", json=document).json()["partialSuccess"]["rejectedSpans"] == "1"
    assert [trace["trace_id"] for trace in otlp.list_pending_traces()] == [format_trace_id(2)]


def test_same_trace_id_in_two_tenants_produces_separate_runs(api, otlp, tenant):
    other_client = OtlpClient(api, f"{tenant}-b")
    otlp.export_spans(make_span(1))
    otlp.run_jobs_after(10)
    other_client.export_spans(make_span(2))
    other_client.run_jobs_after(10)
    assert [len(item.get_run()["run"]["steps"]) for item in (otlp, other_client)] == [1, 1]


@pytest.mark.parametrize(
    ("content", "headers", "status"),
    [
        (b"\xff\xff", PROTOBUF_HEADERS, 400),
        (b'{"runs": []}', {"content-type": "application/json"}, 400),
        (b"", {"content-type": "application/grpc"}, 415),
        (gzip.compress(bytes(33_000_000), 1), PROTOBUF_HEADERS | {"content-encoding": "gzip"}, 413),
    ],
    ids=["invalid protobuf", "not otlp", "grpc", "too large"],
)
def test_invalid_request_is_rejected(otlp, content, headers, status):
    assert otlp.agent.post("/v1/traces", content=content, headers=headers).status_code == status


def test_error_response_is_a_status_message_in_the_request_encoding(otlp):
    protobuf = {"Content-Type": "application/x-protobuf"}
    response = otlp.agent.post("/v1/traces", content=b"not protobuf", headers=protobuf)
    assert response.headers["content-type"] == "application/x-protobuf"
    assert "not a protobuf" in Status.FromString(response.content).message
    response = otlp.agent.post("/v1/traces", content=b"", headers=protobuf, auth=("agent", "wrong"))
    assert (response.status_code, "www-authenticate" in response.headers) == (401, True)
    assert Status.FromString(response.content).message
    error = otlp.agent.post("/v1/traces", json=[]).json()
    assert "resourceSpans" in error["message"]
    assert error["code"] == "invalid_request"


def test_spans_over_the_trace_limit_are_rejected_and_the_rest_staged(otlp):
    otlp.export_spans(make_span(1))
    partial_success = otlp.export_spans(*(make_span(n, 1) for n in range(2, 10_002)), make_span(1, trace=2))
    assert partial_success.rejected_spans == 10_000
    assert "more than 10000 spans" in partial_success.error_message
    assert [trace["span_count"] for trace in otlp.list_pending_traces()] == [1, 1]


def test_database_outage_returns_a_retryable_status(create_api):
    api = create_api()
    api.execute_sql("drop table aether.trace_parts")
    response = api.admin.post("/v1/traces", json=to_otlp_json(make_export_request(make_span(1))))
    assert (response.status_code, "retry-after" in response.headers) == (503, True)


def test_assembly_error_marks_the_trace_as_failed_and_others_are_stored(api, otlp, monkeypatch):
    assemble_run = traces.assemble_run

    def assemble_or_raise(tenant_id, parts, stored):
        return 1 / 0 if parts[0]["trace_id"] == format_trace_id(1) else assemble_run(tenant_id, parts, stored)

    otlp.export_spans(make_span(1), make_span(1, trace=2))
    with monkeypatch.context() as patched:
        patched.setattr(traces, "assemble_run", assemble_or_raise)
        otlp.run_jobs_after(10)
    assert [item["run_id"] for item in otlp.list_runs()] == [format_trace_id(2)]
    assert [trace["error"] for trace in otlp.list_pending_traces()] == [
        "assembling failed with ZeroDivisionError"
    ]
    api.db.execute(operations.RETRY_FAILED_TRACES, {"tenant_id": otlp.tenant})
    api.run_jobs()
    assert (len(otlp.list_runs()), otlp.list_pending_traces()) == (2, [])


def send_sdk_run(otlp, run_id="run-1", **fields):
    """The run has one model call, which `make_chat_span(2, ...)` also describes."""
    step = {"name": "chat", "kind": "llm", "model": "gpt-4o", "input_tokens": 10, "output_tokens": 5}
    otlp.api.observe_run(make_run(otlp.tenant, run_id=run_id, steps=[step], **fields))


def assert_only_run(otlp, step_names, input_tokens, run_id="run-1"):
    (summary,) = otlp.list_runs()
    assert (summary["run_id"], summary["input_tokens"]) == (run_id, input_tokens)
    run = otlp.api.get(f"/workflows/{otlp.tenant}/support/runs/{run_id}")["run"]
    assert [step["name"] for step in run["steps"]] == step_names
    assert otlp.list_pending_traces() == []


def test_spans_join_an_sdk_run_whose_id_is_their_trace_id(otlp):
    send_sdk_run(otlp, format_trace_id(1))
    otlp.export_spans(make_chat_span(1, None, 20))
    otlp.run_jobs_after(10)
    assert_only_run(otlp, ["chat", "span 1"], 30, format_trace_id(1))


@pytest.mark.parametrize("order", list(permutations(["run", "spans", "jobs"])), ids="-".join)
def test_spans_join_the_sdk_run_that_lists_their_trace_in_any_order(otlp, order):
    spans = [make_span(1), make_chat_span(2, 1), make_chat_span(3, 1, 20)]
    actions = {
        "run": lambda: send_sdk_run(otlp, trace_ids=[format_trace_id(1)]),
        "spans": lambda: otlp.export_spans(*spans),
        "jobs": lambda: otlp.run_jobs_after(10),
    }
    for name in (*order, "jobs", "spans", "jobs"):
        actions[name]()
    assert_only_run(otlp, ["chat", "span 1", "span 3"], 30)


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [{"name": "chat", "kind": "llm", "model": "gpt-4o", "input_tokens": 10, "output_tokens": 5}],
        [{"name": "chat", "kind": "llm", "step_id": f"{1:016x}", "status": "cancelled"}],
    ],
    ids=["no_steps", "other_call", "cancelled_call"],
)
def test_sdk_run_that_is_resent_after_spans_joined_it_is_a_duplicate(api, otlp, steps):
    run = make_run(otlp.tenant, run_id="run-1", steps=steps, trace_ids=[format_trace_id(1)])
    api.observe_run(run)
    otlp.export_spans(make_chat_span(1, None, 20), make_tool_span(2, 1, "refund"))
    otlp.run_jobs_after(10)
    changed_runs = [run | {"user_id": "other"}, run | {"steps": [*steps, {"name": "other"}]}]
    if steps:
        changed_runs += [run | {"steps": []}, run | {"steps": [steps[0] | {"status": "failed"}]}]

    assert api.post("/api/ingest", {"runs": [run]}) == {"accepted": 0, "duplicates": 1, "rejected": []}
    rejections = api.post("/api/ingest", {"runs": changed_runs})["rejected"]
    assert [rejection["code"] for rejection in rejections] == ["already_exists"] * len(changed_runs)
    has_own_call = any("input_tokens" in step for step in steps)
    assert_only_run(otlp, ["chat"] * has_own_call + ["span 1", "span 2"], 20 + 10 * has_own_call)


def test_traces_of_one_sdk_run_that_are_assembled_together_all_join_it(otlp):
    send_sdk_run(otlp, trace_ids=[format_trace_id(number) for number in (1, 2, 3)])
    otlp.export_spans(*(make_chat_span(number, None, 20, trace=number, name="call") for number in (1, 2, 3)))
    otlp.run_jobs_after(10)
    assert_only_run(otlp, ["chat", "call", "call", "call"], 70)


def test_trace_with_a_recorded_span_waits_for_its_sdk_run(otlp):
    otlp.export_spans(make_tool_span(1, None, "refund"), make_span(2, 1, {"aether.recorded": True}))
    otlp.run_jobs_after(600)
    assert (otlp.list_runs(), len(otlp.list_pending_traces())) == ([], 1)
    send_sdk_run(otlp, trace_ids=[format_trace_id(1)])
    otlp.run_jobs_after(10)
    assert_only_run(otlp, ["chat", "span 1"], 10)


def test_spans_do_not_join_the_run_of_another_tenant(api, otlp, tenant):
    api.observe_run(make_run(f"{tenant}-other", run_id=format_trace_id(1), trace_ids=[format_trace_id(1)]))
    otlp.export_spans(make_chat_span(1, None))
    otlp.run_jobs_after(10)
    assert_only_run(otlp, ["span 1"], 10, format_trace_id(1))


def claim_traces(otlp):
    return [
        trace
        for trace in otlp.api.db.execute(operations.CLAIM_TRACES, {})["items"]
        if trace["tenant_id"] == otlp.tenant
    ]


def test_worker_with_an_expired_lease_does_not_overwrite_the_run(api, otlp):
    otlp.export_spans(make_span(1))
    otlp.advance_clock(10)
    stalled_traces = claim_traces(otlp)
    otlp.export_spans(make_span(2, 1))
    otlp.run_jobs_after(10)
    assert otlp.list_runs() == []
    otlp.run_jobs_after(60)
    assert pipeline.store_records(api.db, None, stalled_traces, traces.TRACES).rejected == []
    assert len(otlp.get_run()["run"]["steps"]) == 2


def test_batch_can_mix_new_runs_late_spans_and_expired_leases(api, otlp):
    otlp.export_spans(make_span(1, trace=2))
    otlp.run_jobs_after(10)
    otlp.export_spans(
        make_span(1, trace=4), make_span(1, trace=3), make_span(2, 1, trace=2), make_span(1, trace=1)
    )
    otlp.advance_clock(10)
    claimed = claim_traces(otlp)
    api.execute_sql(
        "update aether.traces set lease = null where run_id = %s and tenant_id = %s",
        format_trace_id(3),
        otlp.tenant,
    )
    assert pipeline.store_records(api.db, None, claimed, traces.TRACES).rejected == []
    steps = {run["run_id"]: run["step_count"] for run in otlp.select_rows("runs")}
    assert steps == {format_trace_id(1): 1, format_trace_id(2): 2, format_trace_id(4): 1}
    assert [part["run_id"] for part in otlp.select_rows("trace_parts")] == [format_trace_id(3)]


def test_span_that_arrives_during_assembly_is_not_lost(api, otlp):
    otlp.export_spans(make_span(1))
    otlp.advance_clock(10)
    claimed = claim_traces(otlp)
    otlp.export_spans(make_tool_span(2, 1, "refund"))
    pipeline.store_records(api.db, None, claimed, traces.TRACES)
    traces.process_batch(api.db)
    (run,) = otlp.select_rows("runs")
    assert (run["step_count"], "tool\t\trefund" in run["facts"]) == (2, True)


def test_trace_is_marked_as_failed_after_five_expired_leases(otlp):
    otlp.export_spans(make_span(1))
    for _ in range(6):
        otlp.advance_clock(60)
        claim_traces(otlp)
    assert otlp.list_pending_traces()[0]["error"] == "not stored after 5 attempts"


def test_concurrent_exporters_and_workers_lose_no_spans(api, otlp):
    def export_and_process(number):
        otlp.export_spans(
            *(make_span(number, 1 if number > 1 else None, trace=trace) for trace in range(1, 21))
        )
        api.execute_sql(
            "update aether.traces set due_at = now() where ctid in"
            " (select ctid from aether.traces where tenant_id = %s for update skip locked)",
            otlp.tenant,
        )
        traces.process_batch(api.db)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(export_and_process, range(1, 13)))
    otlp.run_jobs_after(600)
    assert [(run["step_count"], run["incomplete"]) for run in otlp.select_rows("runs")] == [(12, False)] * 20
    assert otlp.select_rows("trace_parts") == []


def test_observe_assesses_a_trace_synchronously(otlp):
    document = to_otlp_json(make_export_request(make_span(1), make_chat_span(2, 1)))
    assert otlp.agent.post("/observe?adapter=otlp", json=document).json()["assessed"]
    otlp.export_spans(make_span(3, 1))
    otlp.run_jobs_after(0)
    assert len(otlp.get_run()["run"]["steps"]) == 3
