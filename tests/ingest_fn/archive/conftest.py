import pytest

from support.archived_runs import ArchivedTenant


@pytest.fixture
def archive(archive_api, s3_server, tenant):
    yield ArchivedTenant(archive_api, s3_server, tenant)
    archive_api.execute_sql("delete from aether.archive_settings")
