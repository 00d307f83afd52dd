"""`since` is inclusive and `until` exclusive, to the microsecond, in every route that sums or lists."""

import random
from collections import defaultdict
from datetime import UTC, datetime, timedelta, timezone
from statistics import fmean
from zoneinfo import ZoneInfo, available_timezones

import pytest

from aether_ingest.api.time_zones import to_postgres_zone
from support import range_records
from support.range_records import TENANT_ID, WORKFLOW_URL

ZONES = {
    "UTC": UTC,
    "+05:30": timezone(timedelta(hours=5, minutes=30)),
    "-0800": timezone(timedelta(hours=-8)),
    **{name: ZoneInfo(name) for name in ("Europe/Berlin", "Asia/Kathmandu", "CET")},
}


@pytest.fixture(scope="module")
def records(api):
    return range_records.ingest_range_records(api)


@pytest.fixture(params=range(12))
def case(request, records):
    """(since, until, zone name). A bound is missing, random, or within a microsecond of a record's time."""
    rng = random.Random(request.param)
    times = [
        *map(range_records.get_start, records.runs),
        *map(range_records.get_decision_time, records.decisions),
    ]
    since, until = sorted(
        rng.choice(
            [
                rng.choice(times) + timedelta(microseconds=rng.randrange(2)),
                range_records.make_random_time(rng),
            ]
        )
        for _ in range(2)
    )
    run_start = range_records.get_start(rng.choice(records.runs))
    special_ranges = [
        (None, None),
        (None, until),
        (since, None),
        (until, since),
        (run_start, run_start + timedelta(microseconds=1)),
        (run_start - timedelta(hours=20), run_start),
    ]
    since, until = dict(enumerate(special_ranges)).get(request.param, (since, until))
    return since, until, list(ZONES)[(request.param + 1) % len(ZONES)]


def build_params(since, until, zone_name):
    """The bounds are written in the zone's local time."""
    bounds = {"since": since, "until": until}
    return {name: bound.astimezone(ZONES[zone_name]).isoformat() for name, bound in bounds.items() if bound}


def fetch_all_items(api, path, **params):
    pages = [api.get(path, **params)]
    while pages[-1]["next"]:
        pages.append(api.get(path, **params, cursor=pages[-1]["next"]))
    items = [item for page in pages for item in page["items"]]
    assert {page.get("total", len(items)) for page in pages} == {len(items)}
    return items


def assert_has_values(actual, expected):
    assert {name: actual[name] for name in expected} == pytest.approx(expected)


def test_usage_is_exact(api, records, case):
    since, until, zone_name = case
    for by, environment in (("model", "prod"), ("user", None), ("day", None)):
        params = build_params(*case) | {"by": by, "time_zone": zone_name}
        params |= {"environment": environment} if environment else {}
        runs = records.select_runs(since, until, environment)
        expected = range_records.compute_usage(runs, by, ZONES[zone_name])
        items = fetch_all_items(api, f"{WORKFLOW_URL}/usage", **params, limit=25)
        assert sorted(str(item["key"]) for item in items) == sorted(map(str, expected))
        for item in items:
            assert_has_values(item, expected[item["key"]])
        totals = api.get(f"{WORKFLOW_URL}/usage", **params, limit=1)["totals"]
        assert_has_values(totals, range_records.sum_usage(range_records.list_calls(runs)))


@pytest.mark.parametrize("grain", ["hour", "day"])
def test_run_and_score_timelines_are_exact(api, records, case, grain):
    since, until, zone_name = case
    environment = "prod" if grain == "hour" else None
    params = build_params(*case) | {"grain": grain, "time_zone": zone_name}
    params |= {"environment": environment} if environment else {}
    expected = range_records.group_by_period(
        records.select_runs(since, until, environment), grain, ZONES[zone_name]
    )
    points = api.get(f"{WORKFLOW_URL}/timeline", **params)["items"]
    score_timelines = api.get(f"{WORKFLOW_URL}/timeline/scores", **params)["items"]
    score_points = [point for timeline in score_timelines for point in timeline["points"]]
    for (period, runs), point, score_point in zip(expected.items(), points, score_points, strict=True):
        assert point["period"] == score_point["period"] == period.isoformat()
        usages = [range_records.sum_usage(range_records.list_calls([run])) for run in runs]
        costs = [usage["cost_usd"] for usage in usages if usage["calls"] and not usage["unpriced_calls"]]
        tokens = [usage["input_tokens"] + usage["output_tokens"] for usage in usages if usage["calls"]]
        expected_point = {
            "runs": len(runs),
            "successes": sum(run["status"] == "success" for run in runs),
            "failures": sum(run["status"] == "failed" for run in runs),
            "flagged": sum(run["run_id"] in records.flagged_run_ids for run in runs),
            "blocked": sum(map(range_records.is_violating, runs)),
            "mean_steps": fmean(len(run["steps"]) for run in runs),
            "mean_latency_ms": fmean(run["latency_ms"] for run in runs),
            "mean_tokens": fmean(tokens) if tokens else None,
            "mean_cost_usd": fmean(costs) if costs else None,
        }
        assert_has_values(point, expected_point)
        assert_has_values(
            score_point, {"count": len(runs), "mean": fmean(map(range_records.get_score, runs))}
        )


def test_workflow_and_history_totals_are_exact_and_agree(api, records, case):
    since, until, zone_name = case
    params, runs = build_params(*case), records.select_runs(since, until)
    usage = range_records.sum_usage(range_records.list_calls(runs))
    violating_count = sum(map(range_records.is_violating, runs))
    [workflow] = api.get("/workflows", tenant_id=TENANT_ID, usage=True, time_zone=zone_name, **params)[
        "items"
    ]
    assert_has_values(workflow, {"runs": len(runs), "violating_runs": violating_count})
    assert_has_values(workflow["usage"], usage)
    days = range_records.group_by_period(runs, "day", ZONES[zone_name])
    assert [(datetime.fromisoformat(point["period"]), point["runs"]) for point in workflow["trend"]] == [
        (day, len(day_runs)) for day, day_runs in days.items()
    ]
    expected = {"runs": len(runs), "violating": violating_count}
    expected |= {name: usage[name] for name in ("cost_usd", "unpriced_calls")}
    assert_has_values(api.get(f"{WORKFLOW_URL}/history/totals", **params), expected)
    sessions = fetch_all_items(api, f"{WORKFLOW_URL}/sessions", **params)
    assert {session["session_id"] for session in sessions} == {run["session_id"] for run in runs}


def test_decisions_and_their_ranking_are_exact(api, records, case):
    params = build_params(*case) | {"tenant_id": TENANT_ID}
    decisions = records.select_decisions(*case[:2])
    items = fetch_all_items(api, "/opportunity-costs", **params, limit=30)
    ranking = [
        ((item["workflow_id"], item["chosen_action"]), (item["decisions"], item["left_on_table"]))
        for item in items
    ]
    assert sorted(ranking, key=str) == sorted(range_records.compute_ranking(decisions).items(), key=str)
    savings = [-1 if item["left_on_table"] is None else item["left_on_table"] for item in items]
    assert savings == sorted(savings, reverse=True)
    assert sum(day["decisions"] for item in items for day in item["days"]) == len(decisions)
    listed = fetch_all_items(api, "/decisions", **params, workflow_id="", limit=1000)
    assert {item["decision_id"] for item in listed} == {
        decision["decision_id"] for decision in decisions if decision["workflow_id"] is None
    }


def test_ranking_days_are_those_of_the_time_zone(api, records, case):
    since, until, zone_name = case
    params = build_params(*case) | {"tenant_id": TENANT_ID, "time_zone": zone_name, "limit": 1000}
    actual = {
        (totals["day"], item["workflow_id"], item["chosen_action"]): (
            totals["decisions"],
            totals["left_on_table"],
        )
        for item in api.get("/opportunity-costs", **params)["items"]
        for totals in item["days"]
    }
    decisions_by_day = defaultdict(list)
    for decision in records.select_decisions(since, until):
        day = range_records.get_decision_time(decision).astimezone(ZONES[zone_name]).date()
        decisions_by_day[day.isoformat()].append(decision)
    assert actual == {
        (day, *choice): totals
        for day, decisions in decisions_by_day.items()
        for choice, totals in range_records.compute_ranking(decisions).items()
    }


def test_offset_need_not_be_percent_encoded(api, records):
    query = "since=2026-03-25T10:00:00+05:30&time_zone=+05:30&grain=day"
    points = api.admin.get(f"{WORKFLOW_URL}/timeline?{query}").json()["items"]
    assert points[0]["period"] == "2026-03-24T18:30:00+00:00"
    since = datetime(2026, 3, 25, 4, 30, tzinfo=UTC)
    assert sum(point["runs"] for point in points) == len(records.select_runs(since))


@pytest.mark.parametrize(
    "query", ["usage?time_zone=UTC%2B2", "usage?time_zone=Mars/Olympus", "usage?cursor=-1", "usage?cursor=x"]
)
def test_invalid_zone_or_cursor_is_rejected(api, records, query):
    response = api.admin.get(f"{WORKFLOW_URL}/{query}")
    assert response.status_code == 422
    assert query.partition("?")[2].partition("=")[0] in response.json()["detail"]


def test_postgres_starts_the_day_as_python_does_in_every_zone(api):
    names = sorted(name for name in available_timezones() if name[0].isupper())
    instant = datetime(2024, 7, 1, 12, tzinfo=UTC)
    rows = api.execute_sql(
        "select date_trunc('day', %s, zone) as day_start from unnest(%s::text[]) as zone",
        instant,
        [to_postgres_zone(name) for name in names],
    )
    assert {name: row["day_start"] for name, row in zip(names, rows, strict=True)} == {
        name: instant.astimezone(ZoneInfo(name)).replace(hour=0, minute=0) for name in names
    }
