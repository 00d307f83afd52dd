"""`since` and `until` on the lists of alerts, incidents, approvals, facts, experiments and audit entries."""

from collections import Counter
from datetime import UTC, datetime, timedelta

from support.dashboard_data import ingest_runs_with_shift
from support.judge_server import make_completion, serve_judge
from support.runs import START, make_run, make_tool_step

MICROSECOND = timedelta(microseconds=1)


def list_items(api, path, **params):
    query = {
        name: value.isoformat() if isinstance(value, datetime) else value for name, value in params.items()
    }
    return api.get(path, **query)["items"]


def assert_half_open_range(api, path, time_field, **params):
    """The list's only item must be in a range that starts at its time, and not in one that ends there."""
    (item,) = list_items(api, path, **params)
    time = datetime.fromisoformat(item[time_field])
    assert len(list_items(api, path, since=time, until=time + MICROSECOND, **params)) == 1
    assert list_items(api, path, until=time, **params) == []
    assert list_items(api, path, since=time + MICROSECOND, **params) == []
    assert list_items(api, path, since=time + MICROSECOND, until=time, **params) == []


def test_events_are_listed_by_their_time(api, tenant, workflow_url):
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "block", "require_approval_actions": ["lookup"]})
    assert_half_open_range(api, "/audit", "created_at", tenant_id=tenant)
    api.ingest_runs([make_run(tenant)])
    assert_half_open_range(api, f"{workflow_url}/guardrails/incidents", "created_at")
    assert_half_open_range(api, "/incidents", "created_at", tenant_id=tenant)
    api.post(f"{workflow_url}/guardrails/check", {"run_id": "open", "calls": [{"action": "lookup"}]})
    assert_half_open_range(api, "/approvals", "requested_at", tenant_id=tenant)
    api.post(f"{workflow_url}/experiments", {"name": "first"})
    assert_half_open_range(api, f"{workflow_url}/experiments", "created_at")


def test_alerts_and_facts_are_listed_while_they_last(api, tenant, workflow_url):
    ingest_runs_with_shift(api, tenant)
    path, next_month = f"{workflow_url}/alerts", START + timedelta(days=30)
    (shift,) = list_items(api, path, type="shift")
    onset = datetime.fromisoformat(shift["onset_at"])
    assert list_items(api, path, type="shift", until=onset) == []
    assert list_items(api, path, type="run") != []
    assert list_items(api, path, since=next_month) == [shift]
    api.post(f"{path}/{shift['id']}/resolve")
    assert list_items(api, path, since=next_month) == []
    assert len(list_items(api, path, type="shift", since=onset, until=onset + MICROSECOND)) == 1

    tool_change = START + timedelta(minutes=600)
    scope = {"tenant_id": tenant, "workflow_id": "support", "dimension": "tool"}
    assert [fact["value"] for fact in list_items(api, "/facts", until=tool_change, **scope)] == ["lookup"]
    assert [fact["value"] for fact in list_items(api, "/facts", since=tool_change, **scope)] == ["refund"]
    graph = api.get(f"{workflow_url}/graph", until=tool_change.isoformat())
    assert {node["id"] for node in graph["nodes"]} == {"(start)", "lookup", "(end)"}


def test_facts_and_edges_count_the_runs_of_the_range(api, tenant, workflow_url):
    tools = ["refund", "lookup", "search", "lookup", "lookup", "refund", "lookup"]
    runs = [make_run(tenant, index, steps=[make_tool_step(tool)]) for index, tool in enumerate(tools)]
    api.ingest_runs(runs)
    scope = {"tenant_id": tenant, "workflow_id": "support"}
    # `refund` was seen before and after this range, but not in it.
    bounds = {"since": runs[1]["started_at"], "until": runs[4]["started_at"]}
    for params, expected in [(bounds, Counter(tools[1:4])), ({}, Counter(tools))]:
        page, graph = api.get("/facts", **scope, **params), api.get(f"{workflow_url}/graph", **params)
        facts = [fact for fact in page["items"] if fact["dimension"] == "tool"]
        edges = [edge for edge in graph["edges"] if edge["source"] == "(start)"]
        assert {fact["value"]: fact["run_count"] for fact in facts} == expected
        assert {edge["target"]: edge["run_count"] for edge in edges} == expected
        assert page["counted_in_range"] is graph["counted_in_range"] is bool(params)


def test_evaluator_counts_cover_the_range(create_api):
    with serve_judge() as judge:
        api, path = create_api(**judge.get_settings()), "/workflows/acme/support/evaluators"
        judge.respond = lambda _: make_completion({"reason": "", "value": True})
        api.post(path, {"name": "solved", "prompt": "Was it solved?", "sample_rate": 1})
        finished_at = datetime.now(UTC).isoformat()
        api.ingest_runs(
            [make_run("acme", input_payload="Hi", started_at=finished_at, finished_at=finished_at)]
        )
        api.run_jobs()
    assert_half_open_range(api, f"{path}/solved/evaluations", "updated_at")
    counts = [list_items(api, path, **{bound: START})[0]["counts"]["scored"] for bound in ("since", "until")]
    assert counts == [1, 0]


def test_monitor_preview_covers_the_range(api, tenant, workflow_url):
    start = datetime.now(UTC).replace(second=0, microsecond=0) - timedelta(days=1)
    times = [(start + timedelta(minutes=minutes)).isoformat() for minutes in (10, 200, 400)]
    api.ingest_runs(
        [make_run(tenant, run_id=time, status="failed", started_at=time, finished_at=time) for time in times]
    )
    definition = {"name": "errors", "metric": "error_rate", "operator": ">", "threshold": 0.5}
    definition |= {"window_seconds": 300, "min_count": 1}
    since, until = ((start + timedelta(minutes=minutes)).isoformat() for minutes in (100, 300))
    preview = api.post(f"{workflow_url}/monitors/preview", definition, since=since, until=until)
    (firing,) = preview["firings"]
    assert datetime.fromisoformat(firing["fired_at"]) == start + timedelta(minutes=201)
    assert datetime.fromisoformat(preview["until"]) == datetime.fromisoformat(until)
