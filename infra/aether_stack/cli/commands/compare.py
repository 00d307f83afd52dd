"""Compare two variants of a workflow; exit 3 on a regression, 4 with too few runs or missing scores."""

import argparse
from typing import get_args

from aether.gate_report import format_markdown
from aether.typed_client import WorkflowApi
from aether.wire.comparison import ComparisonOptions, VariantDimension
from aether_stack import output
from aether_stack.cli import api_client, gate
from aether_stack.cli.arguments import parse_positive_integer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tenant")
    parser.add_argument("workflow")
    parser.add_argument("a", help="the baseline; a period is START/END, and a prompt [NAME:]VERSION")
    parser.add_argument("b", help="the variant under test")
    parser.add_argument(
        "--by", choices=get_args(VariantDimension), default="version", help="default: version"
    )
    parser.add_argument("--environment", help="only this environment's runs")
    parser.add_argument(
        "--max-runs", type=parse_positive_integer, help="the newest runs of each variant (default: 2000)"
    )
    gate.add_gate_options(parser)


def run_command(args: argparse.Namespace) -> int:
    options = gate.parse_options(ComparisonOptions, args)
    with api_client.create_client() as client:
        workflow = WorkflowApi(client, args.tenant, args.workflow)
        comparison = workflow.compare_variants(args.by, args.a, args.b, options)
    if not gate.write_markdown(args, format_markdown(comparison)):
        if args.json:
            output.print_json(comparison.to_json_object())
        else:
            gate.print_gate_result(comparison)
    return comparison.exit_status
