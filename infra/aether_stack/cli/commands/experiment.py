"""Run your code on a dataset or on recorded runs, with tools contained, and compare it with a baseline.

`run` and `show` exit 3 on a regression, and 4 with too few cases or missing scores.
"""

import argparse
import sys
from contextlib import redirect_stdout

from aether.client import Client
from aether.experiments import (
    MAX_REPORTED_CASES,
    CaseProblem,
    ExperimentPlan,
    ExperimentResult,
    ExperimentRunner,
    RunQuery,
    load_experiment_result,
)
from aether.replay_setup import contain_import, import_function
from aether.scorers import get_builtin_scorer
from aether.typed_client import ExperimentApi, iterate_items
from aether.wire.comparison import GateOptions
from aether.wire.experiments import Experiment
from aether_stack import output
from aether_stack.cli import api_client, gate
from aether_stack.cli.arguments import add_json_option, parse_positive_integer
from aether_stack.cli.run_filters import add_filter_options, get_filters
from aether_stack.errors import StackError

DEFAULT_MAX_CASES = 200
CLIENT_TIMEOUT_SECONDS = 120
EXPERIMENT_COLUMNS: output.Columns[Experiment] = {
    "name": lambda experiment: experiment.name,
    "created_at": lambda experiment: experiment.created_at,
    "dataset": lambda experiment: experiment.dataset,
    "baseline": lambda experiment: experiment.baseline,
    "trials_run": lambda experiment: f"{experiment.result_count}/{experiment.case_count * experiment.trials}",
    "statuses": lambda experiment: [f"{count} {name}" for name, count in experiment.status_counts.items()],
    "cost_usd": lambda experiment: experiment.cost_usd,
}
PROBLEM_COLUMNS: output.Columns[CaseProblem] = {
    "case": lambda problem: problem.case_id,
    "input": lambda problem: problem.input_preview[:40],
    "problem": lambda problem: problem.description,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="action", required=True)
    for action, handler, help_text in (
        ("run", _run_experiment, "run, resume or replace an experiment, and apply the gate"),
        ("show", _show_experiment, "print an experiment's verdict and worst cases"),
        ("list", _list_experiments, "list the experiments, newest first"),
        ("delete", _delete_experiment, "delete an experiment and its results"),
    ):
        subparser = subparsers.add_parser(action, help=help_text, description=help_text)
        subparser.set_defaults(handler=handler)
        for positional in ("tenant", "workflow") if action == "list" else ("tenant", "workflow", "name"):
            subparser.add_argument(positional)
    _add_run_arguments(subparsers.choices["run"])
    gate.add_report_options(subparsers.choices["show"])
    add_json_option(subparsers.choices["list"])


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--task", required=True, metavar="FILE:FUNCTION", help="called with each case's input"
    )
    parser.add_argument(
        "--scorer",
        action="append",
        default=[],
        metavar="FILE:FUNCTION",
        help="called with (case, output); or a built-in such as exact_match, or judge:NAME",
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--dataset", metavar="NAME")
    source.add_argument("--from-runs", action="store_true", help="replay the runs that the filters select")
    parser.add_argument("--baseline", metavar="EXPERIMENT", help="default: the cases' recorded runs")
    parser.add_argument(
        "--limit", type=parse_positive_integer, help=f"with --from-runs (default: {DEFAULT_MAX_CASES} cases)"
    )
    add_filter_options(parser)
    for option, default, help_text in (
        ("--trials", ExperimentPlan.trials, "executions of each case"),
        ("--concurrency", ExperimentPlan.concurrency, "cases at a time"),
    ):
        parser.add_argument(
            option, type=parse_positive_integer, default=default, help=f"{help_text} (default: {default})"
        )
    parser.add_argument(
        "--timeout",
        type=float,
        default=ExperimentPlan.timeout_seconds,
        help="seconds for each case (default: %(default)g)",
    )
    parser.add_argument("--recorded-model", action="store_true", help="answer model calls from the recording")
    parser.add_argument(
        "--allow-host", action="append", default=[], metavar="HOST", help="let the task connect to it"
    )
    parser.add_argument("--restart", action="store_true", help="discard an interrupted experiment's results")
    gate.add_gate_options(parser)


def run_command(args: argparse.Namespace) -> int:
    with api_client.create_client(CLIENT_TIMEOUT_SECONDS) as client:
        return int(args.handler(client, args))


def _build_plan(args: argparse.Namespace) -> ExperimentPlan:
    filters = get_filters(args)
    if not args.from_runs and (args.limit or any(filters.values())):
        raise StackError("--limit and the filters of runs need --from-runs, not --dataset")
    with contain_import(args.allow_host, args.recorded_model):
        scorers = [
            import_function(name) if ":" in name and not get_builtin_scorer(name) else name
            for name in args.scorer
        ]
    return ExperimentPlan(
        tenant_id=args.tenant,
        workflow_id=args.workflow,
        name=args.name,
        task=args.task,
        cases=RunQuery(filters, args.limit or DEFAULT_MAX_CASES) if args.from_runs else args.dataset,
        scorers=scorers,
        baseline=args.baseline,
        trials=args.trials,
        gate_options=gate.parse_options(GateOptions, args),
        concurrency=args.concurrency,
        timeout_seconds=args.timeout,
        recorded_model=args.recorded_model,
        allowed_hosts=args.allow_host,
        resume=not args.restart,
    )


def _run_experiment(client: Client, args: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr):  # What the task or a scorer prints would corrupt a JSON report.
        result = _execute_experiment(client, args)
    return _report_result(result, args)


def _execute_experiment(client: Client, args: argparse.Namespace) -> ExperimentResult:
    runner = ExperimentRunner(client, _build_plan(args))
    runner.prepare_trials()
    for skipped in runner.skipped_cases:
        output.print_note(f"skipped run {skipped.case_id}: {skipped.reason}")
    trial_count = len(runner.cases) * args.trials
    if finished_count := trial_count - len(runner.pending_trials):
        output.print_note(
            f"resuming after {finished_count:,} of {trial_count:,} trials; --restart discards them"
        )
    try:
        with output.show_progress(args.name, trial_count) as advance_progress:
            advance_progress(finished_count)
            return runner.execute_trials(advance_progress)
    except KeyboardInterrupt:
        output.print_note("interrupted; the same command resumes the experiment")
        raise


def _show_experiment(client: Client, args: argparse.Namespace) -> int:
    return _report_result(load_experiment_result(client, args.tenant, args.workflow, args.name), args)


def _report_result(result: ExperimentResult, args: argparse.Namespace) -> int:
    if gate.write_markdown(args, result.format_markdown()):
        return result.gate.exit_status
    if args.json:
        problems = [problem._asdict() for problem in result.problems]
        output.print_json(result.gate.to_json_object() | {"problems": problems, "url": result.url})
        return result.gate.exit_status
    if result.problems:
        output.print_table(result.problems[:MAX_REPORTED_CASES], PROBLEM_COLUMNS)
        print(f"{result.describe_omitted_cases()}\n".lstrip("\n"))
    gate.print_gate_result(result.gate)
    if result.url:
        output.print_line(result.url)
    return result.gate.exit_status


def _list_experiments(client: Client, args: argparse.Namespace) -> int:
    experiments = iterate_items(ExperimentApi(client, args.tenant, args.workflow).list_experiments)
    empty_message = f"Workflow {args.workflow!r} of tenant {args.tenant!r} has no experiments."
    output.print_list(experiments, EXPERIMENT_COLUMNS, empty_message, as_json=args.json)
    return 0


def _delete_experiment(client: Client, args: argparse.Namespace) -> int:
    ExperimentApi(client, args.tenant, args.workflow).delete_experiment(args.name)
    output.print_line(f"Deleted experiment {args.name}.")
    return 0
