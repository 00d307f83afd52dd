"""The format, the two kinds of storage, and their settings."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import duckdb
import pytest

from aether.settings import ConfigurationError
from aether_ingest.archive.format import encode_partition_value
from aether_ingest.archive.storage import ArchiveError, get_storage
from aether_ingest.settings import Settings
from support.archived_runs import ArchivedTenant
from support.deployment import start_deployment
from support.runs import make_run, make_tool_step

DOCS = (Path(__file__).parents[3] / "docs/archive.md").read_text("utf-8")
UNSAFE_IDS = [
    "..",
    ".",
    "a/b",
    "a/../b",
    "a-b",
    "Acme",
    "ACME",
    "acme",
    "é",
    "e\u0301",
    "租户",
    "null",
    "x" * 500,
]


def make_settings(**values):
    return Settings(admin_password="password", database_url="unused", **values)


def test_partition_values_are_safe_and_distinct():
    values = [encode_partition_value(identifier) for identifier in UNSAFE_IDS]
    assert len(set(values)) == len(values)
    assert all(re.fullmatch(r"[a-z0-9_-]{1,64}(\.[0-9a-f]{32})?", value) for value in values)
    assert "acme" in values and "null" not in values


def test_documented_query_reads_a_directory_that_is_then_moved(create_api, tmp_path):
    old_directory, new_directory = tmp_path / "old", tmp_path / "new"
    archive = ArchivedTenant(create_api(archive_url=str(old_directory)), None, "acme")
    steps = [make_tool_step("lookup"), make_tool_step("refund") | {"status": "failed"}]
    runs = [make_run("acme", n, steps=steps) for n in (0, 1, 2, 3, 4, 200)]
    archive.api.ingest_runs([*runs, make_run("acme", workflow_id="../Support é", steps=steps)])
    archive.archive_runs()
    for run_id in ("run-0", "run-2", "run-4"):  # the first, a middle and the last frame
        archive.api.admin.delete(f"{archive.url}/runs/{run_id}")
    archive.run_job()
    [query] = re.findall(r"```sql\n(.*?)```", DOCS, re.DOTALL)
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        rows = connection.sql(query.replace("s3://bucket/prefix", str(old_directory))).fetchall()
    assert [(str(day), *counts) for day, *counts in rows] == [
        ("2026-04-01", "lookup", 2, 0),
        ("2026-04-01", "refund", 2, 2),
        ("2026-04-02", "lookup", 1, 0),
        ("2026-04-02", "refund", 1, 1),
    ]

    expected = archive.export_runs()
    with start_deployment(archive.api.database_url, archive_url=str(new_directory)) as api:
        moved = ArchivedTenant(api, None, "acme")
        moved.run_job()
        status = moved.get_status()
        assert (status["unverified_object_count"], str(old_directory) in status["last_error"]) == (3, True)
        response = api.admin.get(f"{moved.url}/runs/run-1")
        assert (response.status_code, str(old_directory) in response.json()["detail"]) == (503, True)
        shutil.move(old_directory, new_directory)
        moved.expire_leases()
        moved.run_job()
        status = moved.get_status()
        assert (status["unverified_object_count"], status["last_error"]) == (0, None)
        assert moved.export_runs() == expected
        api.admin.delete("/tenants/acme", params={"confirm": "acme"})
        moved.run_job()
    assert list(new_directory.iterdir()) == []


def test_damaged_object_is_an_error(archive):
    archive.ingest_turns(1)
    archive.archive_runs()
    [(key, content)] = archive.read_objects().items()
    archive.s3_server.store.put(key, content[:40] + bytes(10) + content[50:])
    response = archive.api.admin.get(f"{archive.url}/runs/run-0")
    assert (response.status_code, response.json()["detail"].endswith("is damaged at byte 0")) == (503, True)


def test_setting_days_needs_an_archive(api, tenant):
    response = api.admin.put(f"/tenants/{tenant}/archive", json={"days": 30})
    assert (response.status_code, response.json()["code"]) == (409, "archive_not_configured")
    assert api.get(f"/tenants/{tenant}/archive")["is_configured"] is False


def test_wrong_credentials_are_reported_without_them(s3_server):
    storage = get_storage(make_settings(**s3_server.get_settings() | {"archive_secret_access_key": "wrong"}))
    with pytest.raises(ArchiveError) as raised:
        storage.write_object("key", b"content")
    assert raised.value.detail.endswith("the storage responded with SignatureDoesNotMatch")


def test_keys_are_not_combined_with_the_token_of_a_lambda_role(s3_server, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "of-the-role")
    storage = get_storage(make_settings(**s3_server.get_settings("role")))
    storage.write_object("key", b"content")
    assert storage.read_ranges("key", [(1, 3)]) == [b"ont"]


@pytest.mark.parametrize(
    "values",
    [
        {"archive_url": "https://hunter2@example.com/bucket"},
        {"archive_url": "s3://key:hunter2@bucket"},
        {"archive_url": "s3://bucket/../other"},
        {"archive_url": "s3://bucket", "archive_endpoint_url": "http://127.0.0.1:1"},
        {"archive_url": "s3://bucket", "archive_secret_access_key": "hunter2"},
    ],
)
def test_invalid_settings_are_rejected_without_their_values(values):
    with pytest.raises(ConfigurationError, match="AETHER_ARCHIVE_") as raised:
        make_settings(**values)
    assert "hunter2" not in str(raised.value)


def test_hosted_function_refuses_a_directory(tmp_path):
    environment = {
        "AETHER_ADMIN_PASSWORD": "a",
        "AETHER_DATABASE_URL": "a",
        "AETHER_ARCHIVE_URL": str(tmp_path),
    }
    command = [sys.executable, "-c", "import aether_ingest.hosted"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "AETHER_ARCHIVE_URL must be s3://bucket/prefix" in result.stderr


def test_erasure_waits_while_the_directory_is_missing(create_api, tmp_path):
    directory, unmounted = tmp_path / "archive", tmp_path / "unmounted"
    archive = ArchivedTenant(create_api(archive_url=str(directory)), None, "acme")
    archive.ingest_turns(1)
    archive.archive_runs()
    archive.api.admin.delete(f"{archive.url}/runs/run-0")
    directory.rename(unmounted)
    archive.run_job()
    status = archive.get_status()
    assert status["pending_erasure_count"] == 1
    assert "does not exist" in status["last_error"]
    unmounted.rename(directory)
    archive.expire_leases()
    archive.run_job()
    assert list(directory.iterdir()) == []


def test_first_upload_that_ended_before_it_created_the_directory(create_api, tmp_path):
    archive = ArchivedTenant(create_api(archive_url=str(tmp_path / "archive")), None, "acme")
    archive.ingest_turns(1)
    with patch.object(archive.storage, "write_object", side_effect=ArchiveError("no space is left")):
        archive.archive_runs()
    archive.expire_leases()
    archive.run_job()
    assert archive.get_status()["run_count"] == 1


def test_deletion_needs_the_bucket_but_not_the_object(s3_server):
    get_storage(make_settings(**s3_server.get_settings())).delete_object("missing")
    storage = get_storage(make_settings(**s3_server.get_settings() | {"archive_url": "s3://missing-bucket"}))
    with pytest.raises(ArchiveError, match="does not exist"):
        storage.delete_object("key")
