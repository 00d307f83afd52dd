"""List, give, change and withdraw feedback on a run."""

import argparse
import json
from contextlib import suppress

from aether.typed_client import DeploymentApi, WorkflowApi
from aether.wire.feedback import LABEL_SCORE, THUMBS_SCORE, Feedback
from aether.wire.response import format_timestamp
from aether.wire.run import ScoreValue
from aether_stack import output
from aether_stack.cli import api_client
from aether_stack.cli.arguments import add_json_option


def _parse_score(text: str) -> tuple[str, ScoreValue]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    with suppress(ValueError):
        if isinstance(parsed := json.loads(value, parse_constant=str), int | float):
            return name, parsed
    return name, value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tenant")
    parser.add_argument("workflow")
    parser.add_argument("run_id")
    parser.add_argument("--thumbs", choices=("up", "down"), type=str.lower)
    parser.add_argument("--label", help="an empty value removes yours")
    parser.add_argument("--comment", help="an empty value removes yours")
    parser.add_argument(
        "--score",
        action="append",
        default=[],
        type=_parse_score,
        metavar="NAME=VALUE",
        help="any other score: a number, true, false or a label; an empty value removes yours",
    )
    parser.add_argument("--withdraw", action="store_true", help="remove all of your feedback on the run")
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    changes: dict[str, ScoreValue] = dict(args.score)
    if args.thumbs:
        changes[THUMBS_SCORE] = args.thumbs == "up"
    if args.label is not None:
        changes[LABEL_SCORE] = args.label
    has_changes = bool(changes) or args.comment is not None
    if args.withdraw and has_changes:
        raise ValueError("--withdraw cannot be combined with --thumbs, --label, --score or --comment")
    with api_client.create_client() as client:
        workflow = WorkflowApi(client, args.tenant, args.workflow)
        if args.withdraw:
            workflow.delete_feedback(args.run_id)
        elif has_changes:
            _update_feedback(workflow, args.run_id, changes, args.comment)
        entries = workflow.list_feedback(args.run_id).items
    if args.json:
        output.print_json([entry.to_json_object() for entry in entries])
    elif not entries:
        print("This run has no feedback.")
    else:
        for entry in entries:
            _print_feedback(entry)
    return 0


def _update_feedback(
    workflow: WorkflowApi, run_id: str, changes: dict[str, ScoreValue], comment: str | None
) -> None:
    """Keep the parts of the caller's feedback that the command does not name."""
    username = DeploymentApi(workflow.client).get_current_caller().username
    for entry in workflow.list_feedback(run_id).items:
        if entry.author == username:
            changes = entry.scores | changes
            comment = entry.comment if comment is None else comment
    scores = {name: value for name, value in changes.items() if value != ""}
    if scores or comment:
        workflow.put_feedback(run_id, scores, comment)
    else:
        workflow.delete_feedback(run_id)


def _print_feedback(entry: Feedback) -> None:
    """Print one field on each line, because a table would truncate the comment."""
    output.print_line(f"{entry.author_name} ({entry.author})  {format_timestamp(entry.scored_at)}")
    for name, value in entry.scores.items():
        output.print_line(f"    {name}: {json.dumps(value, ensure_ascii=False)}")
    if entry.comment:
        output.print_line(f"    comment: {entry.comment}")
