"""The entry point of `aether-observer`. It imports only the module of the selected command."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
lazy import traceback
lazy from importlib.metadata import version

lazy from pydantic import ValidationError

from aether_stack import output
from aether_stack.errors import StackError
lazy from aether.client import ApiError
lazy from aether.wire.fields import format_validation_error
lazy from aether_stack.cli.api_client import get_error_code

PROGRAM_NAME = "aether-observer"
# The help line of each command. Each key is the name of a module in `aether_stack.cli.commands`.
COMMANDS = {
    "alerts": "List and update alerts, and pin a reference period.",
    "approvals": "List, approve and deny approval requests.",
    "archive": "Set when a tenant's runs move to object storage, and show the archive's status.",
    "compare": "Compare two variants of a workflow; exit 3 on a regression, 4 if inconclusive.",
    "dataset": "Add runs or files to a dataset; list, edit, remove and export its cases.",
    "db": "Apply pending database migrations.",
    "demo": "Serve Aether with simulated agent traffic.",
    "doctor": "Check the settings, the deployment and the spool, and suggest fixes.",
    "evaluators": "Manage the LLM judges that score production runs, and apply scorers to stored runs.",
    "experiment": "Run your code on a dataset or on recorded runs, and gate it against a baseline.",
    "export": "Write a tenant's runs and their records as JSON Lines, which `observe` can import.",
    "feedback": "List, give, change and withdraw feedback on a run.",
    "history": "List a workflow's runs, newest first.",
    "keys": "Create, list and revoke API keys.",
    "members": "Choose which Supabase users may query a tenant directly.",
    "monitors": "Manage thresholds on errors, latency, spend, volume and scores.",
    "observability": "Compare what an agent reported with the records of an independent witness.",
    "observe": "Store and assess the runs in files.",
    "policy": "Show, draft, backtest and store a guardrail policy; list its incidents and waivers.",
    "replay": "Compare a decision's chosen action with a discarded one.",
    "scores": "List and set which values of each score are better.",
    "serve": "Serve the API and the dashboard on one port.",
    "transcript": "Print a run or a session as a conversation.",
}
HINTS_BY_ERROR_CODE = {
    "unauthenticated": "Check AETHER_MONITORING_USERNAME and AETHER_MONITORING_PASSWORD.",
    "permission_denied": (
        "Set AETHER_MONITORING_USERNAME and AETHER_MONITORING_PASSWORD to another key, or to admin's."
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or arguments[0] not in COMMANDS:
        _build_top_level_parser().parse_args(arguments or ["--help"])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        exit_status = _run_command(arguments[0], arguments[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Redirect stdout so that the flush at exit succeeds.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("AETHER_TRACEBACK"):
            raise
        output.print_error(_format_error(error))
        return 1
    return exit_status


def _run_command(name: str, arguments: list[str]) -> int:
    command = importlib.import_module(f"aether_stack.cli.commands.{name}")
    parser = argparse.ArgumentParser(
        f"{PROGRAM_NAME} {name}",
        description=command.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_arguments(parser)
    return int(command.run_command(parser.parse_args(arguments)))


def _build_top_level_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        PROGRAM_NAME, description="Monitoring, drift alerts and guardrails for AI agents."
    )
    parser.add_argument("--version", action="version", version=version("aether-monitoring"))
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, help_text in COMMANDS.items():
        subparsers.add_parser(name, help=help_text)
    return parser


def _format_error(error: Exception) -> str:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    # Suggest an extra only if Aether's import failed, not one in user code such as a replay handler.
    if isinstance(error, ModuleNotFoundError) and frame.f_globals.get("__name__", "").startswith("aether_"):
        if error.name == "fcntl":
            return "the local stack does not run on Windows; use WSL, or a hosted deployment"
        return (
            f"this command needs the `server` extra ({error}). "
            "In Aether's checkout, run: pip install '.[server]'"
        )
    if isinstance(error, ApiError) and (hint := HINTS_BY_ERROR_CODE.get(get_error_code(error) or "")):
        return f"{error}\n{hint}"
    if isinstance(error, ValidationError):
        return format_validation_error(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, StackError | OSError | ValueError) or type(error).__module__.startswith("aether"):
        return str(error)
    return f"unexpected {type(error).__name__}: {error} (set AETHER_TRACEBACK=1 for the traceback)"
