"""Durability, isolation and size limits of the spool."""

import signal
import stat
import subprocess
import sys

import aether
from aether._transport import spool
from support.deployment import wait_until
from support.sdk import list_spool_files, record_runs, run_script, serve_mock_endpoint


def test_finished_runs_survive_sigkill(endpoint):
    endpoint.fault = lambda batch: 503
    process_result = run_script("""
        for n in range(400):
            with aether.run("support", run_id=n): aether.log_step("plan")
        os.kill(os.getpid(), 9)
    """)
    assert process_result.returncode == -signal.SIGKILL
    endpoint.fault = lambda batch: None
    assert aether.flush(60) == 0
    assert endpoint.list_run_ids() == [str(index) for index in range(400)]


def test_run_survives_sigkill_during_assessment_request(endpoint):
    endpoint.hang_until_released()
    source = "import aether; aether.init('support', run_id='a'); aether.finish(timeout=100)"
    with subprocess.Popen([sys.executable, "-c", source]) as process:
        wait_until(lambda: endpoint.requests)
        process.kill()
    endpoint.released.set()
    assert aether.flush(60) == 0
    assert endpoint.list_run_ids() == ["a"]


def test_spooled_run_is_sent_only_to_its_own_deployment(endpoint):
    endpoint.fault = lambda batch: 503
    run_script("with aether.run('support', run_id='a'): pass")
    with serve_mock_endpoint() as other_endpoint:
        run_script(
            "with aether.run('support', run_id='b'): pass", AETHER_MONITORING_DASHBOARD_URL=other_endpoint.url
        )
        assert other_endpoint.list_run_ids() == ["b"]
    assert len(list_spool_files()) == 1


def test_spooled_runs_of_another_key_are_not_dropped_when_this_key_lacks_access(api, configured, tenant):
    other_key_environment = api.get_environment(api.create_key("agent", f"{tenant}-2"))
    run_script(f"with aether.run('support', '{tenant}-2'): pass\nos._exit(0)", **other_key_environment)
    assert (aether.flush(60), aether.losses()) == (0, {})
    run_script("aether.flush(60)", **other_key_environment)
    assert len(api.get(f"/workflows/{tenant}-2/support/history")["items"]) == 1


def test_spool_is_owner_only_and_contains_no_secret(endpoint):
    endpoint.fault = lambda batch: 503
    record_runs("a", metadata={"api_key": "hunter2"})
    (path,) = list_spool_files()
    assert [stat.S_IMODE(entry.stat().st_mode) for entry in (path, path.parent)] == [0o600, 0o700]
    assert b"hunter2" not in path.read_bytes()


def test_truncated_spool_line_does_not_affect_other_lines(api, configured, tenant, workflow_url):
    run_script(f"for n in 'ab':\n  with aether.run('support', '{tenant}', run_id=n): pass\nos._exit(0)")
    (path,) = list_spool_files()
    path.write_bytes(path.read_bytes()[:-20])
    assert (aether.flush(60), aether.losses()) == (0, {"rejected": 1})
    assert [run["run_id"] for run in api.get(f"{workflow_url}/history")["items"]] == ["a"]


def test_unwritable_spool_falls_back_to_memory_and_warns_once(delivered_runs, monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AETHER_DATA_DIR", str(tmp_path / "file"))
    record_runs("a", "b")
    assert len(delivered_runs()) == 2
    assert ["cannot write the spool" in message for message in caplog.messages] == [True]


def test_partial_write_on_full_disk_loses_no_record(endpoint):
    process_result = run_script("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        for n in range(20):
            with aether.run("support", run_id=n): aether.log_step("plan")
        aether.flush(60)
    """)
    assert process_result.stderr.count("cannot write the spool") == 1
    assert sorted(map(int, endpoint.list_run_ids())) == list(range(20))


def test_records_beyond_disk_and_memory_limits_are_counted_as_dropped(endpoint, delivered_runs, monkeypatch):
    for name, limit in {"MAX_DISK_BYTES": 4_000, "MAX_MEMORY_BYTES": 2_000, "BATCH_BYTES": 1_000}.items():
        monkeypatch.setattr(spool, name, limit)
    endpoint.fault = lambda batch: 503
    record_runs(*range(1, 101))
    assert sum(path.stat().st_size for path in list_spool_files()) <= 5_000
    endpoint.fault = lambda batch: None
    delivered_count, dropped_count = len(delivered_runs()), aether.losses()["spool_full"]
    assert (delivered_count + dropped_count, delivered_count < 50) == (100, True)
    assert sum(loss["count"] for loss in endpoint.list_records("losses")) == dropped_count
