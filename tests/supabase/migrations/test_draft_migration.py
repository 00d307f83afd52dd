import shutil

import psycopg
import pytest

from aether_stack.database.migrator import apply_migrations
from draft_migration import draft_migration, load_schemas, read_seed_rows
from support import ROOT
from support.supabase import find_node_tool

SCHEMA_CHANGES = """
create table aether.notes (workflow bigint primary key, text text);
alter table aether.notes alter column text set compression lz4, alter column text set storage main;
create view public.aether_notes as select text from aether.notes;
comment on column public.aether_notes.text is 'The note.';
alter table aether.retention rename column days to retention_days;
create or replace function aether.schedule_jobs() returns void language sql set search_path = '' as 'select';
insert into aether.jobs (name, run_interval) values ('it''s new', '1 day');
update aether.jobs set run_interval = '2 hours' where name = 'apply_retention';
delete from aether.jobs where name = 'expire_alerts';
"""
RENAMES = "alter table aether.retention rename column days to retention_days;"


@pytest.fixture
def project_directory(tmp_path):
    find_node_tool("supabase")
    return shutil.copytree(ROOT / "supabase", tmp_path / "supabase")


def test_a_draft_holds_only_the_change_and_builds_the_schemas(project_directory, postgres_15):
    with (project_directory / "schemas" / "seeds.sql").open("a") as seeds:
        seeds.write(SCHEMA_CHANGES)
    from_schemas = postgres_15.get_url(postgres_15.create_database())
    from_migrations = postgres_15.get_url(postgres_15.create_migrated_database())
    load_schemas(from_schemas, project_directory)

    migration, rescheduling = draft_migration("add_notes", RENAMES, project_directory)

    assert len(migration.read_text().splitlines()) < 50
    assert "DROP COLUMN" not in migration.read_text()
    assert rescheduling.read_text() == "select aether.schedule_jobs();\n"
    assert migration.name in (project_directory / "migrations.sha256").read_text()
    applied = apply_migrations(from_migrations, project_directory / "migrations")
    assert [name[15:] for name in applied] == ["add_notes", "reschedule_jobs"]
    assert postgres_15.dump_schema(from_migrations) == postgres_15.dump_schema(from_schemas)
    assert read_seed_rows(from_migrations) == read_seed_rows(from_schemas)
    with psycopg.connect(from_migrations) as connection:
        query = "select relrowsecurity from pg_class where oid = 'aether.notes'::regclass"
        assert connection.execute(query).fetchone() == (True,)
    assert draft_migration("no_change", project_directory=project_directory) == []
