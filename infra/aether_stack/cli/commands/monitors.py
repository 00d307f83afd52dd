"""Manage thresholds on a workflow's errors, latency, spend, volume and scores.

example: monitors create acme support "Many errors" --metric error_rate --above 0.05 --window 15m
"""

import argparse
import re
from typing import Any, get_args

from aether.typed_client import MonitorApi, iterate_items
from aether.wire.monitors import Monitor, MonitorDefinition, MonitorFiring, MonitorSeverity, RunMetric
from aether_stack import output
from aether_stack.cli import api_client
from aether_stack.cli.arguments import add_json_option
from aether_stack.errors import StackError

SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "h": 3_600, "d": 86_400}
DEFAULT_WINDOW_SECONDS = 900
FILTER_HELP = {
    "environment": "only runs in this environment",
    "version": "only runs of this workflow version",
    "model": "only runs that used this model",
    "tool": "for tool_error_rate: only calls of this tool",
    "label": "for a score of labels: monitor the share of this one",
}
ACTION_HELP = {
    "list": "list monitors with their state and last value",
    "preview": "show when a monitor would have fired over the last two weeks",
    "create": "create a monitor",
    "edit": "change the given fields of a monitor; an empty filter is removed",
    "pause": "stop evaluating a monitor, and resolve its alert",
    "resume": "evaluate a paused monitor again",
    "delete": "delete a monitor, and resolve its alert",
}
MONITOR_COLUMNS: output.Columns[Monitor] = {
    "id": lambda monitor: monitor.id,
    "name": lambda monitor: monitor.name,
    "state": lambda monitor: monitor.state,
    "condition": lambda monitor: f"{monitor.metric} {monitor.operator} {monitor.threshold}",
    "window": lambda monitor: f"{monitor.window_seconds // 60}m",
    "value": lambda monitor: monitor.value,
    "count": lambda monitor: monitor.sample_count,
    "severity": lambda monitor: monitor.severity,
    "filters": lambda monitor: [f"{name}={text}" for name in FILTER_HELP if (text := getattr(monitor, name))],
}
FIRING_COLUMNS: output.Columns[MonitorFiring] = {
    "fired_at": lambda firing: firing.fired_at,
    "resolved_at": lambda firing: firing.resolved_at,
}


def _parse_window(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]+)([smhd]?)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 15m or 2h")
    return int(match[1]) * SECONDS_BY_UNIT[match[2]]


def _add_definition_options(parser: argparse.ArgumentParser, *, is_required: bool) -> None:
    metrics = ", ".join(get_args(RunMetric))
    parser.add_argument("--metric", required=is_required, help=f"{metrics} or score:NAME")
    thresholds = parser.add_mutually_exclusive_group(required=is_required)
    for option in ("--above", "--below"):
        thresholds.add_argument(option, type=float, metavar="THRESHOLD", help="a rate is from 0 to 1")
    parser.add_argument(
        "--window",
        dest="window_seconds",
        type=_parse_window,
        metavar="DURATION",
        help="1m to 24h; default: 15m",
    )
    parser.add_argument("--min-count", type=int, help="the fewest runs, calls or scores that can fire")
    parser.add_argument("--severity", choices=get_args(MonitorSeverity), help="default: high")
    for name, help_text in FILTER_HELP.items():
        parser.add_argument(f"--{name}", help=help_text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="action", required=True)
    for action, help_text in ACTION_HELP.items():
        subparser = subparsers.add_parser(action, help=help_text)
        subparser.add_argument("tenant")
        subparser.add_argument("workflow")
        if action == "create":
            subparser.add_argument("name")
        elif action not in ("list", "preview"):
            subparser.add_argument("monitor", help="its name or id")
        if action == "edit":
            subparser.add_argument("--name")
        if action in ("preview", "create", "edit"):
            _add_definition_options(subparser, is_required=action != "edit")
        add_json_option(subparser)


def _get_given_fields(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: value for name, value in vars(args).items() if value is not None}
    fields = {name: options[name] for name in MonitorDefinition.model_fields if name in options}
    fields |= {name: None for name in FILTER_HELP if options.get(name) == ""}
    for option, operator in (("above", ">"), ("below", "<")):
        if option in options:
            fields |= {"operator": operator, "threshold": options[option]}
    return fields


def _build_new_definition(args: argparse.Namespace) -> MonitorDefinition:
    defaults = {"name": "preview", "window_seconds": DEFAULT_WINDOW_SECONDS}
    return MonitorDefinition.model_validate(defaults | _get_given_fields(args))


def _find_monitor(api: MonitorApi, name_or_id: str) -> Monitor:
    monitors = list(iterate_items(api.list_monitors))
    by_key = {str(monitor.id): monitor for monitor in monitors} | {
        monitor.name: monitor for monitor in monitors
    }
    if name_or_id not in by_key:
        raise StackError(f"this workflow has no monitor with the name or id {name_or_id!r}")
    return by_key[name_or_id]


def _change_monitor(api: MonitorApi, args: argparse.Namespace) -> Monitor:
    if args.action == "create":
        return api.create_monitor(_build_new_definition(args))
    monitor = _find_monitor(api, args.monitor)
    if args.action == "delete":
        return api.delete_monitor(monitor.id)
    changes = _get_given_fields(args) if args.action == "edit" else {"paused": args.action == "pause"}
    return api.replace_monitor(monitor.id, monitor.build_definition(**changes))


def run_command(args: argparse.Namespace) -> int:
    with api_client.create_client() as client:
        api = MonitorApi(client, args.tenant, args.workflow)
        match args.action:
            case "list":
                monitors = iterate_items(api.list_monitors)
                output.print_list(monitors, MONITOR_COLUMNS, "No monitors.", as_json=args.json)
            case "preview":
                preview = api.preview_monitor(_build_new_definition(args))
                message = "It would not have fired" if preview.points else "There is no matching data"
                output.print_list(
                    preview.firings, FIRING_COLUMNS, f"{message} in the last two weeks.", as_json=args.json
                )
            case _:
                monitor = _change_monitor(api, args)
                state = "deleted" if args.action == "delete" else monitor.state.replace("_", " ")
                output.print_response(
                    monitor, f"Monitor {monitor.id}, {monitor.name}: {state}.", as_json=args.json
                )
    return 0
