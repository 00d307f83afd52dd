"""The queries and the list of views in docs/sql.md match the database."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from support import ROOT
from support.traffic import TrafficGenerator

SQL_DOCUMENTATION = (ROOT / "docs" / "sql.md").read_text("utf-8")
EXAMPLES = dict(re.findall(r"### (.+)\n\n```sql\n([^`]+)```", SQL_DOCUMENTATION))


@pytest.fixture(scope="module")
def example_tenant(api):
    """A tenant with the examples' workflow, whose behaviour differs between its two versions."""
    start = datetime.now(UTC) - timedelta(hours=2)
    traffic = TrafficGenerator(
        "sql-examples", start=start, interval=timedelta(minutes=1), workflow_id="claims-triage"
    )
    usage = {"model": "gpt-4o", "input_tokens": 100, "output_tokens": 10}
    runs = traffic.generate_runs(80, workflow_version="v1", user_id="ada", llm=usage)
    runs[0]["input_payload"] = "I was promised a full refund for order 1234."
    api.ingest_runs(runs + traffic.generate_runs(30, workflow_version="v2", refund=0.9, escalate=0.5))
    return traffic.tenant


@pytest.mark.parametrize("title", EXAMPLES)
def test_example_query_returns_rows(api, example_tenant, title):
    assert api.execute_sql(EXAMPLES[title].replace("'acme'", f"'{example_tenant}'"))


def test_every_sql_block_is_tested():
    assert len(EXAMPLES) == SQL_DOCUMENTATION.count("```sql") > 0


def test_documentation_lists_exactly_the_public_views(api):
    views = api.execute_sql("select viewname from pg_views where schemaname = 'public'")
    assert sorted(re.findall(r"^\| `(aether_\w+)`", SQL_DOCUMENTATION, re.MULTILINE)) == sorted(
        view["viewname"] for view in views
    )
