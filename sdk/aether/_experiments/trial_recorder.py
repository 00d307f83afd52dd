"""Scores the outcome of each trial, and stores it."""

from collections import deque
from collections.abc import Callable, Mapping
from threading import Lock
from typing import Any

from aether._experiments.outcome import CaseOutcome, CaseStatus
from aether.scorers import ScoredCase, Scorer, apply_scorers
from aether.typed_client import ExperimentApi
from aether.wire.datasets import Case
from aether.wire.experiments import CaseResult, ResultScore, ResultStatus
from aether.wire.history import parse_stored_run
from aether.wire.run import Run, Status

_RESULT_STATUSES: dict[CaseStatus, ResultStatus] = {
    "completed": "success",
    "diverged": "diverged",
    "stopped": "stopped",
    "failed": "failed",
    "timed_out": "timeout",
}


class TrialRecorder:
    """Thread-safe. The results that are ready during one request are sent together in the next."""

    def __init__(
        self,
        api: ExperimentApi,
        experiment_name: str,
        run_key: Mapping[str, str],
        scorers: Mapping[str, Scorer],
        advance_progress: Callable[[int], None],
    ) -> None:
        self._api, self._experiment_name, self._run_key = api, experiment_name, run_key
        self._scorers, self._advance_progress = scorers, advance_progress
        self._pending_results: deque[CaseResult] = deque()
        self._upload_lock = Lock()

    def record_trial(self, case: Case, trial: int, outcome: CaseOutcome, has_recorded_baseline: bool) -> None:
        """With `has_recorded_baseline`, the scorers also score the run that `case` was copied from."""
        scores = {
            name: ResultScore(value=value, reason=outcome.run.get("score_comments", {}).get(name))
            for name, value in outcome.run.get("scores", {}).items()
        }
        recorded_scores = {}
        if self._scorers:
            recorded_run = self._merge_runs(case.expand_runs())
            if outcome.status == "completed":
                run = parse_stored_run({**outcome.run, **self._run_key})
                scores |= self._score_output(case, outcome.output, run, recorded_run)
            if has_recorded_baseline and case.source and case.source.status == Status.SUCCESS:
                recorded_scores = self._score_output(case, case.source.output, recorded_run, recorded_run)
        result = CaseResult(
            case_id=outcome.case_id,
            trial=trial,
            status=_RESULT_STATUSES[outcome.status],
            output=outcome.run.get("output_payload"),
            error=outcome.error,
            diverged_step_id=outcome.step_id,
            scores=scores,
            recorded_scores=recorded_scores,
            runs=[outcome.run],
        )
        self._pending_results.append(result)
        with self._upload_lock:
            self._upload_results([self._pending_results.popleft() for _ in range(len(self._pending_results))])

    def _merge_runs(self, runs: list[Run]) -> Run | None:
        """Return a session's runs as one, as a trial records all its turns."""
        if not runs:
            return None
        fields: dict[str, Any] = {
            **self._run_key,
            "input_payload": runs[0].input_payload,
            "started_at": runs[0].started_at,
            "steps": [step for run in runs for step in run.steps],
        }
        return runs[-1].model_copy(update=fields)

    def _score_output(
        self, case: ScoredCase, output: Any, run: Run | None, recorded_run: Run | None
    ) -> dict[str, ResultScore]:
        scoring = apply_scorers(
            self._scorers, case, output, run=run, recorded_run=recorded_run, client=self._api.client
        )
        return {name: ResultScore(error=error) for name, error in scoring.errors.items()} | {
            name: ResultScore(value=value, reason=scoring.reasons.get(name))
            for name, value in scoring.scores.items()
        }

    def _upload_results(self, results: list[CaseResult]) -> None:
        if not results:
            return
        skipped_ids = {case.case_id for case in self._api.add_results(self._experiment_name, results).skipped}
        if skipped_ids:  # A result whose content is too large to store must still reach the gate.
            without_content = (
                result.model_copy(update={"runs": [], "output": None})
                for result in results
                if result.case_id in skipped_ids
            )
            self._api.add_results(self._experiment_name, without_content)
        self._advance_progress(len(results))
