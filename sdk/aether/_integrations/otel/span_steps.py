"""The step of one span, and the rules that make a call one step when several layers see it."""

from collections.abc import Mapping
from typing import Any

from opentelemetry.trace import StatusCode
from pydantic_core import from_json, to_json
lazy from opentelemetry.sdk.trace import ReadableSpan

from aether._integrations.clients.tool_steps import amend_step
from aether._integrations.session import suppress_internal_errors
from aether._runtime import runtime
from aether._tracing.run import Run
from aether._tracing.step import Step
from aether.normalization.spans.recorded_calls import RECORDED_ATTRIBUTE, is_same_call
from aether.normalization.spans.span import Span, StepFields
from aether.normalization.spans.steps import convert_span
from aether.normalization.usage import TOKEN_FIELDS

_USAGE_FIELDS = (*TOKEN_FIELDS, "cost_usd")
_REMOVED_STEP = b"{}"


def read_step_fields(span: ReadableSpan, extra_attributes: Mapping[str, Any] | None = None) -> StepFields:
    """Convert `span` as `/v1/traces` does. An open span has no `finished_at`."""
    context = span.get_span_context()
    attributes = {**(span.attributes or {}), **(extra_attributes or {})}
    attributes.pop(RECORDED_ATTRIBUTE, None)
    decoded: Span = {
        "id": f"{context.span_id if context else 0:016x}",
        "parent": None,
        "remote_parent": False,
        "name": span.name,
        "start": span.start_time or 0,
        "end": span.end_time or 0,
        "error": (span.status.description or "") if span.status.status_code is StatusCode.ERROR else None,
        "attributes": _convert_value(attributes),
        "events": [
            {"name": event.name, "attributes": _convert_value(event.attributes or {})}
            for event in span.events
        ],
        "links": [
            {"trace_id": f"{link.context.trace_id:032x}", "span_id": f"{link.context.span_id:016x}"}
            for link in span.links
        ],
    }
    return convert_span(
        decoded, truncate_step=dict
    )  # The run applies its limits after it has shared messages.


def get_scope_name(span: ReadableSpan) -> str:
    return span.instrumentation_scope.name if span.instrumentation_scope else ""


def _convert_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _convert_value(item) for name, item in value.items()}
    return [_convert_value(item) for item in value] if isinstance(value, tuple | list) else value


def get_matched_step_ids(run: Run) -> set[str | None]:
    """Return the ids of the steps that a span accounts for, and that no other span can duplicate."""
    return runtime.matched_step_ids.setdefault(run, set())


class SpanStep(Step):
    """Reads its span when it ends, which is also when its run closes before the span does."""

    def __init__(self, run: Run, span: ReadableSpan, fields: StepFields, parent: Step | None) -> None:
        self.span: ReadableSpan | None = span
        self.is_model_call = fields["kind"] == "llm"
        self.parent = parent
        self.removed_attributes: dict[str, Any] = {}
        self.inner_call_ids: list[str] = []
        """The model steps of descendant spans, except those below a tool."""
        self.has_tool_child = False
        self._start_index = run.step_count + 1
        initial_fields = {name: fields[name] for name in ("step_id", "name", "kind", "started_at")}
        super().__init__(run, initial_fields | {"parent_step_id": parent and parent.step_id})
        get_matched_step_ids(run).add(self.step_id)

    def end(self, error: BaseException | str | None = None, **fields: Any) -> None:
        span, self.span = self.span, None
        if span is None:
            return
        is_duplicate = False
        with suppress_internal_errors():
            fields = self._merge_fields(read_step_fields(span, self.removed_attributes)) | fields
            is_duplicate = self._resolve_duplicate(fields)
            if self.has_tool_child and "google_genai" in get_scope_name(span):
                # Automatic function calling sends several requests, and the span has the last one's usage.
                fields["measure_status"] = {"tokens": "estimated", "cost": "unavailable"}
        if is_duplicate:
            self._remove_step()
        else:
            super().end(fields.pop("error", None) or error, **fields)

    def _merge_fields(self, span_fields: StepFields) -> StepFields:
        """A client integration that ran under this span has read the HTTP response, so its fields win."""
        own_fields = from_json(self.json)
        for name in ("name", "kind"):
            own_fields.pop(name, None)
        if own_fields.get("input_tokens") is not None:
            own_fields |= dict.fromkeys(_USAGE_FIELDS)
        return {name: value for name, value in span_fields.items() if name not in own_fields}

    def _resolve_duplicate(self, fields: StepFields) -> bool:
        """Return whether another step records this call. Removes usage that only repeats other steps'."""
        kind, call_ids = fields["kind"], self.inner_call_ids
        usage = {name: fields[name] for name in _USAGE_FIELDS if name in fields}
        is_duplicate = False
        if kind == "llm" and call_ids:
            is_duplicate = True
            if len(call_ids) == 1 and b'"input_tokens":' not in self._get_encoded_step(call_ids[0]):
                amend_step(self.run, call_ids[0], **usage)
        elif kind in ("llm", "tool"):
            duplicate_id = self._match_recorded_step(fields)
            is_duplicate = duplicate_id is not None
            call_ids = [duplicate_id or self.step_id or ""]
        elif usage and any(step.get("kind") == "llm" for step in self.run.get_steps(self._start_index)):
            for name in usage:
                del fields[name]
            fields.pop("model", None)
        if isinstance(self.parent, SpanStep):
            self.parent.has_tool_child |= kind == "tool"
            self.parent.inner_call_ids += call_ids if kind != "tool" else []
        return is_duplicate

    def _get_encoded_step(self, step_id: str) -> bytes:
        entry = self.run.step_entries.get(step_id, _REMOVED_STEP)
        return entry if isinstance(entry, bytes) else entry.json

    def _match_recorded_step(self, fields: StepFields) -> str | None:
        """Find the same call among the steps that started during the span, such as `aether.tool`'s."""
        matched_ids = get_matched_step_ids(self.run)
        for step in self.run.get_steps(self._start_index):
            step_id: str = step["step_id"]
            is_child = step.get("parent_step_id") == self.step_id
            if (is_child or step_id not in matched_ids) and is_same_call(fields, step):
                matched_ids.add(step_id)
                return step_id
        return None

    def _remove_step(self) -> None:
        self.closed = True
        if self.step_id:
            self.run.store_step(self.step_id, _REMOVED_STEP)
            old_field, new_field = (
                b'"parent_step_id":%b' % to_json(step_id)
                for step_id in (self.step_id, self.get("parent_step_id"))
            )
            for step_id, entry in list(self.run.step_entries.items())[self._start_index :]:
                if not isinstance(entry, bytes):
                    entry.json = entry.json.replace(old_field, new_field, 1)
                elif old_field in entry:
                    self.run.store_step(step_id, entry.replace(old_field, new_field, 1))
