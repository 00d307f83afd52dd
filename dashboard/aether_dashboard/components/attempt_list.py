"""Links to the other attempts of a run that was retried."""

from markupsafe import Markup

from aether.wire.history import Attempt, RunDetail
from aether_dashboard.components.formatting import format_datetime
from aether_dashboard.components.markup import build_badge, build_link, build_notice, build_tag
from aether_dashboard.components.verdicts import build_verdict_badge
from aether_dashboard.urls import build_run_url

MAX_LISTED_ATTEMPTS = 10


def _build_attempt_item(detail: RunDetail, number: int, attempt: Attempt) -> Markup:
    label = f"Attempt {number}, {format_datetime(attempt.started_at)}"
    is_shown = attempt.attempt_id == detail.attempt_id
    name = (
        build_tag("b", label)
        if is_shown
        else build_link(label, build_run_url(detail.run, attempt.attempt_id))
    )
    verdict_badge = build_verdict_badge(attempt.guardrail_verdict, attempt.guardrail_stopped)
    return build_tag("div", name, " ", build_badge(attempt.status), " ", verdict_badge)


def build_attempt_list(detail: RunDetail) -> Markup | None:
    """The attempts around the one that is shown. Returns None if the run has only one."""
    attempts = list(enumerate(detail.attempts, 1))
    if len(attempts) < 2:
        return None
    shown_number = next(number for number, attempt in attempts if attempt.attempt_id == detail.attempt_id)
    nearest = sorted(attempts, key=lambda item: abs(item[0] - shown_number))[:MAX_LISTED_ATTEMPTS]
    items = [_build_attempt_item(detail, number, attempt) for number, attempt in sorted(nearest)]
    limit_note = (
        len(items) < len(attempts) and f" The {len(items)} nearest are listed; open one to see others."
    )
    return build_notice([f"This is attempt {shown_number} of {len(attempts)}.", limit_note, items])
