"""HTML components. A `build_` function returns markup, and a `render_` function writes to the page.

Streamlit interprets most strings as Markdown, so untrusted text must reach a page only through
`build_tag`, which escapes it.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from operator import call
from typing import NamedTuple

import streamlit as st
from markupsafe import Markup, escape

# A tone is a CSS class that selects a color. This maps statuses, severities and verdicts to tones.
STATUS_TONES = {
    **dict.fromkeys(("success", "pass", "ok", "approved", "delivered", "consistent", "resolved"), "success"),
    **dict.fromkeys(("warning", "warn", "medium", "pending", "degraded", "inconclusive"), "warning"),
    **dict.fromkeys(("failed", "blocked", "block", "high", "critical", "denied", "inconsistent"), "danger"),
    **dict.fromkeys(("simulated", "acknowledged"), "accent"),
    **dict.fromkeys(("open", "not stopped"), "danger"),
}
_STAT_TONES = {
    name.capitalize(): tone for name, tone in STATUS_TONES.items() if tone in ("warning", "danger")
}
_VOID_ELEMENTS = ("input", "link", "meta")


class Stat(NamedTuple):
    label: str
    value: str
    note: str = ""


class SparklineBar(NamedTuple):
    value: float | None
    """None leaves a gap."""
    highlighted_fraction: float | None
    tooltip: str


def _escape_content(content: object) -> str:
    if content is None or content is False or content == {}:
        return ""
    if isinstance(content, Iterable) and not isinstance(content, str | Mapping):
        return "".join(map(_escape_content, content))
    return str(escape(content))


def build_tag(selector: str, /, *content: object, **attributes: object) -> Markup:
    """Build an element, as in `build_tag("a.muted", text, href=url)`.

    `content` is flattened and escaped; None and False are omitted, as are attributes that are None.
    """
    name, *classes = selector.split(".")
    attributes["class"] = " ".join(filter(None, classes)) or None
    attribute_text = "".join(
        f' {key.replace("_", "-")}="{escape(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    opening_tag = f"<{name}{attribute_text}>"
    return Markup(
        opening_tag if name in _VOID_ELEMENTS else f"{opening_tag}{_escape_content(content)}</{name}>"
    )


def render_html(*content: object) -> None:
    # Encode newlines because st.html dedents its argument, which would alter whitespace in payloads.
    st.html(str(build_tag("div.ae", content)).replace("\n", "&#10;"))


def render_title(text: str, *badges: object, breadcrumbs: object = None, subtitle: object = None) -> None:
    render_html(
        breadcrumbs and build_tag("div.breadcrumbs", breadcrumbs),
        build_tag("div.title", build_tag("h1", text), badges),
        subtitle and build_tag("p.muted", subtitle),
    )


def build_heading(text: str, note: str | None = None) -> Markup:
    return build_tag("div.heading", build_tag("h2", text), note and build_tag("span.muted", note))


def build_badge(text: str | None, tone: str | None = None) -> Markup | None:
    return build_tag(f"span.badge.{tone or STATUS_TONES.get(text, 'neutral')}", text) if text else None


def build_notice(content: object, tone: str = "neutral") -> Markup:
    role = "alert" if tone == "danger" else "status"
    return build_tag(f"div.notice.{tone}", build_tag("div", content), role=role)


def build_empty_state(title: str, *description: object) -> Markup:
    return build_tag("div.empty-state", build_tag("b", title), build_tag("p.muted", description))


def build_link(content: object, url: str) -> Markup:
    return build_tag("a", content, href=url)


def build_row_link(text: str, url: str) -> Markup:
    """Build a link that makes the enclosing table row or card clickable."""
    return build_tag("a.stretched-link", text, href=url, title=text)


def build_two_line_cell(primary: object, secondary: object) -> Markup:
    return build_tag(
        "div", build_tag("div.truncate", primary), build_tag("div.truncate.muted.small", secondary)
    )


def build_stats(*stats: Stat) -> Markup:
    cells = [
        build_tag(
            "div",
            build_tag("span.muted", label),
            build_tag(f"b.{_STAT_TONES.get(value, '')}", value),
            build_tag("span.muted.small", note),
        )
        for label, value, note in stats
    ]
    return build_tag("div.stats", cells)


def build_table(columns: Mapping[str, str], rows: Iterable[Sequence[object]]) -> Markup:
    """`columns` maps each header to its CSS classes, such as `number`, `wrap` or `main` (flexible width).

    In a narrow container each row becomes a card, where a cell shows its header from `data-label`.
    """
    header = build_tag("tr", [build_tag(f"th.{classes}", name) for name, classes in columns.items()])
    cell_builders = [
        partial(build_tag, f"td.{classes}", data_label=name or None) for name, classes in columns.items()
    ]
    body = [build_tag("tr", map(call, cell_builders, row, strict=True)) for row in rows]
    return build_tag("div.table", build_tag("table", build_tag("thead", header), build_tag("tbody", body)))


def build_definition_list(values_by_label: Mapping[str, object]) -> Markup:
    """Build a `<dl>` of the non-empty values."""
    entries = [
        (build_tag("dt", label), build_tag("dd", value))
        for label, value in values_by_label.items()
        if value not in (None, "", [])
    ]
    return build_tag("dl", entries)


def build_track_segment(start: float, width: float, tone: str = "accent") -> Markup:
    """Build a segment of a horizontal `.track`. `start` and `width` are fractions of the track's width."""
    return build_tag(f"i.{tone}", style=f"left:min({start:.2%},100% - 3px);width:{width:.2%}")


def build_bar(value: float | None, max_value: float, tone: str = "accent") -> Markup:
    """Build a bar that starts at zero. The track is empty unless `value` is positive."""
    segment = build_track_segment(0, value / max_value, tone) if value and value > 0 else None
    return build_tag("div.track", segment)


def build_collapsible(summary: object, *content: object) -> Markup:
    return build_tag("details.collapsible", build_tag("summary", summary), content)


def build_collapsible_list(items: Sequence[Markup], visible_count: int) -> Markup:
    """Show the first `visible_count` items and collapse the rest, unless only one would be collapsed."""
    if len(hidden_items := items[visible_count:]) > 1:
        summary = build_tag("span.muted", f"{len(hidden_items):,} more")
        items = [*items[:visible_count], build_tag("div.list-item", build_collapsible(summary, hidden_items))]
    return build_tag("div.list-group", items)


def build_sparkline(bars: Sequence[SparklineBar]) -> Markup:
    max_value = max((bar.value or 0 for bar in bars), default=0) or 1
    elements = [
        build_tag(
            "i",
            build_tag("i", style=f"height:{bar.highlighted_fraction or 0:.0%}"),
            style="visibility:hidden" if bar.value is None else f"height:{bar.value / max_value:.0%}",
            title=bar.tooltip,
        )
        for bar in bars
    ]
    return build_tag("div.sparkline", elements)
