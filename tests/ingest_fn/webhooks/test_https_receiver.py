import asyncio

import pytest
from standardwebhooks import Webhook
from starlette.requests import Request
from starlette.responses import Response

from aether_ingest.webhooks import destinations
from support.deployment import serve_app
from support.tls import create_certificate, start_https_proxy


class Receiver:
    def __init__(self):
        self.requests, self.delay_seconds = [], 0

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            request = Request(scope, receive)
            self.requests.append((dict(request.headers), await request.body()))
            await asyncio.sleep(self.delay_seconds)
            await Response()(scope, receive, send)


@pytest.fixture
def receiver(tmp_path, monkeypatch):
    """An HTTPS receiver whose certificate, for `localhost`, the function trusts."""
    app, paths = Receiver(), create_certificate(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(paths[0]))
    with serve_app(app) as url, start_https_proxy(url, *paths) as app.url:
        yield app


def test_signed_message_reaches_a_receiver_that_takes_four_seconds(api, tenant, receiver):
    receiver.delay_seconds = 4
    webhook = api.post("/webhooks", {"tenant_id": tenant, "url": f"{receiver.url}/hook"})
    api.post(f"/webhooks/{webhook['id']}/test")
    [(headers, body)] = receiver.requests
    assert Webhook(webhook["secret"]).verify(body, headers)["type"] == "test"
    assert f"https://{headers['host']}" == receiver.url
    assert [item["state"] for item in api.get(f"/webhooks/{webhook['id']}/deliveries")["items"]] == [
        "delivered"
    ]


@pytest.mark.parametrize("fault", ["untrusted certificate", "wrong host name"])
def test_nothing_is_sent_to_a_receiver_with_an_invalid_certificate(receiver, monkeypatch, fault):
    url = receiver.url
    if fault == "untrusted certificate":
        monkeypatch.delenv("SSL_CERT_FILE")
    else:
        url = url.replace("localhost", "127.0.0.1")
    with pytest.raises(destinations.DestinationError, match="ConnectError"):
        destinations.post_json(url, b"{}", {}, allow_private=True)
    assert receiver.requests == []
