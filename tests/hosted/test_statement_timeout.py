"""Statement timeouts behind a transaction pooler."""

import psycopg
import pytest

from aether_ingest.database import StatementTimeoutError
from support.deployment import start_deployment
from support.supabase import start_pooler


def test_timeout_bounds_a_call_behind_a_pooler_and_does_not_outlive_it(postgres_17):
    database = postgres_17.create_migrated_database()
    with start_pooler(postgres_17, database) as url, start_deployment(url) as api:
        api.execute_sql(
            "create function aether.api_sleep(args jsonb) returns integer language sql"
            " as 'select 1 from pg_sleep(args::float8)'"
        )
        with pytest.raises(StatementTimeoutError):
            api.db.send_document("sleep", b"600", timeout_seconds=0.05)
        assert api.db.send_document("sleep", b"0.1") == 1
        with psycopg.connect(url, autocommit=True, prepare_threshold=None) as db:
            assert [db.execute("show statement_timeout").fetchone() for _ in range(4)] == [("0",)] * 4
