import uuid
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from aether_stack.database.migrator import apply_migrations
from aether_stack.errors import StackError


@pytest.fixture
def url(cluster):
    """An empty database, with an owner who is not a superuser."""
    name = f"t{uuid.uuid4().hex}"
    with psycopg.connect(cluster, autocommit=True) as connection:
        connection.execute(f"create role {name} login")
        connection.execute(f"create database {name} owner {name}")
    return make_conninfo(cluster, dbname=name, user=name)


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "001_first.sql").write_text(
        "create schema aether; create table aether.a (b text default '%s');"
    )
    (tmp_path / "002_second_step.sql").write_text(
        "create function aether.begin_migration() returns void language sql as 'select pg_sleep(0.1)';"
    )
    return tmp_path


def fetch_rows(url, query):
    with psycopg.connect(url) as connection:
        return connection.execute(query).fetchall()


def test_each_migration_is_applied_once_and_recorded_as_supabase_does(url, directory):
    assert apply_migrations(url, directory) == ["001_first", "002_second_step"]
    assert apply_migrations(url, directory) == []
    recorded = fetch_rows(url, "select version, name from supabase_migrations.schema_migrations order by 1")
    assert recorded == [("001", "first"), ("002", "second_step")]


def test_migrators_that_run_concurrently_apply_each_migration_once(url, directory):
    with ThreadPoolExecutor(4) as executor:
        applied = executor.map(lambda _: len(apply_migrations(url, directory)), range(4))
    assert sum(applied) == 2


def test_a_failing_migration_is_named_and_rolled_back(url, directory):
    (directory / "003_broken.sql").write_text("create table aether.c (); select no_such_function()")
    with pytest.raises(StackError, match=r"003_broken\.sql failed.*no_such_function"):
        apply_migrations(url, directory)
    assert fetch_rows(url, "select to_regclass('aether.c')") == [(None,)]
    assert fetch_rows(url, "select max(version) from supabase_migrations.schema_migrations") == [("002",)]


def test_a_database_newer_than_the_code_is_rejected(url, directory):
    apply_migrations(url, directory)
    (directory / "002_second_step.sql").unlink()
    with pytest.raises(StackError, match="002, which is newer"):
        apply_migrations(url, directory)


def test_a_migration_that_changed_after_it_was_applied_is_rejected(url, directory):
    apply_migrations(url, directory)
    (directory / "002_second_step.sql").write_text("create table aether.other ()")
    with pytest.raises(StackError, match=r"002_second_step\.sql has changed"):
        apply_migrations(url, directory)


def test_a_projects_own_later_migrations_are_ignored(url, directory, tmp_path_factory):
    project_directory = tmp_path_factory.mktemp("own")
    (project_directory / "900_shop.sql").write_text("create table public.orders ()")
    apply_migrations(url, project_directory)
    assert apply_migrations(url, directory) == ["001_first", "002_second_step"]


def test_an_unreachable_database_is_an_error_without_the_password(tmp_path, directory):
    with pytest.raises(StackError, match="could not migrate") as failure:
        apply_migrations(f"postgresql://me:hunter2@/db?host={tmp_path}", directory)
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql+psycopg://me:hunter2@127.0.0.1:1/db",
        "postgresql://me:hunter2%zz@127.0.0.1:1/db",
        "postgresql://me:a@hunter2@127.0.0.1:1/db",
        "postgresql://me:hunter2/a@127.0.0.1:1/db",
    ],
)
def test_a_mistyped_url_is_explained_without_its_password(url):
    with pytest.raises(StackError, match="must look like") as failure:
        apply_migrations(url)
    assert "hunter2" not in str(failure.value)
