import random

import pytest

import aether
from aether import settings
from aether._transport import backoff, worker
from support.deployment import wait_until
from support.sdk import list_spool_files, record_runs


def test_runs_are_delivered_in_order_without_flush_and_their_files_are_deleted(endpoint):
    run_ids = [f"r{index}" for index in range(450)]
    record_runs(*run_ids)
    wait_until(lambda: len(endpoint.list_run_ids()) == len(run_ids) and not list_spool_files())
    assert endpoint.list_run_ids() == run_ids
    assert "gzip" in {headers["Content-Encoding"] for headers in endpoint.requests}


def test_recording_continues_while_endpoint_hangs(endpoint):
    endpoint.hang_until_released()
    record_runs("a")
    wait_until(lambda: endpoint.requests)
    record_runs("b", "c")
    assert aether.flush(0.05) == 3
    endpoint.released.set()
    assert aether.flush(60) == 0
    assert endpoint.list_run_ids() == ["a", "b", "c"]


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504])
def test_all_runs_are_delivered_after_outage(endpoint, status):
    endpoint.fault = lambda batch: status
    record_runs(*"abcdef")
    wait_until(lambda: len(endpoint.requests) > 5)
    endpoint.fault = lambda batch: None
    wait_until(lambda: len(endpoint.list_run_ids()) == 6)
    assert sorted(endpoint.list_run_ids()) == list("abcdef")
    assert aether.losses() == {}


def test_connection_error_keeps_run_and_warns_once(endpoint, caplog):
    endpoint.shutdown()
    endpoint.server_close()
    record_runs("a")
    wait_until(lambda: caplog.messages)
    assert aether.flush(0.2) == 1
    assert caplog.text.count("cannot deliver") == 1


def test_flush_and_finish_respect_retry_after(endpoint):
    endpoint.fault = lambda batch: (429, {"Retry-After": "120"})
    record_runs("a")
    wait_until(lambda: worker.get_worker(settings.load_settings()).backoff.is_rate_limited)
    aether.init("support")
    assert not aether.finish().assessed
    assert (aether.flush(0.2), len(endpoint.requests)) == (2, 1)


def test_record_that_causes_server_error_does_not_block_other_records(endpoint):
    endpoint.fault = lambda batch: 500 if any(run["run_id"] == "c" for run in batch.get("runs", [])) else None
    record_runs(*"abcdefgh")
    wait_until(lambda: len(endpoint.list_run_ids()) == 7)
    endpoint.fault = lambda batch: None
    assert aether.flush(60) == 0
    assert sorted(endpoint.list_run_ids()) == list("abcdefgh")


def test_oversized_batch_is_split(endpoint, delivered_runs):
    endpoint.fault = lambda batch: 413 if len(batch.get("runs", [])) > 2 else None
    record_runs(*"abcdefg")
    assert [run["run_id"] for run in delivered_runs()] == list("abcdefg")


def test_no_record_is_dropped_when_proxy_returns_400_for_every_request(endpoint, delivered_runs):
    endpoint.fault = lambda batch: 400
    record_runs("a", "b")
    assert aether.flush(60) == 2
    endpoint.fault = lambda batch: None
    assert len(delivered_runs()) == 2


def test_wrong_password_is_logged_without_retry_or_data_loss(
    api, configured, tenant, workflow_url, monkeypatch, caplog
):
    monkeypatch.setenv("AETHER_MONITORING_PASSWORD", "wrong")
    record_runs("a", tenant=tenant)
    assert aether.flush(1_000_000) == 1
    assert "aether-observer doctor" in caplog.text
    monkeypatch.setenv("AETHER_MONITORING_PASSWORD", configured["AETHER_MONITORING_PASSWORD"])
    aether.flush(60)
    assert [run["run_id"] for run in api.get(f"{workflow_url}/history")["items"]] == ["a"]
    assert aether.flush(60) == 0


def test_unauthorized_delivery_is_retried_only_after_new_record(endpoint, monkeypatch):
    monkeypatch.setattr(backoff, "PERMANENT_ERROR_DELAY_SECONDS", 0)
    wakeups = []
    worker.get_worker(settings.load_settings()).add_periodic_callback(lambda _: wakeups.append(1))
    endpoint.fault = lambda batch: 401
    record_runs("a")
    wait_until(lambda: endpoint.requests)
    wakeups.clear()
    wait_until(lambda: len(wakeups) > 10)
    assert len(endpoint.requests) == 1
    endpoint.fault = lambda batch: None
    record_runs("b")
    wait_until(lambda: endpoint.list_run_ids() == ["a", "b"])


def test_rejected_record_is_dropped_alone_and_reported_to_server(
    api, configured, tenant, workflow_url, caplog
):
    record_runs("a", "bad\nid", "b", tenant=tenant)
    assert aether.flush(60) == 0
    assert {run["run_id"] for run in api.get(f"{workflow_url}/history")["items"]} == {"a", "b"}
    assert "run_id: must not contain control characters" in caplog.text
    assert aether.losses() == {"rejected": 1}
    assert api.get("/workflows", tenant_id=tenant)["items"][0]["lost_records"] == {"rejected": 1}


def test_delivery_does_not_change_global_random_state(endpoint):
    endpoint.fault = lambda batch: 503
    state = random.getstate()
    record_runs("a")
    wait_until(lambda: len(endpoint.requests) > 2)
    assert random.getstate() == state
