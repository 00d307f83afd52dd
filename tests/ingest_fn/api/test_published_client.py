import pytest

import aether


@pytest.mark.usefixtures("configured")
def test_rejected_run_is_an_http_error_because_client_0_1_1_reads_only_the_status(tenant):
    run = {"tenant_id": tenant, "workflow_id": "support", "run_id": "r1"}
    with aether.Client() as client, pytest.raises(aether.ApiError, match="started_at") as raised:
        client.post("/api/ingest", {"record": {"observation": {"run": run}}})
    assert raised.value.status == 422
