"""Check this machine's settings, its deployment and its spool, and suggest a fix for each problem.

The exit status is 1 when a check fails; warnings do not change it.
"""

import argparse
import sys
from collections.abc import Iterator

from aether import settings
from aether.client import ApiError, Client
from aether.typed_client import DeploymentApi
from aether_stack import output
from aether_stack.cli.arguments import add_json_option
from aether_stack.cli.diagnostics import deployment_checks, local_checks, smoke_test
from aether_stack.cli.diagnostics.check_result import CheckResult

REQUEST_TIMEOUT_SECONDS = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--smoke", action="store_true", help=f"also send test runs, to the workflow {smoke_test.WORKFLOW_ID}"
    )
    parser.add_argument("--tenant", help="the tenant of those runs (default: the key's, or `default`)")
    add_json_option(parser)


def run_command(args: argparse.Namespace) -> int:
    results = []
    for result in _run_checks(args):
        results.append(result)
        if not args.json:
            _print_result(result)
    if args.json:
        output.print_json([result._asdict() for result in results])
    return 1 if _has_failure(results) else 0


def _run_checks(args: argparse.Namespace) -> Iterator[CheckResult]:
    yield local_checks.check_package()
    try:
        config = settings.load_settings()
    except settings.ConfigurationError as error:
        yield CheckResult("fail", "settings", str(error), "correct that variable")
        return
    settings_results = list(local_checks.check_settings(config))
    yield from settings_results
    if _has_failure(settings_results):
        return
    caller = None
    try:
        with Client(timeout=REQUEST_TIMEOUT_SECONDS) as client:
            api = DeploymentApi(client)
            yield from deployment_checks.check_health(api, config)
            caller = api.get_current_caller()
            yield deployment_checks.check_credentials(caller)
    except ApiError as error:
        yield deployment_checks.diagnose_api_error(error, config)
    can_ingest = caller is not None and caller.role in deployment_checks.INGEST_ROLES
    yield from local_checks.check_spool(config, should_flush=can_ingest)
    if args.smoke and caller:
        yield from smoke_test.run_smoke_test(args.tenant or caller.tenant_id or "default", caller.role)


def _has_failure(results: list[CheckResult]) -> bool:
    return any(result.state == "fail" for result in results)


def _print_result(result: CheckResult) -> None:
    output.print_line(f"{result.state:5} {result.check:12} {result.detail}")
    if result.fix:
        output.print_line(f"{'':18} Fix: {result.fix}")
    sys.stdout.flush()  # the next check may take a minute
