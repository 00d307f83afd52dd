"""The features that changed at a shift: their names in an alert's text, and their before/after bars."""

import re
from datetime import UTC
from typing import NamedTuple

from markupsafe import Markup

from aether.wire.alerts import Alert, ShiftChange
from aether_dashboard.components.formatting import (
    compute_ratio,
    format_clock_time,
    format_duration,
    format_number,
    format_percent,
    format_usd,
)
from aether_dashboard.components.markup import build_bar, build_tag


class ChangeBar(NamedTuple):
    label: str
    length: float | None
    """From 0 to 1."""
    formatted_value: str


def compute_change_bars(change: ShiftChange) -> list[ChangeBar]:
    """Use the typical values for a numeric measure, and the fractions of runs for any other feature."""
    if change.before_value is None and change.after_value is None:
        fractions = {"before": change.before, "after": change.after}
        return [ChangeBar(label, fraction, format_percent(fraction)) for label, fraction in fractions.items()]
    values = {"before": change.before_value, "after": change.after_value}
    feature = f"{change.dimension} {change.subject} {change.value}"
    formatter = (
        format_duration if "latency" in feature else format_usd if "cost" in feature else format_number
    )
    max_value = max(filter(None, values.values()), default=0)
    return [
        ChangeBar(label, compute_ratio(value, max_value), formatter(value)) for label, value in values.items()
    ]


def highlight_feature_names(text: str, changes: list[ShiftChange]) -> list[str]:
    """Convert the backtick-quoted names of `changes` to `<code>`. Other backticks are user data, and stay."""
    quoted_names = {f"`{name}`" for change in changes for name in (change.subject, change.value) if name}
    parts = re.split(f"({'|'.join(map(re.escape, quoted_names))})", text) if quoted_names else [text]
    return [build_tag("code", part[1:-1]) if part in quoted_names else part for part in parts]


def build_alert_summary(alert: Alert) -> list[str]:
    if alert.type == "monitor":  # It has no changes, and quotes the names of its tool or score.
        parts = re.split(r"`([^`]+)`", alert.summary)
        return [build_tag("code", part) if index % 2 else part for index, part in enumerate(parts)]
    if alert.type == "silence":  # Its summary states the onset in UTC.
        onset_text = f"{alert.onset_at.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
        return [alert.summary.replace(onset_text, format_clock_time(alert.onset_at))]
    return highlight_feature_names(alert.summary, alert.changes)


def build_change_item(change: ShiftChange) -> Markup:
    bars = [
        (
            build_tag("span.muted.small", bar.label),
            build_bar(bar.length, 1, "neutral" if bar.label == "before" else "accent"),
            build_tag("span.number", bar.formatted_value),
        )
        for bar in compute_change_bars(change)
    ]
    label = change.label
    if change.before_value is not None:  # The bars show typical values, so omit the label's threshold.
        label = f"typical {label.partition(' at least ')[0]}"
    return build_tag(
        "div.list-item.change",
        build_tag("div", highlight_feature_names(label, [change])),
        build_tag("div.before-after", bars),
    )
