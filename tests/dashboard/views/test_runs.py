import csv
import io

from playwright.sync_api import expect

from aether.wire.history import HistoryTotals
from aether_dashboard.views.runs import get_totals_stats
from support.runs import make_run


def test_url_filters_apply_to_totals_pagination_and_csv_export(api, tenant, open_as_role):
    api.ingest_runs(
        [make_run(tenant, index, status="success" if index % 2 else "failed") for index in range(110)]
    )
    tab = open_as_role("viewer", view="runs")
    tab.page.get_by_role("button", name="Filters").click()
    tab.select_option("Tool", "lookup")
    tab.assert_text_visible("Tool: lookup")
    tab.select_option("Status", "failed")
    tab.assert_text_visible("Status: failed")
    tab.page.reload()
    expect(tab.main.locator(".stats b").first).to_have_text("55")
    tab.click_link("Next")
    expect(tab.main.locator("tbody tr")).to_have_count(5)
    tab.assert_text_visible("51 to 55 of 55")
    tab.click_link("Previous")
    tab.assert_text_visible("1 to 50 of 55")
    tab.page.go_back()
    tab.assert_text_visible("51 to 55 of 55")
    tab.page.go_back()
    expect(tab.main.locator("tbody tr")).to_have_count(50)
    with tab.page.expect_download() as download:
        tab.click_link("Download CSV")
    rows = list(csv.DictReader(io.StringIO(download.value.path().read_text("utf-8-sig"))))
    assert (len(rows), {row["status"] for row in rows}) == (55, {"failed"})


def test_capped_totals_show_run_count_as_lower_bound():
    totals = HistoryTotals(
        runs=10_000,
        capped=True,
        successes=5_000,
        flagged=0,
        violating=0,
        stopped=0,
        priced_runs=0,
        unpriced_calls=0,
        median_latency_ms=None,
        p95_latency_ms=None,
        cost_usd=None,
    )
    values = {stat.label: stat.value for stat in get_totals_stats(totals)}
    assert (values["Runs"], values["Success"], values["Cost"]) == ("10,000+", "50%", "–")
