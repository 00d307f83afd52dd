import psycopg
import pytest

from aether_ingest.ingestion.adapters import convert_documents
from aether_stack.database.migrator import apply_migrations
from support.spans import make_chat_span, make_export_request, make_span, make_tool_span, to_otlp_json

RUN_COUNT = 100


def make_trace_run(tenant, index, tool="lookup", input_tokens=20_000):
    fields = {"trace": index + 1, "start": index * 1000}
    spans = [make_span(1, **fields), make_chat_span(2, 1, input_tokens, **fields)]
    spans += [make_tool_span(3, 1, tool, **fields)] if tool else []
    [run] = convert_documents("otlp", [to_otlp_json(make_export_request(*spans))], tenant)
    return run


@pytest.mark.parametrize("is_marked", [True, False])
def test_corrected_mapping_raises_no_alert_and_later_drift_does(api, tenant, workflow_url, is_marked):
    # The last release missed the tool and the cached tokens of such a trace.
    released_runs = [make_trace_run(tenant, index, tool=None, input_tokens=10) for index in range(RUN_COUNT)]
    for run in released_runs:
        del run["otel_mapping_version"]
    api.ingest_runs(released_runs[:-3])
    if is_marked:
        api.execute_sql(
            "update aether.baselines set outdated_mapping_version = 1"
            " where workflow in (select id from aether.workflows where tenant_id = %s)",
            tenant,
        )
    # The previous function keeps running for a while after the migration.
    runs = [make_trace_run(tenant, index) for index in range(RUN_COUNT, 2 * RUN_COUNT)]
    api.ingest_runs(released_runs[-3:] + runs)
    alert_types = {alert["type"] for alert in api.get(f"{workflow_url}/alerts")["items"]}
    assert alert_types == (set() if is_marked else {"run", "shift"})

    if is_marked:
        api.ingest_runs(
            [make_trace_run(tenant, 2 * RUN_COUNT + index, "refund", 90_000) for index in range(30)]
        )
        assert {alert["type"] for alert in api.get(f"{workflow_url}/alerts")["items"]} == {"run", "shift"}


def test_migration_marks_only_the_baselines_of_traces(postgres_17, restore_database):
    url = restore_database(postgres_17)
    apply_migrations(url)
    with psycopg.connect(url) as connection:
        marked = connection.execute("select id from aether.baselines where outdated_mapping_version = 1")
        expected = connection.execute(
            "select distinct baseline from aether.runs where body #>> '{metadata,otel.trace_id}' is not null"
        ).fetchall()
        assert expected and sorted(marked.fetchall()) == sorted(expected)
