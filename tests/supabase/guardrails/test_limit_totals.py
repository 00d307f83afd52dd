"""Limits per user and session are exact, and read few rows whatever the number of earlier calls."""

import json
import random
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from aether.wire.check import Check
from aether_ingest.ingestion.checks import reduce_check
from support.runs import make_tool_step

DAY_SECONDS = 86_400
# It names only the columns that release 1 wrote.
INSERT_USAGE_SQL = """
insert into aether.limit_usage (
    workflow, run_id, action, argument, call_number, amount, run_total, user_id, session_id, is_checked,
    called_at, expires_at
)
select id, gen_random_uuid(), 'pay', %s, 1, %s, 0, 'ann', 'chat', true, now() - make_interval(secs => age),
    now() + interval '30 days'
from aether.workflows, unnest(%s::float8[]) as age where tenant_id = %s
"""
ROWS_READ_SQL = """
select sum(seq_tup_read + idx_tup_fetch) from pg_stat_xact_user_tables
where schemaname = 'aether' and relname in ('limit_usage', 'limit_totals')
"""
SCOPE_IDS = {"user_id": "ann", "session_id": "chat"}


def put_limit(guarded, per, period_seconds=DAY_SECONDS, **limit):
    guarded.put_policy(limits=[{"action": "pay", "per": per, "period_seconds": period_seconds, **limit}])


def get_total(result):
    """The total that a limit's violation reports, with the new call."""
    return float(result["violations"][0]["summary"].split("would reach ")[1].split()[0].replace(",", ""))


@pytest.mark.parametrize(
    ("per", "limit", "amount"),
    [("user", {"max_calls": 9}, 1), ("session", {"argument": "amount", "max_sum": 9}, 0.25)],
)
def test_a_check_reads_few_rows_after_many_calls(api, guarded, per, limit, amount):
    put_limit(guarded, per, **limit)
    ages = [index * 4.0 for index in range(12_000)] + [DAY_SECONDS + 1.0 + index for index in range(3000)]
    api.execute_sql(INSERT_USAGE_SQL, limit.get("argument", ""), amount, ages, guarded.tenant)
    check = Check(calls=[{"action": "pay", "arguments": {"amount": amount}}], **SCOPE_IDS)
    arguments = {"tenant_id": guarded.tenant, "workflow_id": "support", **reduce_check(check)}
    for _ in range(4):  # before, during and twice after compaction; in SQL, where a check has no timeout
        with psycopg.connect(api.database_url) as db:
            (response,) = db.execute("select aether_call('check', %s)", [json.dumps(arguments)]).fetchone()
            (row_count,) = db.execute(ROWS_READ_SQL).fetchone()
        assert get_total(json.loads(response)) == 12_001 * amount
    assert 0 < row_count < 200


def test_a_sum_is_exact_for_any_range_after_updates_and_deletions(api, guarded):
    put_limit(guarded, "user", max_calls=0)
    generator = random.Random(14)
    for _ in range(3):
        ages = [10 ** generator.uniform(-3, 7) for _ in range(200)]
        api.execute_sql(INSERT_USAGE_SQL, "", 1, ages, guarded.tenant)
        guarded.check_action("pay", **SCOPE_IDS)
    api.execute_sql(INSERT_USAGE_SQL, "", 1, ages[:20], guarded.tenant)
    [workflow] = api.execute_sql("select id from aether.workflows where tenant_id = %s", guarded.tenant)
    in_workflow = f"workflow = {workflow['id']}"
    api.execute_sql(f"delete from aether.limit_usage where {in_workflow} and run_id < '3'")
    api.execute_sql(
        f"update aether.limit_usage set called_at = called_at - interval '1 hour'"
        f" where {in_workflow} and run_id < '6'"
    )
    sums = api.execute_sql(f"""
        with usage as materialized (select * from aether.limit_usage where {in_workflow})
        select aether.sum_scope_usage(workflow, rule_row, 'ann', since, until) as actual,
            (select count(*) from usage where called_at >= since and called_at < until) as expected
        from (
            select workflow, called_at as since,
                lead(called_at, 150, now()) over (order by called_at) as until
            from usage
        ) as ranges, lateral (
            select (null, null, 'limit', 'pay', null, null, '{{"per": "user"}}')::aether.rule
        ) as limit_rule (rule_row)
    """)
    assert len(sums) > 400
    assert [row["actual"] for row in sums] == [row["expected"] for row in sums]

    assert api.execute_sql(f"select from aether.limit_totals where {in_workflow}")
    assert api.admin.delete(f"/tenants/{guarded.tenant}/users/ann").is_success
    api.run_jobs()
    assert api.execute_sql(f"select * from aether.limit_totals where {in_workflow}") == []


def test_a_finished_run_counts_its_checked_calls_once(guarded):
    put_limit(guarded, "user", max_calls=100)
    calls = [{"action": "pay"}] * 70
    assert guarded.check_action("pay", calls=calls, run_id="long", **SCOPE_IDS)["verdict"] == "pass"
    assert guarded.check_action("pay", run_id="other", **SCOPE_IDS)["verdict"] == "pass"
    times = dict.fromkeys(
        ("started_at", "finished_at"), (datetime.now(UTC) + timedelta(seconds=5)).isoformat()
    )
    result = guarded.evaluate_run(*[make_tool_step("pay")] * 99, run_id="long", **SCOPE_IDS, **times)
    assert result["verdict"] == "pass"
    assert get_total(guarded.evaluate_run(make_tool_step("pay"), **SCOPE_IDS, **times)) == 101
