import os
import uuid
from contextlib import ExitStack
from unittest.mock import patch

import psycopg
import pytest
from hypothesis import HealthCheck, settings
from psycopg.conninfo import conninfo_to_dict

from aether_stack.database.migrator import apply_migrations, get_migrations_directory
from aether_stack.database.postgres import SERVER_SETTINGS, run_embedded_postgres
from draft_migration import list_schema_files
from support.deployment import CREATE_ROLES_SQL, create_database, start_deployment
from support.s3_server import start_s3_server
from support.supabase import start_postgres

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Tests never reach the developer's own deployment, and no library sends telemetry.
for name in [name for name in os.environ if name.startswith(("AETHER_", "SUPABASE_", "OTEL_"))]:
    del os.environ[name]
os.environ.update(DO_NOT_TRACK="1", LANGSMITH_TRACING="false", OPENAI_AGENTS_DISABLE_TRACING="1")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs every optional program, so there a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("FAIL_ON_SKIP"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _private_data_dir(tmp_path_factory):
    os.environ["AETHER_DATA_DIR"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The URL of a Postgres server, for its superuser."""
    with ExitStack() as stack:
        with patch.dict(SERVER_SETTINGS, fsync="off", full_page_writes="off"):
            url = stack.enter_context(run_embedded_postgres(tmp_path_factory.mktemp("cluster")))
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(CREATE_ROLES_SQL)
        yield url


@pytest.fixture(scope="session")
def _template(cluster, tmp_path_factory):
    """A database built from schemas/, so that a change there is tested before it has a migration."""
    directory = tmp_path_factory.mktemp("schema")
    latest = max(get_migrations_directory().glob("*.sql")).name
    (directory / latest).write_bytes(b"\n".join(path.read_bytes() for path in list_schema_files()))
    url = create_database(cluster)
    apply_migrations(url, directory)
    return conninfo_to_dict(url)["dbname"]


@pytest.fixture(scope="session")
def api(cluster, _template):
    """A deployment that tests share. Each test uses its own `tenant`."""
    with start_deployment(create_database(cluster, _template)) as deployment:
        yield deployment


@pytest.fixture
def create_api(cluster, _template):
    """Starts a deployment with a separate database; keywords are the function's Settings."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            start_deployment(create_database(cluster, _template), **settings)
        )


@pytest.fixture
def tenant():
    return f"t-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def workflow_url(tenant):
    """The path of the workflow that `make_run` uses."""
    return f"/workflows/{tenant}/support"


@pytest.fixture
def configured(api, tenant, monkeypatch, tmp_path):
    """Points the SDK and CLI at `api`, with an admin key for `tenant` and a separate data directory."""
    variables = api.get_environment(api.create_key("admin", tenant)) | {
        "AETHER_DATA_DIR": str(tmp_path / "data")
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with start_s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def archive_api(cluster, _template, s3_server):
    """A shared deployment that archives to `s3_server`."""
    with start_deployment(create_database(cluster, _template), **s3_server.get_settings()) as deployment:
        yield deployment


@pytest.fixture(scope="session")
def postgres_15():
    with start_postgres(15) as server:
        yield server


@pytest.fixture(scope="session")
def postgres_17():
    with start_postgres(17) as server:
        yield server


@pytest.fixture
def migrated_url(postgres_17):
    """The URL of a new database that has every migration. `serve` starts faster on it than on its own."""
    return postgres_17.get_url(postgres_17.create_migrated_database())


@pytest.fixture(params=[15, 17])
def server(request):
    return request.getfixturevalue(f"postgres_{request.param}")
