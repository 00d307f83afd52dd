import pytest

import aether
from aether._transport import backoff, worker
from support.sdk import serve_mock_endpoint, strict_sdk


@pytest.fixture(autouse=True)
def _strict_sdk():
    with strict_sdk():
        yield


@pytest.fixture
def endpoint(monkeypatch, tmp_path):
    """A loopback endpoint that the SDK sends to, with a temporary data directory and short delays."""
    monkeypatch.setattr(worker, "WAKE_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(backoff, "INITIAL_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(backoff, "MAX_DELAY_SECONDS", 0.05)
    with serve_mock_endpoint() as endpoint:
        monkeypatch.setenv("AETHER_MONITORING_DASHBOARD_URL", endpoint.url)
        monkeypatch.setenv("AETHER_MONITORING_USERNAME", "agent")
        monkeypatch.setenv("AETHER_MONITORING_PASSWORD", "secret")
        monkeypatch.setenv("AETHER_DATA_DIR", str(tmp_path / "data"))
        yield endpoint


@pytest.fixture
def delivered_runs(endpoint):
    """A function that flushes the SDK and returns every run that `endpoint` has received."""

    def list_delivered_runs():
        assert aether.flush(60) == 0
        return endpoint.list_records()

    return list_delivered_runs


@pytest.fixture
def stored_run(api, configured, tenant):
    """A function that flushes the SDK to the real deployment and fetches the given run."""

    def fetch_run(run):
        assert aether.flush(60) == 0
        return api.get(f"/workflows/{tenant}/{run.workflow_id}/runs/{run.run_id}")["run"]

    return fetch_run
