"""A record that always fails delays and loses no other record."""

import pytest

import aether
from aether import settings
from aether._transport import retry_queue, worker
from support.deployment import wait_until
from support.sdk import list_spool_files, record_runs, run_script


def contains_run(batch, run_id):
    return any(run["run_id"] == run_id for run in batch.get("runs", []))


@pytest.fixture(params=["disk", "memory"])
def _spool_storage(request, endpoint, tmp_path):
    if request.param == "memory":
        (tmp_path / "data").write_text("not a directory")


@pytest.mark.usefixtures("_spool_storage")
@pytest.mark.parametrize("fault", [408, 502, (503, {"Retry-After": "5"}), 504])
def test_failing_record_is_kept_while_the_others_are_delivered(endpoint, fault):
    endpoint.fault = lambda batch: fault if contains_run(batch, "c") else None
    record_runs(*"abcde")
    assert wait_until(lambda: aether.flush(0.1) == 1)
    record_runs("f")
    wait_until(lambda: sorted(endpoint.list_run_ids()) == list("abdef"))
    endpoint.fault = lambda batch: None
    assert (aether.flush(60), aether.losses()) == (0, {})
    assert sorted(endpoint.list_run_ids()) == list("abcdef")


def test_new_record_does_not_wait_for_a_retry_that_hangs(endpoint):
    attempts = []

    def fail_twice_then_hang(batch):
        if not contains_run(batch, "a"):
            return None
        attempts.append(batch)
        return 504 if len(attempts) <= 2 else endpoint.released.wait() and None

    endpoint.fault = fail_twice_then_hang
    record_runs("a")
    wait_until(lambda: len(attempts) == 3)
    record_runs("b")
    wait_until(lambda: endpoint.list_run_ids() == ["b"])
    assert len(attempts) == 3


def test_batch_that_gets_no_response_is_split(endpoint):
    worker.get_worker(settings.load_settings()).get_client()._http.timeout = 0.5
    endpoint.fault = lambda batch: contains_run(batch, "b") and endpoint.released.wait() and 503
    record_runs(*"abc")
    wait_until(lambda: set(endpoint.list_run_ids()) == {"a", "c"})
    assert aether.losses() == {}


def test_record_that_hangs_does_not_block_short_lived_processes(endpoint):
    endpoint.fault = lambda batch: contains_run(batch, "hangs") and endpoint.released.wait() and 503
    script = """
        from aether._transport import worker
        worker.EXIT_IDLE_TIMEOUT_SECONDS = 1.5
        for run_id in os.environ["RUN_IDS"].split():
            with aether.run("support", "acme", run_id=run_id):
                pass
    """
    run_script(script, RUN_IDS="hangs a")
    wait_until(lambda: run_script(script, RUN_IDS="b") and set(endpoint.list_run_ids()) == {"a", "b"})


def test_transient_failure_preserves_the_order(endpoint, delivered_runs):
    faults = [503]
    endpoint.fault = lambda batch: faults and faults.pop()
    record_runs(*map(str, range(250)))
    assert [run["run_id"] for run in delivered_runs()] == list(map(str, range(250)))


def test_record_that_a_firewall_refuses_is_dropped_alone(endpoint, delivered_runs):
    endpoint.fault = lambda batch: 403 if contains_run(batch, "c") else None
    record_runs(*"abcde")
    assert [run["run_id"] for run in delivered_runs()] == list("abde")
    assert aether.losses() == {"rejected": 1}


def test_nothing_is_dropped_when_every_request_gets_403(endpoint):
    endpoint.fault = lambda batch: 403
    record_runs("a", "b")
    assert (aether.flush(60), aether.losses()) == (2, {})


def test_expired_record_is_dropped_and_counted(endpoint, monkeypatch):
    monkeypatch.setattr(retry_queue, "MAX_RETRY_AGE_SECONDS", 0)
    endpoint.fault = lambda batch: 500 if contains_run(batch, "a") else None
    record_runs("a", "b")
    assert aether.flush(60) == 0
    assert (endpoint.list_run_ids(), aether.losses()) == (["b"], {"rejected": 1})
    wait_until(lambda: not list_spool_files())
