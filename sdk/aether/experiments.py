"""The experiment runner, for a program that shows its own progress. Others use `aether.run_experiment`."""

from aether._experiments.result import (
    MAX_REPORTED_CASES,
    CaseProblem,
    ExperimentResult,
    load_experiment_result,
)
from aether._experiments.runner import ExperimentPlan, ExperimentRunner, RunQuery

__all__ = [
    "MAX_REPORTED_CASES",
    "CaseProblem",
    "ExperimentPlan",
    "ExperimentResult",
    "ExperimentRunner",
    "RunQuery",
    "load_experiment_result",
]
