"""Times a checked tool call through the SDK: beside another checkout's, and under saturating ingest.

Each `serve` has its own embedded Postgres, as by default, and each checkout uses its own SDK.
"""

import json
import math
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import servers
import throughput
import workloads
from guardrails import POLICY
from report import get_p95, report_metric, report_ratios
from standard_run import make_standard_run

CHECK_COUNT = 300
SOURCE_RULE = {"action": "update_ticket", "argument": "region", "allowed_sources": ["tool:find_customer"]}
CHECK_SCRIPT = """
import json, sys, time, uuid, aether

update_ticket = aether.tool("update_ticket")(lambda region: "done")
timings = []
with aether.run(sys.argv[1], "bench", user_id=uuid.uuid4().hex):
    aether.log_step("find_customer", "tool", output_payload={"region": "ca"})
    for _ in range(20 + int(sys.argv[2])):
        start_time = time.perf_counter()
        update_ticket("ca")
        timings.append((time.perf_counter() - start_time) * 1000)
print(json.dumps(sorted(timings[20:])))
"""


@contextmanager
def start_checkout(interpreter, data_directory, check_count):
    """Yield its server, and a function that returns the p95 of an agent's checks in a workflow."""
    with servers.start_stack(
        "", interpreter=interpreter, AETHER_DATA_DIR=f"{data_directory}-server"
    ) as stack:
        stack.send_request("PUT", "/workflows/bench/standard/guardrails/policy", json=POLICY)
        key = stack.send_request("POST", "/keys", json={"name": "bench", "role": "agent"}).json()
        credentials = {f"AETHER_MONITORING_{name.upper()}": key[name] for name in ("username", "password")}
        environment = os.environ | stack.sdk_environment | credentials
        environment["AETHER_DATA_DIR"] = f"{data_directory}-agent"

        def measure_p95(workflow_id="standard"):
            command = [interpreter, "-P", "-c", CHECK_SCRIPT, workflow_id, str(check_count)]
            return get_p95(json.loads(subprocess.check_output(command, env=environment)))

        yield stack, measure_p95


def measure_checks(directory, args):
    check_count = math.ceil(CHECK_COUNT * args.size)
    with ExitStack() as exit_stack:
        stack, measure_p95 = exit_stack.enter_context(
            start_checkout(sys.executable, Path(directory, "own"), check_count)
        )
        policy = POLICY | {"argument_sources": [SOURCE_RULE]}
        stack.send_request("PUT", "/workflows/bench/traced/guardrails/policy", json=policy)
        workloads.configure_workflows(stack, "bulk", [make_standard_run(n) for n in range(50)])
        measurements = {"idle": measure_p95, "traced": partial(measure_p95, "traced")}
        if args.other:
            interpreter = args.other.absolute() / ".venv" / "bin" / "python"
            checkout = start_checkout(interpreter, Path(directory, "other"), check_count)
            _, measurements["other"] = exit_stack.enter_context(checkout)
        throughput.start_workers(stack)
        timings = {name: [] for name in (*measurements, "loaded")}
        # A p95 varies much between rounds, and these are short. The order alternates.
        for round_index in range(2 * args.rounds):
            for name in sorted(measurements, reverse=round_index % 2):
                timings[name].append(measurements[name]())
        for _ in range(args.rounds):
            with throughput.saturate_ingest(stack, "bulk"):
                timings["loaded"].append(measure_p95("traced"))
            stack.wait_until_assessed()
    report_metric("A checked tool call, p95", median(timings["idle"]), "ms", at_most=10)
    if args.other:
        report_metric("  in the other checkout", median(timings["other"]), "ms")
        report_ratios("against it", timings["idle"], timings["other"], at_most=1)
    traced_p95 = report_metric(
        "With an argument_sources rule too", median(timings["traced"]), "ms", at_most=10
    )
    report_metric("The same under saturating ingest", median(timings["loaded"]), "ms")
    report_ratios("against idle", timings["loaded"], [traced_p95] * args.rounds, at_most=2)
