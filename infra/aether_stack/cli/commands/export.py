"""Write a tenant's runs and their records as JSON Lines, which `observe` can import."""

import argparse
import gzip
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from pydantic_core import to_json

from aether.typed_client import DeploymentApi, iterate_items
from aether_stack import output
from aether_stack.cli import api_client
from aether_stack.cli.upload import LIST_NAMES
from aether_stack.errors import StackError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tenant")
    parser.add_argument("workflow", nargs="?", help="default: all workflows of the tenant")
    parser.add_argument("--output", "-o", type=Path, help="a new file, gzipped if it ends in .gz")


def run_command(args: argparse.Namespace) -> int:
    if args.output is None:
        _write_records(args.tenant, args.workflow, sys.stdout.buffer)
        return 0
    with ExitStack() as stack:
        file = stack.enter_context(output.create_private_file(args.output))
        stream: IO[bytes] | gzip.GzipFile = file
        if args.output.suffix == ".gz":
            stream = stack.enter_context(gzip.GzipFile(fileobj=file, mode="wb", compresslevel=3))
        try:
            _write_records(args.tenant, args.workflow, stream)
        except BaseException:
            args.output.unlink()  # a partial export could be mistaken for a complete one
            raise
    return 0


def _write_records(tenant_id: str, workflow_id: str | None, stream: IO[bytes] | gzip.GzipFile) -> None:
    record_count = 0
    with (
        api_client.create_client(timeout=120) as client,
        output.show_progress("Exporting") as advance_progress,
    ):
        api = DeploymentApi(client)
        for list_name in LIST_NAMES:
            for record in iterate_items(
                api.export_records, tenant_id, list=list_name, workflow_id=workflow_id
            ):
                stream.write(to_json(record if list_name == "runs" else {list_name: [record]}) + b"\n")
                record_count += 1
                advance_progress(1)
    if not record_count:
        scope = f"{tenant_id}/{workflow_id}" if workflow_id else tenant_id
        raise StackError(f"there is nothing to export for {scope}")
    print(f"Exported {record_count:,} records.", file=sys.stderr)
