import random
from itertools import product

import pytest

from support.runs import START, make_run, make_tool_step

TAG_WITH_SPECIAL_CHARACTERS = "it's a \\ tag & more"


@pytest.fixture(scope="module")
def history_workflow_url(api):
    failed_run_fields = {
        "status": "failed",
        "error": "Gateway timeout at the bank",
        "steps": [make_tool_step("issue_refund")],
    }
    failed_run_fields |= {
        "tags": [TAG_WITH_SPECIAL_CHARACTERS],
        "user_id": "u7",
        "session_id": "s7",
        "metadata": {"tier": "gold", "beta": True},
    }
    api.ingest_runs(
        [make_run("history", index) for index in range(7)]
        + [
            make_run("history", 7, **failed_run_fields),
            make_run("history", 8, environment="staging", workflow_version=2),
        ]
    )
    return "/workflows/history/support"


def get_run_indexes(page):
    return [int(item["run_id"].removeprefix("run-")) for item in page["items"]]


def test_pagination_returns_each_run_once_newest_first_with_equal_start_times(api, tenant, workflow_url):
    api.ingest_runs([make_run(tenant, index // 3, run_id=f"run {index}") for index in range(8)])
    pages = [api.get(f"{workflow_url}/history", limit=2)]
    while pages[-1]["next"]:
        pages.append(api.get(f"{workflow_url}/history", limit=2, cursor=pages[-1]["next"]))
    assert len(pages) == 4
    assert [item["run_id"] for page in pages for item in page["items"]] == [
        f"run {index}" for index in range(7, -1, -1)
    ]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"status": "Failed"}, [7]),
        ({"tool": "issue_refund"}, [7]),
        ({"tool": ["issue_refund", "lookup"], "since": "2026-04-01 01:00"}, [8, 7, 6]),
        ({"model": "gpt-4o", "until": "2026-04-01T00:20:00Z"}, [1, 0]),
        ({"tag": TAG_WITH_SPECIAL_CHARACTERS}, [7]),
        ({"user_id": "u7", "session_id": "s7"}, [7]),
        ({"metadata": ["tier=gold", "beta=true"]}, [7]),
        ({"metadata": ["tier=gold", "beta=false"]}, []),
        ({"environment": "staging", "version": "2"}, [8]),
        ({"search": "TIMEO refund"}, [7]),
        ({"search": "run-3"}, [3]),
        ({"search": "' | !"}, [8, 7, 6, 5, 4, 3, 2, 1, 0]),
        ({"verdict": "block"}, []),
        ({"severity": "info", "until": "2026-04-01T00:20:00Z"}, [1, 0]),
    ],
)
def test_filters_apply_to_history_and_totals(api, history_workflow_url, filters, expected):
    assert get_run_indexes(api.get(f"{history_workflow_url}/history", **filters)) == expected
    assert api.get(f"{history_workflow_url}/history/totals", **filters)["runs"] == len(expected)


def test_every_access_path_matches_a_plain_query(create_api, tenant, workflow_url):
    api, rng = create_api(), random.Random(1)
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "warn", "blocked_actions": ["refund"]})

    def make_tagged_run(index):
        tags = ["old"] * (index < 5200) + ["rare"] * (index % 400 == 0) + ["common"] * (index % 3 == 0)
        tags += ["daily"] * (index % 30 == 0)
        steps = [make_tool_step("refund" if rng.random() < 0.02 else "lookup")]
        return make_run(tenant, index // 2, run_id=f"run-{index}", tags=tags, steps=steps)

    api.ingest_runs([make_tagged_run(index) for index in range(6400)])
    query = "select * from aether_observations order by started_at desc, run_id desc"
    runs = api.execute_sql(query.replace("*", "run_id, tags, severity, guardrail_verdict"))
    for tag, severity, verdict in product(
        ["", "old", "rare", "daily", "common"], [[], ["info", "high"]], [[], ["warn"]]
    ):
        expected = [
            run["run_id"]
            for run in runs
            if tag in ("", *run["tags"])
            and run["severity"] in (severity or [run["severity"]])
            and run["guardrail_verdict"] in (verdict or ["pass", "warn"])
        ]
        filters = {"tag": [tag] if tag else [], "severity": severity, "verdict": verdict}
        pages = [api.get(f"{workflow_url}/history", limit=7, **filters)]
        if pages[0]["next"]:
            pages.append(api.get(f"{workflow_url}/history", limit=7, cursor=pages[0]["next"], **filters))
        assert [item["run_id"] for page in pages for item in page["items"]] == expected[:14], filters
        assert api.get(f"{workflow_url}/history/totals", **filters)["runs"] == len(expected), filters
    bounds = {"since": make_run(tenant, 150)["started_at"], "until": make_run(tenant, 3000)["started_at"]}
    totals = api.get(f"{workflow_url}/history/totals", tag="daily", **bounds)
    assert totals["runs"] == len(range(300, 6000, 30))
    daily_query = """select cardinality(run_ids) as count, run_ids[1] as first_id, run_ids[50] as last_id
        from aether.workflows,
            aether.search_term_index_by_day(id, aether.parse_run_filter(%s), 50) as run_ids"""
    # The last day with this tag has 16 runs with it, and the day before too many for the index.
    assert api.execute_sql(daily_query, '{"terms": "tag=old"}') == [
        {"count": 50, "first_id": "run-5199", "last_id": "run-5150"}
    ]
    # Every run has the word "run", so only the other word is looked up in the index.
    items = api.get(f"{workflow_url}/history", search="run-424")["items"]
    assert {item["run_id"] for item in items} == {"run-424", *(f"run-{n}" for n in range(4240, 4250))}
    api.ingest_runs([make_run(tenant, run_id="job-424")])
    assert api.get(f"{workflow_url}/history/totals", search="run-424")["runs"] == len(items)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("limit", 0),
        ("since", "soon"),
        ("severity", "dire"),
        ("cursor", "zz"),
        ("cursor", "today r"),
        ("cursor", "2027-01-02"),
    ],
)
def test_invalid_parameter_is_named_in_the_error(api, history_workflow_url, name, value):
    response = api.admin.get(f"{history_workflow_url}/history", params={name: value})
    assert response.status_code == 422
    assert name in response.json()["detail"]


def test_timestamps_are_utc_regardless_of_the_database_time_zone(api, history_workflow_url):
    assert api.get(f"{history_workflow_url}/history")["items"][-1]["started_at"] == START.isoformat()
    timeline = api.get(f"{history_workflow_url}/timeline", grain="day")
    assert [(day["period"], day["runs"], day["failures"]) for day in timeline["items"]] == [
        (START.isoformat(), 9, 1)
    ]


def test_overview_and_views_are_consistent_with_history(api, history_workflow_url):
    [workflow] = api.get("/workflows", tenant_id="history")["items"]
    assert (workflow["runs"], workflow["success_rate"], workflow["mean_latency_ms"]) == (9, 8 / 9, 1000)
    assert (workflow["cost_usd"], workflow["environments"]) == (None, ["default", "staging"])
    assert [hour["runs"] for hour in api.get(f"{history_workflow_url}/timeline")["items"]] == [6, 3]
    assert (
        len(api.execute_sql("select * from aether_observations where tenant_id = 'history' and assessed"))
        == 9
    )
    steps = api.execute_sql("select * from aether_steps where tenant_id = 'history' and run_id = 'run-0'")
    assert [(step["step_id"], step["kind"], step["status"]) for step in steps] == [
        ("s1", "llm", "success"),
        ("s2", "tool", "success"),
    ]


def test_unknown_run_returns_404_with_its_id(api, history_workflow_url):
    response = api.admin.get(f"{history_workflow_url}/runs/nope")
    assert (response.status_code, response.json()["detail"]) == (
        404,
        'run_id: this workflow has no run "nope"',
    )


def test_step_that_finishes_before_it_starts_has_unknown_latency(api, tenant):
    earlier, later = "2026-04-01T00:00:00Z", "2026-04-01T00:00:02Z"
    steps = [
        {"name": "ordered", "started_at": earlier, "finished_at": later},
        {"name": "reversed", "started_at": later, "finished_at": earlier},
    ]
    api.ingest_runs([make_run(tenant, steps=steps)])
    query = "select latency_ms from aether_steps where tenant_id = %s order by position"
    assert api.execute_sql(query, tenant) == [{"latency_ms": 2000}, {"latency_ms": None}]
