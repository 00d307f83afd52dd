"""A kill, an outage or a race at any step loses nothing and doubles nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from aether_ingest.archive.storage import ArchiveError
from aether_ingest.jobs import archiving

ALL_RUN_IDS = ["run-0", "run-1", "run-2"]
UPLOAD_STEPS = [
    "begin_archive_upload",
    "archivable_bodies",
    "write_object",
    "read_object",
    "commit_archive_upload",
]
ERASURE_STEPS = ["claim_archive_erasure", "read_object", "write_object", "finish_archive_erasure"]


class KilledError(Exception):
    """The job does not catch it, so nothing is cleaned up."""


def kill_job():
    raise KilledError


def fail_request():
    raise ArchiveError("timed out")


@pytest.fixture
def call_after(archive, monkeypatch):
    """Calls `action` once, after a storage method or a database operation has taken effect."""

    def install_hook(step, action):
        is_storage_step = hasattr(archive.storage, step)
        target, name = (archive.storage, step) if is_storage_step else (archive.api.db, "send_document")
        original = getattr(target, name)

        def call_original(*arguments):
            result = original(*arguments)
            if is_storage_step or arguments[0] == step:
                monkeypatch.setattr(target, name, original)
                action()
            return result

        monkeypatch.setattr(target, name, call_original)

    return install_hook


def assert_consistent(archive, expected_runs):
    """The API and the bucket have each run once, before the job recovers and after each of its batches."""
    expected_ids = [run["run_id"] for run in expected_runs]
    archive.expire_leases()
    while True:
        assert archive.export_runs() == expected_runs
        run_ids = archive.list_bucket_run_ids()
        assert len(run_ids) == len(set(run_ids))
        if not archiving.process_batch(archive.api.db):
            break
    assert archive.list_bucket_run_ids() == expected_ids
    status = archive.get_status()
    assert (status["run_count"], status["pending_erasure_count"]) == (len(expected_ids), 0)
    assert status["last_error"] is None


@pytest.mark.parametrize("step", UPLOAD_STEPS)
def test_kill_during_an_upload(archive, call_after, step):
    archive.ingest_turns()
    expected = archive.export_runs()
    call_after(step, kill_job)
    with pytest.raises(KilledError):
        archive.archive_runs()
    assert_consistent(archive, expected)


@pytest.mark.parametrize("step", ERASURE_STEPS)
def test_kill_during_an_erasure(archive, call_after, step):
    archive.ingest_turns()
    archive.archive_runs()
    archive.api.admin.delete(f"{archive.url}/runs/run-1")
    expected = archive.export_runs()
    call_after(step, kill_job)
    with pytest.raises(KilledError):
        archive.run_job()
    assert_consistent(archive, expected)


@pytest.mark.parametrize("step", ["write_object", "read_object"])
def test_lost_response_is_reported_and_retried(archive, call_after, step):
    archive.ingest_turns()
    expected = archive.export_runs()
    call_after(step, fail_request)
    archive.archive_runs()
    status = archive.get_status()
    assert (status["run_count"], status["last_error"]) == (0, "the archive is unavailable: timed out")
    assert "archive_failing" in archive.api.admin.get("/health").text
    assert_consistent(archive, expected)
    assert "archive_failing" not in archive.api.admin.get("/health").text


def test_damaged_upload_is_not_committed(archive, call_after):
    archive.ingest_turns()
    expected = archive.export_runs()

    def truncate_object():
        [(key, content)] = archive.read_objects().items()
        archive.s3_server.store.put(key, content[:-1])

    call_after("write_object", truncate_object)
    archive.archive_runs()
    assert archive.get_status()["last_error"].endswith("differs from what was uploaded")
    archive.expire_leases()
    archive.run_job()
    assert_consistent(archive, expected)


@pytest.mark.parametrize("step", ["find_archivable_runs", *UPLOAD_STEPS[:3]])
def test_deletion_during_an_upload(archive, call_after, step):
    archive.ingest_turns()
    expected = archive.export_runs()[::2]
    archive.set_days()
    call_after(step, lambda: archive.api.admin.delete(f"{archive.url}/runs/run-1"))
    archiving.process_batch(archive.api.db)
    assert_consistent(archive, expected)


def test_deletion_during_an_erasure(archive, call_after):
    archive.ingest_turns()
    expected = archive.export_runs()[2:]
    archive.archive_runs()
    archive.api.admin.delete(f"{archive.url}/runs/run-0")
    call_after("read_object", lambda: archive.api.admin.delete(f"{archive.url}/runs/run-1"))
    archiving.process_batch(archive.api.db)
    assert_consistent(archive, expected)


def test_retry_during_an_upload(archive, call_after):
    archive.ingest_turns()
    retry = archive.make_turn(1, started_at="2026-04-01T12:00:00Z", finished_at=None, status="failed")
    call_after("write_object", lambda: archive.api.ingest_runs([retry]))
    archive.archive_runs()
    assert archive.list_bucket_run_ids() == ["run-0", "run-1", "run-1", "run-2"]
    assert [run.get("status") for run in archive.export_runs()] == [None, "failed", None, None]


@pytest.mark.parametrize("step", ["find_archivable_runs", "archivable_bodies", "read_object"])
def test_job_that_resumes_after_another_took_over(archive, call_after, step):
    archive.ingest_turns()
    expected = archive.export_runs()

    def take_over():
        archive.expire_leases()
        archive.run_job()

    call_after(step, take_over)
    archive.archive_runs()
    assert_consistent(archive, expected)


def test_concurrent_jobs(archive):
    archive.ingest_turns()
    expected = archive.export_runs()
    archive.set_days()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: archive.run_job(), range(4)))
    assert_consistent(archive, expected)


def test_deleting_a_run_a_user_and_the_tenant_removes_their_bytes(archive):
    api, tenant = archive.api, archive.tenant
    archive.ingest_turns()
    archive.archive_runs()
    archive.set_days(None)
    api.admin.delete(f"{archive.url}/runs/run-0")
    assert api.admin.get(f"{archive.url}/runs/run-0").status_code == 404
    assert archive.get_status()["pending_erasure_count"] == 1
    api.admin.delete(f"/tenants/{tenant}/users/user-2")
    archive.run_job()
    assert archive.list_bucket_run_ids() == ["run-1"]
    [content] = archive.read_objects().values()
    assert content.count(b"\x28\xb5\x2f\xfd") == 1  # zstd's magic number
    api.admin.delete(f"/tenants/{tenant}", params={"confirm": tenant})
    assert archive.get_status()["pending_erasure_count"] == 1
    archive.run_job()
    assert archive.read_objects() == {}
    assert archive.get_status()["pending_erasure_count"] == 0


def test_retention_deletes_objects(archive):
    archive.ingest_turns()
    archive.archive_runs()
    assert archive.list_bucket_run_ids() == ALL_RUN_IDS
    archive.api.put(f"/tenants/{archive.tenant}/retention", {"days": 1})
    archive.api.run_jobs()
    assert archive.read_objects() == {}
    assert archive.get_status()["byte_count"] == 0
