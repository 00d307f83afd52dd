"""Serve the API and the dashboard on one port.

The database is AETHER_DATABASE_URL, or SUPABASE_URL with SUPABASE_SECRET_KEY, or else the embedded one.
"""

import argparse
import os
import shlex
import sys
from importlib import import_module

lazy import watchfiles

from aether_stack.cli.arguments import add_address_options
lazy from aether_stack.database.migration_files import get_migrations_directory
lazy from aether_stack.server.http_server import create_listener, run_server

WATCHED_PACKAGES = ("aether", "aether_dashboard", "aether_ingest", "aether_stack")
MAX_DEFAULT_WORKERS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_address_options(parser)
    parser.add_argument(
        "--workers",
        type=int,
        choices=range(33),
        metavar="0-32",
        default=min(os.process_cpu_count() or 1, MAX_DEFAULT_WORKERS),
        help=f"processes that start under heavy ingest; default: one per core, up to {MAX_DEFAULT_WORKERS}",
    )
    parser.add_argument("--reload", action="store_true", help="restart when Aether's source changes")


def run_command(args: argparse.Namespace) -> int:
    if args.reload:
        _serve_with_reload(args.host, args.port, args.workers)
    else:
        _serve_until_stopped(args.host, args.port, args.workers)
    return 0


def _serve_until_stopped(host: str, port: int, worker_count: int) -> None:
    with run_server(host, port, worker_count) as server:
        server.print_connection_details()
        server.wait_until_stopped()


def _serve_with_reload(host: str, port: int, worker_count: int) -> None:
    # Fail now if the port is in use, and resolve port 0 once, so that every restart uses the same port.
    with create_listener(host, port) as listener:
        port = listener.getsockname()[1]
    directories = [directory for name in WATCHED_PACKAGES for directory in import_module(name).__path__]
    options = [f"--host={host}", f"--port={port}", f"--workers={worker_count}"]
    watchfiles.run_process(
        *directories,
        get_migrations_directory(),
        target=shlex.join([sys.executable, "-Pm", "aether_stack", "serve", *options]),
        target_type="command",
        watch_filter=watchfiles.PythonFilter(extra_extensions=[".sql"]),
        sigint_timeout=20,
    )
