"""Python encodes the terms that are stored, and SQL encodes the terms that a comparison looks up."""

import pytest

from aether_ingest.extraction.search_terms import MAX_TERM_LENGTH
from support.runs import make_run


@pytest.mark.parametrize(
    "version",
    ["v2", "it's a\\b = C & !d:*", "é🦆" * (MAX_TERM_LENGTH // 2)],
    ids=["plain", "tsquery syntax", "truncated"],
)
def test_python_and_sql_encode_a_filter_term_identically(api, tenant, workflow_url, version):
    api.ingest_runs(
        [make_run(tenant, 0, workflow_version="v1"), make_run(tenant, 1, workflow_version=version)]
    )
    runs = api.get(f"{workflow_url}/history", version=version)["items"]
    assert [run["run_id"] for run in runs] == ["run-1"]
    comparison = api.get(f"{workflow_url}/compare", by="version", a="v1", b=version)
    assert (comparison["runs_a"], comparison["runs_b"]) == (1, 1)
