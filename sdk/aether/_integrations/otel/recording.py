"""Decides which run a span belongs to, and whether it becomes a step."""

import re
from typing import Any, NamedTuple

from opentelemetry import context as otel_context
from opentelemetry import trace
lazy from opentelemetry.sdk.trace import Span

from aether._guardrails.run_state import get_guardrail_state
from aether._integrations.instrumented_run import create_instrumented_run
from aether._integrations.layers import (
    ModelClaim,
    client_call_variable,
    get_claimed_step,
    model_claim_variable,
)
from aether._integrations.otel.span_steps import SpanStep, get_scope_name, read_step_fields
from aether._integrations.session import suppress_internal_errors
from aether._tracing.context import get_current_scope
from aether._tracing.run import Run
from aether._tracing.step import Step, get_current_step
from aether.limits import MAX_TRACE_IDS
from aether.normalization.spans.recorded_calls import RECORDED_ATTRIBUTE, is_same_call
from aether.normalization.spans.span import StepFields

AGENT_SCOPE_PATTERN = re.compile(r"strands\.|gcp\.vertex\.agent|.*\.(google_genai|genai\.bedrock|litellm)\b")
"""The instrumentation scopes whose spans open a run when none is open."""
_FRAMEWORK_SCOPE_PATTERN = re.compile(
    r"pydantic-ai|mcp-python-sdk|fastmcp"
    r"|.*\.instrumentation\.(genai\.)?(langchain|openai_agents|pydantic_ai|mcp)\b"
)
"""The scopes that describe a framework which has its own integration."""
_SUPPRESSION_KEY = "suppress_language_model_instrumentation"
"""OpenLLMetry sets this in the context during a model call, instead of making the call's span current."""
_STATE_ATTRIBUTE = "_aether_state"


class _SpanState(NamedTuple):
    run: Run
    step: Step | None
    """The span's own step or, if it has none, the parent for its descendants' steps."""
    owns_step: bool
    owns_run: bool = False


def _get_state(span: object) -> _SpanState | None:
    state: _SpanState | None = getattr(span, _STATE_ATTRIBUTE, None)
    return state if state and not state.run.closed else None


def should_record(scope_name: str, parent: object) -> bool:
    """Whether a span is needed even though the application would not record it."""
    return bool(get_current_scope() or _get_state(parent) or AGENT_SCOPE_PATTERN.match(scope_name))


def link_current_trace(run: Run) -> None:
    with suppress_internal_errors():
        _link_trace(run, trace.get_current_span())


def _link_trace(run: Run, span: trace.Span) -> None:
    """Add the span's trace id to the run, so that spans which arrive by OTLP find it."""
    if (context := span.get_span_context()).is_valid and context.trace_flags.sampled:
        trace_id, trace_ids = f"{context.trace_id:032x}", run.get("trace_ids") or []
        if trace_id not in trace_ids and len(trace_ids) < MAX_TRACE_IDS:
            run.set(trace_ids=[*trace_ids, trace_id])


def record_start(span: Span, parent_span: object) -> None:
    scope, parent_state = get_current_scope(), _get_state(parent_span)
    scope_name = get_scope_name(span)
    client_call = client_call_variable.get()
    owner = scope or parent_state or client_call
    if owner is None and _FRAMEWORK_SCOPE_PATTERN.match(scope_name):
        return
    fields = read_step_fields(span)
    run: Run | None = owner.run if owner else None
    if run is None and (fields["kind"] == "llm" or AGENT_SCOPE_PATTERN.match(scope_name)):
        run = create_instrumented_run(standalone=fields["kind"] == "llm" or None)
    if run is None:
        return
    if run.worker is None:
        if owner is None:
            run.close()
        return
    _link_trace(run, span)
    # The nearer of the two possible parents is the one that started later.
    parents = [step for step in (get_current_step(), parent_state and parent_state.step) if step]
    parent = max(
        (step for step in parents if step.run is run), key=lambda step: step.start_counter, default=None
    )
    if client_call or _FRAMEWORK_SCOPE_PATTERN.match(scope_name) or _is_redundant(span, fields, parent, run):
        setattr(span, _STATE_ATTRIBUTE, _SpanState(run, parent, owns_step=False))
        return
    step = SpanStep(run, span, fields, parent)
    setattr(span, _STATE_ATTRIBUTE, _SpanState(run, step, owns_step=True, owns_run=owner is None))
    if step.is_model_call:
        _claim_client_calls(step)


def _is_redundant(span: Span, fields: StepFields, parent: Step | None, run: Run) -> bool:
    """Whether an outer layer records this call, or it is one of the SDK's own requests."""
    if fields["kind"] == "llm":
        claim = get_claimed_step()
        return claim is not None and not isinstance(claim[0], SpanStep)
    if fields["kind"] == "tool":
        is_in_tool = parent is not None and parent.is_tool and not isinstance(parent, SpanStep)
        return is_in_tool and is_same_call(fields, _describe_tool(parent))
    attributes = span.attributes or {}
    url = str(attributes.get("url.full") or attributes.get("http.url"))
    return run.worker is not None and url.startswith(f"{run.worker.settings.api_url}/")


def _describe_tool(step: Any) -> StepFields:
    """A framework can rename an MCP server's tool, whose spans have the server's name for it."""
    fields = {name: step.get(name) for name in ("kind", "name", "tool_name")}
    action = get_guardrail_state(step.run).forwarded_actions.get(step.step_id)
    return fields | {"name": action, "tool_name": action} if action else fields


def _claim_client_calls(step: SpanStep) -> None:
    """A stream's span is open while unrelated code runs, so the claim applies only inside the call."""
    outer_span = trace.get_current_span()

    def get_step() -> Step | None:
        current_step, current_span = get_current_step(), trace.get_current_span()
        if current_step and current_step.start_counter > step.start_counter:
            return None
        if current_span is outer_span:
            return step if otel_context.get_value(_SUPPRESSION_KEY) else None
        state = _get_state(current_span)
        return step if state and state.step is step else None

    model_claim_variable.set(ModelClaim(get_step, handles_tools=False))


def mark_recorded(span: Span) -> None:
    """Call this just before `span` ends. A span that outlives its run is left to `/v1/traces`."""
    state: _SpanState | None = getattr(span, _STATE_ATTRIBUTE, None)
    # A span below a client call ends with its stream, which can be after that call's own run has closed.
    if state and (not state.run.closed or not state.owns_step):
        span.set_attribute(RECORDED_ATTRIBUTE, True)


def record_end(span: Span, removed_attributes: dict[str, Any]) -> None:
    """`removed_attributes` were withheld from the application's exporters."""
    state = _get_state(span)
    if state is None or not state.owns_step or not isinstance(step := state.step, SpanStep):
        return
    step.removed_attributes = removed_attributes
    step.end()
    if state.owns_run:
        names = ("status", "error", "input_payload", "output_payload")
        state.run.close(**{name: value for name in names if (value := step.get(name)) is not None})
