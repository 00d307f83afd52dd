"""Queries and deletions stay within their workflow in a partitioned table, where a ctid is not unique."""

from datetime import UTC, datetime

import pytest

from support.runs import make_run

RUN_COUNT = 24
PARTITION_TABLE_SQL = """
alter table aether.{table} rename to unpartitioned_{table};
create table aether.{table} (like aether.unpartitioned_{table} including all) partition by list (workflow);
create table aether.{table}_first partition of aether.{table} for values in (1);
create table aether.{table}_default partition of aether.{table} default;
"""


@pytest.fixture
def partitioned_api(create_api):
    """A deployment whose tenants `first` and `second` have rows at the same ctids of two partitions."""
    api = create_api()
    for table in ("runs", "scores"):
        api.execute_sql(PARTITION_TABLE_SQL.format(table=table))
    for tenant in ("first", "second"):
        api.ingest_runs(
            [
                make_run(
                    tenant,
                    index,
                    run_id=f"{tenant}-{index}",
                    workflow_version=f"v{index % 2}",
                    tags=["rare"] if index == 3 else [],
                )
                for index in range(RUN_COUNT)
            ]
        )
    assert count_rows(api, "runs_first") == count_rows(api, "runs_default") == RUN_COUNT
    return api


def count_rows(api, table):
    return api.execute_sql(f"select count(*) from aether.{table}")[0]["count"]


def test_history_totals_and_comparison_read_only_their_own_workflow(partitioned_api):
    path = "/workflows/first/support"
    for filters, expected_count in [({}, RUN_COUNT), ({"tag": "rare"}, 1), ({"severity": "info"}, RUN_COUNT)]:
        items = partitioned_api.get(f"{path}/history", **filters)["items"]
        assert [item["run_id"].partition("-")[0] for item in items] == ["first"] * expected_count
        assert partitioned_api.get(f"{path}/history/totals", **filters)["runs"] == expected_count
    assert partitioned_api.get(f"{path}/history", limit=2)["next"].endswith(f" first-{RUN_COUNT - 2}")
    comparison = partitioned_api.get(f"{path}/compare", by="version", a="v0", b="v1")
    assert comparison["runs_a"] == comparison["runs_b"] == RUN_COUNT // 2


def test_tenant_deletion_keeps_the_rows_of_other_partitions(partitioned_api):
    response = partitioned_api.admin.delete("/tenants/first?confirm=first")
    assert response.json() == {"deleted": RUN_COUNT, "remaining": 0}
    assert count_rows(partitioned_api, "runs") == count_rows(partitioned_api, "runs_default") == RUN_COUNT


def test_retention_keeps_the_rows_of_other_partitions(partitioned_api):
    score = {"workflow_id": "support", "run_id": "never-stored", "name": "reward", "value": 1}
    score["scored_at"] = datetime(2020, 1, 1, tzinfo=UTC).isoformat()
    scores = [score | {"tenant_id": tenant} for tenant in ("first", "second")]
    assert partitioned_api.post("/api/ingest", {"scores": scores})["accepted"] == 2
    partitioned_api.put("/tenants/first/retention", {"days": 30})
    partitioned_api.run_jobs()
    assert count_rows(partitioned_api, "scores") == count_rows(partitioned_api, "scores_default") == 1
