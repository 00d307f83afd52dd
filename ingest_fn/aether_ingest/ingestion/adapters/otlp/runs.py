"""Assemble the spans of one trace into a run. The result does not depend on their arrival order."""

from contextlib import suppress
from datetime import datetime
from operator import itemgetter
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from aether.normalization.spans import conventions
from aether.normalization.spans.claude_code import apply_tool_outcomes
from aether.normalization.spans.duplicates import remove_duplicate_calls
from aether.normalization.spans.span import Attributes, StepFields
from aether.normalization.spans.steps import REMOTE_PARENT, convert_span, read_event_payloads
from aether.settings import DEFAULT_TENANT
from aether.wire.fields import Id, format_validation_error
from aether_ingest.ingestion.adapters.otlp.agent_work import is_infrastructure_trace
from aether_ingest.ingestion.adapters.otlp.decoding import LogEvent, TracePart
from aether_ingest.ingestion.adapters.otlp.history_limits import StepTruncator

DEFAULT_WORKFLOW = "unknown_service"
TRACE_ID = "otel.trace_id"
"""The key in a run's metadata by which late spans find the run."""
MAPPING_VERSION = 2
"""Raise this when the same spans give other facts or measures. See supabase/schemas/traces/mapping.sql."""
_validate_id = TypeAdapter[str](Id, config={"coerce_numbers_to_str": True}).validate_python


def get_tenant_id(part: TracePart, default: str | None) -> str:
    """Raises ValueError if the resource's tenant, workflow or service name is not a valid id."""
    resource = part["resource"]
    for name in (conventions.TENANT, conventions.WORKFLOW, conventions.SERVICE):
        if resource.get(name):
            try:
                _validate_id(resource[name])
            except ValidationError as error:
                raise ValueError(f"{name}: {format_validation_error(error)}") from None
    return _validate_id(resource.get(conventions.TENANT) or default or DEFAULT_TENANT)


def is_agent_trace(parts: list[TracePart]) -> bool:
    """Whether `parts` start a run. Log events alone do not."""
    spans = [span for part in parts for span in part["spans"]]
    return bool(spans) and not is_infrastructure_trace(spans)


def assemble_run(
    tenant_id: str, parts: list[TracePart], stored_run: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Return the trace's run. Late spans extend `stored_run`, which keeps its workflow and environment."""
    events_by_span, truncator = _group_log_events(parts), StepTruncator()
    steps_by_id = {
        step["step_id"]: _add_late_events(step, events_by_span.get(step["step_id"]), truncator)
        for step in (stored_run or {}).get("steps", ())
    }
    resources_by_step: dict[str, Attributes] = {}
    for part in parts:
        for span in part["spans"]:
            if span["id"] not in steps_by_id:
                if events := events_by_span.get(span["id"]):
                    span = span | {"events": span["events"] + events}
                steps_by_id[span["id"]] = convert_span(span, truncator.truncate_step)
                resources_by_step[span["id"]] = part["resource"]

    steps = sorted(steps_by_id.values(), key=_get_sort_key)
    remove_duplicate_calls(steps)
    apply_tool_outcomes(steps)
    top_level_steps = [step for step in steps if step.get("parent_step_id") not in steps_by_id]
    roots = [step for step in top_level_steps if not step.get("parent_step_id")]
    # A remote parent may be in a service that exports no spans to Aether, such as a load balancer.
    roots = roots or [step for step in top_level_steps if step.get("metadata", {}).get(REMOTE_PARENT)]
    root = (roots or top_level_steps or steps)[0]
    # Several requests can continue one remote trace. The run spans them all, and fails if any of them does.
    last_root = max(roots or steps, key=_get_end_time)
    outcome_root = next((step for step in roots if step.get("status") == "failed"), last_root)
    resource = resources_by_step.get(root["step_id"], (stored_run or {}).get("metadata", {}))
    for step_id, step_resource in resources_by_step.items():
        if (service := step_resource.get(conventions.SERVICE)) != resource.get(conventions.SERVICE):
            steps_by_id[step_id]["metadata"][conventions.SERVICE] = service

    attribute_sources = [*(step["metadata"] for step in (root, *steps) if step.get("metadata")), resource]
    steps_by_latest_end = sorted(steps, key=_get_end_time, reverse=True)
    workflow_id = _find_id_attribute(attribute_sources, (conventions.WORKFLOW,))
    service_name = _find_id_attribute([resource], (conventions.SERVICE,))
    run = {
        "tenant_id": tenant_id,
        "workflow_id": workflow_id or service_name or DEFAULT_WORKFLOW,
        "run_id": parts[0]["trace_id"],
        **{
            field: _find_id_attribute(attribute_sources, names)
            for field, names in conventions.RUN_FIELDS.items()
        },
        "started_at": (root if roots else steps[0])["started_at"],
        "finished_at": last_root.get("finished_at"),
        "status": outcome_root.get("status") if roots else None,
        "error": outcome_root.get("error") if roots else None,
        "input_payload": _find_outermost_payload("input_payload", [root, *steps]),
        "output_payload": _find_outermost_payload(
            "output_payload", [last_root if roots else root, *steps_by_latest_end]
        ),
        "incomplete": not roots or len(top_level_steps) > len(roots),
        "metadata": resource | {TRACE_ID: parts[0]["trace_id"]},
        "steps": steps,
        "otel_mapping_version": MAPPING_VERSION,
    }
    if stored_run:
        run |= {field: stored_run.get(field) for field in ("workflow_id", "environment")}
    return {field: value for field, value in run.items() if value is not None}


def _group_log_events(parts: list[TracePart]) -> dict[str, list[dict[str, Any]]]:
    """Return each span's events in time order. A retry can repeat events in a batch with other records."""
    events_by_span: dict[str, list[dict[str, Any]]] = {}
    seen_events: set[bytes] = set()
    events: list[LogEvent] = []
    for part in parts:
        encoded_events = [(to_json(event), event) for event in part.get("log_events", ())]
        events += (event for encoded, event in encoded_events if encoded not in seen_events)
        seen_events.update(encoded for encoded, _ in encoded_events)
    for event in sorted(events, key=itemgetter("time")):
        span_event = {"name": event["name"], "attributes": event["attributes"]}
        events_by_span.setdefault(event["span_id"], []).append(span_event)
    return events_by_span


def _add_late_events(
    step: StepFields, events: list[dict[str, Any]] | None, truncator: StepTruncator
) -> StepFields:
    """Return `step` with the input and output of `events`, where it has none."""
    return read_event_payloads(events, truncator.truncate_step) | step if events else step


def _get_end_time(step: StepFields) -> datetime:
    return datetime.fromisoformat(step.get("finished_at") or step["started_at"])


def _get_sort_key(step: StepFields) -> tuple[datetime, float, str]:
    """Sort by start time. On a tie the longer step is first, because it contains the other."""
    return datetime.fromisoformat(step["started_at"]), -_get_end_time(step).timestamp(), step["step_id"]


def _find_id_attribute(attribute_sources: list[Attributes], names: tuple[str, ...]) -> str | None:
    for name in names:
        for attributes in attribute_sources:
            if name in attributes:
                with suppress(ValueError):
                    return _validate_id(attributes[name])
    return None


def _find_outermost_payload(field: str, steps: list[StepFields]) -> Any:
    """A root span such as an HTTP request has no payload, so fall back to the agent's span below it."""
    return next((step[field] for step in steps if field in step and step.get("kind") != "tool"), None)
