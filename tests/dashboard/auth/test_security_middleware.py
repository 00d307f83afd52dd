import httpx
import pytest
from websockets import InvalidStatus
from websockets.sync.client import connect

from support.deployment import ADMIN


def test_cross_origin_sign_in_and_websocket_are_rejected(dashboard_url):
    other_origin, form = "http://127.0.0.1:1", dict(zip(("username", "password"), ADMIN, strict=True))
    assert (
        httpx.post(
            f"{dashboard_url}/ui/sign-in", data=form, headers={"Origin": other_origin}, timeout=90
        ).status_code
        == 403
    )
    websocket_url = f"{dashboard_url.replace('http', 'ws')}/_stcore/stream"
    with connect(websocket_url, origin=dashboard_url), pytest.raises(InvalidStatus, match="403"):
        connect(websocket_url, origin=other_origin)
