"""Draft the migration that takes a database from `migrations/` to `schemas/`.

Both are built in a temporary Postgres server. The Supabase CLI compares their structure, and this script
compares the rows of the seed tables. Run it through `make migration NAME=add_score_comments`.
"""

import argparse
import hashlib
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlencode

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from aether_stack.database.migrator import apply_migrations
from aether_stack.database.postgres import run_embedded_postgres

PROJECT_DIRECTORY = Path(__file__).parent
SUPABASE_CLI = PROJECT_DIRECTORY.parent / "tests" / "hosted" / "node_modules" / ".bin" / "supabase"
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "SUPABASE_TELEMETRY_DISABLED": "1", "SUPABASE_NO_UPDATE_NOTIFIER": "1"}
VERSION_FORMAT = "%Y%m%d%H%M%S"
BEGIN_MIGRATION = "select aether.begin_migration();"
APPLY_ACCESS_RULES = "select aether.apply_access_rules();"
SCHEDULE_JOBS = "select aether.schedule_jobs();"
# apply_access_rules() does these, also where Supabase's roles do not exist. The diff writes its own
# statements in upper case, so no function body matches.
ACCESS_STATEMENT = re.compile(r"^(GRANT|REVOKE|ALTER TABLE \S+\s+ENABLE ROW LEVEL SECURITY)\b[^;]*;\n*", re.M)
DROP_VIEW = re.compile(r"^DROP VIEW (\S+);\n*", re.M)
PRIMARY_KEYS_QUERY = """
select relname,
    array(select attname::text from pg_attribute where attrelid = conrelid and attnum = any(conkey))
from pg_constraint join pg_class on pg_class.oid = conrelid
where contype = 'p' and connamespace = 'aether'::regnamespace order by relname
"""
COLUMN_COMMENTS_QUERY = """
select format('comment on column public.%I.%I is %L;', relname, attname, col_description(attrelid, attnum))
from pg_class join pg_attribute on attrelid = pg_class.oid
where relnamespace = 'public'::regnamespace and relkind = 'v' order by relname, attnum
"""
COLUMN_STORAGE_QUERY = """
select format('alter table %s alter column %I set %s;', attrelid::regclass, attname, setting)
from pg_class join pg_attribute on attrelid = pg_class.oid, unnest(array[
    'compression ' || case attcompression when 'l' then 'lz4' when 'p' then 'pglz' else 'default' end,
    'storage ' || case attstorage
        when 'p' then 'plain' when 'e' then 'external' when 'm' then 'main' else 'extended'
    end
]) as setting
where relnamespace = 'aether'::regnamespace and relkind in ('r', 'p') and attlen = -1 and not attisdropped
order by relname, attnum, setting
"""

type Row = dict[str, str | None]
type SeedRows = dict[tuple[str, str], Row]
"""Each row with its values as text, by its table and the SQL condition that selects it."""


def list_schema_files(project_directory: Path = PROJECT_DIRECTORY) -> list[Path]:
    """The files of `schemas/` in load order. A file is loaded at the first pattern that matches it."""
    config = tomllib.loads((project_directory / "config.toml").read_text("utf-8"))
    patterns = config["db"]["migrations"]["schema_paths"]
    return list(
        dict.fromkeys(path for pattern in patterns for path in sorted(project_directory.glob(pattern)))
    )


def load_schemas(url: str, project_directory: Path = PROJECT_DIRECTORY) -> None:
    with psycopg.connect(url) as connection:
        for path in list_schema_files(project_directory):
            connection.execute(path.read_bytes())


def read_seed_rows(url: str) -> SeedRows:
    """Every row of a database that has received no traffic."""
    rows: SeedRows = {}
    with psycopg.connect(url) as connection:
        for table, key_columns in connection.execute(PRIMARY_KEYS_QUERY).fetchall():
            cursor = connection.execute(sql.SQL("select * from {}").format(sql.Identifier("aether", table)))
            assert cursor.pgresult and cursor.description
            for index in range(cursor.rowcount):
                values = (
                    cursor.pgresult.get_value(index, column) for column in range(cursor.pgresult.nfields)
                )
                row = {
                    column.name: None if value is None else value.decode()
                    for column, value in zip(cursor.description, values, strict=True)
                }
                rows[table, _join_assignments({name: row[name] for name in key_columns}, " and ")] = row
    return rows


def diff_seed_rows(current: SeedRows, target: SeedRows) -> Iterator[str]:
    """An update sets only the columns that differ, so that a job keeps its progress."""
    for table, condition in sorted(current.keys() - target.keys()):
        yield f"delete from aether.{table} where {condition};"
    for (table, condition), row in target.items():
        if (current_row := current.get((table, condition))) is None:
            columns, values = ", ".join(map(_quote_name, row)), ", ".join(map(sql.quote, row.values()))
            yield f"insert into aether.{table} ({columns}) values ({values});"
        elif changes := {name: value for name, value in row.items() if current_row.get(name) != value}:
            yield f"update aether.{table} set {_join_assignments(changes, ', ')} where {condition};"


def _quote_name(name: str) -> str:
    return sql.Identifier(name).as_string()


def _join_assignments(values: Row, separator: str) -> str:
    return separator.join(f"{_quote_name(name)} = {sql.quote(value)}" for name, value in values.items())


def diff_column_settings(current_url: str, target_url: str) -> Iterator[str]:
    """The Supabase CLI compares neither a view's column comments, nor a column's compression and storage."""
    with psycopg.connect(current_url) as current, psycopg.connect(target_url) as target:
        for query in (COLUMN_COMMENTS_QUERY, COLUMN_STORAGE_QUERY):
            existing = set(current.execute(query))
            yield from (row[0] for row in target.execute(query) if row not in existing)


def diff_structure(current_url: str, target_url: str) -> str:
    command = [str(SUPABASE_CLI), "db", "diff", "--use-pg-delta", "--schema=aether,public"]
    command += [f"--from={_to_uri(current_url)}", f"--to={_to_uri(target_url)}"]
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | NO_TELEMETRY | {"HOME": directory}
        result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"supabase db diff failed: {result.stderr}")
    statements = DROP_VIEW.sub(_keep_recreated_view, ACCESS_STATEMENT.sub("", result.stdout))
    return statements.replace("\nCREATE VIEW ", "\nCREATE OR REPLACE VIEW ").strip()


def _keep_recreated_view(match: re.Match[str]) -> str:
    """A view that changes is replaced in place, because public views and users' own may depend on it."""
    return "" if f"CREATE VIEW {match[1]}" in match.string else match[0]


def _to_uri(url: str) -> str:
    """The CLI requires a host name. The `host` parameter overrides it with the socket directory."""
    parameters = conninfo_to_dict(url) | {"sslmode": "disable"}
    user, database = parameters.pop("user"), parameters.pop("dbname")
    return f"postgresql://{user}@unused.invalid/{database}?{urlencode(parameters)}"


def _create_database(cluster_url: str, name: str) -> str:
    with psycopg.connect(cluster_url, autocommit=True) as connection:
        connection.execute(sql.SQL("create database {}").format(sql.Identifier(name)))
    return make_conninfo(cluster_url, dbname=name)


def draft_statements(project_directory: Path, renames: str) -> list[str]:
    with tempfile.TemporaryDirectory() as directory, run_embedded_postgres(Path(directory)) as cluster_url:
        current_url, target_url = (_create_database(cluster_url, name) for name in ("current", "target"))
        apply_migrations(current_url, project_directory / "migrations")
        load_schemas(target_url, project_directory)
        with psycopg.connect(current_url, autocommit=True) as connection:
            connection.execute(renames.encode())
            structure = diff_structure(current_url, target_url)
            connection.execute(structure.encode())
        settings = "\n".join(diff_column_settings(current_url, target_url))
        seeds = "\n".join(diff_seed_rows(read_seed_rows(current_url), read_seed_rows(target_url)))
    return [statements for statements in (renames.strip(), structure, settings, seeds) if statements]


def write_migration(project_directory: Path, name: str, statements: list[str]) -> Path:
    """Writes the file with a version after every other, and records its checksum."""
    directory = project_directory / "migrations"
    latest = datetime.strptime(max(directory.glob("*.sql")).name[:14], VERSION_FORMAT).replace(tzinfo=UTC)
    version = max(datetime.now(UTC), latest + timedelta(seconds=1))
    path = directory / f"{version:{VERSION_FORMAT}}_{name}.sql"
    path.write_text("\n\n".join(statements) + "\n", "utf-8")
    with (project_directory / "migrations.sha256").open("a", encoding="utf-8") as checksums:
        checksums.write(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  migrations/{path.name}\n")
    return path


def draft_migration(name: str, renames: str = "", project_directory: Path = PROJECT_DIRECTORY) -> list[Path]:
    """Returns the files that it wrote: none if the migrations already build `schemas/`."""
    if not (statements := draft_statements(project_directory, renames)):
        return []
    paths = [write_migration(project_directory, name, [BEGIN_MIGRATION, *statements, APPLY_ACCESS_RULES])]
    # pg_cron stores commands as text. Scheduling takes seconds, so it must not hold the migration lock.
    if any("FUNCTION aether.schedule_jobs" in text for text in statements):
        paths.append(write_migration(project_directory, "reschedule_jobs", [SCHEDULE_JOBS]))
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="what the migration does, in snake_case")
    parser.add_argument(
        "--renames",
        type=Path,
        help="SQL to run first; without it, a rename is drafted as a drop and a create",
    )
    args = parser.parse_args()
    if not re.fullmatch(r"[a-z][a-z0-9_]*", args.name):
        parser.error(f"name must be snake_case, such as add_score_comments, not {args.name!r}")
    paths = draft_migration(args.name, args.renames.read_text("utf-8") if args.renames else "")
    print("\n".join(f"Wrote {path}" for path in paths) or "The migrations already match schemas/.")
    for path in paths:
        for line in re.findall(r"^\s*DROP (?:TABLE|COLUMN) .*", path.read_text("utf-8"), re.M):
            print(f"warning: this deletes stored data: {line.strip()}", file=sys.stderr)


if __name__ == "__main__":
    main()
