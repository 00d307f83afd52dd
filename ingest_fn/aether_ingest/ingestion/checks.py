"""Reduce a guardrail check to the input of rule evaluation, with the extractors used for finished runs."""

from datetime import UTC, datetime
from typing import Any

from pydantic_core import from_json, to_json

from aether.masking import mask_json
from aether.normalization.arguments import (
    hash_arguments,
    matches_requested_arguments,
    normalize_argument_keys,
)
from aether.normalization.usage import TOKEN_FIELDS
from aether.wire.check import Arguments, Check, ProposedCall, Usage
from aether.wire.policy import MAX_PERIOD_SECONDS
from aether.wire.run import FunctionCall, Run, Step, StepKind
from aether_ingest.extraction.call_sources import complete_reported_sources
from aether_ingest.extraction.facts import extract_facts
from aether_ingest.extraction.metrics import compute_metrics
from aether_ingest.extraction.tool_calls import extract_calls

_COPIED_FIELDS = {"run_id", "resumes_run_id", "environment", "user_id", "session_id", "latency_ms"}
_COPIED_FIELDS |= {"run_started_at", "guardrail_policy", "preview", "waiting_for", "give_up"}
_BUDGET_FIELDS = ("step_count", "latency_ms", "tokens", "cost_usd")
_BASELINE_SETTINGS = {"observations_before_guardrails", "max_observations", "sliding_window_days"}
_EMPTY_RUN = Run.model_validate({"tenant_id": "-", "workflow_id": "-", "run_id": "-", "started_at": 0})


def reduce_check(check: Check) -> dict[str, Any]:
    steps = [_build_step(call) for call in check.calls]
    facts = extract_facts(_build_run([usage.step for usage in check.usage] + steps))
    calls, proposals = [], []
    for proposed_call, step in zip(check.calls, steps, strict=True):
        (call,) = extract_calls(_build_run([step]))
        names, arguments = call["names"], normalize_argument_keys(step.function_calls[0].arguments)
        # A proposed call has not succeeded, so it satisfies no ordering rule for other calls in this check.
        calls.append({"names": names, "step": step.step_id, "args": arguments, "status": "proposed"})
        if proposed_call.sources is not None:
            has_session = check.session_id is not None
            calls[-1]["sources"] = complete_reported_sources(arguments, proposed_call.sources, has_session)
        approval = _select_approval_arguments(proposed_call)
        approval_scope = [names, approval.arguments, approval.digest, check.environment, check.user_id]
        proposals.append(
            {"names": names, "step": step.step_id, "arguments": arguments}
            | {"shown": _mask_arguments(approval.arguments), "digest": hash_arguments(approval_scope)}
        )
    usage_totals = [_compute_tokens_and_cost(usage) for usage in check.usage]
    fields = check.model_dump(include=_COPIED_FIELDS) | {
        "settings": check.model_dump(include=_BASELINE_SETTINGS),
        "facts": list(facts),
        "fact_steps": list(facts.values()),
        "calls": calls,
        "proposals": proposals,
        "step_count": check.step_count + len(calls),
        "tokens": _sum_if_known([tokens for tokens, _ in usage_totals]),
        "cost_usd": _sum_if_known([cost for _, cost in usage_totals]),
        "reported": check.done,
        "succeeded": [name for name, totals in check.done.items() if totals.succeeded],
    }
    if check.wait_seconds is not None:
        fields["wait_seconds"] = min(check.wait_seconds, MAX_PERIOD_SECONDS)
    if check.can_trace:
        fields["can_trace"] = True
    if check.standalone:
        fields |= {"standalone": True, **dict.fromkeys(_BUDGET_FIELDS)}
    if len(check.calls) == 1 and check.calls[0].counted:
        fields["counted_action"] = check.calls[0].action
    if all(call.forced for call in check.calls):
        fields["forced"] = True
    return fields


def _select_approval_arguments(call: ProposedCall) -> Arguments:
    """An approval covers the model's original arguments if the tool's arguments are equivalent to them."""
    if call.requested and matches_requested_arguments(call.arguments, call.requested.arguments):
        return call.requested
    return call


def _mask_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    # `mask_json` exempts some top-level fields. The enclosing list keeps arguments from matching them.
    (masked,) = from_json(mask_json(to_json([arguments], inf_nan_mode="strings")))
    return dict(masked)


def _build_step(call: ProposedCall) -> Step:
    arguments = _mask_arguments(call.arguments)
    function_call = FunctionCall(function_name=call.function or call.action, arguments=arguments)
    return Step.model_validate(
        call.model_dump(include={"step_id", "decision_name", "decision_value"})
        | {"name": call.action, "kind": StepKind.TOOL, "tool_name": call.tool or call.action}
        | {"selected_action": call.action, "function_calls": [function_call]}
    )


def _build_run(steps: list[Step]) -> Run:
    return _EMPTY_RUN.model_copy(update={"steps": steps, "started_at": datetime.now(UTC)})


def _compute_tokens_and_cost(usage: Usage) -> tuple[float | None, float | None]:
    """Price the mean step instead of the totals, because some rates increase with the prompt length."""
    totals = {name: total for name in TOKEN_FIELDS if (total := getattr(usage.step, name)) is not None}
    mean_step = usage.step.model_copy(update={name: total / usage.count for name, total in totals.items()})
    metrics = compute_metrics(_build_run([mean_step]))
    if not metrics.get("model_usage"):
        return 0, 0
    tokens = totals.get("input_tokens", 0) + totals.get("output_tokens", 0)
    cost = metrics["cost_usd"]
    if cost is not None and usage.step.cost_usd is None:
        cost *= usage.count
    return None if metrics["input_tokens"] is None and mean_step.model else tokens, cost


def _sum_if_known(amounts: list[float | None]) -> float | None:
    return None if None in amounts else sum(filter(None, amounts))
