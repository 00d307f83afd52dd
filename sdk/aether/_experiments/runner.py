"""Runs an experiment: stores its cases, executes and scores the pending trials, and applies the gate."""

import hashlib
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from uuid import uuid4

from pydantic_core import to_json

from aether._experiments.engine import execute_cases
from aether._experiments.outcome import CaseOutcome, ReplayCase
from aether._experiments.result import ExperimentResult, load_experiment_result
from aether._experiments.trial_recorder import TrialRecorder
from aether._replay.function_loader import get_function_name
from aether._serialization.serializer import snapshot_value
from aether.client import ApiError, Client
from aether.normalization.sharing.pooling import unpack_runs
from aether.scorers import Scorer, resolve_scorers
from aether.typed_client import DatasetApi, ExperimentApi, WorkflowApi, iterate_items
from aether.typed_client.workflow import HistoryFilters
from aether.wire.comparison import GateOptions
from aether.wire.datasets import MAX_BATCH_CASES, Case, RunSelection, SkippedCase
from aether.wire.error_codes import ErrorCode
from aether.wire.experiments import Experiment, ExperimentDefinition

DEFAULT_CONCURRENCY = 8
DEFAULT_TIMEOUT_SECONDS = 300.0


@dataclass(frozen=True)
class RunQuery:
    """Selects the newest production runs that match `filters` as cases."""

    filters: HistoryFilters
    max_cases: int


@dataclass(frozen=True, kw_only=True)
class ExperimentPlan:
    tenant_id: str
    workflow_id: str
    name: str
    task: Callable[[Any], Any] | str
    cases: str | RunQuery | Mapping[str, Case]
    """A dataset's name, a query, or cases by id."""
    scorers: Sequence[Scorer | str] = ()
    baseline: str | None = None
    trials: int = 1
    gate_options: GateOptions = field(default_factory=GateOptions)
    concurrency: int = DEFAULT_CONCURRENCY
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
    recorded_model: bool = False
    allowed_hosts: Sequence[str] = ()
    resume: bool = False
    """Keep the results of an incomplete experiment that had the same name, task, scorers and cases."""


class ExperimentRunner:
    """Call `prepare_trials`, then `execute_trials`."""

    def __init__(self, client: Client, plan: ExperimentPlan) -> None:
        self._plan = plan
        self._api = ExperimentApi(client, plan.tenant_id, plan.workflow_id)
        self._scorers = resolve_scorers(plan.scorers)
        self.cases: dict[str, Case] = {}
        self.pending_trials: list[tuple[str, int]] = []
        """(case_id, trial) pairs."""
        self.skipped_cases: list[SkippedCase] = []

    def prepare_trials(self) -> None:
        """Create or resume the experiment. Raises ValueError if it has no case."""
        plan, existing = self._plan, self._find_experiment()
        is_resumed = bool(
            plan.resume
            and existing
            and 0 < existing.result_count < existing.case_count * plan.trials
            and existing.trials <= plan.trials
            and existing.metadata.get("fingerprint") == self._compute_fingerprint()
        )
        if not is_resumed:
            self._validate_case_source()
        if existing and existing.result_count and not is_resumed:
            # A task that cannot be imported must raise before the existing results are discarded.
            list(self._execute_cases([]))
        if is_resumed or isinstance(plan.cases, str):
            self.store_definition(plan.gate_options, restart=not is_resumed)
            self._load_cases(plan.name, should_copy_runs=False)
        else:
            self._create_from_staged_cases()
        results = iterate_items(self._api.list_results, plan.name, limit=1000) if is_resumed else ()
        finished_trials = {(result.case_id, result.trial) for result in results}
        trials = ((case_id, trial) for trial in range(plan.trials) for case_id in self.cases)
        self.pending_trials = [trial for trial in trials if trial not in finished_trials]

    def store_definition(self, gate_options: GateOptions, *, restart: bool = False) -> None:
        self._api.create_experiment(self._build_definition(self._plan.name, gate_options), restart=restart)

    def execute_trials(self, advance_progress: Callable[[int], None] = lambda _: None) -> ExperimentResult:
        """Each result is stored as soon as it is scored, so an interruption loses only the running trials."""
        plan = self._plan
        replay_cases = {case_id: _build_replay_case(case_id, case) for case_id, case in self.cases.items()}
        outcomes = self._execute_cases([replay_cases[case_id] for case_id, _ in self.pending_trials])
        run_key = {"tenant_id": plan.tenant_id, "workflow_id": plan.workflow_id}
        recorder = TrialRecorder(self._api, plan.name, run_key, self._scorers, advance_progress)
        futures: set[Future[None]] = set()
        executor = ThreadPoolExecutor(max(plan.concurrency, 1), "aether-experiment")
        try:
            with closing(outcomes):
                for outcome in outcomes:
                    case_id, trial = self.pending_trials[outcome.index]
                    has_recorded_baseline = plan.baseline is None and trial == 0
                    arguments = (self.cases[case_id], trial, outcome, has_recorded_baseline)
                    futures.add(executor.submit(recorder.record_trial, *arguments))
                    for future in [future for future in futures if future.done()]:
                        futures.remove(future)
                        future.result()
            for future in futures:
                future.result()
        finally:
            executor.shutdown(cancel_futures=True)
        return load_experiment_result(self._api.client, plan.tenant_id, plan.workflow_id, plan.name)

    def _build_definition(self, name: str, gate_options: GateOptions) -> ExperimentDefinition:
        plan = self._plan
        return ExperimentDefinition(
            name=name,
            dataset=plan.cases if isinstance(plan.cases, str) else None,
            baseline=plan.baseline,
            trials=plan.trials,
            metadata={"task": get_function_name(plan.task), "fingerprint": self._compute_fingerprint()},
            gate_options=gate_options,
        )

    def _create_from_staged_cases(self) -> None:
        """Store the cases under a temporary name, so that a failure leaves an existing experiment intact."""
        plan, staged_name = self._plan, f"staged-{uuid4().hex}"
        definition = self._build_definition(plan.name, plan.gate_options)
        self._api.create_experiment(self._build_definition(staged_name, plan.gate_options))
        try:
            self._load_cases(staged_name, should_copy_runs=True)
            self._api.create_experiment(definition, staged_name=staged_name)
        except BaseException:
            with suppress(ApiError):
                self._api.delete_experiment(staged_name)
            raise

    def _load_cases(self, name: str, *, should_copy_runs: bool) -> None:
        """Set `cases` to those of the experiment `name`. Raises ValueError if it has none."""
        plan = self._plan
        if isinstance(plan.cases, Mapping):
            self._add_inline_cases(name, plan.cases)
            return
        if isinstance(plan.cases, RunQuery) and should_copy_runs:
            selection = RunSelection(expect_recorded_output=True)
            addition = self._api.add_runs(
                name, selection, max_cases=plan.cases.max_cases, **plan.cases.filters
            )
            self.skipped_cases += addition.skipped
        stored_cases = iterate_items(self._api.list_cases, name, recordings=True, limit=MAX_BATCH_CASES)
        self.cases = {case.case_id: case for case in stored_cases}
        if not self.cases:
            reasons = "".join(f"; {case.case_id}: {case.reason}" for case in self.skipped_cases[:3])
            raise ValueError(f"experiment {plan.name!r} needs a case, and no run is usable{reasons}")

    def _execute_cases(self, cases: Sequence[ReplayCase]) -> Generator[CaseOutcome]:
        plan = self._plan
        return execute_cases(
            plan.task,
            cases,
            concurrency=plan.concurrency,
            timeout_seconds=plan.timeout_seconds,
            recorded_model=plan.recorded_model,
            allowed_hosts=plan.allowed_hosts,
        )

    def _validate_case_source(self) -> None:
        """Raise ValueError if the source is empty, before an experiment with the same name is replaced."""
        plan = self._plan
        scope = (self._api.client, plan.tenant_id, plan.workflow_id)
        if isinstance(plan.cases, RunQuery):
            is_empty = not WorkflowApi(*scope).list_runs(limit=1, **plan.cases.filters).items
            cause = "no run matches the filters"
        elif isinstance(plan.cases, str):
            is_empty = not DatasetApi(*scope).get_dataset(plan.cases).case_count
            cause = f"dataset {plan.cases!r} is empty"
        else:
            is_empty, cause = not plan.cases, "`cases` is empty"
        if is_empty:
            raise ValueError(f"experiment {plan.name!r} needs a case, and {cause}")

    def _find_experiment(self) -> Experiment | None:
        try:
            return self._api.get_experiment(self._plan.name)
        except ApiError as error:
            if error.code != ErrorCode.NOT_FOUND:
                raise
            return None

    def _add_inline_cases(self, experiment_name: str, cases: Mapping[str, Case]) -> None:
        """The task and the scorers get the caller's own objects, since the stored copies are masked JSON."""
        fields = ("input", "expected_output", "metadata")
        copies = (
            case.model_copy(update={name: snapshot_value(getattr(case, name)) for name in fields})
            for case in cases.values()
        )
        for skipped in self._api.add_cases(experiment_name, copies).skipped:
            raise ValueError(f"case {skipped.case_id!r} cannot be stored: {skipped.reason}")
        self.cases = dict(cases)

    def _compute_fingerprint(self) -> str:
        """Digest what results depend on, as far as it is known: of the code, only the task's own file."""
        plan = self._plan
        if isinstance(plan.task, str):
            task_path = Path(plan.task.rpartition(":")[0])
        else:
            task_path = Path(getattr(getattr(plan.task, "__code__", None), "co_filename", ""))
        cases = list(plan.cases) if isinstance(plan.cases, Mapping) else plan.cases
        settings = (
            get_function_name(plan.task),
            list(self._scorers),
            cases,
            plan.baseline,
            plan.recorded_model,
        )
        source = task_path.read_bytes() if task_path.is_file() else b""
        return hashlib.sha256(to_json(settings) + source).hexdigest()[:16]


def _build_replay_case(case_id: str, case: Case) -> ReplayCase:
    recording = unpack_runs(case.recording.values, case.recording.runs) if case.recording else []
    return ReplayCase(case_id, case.input, recording, case.turns)
