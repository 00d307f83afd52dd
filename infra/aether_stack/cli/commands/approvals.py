"""List, approve and deny approval requests."""

import argparse
import json

from aether.typed_client import DeploymentApi
from aether.wire.guardrails import ApprovalRequest
from aether.wire.response import format_timestamp
from aether_stack import output
from aether_stack.cli import api_client
from aether_stack.cli.arguments import add_json_option, parse_positive_integer

STATES = ("pending", "approved", "used", "denied", "timed_out", "expired", "all")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "approve", "deny"), default="list")
    parser.add_argument("id", nargs="?", type=parse_positive_integer, help="the request to approve or deny")
    parser.add_argument("--note", help="stored with the decision; a denial's note is returned to the agent")
    parser.add_argument("--tenant")
    parser.add_argument("--workflow")
    parser.add_argument("--state", choices=STATES, type=str.lower, default="pending", help="default: pending")
    parser.add_argument("--limit", type=parse_positive_integer, default=50)
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    if (args.action == "list") != (args.id is None):
        raise ValueError("approve and deny require a request id, and list does not accept one")
    with api_client.create_client() as client:
        if args.action == "list":
            _list_requests(DeploymentApi(client), args)
        else:
            _decide_request(DeploymentApi(client), args)
    return 0


def _list_requests(api: DeploymentApi, args: argparse.Namespace) -> None:
    state = None if args.state == "all" else args.state
    requests = api_client.fetch_items(
        args.limit, api.list_approvals, state=state, tenant_id=args.tenant, workflow_id=args.workflow
    )
    if args.json:
        output.print_json([request.to_json_object() for request in requests])
    elif not requests:
        print("There are no such requests.")
    else:
        for request in requests:
            _print_request(request)


def _decide_request(api: DeploymentApi, args: argparse.Namespace) -> None:
    submit_decision = api.approve_request if args.action == "approve" else api.deny_request
    request = submit_decision(args.id, args.note)
    if args.json:
        output.print_json(request.to_json_object())
    else:
        _print_request(request)


def _print_request(request: ApprovalRequest) -> None:
    """Print one field on each line, because a table would truncate the arguments under review."""
    scope = f"{request.tenant_id}/{request.workflow_id}/{request.environment}"
    output.print_line(f"{request.id}  {request.state}  {request.action}  in {scope}")
    fields = {
        "run_id": request.run_id,
        "user_id": request.user_id,
        "expires_at": format_timestamp(request.expires_at),
        "decided_by": request.decided_by,
        "reason": request.reason,
        "arguments": json.dumps(request.arguments),
    }
    for name, value in fields.items():
        if value:
            output.print_line(f"    {name}: {value}")
