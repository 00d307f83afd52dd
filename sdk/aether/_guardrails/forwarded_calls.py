"""Keeps a tool call one step when it passes through several layers: a framework, `aether.tool` and `mcp`.

The outermost layer owns the step, and its check consumes the limits and the approval.
"""

from pydantic_core import from_json

from aether._guardrails.check_request import ActionCall
from aether._guardrails.run_state import get_guardrail_state
from aether._tracing.step import Step
from aether.normalization.arguments import matches_requested_arguments


def claim_forwarded_call(step: Step, layer: str) -> bool:
    """Return True for the first call that `layer` sees within `step`. A later call needs its own step."""
    forwarded_calls = get_guardrail_state(step.run).forwarded_calls
    return forwarded_calls.setdefault((step.step_id, layer), claim := object()) is claim


def has_arguments(step: Step, call: ActionCall) -> bool:
    """Whether `step` has every argument of `call`. They are compared as recorded, which may be redacted."""
    fields = from_json(step.run.encode_fields({"function_calls": [{"arguments": dict(call.arguments)}]}))
    match step.get("function_calls"), fields.get("function_calls"):
        case [{"arguments": outer_arguments}], [{"arguments": arguments}]:
            return matches_requested_arguments(outer_arguments, arguments)
    return False


def mark_counted(call: ActionCall) -> ActionCall:
    """Return `call` for a second check, which consumes no limit or approval."""
    return call._replace(extra_fields={**call.extra_fields, "counted": True})
