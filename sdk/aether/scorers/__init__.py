"""Scorers: functions `scorer(case, output)` that score experiments and production runs alike."""

from aether.scorers.builtin import (
    contains,
    create_judge_scorer,
    exact_match,
    get_builtin_scorer,
    passes_policy,
    same_tool_calls,
    valid_json,
)
from aether.scorers.execution import apply_scorers, resolve_scorers
from aether.scorers.production import score_runs
from aether.scorers.protocols import ScoredCase, Scorer
from aether.scorers.results import Scoring

__all__ = [
    "ScoredCase",
    "Scorer",
    "Scoring",
    "apply_scorers",
    "contains",
    "create_judge_scorer",
    "exact_match",
    "get_builtin_scorer",
    "passes_policy",
    "resolve_scorers",
    "same_tool_calls",
    "score_runs",
    "valid_json",
]
