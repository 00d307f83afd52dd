"""Set when a tenant's runs move to object storage, and show the archive's status."""

import argparse

from aether.typed_client import DeploymentApi
from aether.wire.archive import ArchiveStatus
from aether_stack import output
from aether_stack.cli import api_client
from aether_stack.cli.arguments import add_json_option

ACTION_HELP = {
    "status": "show the setting, what is archived, the backlog and the last error",
    "set": "archive the content of runs that are older than a number of days",
    "off": "stop archiving; archived runs stay in the archive, and still open",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="action", required=True)
    for name, help_text in ACTION_HELP.items():
        subparser = subparsers.add_parser(name, help=help_text)
        subparser.add_argument("tenant")
        if name == "set":
            subparser.add_argument("days", type=int)
        add_json_option(subparser)


def _describe_status(status: ArchiveStatus) -> list[str]:
    lines = [
        f"Runs are archived after {status.days} day{'s' * (status.days != 1)}."
        if status.days
        else "Archiving is off.",
        f"Archived runs: {status.run_count:,} ({status.byte_count:,} bytes)",
        f"Runs waiting: {status.backlog_run_count:,}",
    ]
    if not status.is_configured:
        lines.append("This deployment has no archive: AETHER_ARCHIVE_URL is not set.")
    if status.pending_erasure_count:
        lines.append(f"Objects with deleted runs to erase: {status.pending_erasure_count:,}")
    if status.unverified_object_count:
        lines.append(
            f"Objects not found at the current AETHER_ARCHIVE_URL yet: {status.unverified_object_count:,}"
        )
    if status.last_error:
        lines.append(f"Last error, at {output.format_cell(status.last_error_at)}: {status.last_error}")
    return lines


def run_command(args: argparse.Namespace) -> int:
    with api_client.create_client() as client:
        api = DeploymentApi(client)
        if args.action == "status":
            status = api.get_archive(args.tenant)
        else:
            status = api.set_archive(args.tenant, args.days if args.action == "set" else None)
    if args.json:
        output.print_json(status.model_dump(mode="json"))
    else:
        for line in _describe_status(status):
            output.print_line(line)
    return 0
