"""A medium run alert whose signal does not recur resolves after an hour and 20 runs."""

from datetime import timedelta

import pytest

from support.claims import make_claim_run
from support.runs import START, make_tool_step


@pytest.mark.parametrize(
    ("change", "later_run_count", "interval_seconds", "expected_state"),
    [
        ({"status": "warning"}, 20, 180, "resolved"),
        ({"status": "warning"}, 19, 600, "open"),
        ({"status": "warning"}, 25, 60, "open"),
        ({"datasets": [{"name": "claims_policy", "version": "2026-02"}]}, 20, 180, "open"),
        ({"steps": [make_tool_step("delete_claim")]}, 20, 180, "open"),
    ],
)
def test_only_a_medium_outlier_resolves_early(
    api, tenant, workflow_url, change, later_run_count, interval_seconds, expected_state
):
    runs = [
        make_claim_run(
            tenant, index, started_at=(START + timedelta(seconds=interval_seconds * index)).isoformat()
        )
        | {"finished_at": None}
        for index in range(6 + later_run_count)
    ]
    runs[5] |= change
    api.ingest_runs(runs)
    assert [alert["state"] for alert in api.get(f"{workflow_url}/alerts", type="run")["items"]] == [
        expected_state
    ]
