import hashlib
import re

import pytest

from aether_stack.database.migrator import apply_migrations
from draft_migration import list_schema_files, load_schemas, read_seed_rows
from support import ROOT
from support.deployment import start_deployment
from support.runs import make_run
from support.supabase import has_extension, run_supabase_cli

RELEASE_1_CHECKSUM = "39b63f0bc03e7f2d50d9a81f039cb1a8b534ffbb719d5aff10900bceb0f31cff"


def test_no_migration_has_changed_since_it_was_added():
    """After editing a draft that has not landed, run `sha256sum migrations/*.sql > migrations.sha256`."""
    checksums = [
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  migrations/{path.name}"
        for path in sorted((ROOT / "supabase" / "migrations").iterdir())
    ]
    assert checksums == (ROOT / "supabase" / "migrations.sha256").read_text("utf-8").splitlines()
    assert hashlib.sha256("\n".join(checksums[:6]).encode()).hexdigest() == RELEASE_1_CHECKSUM


def test_schemas_and_migrations_build_the_same_database(server):
    """After a change to schemas/, run `make migration NAME=...`."""
    from_schemas = server.get_url(server.create_database())
    from_migrations = server.get_url(server.create_migrated_database())
    load_schemas(from_schemas)
    expected_schema, expected_rows = server.dump_schema(from_schemas), read_seed_rows(from_schemas)
    assert "CREATE TABLE aether.runs" in expected_schema
    assert {table for table, _ in expected_rows} >= {"jobs", "dimensions", "regression_thresholds"}
    assert server.dump_schema(from_migrations).splitlines() == expected_schema.splitlines()
    assert read_seed_rows(from_migrations) == expected_rows


def test_the_supabase_cli_pushes_a_database_that_works_and_is_not_migrated_again(server, tmp_path):
    url = server.get_url(server.create_database())
    run_supabase_cli("db", "push", url=url, directory=tmp_path)
    assert apply_migrations(url) == []
    with start_deployment(url) as api:
        api.put("/workflows/acme/support/guardrails/policy", {"mode": "warn", "blocked_actions": ["lookup"]})
        api.ingest_runs([make_run("acme", n) for n in range(60)])
        assessment = api.observe_run(make_run("acme", 60, steps=[{"name": "plan", "model": "another"}]))
        api.run_jobs()
        assert "model_drift" in [signal["kind"] for signal in assessment["signals"]]
        assert api.get("/workflows")["items"][0]["violating_runs"] == 60


def test_the_supabase_cli_finds_nothing_to_push_after_our_migrator(migrated_url, tmp_path):
    assert "up to date" in run_supabase_cli("db", "push", url=migrated_url, directory=tmp_path)


def test_the_advisors_have_no_warning(server, tmp_path):
    url = server.get_url(server.create_migrated_database())
    assert "No issues found" in run_supabase_cli(
        "db", "advisors", "--fail-on=warn", url=url, directory=tmp_path
    )


def test_the_linter_has_no_warning(postgres_15, tmp_path):
    if not has_extension(postgres_15.programs, "plpgsql_check"):
        pytest.skip("needs plpgsql_check for Postgres 15")
    database = postgres_15.create_migrated_database()
    # Supabase lets `postgres` create this extension; plain Postgres lets only a superuser.
    postgres_15.execute_as_superuser("create extension plpgsql_check", database)
    url = postgres_15.get_url(database)
    assert "No schema errors" in run_supabase_cli(
        "db", "lint", "--fail-on=warning", url=url, directory=tmp_path
    )


def test_every_update_and_delete_has_the_where_clause_that_supabase_requires():
    def find_unfiltered_statements(sql):
        """Innermost parentheses first, so that a subquery's WHERE does not count for its statement."""
        parts, sql = [], re.sub(r"--.*", "", sql)
        while inner := re.findall(r"\(([^()]*)\)", sql):
            parts, sql = parts + inner, re.sub(r"\([^()]*\)", " ", sql)
        pattern = r"\b(?:delete from|update (?:aether\.|%))[^;]*"
        return [
            statement
            for statement in re.findall(pattern, ";".join([*parts, sql]))
            if "where" not in statement
        ]

    assert (
        len(
            find_unfiltered_statements(
                "with a as (delete from b) update aether.c set d = (select e where f);"
            )
        )
        == 2
    )
    for path in list_schema_files():
        assert find_unfiltered_statements(path.read_text("utf-8")) == [], path.name
