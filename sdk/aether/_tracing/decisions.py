"""`aether.record_decision` and `aether.event_id`. Neither raises into the application."""

import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit
from uuid import uuid4

from pydantic import ValidationError
from pydantic_core import from_json

from aether._logging import log_internal_error, warn_once
from aether._runtime import runtime
from aether._serialization.redaction import MAX_RUN_BYTES
from aether._serialization.serializer import snapshot_value
from aether._tracing.api import log_step
from aether._tracing.decision_redaction import redact_decision
from aether._tracing.delivery import get_active_worker, wait_if_serverless, warn_about_configuration
from aether._tracing.event_ids import derive_id, generate_event_id
from aether._tracing.replay_state import is_contained
from aether._tracing.run import Run, current_run
from aether._tracing.step import get_current_step
from aether._transport.worker import DeliveryWorker, get_worker
from aether.masking import mask_json
from aether.settings import DEFAULT_TENANT, ConfigurationError, load_settings, parse_base_url
from aether.wire.decision import DecisionRecord
from aether.wire.fields import format_validation_error, normalize_id


def record_decision(
    *,
    chosen: Mapping[str, Any] | str,
    alternatives: Sequence[Mapping[str, Any] | str] = (),
    context: Any = None,
    name: str = "decision",
    latency_ms: float | None = None,
    replay_payload: Mapping[str, Any] | None = None,
    run_id: str | None = None,
    workflow_id: str | None = None,
    tenant_id: str | None = None,
    server_url: str | None = None,
) -> DecisionRecord:
    """Record the chosen option and the discarded ones. Each has an `action`, and may have a `cost`.

    Inside a run the decision also becomes a step. It is sent in the background, to `server_url` if given.
    """
    ids = {"tenant_id": tenant_id, "workflow_id": workflow_id, "run_id": run_id}
    fields = {"chosen": chosen, "alternatives": alternatives, "context": context, "name": name}
    fields |= {"latency_ms": latency_ms, "replay_payload": replay_payload or {}}
    fields = {key: snapshot_value(value, MAX_RUN_BYTES) for key, value in (ids | fields).items()}
    fields |= {"decision_id": str(uuid4()), "timestamp": time.time()}
    run = current_run()
    if run and run.matches_ids(fields):
        fields |= run.ids
    else:
        run = None
    try:
        record = _validate_decision(fields)
    except ValidationError as error:
        message = format_validation_error(error)
        warn_once(f"decision {message}", "a decision was not recorded: %s", message)
        return DecisionRecord.model_construct(chosen={}, context=fields["context"], name=name)
    try:
        if run:
            _attach_to_run(record, run)
        if worker := _select_worker(server_url):
            worker.enqueue_record("decisions", redact_decision(record))
            if run is None or worker is not run.worker:
                wait_if_serverless(worker)
    except ConfigurationError as error:
        warn_about_configuration(error)
    except Exception as error:
        log_internal_error(error)
    return record


def get_local_steps(decision_id: str) -> list[dict[str, Any]] | None:
    """Return the finished steps of the decision's run, masked as sent, if this process has them."""
    if (entry := runtime.steps_by_decision_id.get(decision_id)) is None:
        return None
    step_entries, table = entry
    steps = [step for step in step_entries.values() if step and isinstance(step, bytes)]
    return [from_json(mask_json(table.expand_json(step))) for step in steps]


def event_id() -> str:
    """Return an id to pass to the service that a tool calls, so that its log can be compared with the run.

    The id is recorded on the current step, and every call within that step returns the same one.
    """
    run, step = current_run(), get_current_step()
    if step and (existing_id := step.get("event_id")):
        return str(existing_id)
    if run:
        # The key's tenant may be unknown, so the ids of a run that names no tenant never depend on it.
        ids = (run.explicit_tenant_id or DEFAULT_TENANT, run.workflow_id, run.run_id)
        new_id = str(generate_event_id(derive_id(*map(normalize_id, ids))))
    else:
        new_id = str(uuid4())
    if step:
        step.set(event_id=new_id)
    return new_id


def _validate_decision(fields: dict[str, Any]) -> DecisionRecord:
    """Move invalid fields to `refused_fields`, so that the decision is still recorded."""
    try:
        return DecisionRecord.model_validate(fields)
    except ValidationError as error:
        invalid_names = {str(details["loc"][0]) for details in error.errors()}
        if invalid_names & {"chosen", "tenant_id"}:
            raise
        message = format_validation_error(error)
        warn_once(f"decision {sorted(invalid_names)}", "%s; stored under refused_fields", message)
        invalid_fields = {name: fields.pop(name) for name in invalid_names}
        return DecisionRecord.model_validate(fields | {"refused_fields": invalid_fields})


def _attach_to_run(record: DecisionRecord, run: Run) -> None:
    """Keep the run's steps as long as `record`, so that a replay in this process needs no read permission."""
    record.step_id = log_step(**record.to_step_fields())
    runtime.steps_by_decision_id[record.decision_id] = run.step_entries, run.get_sharing_encoder().table
    weakref.finalize(record, runtime.steps_by_decision_id.pop, record.decision_id, None)


def _select_worker(server_url: str | None) -> DeliveryWorker | None:
    """Use the credentials in `server_url`. The environment's are sent only to the configured origin."""
    settings = load_settings()
    if not server_url or not settings.enabled or is_contained():
        return get_active_worker()
    parts = urlsplit(parse_base_url(server_url, "server_url"))
    api_url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    if parts.username is None and api_url == settings.api_url:
        return get_active_worker()
    username, password = (part and unquote(part) for part in (parts.username, parts.password))
    return get_worker(settings._replace(api_url=api_url, username=username, password=password))
