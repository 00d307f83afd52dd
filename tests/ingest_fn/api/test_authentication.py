"""Keys, sessions and tenant scope."""

import gzip
import re
from hashlib import sha256

import pytest
from pydantic_core import to_json

from aether.wire.check import Check
from aether_ingest.errors import ApiException
from aether_ingest.ingestion.checks import reduce_check
from support.deployment import ADMIN, start_deployment
from support.runs import make_run

PAYMENT_CHECK = {"calls": [{"action": "pay", "arguments": {}}], "run_id": "open"}


def create_session_client(api, auth):
    client = api.create_client(None)
    client.headers["authorization"] = f"Bearer {api.create_client(auth).post('/sessions').json()['token']}"
    return client


def freeze_rate_limit_window(api):
    """Counters reset each minute; this prevents a reset during a test."""
    api.execute_sql("update aether.rate_counters set minute = now() + interval '1 hour'")


def test_non_ascii_admin_password_is_accepted(create_api):
    api = create_api(admin_password="пароль: ü")
    assert api.create_client(("admin", "пароль: ü")).get("/me").json()["role"] == "admin"


def test_key_password_is_returned_once_and_stored_as_a_hash(api, tenant):
    username, password = api.create_key("viewer", tenant)
    [key] = api.get("/keys", tenant_id=tenant)["items"]
    assert key["username"] == username
    assert not {"password", "secret_hash"} & set(key)
    assert password not in str(
        api.execute_sql("select * from aether.keys") + api.execute_sql("select * from aether.audit_log")
    )


def test_role_is_case_insensitive(api, tenant):
    assert api.create_role_client("Viewer", tenant).get("/me").json()["role"] == "viewer"


def test_agent_cannot_write_to_another_tenant(api, tenant):
    agent = api.create_role_client("agent", tenant)
    result = agent.post("/api/ingest", json={"runs": [make_run(tenant), make_run(f"not-{tenant}")]}).json()
    assert result["accepted"] == 1
    assert result["rejected"][0]["reason"].startswith("tenant_id: this key is for")
    assert result["rejected"][0]["code"] == "permission_denied"
    assert agent.post("/observe", json=make_run(f"not-{tenant}")).status_code == 403
    assert api.get("/workflows", tenant_id=f"not-{tenant}")["items"] == []


def test_tenant_admin_manages_only_that_tenants_keys(api, tenant):
    admin = api.create_role_client("admin", tenant)
    other_username, _ = api.create_key("agent", f"not-{tenant}")
    assert admin.post("/keys", json={"name": "k", "role": "admin"}).json()["tenant_id"] == tenant
    assert admin.post("/keys", json={"name": "k", "role": "agent", "tenant_id": "other"}).status_code == 403
    assert admin.delete(f"/keys/{other_username}").status_code == 404
    assert {key["tenant_id"] for key in admin.get("/keys").json()["items"]} == {tenant}


def test_revoking_a_key_ends_its_sessions_and_is_audited(api, tenant):
    key = api.create_key("viewer", tenant)
    client = create_session_client(api, key)
    assert client.get("/me").json()["role"] == "viewer"
    api.admin.delete(f"/keys/{key[0]}")
    assert (client.get("/me").status_code, api.create_client(key).get("/me").status_code) == (401, 401)
    entries = api.get("/audit", tenant_id=tenant)["items"]
    assert [(entry["action"], entry["actor"]) for entry in entries] == [
        ("key.revoke", "admin"),
        ("key.create", "admin"),
    ]


def test_session_ends_on_sign_out_or_expiry_and_cannot_extend_itself(create_api):
    api = create_api()
    signed_out, signed_in = create_session_client(api, ADMIN), create_session_client(api, ADMIN)
    signed_out.delete("/sessions")
    assert (signed_out.get("/me").status_code, signed_in.get("/me").status_code) == (401, 200)
    api.execute_sql("update aether.sessions set expires_at = now() + interval '1 hour'")
    signed_in.post("/sessions")
    assert len(api.execute_sql("select distinct expires_at from aether.sessions")) == 1
    api.execute_sql("update aether.sessions set expires_at = now()")
    assert signed_in.get("/me").status_code == 401


def test_failed_sign_ins_are_throttled_without_locking_out_keys_or_sessions(create_api):
    api = create_api()
    username, password = api.create_key("agent")
    session_client = create_session_client(api, ADMIN)
    for target_username in ("admin", username):
        client = api.create_client((target_username, "wrong"))
        assert client.get("/me").status_code == 401
        freeze_rate_limit_window(api)
        assert [client.get("/me").status_code for _ in range(20)] == [401] * 19 + [429]
    assert api.admin.get("/me").status_code == 429
    assert api.create_client((username, password)).get("/me").status_code == 200
    assert session_client.get("/me").status_code == 200


def test_failed_sign_ins_from_other_devices_do_not_lock_out_a_known_admin_device(create_api):
    api = create_api()
    viewer = api.create_key("viewer")

    def sign_in(auth, device, instance=api):
        return instance.create_client(auth).post("/sessions", headers={"Aether-Device": device}).status_code

    wrong_auth = ("admin", "wrong")
    assert [sign_in(ADMIN, "laptop"), sign_in(ADMIN, "stolen"), sign_in(viewer, "viewer's")] == [200] * 3
    assert [sign_in(wrong_auth, "unknown"), sign_in(wrong_auth, "stolen")] == [401] * 2
    freeze_rate_limit_window(api)
    assert [sign_in(wrong_auth, f"unknown {index}") for index in range(20)] == [401] * 19 + [429]
    assert [sign_in(wrong_auth, "stolen") for _ in range(20)] == [401] * 19 + [429]
    devices = ("laptop", "stolen", "viewer's", "unknown")
    assert [sign_in(ADMIN, device) for device in devices] == [200, 429, 429, 429]
    with start_deployment(api.database_url, admin_password="changed") as reconfigured:
        assert sign_in(("admin", "changed"), "laptop", reconfigured) == 429


def test_rate_limit_is_shared_across_function_instances(create_api):
    first = create_api(rate_limit=4)
    key = first.create_key("agent")
    with start_deployment(first.database_url, rate_limit=4) as second:
        first.create_client(key).get("/me")
        freeze_rate_limit_window(first)
        responses = [instance.create_client(key).get("/me") for instance in (second, first, second, first)]
    assert [response.status_code for response in responses] == [200, 200, 200, 429]
    assert responses[-1].headers["retry-after"]
    assert responses[-1].json()["code"] == "rate_limited"
    assert first.admin.get("/me").status_code == 200


def test_confirmed_check_remains_for_the_released_function(api, tenant, workflow_url):
    """That function authenticates a cached key in the same operation as the check."""
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "block", "max_step_count": 0})
    username, password = api.create_key("agent", tenant)
    credentials = {
        "username": username,
        "secret_hash": sha256(password.encode()).hexdigest(),
        "rate_limit": 9,
    }
    check = reduce_check(Check(**PAYMENT_CHECK)) | {"tenant_id": tenant, "workflow_id": "support"}
    document = to_json(check | {"unconfirmed": credentials})
    assert api.db.send_document("confirmed_check", document)["verdict"] == "block"
    api.admin.delete(f"/keys/{username}")
    with pytest.raises(ApiException) as raised:
        api.db.send_document("confirmed_check", document)
    assert raised.value.status_code == 401
    assert [incident["stopped_calls"] for incident in api.get("/incidents", tenant_id=tenant)["items"]] == [1]


@pytest.mark.parametrize(
    "policy",
    [
        {"limits": [{"action": "pay", "max_calls": 9}]},
        {"require_approval_actions": ["pay"]},
        {"max_step_count": 1},
    ],
)
def test_check_with_a_revoked_key_is_rejected_and_writes_nothing(create_api, tenant, workflow_url, policy):
    api = create_api()
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "block"} | policy)
    key = api.create_key("agent", tenant)
    agent = api.create_client(key)
    path, body = f"{workflow_url}/guardrails/check", PAYMENT_CHECK | {"step_count": 5}
    written_rows_sql = """select from aether.limit_usage union all select from aether.approvals
        union all select from aether.incidents"""
    agent.get("/me").raise_for_status()
    api.admin.delete(f"/keys/{key[0]}")
    assert [agent.post(path, json=body).status_code for _ in range(2)] == [401, 401]
    assert not api.execute_sql(written_rows_sql)
    api.post(path, body)
    assert api.execute_sql(written_rows_sql)


def test_check_enforces_the_keys_secret_role_tenant_and_rate_limit(create_api, tenant, workflow_url):
    api = create_api(rate_limit=6)
    key, viewer = api.create_key("agent", tenant), api.create_role_client("viewer", tenant)
    agent = api.create_client(key)

    def post_check(client, workflow_path=workflow_url):
        return client.post(f"{workflow_path}/guardrails/check", json=PAYMENT_CHECK).status_code

    assert [post_check(viewer), post_check(viewer), post_check(agent)] == [403, 403, 200]
    freeze_rate_limit_window(api)
    assert post_check(api.create_client((key[0], "wrong"))) == 401
    assert post_check(agent, "/workflows/other/support") == 403
    assert [post_check(agent) for _ in range(7)] == [200] * 4 + [429] * 3


def test_cross_site_post_is_rejected(api, tenant):
    response = api.admin.post("/observe", json=make_run(tenant), headers={"sec-fetch-site": "cross-site"})
    assert response.status_code == 403


def test_only_health_and_the_dashboard_redirect_need_no_credentials(api):
    anonymous = api.create_client(None)
    assert re.fullmatch(r"\d{14}", anonymous.get("/health").json()["schema_version"])
    assert anonymous.get("/?run_id=a%2Fb").headers["location"] == "https://aether.example/?run_id=a%2Fb"
    assert [anonymous.get(path).status_code for path in ("/docs", "/openapi.json")] == [401, 401]
    assert anonymous.get("/nowhere").json() == {"detail": "Not Found", "code": "not_found"}


def test_unauthenticated_request_body_is_not_read(api, monkeypatch):
    decompressed_bodies = []
    monkeypatch.setattr(
        "aether_ingest.api.middleware._decompress_body",
        lambda body, limits: decompressed_bodies.append(body) or b"{}",
    )
    request = {"content": gzip.compress(b"{}"), "headers": {"content-encoding": "gzip"}}
    assert (api.create_client(None).post("/keys", **request).status_code, len(decompressed_bodies)) == (
        401,
        0,
    )
    assert (api.admin.post("/keys", **request).status_code, len(decompressed_bodies)) == (422, 1)
