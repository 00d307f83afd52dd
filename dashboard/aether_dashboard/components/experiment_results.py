"""Badges and figures for experiments and their results."""

from collections import Counter
from collections.abc import Iterable, Mapping

from markupsafe import Markup

from aether.wire.experiments import ChangeKind, Experiment, ResultStatus
from aether_dashboard.components.formatting import UNKNOWN_VALUE, format_number
from aether_dashboard.components.markup import build_badge
from aether_dashboard.components.payloads import format_value

RECORDED_RUNS_LABEL = "Recorded runs"
CHANGE_BADGES: dict[ChangeKind, tuple[str, str]] = {
    "regressed": ("regressed", "danger"),
    "unpaired": ("no baseline", "neutral"),
    "changed": ("changed", "accent"),
    "improved": ("improved", "success"),
    "unchanged": ("unchanged", "neutral"),
    "pending": ("not run", "warning"),
}
_STATUS_BADGES: dict[ResultStatus, tuple[str, str]] = {
    "success": ("success", "success"),
    "failed": ("failed", "danger"),
    "diverged": ("diverged", "warning"),
    "stopped": ("stopped", "warning"),
    "timeout": ("timed out", "danger"),
}


def build_status_badges(statuses: Iterable[ResultStatus] | Mapping[ResultStatus, int]) -> list[Markup | None]:
    counts: Counter[ResultStatus] = Counter(statuses)
    return [
        build_badge(f"{counts[status]:,} {label}" if counts.total() > 1 else label, tone)
        for status, (label, tone) in _STATUS_BADGES.items()
        if counts[status]
    ]


def format_score_value(value: float | str | None) -> str:
    if value is None:
        return UNKNOWN_VALUE
    return format_value(value) if isinstance(value, str) else format_number(value)


def format_progress(experiment: Experiment) -> str:
    return f"{experiment.result_count:,} of {experiment.case_count * experiment.trials:,} results"
