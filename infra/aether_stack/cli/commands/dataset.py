"""Manage the datasets of a workflow.

A case is a copy of its runs, so retention does not delete it. Deleting its run or its user does.
"""

import argparse
import sys
from pathlib import Path

from pydantic_core import to_json

from aether.case_files import CaseFileError, CaseFileFormat, ColumnNames, encode_cases, parse_cases
from aether.case_files.csv_format import parse_cell
from aether.typed_client import DatasetApi, WorkflowApi, iterate_items
from aether.wire.datasets import (
    MAX_CASES,
    Case,
    CaseAddition,
    CaseChange,
    DatasetSummary,
    RunSelection,
    StoredCase,
)
from aether_stack import output
from aether_stack.cli import api_client
from aether_stack.cli.arguments import add_json_option, parse_positive_integer
from aether_stack.cli.run_filters import add_filter_options, get_filters
from aether_stack.errors import StackError

DEFAULT_SEARCH_LIMIT = 100
DATASET_COLUMNS: output.Columns[DatasetSummary] = {
    "name": lambda dataset: dataset.name,
    "cases": lambda dataset: dataset.case_count,
    "updated_at": lambda dataset: dataset.updated_at,
    "description": lambda dataset: dataset.description,
}
CASE_COLUMNS: output.Columns[StoredCase] = {
    "case_id": lambda case: case.case_id,
    "turns": lambda case: len(case.turns),
    "recorded": lambda case: case.has_recording,
    "input": lambda case: output.format_cell(case.input)[:60],
    "expected_output": lambda case: output.format_cell(case.expected_output)[:60],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    parsers = {}
    for name, handler, help_text in (
        ("list", _list_datasets, "list the datasets"),
        (
            "create",
            _create_dataset,
            "create an empty dataset, or describe one; add and import also create it",
        ),
        ("show", _show_dataset, "list a dataset's cases, or print one"),
        ("add", _add_cases, "add runs by id, by alert or by the filters of `history`, or add one input"),
        ("edit", _edit_case, "change a case"),
        ("remove", _remove_cases, "remove cases"),
        ("import", _import_cases, "add the cases of a JSON Lines, JSON or CSV file"),
        ("export", _export_cases, "write the cases as JSON Lines, or as CSV without their recordings"),
        ("delete", _delete_dataset, "delete a dataset; experiments keep the cases that they ran"),
    ):
        parsers[name] = action = actions.add_parser(name, help=help_text, description=help_text)
        action.set_defaults(handler=handler)
        for positional in ("tenant", "workflow") if name == "list" else ("tenant", "workflow", "name"):
            action.add_argument(positional)
        if name in ("list", "create", "show", "add", "edit", "import"):
            add_json_option(action)
        if name in ("add", "edit"):
            for option in ("--input", "--expected-output"):
                action.add_argument(option, help="text, or a JSON object or array; an empty value is null")
    parsers["create"].add_argument("--description")
    parsers["show"].add_argument("case_id", nargs="?")
    parsers["edit"].add_argument("case_id")
    parsers["remove"].add_argument("case_ids", nargs="+", metavar="case_id")
    _add_selection_arguments(parsers["add"])
    parsers["import"].add_argument("file", help="- is standard input")
    for option in ("--id-column", "--input-column", "--expected-column"):
        parsers["import"].add_argument(option, metavar="NAME", help="if it has none of the usual names")
    parsers["export"].add_argument("--output", "-o", type=Path, help="a new file")
    parsers["export"].add_argument("--format", choices=("jsonl", "csv"), help="default: by the file's suffix")


def _add_selection_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_ids", nargs="*", metavar="run_id")
    parser.add_argument(
        "--alert", type=parse_positive_integer, metavar="ID", help="this alert's example runs"
    )
    parser.add_argument("--expect-recorded", action="store_true", help="expect each run's own output")
    parser.add_argument("--no-session", action="store_true", help="omit the earlier runs of a run's session")
    parser.add_argument(
        "--limit",
        type=parse_positive_integer,
        help=f"maximum number of cases (default: {DEFAULT_SEARCH_LIMIT})",
    )
    add_filter_options(parser)


def run_command(args: argparse.Namespace) -> int:
    with api_client.create_client(timeout=120) as client:
        return args.handler(DatasetApi(client, args.tenant, args.workflow), args) or 0


def _list_datasets(api: DatasetApi, args: argparse.Namespace) -> None:
    empty_message = f"Workflow {args.workflow!r} has no datasets."
    output.print_list(iterate_items(api.list_datasets), DATASET_COLUMNS, empty_message, as_json=args.json)


def _create_dataset(api: DatasetApi, args: argparse.Namespace) -> None:
    dataset = api.create_dataset(args.name, args.description)
    output.print_response(dataset, f"{dataset.name} has {dataset.case_count:,} cases.", as_json=args.json)


def _show_dataset(api: DatasetApi, args: argparse.Namespace) -> None:
    if args.case_id is None:
        cases = iterate_items(api.list_cases, args.name, limit=api_client.MAX_PAGE_SIZE)
        output.print_list(cases, CASE_COLUMNS, f"{args.name} has no cases.", as_json=args.json)
    elif args.json:
        output.print_json(api.get_case(args.name, args.case_id).to_json_object())
    else:
        for name, value in api.get_case(args.name, args.case_id).model_dump(exclude={"recording"}).items():
            output.print_line(f"{name}: {to_json(value).decode()}")


def _report_addition(addition: CaseAddition, args: argparse.Namespace) -> int:
    for skipped in addition.skipped:
        output.print_error(f"{skipped.case_id} was not added: {skipped.reason}")
    counts = f"{addition.added:,} added, {addition.updated:,} updated, {addition.unchanged:,} unchanged"
    if args.json:
        output.print_json(addition.model_dump(exclude={"next"}))
    else:
        output.print_line(f"{args.name}: {counts}.")
    if addition.next:
        output.print_note("more runs match; raise --limit to add them")
    return int(bool(addition.skipped))


def _add_cases(api: DatasetApi, args: argparse.Namespace) -> int:
    filters, expected_output = get_filters(args), parse_cell(args.expected_output or "")
    is_search = any(filters.values()) or args.limit is not None
    if [bool(args.run_ids), args.alert is not None, args.input is not None, is_search].count(True) != 1:
        raise StackError("give exactly one of: run ids, --alert, --input, or filters and --limit")
    if args.input is not None:
        case = Case(input=parse_cell(args.input), expected_output=expected_output)
        return _report_addition(api.add_cases(args.name, [case]), args)
    if args.alert:
        args.run_ids = (
            WorkflowApi(api.client, args.tenant, args.workflow).get_alert(args.alert).example_run_ids
        )
    selection = RunSelection(
        run_ids=None if is_search else args.run_ids,
        expected_output=expected_output,
        expect_recorded_output=args.expect_recorded,
        include_session=not args.no_session,
    )
    max_cases = (args.limit or DEFAULT_SEARCH_LIMIT) if is_search else MAX_CASES
    addition = api.add_runs(args.name, selection, max_cases=max_cases, **filters)
    if addition == CaseAddition():
        output.print_note("no run matches that is not part of a case already")
    return _report_addition(addition, args)


def _edit_case(api: DatasetApi, args: argparse.Namespace) -> None:
    texts = {"input": args.input, "expected_output": args.expected_output}
    if not (fields := {name: parse_cell(text) for name, text in texts.items() if text is not None}):
        raise StackError("give --input or --expected-output")
    case = api.update_case(args.name, args.case_id, CaseChange(**fields))
    output.print_response(case, f"Changed {case.case_id}.", as_json=args.json)


def _remove_cases(api: DatasetApi, args: argparse.Namespace) -> None:
    for case_id in args.case_ids:
        api.delete_case(args.name, case_id)
        output.print_line(f"Removed {case_id}.")


def _import_cases(api: DatasetApi, args: argparse.Namespace) -> int:
    content = sys.stdin.buffer.read() if args.file == "-" else Path(args.file).read_bytes()
    try:
        cases = parse_cases(content, ColumnNames(args.id_column, args.input_column, args.expected_column))
    except CaseFileError as error:
        raise StackError(f"{args.file}: {error}") from None
    return _report_addition(api.add_cases(args.name, cases), args)


def _export_cases(api: DatasetApi, args: argparse.Namespace) -> None:
    is_csv_file = args.output is not None and args.output.suffix.lower() == ".csv"
    file_format: CaseFileFormat = args.format or ("csv" if is_csv_file else "jsonl")
    content = encode_cases(api.iterate_cases(args.name, recordings=file_format == "jsonl"), file_format)
    if args.output is None:
        sys.stdout.buffer.write(content)
    else:
        with output.create_private_file(args.output) as file:
            file.write(content)


def _delete_dataset(api: DatasetApi, args: argparse.Namespace) -> None:
    api.delete_dataset(args.name)
    output.print_line(f"Deleted {args.name}.")
