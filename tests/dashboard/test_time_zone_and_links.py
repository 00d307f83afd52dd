"""The time range on every page and in every link, and a browser that is not in UTC."""

import csv
import io
import re
from urllib.parse import parse_qsl, urlsplit

from playwright.sync_api import expect

from support.dashboard_data import ingest_runs_with_shift
from support.rendered_page import RenderedPage, get_text
from support.runs import make_run

TIME_RANGE = {"since": "2026-04-01T01:05:00Z", "until": "2026-04-01T13:35:00Z"}
PAGES = [
    *({"view": view} for view in ("overview", "alerts", "decisions", "runs", "sessions", "monitors")),
    *({"view": view} for view in ("experiment_list", "evaluators")),
    *({"view": "workflow", "tab": tab} for tab in ("time", "graph", "facts", "cost")),
    {"view": "compare", "by": "period"},
    {"view": "audit", "tab": "log"},
    *({"view": "guardrails", "tab": tab} for tab in ("approvals", "incidents")),
]


def test_every_page_shows_the_range_and_carries_it_in_its_links(api, tenant):
    ingest_runs_with_shift(api, tenant)
    key = api.create_key("auditor", tenant)
    for page_query in PAGES:
        page = RenderedPage(api.url, key, page_query | TIME_RANGE, "Asia/Kolkata")
        assert "Apr 1, 2026, 06:35 IST to Apr 1, 2026, 19:05 IST" in page.text, page_query
        # Links to all open alerts and "Clear the filters" drop the range by design.
        links = [
            link for link in page.root.iter("a") if not re.fullmatch(r"Show all time|\d+", get_text(link))
        ]
        queries = [
            urlsplit(link.get("href")).query for link in links if get_text(link) != "Clear the filters"
        ]
        queries += [link.proto.query_string for link in page.app.get("page_link")]
        assert len(queries) > 10
        for query in queries:
            assert TIME_RANGE.items() <= dict(parse_qsl(query)).items(), page_query
        if page_query["view"] == "runs":  # The runs at 01:10, 01:20, ..., 13:30.
            assert page.get_stats()["Runs"][0] == "75"
        if page_query["view"] == "overview":
            rows = page.list_rows("Trend")
            assert [row["Runs"] for row in rows] == ["75"]


def test_reversed_range_is_reported_and_reads_as_custom(api, tenant):
    api.ingest_runs([make_run(tenant)])
    query = {"view": "runs", "period": "1h", "since": "2026-04-02", "until": "2026-04-01"}
    page = RenderedPage(api.url, api.create_key("viewer", tenant), query)
    assert "The range must end after it starts." in page.text
    assert page.app.selectbox("param-period").value == "custom"
    assert page.open_link(*page.list_links("Show all time")).get_stats()["Runs"][0] == "1"


def test_alerts_page_counts_the_open_alerts_outside_the_range(api, tenant, workflow_url):
    ingest_runs_with_shift(api, tenant)
    open_count = len(api.get(f"{workflow_url}/alerts", state="open")["items"])
    page = RenderedPage(api.url, api.create_key("viewer", tenant), {"view": "alerts", "until": "2026-04-01"})
    assert f"This time range leaves out {open_count} open alert" in page.text
    assert "No alerts in this time" in page.text


def test_browser_time_zone_is_the_default_and_a_choice_lasts(api, tenant, create_tab):
    api.ingest_runs([make_run(tenant, index) for index in range(0, 60, 6)])  # Hourly from 00:00 UTC.
    tab = create_tab()
    # Chromium reports this zone by its older name, Asia/Calcutta.
    tab.page.context.new_cdp_session(tab.page).send(
        "Emulation.setTimezoneOverride", {"timezoneId": "Asia/Kolkata"}
    )
    tab.sign_in(api.create_key("viewer", tenant), view="runs", since="2026-04-01T02:00")
    tab.assert_text_visible("Apr 1, 2026, 07:30 IST to now", "2026-04-01 14:30:00 IST")
    hour_field = tab.main.get_by_role("spinbutton", name="hour").first
    hour_field.press_sequentially("10")
    hour_field.press("Enter")
    tab.assert_text_visible("Apr 1, 2026, 10:30 IST to now")
    assert tab.query["since"] == "2026-04-01T05:00:00Z"
    with tab.page.expect_download() as download:
        tab.click_link("Download CSV")
    rows = csv.DictReader(io.StringIO(download.value.path().read_text("utf-8-sig")))
    assert [row["run_id"] for row in rows] == [f"run-{index}" for index in (54, 48, 42, 36, 30)]

    tab.select_option("Time zone", "America/New_York")
    tab.assert_text_visible("Apr 1, 2026, 01:00 EDT to now")
    tab.click_link("support")  # A link loads the page again, in a new Streamlit session.
    tab.assert_text_visible("Times in America/New_York", "Runs by hour")
    expect(tab.main.locator(".role-axis-label").first).to_contain_text("Apr 1, 02:00")
    tab.select_option("Time", "Yesterday")
    tab.assert_text_visible("No runs were assessed in this time")
    assert (tab.query["period"], "since" in tab.query) == ("yesterday", False)
