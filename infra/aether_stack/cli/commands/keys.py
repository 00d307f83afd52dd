"""Create, list and revoke API keys."""

import argparse

from aether.typed_client import DeploymentApi, iterate_items
from aether.wire.access import ApiKey
from aether_stack import output
from aether_stack.cli import api_client
from aether_stack.cli.arguments import add_json_option

ROLES = ("agent", "viewer", "auditor", "operator", "admin")
KEY_COLUMNS: output.Columns[ApiKey] = {
    "username": lambda key: key.username,
    "name": lambda key: key.name,
    "role": lambda key: key.role,
    "tenant_id": lambda key: key.tenant_id or "(all)",
    "created_at": lambda key: key.created_at,
    "revoked_at": lambda key: key.revoked_at,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="action", required=True)
    create_parser = subparsers.add_parser("create", help="create a key and print its password once")
    create_parser.add_argument("name", help="the person or service that will use the key")
    create_parser.add_argument(
        "--role", choices=ROLES, type=str.lower, default="agent", help="default: agent"
    )
    scope_group = create_parser.add_mutually_exclusive_group(required=True)
    scope_group.add_argument("--tenant", help="the only tenant that the key can access")
    scope_group.add_argument("--all-tenants", action="store_true")
    list_parser = subparsers.add_parser("list", help="list keys, without their passwords")
    revoke_parser = subparsers.add_parser("revoke", help="revoke a key and its dashboard sessions")
    revoke_parser.add_argument("username")
    for subparser in (create_parser, list_parser, revoke_parser):
        add_json_option(subparser)


def run_command(args: argparse.Namespace) -> int:
    with api_client.create_client() as client:
        api = DeploymentApi(client)
        match args.action:
            case "create":
                _create_key(api, args)
            case "list":
                keys = iterate_items(api.list_keys)
                output.print_list(keys, KEY_COLUMNS, "There are no keys.", as_json=args.json)
            case "revoke":
                key = api.revoke_key(args.username)
                output.print_response(key, f"Revoked {key.username} ({key.name}).", as_json=args.json)
    return 0


def _create_key(api: DeploymentApi, args: argparse.Namespace) -> None:
    key = api.create_key(args.name, args.role, args.tenant)
    if args.json:
        output.print_json(key.to_json_object())
    else:
        print("# The password is shown only this once.")
        print(f"export AETHER_MONITORING_USERNAME={key.username}")
        print(f"export AETHER_MONITORING_PASSWORD={key.password}")
