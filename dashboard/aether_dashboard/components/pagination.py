"""A list's count and its Previous and Next links. They are links so that each page opens at its top.

The URL repeats `cursor` once for each page before the current one, or holds one offset for a list in memory.
Where a view has several lists, each has a `name` that prefixes its values. Removing `cursor` resets all.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from markupsafe import Markup

from aether.wire.response import CountedPage, Page
from aether_dashboard.components.markup import build_link, build_tag, render_html
from aether_dashboard.page_context import PageContext

NAME_SEPARATOR = "~"
COUNT_LOOKAHEAD = 500
"""The number of items after the current page that `fetch_page` counts. A longer list's total ends in "+"."""


class ListPage[Item](NamedTuple):
    items: Sequence[Item]
    links: Markup | None
    """The count, Previous and Next. None for an empty list."""
    is_first: bool


def _get_list_name(value: str) -> str:
    return value.rpartition(NAME_SEPARATOR)[0]


def _get_cursors(context: PageContext, name: str) -> list[str]:
    values = filter(None, context.query.get("cursor", []))
    return [value.rpartition(NAME_SEPARATOR)[2] for value in values if _get_list_name(value) == name]


def _build_page_url(context: PageContext, name: str, cursors: list[str] | None) -> str | None:
    if cursors is None:
        return None
    other_values = [value for value in context.query.get("cursor", []) if _get_list_name(value) != name]
    prefix = name and name + NAME_SEPARATOR
    values = [*other_values, *(prefix + cursor for cursor in cursors)]
    return context.build_current_url(cursor=values)


def build_page_links(
    indexes: range, total_text: str, previous_url: str | None, next_url: str | None
) -> Markup | None:
    """`indexes` are those of the items on the current page. Returns None if there are none."""
    if not indexes:
        return None
    position = build_tag("span.muted.grow", f"{indexes.start + 1:,} to {indexes.stop:,} of {total_text}")
    links = (previous_url or next_url) and [
        build_link(label, url) if url else build_tag("span.muted", label, aria_disabled="true")
        for label, url in (("Previous", previous_url), ("Next", next_url))
    ]
    return build_tag("nav.flex-row.pagination", position, links, aria_label="Pagination")


def _build_cursor_navigation[Item](
    context: PageContext, name: str, cursors: list[str], page: Page[Item], page_size: int, total_text: str
) -> Markup | None:
    offset = len(cursors) * page_size
    return build_page_links(
        range(offset, offset + len(page.items)),
        total_text,
        _build_page_url(context, name, cursors[:-1] if cursors else None),
        _build_page_url(context, name, [*cursors, page.next] if page.next else None),
    )


def slice_page[Item](
    context: PageContext, items: Sequence[Item], page_size: int, name: str = ""
) -> ListPage[Item]:
    """Return the current page of `items`. An offset past the end selects the last page."""
    cursor = "".join(_get_cursors(context, name)[-1:])
    requested_offset = int(cursor[:18]) if cursor.isdecimal() else 0
    offset = max(0, min(requested_offset, len(items) - 1)) // page_size * page_size
    end = min(offset + page_size, len(items))
    links = build_page_links(
        range(offset, end),
        f"{len(items):,}",
        _build_page_url(context, name, [str(offset - page_size)] if offset else None),
        _build_page_url(context, name, [str(end)] if end < len(items) else None),
    )
    return ListPage(items[offset:end], links, offset == 0)


def fetch_page[Item](
    context: PageContext, list_method: Callable[..., Page[Item]], page_size: int, name: str = ""
) -> ListPage[Item]:
    """Fetch the current page with `list_method(limit=, cursor=)`, and count the list unless the API does.

    If the list has become too short for the current page, this returns its first page.
    """
    cursors = _get_cursors(context, name)
    page = list_method(limit=page_size, cursor=cursors[-1] if cursors else None)
    if cursors and not page.items:
        cursors, page = [], list_method(limit=page_size, cursor=None)
    if isinstance(page, CountedPage):
        total_text = f"{page.total:,}"
    else:
        remainder = list_method(limit=COUNT_LOOKAHEAD, cursor=page.next) if page.next else Page(items=[])
        total = len(cursors) * page_size + len(page.items) + len(remainder.items)
        total_text = f"{total:,}{'+' if remainder.next else ''}"
    links = _build_cursor_navigation(context, name, cursors, page, page_size, total_text)
    return ListPage(page.items, links, not cursors)


def render_page_links[Item](context: PageContext, page: Page[Item], page_size: int, total_text: str) -> None:
    """Render the links of a view's only list, fetched with `context.cursor`, whose total the API reports."""
    render_html(_build_cursor_navigation(context, "", _get_cursors(context, ""), page, page_size, total_text))
