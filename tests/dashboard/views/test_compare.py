import pytest

from aether.wire.comparison import Variant
from aether.wire.workflows import Timeline, TimelinePoint
from aether_dashboard.components.compared_periods import format_period_param, split_timeline
from aether_dashboard.views.compare import select_comparable_variants
from support.dashboard_data import ingest_runs_with_shift, make_april_date
from support.rendered_page import RenderedPage
from support.runs import make_run


def test_comparison_uses_only_variants_from_url(api, tenant, open_as_role):
    ingest_runs_with_shift(api, tenant)
    tab = open_as_role("viewer", view="compare", by="prompt", a="planner-v0", b="planner-v2")
    tab.assert_text_visible("no run has the prompt 'planner-v0'")
    tab.select_option("A", "planner-v1")
    tab.assert_text_visible("Against planner-v1, planner-v2")
    tab.select_option("Compare by", "Model")
    tab.assert_text_visible("Choose two different variants")
    assert tab.query.keys().isdisjoint("ab")


def test_changed_direction_changes_the_verdict(api, tenant, open_as_role):
    api.ingest_runs(
        [make_run(tenant, n, workflow_version=f"v{n // 10}", scores={"wait": n // 10}) for n in range(20)]
    )
    tab = open_as_role("operator", view="compare", tab="scores")
    tab.page.get_by_text("Lower is better").click()
    tab.click_button("Save")
    tab.assert_text_visible("Direction saved")
    tab.select_tab("Variants")
    tab.assert_text_visible("The gate failed", "v1 is worse on score: wait")


@pytest.mark.parametrize("dimension", ["version", "prompt"])
def test_comparison_covers_the_time_range(api, tenant, dimension):
    versions = [f"v{index % 2}" for index in range(30)]
    runs = [
        make_run(tenant, index, workflow_version=version, steps=[{"name": "plan", "prompt_version": version}])
        for index, version in enumerate(versions)
    ]
    api.ingest_runs(runs)
    query = {"view": "compare", "by": dimension, "a": "v0", "b": "v1"}
    query |= {"since": runs[4]["started_at"], "until": runs[27]["started_at"]}
    assert "12 against 11 runs" in RenderedPage(api.url, api.create_key("viewer", tenant), query).text


def make_daily_timeline(*run_counts):
    points = [
        TimelinePoint.model_construct(period=make_april_date(day), runs=run_count)
        for day, run_count in enumerate(run_counts, 1)
    ]
    return Timeline(grain="day", items=points)


def test_variant_present_in_every_run_is_not_comparable():
    rows = [("environment", "prod", 10), ("model", "router", 10), ("model", "old", 6), ("model", "new", 4)]
    variants = [
        Variant.model_construct(by=dimension, value=value, runs=run_count, first_seen=make_april_date(1))
        for dimension, value, run_count in rows
    ]
    assert [variant.value for variant in select_comparable_variants(variants)] == ["old", "new"]


def test_default_periods_split_runs_evenly():
    period_a, _ = split_timeline(make_daily_timeline(900, 10, 10, 10))
    assert format_period_param(period_a) == "2026-04-01T00:00:00Z/2026-04-02T00:00:00Z"
    assert list(map(format_period_param, split_timeline(make_daily_timeline(10, 10, 10, 10)))) == [
        "2026-04-01T00:00:00Z/2026-04-03T00:00:00Z",
        "2026-04-03T00:00:00Z/2026-04-05T00:00:00Z",
    ]
