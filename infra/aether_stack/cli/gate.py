"""The options and the output that the commands `compare` and `experiment` share."""

import argparse
import sys
from pathlib import Path

from aether import gate_report
from aether.wire.comparison import GateOptions, GateResult
from aether_stack import output
from aether_stack.cli.arguments import add_json_option

_LIST_METAVARS = {"min_score": "NAME=NUMBER", "lower_is_better": "SCORE"}


def add_gate_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the gate")
    for name, field in GateOptions.model_fields.items():
        flag, help_text = "--" + name.replace("_", "-"), field.description
        if field.annotation is float:
            group.add_argument(flag, type=float, help=f"{help_text} Default: {field.default}")
        elif field.annotation is bool:
            group.add_argument(flag, action="store_true", default=None, help=help_text)
        else:
            group.add_argument(
                flag, action="append", metavar=_LIST_METAVARS.get(name, "NAME"), help=help_text
            )
    add_report_options(parser)


def add_report_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--markdown",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write a summary for a pull request to FILE, or print it instead of the table",
    )
    add_json_option(parser)


def parse_options[Options: GateOptions](model: type[Options], args: argparse.Namespace) -> Options:
    values = {name: getattr(args, name) for name in model.model_fields}
    return model.model_validate({name: value for name, value in values.items() if value is not None})


def write_markdown(args: argparse.Namespace, markdown: str) -> bool:
    """Write `markdown` where --markdown says. Returns whether that is standard output."""
    if args.markdown == "-":
        sys.stdout.write(markdown)
    elif args.markdown:
        Path(args.markdown).write_text(markdown, encoding="utf-8")
    return bool(args.markdown == "-")


def print_gate_result(result: GateResult) -> None:
    output.print_table(gate_report.select_reported_metrics(result), gate_report.METRIC_COLUMNS)
    print()
    output.print_line(f"{gate_report.describe_sample(result)} {result.summary}")
    if sensitivity := gate_report.describe_sensitivity(result):
        output.print_line(sensitivity)
    output.print_line(f"{gate_report.describe_verdict(result)}.")
