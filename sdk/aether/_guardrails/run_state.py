"""The state that the checks of one run share."""

from dataclasses import dataclass, field
from typing import Any

from aether._import_lock import hold_import_lock
from aether._runtime import runtime
from aether._tracing.run import Run
from aether.exceptions import WorkflowGuardrailStop
lazy from aether._guardrails.source_tracker import SourceTracker


@dataclass
class GuardrailState:
    latest_stop: WorkflowGuardrailStop | None = None
    """Kept here because a framework may catch the exception."""
    requested_calls: dict[str, list[tuple[Any, dict[str, Any]]]] = field(default_factory=dict)
    """By action, the model's calls that needed approval: the original arguments and their request fields."""
    approval_wait_seconds: float = 0.0
    proxy_step_ids: set[str | None] = field(default_factory=set)
    """The steps of framework tools that only forward their call, possibly under another name."""
    instrumented_actions: dict[str | None, str] = field(default_factory=dict)
    """By step id, the action of each tool step that `instrument` recorded."""
    forwarded_actions: dict[str | None, str] = field(default_factory=dict)
    """By step id, the name under which an inner layer saw the step's call."""
    forwarded_calls: dict[tuple[str | None, str], object] = field(default_factory=dict)
    """By step id and layer; see `forwarded_calls`."""
    has_flushed_session: bool = False

    def get_source_tracker(self) -> SourceTracker:
        """Created on first use, because most policies need no sources. `setdefault` is atomic."""
        if "_source_tracker" not in vars(self):
            with hold_import_lock():
                vars(self).setdefault("_source_tracker", SourceTracker())
        tracker: SourceTracker = vars(self)["_source_tracker"]
        return tracker


def get_guardrail_state(run: Run) -> GuardrailState:
    states = runtime.guardrail_states
    state: GuardrailState = states.get(run) or states.setdefault(run, GuardrailState())
    return state
