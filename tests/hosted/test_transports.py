"""One contract for both database transports."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.responses import JSONResponse

from aether_ingest.api.routes.runs import LIST_RUNS
from aether_ingest.database import Operation
from aether_ingest.errors import ApiException
from aether_ingest.operations import NoArguments
from aether_stack.database.migrator import apply_migrations
from support import ROOT
from support.deployment import serve_app, start_deployment, wait_until
from support.runs import make_run
from support.supabase import find_free_port, start_data_api, start_pooler


@pytest.fixture(scope="module")
def pooler_api(postgres_17):
    database = postgres_17.create_database()
    with start_pooler(postgres_17, database) as url:
        apply_migrations(url)
        with start_deployment(url) as api:
            yield api


@pytest.fixture(scope="module")
def supabase_api(postgres_17, tmp_path_factory):
    admin_url = postgres_17.get_url(postgres_17.create_migrated_database(), "supabase_admin")
    with (
        start_data_api(admin_url, tmp_path_factory.mktemp("data_api")) as (url, key),
        start_deployment(None, supabase_url=url, supabase_key=key) as api,
    ):
        yield api


@pytest.fixture(params=["pooler_api", "supabase_api"])
def hosted_api(request):
    return request.getfixturevalue(request.param)


def test_payload_with_special_values_round_trips_exactly(hosted_api, tenant, workflow_url):
    payload = {"z": 2**64 + 1, "a": '\'; -- \\u0000 "請求" 🦆 %s $1', "nested": [None, 0.1, {"": "[]"}]}
    assert hosted_api.observe_run(make_run(tenant, input_payload=payload))["assessed"]
    assert list(hosted_api.get(f"{workflow_url}/runs/run-0")["run"]["input_payload"].items()) == list(
        payload.items()
    )


def test_database_error_keeps_its_status_code_and_message(hosted_api, tenant, workflow_url):
    hosted_api.observe_run(make_run(tenant))
    response = hosted_api.admin.get(f"{workflow_url}/runs/nope")
    assert (response.status_code, response.json()["detail"]) == (
        404,
        'run_id: this workflow has no run "nope"',
    )
    assert hosted_api.admin.get(f"{workflow_url}/history?cursor=x").status_code == 422
    assert response.json()["code"] == "not_found"
    with pytest.raises(ApiException, match="db migrate") as raised:
        hosted_api.db.execute(Operation[NoArguments, None]("from_a_later_release"), {})
    assert raised.value.code == "migration_required"


def test_results_are_not_truncated_at_1000_rows(hosted_api, tenant, workflow_url):
    hosted_api.ingest_runs([make_run(tenant, index) for index in range(1100)])
    arguments = {"tenant_id": tenant, "workflow_id": "support", "limit": 2000}
    assert len(hosted_api.db.execute(LIST_RUNS, arguments).items) == 1100
    first = hosted_api.get(f"{workflow_url}/history", limit=1000)
    assert (
        len(
            first["items"]
            + hosted_api.get(f"{workflow_url}/history", limit=1000, cursor=first["next"])["items"]
        )
        == 1100
    )


def test_concurrent_calls_each_commit_once_and_dry_runs_never_commit(hosted_api, tenant):
    with ThreadPoolExecutor(6) as pool:
        list(
            pool.map(
                lambda index: hosted_api.observe_run(make_run(tenant, index), dry_run=index % 2 == 1),
                range(24),
            )
        )
    # One call works for a limited time, and the other tests leave a backlog.
    wait_until(lambda: hosted_api.post("/jobs/run") == {"remaining": 0})
    assert hosted_api.get("/workflows", tenant_id=tenant)["items"][0]["runs"] == 12


def test_check_with_a_revoked_key_does_not_count_toward_a_limit(hosted_api, tenant, workflow_url):
    hosted_api.put(
        f"{workflow_url}/guardrails/policy", {"mode": "block", "limits": [{"action": "pay", "max_calls": 2}]}
    )
    key = hosted_api.create_key("agent", tenant)
    agent, path, body = (
        hosted_api.create_client(key),
        f"{workflow_url}/guardrails/check",
        {"calls": [{"action": "pay"}], "run_id": "r"},
    )
    assert agent.post(path, json=body).json()["verdict"] == "pass"
    hosted_api.admin.delete(f"/keys/{key[0]}")
    assert agent.post(path, json=body).status_code == 401
    assert [hosted_api.post(path, body)["verdict"] for _ in range(2)] == ["pass", "block"]


@pytest.mark.parametrize("transport", ["postgresql", "http"])
def test_unreachable_database_returns_503(transport):
    url = f"{transport}://127.0.0.1:{find_free_port()}"
    database_url, supabase_url = (url, None) if transport == "postgresql" else (None, url)
    with start_deployment(database_url, supabase_url=supabase_url, supabase_key="sb_secret_x") as api:
        response = api.admin.post("/api/ingest", json={"runs": []})
    assert (response.status_code, response.headers["retry-after"]) == (503, "5")


def test_key_rejected_by_supabase_is_named_in_the_error():
    gateway = JSONResponse({"message": "Invalid API key", "hint": "Check the key."}, 401)
    with (
        serve_app(gateway) as url,
        start_deployment(None, supabase_url=url, supabase_key="sb_secret_x") as api,
    ):
        response = api.admin.post("/api/ingest", json={"runs": []})
    assert response.status_code == 503
    assert response.json()["detail"].startswith("SUPABASE_SECRET_KEY: ")


def test_pandas_example_reads_more_than_1000_rows(supabase_api, tenant):
    supabase_api.ingest_runs([make_run(tenant, index) for index in range(1050)])
    settings = supabase_api.db.settings
    environment = os.environ | {"SUPABASE_URL": settings.supabase_url, "SUPABASE_KEY": settings.supabase_key}
    command = [sys.executable, ROOT / "examples" / "supabase_to_pandas.py", tenant, "support"]
    assert "1050 runs" in subprocess.check_output(command, env=environment, text=True)
