"""The scores of a run, as chips."""

from collections.abc import Mapping

from markupsafe import Markup

from aether.wire.feedback import LABEL_SCORE, THUMBS_SCORE
from aether_dashboard.components.formatting import format_number, format_percent, truncate_text
from aether_dashboard.components.markup import build_tag

MAX_CHIP_LENGTH = 80


def describe_score(name: str, value: float | str) -> tuple[str, str]:
    """Return the text and tone of a score. A `thumbs` value between 0 and 1 means that people disagree."""
    if isinstance(value, str):
        return value if name == LABEL_SCORE else f"{name}: {value}", "neutral"
    if name != THUMBS_SCORE or not 0 <= value <= 1:
        return f"{name}: {str(value).lower() if isinstance(value, bool) else format_number(value)}", "neutral"
    if value in (0, 1):
        return ("Thumbs up", "success") if value else ("Thumbs down", "danger")
    return f"{format_percent(value)} thumbs up", "warning"


def build_score_chips(scores: Mapping[str, float | str]) -> list[Markup]:
    """Build a chip for each score, with the thumbs first."""
    names = sorted(scores, key=lambda name: name != THUMBS_SCORE)
    return [
        build_tag(f"span.chip.{tone}", truncate_text(text, MAX_CHIP_LENGTH), title=text)
        for text, tone in (describe_score(name, scores[name]) for name in names)
    ]
