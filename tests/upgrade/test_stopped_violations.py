"""Incidents and runs that release 1 stored say whether they were stopped."""

from aether_stack.database.migrator import apply_migrations
from support.deployment import start_deployment


def test_every_stored_violation_is_stopped_or_not(postgres_17, restore_database):
    url = restore_database(postgres_17)
    apply_migrations(url)
    with start_deployment(url) as api:
        api.run_jobs()
        incidents = api.execute_sql("select stopped, stopped_calls from aether.incidents")
        assert {(row["stopped"], row["stopped_calls"] > 0) for row in incidents} == {
            (True, True),
            (False, False),
        }
        runs = api.execute_sql(
            "select guardrail_stopped from aether_observations where guardrail_verdict <> 'pass'"
        )
        flags = [row["guardrail_stopped"] for row in runs]
        assert flags and None not in flags
        assert sum(workflow["stopped_runs"] for workflow in api.get("/workflows")["items"]) == sum(flags)
