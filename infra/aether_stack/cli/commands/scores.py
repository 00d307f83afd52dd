"""List and set which values of each score are better. Comparisons, experiments and alerts all use it."""

import argparse
from typing import get_args

from aether.typed_client import WorkflowApi
from aether.wire.scores import Direction, ScoreDirection, ScoreDirectionRequest
from aether_stack import output
from aether_stack.cli import api_client
from aether_stack.cli.arguments import add_json_option

DIRECTION_COLUMNS: output.Columns[ScoreDirection] = {
    "name": lambda score: score.name,
    "better": lambda score: score.direction,
    "good_labels": lambda score: score.good_labels,
    "bad_labels": lambda score: score.bad_labels,
    "other_labels": lambda score: score.neutral_labels,
    "default": lambda score: score.is_default,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="action", required=True)
    for action, help_text in (
        ("list", "list each score's direction"),
        ("set", "replace a score's direction and labels"),
        ("reset", "restore the direction that the score's name implies"),
    ):
        subparser = subparsers.add_parser(action, help=help_text)
        subparser.add_argument("tenant")
        subparser.add_argument("workflow")
        if action != "list":
            subparser.add_argument("name")
        if action == "set":
            subparser.add_argument("direction", choices=get_args(Direction), help="which numbers are better")
            subparser.add_argument("--good", action="append", default=[], metavar="LABEL")
            subparser.add_argument("--bad", action="append", default=[], metavar="LABEL")
        add_json_option(subparser)


def run_command(args: argparse.Namespace) -> int:
    with api_client.create_client() as client:
        workflow = WorkflowApi(client, args.tenant, args.workflow)
        if args.action == "set":
            request = ScoreDirectionRequest(
                direction=args.direction, good_labels=args.good, bad_labels=args.bad
            )
            scores = [workflow.put_score_direction(args.name, request)]
        elif args.action == "reset":
            scores = [workflow.delete_score_direction(args.name)]
        else:
            scores = workflow.list_score_directions().items
    output.print_list(scores, DIRECTION_COLUMNS, "No recent run has a score.", as_json=args.json)
    return 0
