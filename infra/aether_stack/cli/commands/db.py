"""Apply pending database migrations.

The database is AETHER_DATABASE_URL, or the embedded one when that is not set.
"""

import argparse

from aether.settings import get_data_directory, get_variable
from aether_stack import output
from aether_stack.cli.arguments import add_json_option
from aether_stack.errors import StackError
lazy from aether_stack.database.migrator import apply_migrations
lazy from aether_stack.database.postgres import run_embedded_postgres


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="action", required=True)
    add_json_option(subparsers.add_parser("migrate", help="apply pending migrations"))


def run_command(args: argparse.Namespace) -> int:
    if url := get_variable("AETHER_DATABASE_URL"):
        applied_names = apply_migrations(url)
    elif get_variable("SUPABASE_URL"):
        raise StackError(
            "SUPABASE_URL cannot change a schema. Set AETHER_DATABASE_URL to the project's connection string."
        )
    else:
        output.print_note(
            f"AETHER_DATABASE_URL is not set, so this is the embedded database in {get_data_directory()}"
        )
        with run_embedded_postgres(get_data_directory()) as url:
            applied_names = apply_migrations(url)
    if args.json:
        output.print_json({"applied": applied_names})
    else:
        print(*(f"Applied {name}" for name in applied_names), "The database is up to date.", sep="\n")
    return 0
