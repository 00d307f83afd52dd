"""Print a run or a session as a conversation, each message once and oldest first."""

import argparse
import json
from collections.abc import Iterator

from aether.typed_client import WorkflowApi
from aether.wire.transcript import TranscriptMessage
from aether_stack import output
from aether_stack.cli import api_client
from aether_stack.cli.arguments import add_json_option
from aether_stack.errors import StackError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tenant")
    parser.add_argument("workflow")
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("run_id", nargs="?", help="a run id or an attempt id")
    subject.add_argument("--session", metavar="ID", help="print this session instead of one run")
    parser.add_argument("--since", metavar="TIME", help="only the session's runs that started from this time")
    parser.add_argument("--until", metavar="TIME", help="only the session's runs that started before it")
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    if args.session is None and (args.since or args.until):
        raise StackError("--since and --until require --session")
    with api_client.create_client(timeout=120) as client:
        workflow = WorkflowApi(client, args.tenant, args.workflow)
        if args.session is None:
            messages = workflow.get_run_transcript(args.run_id)
        else:
            messages = workflow.get_session_transcript(args.session, since=args.since, until=args.until)
    if args.json:
        output.print_json([message.to_json_object() for message in messages])
        return 0
    if not messages:
        output.print_note("There are no messages to show.")
    for message in messages:
        for line in _format_lines(message):
            output.print_line(line)
    return 0


def _format_lines(message: TranscriptMessage) -> Iterator[str]:
    """Content is indented, so that it cannot be mistaken for a speaker's heading."""
    error_note = "(error)" if message.is_error else None
    yield " ".join(filter(None, (message.role, message.tool_name, error_note))) + ":"
    for line in message.content.expandtabs(4).splitlines():
        yield f"  {line}"
    for call in message.tool_calls:
        yield f"  -> {call.name} {json.dumps(call.arguments, ensure_ascii=False)}"
    yield ""
