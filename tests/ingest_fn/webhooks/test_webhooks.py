import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from standardwebhooks import Webhook

from aether_ingest import operations
from aether_ingest.jobs import webhooks
from aether_ingest.webhooks import destinations
from support.webhooks import enqueue_events, make_deliveries_due


def test_message_is_signed_and_links_to_its_run(api, tenant, receiver, create_webhook):
    secret = create_webhook()["secret"]
    enqueue_events(api, tenant, "shift")
    api.run_jobs()
    [(headers, body)] = receiver.requests
    message = Webhook(secret).verify(body, headers)
    assert (message["type"], message["workflow_id"], message["count"]) == ("shift", "support", 1)
    assert message["events"][0]["url"].endswith("&workflow_id=support&run_id=run+1")


def test_events_are_routed_by_tenant_workflow_and_kind(api, tenant, receiver, create_webhook):
    create_webhook(workflow_id="billing", events=["silence"])
    enqueue_events(api, tenant, "silence")
    enqueue_events(api, f"not-{tenant}", "silence", workflow_id="billing")
    enqueue_events(api, tenant, "shift", workflow_id="billing")
    enqueue_events(api, tenant, "silence", "this one", workflow_id="billing")
    api.run_jobs()
    assert [event["summary"] for message in receiver.messages for event in message["events"]] == ["this one"]


def test_pending_events_are_coalesced_and_later_incidents_are_delayed(api, tenant, receiver, create_webhook):
    create_webhook()
    enqueue_events(api, tenant, "incident", event_count=300)
    api.run_jobs()
    for _ in range(2):
        enqueue_events(api, tenant, "incident")
        api.run_jobs()
    assert [(message["count"], len(message["events"])) for message in receiver.messages] == [(300, 10)]
    make_deliveries_due(api)
    api.run_jobs()
    assert receiver.messages[1]["count"] == 2


@pytest.mark.parametrize("status", [500, 302])
def test_failed_delivery_is_logged_and_retried_with_the_same_id(
    api, tenant, receiver, create_webhook, status
):
    deliveries_path = f"/webhooks/{create_webhook()['id']}/deliveries"
    receiver.status = status
    enqueue_events(api, tenant, "shift")
    api.run_jobs()
    api.run_jobs()
    assert [item["state"] for item in api.get(deliveries_path)["items"]] == ["pending"]
    receiver.status = 204
    make_deliveries_due(api)
    api.run_jobs()
    [delivery] = api.get(deliveries_path)["items"]
    assert (delivery["state"], [attempt["status"] for attempt in delivery["log"]]) == (
        "delivered",
        [status, 204],
    )
    assert len({headers["webhook-id"] for headers, _ in receiver.requests}) == 1


def test_message_claimed_by_a_crashed_worker_is_redelivered(api, tenant, receiver, create_webhook):
    create_webhook()
    enqueue_events(api, tenant, "shift")
    assert api.db.execute(operations.CLAIM_DELIVERIES, {})["items"]
    make_deliveries_due(api)
    api.run_jobs()
    assert len(receiver.messages) == 1


def test_messages_are_delivered_while_another_job_fails(create_api, tenant, receiver):
    api = create_api()
    api.post("/webhooks", {"tenant_id": tenant, "url": receiver.url})
    enqueue_events(api, tenant, "shift")
    api.execute_sql("drop function aether.api_assess_waiting")
    assert api.admin.post("/jobs/run").status_code == 503
    assert len(receiver.messages) == 1


def test_workflow_filter_delivers_only_its_approval_requests(api, tenant, receiver, create_webhook):
    create_webhook()
    enqueue_events(api, tenant, "shift")
    enqueue_events(api, tenant, "approval_request", workflow_id="billing")
    enqueue_events(api, tenant, "approval_request")
    webhooks.process_batch(api.db, tenant_id=tenant, workflow_id="support")
    assert [(message["type"], message["workflow_id"]) for message in receiver.messages] == [
        ("approval_request", "support")
    ]


def test_slow_response_times_out(monkeypatch):
    def send_slow_response(listener):
        with listener.accept()[0] as connection, suppress(OSError):
            for byte in b"HTTP/1.1 200 OK\r\nPadding: " + b"." * 600 + b"\r\n\r\n":
                connection.send(bytes([byte]))
                time.sleep(0.02)

    monkeypatch.setattr(destinations, "TIMEOUT_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(60)
        pool.submit(send_slow_response, listener)
        with pytest.raises(destinations.DestinationError, match=r"POST to 127\.0\.0\.1 failed: TimeoutError"):
            destinations.post_json(
                f"http://127.0.0.1:{listener.getsockname()[1]}", b"{}", {}, allow_private=True
            )


def test_agent_text_cannot_mention_a_slack_channel(api, tenant, receiver, create_webhook):
    create_webhook(format="slack")
    enqueue_events(
        api, tenant, "shift", "<!channel> @here <https://x.example|click>", workflow_id="<!everyone>"
    )
    api.run_jobs()
    [message] = receiver.messages
    assert "<!" not in json.dumps(message)
    assert {block["text"]["type"] for block in message["blocks"] if "text" in block} == {"plain_text"}
    assert "&lt;!channel&gt;" in message["blocks"][0]["text"]["text"]


def test_test_message_returns_its_outcome_and_lists_omit_secrets(api, tenant, receiver, create_webhook):
    webhook = create_webhook()
    assert api.post(f"/webhooks/{webhook['id']}/test")["state"] == "delivered"
    listed_text = str([api.get("/webhooks", tenant_id=tenant), api.get("/audit", tenant_id=tenant)])
    assert "127.0.0.1" in listed_text
    assert "s3cret" not in listed_text
    assert webhook["secret"] not in listed_text


def test_another_tenant_cannot_access_a_webhook(api, tenant, create_webhook):
    path, other_tenant_client = (
        f"/webhooks/{create_webhook()['id']}",
        api.create_role_client("operator", f"not-{tenant}"),
    )
    responses = [
        other_tenant_client.delete(path),
        other_tenant_client.post(f"{path}/test"),
        other_tenant_client.get(f"{path}/deliveries"),
    ]
    assert [response.status_code for response in responses] == [404] * 3


# The resolver is a stub, and these cases open no connection.
@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1", "0.0.0.0"),
        *("224.0.0.1", "::1", "fe80::1", "fd00::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"),
    ],
)
def test_host_with_any_private_address_is_rejected(monkeypatch, address):
    monkeypatch.setattr(destinations, "resolve_host", lambda host: ["93.184.216.34", address])
    with pytest.raises(destinations.DestinationError, match="not a public address"):
        destinations.resolve_allowed_addresses("hooks.example", allow_private=False)


def test_host_that_later_resolves_to_a_private_address_receives_nothing(
    create_api, tenant, receiver, monkeypatch
):
    api = create_api(allow_private_webhooks=False)
    webhook = {"tenant_id": tenant, "url": receiver.url.replace("127.0.0.1", "hooks.example")}
    monkeypatch.setattr(destinations, "resolve_host", lambda host: ["93.184.216.34"])
    created = api.post("/webhooks", webhook)
    monkeypatch.setattr(destinations, "resolve_host", lambda host: ["127.0.0.1"])
    assert "not a public address" in api.post(f"/webhooks/{created['id']}/test")["log"][0]["error"]
    assert api.admin.post("/webhooks", json=webhook).status_code == 422
    assert receiver.requests == []


def test_request_goes_to_the_validated_address_with_the_original_host_header(
    api, receiver, create_webhook, monkeypatch
):
    monkeypatch.setattr(destinations, "resolve_host", lambda host: ["127.0.0.1"])
    api.post(f"/webhooks/{create_webhook(url=receiver.url.replace('127.0.0.1', 'hooks.example'))['id']}/test")
    assert receiver.requests[0][0]["host"].startswith("hooks.example:")
