import pytest
from starlette.responses import JSONResponse

from aether.client import ApiError, Client
from aether_ingest.api.large_responses import LargeResponseMiddleware
from support.deployment import serve_app
from support.runs import make_run


def serve_large_documents(get_version):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await JSONResponse([str(get_version()) * 4_500_000])(scope, receive, send)

    return serve_app(LargeResponseMiddleware(app, is_serverless=True))


def test_range_selects_bytes_and_needs_credentials(api, tenant, workflow_url):
    api.observe_run(make_run(tenant))
    path = f"{workflow_url}/runs/run-0"
    body = api.admin.get(path).content
    part = api.admin.get(path, headers={"range": "bytes=5-9"})
    assert (part.status_code, part.content) == (206, body[5:10])
    assert part.headers["content-range"] == f"bytes 5-9/{len(body)}"
    assert api.admin.get(path, headers={"range": f"bytes={len(body)}-"}).status_code == 416
    assert api.admin.get(path, headers={"range": "lines=1-"}).content == body
    assert api.create_client(None).get(path, headers={"range": "bytes=0-"}).status_code == 401


def test_download_restarts_when_the_response_changes():
    versions = iter([1, 1, 2, 2, 2])
    with serve_large_documents(lambda: next(versions)) as url, Client(url) as client:
        assert client.get("/") == ["2" * 4_500_000]


def test_download_fails_when_the_response_always_changes():
    versions = iter(range(10))
    with (
        serve_large_documents(lambda: next(versions)) as url,
        Client(url) as client,
        pytest.raises(ApiError, match="changed"),
    ):
        client.get("/")
