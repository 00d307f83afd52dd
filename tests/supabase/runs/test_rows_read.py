"""A query that returns few rows reads few rows, whatever the size of the table."""

import json

import psycopg
import pytest

from support.runs import make_run, make_tool_step

RUN_COUNT, WORKFLOW_COUNT = 1000, 60
ROWS_READ_SQL = """
select sum(seq_tup_read + idx_tup_fetch + idx_scan) from pg_stat_xact_user_tables
where schemaname = 'aether' and relname = %s
"""


@pytest.fixture(scope="module")
def large_tenant(api):
    """A tenant with one large workflow and many small ones."""
    tenant = "rows-read"
    api.ingest_runs([make_run(tenant, index) for index in range(RUN_COUNT)])
    api.ingest_runs([make_run(tenant, workflow_id=f"small-{index}") for index in range(WORKFLOW_COUNT)])
    decision = {"tenant_id": tenant, "workflow_id": "support", "chosen": "refund"}
    decisions = [
        decision | {"name": "usual" if index else "rare", "timestamp": index + 1}
        for index in range(RUN_COUNT)
    ]
    assert api.post("/api/ingest", {"decisions": decisions})["accepted"] == RUN_COUNT
    api.execute_sql("analyze aether.runs, aether.assessments, aether.decisions, aether.workflows")
    return tenant


def measure_query(api, table, query, *params):
    """Return the result rows, and the number of rows read plus index scans on `table`."""
    with psycopg.connect(api.database_url) as db:
        return db.execute(query, params).fetchall(), db.execute(ROWS_READ_SQL, [table]).fetchone()[0]


@pytest.mark.parametrize(
    ("table", "view", "order"),
    [
        ("runs", "aether_observations", "started_at desc"),
        ("runs", "aether_observations", "run_id"),
        ("decisions", "aether_decisions", "decided_at desc"),
    ],
)
def test_view_filtered_by_workflow_stops_at_its_limit(api, large_tenant, table, view, order):
    id_predicate = "tenant_id = %s and workflow_id = 'support'"
    by_ids, by_key = (
        measure_query(
            api, table, f"select * from {view} where {where} order by {order} limit 3", large_tenant
        )
        for where in (
            id_predicate,
            f"workflow_key = (select workflow_key from aether_experiments where {id_predicate})",
        )
    )
    assert by_key[0] == by_ids[0] != []
    assert by_key[1] < 30
    assert by_ids[1] < 30 or view == "aether_decisions"


def test_decision_name_filter_uses_an_index(api, large_tenant):
    arguments = {"tenant_id": large_tenant, "workflow_id": "support", "name": "rare", "limit": 50}
    [(result,)], rows_read = measure_query(
        api, "decisions", "select aether_call('decisions', %s)", json.dumps(arguments)
    )
    assert [item["name"] for item in json.loads(result)["items"]] == ["rare"]
    assert rows_read < 30


@pytest.mark.parametrize(
    ("operation", "arguments", "edge_run_count"),
    [
        ("usage", {"by": "user"}, 9 + 8),
        ("usage", {"by": "model"}, 3 + 2),
        ("usage", {"by": "day", "time_zone": "Europe/Berlin"}, 3 + 2),
        ("timeline", {"grain": "day"}, 3 + 2),
        # Each of the five days that start in the range splits an hour of six runs.
        ("timeline", {"grain": "day", "time_zone": "Asia/Kolkata"}, 3 + 2 + 5 * 6),
        ("workflows", {"limit": 1}, 2 * (3 + 2)),
    ],
)
def test_range_reads_only_the_runs_at_its_edges(api, large_tenant, operation, arguments, edge_run_count):
    scope = {"tenant_id": large_tenant, "workflow_id": "support"}
    scope |= {"since": "2026-04-01T22:25:00Z", "until": "2026-04-07T01:15:00Z"}
    query = "select aether_call(%s, %s)"
    [(result,)], rows_read = measure_query(api, "runs", query, operation, json.dumps(scope | arguments))
    assert json.loads(result)["items"]
    assert edge_run_count <= rows_read < edge_run_count + 20


def test_opportunity_costs_read_only_the_decisions_at_the_edges(api, large_tenant):
    arguments = {"tenant_id": large_tenant, "workflow_id": "support", "limit": 50}
    arguments |= {"since": "1970-01-01T00:16:31Z", "until": "1970-01-09T12:00:00Z"}
    [(result,)], rows_read = measure_query(
        api, "decisions", "select aether_call('opportunity_costs', %s)", json.dumps(arguments)
    )
    assert [item["decisions"] for item in json.loads(result)["items"]] == [10]
    assert rows_read < 30


def test_trace_lookup_does_not_scan_each_workflow(api, large_tenant):
    trace_id = "ab" * 16
    api.ingest_runs(
        [make_run(large_tenant, workflow_id="late", run_id=trace_id, metadata={"otel.trace_id": trace_id})]
    )
    query = "select workflow_id from aether.workflows where id = (select aether.find_trace_workflow(%s, %s))"
    rows, rows_read = measure_query(api, "runs", query, large_tenant, trace_id)
    assert rows == [("late",)]
    assert rows_read < 10


@pytest.mark.parametrize("filters", [{}, {"severities": ["info"]}])
def test_history_reads_rows_in_proportion_to_the_page_size(api, large_tenant, filters):
    arguments = {"tenant_id": large_tenant, "workflow_id": "support", "limit": 3} | filters
    [(result,)], rows_read = measure_query(
        api, "runs", "select aether_call('history', %s)", json.dumps(arguments)
    )
    assert len(json.loads(result)["items"]) == 3
    assert rows_read < 30


def test_assessment_does_not_scan_incidents_that_have_no_statistics(create_api, tenant, workflow_url):
    api, run_count = create_api(), 250  # two batches, of which the first is planned on an empty table
    api.execute_sql("alter table aether.incidents set (autovacuum_enabled = false)")
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "warn", "blocked_actions": ["wire_money"]})
    steps = [make_tool_step("wire_money")]
    api.post("/api/ingest", {"runs": [make_run(tenant, index, steps=steps) for index in range(run_count)]})
    query = "select aether_call('assess_waiting', '{}') from generate_series(1, 2)"
    _, rows_read = measure_query(api, "incidents", query)
    assert api.execute_sql("select count(*) from aether.incidents") == [{"count": run_count}]
    assert rows_read < 4 * run_count


def test_finding_unused_segments_does_not_scan_the_text_index(create_api, tenant):
    api = create_api()
    api.ingest_runs([make_run(tenant, input_payload="hello")])
    api.execute_sql("""
        insert into aether.run_texts
        select copy.* from aether.run_texts as original, generate_series(1, 100000) as n,
            jsonb_populate_record(original, jsonb_build_object('run_id', n, 'segment_ids', array[n])) as copy
    """)
    api.execute_sql("analyze aether.run_texts")
    query = "select aether.filter_unused_segments('{-1, 7}')"
    rows, read_count = measure_query(api, "run_texts", query)
    assert rows == [([-1],)]
    assert read_count < 10
