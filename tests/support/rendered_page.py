"""Renders a dashboard page with Streamlit's AppTest, without a browser, and reads its figures."""

import sys
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import pytest
from streamlit.testing.v1 import AppTest

from aether.client import Client
from aether_dashboard.time_zone import TIME_ZONE_COOKIE

APP_SOURCE = "from aether_dashboard.layout import render_app\nrender_app()"


def get_text(element):
    return " ".join(filter(None, map(str.strip, element.itertext())))


class RenderedPage:
    def __init__(self, api_url, key, query, zone_name="UTC"):
        self._api_url, self._key, self._zone_name = api_url, key, zone_name
        self.app = AppTest.from_string(APP_SOURCE, default_timeout=120)
        self.app.query_params.update(query)
        self.app.session_state[TIME_ZONE_COOKIE] = zone_name
        self.run_app()

    def run_app(self):
        """Render the page with the current values of its widgets."""
        with pytest.MonkeyPatch.context() as patcher:
            patcher.setattr(
                "aether_dashboard.layout.create_client", lambda _: Client(self._api_url, *self._key)
            )
            # Streamlit replaces this module with the app's script. The patcher restores it.
            patcher.setitem(sys.modules, "__main__", sys.modules["__main__"])
            self.app.run()
        assert not self.app.exception, self.app.exception
        bodies = [element.proto.body for element in self.app.main.get("html")]
        markup = "".join(body for body in bodies if body.startswith('<div class="ae'))
        self.root = ElementTree.fromstring(f"<main>{markup}</main>")
        self.text = get_text(self.root)

    def get_widget(self, widget_type, label):
        (widget,) = (item for item in self.app.main.get(widget_type) if item.label == label)
        return widget

    def click_button(self, label):
        self.get_widget("button", label).click()
        self.run_app()

    def get_stats(self):
        """Return (value, note) by label."""
        stats = self.root.iterfind(".//div[@class='stats']/div")
        return {get_text(label): (get_text(value), get_text(note)) for label, value, note in stats}

    def list_rows(self, header):
        """Return the rows of the tables that have a column `header`, each as its cells' text by header."""
        rows = []
        for table in self.root.iter("table"):
            if header in (headers := [get_text(cell) for cell in table.iterfind("thead/tr/th")]):
                rows += [
                    dict(zip(headers, map(get_text, row), strict=True)) for row in table.iterfind("tbody/tr")
                ]
        return rows

    def list_links(self, text):
        return [link for link in self.root.iter("a") if get_text(link) == text]

    def open_link(self, link):
        return RenderedPage(
            self._api_url, self._key, parse_qs(urlsplit(link.get("href")).query), self._zone_name
        )

    def list_pages(self):
        """Return this page and those that its last Next link leads to."""
        next_links = self.list_links("Next")
        return [self, *self.open_link(next_links[-1]).list_pages()] if next_links else [self]
