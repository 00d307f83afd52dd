"""A guardrail verdict with its outcome: stopped, or violated and not stopped."""

from markupsafe import Markup

from aether.wire.assessment import Verdict, describe_outcome
from aether_dashboard.components.markup import build_badge

_NOT_STOPPED_TONES = {Verdict.BLOCK: "danger", Verdict.WARN: "warning"}


def build_verdict_badge(verdict: Verdict | None, stopped: bool | None) -> Markup | None:
    """Returns None for the verdict `pass`, and for a run that no policy covered."""
    if verdict is None or verdict == Verdict.PASS:
        return None
    if stopped is None:
        return build_badge(verdict)
    return build_badge(describe_outcome(stopped), "accent" if stopped else _NOT_STOPPED_TONES[verdict])
