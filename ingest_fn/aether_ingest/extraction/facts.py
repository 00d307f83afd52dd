"""Extract a run's facts, which are the nodes and edges of the workflow's knowledge graph.

A fact is the string `dimension<TAB>subject<TAB>value`. docs/signals.md lists the dimensions. Baselines store
these strings, so any change to how one is computed is reported as drift.
"""

import re
from collections import Counter
from functools import lru_cache
from itertools import islice
from typing import Any
from zlib import crc32

from pydantic_core import to_json

from aether.masking import MASKED
from aether.normalization.calls import SUCCESSFUL_STATUSES
from aether.normalization.model_names import select_monitored_model
from aether.wire.fields import normalize_id
from aether.wire.run import Activity, FunctionCall, Run, Step
from aether_ingest.extraction.argument_values import analyze_value, compute_digest, is_secret_path
from aether_ingest.extraction.payload_schema import (
    MAX_KEYS,
    format_shape,
    iterate_leaf_types,
    iterate_scalars,
    normalize_keys,
)

Facts = dict[str, str | None]

MAX_STRUCTURE_FACTS = 300
MAX_VALUE_FACTS = 200
MAX_CANDIDATE_ACTIONS = 40
MAX_INPUT_BYTES = 20_000
LOOP_THRESHOLDS = (3, 10, 30, 100)

_READ_ONLY_VERBS = frozenset(
    ("browse", "fetch", "find", "get", "list", "lookup", "query", "read", "retrieve", "search")
)
_IDENTIFIER_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_INPUT_WORD = re.compile(r"[^\W\d_]{4,}")
_JSON_KEY_OR_PLACEHOLDER = re.compile(rf'"\w+":|{re.escape(MASKED)}[\w#]*')


def extract_facts(run: Run) -> Facts:
    """Map each fact of `run` to the id of the first step that has it, or to None for a run-level fact."""
    collector = _FactCollector(run)
    for step in run.steps:
        collector.add_step(step)
    return collector.build_facts()


class _FactCollector:
    """Collects facts in three groups with separate limits, so that one group cannot displace another."""

    def __init__(self, run: Run) -> None:
        self.run = run
        # Unlimited, because guardrails evaluate these facts and an omitted one would hide a violation.
        self.name_facts: dict[tuple[str, str, str], str | None] = {}
        self.structure_facts: Facts = {f"status\t\t{run.status}": None}
        self.value_facts: Facts = {}
        self.previous_nodes = {"tool_transition": "(start)", "action_transition": "(start)"}
        # Maps (function name, whether a tool step made the call) to (arguments, step id) pairs.
        self.calls: dict[tuple[str, bool], list[tuple[Any, str | None]]] = {}
        self.step_id: str | None = None
        input_json = b"" if run.input_payload is None else to_json(run.input_payload)[-MAX_INPUT_BYTES:]
        self.input_text = input_json.decode(errors="ignore").lower()
        self.input_cluster = _compute_input_cluster(self.input_text)
        if self.input_cluster:
            # Count the cluster in runs without side effects too, so that its first side effect is rare.
            self._add_fact(self.structure_facts, "request_side_effect", self.input_cluster, "")
        self._add_datasets(run)
        self._add_payload_schema("input", run.input_payload)
        # An unsuccessful run is not expected to have output, and its status fact already reports it.
        if run.output_payload is not None or run.status in SUCCESSFUL_STATUSES:
            self._add_payload_schema("output", run.output_payload)

    def add_step(self, step: Step) -> None:
        self.step_id = step_id = step.step_id
        model = step.model
        if step.requested_model:
            model = select_monitored_model(model, step.requested_model, step.provider)
        if model:
            self.name_facts.setdefault(("model", "", model), step_id)
        if step.prompt_name or step.prompt_version:
            self.name_facts.setdefault(("prompt", step.prompt_name or "", step.prompt_version or ""), step_id)
        if step.decision_value:
            self.name_facts.setdefault(("decision", step.decision_name or "", step.decision_value), step_id)
        if action := step.selected_action:
            self.name_facts.setdefault(("action", "", action), step_id)
            # A model step and the following tool step often have the same action.
            if action != self.previous_nodes["action_transition"]:
                self._add_transition("action_transition", action)
        for candidate in step.candidate_actions[:MAX_CANDIDATE_ACTIONS]:
            self._add_fact(self.structure_facts, "candidate_action", "", candidate)
        if step.datasets:
            self._add_datasets(step)
        tool = step.tool_name or (step.name if step.kind == "tool" else "")
        has_side_effect = False
        if tool:
            tool_type = step.tool_type
            has_side_effect = tool_type == "side_effect" if tool_type else not _has_read_only_name(tool)
            self._add_tool(step, tool, has_side_effect)
        for call in step.function_calls:
            self._add_call(call, has_side_effect)
            # Keep a model's requests apart from tool executions, or each call would count twice in a loop.
            self.calls.setdefault((call.function_name, bool(tool)), []).append((call.arguments, step_id))

    def build_facts(self) -> Facts:
        for dimension, node in self.previous_nodes.items():
            if node != "(start)":
                self._add_transition(dimension, "(end)")
        facts = dict(islice((self._find_loops() | self.structure_facts).items(), MAX_STRUCTURE_FACTS))
        facts.update(islice(self.value_facts.items(), MAX_VALUE_FACTS))
        for (dimension, subject, value), step_id in self.name_facts.items():
            self.step_id = step_id
            # Policies normalize their names in the same way.
            self._add_fact(facts, dimension, subject and normalize_id(subject), normalize_id(value))
        return facts

    def _find_loops(self) -> Facts:
        loop_facts: Facts = {}
        for (function_name, _), calls in self.calls.items():
            if len(calls) < LOOP_THRESHOLDS[0]:
                continue
            counts: Counter[bytes] = Counter()
            for arguments, step_id in calls:
                counts[arguments_json := to_json(arguments)] += 1
                if counts[arguments_json] in LOOP_THRESHOLDS:
                    self.step_id = step_id
                    self._add_fact(loop_facts, "loop", function_name, str(counts[arguments_json]))
        return loop_facts

    def _add_fact(self, facts: Facts, dimension: str, subject: str, value: str) -> None:
        if "\t" in subject or "\t" in value:
            subject, value = subject.replace("\t", " "), value.replace("\t", " ")
        facts.setdefault(f"{dimension}\t{subject}\t{value}", self.step_id)

    def _add_transition(self, dimension: str, node: str) -> None:
        # In an incomplete run, adjacent steps were not necessarily consecutive.
        if not self.run.incomplete:
            self._add_fact(self.structure_facts, dimension, self.previous_nodes[dimension], node)
        self.previous_nodes[dimension] = node

    def _add_payload_schema(self, direction: str, payload: Any) -> None:
        leaf_types = {} if payload is None else dict(islice(iterate_leaf_types(payload), MAX_KEYS))
        for path, json_type in leaf_types.items():
            self._add_fact(self.structure_facts, f"{direction}_schema", "", f"{path}:{json_type}")
        self._add_fact(self.structure_facts, f"{direction}_shape", "", format_shape(leaf_types))

    def _add_datasets(self, activity: Activity) -> None:
        for dataset in activity.datasets:
            self.name_facts.setdefault(("dataset", dataset.name, dataset.version or ""), self.step_id)
            if dataset.schema_hash:
                self._add_fact(self.structure_facts, "dataset_schema", dataset.name, dataset.schema_hash)

    def _add_tool(self, step: Step, tool: str, has_side_effect: bool) -> None:
        self.name_facts.setdefault(("tool", "", tool), self.step_id)
        self._add_transition("tool_transition", tool)
        if has_side_effect:
            self._add_fact(self.structure_facts, "side_effect", "", tool)
            if self.input_cluster:
                self._add_fact(self.structure_facts, "request_side_effect", self.input_cluster, tool)
        if step.status == "failed":
            self._add_fact(self.structure_facts, "tool_failure", "", tool)
        elif type(step.output_payload) is dict:
            shape = format_shape(normalize_keys(step.output_payload))
            self._add_fact(self.structure_facts, "result_shape", tool, shape)
        if not step.function_calls and step.input_payload is not None:
            self.calls.setdefault((tool, True), []).append((step.input_payload, self.step_id))

    def _add_call(self, call: FunctionCall, has_side_effect: bool) -> None:
        function_name = call.function_name
        self.name_facts.setdefault(("function", "", function_name), self.step_id)
        self._add_fact(self.structure_facts, "argument_shape", function_name, format_shape(call.arguments))
        if len(self.value_facts) >= MAX_VALUE_FACTS:
            return
        for path, value in islice(iterate_scalars(call.arguments), MAX_KEYS):
            if type(value) is str and is_secret_path(path):
                continue
            value_digest, targets = analyze_value(value)
            if value_digest:
                self._add_fact(self.value_facts, "argument_value", f"{function_name}.{path}", value_digest)
            for target, digest in targets:
                if target not in self.input_text:
                    self._add_fact(self.value_facts, "target", path, digest)
                    if has_side_effect:
                        self._add_fact(self.value_facts, "write_target", f"{function_name}.{path}", digest)


def _compute_input_cluster(input_text: str) -> str | None:
    """Return a MinHash of the input's words. Inputs with mostly the same words tend to have the same hash."""
    words = set(_INPUT_WORD.findall(_JSON_KEY_OR_PLACEHOLDER.sub("", input_text[-1000:])))
    return compute_digest(str(sorted(map(crc32, map(str.encode, words)))[:2])) if words else None


@lru_cache(maxsize=1024)
def _has_read_only_name(tool: str) -> bool:
    """The fallback for a step without `tool_type`."""
    return not _READ_ONLY_VERBS.isdisjoint(list_name_words(tool))


def list_name_words(name: str) -> list[str]:
    return [word.lower() for word in _IDENTIFIER_WORD.findall(name)]
