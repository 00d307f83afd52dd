"""Show, draft, backtest and store a workflow's guardrail policy; list its incidents and waivers."""

import argparse
import sys
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from aether.typed_client import DeploymentApi, WorkflowApi
from aether.unobserved_names import describe_unobserved_names, fetch_call_names, suggest_nearest_name
from aether.wire.assessment import describe_outcome
from aether.wire.guardrails import BacktestRule, Incident, PolicyDocument, PolicyRule, StoredPolicy, Waiver
from aether.wire.policy import Policy, parse_policy_json
from aether.wire.response import format_timestamp
from aether_stack import output
from aether_stack.cli import api_client
from aether_stack.cli.arguments import add_json_option, parse_positive_integer
from aether_stack.errors import StackError

type ActionHandler = Callable[[WorkflowApi, argparse.Namespace], None]

MAX_WAIVER_HOURS = 1_000_000  # prevents a datetime overflow; the API enforces its own limit
VERSION_COLUMNS: output.Columns[StoredPolicy] = {
    "version": lambda policy: policy.version,
    "mode": lambda policy: policy.mode,
    "policy_id": lambda policy: policy.policy_id,
    "created_by": lambda policy: policy.created_by,
    "created_at": lambda policy: policy.created_at,
}
RULE_COLUMNS: output.Columns[PolicyRule] = {
    "rule": lambda rule: rule.rule,
    "kind": lambda rule: rule.kind,
    "settings": lambda rule: rule.settings,
    "learned": lambda rule: rule.learned,
    "warming_up": lambda rule: rule.warming_up,
}
INCIDENT_COLUMNS: output.Columns[Incident] = {
    "id": lambda incident: incident.id,
    "created_at": lambda incident: incident.created_at,
    "verdict": lambda incident: incident.verdict,
    "outcome": lambda incident: describe_outcome(incident.stopped),
    "policy_version": lambda incident: incident.policy_version,
    "stopped_calls": lambda incident: incident.stopped_calls,
    "run_id": lambda incident: incident.run_id,
    "summary": lambda incident: incident.summary,
}
WAIVER_COLUMNS: output.Columns[Waiver] = {
    "id": lambda waiver: waiver.id,
    "rule": lambda waiver: waiver.rule,
    "active": lambda waiver: waiver.active,
    "expires_at": lambda waiver: waiver.expires_at,
    "created_by": lambda waiver: waiver.created_by,
    "reason": lambda waiver: waiver.reason,
}
BACKTEST_COLUMNS: output.Columns[BacktestRule] = {
    "rule": lambda rule: rule.rule,
    "runs": lambda rule: rule.runs,
    "run_id": lambda rule: rule.examples[0].run_id,
    "summary": lambda rule: rule.examples[0].summary,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="action", required=True)

    def add_action(name: str, handler: ActionHandler, help_text: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=help_text, description=help_text)
        subparser.add_argument("tenant")
        subparser.add_argument("workflow")
        subparser.set_defaults(handler=handler)
        add_json_option(subparser)
        return subparser

    show_parser = add_action("show", _show_policy, "print the policy")
    show_parser.add_argument("--version", type=parse_positive_integer, help="default: the latest")
    suggest_parser = add_action(
        "suggest", _suggest_policy, "print the policy with rules derived from stable history"
    )
    suggest_parser.add_argument("--fresh", action="store_true", help="omit the stored mode and rules")
    backtest_parser = add_action(
        "backtest", _backtest_policy, "count the stored runs that a draft would have warned on or blocked"
    )
    put_parser = add_action("put", _put_policy, "store a policy as the next version")
    put_parser.add_argument(
        "--expected-version", type=int, help="fail if this is not the current version; 0 means no policy"
    )
    restore_parser = add_action("restore", _restore_policy, "store an earlier version as the next version")
    restore_parser.add_argument("version", type=parse_positive_integer)
    for subparser in (backtest_parser, put_parser):
        subparser.add_argument("file", help="the policy as JSON; - is standard input")
    for subparser in (suggest_parser, backtest_parser):
        subparser.add_argument("--environment")
        subparser.add_argument("--until", help="only runs that started before this ISO time")
    backtest_parser.add_argument("--since", help="only runs that started at or after this ISO time")
    backtest_parser.add_argument(
        "--runs", type=parse_positive_integer, help="maximum number of runs, newest first (default: 100000)"
    )
    for name, handler, default_limit in (
        ("versions", _list_versions, 50),
        ("rules", _list_rules, 1000),
        ("incidents", _list_incidents, 50),
        ("waivers", _list_waivers, 50),
    ):
        list_parser = add_action(name, handler, f"list the policy's {name}")
        list_parser.add_argument("--limit", type=parse_positive_integer, default=default_limit)
    accept_parser = add_action(
        "accept", _accept_incident, "accept an incident's run as normal, so that the policy learns from it"
    )
    accept_parser.add_argument("incident", type=parse_positive_integer)
    accept_parser.add_argument("--note")
    waive_parser = add_action("waive", _create_waiver, "temporarily stop one rule from warning or blocking")
    waive_parser.add_argument("rule", help="a name from `policy rules`")
    waive_parser.add_argument("--reason", required=True)
    waive_parser.add_argument("--hours", type=parse_positive_integer, required=True)
    revoke_parser = add_action("revoke", _revoke_waiver, "revoke a waiver")
    revoke_parser.add_argument("waiver", type=parse_positive_integer)


def run_command(args: argparse.Namespace) -> int:
    with api_client.create_client() as client:
        args.handler(WorkflowApi(client, args.tenant, args.workflow), args)
    return 0


def _show_policy(workflow: WorkflowApi, args: argparse.Namespace) -> None:
    output.print_json(workflow.get_policy(args.version).to_json_object())


def _suggest_policy(workflow: WorkflowApi, args: argparse.Namespace) -> None:
    output.print_json(
        workflow.suggest_policy(environment=args.environment, until=args.until, fresh=args.fresh)
    )


def _put_policy(workflow: WorkflowApi, args: argparse.Namespace) -> None:
    policy = workflow.put_policy(_read_policy_file(args.file), expected_version=args.expected_version)
    _print_stored_policy(policy, args)
    _warn_about_names(workflow, policy.to_document())


def _restore_policy(workflow: WorkflowApi, args: argparse.Namespace) -> None:
    _print_stored_policy(workflow.put_policy(workflow.get_policy(args.version).to_document()), args)


def _print_stored_policy(policy: StoredPolicy, args: argparse.Namespace) -> None:
    message = f"Version {policy.version} is in force, in {policy.mode} mode."
    output.print_response(policy, message, as_json=args.json)


def _warn_about_names(workflow: WorkflowApi, document: PolicyDocument) -> None:
    """Print the workflow, or the names in `document`, that no run has shown."""
    api = DeploymentApi(workflow.client)
    scope = f"{workflow.tenant_id}/{workflow.workflow_id}"
    if any(
        item.runs
        for item in api.list_workflows(tenant_id=workflow.tenant_id, workflow_id=workflow.workflow_id).items
    ):
        observed_names = fetch_call_names(api, workflow.tenant_id, workflow.workflow_id)
        for warning in describe_unobserved_names(document, observed_names):
            output.print_note(warning)
    else:
        workflows = api.list_workflows(limit=1000).items
        scopes = {f"{item.tenant_id}/{item.workflow_id}" for item in workflows if item.runs}
        output.print_note(f"No stored run belongs to {scope!r}.{suggest_nearest_name(scope, scopes)}")


def _backtest_policy(workflow: WorkflowApi, args: argparse.Namespace) -> None:
    document = _read_policy_file(args.file)
    backtest = workflow.backtest_policy(
        document,
        environment=args.environment,
        since=args.since,
        until=args.until,
        runs=args.runs,
    )
    effect = {"observe": "noted", "warn": "warned on", "block": "blocked"}[backtest.mode]
    message = f"It would have {effect} {backtest.violating:,} of {backtest.runs:,} runs."
    if backtest.blocked:
        message += " Only a call that sends a check is stopped; any other is violated, not stopped."
    if backtest.untraced:
        message += f" argument_sources skipped {backtest.untraced:,} that were stored without sources."
    output.print_response(backtest, message, as_json=args.json)
    if backtest.violating and not args.json:
        output.print_table([rule for rule in backtest.rules if rule.runs], BACKTEST_COLUMNS)
    _warn_about_names(workflow, Policy.model_validate(document).model_dump(exclude_none=True))


def _list_versions(workflow: WorkflowApi, args: argparse.Namespace) -> None:
    versions = api_client.fetch_items(args.limit, workflow.list_policy_versions)
    output.print_list(versions, VERSION_COLUMNS, "There are no versions.", as_json=args.json)


def _list_rules(workflow: WorkflowApi, args: argparse.Namespace) -> None:
    rules = workflow.list_policy_rules().items[: args.limit]
    output.print_list(rules, RULE_COLUMNS, "There are no rules.", as_json=args.json)


def _list_incidents(workflow: WorkflowApi, args: argparse.Namespace) -> None:
    incidents = api_client.fetch_items(args.limit, workflow.list_incidents)
    output.print_list(incidents, INCIDENT_COLUMNS, "There are no incidents.", as_json=args.json)


def _list_waivers(workflow: WorkflowApi, args: argparse.Namespace) -> None:
    waivers = api_client.fetch_items(args.limit, workflow.list_waivers)
    output.print_list(waivers, WAIVER_COLUMNS, "There are no waivers.", as_json=args.json)


def _accept_incident(workflow: WorkflowApi, args: argparse.Namespace) -> None:
    incident = workflow.accept_incident(args.incident, args.note)
    message = f"Accepted incident {incident.id}. Learned lists now allow its run; pinned rules are unchanged."
    output.print_response(incident, message, as_json=args.json)


def _create_waiver(workflow: WorkflowApi, args: argparse.Namespace) -> None:
    expires_at = datetime.now(UTC) + timedelta(hours=min(args.hours, MAX_WAIVER_HOURS))
    waiver = workflow.create_waiver(args.rule, args.reason, expires_at)
    message = f"Waiver {waiver.id} covers {waiver.rule} until {format_timestamp(waiver.expires_at)}."
    output.print_response(waiver, message, as_json=args.json)


def _revoke_waiver(workflow: WorkflowApi, args: argparse.Namespace) -> None:
    waiver = workflow.revoke_waiver(args.waiver)
    message = f"Waiver {waiver.id} has ended; {waiver.describe_effect(format_timestamp)}."
    output.print_response(waiver, message, as_json=args.json)


def _read_policy_file(filename: str) -> Any:
    """Parse the file as JSON. The API validates the policy."""
    try:
        return parse_policy_json(sys.stdin.buffer.read() if filename == "-" else Path(filename).read_bytes())
    except (ValueError, RecursionError) as error:
        raise StackError(f"{filename}: must contain one policy as JSON: {error}") from None
