"""`aether_call` returns a code with each error and each rejected record."""

import json

import pytest

from aether_ingest.ingestion.pipeline import encode_rows
from aether_ingest.ingestion.rows import reduce_run
from support.runs import make_run


def call_operation(api, operation, document):
    [row] = api.execute_sql("select aether_call(%s, %s) as result", operation, document)
    return json.loads(row["result"])


def encode_runs(*runs):
    return encode_rows([reduce_run(run) for run in runs]).decode()


@pytest.mark.parametrize(
    ("operation", "document", "status", "code"),
    [
        ("unknown_operation", "{}", 503, "migration_required"),
        ("run", '{"run_id": "unknown"}', 404, "not_found"),
        ("history", '{"limit": 1, "cursor": "x"}', 422, "invalid_cursor"),
        ("export", '{"cursor": "x"}', 422, "invalid_cursor"),
        ("history", '{"limit": "x", "cursor": null}', 422, "invalid_request"),
        ("history", "not JSON", 422, "invalid_request"),
    ],
)
def test_error_has_a_status_and_a_code(api, operation, document, status, code):
    result = call_operation(api, operation, document)
    assert (result["refusal"][0], result["code"]) == (status, code)


def test_conflicting_run_has_a_code_and_identical_duplicate_has_none(api, tenant):
    run, conflicting_run = make_run(tenant), make_run(tenant, status="failed")
    assert call_operation(api, "store_runs", encode_runs(run)) == []
    rejections = call_operation(api, "store_runs", encode_runs(run, conflicting_run))
    assert {item["index"]: item["code"] for item in rejections} == {0: None, 1: "already_exists"}
    assert call_operation(api, "observe", encode_runs(conflicting_run))["code"] == "already_exists"


def test_deleted_run_has_the_code_record_deleted(api, tenant, workflow_url):
    run = make_run(tenant)
    api.ingest_runs([run])
    api.admin.delete(f"{workflow_url}/runs/{run['run_id']}")
    assert call_operation(api, "store_runs", encode_runs(run))["code"] == "record_deleted"
    assert [item["code"] for item in call_operation(api, "turn_away", encode_runs(run))] == ["record_deleted"]
