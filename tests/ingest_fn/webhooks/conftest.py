import pytest

from support.deployment import serve_app
from support.webhooks import Receiver


@pytest.fixture
def receiver():
    app = Receiver()
    with serve_app(app) as app.url:
        yield app


@pytest.fixture
def create_webhook(api, tenant, receiver):
    yield lambda **fields: api.post(
        "/webhooks", {"tenant_id": tenant, "url": f"{receiver.url}/s3cret"} | fields
    )
    api.execute_sql("delete from aether.webhooks where tenant_id = %s", tenant)
