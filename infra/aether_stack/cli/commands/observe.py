"""Store and assess the runs in files.

A file contains one JSON run, an array of runs or JSON Lines, and may be gzipped. Runs are sent oldest
first, and sending them again stores no duplicates. If any record is rejected, the others are still
stored, and the exit status is 1.
"""

import argparse
import tempfile
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from aether.client import ApiError, Client
from aether.limits import MAX_NESTING
from aether.normalization.sharing.expansion import ExpansionError
from aether.typed_client import DeploymentApi
from aether.wire.fields import format_validation_error
from aether_stack import output
from aether_stack.cli import api_client, json_reader
from aether_stack.cli.arguments import add_json_option
from aether_stack.cli.chat_import import ChatImporter
from aether_stack.cli.upload import LIST_NAMES, SourceLocation, UploadQueue
from aether_stack.cli.upload_report import UploadReport
from aether_stack.errors import StackError
lazy from aether_ingest.ingestion.adapters import convert_documents

type InputObject = dict[str, Any]
"""A JSON object from the user's file, which the API validates."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="- reads standard input")
    parser.add_argument(
        "--adapter", default="native", help="the files' format: native (default), otlp or chat"
    )
    parser.add_argument("--tenant", help="the tenant of runs without a tenant_id (default: the key's)")
    parser.add_argument("--workflow", help="the workflow of runs without a workflow_id")
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    report = UploadReport(as_json=args.json)
    with api_client.create_client(timeout=120) as client, tempfile.TemporaryFile() as temporary_file:
        api = DeploymentApi(client)
        args.tenant = args.tenant or api.get_current_caller().tenant_id
        queue = UploadQueue(temporary_file)
        _enqueue_records(client, args, queue, report)
        try:
            _upload_records(api, queue, report)
        except ApiError as error:
            if not report.batch_count:
                raise
            report.print_summary()
            raise StackError(f"{error}\nRun the same command again to send the remaining records.") from error
    report.print_summary()
    return 1 if report.rejections else 0


def _enqueue_records(
    client: Client, args: argparse.Namespace, queue: UploadQueue, report: UploadReport
) -> None:
    with output.show_progress("Reading") as advance_progress:
        for location, list_name, record in _read_records(client, args, report):
            if args.tenant and not record.get("tenant_id"):
                record["tenant_id"] = args.tenant
            if args.workflow and list_name == "runs" and not record.get("workflow_id"):
                record["workflow_id"] = args.workflow
            try:
                queue.add_record(list_name, record, location)
            except ValidationError as error:
                report.add_rejection(location, format_validation_error(error))
            except ExpansionError as error:
                report.add_rejection(location, str(error))
            except RecursionError:
                report.add_rejection(location, f"nested more than {MAX_NESTING} levels deep")
            advance_progress(1)


def _upload_records(api: DeploymentApi, queue: UploadQueue, report: UploadReport) -> None:
    with output.show_progress("Sending", len(queue)) as advance_progress:
        for batch, result in queue.upload_batches(api):
            report.add_result(batch, result)
            advance_progress(len(batch))


def _read_records(
    client: Client, args: argparse.Namespace, report: UploadReport
) -> Iterator[tuple[SourceLocation, str, InputObject]]:
    """Yield (location, list name, record). A document is one run, or a batch in the `/api/ingest` format."""
    documents = _read_json_objects(args.files, report)
    if args.adapter == "chat":
        documents = ChatImporter(client, args.tenant, args.workflow).convert_documents(documents, report)
    elif args.adapter != "native":
        documents = _convert_to_runs(documents, args, report)
    for location, document in documents:
        if not _is_batch(document):
            yield location, "runs", document
            continue
        for list_name, records in document.items():
            for index, record in enumerate(records):
                record_location = location._replace(item=f"{list_name}[{index}]")
                if isinstance(record, dict):
                    yield record_location, list_name, record
                else:
                    report.add_rejection(record_location, "expected a JSON object")


def _is_batch(document: InputObject) -> bool:
    return bool(document) and all(
        name in LIST_NAMES and isinstance(value, list) for name, value in document.items()
    )


def _convert_to_runs(
    documents: Iterator[tuple[SourceLocation, InputObject]], args: argparse.Namespace, report: UploadReport
) -> Iterator[tuple[SourceLocation, InputObject]]:
    convert_documents(args.adapter, [], args.tenant)  # rejects an unknown adapter before any file is read
    valid_documents = []
    for location, document in documents:
        try:
            convert_documents(args.adapter, [document], args.tenant)
            valid_documents.append(document)
        except ValueError as error:
            report.add_rejection(location, str(error).removeprefix("document 1: "))
    # A run may span several documents and files, so it has no line number.
    location = SourceLocation(args.files[0] if len(args.files) == 1 else f"{len(args.files)} files")
    for run in convert_documents(args.adapter, valid_documents, args.tenant):
        yield location, run


def _read_json_objects(
    filenames: list[str], report: UploadReport
) -> Iterator[tuple[SourceLocation, InputObject]]:
    for filename in filenames:
        display_name = "standard input" if filename == "-" else filename
        is_empty = True
        for document in json_reader.read_documents(filename):
            is_empty = False
            location = SourceLocation(display_name, document.line, document.column)
            if document.error:
                report.add_rejection(location, document.error)
            else:
                yield location, document.value
        if is_empty:
            report.add_rejection(SourceLocation(display_name), "there are no runs in it")
