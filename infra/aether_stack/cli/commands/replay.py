"""Compare a decision's chosen action with a discarded one.

Without --handler, the diff is computed from the record and no code runs. With it, your function runs in
a child process: each @aether.tool query returns its recorded output, and no other tool executes.
Code outside @aether.tool is not contained. Exit status 3 means that the handler raised an exception.
"""

import argparse
import sys
from contextlib import redirect_stdout

from aether import ReplayError, replay
from aether.decision_diff import diff_decision
from aether.replay_setup import load_decision
from aether.wire.decision import FieldDiff, HandlerReplay, ReplayDiff, ToolReplay
from aether_stack import output
from aether_stack.cli.arguments import add_json_option
from aether_stack.errors import StackError

EXIT_HANDLER_ERROR = 3
FIELD_COLUMNS: output.Columns[FieldDiff] = {
    "name": lambda field: field.name,
    "chosen": lambda field: _preserve_precision(field.chosen),
    "alternative": lambda field: _preserve_precision(field.alternative),
    "status": lambda field: field.status,
}
TOOL_COLUMNS: output.Columns[ToolReplay] = {
    "tool": lambda tool: tool.name,
    "status": lambda tool: tool.status,
    "inputs": lambda tool: tool.inputs,
    "outputs": lambda tool: tool.outputs,
    "reason": lambda tool: tool.reason,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("decision", help="the decision's id")
    parser.add_argument("action", help="the discarded alternative")
    parser.add_argument("--handler", metavar="MODULE:FUNCTION", help="or FILE.py:FUNCTION")
    parser.add_argument("--index", type=int, help="the alternative's index, from 0, if its action repeats")
    parser.add_argument("--tenant", help="needed only when several tenants have this decision id")
    parser.add_argument("--no-store", action="store_true", help="do not store the handler's diff")
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    decision = load_decision(args.decision, args.tenant)
    diff = diff_decision(decision, args.action, args.index)
    if args.handler:
        try:
            with redirect_stdout(sys.stderr):
                diff = replay(decision, args.action, args.handler, index=args.index, store=not args.no_store)
        except ReplayError as error:
            raise StackError(f"--handler: {error}") from error
    if args.json:
        output.print_json(diff.model_dump(mode="json"))
    else:
        _print_diff(diff)
    return EXIT_HANDLER_ERROR if isinstance(diff, HandlerReplay) and diff.error else 0


def _preserve_precision(value: object) -> object:
    """Convert a float to text, because a table would round it to three significant digits."""
    return str(value) if isinstance(value, float) else value


def _print_diff(diff: ReplayDiff) -> None:
    cost = "unknown" if diff.opportunity_cost is None else f"{diff.opportunity_cost:+}"
    output.print_line(f"{diff.action} instead of {diff.chosen['action']}: opportunity cost {cost}")
    print()
    output.print_table(diff.fields, FIELD_COLUMNS)
    if diff.tools:
        print()
        output.print_table(diff.tools, TOOL_COLUMNS)
    if isinstance(diff, HandlerReplay):
        outcome = f"raised {diff.error}" if diff.error else f"returned {output.format_cell(diff.result)}"
        storage_note = " The diff is stored." if diff.stored else ""
        output.print_line(f"The handler {outcome}.{storage_note}")
