import gzip
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from aether.limits import MAX_BODY_BYTES, MAX_INFLATED_BYTES, MAX_STEPS
from support.runs import make_run, make_tool_step


def post_runs(api, *runs):
    return api.post("/api/ingest", {"runs": list(runs)})


def post_body(api, body, **headers):
    return api.admin.post("/api/ingest", content=body, headers=headers)


def test_run_is_unassessed_until_the_job_runs(api, tenant, workflow_url):
    assert post_runs(api, make_run(tenant)) == {"accepted": 1, "duplicates": 0, "rejected": []}
    assert api.get(f"{workflow_url}/runs/run-0")["assessment"]["assessed"] is False
    api.run_jobs()
    assert api.get(f"{workflow_url}/runs/run-0")["assessment"]["severity"] == "info"


def test_resent_run_is_a_duplicate_regardless_of_key_order(api, tenant, workflow_url):
    first = make_run(tenant, input_payload={"a": 1, "b": 2})
    assert post_runs(api, first, first) == {"accepted": 1, "duplicates": 1, "rejected": []}
    assert post_runs(api, first | {"input_payload": {"b": 2, "a": 1}})["duplicates"] == 1
    api.run_jobs()
    assert api.get("/workflows", tenant_id=tenant)["items"][0]["runs"] == 1


def test_same_id_with_a_different_body_is_rejected(api, tenant, workflow_url):
    response = post_runs(api, make_run(tenant), make_run(tenant, status="failed", environment="other"))
    assert response["accepted"] == 1
    [rejection] = response["rejected"]
    assert (rejection["id"], rejection["index"]) == ("run-0", 1)
    assert "different body" in rejection["reason"]
    assert rejection["code"] == "already_exists"
    assert api.get(f"{workflow_url}/runs/run-0")["run"]["status"] == "success"


def test_run_of_another_tenant_is_rejected_with_permission_denied(api, tenant):
    batch = {"runs": [make_run(tenant), make_run(f"not-{tenant}")]}
    with api.create_role_client("agent", tenant) as agent:
        [rejection] = agent.post("/api/ingest", json=batch).json()["rejected"]
    assert (rejection["index"], rejection["code"]) == (1, "permission_denied")


def test_concurrent_overlapping_batches_store_each_run_once(api, tenant):
    runs = [make_run(tenant, n, workflow_id=f"w{n % 3}") for n in range(60)]
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda step: post_runs(api, *runs[::step]), [1, -1] * 3))
    assert sum(response["accepted"] for response in responses) == 60
    assert sum(response["duplicates"] for response in responses) == 300
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: api.run_jobs(), range(4)))
    assert [item["runs"] for item in api.get("/workflows", tenant_id=tenant)["items"]] == [20, 20, 20]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"started_at": "yesterday"}, "started_at: "),
        ({"run_id": None}, "run_id: Field required"),
        ({"workflow_id": ".."}, "workflow_id: '..' cannot be a URL path segment"),
        ({"status": "great"}, "status: Input should be 'success'"),
        ({"steps": [{"name": "a"}, {"kind": "llm"}]}, "steps[1].name: Field required"),
        ({"steps": [{"name": "a"}] * (MAX_STEPS + 1)}, "steps: "),
        ({"input_payload": json.loads("[" * 120 + "]" * 120)}, "body: nested more than 100 deep"),
        ({"guardrail_polcy": {}}, "guardrail_polcy: unknown field"),
    ],
)
def test_invalid_record_is_rejected_and_the_rest_are_stored(api, tenant, overrides, reason):
    response = post_runs(
        api, make_run(tenant, 0), make_run(tenant, 1) | overrides, "text", make_run(tenant, 2)
    )
    assert response["accepted"] == 2
    assert [rejection["index"] for rejection in response["rejected"]] == [1, 2]
    assert response["rejected"][0]["reason"].startswith(reason)
    assert [rejection["code"] for rejection in response["rejected"]] == ["invalid_request"] * 2


@pytest.mark.parametrize(
    "timestamp",
    [
        "2026-04-01 00:00:00",
        "2026-04-01T09:00:00+09:00",
        "2026-03-31 19:00:00-0500",
        1775001600,
        "1775001600000",
        "2026-04-01 00:00:00+00",
        " 2026-04-01 02:00:00 +0200 ",
        "20260401T000000Z",
        "20260401",
    ],
)
def test_equivalent_encodings_of_a_run_are_duplicates(api, tenant, timestamp):
    post_runs(api, make_run(tenant, steps=[{"name": "plan", "kind": "llm"}]))
    steps = [{"name": "plan", "kind": "LLM", "function_calls": None}]
    body = json.dumps(
        {"runs": [make_run(tenant, started_at=timestamp, status="Success", steps=steps)]}, indent=1
    )
    response = post_body(api, b"\xef\xbb\xbf" + body.replace("\n", "\r\n").encode())
    assert response.json()["duplicates"] == 1


def test_ids_are_trimmed_and_unicode_normalized(api, tenant):
    api.ingest_runs(
        [make_run(tenant, workflow_id="caf\u00e9"), make_run(f" {tenant} ", 1, workflow_id="cafe\u0301")]
    )
    assert [workflow["runs"] for workflow in api.get("/workflows", tenant_id=tenant)["items"]] == [2]


def test_values_that_postgres_rejects_are_stored_with_a_marker(api, tenant, workflow_url):
    payload = {"a\x00b": "a\x00b", "half": "\ud83e", "pair": "🦆", "text": "\\u0000", "nan": float("nan")}
    payload |= {"big": 2**64 + 1, "inf": float("-inf")}
    run = make_run(tenant, input_payload=payload, steps=[make_tool_step("t\x00", **payload)])
    assert post_body(api, json.dumps({"runs": [run]})).json()["accepted"] == 1
    api.run_jobs()
    stored = api.get(f"{workflow_url}/runs/run-0")
    assert stored["assessment"]["assessed"]
    assert stored["run"]["input_payload"] == {
        "a␀b": "a␀b",
        "half": "�",
        "pair": "🦆",
        "text": "\\u0000",
        "nan": "NaN",
        "big": 2**64 + 1,
        "inf": "-Infinity",
    }


def test_secrets_are_masked_before_storage(api, tenant):
    post_runs(api, make_run(tenant, steps=[make_tool_step("sign_in", password="hunter2-hunter2")]))
    [stored] = api.execute_sql(
        "select r::text from aether.runs r join aether.workflows w on w.id = workflow where tenant_id = %s",
        tenant,
    )
    assert "sign_in" in stored["r"]
    assert "hunter2" not in stored["r"]


def test_unknown_fields_are_preserved(api, tenant, workflow_url):
    post_runs(api, make_run(tenant, region="eu", steps=[{"name": "a", "retries": 2}]))
    run = api.get(f"{workflow_url}/runs/run-0")["run"]
    assert (run["region"], run["steps"][0]["retries"]) == ("eu", 2)


def test_request_format_of_client_0_1_1_is_accepted(api, tenant):
    request = {"record": {"observation": {"run": make_run(tenant), "risk_score": 1}}}
    assert api.post("/api/ingest", request)["accepted"] == 1


@pytest.mark.parametrize("padding", [0, 3_000_000, 9_000_000])
def test_gzipped_batch_is_accepted(api, tenant, padding):
    body = gzip.compress(b" " * padding + json.dumps({"runs": [make_run(tenant)]}).encode())
    assert post_body(api, body, **{"content-encoding": "gzip"}).json()["accepted"] == 1


GZIP_BOMB = gzip.compress(b" " * (MAX_INFLATED_BYTES + 1), 1)


@pytest.mark.parametrize(
    ("body", "encoding", "status", "expected_detail"),
    [
        (b" " * (MAX_BODY_BYTES + 1), "identity", 413, "4,000,000 bytes"),
        (GZIP_BOMB, "gzip", 413, "inflated"),
        (GZIP_BOMB[:1000], "gzip", 500, "whole gzip stream"),
        (b"{} and so on", "gzip", 400, "gzip"),
        (b"{}", "br", 415, "gzip"),
        (b"[" * 100_000, "identity", 422, "nested"),
        (b'{"runs": [}', "identity", 422, "line 1 column 11"),
        (b'{"run": []}', "identity", 422, "run: unknown field"),
        (b'{"runs": [%s]}' % b",".join([b"0"] * 1001), "identity", 413, "1,000"),
    ],
    ids=[
        "too large",
        "gzip bomb",
        "truncated gzip",
        "not gzip",
        "brotli",
        "too deep",
        "invalid json",
        "unknown field",
        "too many records",
    ],
)
def test_invalid_or_oversized_body_is_rejected_with_the_cause(api, body, encoding, status, expected_detail):
    response = post_body(api, body, **{"content-encoding": encoding})
    assert response.status_code == status
    assert expected_detail in response.json()["detail"]


def test_large_batch_is_parsed_incrementally(api, tenant):
    runs = [make_run(tenant, n, output_payload=[[]] * 10_000) for n in range(40)]
    body = json.dumps({"runs": runs}, separators=(",", ":")).encode()
    post_runs(api, make_run(tenant, 40))  # Exclude lazy imports from the measurement.
    tracemalloc.start()
    accepted = post_body(api, body).json()["accepted"]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert accepted == 40
    assert peak_bytes < 10 * len(body)  # Parsing it all at once takes over 20 times its size.


@pytest.mark.parametrize("extra_lists", [{}, {"scores": None}])
@pytest.mark.parametrize("number", [1, float("nan")])
def test_too_deeply_nested_record_is_rejected_individually_with_nan_or_null_list(
    api, tenant, extra_lists, number
):
    runs = [make_run(tenant, 0, output_payload=number), json.loads("[" * 120 + "]" * 120)]
    response = post_body(api, json.dumps({"runs": runs} | extra_lists)).json()
    assert response["accepted"] == 1
    assert [rejection["reason"] for rejection in response["rejected"]] == ["body: nested more than 100 deep"]
    assert post_body(api, json.dumps({"runs": runs[:1]})).json()["duplicates"] == 1


def test_non_utf8_record_is_rejected_individually(api, tenant):
    runs = [make_run(tenant, 0), make_run(tenant, 1, output_payload="café")]
    response = post_body(api, json.dumps({"runs": runs}, ensure_ascii=False).encode("latin-1")).json()
    assert response["accepted"] == 1
    assert "invalid unicode" in response["rejected"][0]["reason"]


def test_gzip_bomb_is_rejected_with_bounded_memory(api):
    tracemalloc.start()
    status = post_body(api, GZIP_BOMB, **{"content-encoding": "gzip"}).status_code
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (status, peak_bytes < MAX_INFLATED_BYTES / 4) == (413, True)


def test_score_can_arrive_before_or_after_its_run(api, tenant, workflow_url):
    reference = {"tenant_id": tenant, "workflow_id": "support", "run_id": "run-0"}
    api.post("/api/ingest", {"scores": [reference | {"name": "helpful", "value": True}]})
    post_runs(api, make_run(tenant, scores={"helpful": 0, "tone": "curt", "reward": 0.5}))
    api.post("/api/ingest", {"scores": [reference | {"name": "tone", "value": "kind"}]})
    assert api.get(f"{workflow_url}/runs/run-0")["scores"] == {"helpful": 1, "tone": "kind", "reward": 0.5}


def test_open_runs_and_drop_reports_are_listed_on_their_workflow(api, tenant):
    drop_report = {
        "tenant_id": tenant,
        "workflow_id": "support",
        "loss_id": "l1",
        "reason": "spool_full",
        "count": 3,
    }
    for _ in range(2):
        api.post("/api/ingest", {"open_runs": [make_run(tenant, last_step="plan")], "losses": [drop_report]})
    [workflow] = api.get("/workflows", tenant_id=tenant)["items"]
    assert workflow["lost_records"] == {"spool_full": 3}
    assert [report["last_step"] for report in workflow["open_runs"]] == ["plan"]
    post_runs(api, make_run(tenant))
    assert api.get("/workflows", tenant_id=tenant)["items"][0]["open_runs"] == []
