import re
from html import unescape
from urllib.parse import parse_qs, urlsplit

import pytest

from aether.wire.response import Page
from aether_dashboard.components.pagination import COUNT_LOOKAHEAD, fetch_page, slice_page
from aether_dashboard.page_context import PageContext


def make_context(**query):
    return PageContext(None, None, query, [], None)


def follow_link(page, label):
    """Return the context of the link `label`, or None if it is disabled."""
    match = re.search(f'<a href="([^"]*)">{label}</a>', page.links)
    return match and make_context(**parse_qs(urlsplit(unescape(match[1])).query))


def fetch_numbers(context, items, page_size, name=""):
    def list_numbers(limit, cursor):
        start = int(cursor or 0)
        end = start + limit
        return Page[int](items=items[start:end], next=str(end) if end < len(items) else None)

    return fetch_page(context, list_numbers, page_size, name)


@pytest.mark.parametrize("get_page", [slice_page, fetch_numbers])
@pytest.mark.parametrize("item_count", [1, 10, 11, 30])
def test_links_reach_every_item_in_both_directions(get_page, item_count):
    items = list(range(item_count))
    pages = [get_page(make_context(), items, 10)]
    while context := follow_link(pages[-1], "Next"):
        pages.append(get_page(context, items, 10))
    assert [item for page in pages for item in page.items] == items
    for index, page in enumerate(pages):
        assert f"{page.items[0] + 1} to {page.items[-1] + 1} of {item_count}<" in page.links
        assert page.is_first == (index == 0) == (follow_link(page, "Previous") is None)
        if index:
            assert get_page(follow_link(page, "Previous"), items, 10).items == pages[index - 1].items


def test_named_lists_are_paged_independently():
    items = list(range(30))
    context = follow_link(slice_page(make_context(), items, 10, "users"), "Next")
    context = follow_link(fetch_numbers(context, items, 5, "models"), "Next")
    assert slice_page(context, items, 10, "users").items[0] == 10
    assert fetch_numbers(context, items, 5, "models").items[0] == 5
    assert fetch_numbers(context, items, 5).items[0] == 0


@pytest.mark.parametrize(
    ("cursor", "expected"), [("999", [10]), ("-1", [0, 1]), ("x", [0, 1]), ("3", [2, 3])]
)
def test_invalid_offset_selects_the_nearest_page(cursor, expected):
    assert slice_page(make_context(cursor=[cursor]), list(range(11)), 2).items == expected


def test_cursor_past_the_end_selects_the_first_page():
    assert fetch_numbers(make_context(cursor=["10"]), [7], 10).items == [7]
    assert fetch_numbers(make_context(), [], 10).links is None


def test_total_past_the_lookahead_is_a_lower_bound():
    page = fetch_numbers(make_context(), list(range(COUNT_LOOKAHEAD + 11)), 10)
    assert f"1 to 10 of {COUNT_LOOKAHEAD + 10}+" in page.links
