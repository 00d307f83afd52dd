"""Apply `supabase/migrations/`, and record them in the same history table as the Supabase CLI."""

from pathlib import Path

import psycopg
from psycopg.conninfo import conninfo_to_dict

from aether_stack.database.migration_files import get_migrations_directory
from aether_stack.errors import StackError

MIGRATOR_LOCK_KEY = int.from_bytes(b"aether")
# A project can have migrations of its own. Aether's later migrations are those that contain this call.
MIGRATION_MARKER = "aether.begin_migration()"
CREATE_HISTORY_SQL = """
create schema if not exists supabase_migrations;
create table if not exists supabase_migrations.schema_migrations (
    version text primary key, statements text[], name text
)
"""


def apply_migrations(url: str, directory: Path | None = None) -> list[str]:
    """Apply each pending migration in a transaction of its own, and return their names."""
    directory = directory or get_migrations_directory()
    paths = {path.stem.partition("_")[0]: path for path in sorted(directory.glob("*_*.sql"))}
    if not paths:
        raise StackError(f"there are no migrations in {directory}; reinstall Aether")
    if not _is_valid_url(url):
        raise StackError(
            "AETHER_DATABASE_URL must look like postgresql://user:password@host:5432/database, with"
            " characters such as @ and / in the password percent-encoded, and only libpq's parameters"
        )
    applied_names = []
    try:
        # A transaction pooler supports neither prepared statements nor session-level locks and settings.
        with psycopg.connect(
            url, prepare_threshold=None, connect_timeout=10, client_encoding="utf8"
        ) as connection:
            connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
            while path := _lock_next_migration(connection, paths):
                _apply_migration(connection, path)
                connection.commit()
                applied_names.append(path.stem)
    except psycopg.Error as error:
        raise StackError(f"could not migrate the database: {error}") from error
    return applied_names


def _is_valid_url(url: str) -> bool:
    """Checked here because libpq's error message would quote the password, or a part of it."""
    try:
        parts = conninfo_to_dict(url)
    except psycopg.ProgrammingError:
        return False
    return not any("@" in str(parts.get(name, "")) for name in ("host", "port", "dbname"))


def _lock_next_migration(connection: psycopg.Connection, paths: dict[str, Path]) -> Path | None:
    """Returns the first pending migration. Other migrators wait until this transaction ends."""
    connection.execute("set local statement_timeout = 0")
    connection.execute("select pg_advisory_xact_lock(%s)", [MIGRATOR_LOCK_KEY])
    history = _read_history(connection)
    _validate_history(history, paths)
    return next((path for version, path in paths.items() if version not in history), None)


def _read_history(connection: psycopg.Connection) -> dict[str, list[str]]:
    """The statements of each applied version."""
    table = connection.execute("select to_regclass('supabase_migrations.schema_migrations')").fetchone()
    if table == (None,):
        connection.execute(CREATE_HISTORY_SQL)
    query = "select version, coalesce(statements, '{}') from supabase_migrations.schema_migrations"
    return dict(connection.execute(query).fetchall())


def _validate_history(history: dict[str, list[str]], paths: dict[str, Path]) -> None:
    for version, statements in history.items():
        if version > max(paths) and any(MIGRATION_MARKER in statement for statement in statements):
            raise StackError(
                f"the database has migration {version}, which is newer than this version of Aether"
                f" ({max(paths)}); upgrade Aether"
            )
        # The Supabase CLI records a file as separate statements, which cannot be compared with the file.
        path = paths.get(version) if len(statements) == 1 else None
        if path and statements[0].strip("; \n") != path.read_text("utf-8").strip("; \n"):
            raise StackError(
                f"{path.name} has changed since this database applied it. Use the version of Aether that"
                " created the database, or a new database (locally, another AETHER_DATA_DIR)."
            )


def _apply_migration(connection: psycopg.Connection, path: Path) -> None:
    version, _, name = path.stem.partition("_")
    script = path.read_text("utf-8")
    try:
        connection.execute(script.encode())
    except psycopg.Error as error:
        raise StackError(f"migration {path.name} failed and was rolled back: {error}") from error
    connection.execute(
        "insert into supabase_migrations.schema_migrations (version, statements, name) values (%s, %s, %s)",
        [version, [script], name],
    )
