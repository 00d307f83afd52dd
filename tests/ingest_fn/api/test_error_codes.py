"""Every error response has a code, whichever layer raises it."""

import pytest

from aether import ApiError, Client
from aether.limits import MAX_BODY_BYTES
from aether.wire.error_codes import ErrorCode
from support import ROOT
from support.deployment import ADMIN
from support.runs import make_run


def get_error(response):
    assert response.json().keys() == {"detail", "code"}
    return response.status_code, response.json()["code"]


@pytest.mark.parametrize(
    ("method", "path", "body", "expected"),
    [
        ("GET", "/keys?limit=0", None, (422, "invalid_request")),
        ("POST", "/observe", b"{", (422, "invalid_request")),
        ("PATCH", "/keys", None, (405, "invalid_request")),
        ("GET", "/workflows/acme/support/runs/missing", None, (404, "not_found")),
        ("GET", "/workflows/acme/support/guardrails/suggestion", None, (409, "conflict")),
        pytest.param(
            "POST", "/observe", b" " * (MAX_BODY_BYTES + 1), (413, "payload_too_large"), id="too large"
        ),
    ],
)
def test_error_has_a_code(api, method, path, body, expected):
    assert get_error(api.admin.request(method, path, content=body)) == expected


def test_access_errors_have_codes(api, tenant):
    assert get_error(api.create_client(None).get("/me")) == (401, "unauthenticated")
    assert get_error(api.create_client(("unknown", "wrong")).get("/me")) == (401, "unauthenticated")
    assert get_error(api.create_role_client("agent", tenant).get("/keys")) == (403, "permission_denied")


@pytest.mark.parametrize("path", ["/keys", "/audit", "/decisions", "/tenants/acme/export"])
def test_invalid_cursor_error_names_the_parameter(api, path):
    response = api.admin.get(path, params={"cursor": "x"})
    assert response.json()["detail"].startswith("cursor: ")
    assert get_error(response) == (422, "invalid_cursor")


def test_stored_and_deleted_run_ids_have_their_own_codes(api, tenant, workflow_url):
    api.observe_run(make_run(tenant))
    assert get_error(api.admin.post("/observe", json=make_run(tenant, status="failed"))) == (
        409,
        "already_exists",
    )
    api.admin.delete(f"{workflow_url}/runs/run-0")
    assert get_error(api.admin.post("/observe", json=make_run(tenant))) == (422, "record_deleted")


def test_decision_conflict_is_detected_by_code_and_not_by_message(api, tenant):
    decision = {"tenant_id": tenant, "decision_id": "d1", "chosen": {"action": "a"}}
    api.post("/decisions", decision)
    conflict = api.admin.post("/decisions", json=decision | {"chosen": {"action": "b"}})
    assert get_error(conflict) == (409, "already_exists")
    assert get_error(api.admin.post("/decisions", json=decision | {"chosen": {}})) == (422, "invalid_request")


def test_client_exposes_the_code(api):
    with Client(api.url, *ADMIN) as client, pytest.raises(ApiError) as raised:
        client.get("/decisions/missing")
    assert (raised.value.status, raised.value.code) == (404, ErrorCode.NOT_FOUND)


def test_every_code_is_documented():
    documentation = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [code for code in ErrorCode if f"`{code}`" not in documentation] == []
