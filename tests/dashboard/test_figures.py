"""Each page's figures equal those that plain Python computes from the submitted records."""

import json
import re
from datetime import UTC, datetime, timedelta
from functools import partial
from statistics import fmean, median
from zoneinfo import ZoneInfo

import pytest

from support import range_records
from support.deployment import ADMIN
from support.judge_server import make_completion, serve_judge
from support.monitored_runs import make_monitor, make_recent_run
from support.range_records import TENANT_ID, get_start, is_violating, list_calls, sum_usage
from support.rendered_page import RenderedPage, get_text

SINCE = datetime(2026, 3, 23, 13, 47, 21, tzinfo=UTC)
UNTIL = datetime(2026, 4, 1, 9, 12, 5, tzinfo=UTC)
ZONE = ZoneInfo("Asia/Kolkata")


@pytest.fixture(scope="module")
def records(api):
    return range_records.ingest_range_records(api)


@pytest.fixture(scope="module")
def runs(records):
    return records.select_runs(SINCE, UNTIL)


@pytest.fixture(scope="module")
def open_page(api, records):
    key = api.create_key("viewer", TENANT_ID)
    defaults = {"tenant_id": TENANT_ID, "workflow_id": "support"}
    defaults |= {"since": SINCE.astimezone(ZONE).isoformat(), "until": UNTIL.isoformat()}
    return lambda view, **query: RenderedPage(api.url, key, defaults | {"view": view} | query, ZONE.key)


def format_dollars(usd):
    return "–" if usd is None else f"${usd:,.{3 if round(usd, 6) < 0.1 else 2}f}"


def format_success_rate(runs):
    return f"{fmean(run['status'] == 'success' for run in runs):.0%}"


def count_flagged(records, runs):
    return sum(run["run_id"] in records.flagged_run_ids for run in runs)


def compute_cost_stat(runs):
    usage = sum_usage(list_calls(runs))
    unpriced_count = usage["unpriced_calls"]
    note = f"excludes {unpriced_count} unpriced call{'s' * (unpriced_count > 1)}" if unpriced_count else ""
    return format_dollars(usage["cost_usd"]), note


def test_overview_figures(open_page, runs):
    page = open_page("overview")
    [row] = page.list_rows("Mean latency")
    assert page.get_stats()["Runs"][0] == row["Runs"] == str(len(runs))
    assert row["Success"] == format_success_rate(runs)
    assert row["Mean latency"] == f"{fmean(run['latency_ms'] for run in runs):.0f} ms"
    assert row["Cost"] == f"≥ {compute_cost_stat(runs)[0]}"
    tooltips = [bar.get("title") for bar in page.root.iterfind(".//div[@class='sparkline']/i")]
    days = range_records.group_by_period(runs, "day", ZONE)
    assert [int(re.search(r"(\d+) run", text)[1]) for text in tooltips] == [*map(len, days.values())]


def test_workflow_timeline_figures(open_page, records, runs):
    page = open_page("workflow")
    charts = page.app.main.get("vega_lite_chart")
    bars = json.loads(charts[0].proto.spec)["layer"][0]["data"]["values"]
    days = range_records.group_by_period(runs, "day", ZONE)
    assert {bar["When"]: (bar["Runs"], bar["Flagged"]) for bar in bars} == {
        f"{day.astimezone(ZONE):%b %-d, %Y}": (len(day_runs), count_flagged(records, day_runs))
        for day, day_runs in days.items()
    }


def test_cost_figures_cover_every_user_and_link_to_the_same_runs(open_page, runs):
    pages = open_page("workflow", tab="cost").list_pages()
    usage, stats = sum_usage(list_calls(runs)), pages[0].get_stats()
    assert stats["Cost"] == compute_cost_stat(runs)
    assert [stats[label][0] for label in ("Calls", "Input tokens", "Output tokens")] == [
        f"{usage[name]:,}" for name in ("calls", "input_tokens", "output_tokens")
    ]
    user_rows = [row for page in pages for row in page.list_rows("User")]
    for by, rows in (("model", pages[0].list_rows("Model")), ("user", user_rows)):
        assert sorted(
            (row[by.capitalize()].split()[0], row["Tokens"], row["Cost"]) for row in rows
        ) == sorted(
            (
                key or "No",
                f"{totals['input_tokens'] + totals['output_tokens']:,}",
                format_dollars(totals["cost_usd"]),
            )
            for key, totals in range_records.compute_usage(runs, by).items()
        )
    assert f"26 to {len(user_rows)} of {len(user_rows)}" in pages[1].text
    user_id = next(row["User"].split()[0] for row in user_rows if re.match("user.*unpriced", row["User"]))
    runs_page = pages[0].open_link(pages[0].list_links(user_id)[0])
    assert runs_page.get_stats()["Cost"] == compute_cost_stat(
        [run for run in runs if run["user_id"] == user_id]
    )


def test_runs_figures(open_page, records, runs):
    page = open_page("runs")
    stats = page.get_stats()
    assert {
        label: stats[label][0] for label in ("Runs", "Success", "Flagged", "Broke a rule", "Median latency")
    } == {
        "Runs": str(len(runs)),
        "Success": format_success_rate(runs),
        "Flagged": str(count_flagged(records, runs)),
        "Broke a rule": str(sum(map(is_violating, runs))),
        "Median latency": f"{median(run['latency_ms'] for run in runs):.0f} ms",
    }
    assert stats["Cost"] == compute_cost_stat(runs)
    assert f"1 to 50 of {len(runs)}" in page.text


def test_sessions_figures_cover_each_whole_session(open_page, records, runs):
    page = open_page("sessions")
    session_ids = {run["session_id"] for run in runs}
    assert f"of {len(session_ids)}" in page.text
    items = {
        get_text(item.find(".//a")): get_text(item)
        for item in page.root.iterfind(".//div[@class='list-item session']")
    }
    assert items.keys() == session_ids
    for session_id, text in items.items():
        session_runs = [run for run in records.runs if run["session_id"] == session_id]
        cost_usd = sum_usage(list_calls(session_runs))["cost_usd"]
        assert f" {len(session_runs)} run" in text
        assert re.findall(r"\$[\d.]+", text) == ([] if cost_usd is None else [format_dollars(cost_usd)])


def list_ranking_rows(pages):
    rows = [row for page in pages for row in page.list_rows("Potential saving")]
    return sorted((row["Chosen"].split(" · ")[0], row["Decisions"], row["Potential saving"]) for row in rows)


@pytest.mark.parametrize(("since", "until"), [(SINCE, UNTIL), (None, None)])
def test_decision_ranking_figures(open_page, records, since, until):
    bounds = {"since": since.isoformat(), "until": until.isoformat()} if since else {"since": "", "until": ""}
    pages = open_page("decisions", scope="all", **bounds).list_pages()
    ranking = range_records.compute_ranking(records.select_decisions(since, until))
    assert list_ranking_rows(pages) == sorted(
        (
            f"{action} {TENANT_ID} / {workflow_id or 'no workflow'}",
            str(count),
            "–" if saving is None else f"{saving:,}",
        )
        for (workflow_id, action), (count, saving) in ranking.items()
    )
    assert f"51 to {len(ranking)} of {len(ranking)}" in pages[1].text


def test_ranking_row_without_workflow_opens_only_its_decisions(open_page, records):
    page = open_page("decisions", scope="all")
    link = next(link for link in page.root.iter("a") if "scope=none" in link.get("href"))
    ranking = range_records.compute_ranking(records.select_decisions(SINCE, UNTIL))
    assert ("support", get_text(link)) in ranking
    rows = page.open_link(link).list_rows("Cheapest alternative")
    assert ["no workflow" in row["Chosen"] for row in rows] == [True] * ranking[None, get_text(link)][0]


def test_guardrail_incident_figures(open_page, records):
    """Incidents are selected by their creation, which was at ingestion."""
    assert "run-" not in open_page("guardrails", tab="incidents").text
    pages = open_page("guardrails", tab="incidents", until="").list_pages()
    expected_ids = [run["run_id"] for run in records.runs if is_violating(run)]
    listed_ids = [run_id for page in pages for run_id in re.findall(r"run-\d+", page.text)]
    assert sorted(listed_ids) == sorted(expected_ids)
    assert f"of {len(expected_ids)}" in pages[0].text


def test_alerts_count_the_flagged_runs_in_the_range(open_page, records):
    flagged_starts = [get_start(run) for run in records.runs if run["run_id"] in records.flagged_run_ids]
    for since in (min(flagged_starts), max(flagged_starts) + timedelta(minutes=1)):
        text = open_page("alerts", state="all", type="run", since=since.isoformat(), until="").text
        run_counts = map(int, re.findall(r"· (\d+) run", text))
        assert sum(run_counts) == count_flagged(records, records.select_runs(since))


@pytest.fixture(scope="module")
def recent_runs():
    """Runs of the last two hours. None is within ten minutes of the start of the last hour."""
    ages_in_minutes = [*range(120, 70, -5), *range(45, 0, -5)]
    return [
        make_recent_run(
            "acme", index, age, status="success" if index % 4 else "failed", input_payload=f"q{index}"
        )
        | {"metadata": {"age_in_minutes": age}}
        for index, age in enumerate(ages_in_minutes)
    ]


def test_last_hour_figures_of_cost_monitors_and_evaluators(create_api, recent_runs):
    workflow_url = "/workflows/acme/support"
    last_hour = [run for run in recent_runs if run["metadata"]["age_in_minutes"] < 60]
    with serve_judge() as judge:
        api = create_api(**judge.get_settings())
        judge.respond = lambda _: make_completion({"reason": "solved", "value": True})
        api.ingest_runs(recent_runs[:1])
        api.post(
            f"{workflow_url}/evaluators", {"name": "solved", "prompt": "Was it solved?", "sample_rate": 1}
        )
        api.ingest_runs(recent_runs[1:])
        for metric in ("error_rate", "cost_usd"):
            api.post(f"{workflow_url}/monitors", make_monitor(metric, name=metric, window_seconds=3600))
        api.run_jobs()
    open_page = partial(RenderedPage, api.url, ADMIN)
    query = {"workflow_id": "support", "period": "1h"}
    cost_stat = open_page(query | {"view": "workflow", "tab": "cost"}).get_stats()["Cost"]
    assert cost_stat == compute_cost_stat(last_hour)
    error_percent = 100 * fmean(run["status"] == "failed" for run in last_hour)
    monitors_text = open_page(query | {"view": "monitors"}).text
    assert "2 monitors, 2 firing" in monitors_text
    for value in (f"{error_percent:.4g}%", cost_stat[0]):
        assert f"Last value {value} from {len(last_hour)} runs" in monitors_text
    assert open_page(query | {"view": "alerts"}).text.count("Monitor fired") == 2
    # Evaluations are selected by their own time. The first run arrived before the evaluator existed.
    sampled_count = len(recent_runs) - 1
    query |= {"view": "evaluators", "evaluator": "solved"}
    assert open_page(query).get_stats()["Scored"] == (str(sampled_count), f"of {sampled_count} sampled runs")
    assert open_page(query | {"until": last_hour[-1]["started_at"]}).get_stats()["Scored"][0] == "0"
