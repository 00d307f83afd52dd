"""Choose which Supabase users may query a tenant directly."""

import argparse
from uuid import UUID

from aether.typed_client import DeploymentApi, iterate_items
from aether.wire.access import Member
from aether_stack import output
from aether_stack.cli import api_client
from aether_stack.cli.arguments import add_json_option

UPDATE_ACTION_HELP = {"add": "grant a user read access to a tenant", "remove": "revoke that access"}
MEMBER_COLUMNS: output.Columns[Member] = {
    "tenant_id": lambda member: member.tenant_id,
    "user_id": lambda member: member.user_id,
    "added_at": lambda member: member.added_at,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="action", required=True)
    for name, help_text in UPDATE_ACTION_HELP.items():
        subparser = subparsers.add_parser(name, help=help_text)
        subparser.add_argument("tenant")
        subparser.add_argument("user_id", type=UUID, help="the UID under Authentication, Users in Supabase")
    add_json_option(subparsers.add_parser("list", help="list members"))


def run_command(args: argparse.Namespace) -> int:
    with api_client.create_client() as client:
        api = DeploymentApi(client)
        match args.action:
            case "list":
                members = iterate_items(api.list_members)
                output.print_list(members, MEMBER_COLUMNS, "No members.", as_json=args.json)
            case "add":
                api.add_member(args.tenant, str(args.user_id))
                output.print_line(f"{args.user_id} can now read {args.tenant}.")
            case "remove":
                api.remove_member(args.tenant, str(args.user_id))
                output.print_line(f"{args.user_id} can no longer read {args.tenant}.")
    return 0
