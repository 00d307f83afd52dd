"""Makes a model call one step when several layers see it: a framework, a span and a client library.

The outermost layer claims the call and owns its step. A client integration below it adds to that step what
only the HTTP response has. A layer below a client integration records nothing.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from aether._tracing.step import Step


class ModelClaim(NamedTuple):
    get_step: Callable[[], Step | None]
    """Returns the layer's step for the current model call. The claim applies only while that step is open."""
    handles_tools: bool = True
    """Whether the layer checks and records the tool calls. If not, the client integration does."""


model_claim_variable: ContextVar[ModelClaim | None] = ContextVar("aether_model_claim", default=None)
client_call_variable: ContextVar[Any] = ContextVar("aether_client_call", default=None)
"""Set while a client integration sends a request."""


def claim_model_call(step: Step, handles_tools: bool = True) -> None:
    """Claim the model calls of this context until `step` ends."""
    model_claim_variable.set(ModelClaim(lambda: step, handles_tools))


def get_claimed_step() -> tuple[Step, bool] | None:
    """Return an outer layer's open step for this model call, and whether that layer handles the tools."""
    claim = model_claim_variable.get()
    step = claim.get_step() if claim else None
    return (step, claim.handles_tools) if claim and step and not step.closed else None


def is_model_call_recorded() -> bool:
    """Whether an outer layer or a client integration records the model call that is now being made."""
    return client_call_variable.get() is not None or get_claimed_step() is not None


def omit_client_fields(step: Step, fields: dict[str, Any]) -> dict[str, Any]:
    """Keep only the output in a framework's `fields` if a client integration has recorded the response."""
    if step.get("input_tokens") is None:
        return fields
    return {name: value for name, value in fields.items() if name == "output_payload"}
