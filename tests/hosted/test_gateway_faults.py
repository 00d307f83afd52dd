"""One record that Supabase's firewall refuses, or that always times out, affects no other record."""

import json
from contextlib import contextmanager

import pytest
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse

from support.deployment import serve_app, start_deployment
from support.runs import make_run
from support.spans import make_export_request, make_span, to_otlp_json

FIREWALL_RESPONSE = HTMLResponse("<html>Sorry, you have been blocked</html>", 403)
TIMEOUT_RESPONSE = JSONResponse(
    {
        "code": "57014",
        "message": "canceling statement due to statement timeout",
        "hint": None,
        "details": None,
    },
    500,
)


@contextmanager
def start_behind_gateway(api, get_fault):
    """A function whose Data API is a mock over `api`'s database. `get_fault(body)` may return a response."""

    async def gateway(scope, receive, send):
        if scope["type"] == "http":
            body = await Request(scope, receive).body()
            if not (response := get_fault(body)):
                call = json.loads(body)
                query = "select public.aether_call(%s, %s) as result"
                response = JSONResponse(api.execute_sql(query, call["operation"], call["args"])[0]["result"])
            await response(scope, receive, send)

    with (
        serve_app(gateway) as url,
        start_deployment(None, supabase_url=url, supabase_key="sb_secret_x") as hosted,
    ):
        yield hosted


def make_runs(tenant):
    return [make_run(tenant, index, input_payload="../etc" if index == 2 else "text") for index in range(6)]


def list_run_ids(api, workflow_url):
    return sorted(run["run_id"] for run in api.get(f"{workflow_url}/history")["items"])


def test_record_that_the_firewall_refuses_is_rejected_alone(api, tenant, workflow_url):
    with start_behind_gateway(api, lambda body: b"../" in body and FIREWALL_RESPONSE) as hosted:
        result = hosted.post("/api/ingest", {"runs": make_runs(tenant)})
    assert [(item["id"], item["code"]) for item in result["rejected"]] == [("run-2", "blocked_by_firewall")]
    assert list_run_ids(api, workflow_url) == ["run-0", "run-1", "run-3", "run-4", "run-5"]


def test_trace_that_the_firewall_refuses_is_rejected_alone(api, tenant):
    spans = [make_span(1, trace=1, name="../etc"), make_span(1, trace=2)]
    request = to_otlp_json(make_export_request(*spans, resource={"aether.tenant_id": tenant}))
    with start_behind_gateway(api, lambda body: b"../" in body and FIREWALL_RESPONSE) as hosted:
        assert hosted.post("/v1/traces", request)["partialSuccess"]["rejectedSpans"] == "1"
    assert len(api.get("/traces/pending", tenant_id=tenant)["items"]) == 1


def test_batch_that_the_firewall_refuses_for_its_size_is_stored_in_parts(api, tenant):
    runs = [make_run(tenant, index, input_payload=("x" * 99 + " ") * 200) for index in range(4)]
    with start_behind_gateway(api, lambda body: len(body) > 35_000 and FIREWALL_RESPONSE) as hosted:
        assert hosted.post("/api/ingest", {"runs": runs})["accepted"] == 4


def test_temporary_refusal_rejects_nothing(api, tenant):
    faults = [FIREWALL_RESPONSE]
    with start_behind_gateway(api, lambda body: b"store_runs" in body and faults and faults.pop()) as hosted:
        assert hosted.post("/api/ingest", {"runs": [make_run(tenant)]})["accepted"] == 1


def test_refusal_of_every_request_is_an_outage_and_does_not_blame_the_key(api, tenant):
    with start_behind_gateway(api, lambda body: FIREWALL_RESPONSE) as hosted:
        response = hosted.admin.post("/api/ingest", json={"runs": [make_run(tenant)]})
    assert response.status_code == 503
    assert response.json()["detail"].startswith("Supabase's firewall")


@pytest.mark.parametrize("fault", [TIMEOUT_RESPONSE, HTMLResponse("timeout", 504)])
def test_record_that_times_out_is_left_to_its_sender_and_the_others_are_stored(
    api, tenant, workflow_url, fault
):
    with start_behind_gateway(api, lambda body: b"../" in body and fault) as hosted:
        assert hosted.admin.post("/api/ingest", json={"runs": make_runs(tenant)}).status_code == 503
    assert list_run_ids(api, workflow_url) == ["run-0", "run-1", "run-3", "run-4", "run-5"]


def test_batch_that_times_out_for_its_size_is_stored_in_parts(api, tenant):
    runs = [make_run(tenant, index, input_payload=("x" * 99 + " ") * 200) for index in range(4)]
    with start_behind_gateway(api, lambda body: len(body) > 35_000 and TIMEOUT_RESPONSE) as hosted:
        assert hosted.post("/api/ingest", {"runs": runs})["accepted"] == 4
