from aether.wire.system import JobsHealth
from aether.wire.workflows import TrendPoint
from aether_dashboard.views.overview import compute_trend_bars, get_health_stat
from support.dashboard_data import make_april_date
from support.rendered_page import RenderedPage
from support.runs import make_run


def test_trend_includes_days_without_runs():
    trend = [TrendPoint(period=make_april_date(day), runs=5, flagged=0) for day in (1, 17, 20)]
    assert [bar.value for bar in compute_trend_bars(trend)] == [*[0] * 10, 5, 0, 0, 5]
    assert [bar.value for bar in compute_trend_bars(trend[1:])] == [5, 0, 0, 5]
    assert compute_trend_bars([]) == []


def test_stale_jobs_are_reported_as_degraded():
    jobs = JobsHealth(failing=[], fresh=False, seconds_since_run=600, waiting_runs=0)
    assert get_health_stat(jobs) == ("System", "Degraded", "no job for 10 min")


def test_every_unfinished_run_is_listed(api, tenant):
    api.post("/api/ingest", {"open_runs": [make_run(tenant, index) for index in range(23)]})
    api.post("/api/ingest", {"open_runs": [make_run(f"{tenant}-other", 99)]})
    api.ingest_runs([make_run(tenant, 0)])
    pages = RenderedPage(api.url, api.create_key("viewer", tenant), {}).list_pages()
    run_ids = [row["Run"].split()[0] for page in pages for row in page.list_rows("Last step")]
    assert run_ids == [f"run-{index}" for index in range(22, 0, -1)]
    assert "21 to 22 of 22" in pages[1].text


def test_page_names_a_stalled_queue(create_api, create_dashboard, create_tab, tenant):
    api = create_api()
    api.run_jobs()
    api.post("/api/ingest", {"runs": [make_run(tenant)]})
    api.execute_sql("update aether.assessment_queue set enqueued_at = now() - interval '1 hour'")
    tab = create_tab(create_dashboard(api.url))
    tab.sign_in(api.create_key("viewer"))
    tab.assert_text_visible("assessment stalled")
    tab.assert_text_visible("for its assessment, so alerts are late")
