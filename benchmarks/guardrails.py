"""Time a check through the SDK, and a backtest, against `aether-observer serve` on a temporary database.

    python benchmarks/guardrails.py [--runs 100000] [--calls 50000] [--only-limits | --only-backtest]

The exit status is 1 if a target is missed.
"""

import argparse
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import scale_copies
import servers
from report import get_p95, missed_targets, report_metric, time_calls_ms
from standard_run import make_standard_run, make_standard_steps

import aether
from aether_stack.database import postgres

GUARDRAILS_PATH = "/workflows/bench/standard/guardrails"
RUNS_PER_DAY = 8640  # standard runs start ten seconds apart
TOOLS = ["find_customer", "get_order", "search_policies", "check_stock", "quote_shipping", "update_ticket"]
# One rule of each type. Most standard runs violate required_order, so the backtest has many findings.
POLICY = {
    "mode": "block",
    "allowed_tools": TOOLS,
    "allowed_functions": TOOLS,
    "allowed_models": ["gpt-4o"],
    "blocked_actions": ["wire_money"],
    "require_approval_actions": ["refund"],
    "function_contracts": {tool: {"required_keys": ["region"], "allowed_keys": ["region"]} for tool in TOOLS},
    "argument_conditions": [{"action": "update_ticket", "argument": "region", "one_of": ["ca", "ny", "tx"]}],
    "required_order": [{"action": "update_ticket", "after": "find_customer"}],
    "limits": [
        {"action": "update_ticket", "max_calls": 5000},
        {"action": "update_ticket", "per": "user", "period_seconds": 86400, "max_calls": 5000},
    ],
    "max_step_count": 10_000,
    "max_tokens": 10**9,
    "max_cost_usd": 10_000,
    "dynamic_baseline": {"decisions_from_history": True},
}
# Three conditions on each of 100 tools, of which the standard run calls six.
CONDITIONS = [
    {"action": tool, **constraint}
    for tool in (*(f"tool_{n}" for n in range(94)), *TOOLS)
    for constraint in (
        {"argument": "region", "one_of": ["ca", "ny", "tx", "wa"]},
        {"argument": "amount", "max": 500, "optional": True},
        {"argument": "account", "matches": "[A-Z]{2}[0-9]+", "optional": True},
    )
]

LARGE_POLICY = POLICY | {"argument_conditions": POLICY["argument_conditions"] + CONDITIONS}


@aether.tool
def update_ticket(region):
    return "done"


def time_checks(server, label, step_count, at_most=None, call_count=300, user_count=1):
    timings = []
    for user in range(user_count):
        with aether.run("standard", "bench", user_id=f"{label} {user}"):
            aether.log_step("find_customer", "tool")
            for n in range(step_count // 10):
                for step in make_standard_steps(n):
                    aether.log_step(**step)
            timings += time_calls_ms(lambda _: update_ticket("ca"), call_count)
    report_metric(label, get_p95(sorted(timings)), "ms", at_most=at_most)
    aether.flush()
    server.wait_until_assessed()


def time_limit_checks(server, prior_call_count):
    """Times checks under a user's and a session's limits, before and after `prior_call_count` calls."""
    path = "/workflows/bench/limited/guardrails"
    limit = {
        "action": "pay",
        "period_seconds": 86400,
        "max_calls": 10**9,
        "argument": "amount",
        "max_sum": 10**9,
    }
    call = {"action": "pay", "arguments": {"amount": "1.25"}}
    for per in ("user", "session"):
        server.send_request("PUT", f"{path}/policy", json={"mode": "block", "limits": [limit | {"per": per}]})

        def send_check(call_count, scope_key=f"{per}_id"):
            server.send_request(
                "POST", f"{path}/check", json={"calls": [call] * call_count, scope_key: "ann"}
            )

        first_p95 = get_p95(time_calls_ms(lambda _: send_check(1), 300))
        report_metric(f"check under a per-{per} count and sum, p95", first_p95, "ms")
        for _ in range(prior_call_count // 100):
            send_check(100)
        later_p95 = get_p95(time_calls_ms(lambda _: send_check(1), 300))
        report_metric(
            f"the same after {prior_call_count:,} calls, p95", later_p95, "ms", at_most=1.5 * first_p95
        )


def time_backtest(server, run_count):
    """One day of runs is sent through the API, and copied to earlier days in SQL."""
    sent_count = min(run_count, RUNS_PER_DAY)
    scale_copies.reserve_ids(server.database_url)
    for start_index in range(0, sent_count, 200):
        batch = [
            make_standard_run(n) | {"user_id": f"user-{n % 5000}"}
            for n in range(start_index, min(start_index + 200, sent_count))
        ]
        server.send_request("POST", "/api/ingest", json={"runs": batch})
    server.wait_until_assessed()
    scale_copies.multiply_runs(server.database_url, math.ceil(run_count / sent_count))
    servers.query_scalar(server.database_url, "checkpoint")  # flush the loaded data before timing
    for policy in (POLICY, LARGE_POLICY):
        start_time = time.perf_counter()
        backtest = server.send_request("POST", f"{GUARDRAILS_PATH}/backtest", json=policy).json()
        rule_count = len(backtest["rules"])
        label = f"backtest of {backtest['runs']:,} runs, {backtest['blocked']:,} blocked, {rule_count} rules"
        report_metric(label, time.perf_counter() - start_time, "s", at_most=4)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=100_000, help="number of runs to backtest")
    parser.add_argument("--calls", type=int, default=50_000, help="number of earlier calls under a limit")
    parser.add_argument("--only-limits", action="store_true", help="time only the checks under limits")
    parser.add_argument("--only-backtest", action="store_true", help="time only the backtests")
    args = parser.parse_args()
    with TemporaryDirectory() as directory, postgres.run_embedded_postgres(Path(directory)) as cluster_url:
        os.environ["AETHER_DATA_DIR"] = str(Path(directory, "data"))
        with servers.start_stack(servers.create_database(cluster_url)) as server:
            key = server.send_request("POST", "/keys", json={"name": "bench", "role": "agent"}).json()
            agent_environment = {
                f"AETHER_MONITORING_{name.upper()}": key[name] for name in ("username", "password")
            }
            os.environ.update(server.sdk_environment | agent_environment)
            if not args.only_backtest:
                time_limit_checks(server, args.calls)
            if not args.only_limits:
                time_backtest(server, args.runs)
            if args.only_limits or args.only_backtest:
                return bool(missed_targets)
            server.send_request("PUT", f"{GUARDRAILS_PATH}/policy", json=POLICY | {"mode": "warn"})
            time_checks(server, "tool call in warn mode, p95", 10)
            server.send_request("PUT", f"{GUARDRAILS_PATH}/policy", json=POLICY)
            # Use a new data directory, or the cached `warn` mode would skip the checks.
            os.environ["AETHER_DATA_DIR"] = str(Path(directory, "blocking"))
            time_checks(server, "checked tool call, p95", 10, at_most=10)
            time_checks(server, "checked tool call after 5,000 steps, p95", 5000, at_most=10)
            time_checks(
                server, "checked tool call, 1,500 by one user within a limit, p95", 10, call_count=1500
            )
            server.send_request("PUT", f"{GUARDRAILS_PATH}/policy", json=LARGE_POLICY)
            time_checks(server, "checked tool call under 318 rules, p95", 10, at_most=10)
            server.send_request("PUT", f"{GUARDRAILS_PATH}/policy", json=POLICY)
            browser_command = [sys.executable, Path(__file__).with_name("browser.py")]
            admin_environment, pipe = os.environ | server.sdk_environment, subprocess.PIPE
            with subprocess.Popen(browser_command, env=admin_environment, stdin=pipe, stdout=pipe) as browser:
                browser.stdout.readline()
                time_checks(server, "checked tool call while pages render, p95", 10, at_most=10, user_count=5)
                # The current round finishes after the checks, so only a second round proves concurrent
                # rendering.
                if browser.communicate()[0].count(b"rendered") < 2 or browser.returncode:
                    raise SystemExit("error: no page was rendered while the checks ran")
    return bool(missed_targets)


if __name__ == "__main__":
    sys.exit(main())
