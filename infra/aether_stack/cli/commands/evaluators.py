"""Manage the LLM judges that score production runs, and apply your own scorers to stored runs."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, get_args

from aether.replay_setup import contain_import, import_function
from aether.scorers import get_builtin_scorer, score_runs
from aether.typed_client import EvaluatorApi
from aether.wire.evaluators import (
    Agreement,
    Evaluation,
    EvaluationState,
    Evaluator,
    EvaluatorDefinition,
    JudgedRun,
    OutputType,
)
from aether_stack import output
from aether_stack.cli import api_client
from aether_stack.cli.arguments import add_json_option, parse_positive_integer

REQUEST_TIMEOUT_SECONDS = 660  # longer than the maximum of AETHER_LLM_TIMEOUT
ACTION_HELP = {
    "list": "list the evaluators, with their spending and their agreement with people's feedback",
    "try": "judge ten stored runs and save nothing; options override a saved evaluator of this name",
    "create": "start scoring a sample of new runs",
    "update": "change the given options",
    "pause": "stop sampling and scoring",
    "resume": "score new runs again",
    "results": "list the sampled runs, each with its score or error",
    "retry": "queue the failed and skipped runs again",
    "delete": "delete the evaluator; its scores stay",
    "apply": "apply scorers to stored runs, here, and store the scores; exit 1 if a scorer fails",
}


def _describe_state(evaluator: Evaluator) -> str:
    return "paused" if evaluator.paused else "over budget" if evaluator.budget_exhausted else "active"


def _describe_agreement(agreement: Agreement) -> str:
    kappa = "undefined" if agreement.kappa is None else f"{agreement.kappa:.2f}"
    return f"{agreement.feedback_name}: {agreement.agreed_count} of {agreement.run_count}, kappa {kappa}"


EVALUATOR_COLUMNS: output.Columns[Evaluator] = {
    "name": lambda evaluator: evaluator.name,
    "state": _describe_state,
    "sample_rate": lambda evaluator: evaluator.sample_rate,
    "spent_today": lambda evaluator: f"${evaluator.spent_today_usd:.4f} of ${evaluator.daily_budget_usd:g}",
    "runs": lambda evaluator: [f"{count} {state}" for state, count in evaluator.counts.items() if count],
    "agreement": lambda evaluator: [_describe_agreement(agreement) for agreement in evaluator.agreements],
}
JUDGED_RUN_COLUMNS: output.Columns[JudgedRun] = {
    "run_id": lambda item: item.run_id,
    "value": lambda item: item.value,
    "feedback": lambda item: [f"{name}={output.format_cell(value)}" for name, value in item.feedback.items()],
    "reason": lambda item: f"error: {item.error}" if item.error else item.reason,
}
EVALUATION_COLUMNS: output.Columns[Evaluation] = {"state": lambda item: item.state, **JUDGED_RUN_COLUMNS}


def _add_definition_options(parser: argparse.ArgumentParser) -> None:
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", help="what to judge, such as 'Did the agent solve the request?'")
    prompt.add_argument("--prompt-file", type=Path, help="a text file with the prompt")
    parser.add_argument("--output-type", choices=get_args(OutputType), help="default: boolean")
    parser.add_argument("--label", dest="labels", action="append", help="an allowed label; repeat it")
    parser.add_argument("--min-value", type=float, help="of a number (default: 0)")
    parser.add_argument("--max-value", type=float, help="of a number (default: 1)")
    parser.add_argument("--sample-rate", type=float, help="the share of runs to score (default: 0.1)")
    parser.add_argument("--environment", help="only this environment's runs; an empty value selects all")
    parser.add_argument("--daily-budget-usd", type=float, help="for each UTC day (default: 5)")


def _add_apply_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scorer", action="append", required=True, help="a built-in, judge:NAME or FILE:FUNCTION; repeat it"
    )
    parser.add_argument("--environment", action="append", help="only this environment's runs")
    parser.add_argument("--since", help="only runs that started at or after this time")
    parser.add_argument("--text", help="only runs whose content has all these words")
    parser.add_argument("--score", action="append", metavar="FILTER", help="as in history, such as '!NAME'")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for action, help_text in ACTION_HELP.items():
        subparser = actions.add_parser(action, help=help_text, description=help_text)
        subparser.add_argument("tenant")
        subparser.add_argument("workflow")
        if action not in ("list", "apply"):
            subparser.add_argument("name")
        if action in ("try", "create", "update"):
            _add_definition_options(subparser)
        if action == "results":
            subparser.add_argument("--state", choices=get_args(EvaluationState))
        if action == "apply":
            _add_apply_options(subparser)
        if action in ("results", "apply"):
            subparser.add_argument("--limit", type=parse_positive_integer, default=100, help="default: 100")
        add_json_option(subparser)


def _build_definition(args: argparse.Namespace, saved: Evaluator | None) -> EvaluatorDefinition:
    fields = EvaluatorDefinition.model_fields
    changes: dict[str, Any] = {
        name: value for name in fields if (value := getattr(args, name, None)) is not None
    }
    if args.prompt_file:
        changes["prompt"] = args.prompt_file.read_text("utf-8-sig")
    if args.labels:
        changes.setdefault("output_type", "label")
    elif args.output_type in ("boolean", "number"):
        changes["labels"] = []
    if args.environment == "":
        changes["environment"] = None
    if saved is None and "prompt" not in changes:
        raise ValueError("a new evaluator needs --prompt or --prompt-file")
    return saved.build_definition(**changes) if saved else EvaluatorDefinition(**changes)


def _apply_scorers(api: EvaluatorApi, args: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr), contain_import():  # The file may also hold the agent's top-level code.
        scorers = [
            import_function(name) if ":" in name and not get_builtin_scorer(name) else name
            for name in args.scorer
        ]
    filters = {name: getattr(args, name) for name in ("environment", "since", "text", "score")}
    with redirect_stdout(sys.stderr):  # What a scorer prints would corrupt a JSON report.
        scorings = score_runs(
            args.tenant, args.workflow, scorers, max_runs=args.limit, client=api.client, **filters
        )
    if args.json:
        output.print_json({run_id: vars(scoring) for run_id, scoring in scorings.items()})
    elif scorings:
        columns: output.Columns[str] = {
            "run_id": str,
            "scores": lambda run_id: scorings[run_id].scores or None,
            "errors": lambda run_id: scorings[run_id].errors or None,
        }
        output.print_table(scorings, columns)
    else:
        print("No run matches.")
    return int(any(scoring.errors for scoring in scorings.values()))


def _save_evaluator(api: EvaluatorApi, args: argparse.Namespace) -> Evaluator:
    if args.action == "create":
        return api.create_evaluator(_build_definition(args, None))
    saved = api.get_evaluator(args.name)
    if args.action == "update":
        return api.update_evaluator(_build_definition(args, saved))
    return api.update_evaluator(saved.build_definition(paused=args.action == "pause"))


def run_command(args: argparse.Namespace) -> int:
    with api_client.create_client(REQUEST_TIMEOUT_SECONDS) as client:
        api = EvaluatorApi(client, args.tenant, args.workflow)
        if args.action == "apply":
            return _apply_scorers(api, args)
        evaluators = api.list_evaluators()
        if evaluators.model is None and args.action != "try":
            output.print_note(
                "no run is judged until the server has AETHER_LLM_BASE_URL and AETHER_LLM_MODEL"
            )
        match args.action:
            case "list":
                message = "This workflow has no evaluators."
                output.print_list(evaluators.items, EVALUATOR_COLUMNS, message, as_json=args.json)
            case "try":
                saved = next((item for item in evaluators.items if item.name == args.name), None)
                items = api.try_evaluator(_build_definition(args, saved)).items
                output.print_list(items, JUDGED_RUN_COLUMNS, "There is no run to judge.", as_json=args.json)
                return int(any(item.error for item in items))
            case "results":
                results = api_client.fetch_items(
                    args.limit, api.list_evaluations, args.name, state=args.state
                )
                output.print_list(results, EVALUATION_COLUMNS, "No sampled run matches.", as_json=args.json)
            case "retry":
                result = api.retry_evaluations(args.name)
                output.print_response(result, f"Runs queued again: {result.queued}.", as_json=args.json)
            case "delete":
                message = f"Deleted {args.name}. Its scores stay."
                output.print_response(api.delete_evaluator(args.name), message, as_json=args.json)
            case _:
                evaluator = _save_evaluator(api, args)
                message = f"Saved {evaluator.name}, which is {_describe_state(evaluator)}."
                output.print_response(evaluator, message, as_json=args.json)
    return 0
