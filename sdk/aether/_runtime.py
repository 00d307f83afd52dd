"""The SDK's mutable process-wide state, in one object.

Every layer imports this module, so it imports none of them. A container of a higher layer's objects is
therefore typed with `Any`, and the module named in its docstring provides the typed accessors.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary


class ReplayState:
    """What replaces tools and delivery in a replay's child process. See `_tracing.replay_state`."""

    def __init__(self) -> None:
        self.is_contained = False
        self.active_playback: Any = None
        self.worker: Any = None
        """Collects the runs of an experiment's case. None in any other process."""


class Runtime:
    def __init__(self) -> None:
        # `reset` keeps these, because they describe imported modules, patched classes and open files.
        self.integrations: list[Any] = []
        """Integrations added by `_integrations.registry.register_integration`."""
        self.are_integrations_installed = False
        self.instrumented_workflow: Any = None
        """The arguments of `aether.instrument` while it is in effect."""
        self.import_hook: Any = None
        self.library_integrations: list[Any] = []
        """The integrations that `aether.instrument` has installed."""
        self.instrumentors: dict[Any, Any] = {}
        """The OpenTelemetry instrumentors that it has loaded; see `_integrations.otel.instrumentors`."""
        self.on_run_open: Callable[[Any], None] | None = None
        """Links a new run to the current OpenTelemetry trace."""
        self.patches: dict[object, Any] = {}
        """Patches by wrapper factory; see `_integrations.patching`."""
        self.patch_lock = threading.RLock()
        self.argument_binders: dict[str, WeakKeyDictionary[Any, None]] = {}
        """By action, oldest first; see `_tracing.tool_registry`."""
        self.open_spool_files: WeakSet[Any] = WeakSet()
        self.reset()

    def reset(self) -> None:
        """Restore the initial state. The caller must first close the open runs and stop the workers."""
        self.raise_internal_errors = False
        """Tests set this, so that an internal error is raised instead of logged."""
        self.logged_topics: set[str] = set()
        self.user_mask: Callable[[Any], Any] | None = None

        self.workers: dict[Any, Any] = {}
        """Delivery workers by settings; see `_transport.worker`."""
        self.drop_counts: Counter[str] = Counter()
        """Dropped records and steps, by reason."""

        self.open_runs: WeakValueDictionary[int, Any] = WeakValueDictionary()
        """Open runs by `id()`, excluding those opened under containment; see `_tracing.run`."""
        self.abandoned_runs: deque[Any] = deque()
        """Open runs that the application no longer references, and so will never close."""
        self.last_workflow: tuple[str | None, str] | None = None
        """The tenant id and workflow id of the latest run."""
        self.policy_history: dict[tuple[str | None, str, str], tuple[tuple[str | None, str, Any], float]] = {}
        """Each distinct tenant id, workflow id and inline policy, with `perf_counter()` at its latest use."""
        self.is_policy_history_truncated = False
        self.steps_by_decision_id: dict[str, Any] = {}
        """The steps of each decision's run, while the application references the decision's record."""

        self.guardrail_states: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        """By run; see `_guardrails.run_state`."""
        self.requested_calls: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        """By run; see `_guardrails.requested_calls`."""
        self.matched_step_ids: WeakKeyDictionary[Any, set[str | None]] = WeakKeyDictionary()
        """By run; see `_integrations.otel.span_steps`."""
        self.stream_usage_support: dict[tuple[str, str], bool] = {}
        """By base URL and model; see `_integrations.clients.stream_usage`."""
        self.pending_responses: dict[str, Any] = {}
        """By response id; see `_integrations.clients.background_responses`."""
        self.policy_mode_caches: dict[tuple[Any, str | None, str], Any] = {}
        """By worker, tenant id and workflow id; see `_guardrails.policy_cache`."""

        self.replay = ReplayState()


runtime = Runtime()
