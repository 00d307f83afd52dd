"""Multiplies one day of runs in SQL: each earlier day gets a copy of its rows, with new ids and times.

A copy keeps the body of its original. It also shares the original's text segments, except in the oldest days,
which the retention benchmark deletes. Its position is below 1, so the state of its baseline remains valid.
"""

import psycopg

ID_TABLES = ("alerts", "approvals", "decisions", "incidents", "text_segments")
FIRST_ID, IDS_PER_DAY = 10**9, 10**6
DAYS_WITH_OWN_SEGMENTS, DAYS_OF_MINUTE_ROLLUPS, DAYS_PER_VERSION = 8, 14, 17
TABLES_QUERY = """
select relname, exists (select from pg_constraint where confrelid = pg_class.oid) from pg_class
where relnamespace = 'aether'::regnamespace and relkind = 'r' and (
    oid in (select aether.list_tables_with_column('run_id'))
    or relname ~ '(rollups|daily_usage|score_periods|decision_totals|alerts|text_segments)$'
) and relname !~ '^(stale|pending)_'
order by relname = 'runs'
"""
COLUMNS_QUERY = """
select attname, atttypid::regtype::text from pg_attribute
where attrelid = %s::regclass and attnum > 0 and not attisdropped order by attnum
"""
# The statements that drop and create each index, except for keys that a foreign key could depend on.
INDEXES_QUERY = """
select
    coalesce(alter_table || ' drop constraint ' || conname, 'drop index ' || indexrelid::regclass),
    coalesce(
        alter_table || ' add constraint ' || conname || ' ' || pg_get_constraintdef(key.oid),
        pg_get_indexdef(indexrelid)
    )
from pg_index left join pg_constraint as key on conindid = indexrelid and conrelid = indrelid,
    concat('alter table ', indrelid::regclass) as alter_table
where indrelid = %s::regclass and not (%s and indisunique) order by indexrelid
"""


def reserve_ids(database_url):
    """Start the ids of the original rows at FIRST_ID, so that those of their older copies can be lower."""
    with psycopg.connect(database_url) as connection:
        for table in ID_TABLES:
            connection.execute(f"alter table aether.{table} alter id restart {FIRST_ID}")


def _build_expression(table, column, column_type, age_days, has_own_segments):
    """Return the SQL for a column's value in the copy that is `age_days` older."""
    prefix, version = f"'d{age_days}-'", f"v{-(age_days // DAYS_PER_VERSION)}"
    match table, column:
        case "alerts", "state":
            return "'resolved'"
        case "alerts", "closed_at":
            return f"last_seen_at - interval '{age_days} days'"
        case "runs", "workflow_version":
            return f"'{version}'"
        case "runs", "terms":
            new_terms = f"array['version={version}', 'session=' || {prefix} || session_id]"
            return (
                "ts_delete(terms, array_remove(array['version=v0', 'session=' || session_id], null))"
                f" || array_to_tsvector(array_remove({new_terms}, null))"
            )
        case "run_texts", "segment_ids" if has_own_segments:
            return f"array(select unnest(segment_ids) - {age_days * IDS_PER_DAY})"
        case "assessments", "position":
            return f"position - {age_days} * (select assessed_runs from aether.baselines where id = baseline)"
        case _, "id" | "alert":
            return f"{column} - {age_days * IDS_PER_DAY}"
        case _ if column.endswith(("run_id", "session_id", "decision_id")):
            return f"{prefix} || {column}"
        case _ if column_type in ("date", "timestamp with time zone"):
            return f"{column} - interval '{age_days} days'"
    return column


def _multiply_table(connection, table, is_referenced, day_count):
    """In one transaction with the truncation, Postgres writes no WAL if wal_level is minimal."""
    name = f"aether.{table}"
    columns = connection.execute(COLUMNS_QUERY, [name]).fetchall()
    indexes = connection.execute(INDEXES_QUERY, [name, is_referenced]).fetchall()
    connection.execute(f"create temporary table originals on commit drop as select * from {name}")
    connection.execute(f"{'delete from' if is_referenced else 'truncate'} {name}")
    for drop_statement, _ in indexes:
        connection.execute(drop_statement)
    insert = f"insert into {name} overriding system value"
    for age_days in range(day_count - 1, 0, -1):
        has_own_segments = age_days >= day_count - DAYS_WITH_OWN_SEGMENTS
        if table == "text_segments" and not has_own_segments:
            continue
        if table == "minute_rollups" and age_days >= DAYS_OF_MINUTE_ROLLUPS:
            continue
        values = (_build_expression(table, *column, age_days, has_own_segments) for column in columns)
        connection.execute(f"{insert} select {', '.join(values)} from originals")
    connection.execute(f"{insert} select * from originals")
    for _, create_statement in indexes:
        connection.execute(create_statement)


def multiply_runs(database_url, day_count):
    with psycopg.connect(database_url, autocommit=True, prepare_threshold=None) as connection:
        connection.execute("set session_replication_role = replica")  # disables triggers
        connection.execute("set maintenance_work_mem = '1GB'; set temp_buffers = '512MB'")
        for table, is_referenced in connection.execute(TABLES_QUERY).fetchall():
            if connection.execute(f"select from aether.{table} limit 1").rowcount:
                print(f"Copying {table}", flush=True)
                with connection.transaction():
                    _multiply_table(connection, table, is_referenced, day_count)
        connection.execute("vacuum analyze")
