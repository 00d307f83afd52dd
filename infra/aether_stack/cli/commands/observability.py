"""Compare what an agent reported with the records of an independent witness.

Exit status: 0 consistent, 3 inconsistent or inconclusive, 2 invalid input or a file error.
No existing file is overwritten.
"""

import argparse
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from aether.evidence import MAX_EVIDENCE_BYTES, Evidence, EvidenceError, Report, analyze, evidence_of_run
from aether.typed_client import DeploymentApi, WorkflowApi
from aether.wire.fields import format_validation_error
from aether_stack import output
from aether_stack.cli import api_client
from aether_stack.cli.arguments import add_json_option
from aether_stack.cli.journal_reader import read_journal
lazy from aether.evidence.exercise import run_exercise

EXIT_CONSISTENT = 0
EXIT_INVALID_INPUT = 2
EXIT_NOT_CONSISTENT = 3
EXERCISE_COLUMNS: output.Columns[dict[str, Any]] = {
    "case": lambda case: case["name"],
    "status": lambda case: case["report"]["status"],
    "expected_finding": lambda case: case["expected_finding"],
    "passed": lambda case: case["passed"],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(metavar="ACTION", required=True)

    subparser = subparsers.add_parser("analyze", help="compare the two sides of an evidence file")
    subparser.add_argument("input", metavar="IN", help="the evidence; - is standard input")
    subparser.add_argument("output", metavar="OUT", nargs="?", type=Path, help="a new file for the report")
    subparser.add_argument("--remote", action="store_true", help="analyze in the API; exit 0 for any report")
    subparser.set_defaults(handler=_analyze_evidence_file)
    add_json_option(subparser)

    subparser = subparsers.add_parser("validate", help="run the fault exercise against a loopback service")
    subparser.add_argument("--output", metavar="DIR", required=True, type=Path, help="a new directory")
    subparser.add_argument("--tenant", default="default")
    subparser.set_defaults(handler=_run_fault_exercise)
    add_json_option(subparser)

    subparser = subparsers.add_parser("export", help="print a stored run as evidence")
    _add_run_arguments(subparser)
    subparser.add_argument("journal", nargs="?", help="a journal that supplies the witnesses")
    subparser.set_defaults(handler=_export_evidence)

    subparser = subparsers.add_parser("compare", help="compare a stored run with a service's journal")
    _add_run_arguments(subparser)
    subparser.add_argument("journal", help="JSON Lines, a JSON array, or a .csv or .tsv file")
    subparser.add_argument("--output", metavar="OUT", type=Path, help="a new file for the report")
    subparser.set_defaults(handler=_compare_run_with_journal)
    add_json_option(subparser)


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("tenant", "workflow", "run"):
        parser.add_argument(name)
    parser.add_argument(
        "--uncertainty-ms", type=float, metavar="MS", help="the maximum error of either clock"
    )


def run_command(args: argparse.Namespace) -> int:
    try:
        return int(args.handler(args))
    except BrokenPipeError:
        raise
    except OSError as error:
        output.print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except ValidationError as error:
        output.print_error(format_validation_error(error))
    except EvidenceError as error:
        output.print_error(str(error))
    return EXIT_INVALID_INPUT


def _analyze_evidence_file(args: argparse.Namespace) -> int:
    with sys.stdin.buffer if args.input == "-" else Path(args.input).open("rb") as file:
        content = file.read(MAX_EVIDENCE_BYTES + 1)
    if args.remote:
        with api_client.create_client() as client:
            response = DeploymentApi(client).analyze_evidence(content)
        _output_report(args, response.data, response.to_json_object())
        return 0
    try:
        report = analyze(content)
    except EvidenceError as error:
        raise EvidenceError(f"{args.input}: {error}") from None
    _output_report(args, report, report.model_dump(mode="json"))
    return _get_exit_status(report)


def _compare_run_with_journal(args: argparse.Namespace) -> int:
    report = analyze(_build_run_evidence(args))
    _output_report(args, report, report.model_dump(mode="json"))
    return _get_exit_status(report)


def _export_evidence(args: argparse.Namespace) -> int:
    sys.stdout.buffer.write(_build_run_evidence(args).to_bytes())
    return 0


def _run_fault_exercise(args: argparse.Namespace) -> int:
    evidence, result = run_exercise(args.tenant)
    args.output.mkdir(mode=0o700, parents=True)
    _write_new_file(args.output / "evidence.json", evidence.to_bytes())
    _write_new_file(args.output / "validation.json", _encode_json(result))
    if args.json:
        output.print_json(result)
    else:
        cases = [case | {"name": name} for name, case in result["cases"].items()]
        output.print_table(cases, EXERCISE_COLUMNS)
        print(f"status: {result['status']}, effect_count: {result['effect_count']}")
    return EXIT_CONSISTENT if result["status"] == "passed" else EXIT_NOT_CONSISTENT


def _build_run_evidence(args: argparse.Namespace) -> Evidence:
    with api_client.create_client() as client:
        run = WorkflowApi(client, args.tenant, args.workflow).get_run(args.run).run
    journal = read_journal(args.journal) if args.journal else ()
    return evidence_of_run(run, journal, uncertainty_ms=args.uncertainty_ms)


def _output_report(args: argparse.Namespace, report: Report, json_document: Mapping[str, object]) -> None:
    """Write `json_document` to the output file, if any. Print it with --json, or else print `report`."""
    if args.output:
        _write_new_file(args.output, _encode_json(json_document))
    if args.json:
        output.print_json(json_document)
        return
    print(report.summary)
    for finding in report.findings:
        event_suffix = f" [{finding.event_ids[0]}]" if finding.event_ids else ""
        output.print_line(f"  {finding.kind}: {finding.summary}{event_suffix}")


def _get_exit_status(report: Report) -> int:
    return EXIT_CONSISTENT if report.status == "consistent" else EXIT_NOT_CONSISTENT


def _encode_json(document: Mapping[str, object]) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def _write_new_file(path: Path, content: bytes) -> None:
    with output.create_private_file(path) as file:
        file.write(content)
