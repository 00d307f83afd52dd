import gzip
import json
import subprocess

import pytest

from aether.client import ApiError, Client
from aether_stack.cli import upload
from aether_stack.cli.main import main
from support.runs import make_run, make_tool_step
from support.stack import COMMAND

pytestmark = pytest.mark.usefixtures("configured")


@pytest.fixture
def write_records(tmp_path):
    def write_records(*records, name="runs.jsonl"):
        lines = [record if isinstance(record, str) else json.dumps(record) for record in records]
        (tmp_path / name).write_text("\n".join(lines))
        return str(tmp_path / name)

    return write_records


@pytest.fixture
def request_bodies(monkeypatch):
    """The body of each POST request."""
    recorded_bodies, send_request = [], Client.request

    def record_request(client, method, path, body=None, **options):
        if method == "POST":
            recorded_bodies.append(body)
        return send_request(client, method, path, body, **options)

    monkeypatch.setattr(Client, "request", record_request)
    return recorded_bodies


def list_assessed_run_ids(api, workflow_url):
    return sorted(run["run_id"] for run in api.get(f"{workflow_url}/history")["items"] if run["assessed"])


def test_runs_are_stored_and_assessed_idempotently(api, workflow_url, tenant, write_records, capsys):
    path = write_records(*(make_run(tenant, n) for n in range(12)))
    assert main(["observe", path]) == main(["observe", path]) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("12 stored, 0 already there, 0 refused. 12 assessed")
    assert second.startswith("0 stored, 12 already there")
    assert len(list_assessed_run_ids(api, workflow_url)) == 12


def test_runs_of_all_files_are_sent_oldest_first_in_bounded_batches(
    tenant, write_records, request_bodies, monkeypatch
):
    monkeypatch.setattr(upload, "MAX_BATCH_RECORDS", 2)
    earliest = make_run(tenant, 0, started_at="2026-04-01 09:00:00+09:00")
    first_path = write_records(make_run(tenant, 2), earliest, name="one")
    assert (
        main(["observe", first_path, write_records(make_run(tenant, 1, started_at="2026-04-01T00:10:00"))])
        == 0
    )
    assert [[run["run_id"] for run in json.loads(body)["runs"]] for body in request_bodies] == [
        ["run-0", "run-1"],
        ["run-2"],
    ]


def test_gzip_on_standard_input_is_read(api, workflow_url, tenant):
    content = gzip.compress(json.dumps([make_run(tenant)]).encode())
    subprocess.run([*COMMAND, "observe", "-"], input=content, check=True)
    assert list_assessed_run_ids(api, workflow_url) == ["run-0"]


def test_invalid_records_are_reported_and_valid_ones_stored(api, workflow_url, tenant, write_records, capsys):
    template = json.dumps(make_run(tenant, 3, metadata={"password": "x", "deep": "*"}))
    path = write_records(
        make_run(tenant, 0),
        "{oops",
        make_run(tenant, 1, steps=[{"name": "a", "kind": "lmm"}]),
        make_run(tenant, 2, started_at="yesterday"),
        template.replace('"*"', "[" * 300 + "]" * 300),
        template.replace('"*"', "[" * 700 + "]" * 700),  # exceeds the recursion limit of masking
        make_run(tenant, 4),
    )
    assert main(["observe", path, "absent.json", write_records(name="empty.json")]) == 1
    errors = capsys.readouterr().err
    assert f"{path}, line 2: not valid JSON" in errors
    assert f"{path}, line 3 (run-1): steps[0].kind: " in errors
    assert f"{path}, line 4 (run-2): started_at: " in errors
    assert f"{path}, line 5" in errors
    assert f"{path}, line 6" in errors
    assert "absent.json: No such file or directory" in errors
    assert "empty.json: there are no runs in it" in errors
    assert list_assessed_run_ids(api, workflow_url) == ["run-0", "run-4"]


def test_timestamp_formats_and_enum_case_are_normalized(api, workflow_url, tenant, write_records):
    timestamps = (
        "2026-04-12 07:58:00",
        "2026-04-12 09:58:00+02:00",
        "2026-04-12 07:58:00+00",
        "20260412T075800Z",
    )
    fields = {"status": "Success", "finished_at": None, "steps": [{"name": "plan", "kind": "LLM"}]}
    path = write_records(
        *(make_run(tenant, n, started_at=timestamp, **fields) for n, timestamp in enumerate(timestamps))
    )
    assert main(["observe", path]) == 0
    actual = [(run["started_at"], run["status"]) for run in api.get(f"{workflow_url}/history")["items"]]
    assert actual == [("2026-04-12T07:58:00+00:00", "success")] * len(timestamps)


def test_record_without_an_id_is_located_by_column_or_batch_index(tenant, write_records, capsys):
    first = json.dumps(make_run(tenant))
    path = write_records(f"[{first}, {{}}]", {"runs": [make_run(tenant, 1), {}]})
    assert main(["observe", path]) == 1
    errors = capsys.readouterr().err
    assert f"{path}, line 1, column {len(first) + 4}: workflow_id: " in errors
    assert f"{path}, line 2, runs[1]: workflow_id: " in errors


def test_secrets_are_masked_before_upload_and_edge_case_values_are_stored(
    api, workflow_url, tenant, write_records, request_bodies
):
    payload = {"password": "hunter2", "big": 2**64 + 1, "nan": float("nan"), "text": "a\0\ud83e"}
    assert main(["observe", write_records(make_run(tenant, input_payload=payload))]) == 0
    assert b"hunter2" not in request_bodies[0]
    assert api.get(f"{workflow_url}/runs/run-0")["run"]["input_payload"] == {
        "password": "[masked]",
        "big": 2**64 + 1,
        "nan": "NaN",
        "text": "a\u2400\ufffd",
    }


def test_shapes_only_mode_applies_to_files(
    api, workflow_url, tenant, write_records, request_bodies, monkeypatch
):
    monkeypatch.setenv("AETHER_MONITORING_CONTENT", "shapes")
    run = make_run(
        tenant, input_payload={"question": "confidential"}, steps=[make_tool_step("find", who="confidential")]
    )
    assert main(["observe", write_records(run)]) == 0
    assert b"confidential" not in request_bodies[0]
    (step,) = api.get(f"{workflow_url}/runs/run-0")["run"]["steps"]
    assert (step["tool_name"], list(step["function_calls"][0]["arguments"])) == ("find", ["who"])


@pytest.mark.parametrize("content", ["full", "shapes"])
def test_scores_and_decisions_of_a_batch_are_uploaded_after_its_runs(
    api, workflow_url, tenant, write_records, request_bodies, monkeypatch, content
):
    monkeypatch.setenv("AETHER_MONITORING_CONTENT", content)
    ids = {"tenant_id": tenant, "workflow_id": "support", "run_id": "run-0"}
    path = write_records(
        {"decisions": [ids | {"decision_id": "d", "chosen": "refund", "context": "confidential"}]},
        {"runs": [make_run(tenant)], "scores": [ids | {"name": "stars", "value": 4}]},
    )
    assert main(["observe", path]) == 0
    assert [list(json.loads(body)) for body in request_bodies] == [["runs"], ["scores"], ["decisions"]]
    assert (b"confidential" in request_bodies[2]) == (content == "full")
    run_detail = api.get(f"{workflow_url}/runs/run-0")
    assert (run_detail["scores"], run_detail["decisions"][0]["chosen"]) == (
        {"stars": 4},
        {"action": "refund"},
    )


def test_json_output_contains_counts_assessments_and_rejection_locations(tenant, write_records, capsys):
    path = write_records(make_run(None), "[1]")
    assert main(["observe", path, "--tenant", tenant, "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["accepted"], report["assessments"][0]["run_id"]) == (1, "run-0")
    assert [(rejection["file"], rejection["line"]) for rejection in report["rejected"]] == [(path, 2)]


def test_upload_is_retried_after_429_and_503(api, workflow_url, tenant, write_records, monkeypatch):
    errors = [ApiError(503, "unavailable", 0.01), ApiError(429, "rate limited", 0.01)]
    send_request = Client.request

    def fail_first_posts(client, method, *args, **options):
        if method == "POST" and errors:
            raise errors.pop()
        return send_request(client, method, *args, **options)

    monkeypatch.setattr(Client, "request", fail_first_posts)
    assert main(["observe", write_records(make_run(tenant))]) == 0
    assert list_assessed_run_ids(api, workflow_url) == ["run-0"]


def test_otlp_adapter_joins_a_trace_across_files_and_skips_an_invalid_document(
    api, workflow_url, tenant, write_records, capsys
):
    def make_otlp_request(**span):
        span |= {"traceId": "ab" * 16, "startTimeUnixNano": str(10**18), "endTimeUnixNano": str(10**18 + 9)}
        resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "support"}}]}
        return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": [span]}]}]}

    child_path = write_records(
        make_otlp_request(name="child", spanId="02" * 8, parentSpanId="01" * 8),
        {"resourceSpans": 7},
        name="a",
    )
    root_path = write_records(make_otlp_request(name="root", spanId="01" * 8))
    assert main(["observe", "--adapter", "otlp", child_path, root_path]) == 1
    assert f"{child_path}, line 2: " in capsys.readouterr().err
    (run,) = api.get(f"{workflow_url}/history")["items"]
    assert not run["incomplete"]
    assert run["step_count"] >= 1


def test_unknown_adapter_error_lists_the_supported_adapters(capsys):
    assert main(["observe", "--adapter", "zipkin", "absent.json"]) == 1
    assert "native, otlp" in capsys.readouterr().err
