"""List and update alerts, and pin a reference period."""

import argparse

from aether.typed_client import DeploymentApi, WorkflowApi
from aether.wire.alerts import Alert, AlertHistoryEntry, ShiftChange
from aether_stack import output
from aether_stack.cli import api_client
from aether_stack.cli.arguments import add_json_option, parse_positive_integer

STATES = ("live", "open", "acknowledged", "snoozed", "resolved", "accepted")
UPDATE_ACTION_HELP = {
    "acknowledge": "mark an alert as under investigation",
    "snooze": "suspend an alert; it reopens if its condition persists",
    "accept": "close an alert, and use its behaviour as the new baseline",
    "resolve": "close an alert whose cause is fixed",
    "reopen": "undo any of these, and restore the baseline",
}
ALERT_COLUMNS: output.Columns[Alert] = {
    "id": lambda alert: alert.id,
    "tenant_id": lambda alert: alert.tenant_id,
    "workflow_id": lambda alert: alert.workflow_id,
    "type": lambda alert: alert.type,
    "state": lambda alert: alert.state,
    "severity": lambda alert: alert.severity,
    "detected_at": lambda alert: alert.detected_at,
    "run_count": lambda alert: alert.run_count,
    "summary": lambda alert: alert.summary,
}
CHANGE_COLUMNS: output.Columns[ShiftChange] = {
    "change": lambda change: change.label,
    "before": lambda change: f"{change.before:.0%}",
    "after": lambda change: f"{change.after:.0%}",
}
HISTORY_COLUMNS: output.Columns[AlertHistoryEntry] = {
    "time": lambda entry: entry.created_at,
    "action": lambda entry: entry.action,
    "by": lambda entry: entry.actor or "Aether",
    "note": lambda entry: entry.note,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_filter_options(parser)
    add_json_option(parser)
    parser.set_defaults(action="list", tenant=None, workflow=None, limit=20)
    parser.set_defaults(note=None, since=None, until=None, hours=None)
    subparsers = parser.add_subparsers(dest="action")

    def add_action(name: str, help_text: str, nargs: str | None = None) -> argparse.ArgumentParser:
        # A subparser's default would overwrite an option that precedes the action.
        subparser = subparsers.add_parser(name, help=help_text, argument_default=argparse.SUPPRESS)
        subparser.add_argument("tenant", nargs=nargs)
        subparser.add_argument("workflow", nargs=nargs)
        add_json_option(subparser)
        return subparser

    _add_filter_options(add_action("list", "list alerts, newest first (the default)", nargs="?"))
    show_parser = add_action("show", "show an alert's changes, causes, example runs and history")
    show_parser.add_argument("id", type=parse_positive_integer)
    for name, help_text in UPDATE_ACTION_HELP.items():
        update_parser = add_action(name, help_text)
        update_parser.add_argument("id", type=parse_positive_integer)
        update_parser.add_argument("--note", help="stored with the alert and in the audit log")
        if name == "snooze":
            update_parser.add_argument("--hours", type=float, default=24, help="default: 24")
    pin_parser = add_action("pin", "pin a reference period, to detect slow drift from it")
    pin_parser.add_argument("--since", help="an ISO time (default: the last 320 runs)")
    pin_parser.add_argument("--until", help="an ISO time")
    for subparser in (pin_parser, add_action("unpin", "return to the automatic reference period")):
        subparser.add_argument("--environment")


def _add_filter_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--type", choices=("shift", "run", "silence", "monitor"), type=str.lower)
    parser.add_argument("--state", choices=STATES, type=str.lower, help="live: not resolved or accepted")
    parser.add_argument("--environment")
    parser.add_argument("--limit", type=parse_positive_integer, help="maximum number of alerts (default: 20)")


def run_command(args: argparse.Namespace) -> int:
    with api_client.create_client() as client:
        if args.action in (None, "list"):
            _list_alerts(DeploymentApi(client), args)
            return 0
        workflow = WorkflowApi(client, args.tenant, args.workflow)
        match args.action:
            case "show":
                _show_alert(workflow, args)
            case "pin":
                _pin_reference(workflow, args)
            case "unpin":
                _unpin_reference(workflow, args)
            case _:
                _update_alert(workflow, args)
    return 0


def _list_alerts(api: DeploymentApi, args: argparse.Namespace) -> None:
    alerts = api_client.fetch_items(
        args.limit,
        api.list_all_alerts,
        tenant_id=args.tenant,
        workflow_id=args.workflow,
        type=args.type,
        state=args.state,
        environment=args.environment,
    )
    output.print_list(alerts, ALERT_COLUMNS, "There are no such alerts.", as_json=args.json)


def _show_alert(workflow: WorkflowApi, args: argparse.Namespace) -> None:
    alert = workflow.get_alert(args.id)
    output.print_response(alert, _format_alert_state(alert), as_json=args.json)
    if not args.json:
        _print_alert_details(alert)


def _update_alert(workflow: WorkflowApi, args: argparse.Namespace) -> None:
    alert = workflow.update_alert(args.id, args.action, note=args.note, hours=args.hours)
    output.print_response(alert, _format_alert_state(alert), as_json=args.json)


def _pin_reference(workflow: WorkflowApi, args: argparse.Namespace) -> None:
    reference = workflow.pin_reference(environment=args.environment, since=args.since, until=args.until)
    since, until = output.format_cell(reference.since), output.format_cell(reference.until)
    message = f"Pinned {reference.runs:,} runs in {reference.environment}, {since} to {until}."
    output.print_response(reference, message, as_json=args.json)


def _unpin_reference(workflow: WorkflowApi, args: argparse.Namespace) -> None:
    result = workflow.unpin_reference(environment=args.environment)
    message = "Unpinned." if result.removed else "No period was pinned."
    output.print_response(result, message, as_json=args.json)


def _format_alert_state(alert: Alert) -> str:
    until = f" until {output.format_cell(alert.snoozed_until)}" if alert.snoozed_until else ""
    return f"Alert {alert.id} is {alert.state}{until}. {alert.summary}"


def _print_alert_details(alert: Alert) -> None:
    if alert.changes:
        print()
        output.print_table(alert.changes, CHANGE_COLUMNS)
    print()
    for rank, cause in enumerate(alert.causes, 1):
        output.print_line(f"Cause {rank}: {cause.summary}")
    details = {
        "Severity": alert.severity,
        "Onset": alert.onset_at,
        "Runs": alert.run_count,
        "Examples": alert.example_run_ids,
        "Runs from before": alert.before_run_ids,
    }
    for label, value in details.items():
        if value:
            print(f"{label}: {output.format_cell(value)}")
    if alert.history:
        print()
        output.print_table(alert.history, HISTORY_COLUMNS)
