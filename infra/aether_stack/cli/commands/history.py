"""List a workflow's runs, newest first."""

import argparse

from aether.typed_client import WorkflowApi
from aether.wire.assessment import describe_outcome
from aether.wire.history import RunSummary
from aether_stack import output
from aether_stack.cli import api_client
from aether_stack.cli.arguments import add_json_option, parse_positive_integer
from aether_stack.cli.run_filters import add_filter_options, get_filters

RUN_COLUMNS: output.Columns[RunSummary] = {
    "run_id": lambda run: run.run_id,
    "started_at": lambda run: run.started_at,
    "status": lambda run: run.status,
    "step_count": lambda run: run.step_count,
    "risk_score": lambda run: run.risk_score,
    "severity": lambda run: run.severity,
    "guardrail_verdict": lambda run: run.guardrail_verdict,
    "outcome": lambda run: describe_outcome(run.guardrail_stopped),
    "signal_kinds": lambda run: run.signal_kinds,
    "scores": lambda run: [f"{name}={output.format_cell(value)}" for name, value in run.scores.items()],
}
SEARCH_COLUMNS: output.Columns[RunSummary] = {
    **{name: RUN_COLUMNS[name] for name in ("run_id", "started_at", "status")},
    "snippet": lambda run: run.snippet.text if run.snippet else None,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tenant")
    parser.add_argument("workflow")
    parser.add_argument(
        "--limit", type=parse_positive_integer, default=20, help="maximum number of runs (default: 20)"
    )
    add_filter_options(parser)
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    with api_client.create_client() as client:
        workflow = WorkflowApi(client, args.tenant, args.workflow)
        runs = api_client.fetch_items(args.limit, workflow.list_runs, **get_filters(args))
    empty_message = f"Tenant {args.tenant!r} has no such runs of workflow {args.workflow!r}."
    output.print_list(runs, SEARCH_COLUMNS if args.text else RUN_COLUMNS, empty_message, as_json=args.json)
    return 0
