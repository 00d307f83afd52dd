"""Tests over every route, so that a new one cannot be left unprotected or undocumented."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from support import ROOT
from support.monitored_runs import make_monitor
from support.runs import make_run

ROLES = ("agent", "viewer", "auditor", "operator", "admin")
READERS, AUDITORS, OPERATORS, ADMINS = ROLES[1:], ROLES[2:], ROLES[3:], ROLES[4:]
EVALUATOR = {"name": "1", "prompt": "Was it solved?"}
SENDERS = ("agent", "admin")
# The first pattern that matches a route gives its allowed roles. An unmatched route fails the test.
ROLES_BY_ROUTE_PATTERN = [
    (r"GET /me|\w+ /sessions|GET W/guardrails/mode", ROLES),
    (r"POST /(api/ingest|observe|v1/traces|v1/logs|decisions)|POST W/guardrails/check", SENDERS),
    (r"POST /decisions/\S+/replays", ("agent", *OPERATORS)),
    (r"GET /tenants/\S+/export|POST W/guardrails/backtest", READERS),
    (r"(PUT|DELETE) W/runs/\S+/feedback", OPERATORS),
    (r"(PUT|DELETE) W/scores/\S+", OPERATORS),
    (r"\w+ /(keys|members|tenants|jobs)\b.*|DELETE W/runs/\S+", ADMINS),
    (r"\w+ /webhooks.*|POST /(demo/seed|approvals/.*)", OPERATORS),
    (r"GET /audit|POST /v1/observability/analyze|GET W/runs/\S+/observations", AUDITORS),
    (r"GET .*|POST W/monitors/preview", READERS),
    (r"\w+ W/monitors.*", OPERATORS),
    (r"\w+ W/(datasets|experiments).*", OPERATORS),
    (r"\w+ W/(evaluator|alert-explanations).*", OPERATORS),
    (r"(PUT|POST|DELETE) W/(guardrails|alerts|reference).*", OPERATORS),
]


@pytest.fixture(scope="module")
def routes(api):
    paths = api.get("/openapi.json")["paths"]
    all_routes = [(method.upper(), path, spec) for path in paths for method, spec in paths[path].items()]
    assert len(all_routes) > 50
    return [route for route in all_routes if route[1] != "/health"]


def get_status(client, method, path, tenant, with_tenant_parameter=True):
    url = re.sub(r"\{\w+\}", "1", path.replace("{tenant_id}", tenant))
    body = {} if method in ("POST", "PUT") else None
    if method == "PUT" and path.endswith("/feedback"):
        body = {"comment": "valid"}
    elif method == "PUT" and "/monitors/" in path:
        body = make_monitor()
    elif method == "PUT" and "/evaluators/" in path:
        body = EVALUATOR
    elif path.endswith("/judgments"):
        body = {"run": make_run(tenant)}
    elif method == "POST" and (key := path.rpartition("/")[2]) in ("cases", "results"):
        body = {key: []}
    return client.request(
        method, url, params={"tenant_id": tenant} if with_tenant_parameter else None, json=body
    ).status_code


def has_tenant_parameter(spec):
    return any((item["name"], item["in"]) == ("tenant_id", "query") for item in spec.get("parameters", ()))


def test_every_route_requires_authentication(create_api, routes):
    anonymous = create_api().create_client(None)
    assert {
        (method, path) for method, path, _ in routes if get_status(anonymous, method, path, "ours") != 401
    } == set()


@pytest.mark.parametrize("role", ROLES)
def test_role_may_use_exactly_its_routes_and_only_in_its_tenant(api, routes, tenant, role):
    client, failures = api.create_role_client(role, tenant), []
    for method, path, spec in routes:
        name = f"{method} {path.replace('/workflows/{tenant_id}/{workflow_id}', 'W')}"
        allowed_roles = next(
            (roles for pattern, roles in ROLES_BY_ROUTE_PATTERN if re.fullmatch(pattern, name)), None
        )
        own_status, other_status = (
            get_status(client, method, path, tenant, has_tenant_parameter(spec)),
            get_status(client, method, path, "theirs"),
        )
        if (
            allowed_roles is None
            or (own_status != 403) != (role in allowed_roles)
            or own_status >= 500
            or other_status != 403
        ):
            failures.append(f"{name}: {own_status} in its own tenant, {other_status} in another")
    assert not failures, "\n".join(failures)


def test_no_list_contains_another_tenants_data(create_api, routes):
    api = create_api()
    api.post("/demo/seed", {"tenant_id": "theirs", "workflow_id": "claims", "environment": "dev"})
    api.create_role_client("agent", "theirs").post(
        "/decisions", json={"run_id": "r", "context": {}, "chosen": {"action": "a"}}
    )
    api.post("/webhooks", {"tenant_id": "theirs", "url": api.url, "events": ["silence"]})
    api.put("/tenants/theirs/members/6f1c2a9e-0b7d-4c55-9a53-2f4f6f0c8e11")
    api.run_jobs()
    list_paths = [path for method, path, _ in routes if method == "GET" and "{" not in path]
    client = api.create_role_client("admin", "ours")
    assert len([path for path in list_paths if "theirs" in api.admin.get(path).text]) >= 7
    assert [path for path in list_paths if "theirs" in client.get(path).text] == []


def test_no_id_resolves_to_another_tenants_resource(create_api, routes):
    """Both tenants have a workflow `1`. Every other resource with the id 1 belongs to the tenant `theirs`."""
    api, guardrails = create_api(), "/workflows/theirs/1/guardrails"
    api.post("/demo/seed", {"tenant_id": "theirs", "workflow_id": "1"})
    api.put(f"{guardrails}/policy", {"mode": "block", "require_approval_actions": ["pay"]})
    api.post(f"{guardrails}/check", {"calls": [{"action": "pay"}]})
    tomorrow = (datetime.now(UTC) + timedelta(days=1)).isoformat()
    [rule] = api.get(f"{guardrails}/rules")["items"]
    api.post(f"{guardrails}/waivers", {"rule": rule["rule"], "reason": "r", "expires_at": tomorrow})
    api.post("/webhooks", {"tenant_id": "theirs", "url": api.url, "events": ["silence"]})
    api.post("/workflows/theirs/1/monitors", make_monitor())
    api.post("/workflows/theirs/1/evaluators", EVALUATOR)
    decision = {"tenant_id": "theirs", "decision_id": "1", "chosen": {"action": "a"}}
    api.post("/decisions", decision | {"alternatives": [{"action": "b"}]})
    api.ingest_runs([make_run("theirs", workflow_id="1", run_id="1"), make_run("ours", workflow_id="1")])
    client, leaks, resolved_parameters = api.create_role_client("admin", "ours"), [], set()
    api.post("/workflows/theirs/1/datasets/1/cases", {"cases": [{"case_id": "1"}]})
    api.post("/workflows/theirs/1/experiments", {"name": "1", "dataset": "1"})
    for method, path, spec in routes:
        if (method == "POST" and "/datasets/" in path) or "/scores/" in path:
            continue  # The name need not exist: it is created in the caller's own workflow.
        is_replay_upload = method == "POST" and path.endswith("/replays")
        if re.search(r"\{(?!tenant_id|workflow_id|user_id)", path) and not is_replay_upload:
            path = path.replace("{action}", "acknowledge")
            # Deleting a run that has not arrived is not an error.
            expected = 200 if method == "DELETE" and path.endswith("{run_id}") else 404
            if get_status(client, method, path, "ours", with_tenant_parameter=False) != expected:
                leaks.append(f"{method} {path}")
            if (
                method != "DELETE"
                and get_status(api.admin, method, path, "theirs", has_tenant_parameter(spec)) == 200
            ):
                resolved_parameters.add(re.findall(r"\{(\w+)\}", path)[-1])
    assert leaks == []
    assert resolved_parameters == {
        "run_id",
        "decision_id",
        "alert_id",
        "incident_id",
        "approval_id",
        "webhook_id",
        "name",
        "case_id",
        "monitor_id",
    }
    assert api.get("/workflows/theirs/1/runs/1")
    assert api.get(f"{guardrails}/waivers")["items"][0]["active"]


def test_every_route_is_documented(routes):
    docs = "".join(path.read_text("utf-8") for path in (ROOT / "docs").glob("*.md"))

    def normalize_paths(text):
        abbreviated = text.replace("/workflows/{tenant_id}/{workflow_id}", "W").replace("W/guardrails", "G")
        return re.sub(r"\{\w+\}", "{}", abbreviated)

    assert sorted({path for _, path, _ in routes if normalize_paths(path) not in normalize_paths(docs)}) == []
