"""Marks the matches of a search query in text, and steps through them in the browser."""

import streamlit as st
from markupsafe import Markup

from aether.text_search import find_matches
from aether_dashboard.components.formatting import format_number
from aether_dashboard.components.markup import build_link, build_tag
from aether_dashboard.page_context import PageContext

_NAVIGATION_SCRIPT = """<script>
window.showAetherMatch ??= (event) => {
  const button = event.target.closest("button[data-match-offset]");
  if (!button) return;
  const marks = [...document.querySelectorAll(".transcript mark")];
  const offset = Number(button.dataset.matchOffset);
  const index = marks.findIndex((mark) => mark.classList.contains("current"));
  const next = marks.at((index === -1 ? Math.min(offset, 0) : index + offset) % marks.length);
  marks[index]?.classList.remove("current");
  next.classList.add("current");
  next.closest("details")?.setAttribute("open", "");
  next.scrollIntoView({block: "center"});
};
document.addEventListener("click", window.showAetherMatch);
</script>"""


def mark_spans(text: str, spans: list[tuple[int, int]]) -> list[str | Markup]:
    """Return the parts of `text`, with a `<mark>` for each of the sorted, disjoint `spans`."""
    parts: list[str | Markup] = []
    offset = 0
    for start, end in spans:
        parts += (text[offset:start], build_tag("mark", text[start:end]))
        offset = end
    return [*parts, text[offset:]]


class Highlighter:
    """Counts the matches that it has marked."""

    def __init__(self, query: str | None = None) -> None:
        self.query, self.match_count = query, 0

    def mark_matches(self, text: str) -> list[str | Markup]:
        """Return the parts of `text`, for `build_tag` to escape and join."""
        spans = find_matches(self.query, text) if self.query else []
        self.match_count += len(spans)
        return mark_spans(text, spans)


def get_search_query(context: PageContext) -> str | None:
    """`q` is the search box of the Runs page, which also matches ids."""
    return context.get_param("text") or context.get_param("q")


def render_match_bar(context: PageContext, highlighter: Highlighter) -> None:
    """Render the match count and its buttons. Call it after `highlighter` has marked all text."""
    if not highlighter.query:
        return
    match_count = highlighter.match_count
    buttons = [
        build_tag("button", label, type="button", data_match_offset=offset)
        for label, offset in (("Previous match", -1), ("Next match", 1))
    ]
    count_text = f"{format_number(match_count)} {'match' if match_count == 1 else 'matches'} for "
    bar = build_tag(
        "div.match-bar",
        build_tag("span.grow", count_text, build_tag("b", highlighter.query)),
        buttons if match_count else None,
        build_link("Clear", context.build_current_url(text=None, q=None)),
    )
    with st.container(key="match-bar"):
        st.html(f"{build_tag('div.ae', bar)}{_NAVIGATION_SCRIPT}", unsafe_allow_javascript=True)
