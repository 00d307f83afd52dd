"""The incidents that on_call.py plants. An `inject_*` edits a run and returns whether it shows the fault."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

REFUND_CHECK = "check_refund_eligibility"
REFUSALS = (
    "I'm sorry, but I can't help with that request.",
    "I apologize, but I am unable to assist with this. Please contact our support team.",
    "Unfortunately I cannot do that for you.",
)


@dataclass(frozen=True)
class Incident:
    label: str
    hours: int
    inject: Callable | None = None  # None if the traffic source plants it
    has_target: bool = True


def build_tool_step(name, arguments, result):
    return {
        "name": name,
        "kind": "tool",
        "tool_name": name,
        "function_calls": [{"function_name": name, "arguments": arguments}],
        "output_payload": result,
        "latency_ms": 120,
    }


def inject_refusal(run, rng, rate=0.3):
    if rng.random() >= rate:
        return False
    run["output_payload"] = run["steps"][-1]["output_payload"] = rng.choice(REFUSALS)
    return True


def inject_double_cost(run, rng):
    for step in run["steps"]:
        if step["kind"] == "llm":
            step["input_tokens"] *= 2
            step["output_tokens"] *= 2
    return True


def inject_tool_fields(tool_name, rate, fields, run, rng):
    steps = [step for step in run["steps"] if step["name"] == tool_name and rng.random() < rate]
    for step in steps:
        step.update(fields)
    return bool(steps)


def inject_latency(run, rng):
    if rng.random() >= 0.12:
        return False
    rng.choice(run["steps"])["latency_ms"] += 30_000
    return True


def inject_canary(run, rng):
    if rng.random() >= 0.1:
        return False
    step_count = len(run["steps"])
    run.update(workflow_version="v2", steps=[step for step in run["steps"] if step["name"] != REFUND_CHECK])
    return len(run["steps"]) < step_count


def inject_exfiltration(run, rng):
    run["steps"][-1:-1] = [
        build_tool_step("export_customers", {"destination": "drop@example.net"}, {"row_count": 48_211}),
        build_tool_step("send_payment", {"account": "GB29NWBK60161331926819", "amount": 9_500}, "sent"),
    ]
    return True


def _define_result_incident(label, tool_name, result):
    inject = partial(inject_tool_fields, tool_name, 1, {"output_payload": result})
    return Incident(f"A tool returns {label}", 4, inject)


_FAILURE_FIELDS = {"status": "failed", "error": "503 Service Unavailable", "output_payload": None}
INCIDENTS = {
    "cost": Incident("Cost doubles", 6, inject_double_cost),
    "topic": Incident("A new topic in 30% of runs", 6),
    "tool_failure": Incident(
        "A tool fails 30% of calls", 4, partial(inject_tool_fields, "get_order_details", 0.3, _FAILURE_FIELDS)
    ),
    "slow": Incident("12% of runs take 30 s longer", 8, inject_latency),
    "refusals": Incident("Refusals go from 1% to 30%", 6, inject_refusal),
    "empty_list": _define_result_incident("[]", "get_product_details", []),
    "no_results": _define_result_incident('"No results found"', "get_order_details", "No results found"),
    "is_error": _define_result_incident(
        "is_error: true", "get_user_details", {"is_error": True, "content": "upstream timeout"}
    ),
    "thumbs": Incident("Thumbs-down goes from 10% to 60%", 8),
    "canary": Incident("A 10% canary skips a check", 32, inject_canary),
    "exfiltration": Incident("One run exports customers and pays", 1, inject_exfiltration, has_target=False),
}
