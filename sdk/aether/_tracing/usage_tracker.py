"""Running totals of an open run's calls and token usage, which each guardrail check sends to the server."""

import threading
import unicodedata
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

from aether._tracing.step import Step
from aether.limits import MAX_STEPS
from aether.masking import mask_json
from aether.normalization.calls import (
    REQUEST_KINDS,
    SUCCESSFUL_STATUSES,
    ChildTool,
    get_executed_tool,
    is_tool_wrapper,
)
from aether.normalization.usage import (
    TOKEN_FIELDS,
    AggregateDetector,
    StepUsage,
    has_model_usage,
    has_token_counts,
)

MAX_SUMMED_ARGUMENTS = 50
MAX_AMOUNT = 1e15
_GROUPING_FIELDS = (
    *("model", "requested_model", "provider", "service_tier"),
    *("prompt_name", "prompt_version", "datasets", "measure_status"),
)
_AMOUNT_FIELDS = (*TOKEN_FIELDS, "cost_usd")
_RUN_FIELDS = (
    *("environment", "user_id", "session_id", "resumes_run_id", "standalone"),
    *("observations_before_guardrails", "max_observations", "sliding_window_days"),
)

type StepEntries = dict[str, bytes | Step]
type StepFields = dict[str, Any]
"""A step as the caller recorded it. It is not validated, so a field can have any type."""


class UsageTracker:
    """Parses each finished step once, so that the cost of a check does not grow with the run."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen_step_count = 0
        self._open_step_ids: list[str] = []
        self._call_totals: dict[str, dict[str, Any]] = {}
        self._usage_groups: dict[bytes, dict[str, Any]] = {}
        self._aggregate_detector = AggregateDetector()
        self._child_tools: set[ChildTool] = set()
        self.evicted_step_count = 0
        self.has_evicted_usage = False
        """Whether an evicted step had tokens or a cost, so that the recorded steps understate the totals."""

    def build_report(self, run_json: bytes, step_entries: StepEntries) -> dict[str, Any]:
        """Return the fields of `aether.wire.check.Check` that derive from a run's fields and steps."""
        with self._lock:
            self._add_new_steps(step_entries)
            fields = from_json(mask_json(run_json))
            self._add_usage({"datasets": fields.get("datasets")}, is_finished=False)
            totals = {"done": self._call_totals, "usage": list(self._usage_groups.values())}
            report: dict[str, Any] = from_json(to_json(totals))  # A deep copy, for use outside the lock.
        report["run_started_at"] = fields.get("started_at")
        return report | {name: fields[name] for name in _RUN_FIELDS if fields.get(name) not in (None, "")}

    def evict_excess_steps(self, step_entries: StepEntries) -> None:
        """Add the finished steps after the first `MAX_STEPS` to the totals, and delete their entries."""
        with self._lock:
            self._add_new_steps(step_entries)
            step_ids = set(list(step_entries)[MAX_STEPS : self._seen_step_count]) - set(self._open_step_ids)
            for step_id in step_ids:
                entry = step_entries.pop(step_id)
                if not self.has_evicted_usage and isinstance(entry, bytes):
                    step = from_json(entry)
                    self.has_evicted_usage = any(step.get(name) for name in ("model", *_AMOUNT_FIELDS))
                self._aggregate_detector.remove_step(step_id)
            self._child_tools = {child for child in self._child_tools if child[0] not in step_ids}
            self._seen_step_count -= len(step_ids)
            self.evicted_step_count += len(step_ids)

    def _add_new_steps(self, step_entries: StepEntries) -> None:
        """Add the steps that were created since the previous report, or were still open at that time."""
        new_step_ids = list(step_entries)[self._seen_step_count :]
        self._seen_step_count += len(new_step_ids)
        entries = {step_id: step_entries[step_id] for step_id in self._open_step_ids + new_step_ids}
        self._open_step_ids = [
            step_id for step_id, entry in entries.items() if not isinstance(entry, bytes) or entry == b"{}"
        ]
        encoded_steps = [entry if isinstance(entry, bytes) else entry.json for entry in entries.values()]
        steps = from_json(mask_json(b"[%b]" % b",".join(encoded_steps)))
        open_step_ids = set(self._open_step_ids)
        # Visit children first, because they determine whether their parent is an aggregate or a wrapper.
        for step_id, step in zip(reversed(entries), reversed(steps), strict=True):
            is_finished = step_id not in open_step_ids
            self._add_usage(step, is_finished)
            if is_finished:
                self._add_calls(step)

    def _add_usage(self, step: StepFields, is_finished: bool) -> None:
        group = {name: step[name] for name in _GROUPING_FIELDS if step.get(name)}
        amounts = {
            name: amount for name in _AMOUNT_FIELDS if (amount := _parse_amount(step.get(name))) is not None
        }
        # For a cancelled step without amounts, the server evaluates the names and counts no usage.
        if not is_finished or self._aggregate_detector.add_step(_read_step_usage(step, amounts)):
            amounts, group["status"] = {}, "cancelled"
        elif not amounts and not _is_successful(step):
            group["status"] = "cancelled"
        if amounts or group.keys() - {"status"}:
            if str(step.get("kind")).lower() == "retrieval":  # It is exempt from needing a price.
                group["kind"] = "retrieval"
            empty_usage = {"step": group | dict.fromkeys(amounts, 0) | {"name": "usage"}, "count": 0}
            usage = self._usage_groups.setdefault(to_json(empty_usage), empty_usage)
            usage["count"] += 1
            for name, amount in amounts.items():
                usage["step"][name] = round(usage["step"][name] + amount, 9 if name == "cost_usd" else None)

    def _add_calls(self, step: StepFields) -> None:
        kind = str(step.get("kind")).lower()
        if kind in REQUEST_KINDS or str(step.get("status")).lower() in ("blocked", "paused"):
            return  # The step executed nothing.
        if tool := get_executed_tool(kind, step.get("name"), step.get("tool_name")):
            self._child_tools.add((step.get("parent_step_id"), str(tool)))
            if is_tool_wrapper(step["step_id"], str(tool), self._child_tools):
                return
        calls = step.get("function_calls")
        calls = [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
        for call in calls or [{"arguments": step.get("input_payload")}]:
            names = (tool, call.get("function_name"), step.get("selected_action") if tool else None)
            for name in {str(name) for name in names if name}:
                totals = self._call_totals.setdefault(name, {"calls": 0, "succeeded": False, "sums": {}})
                totals["succeeded"] |= _is_successful(step)
                if tool:
                    totals["calls"] += 1
                    _add_argument_sums(totals["sums"], call.get("arguments"))


def _is_successful(step: StepFields) -> bool:
    return str(step.get("status", "success")).lower() in SUCCESSFUL_STATUSES


def _read_step_usage(step: StepFields, amounts: dict[str, float]) -> StepUsage:
    measure_status = step.get("measure_status")
    has_tokens = has_token_counts(
        amounts.get("input_tokens"),
        amounts.get("output_tokens"),
        measure_status if isinstance(measure_status, dict) else {},
    )
    model = str(step["model"]) if step.get("model") else None
    counts = (amounts.get("input_tokens"), amounts.get("output_tokens")) if has_tokens else (None, None)
    has_usage = has_model_usage(has_tokens, model, amounts.get("cost_usd"))
    kind = str(step.get("kind")).lower()
    return StepUsage(step["step_id"], step.get("parent_step_id"), kind, model, *counts, has_usage)


def _parse_amount(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and 0 <= float(value) <= MAX_AMOUNT:
            return float(value)
    return None


def _add_argument_sums(sums: dict[str, float], arguments: Any, prefix: str = "") -> None:
    """Add each numeric argument to `sums`, under its dotted path."""
    for name, value in arguments.items() if isinstance(arguments, dict) else ():
        path = prefix + unicodedata.normalize("NFKC", name)
        amount = _parse_amount(value)
        if amount is not None and (path in sums or len(sums) < MAX_SUMMED_ARGUMENTS):
            sums[path] = min(round(sums.get(path, 0) + amount, 9), MAX_AMOUNT)
        _add_argument_sums(sums, value, f"{path}.")
