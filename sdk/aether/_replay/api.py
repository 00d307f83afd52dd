"""`aether.replay`, which runs the user's handler with a discarded alternative of a decision."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

from aether._logging import logger
from aether._replay.child_process import raise_if_cannot_fork
from aether._replay.function_loader import get_function_name
from aether._replay.handler import call_handler_in_child
from aether._runtime import runtime
from aether._tracing.decision_redaction import redact_replay
from aether._tracing.decisions import get_local_steps
from aether._tracing.lifecycle import flush
from aether.client import ApiError, Client
from aether.decision_diff import attach_tool_calls, compare_fields, diff_decision
from aether.masking import mask_json
from aether.settings import ConfigurationError, load_settings
from aether.wire.decision import DecisionRecord, HandlerReplay, parse_recorded_calls


def replay(
    decision: DecisionRecord | Mapping[str, Any] | str,
    action: str,
    handler: Callable[..., Any] | str,
    *,
    index: int | None = None,
    tenant_id: str | None = None,
    store: bool = True,
    timeout: float = 300,
) -> HandlerReplay:
    """Call `handler(alternative)` or `handler(alternative, context)`, and compare with the chosen option.

    `decision` is a record or its id. `handler` is a function or "FILE.py:FUNCTION", and runs in a child
    process for at most `timeout` seconds. Each `@aether.tool` query returns its recorded output, and no other
    tool executes. Other code is not contained. The handler's exception is in the diff's `error`.
    """
    raise_if_cannot_fork()
    record = load_decision(decision, tenant_id)
    recorded_diff = diff_decision(record, action, index)
    outcome = call_handler_in_child(
        handler,
        [recorded_diff.alternative, record.context],
        parse_recorded_calls(record.replay_payload),
        timeout,
    )
    result = outcome.result
    diff = HandlerReplay(
        **recorded_diff.model_dump(exclude={"source", "tools"}),
        handler=get_function_name(handler),
        tools=outcome.calls,
        chosen_tools=recorded_diff.tools,
        result=result,
        error=outcome.error,
    )
    if isinstance(result, dict):
        # A handler that continued after NotRecorded may have put a fallback value in its result.
        unreliable_fields = set(result) - {"action"} if outcome.has_missing_value else set()
        _apply_handler_result(diff, result, record.masked_fields, unreliable_fields)
    else:
        _apply_handler_result(diff, {}, record.masked_fields, set(diff.alternative) - {"action"})
    if store:
        diff.stored = _store_diff(diff, record.tenant_id or tenant_id)
    return diff


def load_decision(
    decision: DecisionRecord | Mapping[str, Any] | str, tenant_id: str | None = None
) -> DecisionRecord:
    """Return the decision with its run's tool calls: from this process's memory, or else from the API."""
    if not isinstance(decision, str):
        record = DecisionRecord.model_validate(decision)
        if (steps := get_local_steps(record.decision_id)) is not None:
            return attach_tool_calls(record, steps)
        if parse_recorded_calls(record.replay_payload) or not record.run_id:
            return record
        decision, tenant_id = record.decision_id, record.tenant_id
    with _flush_and_connect() as client:
        return DecisionRecord.model_validate(client.get(_build_decision_path(decision), tenant_id=tenant_id))


def _flush_and_connect() -> Client:
    if runtime.workers:  # This process may not have delivered the decision yet.
        flush()
    return Client()


def _build_decision_path(decision_id: str) -> str:
    return f"/decisions/{quote(decision_id, safe='')}"


def _apply_handler_result(
    diff: HandlerReplay, result: dict[str, Any], masked_fields: list[str], unreliable_fields: set[str]
) -> None:
    """Compare again, with `result` replacing the recorded fields. The recorded cost is never kept."""
    alternative = diff.alternative | {"cost": None} | result | dict.fromkeys(unreliable_fields)
    alternative["action"] = diff.action
    diff.fields = compare_fields(diff.chosen, alternative, {*masked_fields, *unreliable_fields})
    [cost] = DecisionRecord(chosen=diff.chosen, alternatives=[alternative]).opportunity_costs()
    diff.opportunity_cost = cost["opportunity_cost"]


def _store_diff(diff: HandlerReplay, tenant_id: str | None) -> bool:
    """Return whether `diff` was stored. A failure is only logged, so that the caller still gets the diff."""
    try:
        if not load_settings().enabled:
            return False
        with _flush_and_connect() as client:
            body = mask_json(redact_replay(diff).model_dump_json().encode())
            client.post(f"{_build_decision_path(diff.decision_id)}/replays", body, tenant_id=tenant_id)
    except (ApiError, ConfigurationError) as error:
        logger.warning("Aether: the replay was not stored: %s", error)
        return False
    return True
