"""Every record that release 1 stored is readable after all later migrations."""

import math
import random
from datetime import datetime, timedelta
from types import SimpleNamespace
from typing import get_args

import psycopg
import pytest
from psycopg.rows import dict_row
from standardwebhooks import Webhook

from aether.wire.webhooks import WebhookEventKind
from aether_stack.database.migration_files import get_migrations_directory
from aether_stack.database.migrator import apply_migrations
from support.deployment import start_deployment
from support.release import read_exported_records, start_released_function
from support.runs import make_tool_step
from support.supabase import run_supabase_cli

SUPPORT = "/workflows/acme/support"
GUARDRAILS = "/workflows/acme/payments/guardrails"
LIST_PATHS = (
    *("/keys", "/members", "/audit", "/webhooks", "/webhooks/1/deliveries", "/alerts", "/approvals"),
    *("/approvals?state=approved", "/approvals?state=denied", "/incidents", "/decisions"),
    *("/opportunity-costs", "/traces/pending", "/workflows", "/tenants/acme/retention"),
    *(f"/tenants/acme/export?list={name}" for name in ("runs", "scores", "decisions")),
    *(f"{GUARDRAILS}/{name}" for name in ("policy", "versions", "rules", "mode", "incidents", "waivers")),
    *(f"{SUPPORT}/history?{query}" for query in ("tool=refund", "search=find_ord", "status=success")),
    f"{SUPPORT}/guardrails/suggestion",
    "/facts?tenant_id=acme&workflow_id=support",
)
COMPARE_PATH = "/workflows/acme/changed/compare?by=model&a=small-1&b=small-2"
WORKFLOW_PATHS = ("history", "history/totals", "timeline", "usage", "graph", "variants", "reference")


def read_compared_values(api):
    """The gate's intervals and verdicts have changed since the release, but what it measures has not."""
    keys = ("group", "unit", "runs_a", "runs_b", "value_a", "value_b", "difference")
    return {row["metric"]: {key: row[key] for key in keys} for row in api.get(COMPARE_PATH)["metrics"]}


def read_responses(api):
    """The response of each read route, by path."""
    paths = list(LIST_PATHS)
    for workflow in api.get("/workflows")["items"]:
        prefix = f"/workflows/acme/{workflow['workflow_id']}"
        paths += [f"{prefix}/{path}" for path in WORKFLOW_PATHS]
        paths += [f"{prefix}/runs/{run['run_id']}" for run in api.get(f"{prefix}/history", limit=3)["items"]]
        paths += [f"{prefix}/alerts/{alert['id']}" for alert in api.get(f"{prefix}/alerts")["items"]]
    for decision in api.get("/decisions")["items"]:
        paths += [f"/decisions/{decision['decision_id']}", f"/decisions/{decision['decision_id']}/replay"]
    responses = {path: api.get(path) for path in paths}
    for path, response in responses.items():
        if path.endswith("/usage"):  # release 1 left the order of ties unspecified
            ranks = [(item["cost_usd"], item["input_tokens"]) for item in response["items"]]
            response["items"].sort(
                key=lambda item, ranks=ranks: (
                    ranks.index((item["cost_usd"], item["input_tokens"])),
                    item["key"],
                )
            )
    return responses | {COMPARE_PATH: read_compared_values(api)}


def read_views(url):
    query = "select viewname from pg_views where schemaname = 'public'"
    with psycopg.connect(url, row_factory=dict_row) as connection:
        names = [row["viewname"] for row in connection.execute(query)]
        return {name: connection.execute(f"select * from {name}").fetchall() for name in names}


def select_expected_keys(actual, expected):
    """`actual` without the keys that `expected` lacks, since a later release may add fields."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: select_expected_keys(actual[key], expected[key]) for key in expected if key in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(select_expected_keys, actual, expected, strict=True))
    if isinstance(actual, float) and isinstance(expected, float) and math.isclose(actual, expected):
        return expected  # the last digits of a sum depend on the order in which rows are read
    return actual


@pytest.fixture(scope="module", params=[(15, "migrator"), (17, "supabase_cli")], ids=lambda pair: pair[1])
def upgrade(request, restore_database, tmp_path_factory):
    """What was read before and after the upgrade, and the current function on the upgraded database."""
    major_version, tool = request.param
    url = restore_database(request.getfixturevalue(f"postgres_{major_version}"))
    with start_released_function(url) as released:
        before = SimpleNamespace(responses=read_responses(released), views=read_views(url))
        if tool == "migrator":
            apply_migrations(url)
        else:
            run_supabase_cli("db", "push", url=url, directory=tmp_path_factory.mktemp("project"))
        released_responses = read_responses(released)
    with start_deployment(url) as api:
        after = SimpleNamespace(responses=read_responses(api), views=read_views(url))
        yield SimpleNamespace(api=api, before=before, after=after, released_responses=released_responses)


def test_every_migration_is_recorded(upgrade):
    latest_version = max(get_migrations_directory().glob("*.sql")).name[:14]
    assert upgrade.api.get("/health")["schema_version"] == latest_version
    assert apply_migrations(upgrade.api.database_url) == []


def test_the_dump_has_rows_in_every_released_table(postgres_15, restore_database):
    with psycopg.connect(restore_database(postgres_15)) as connection:
        tables = connection.execute("select tablename from pg_tables where schemaname = 'aether'").fetchall()
        row_counts = {
            name: connection.execute(f"select count(*) from aether.{name}").fetchone()[0]
            for (name,) in tables
        }
    assert len(row_counts) == 45
    assert [name for name, row_count in row_counts.items() if not row_count] == []


def test_the_api_returns_what_it_returned_before(upgrade):
    [webhook] = upgrade.before.responses["/webhooks"]["items"]  # created for all events, so it gains new ones
    webhooks = {"items": [webhook | {"events": list(get_args(WebhookEventKind))}], "next": None}
    for path, expected in (upgrade.before.responses | {"/webhooks": webhooks}).items():
        assert select_expected_keys(upgrade.after.responses[path], expected) == expected, path


def test_the_released_function_returns_what_it_returned_before(upgrade):
    for path, expected in upgrade.before.responses.items():
        assert select_expected_keys(upgrade.released_responses[path], expected) == expected, path


def test_the_views_return_what_they_returned_before(upgrade):
    for name, expected_rows in upgrade.before.views.items():
        assert expected_rows, name
        columns = list(expected_rows[0])
        actual = sorted(repr([row[column] for column in columns]) for row in upgrade.after.views[name])
        assert actual == sorted(repr(list(row.values())) for row in expected_rows), name


def test_keys_and_sessions_keep_their_access(upgrade, credentials):
    def get_status(auth=None, **headers):
        with upgrade.api.create_client(auth and tuple(auth)) as client:
            return client.get("/workflows", headers=headers).status_code

    assert get_status(credentials["viewer"]) == 200
    assert get_status(credentials["agent"]) == 403
    assert get_status(credentials["operator"]) == 401  # revoked
    assert get_status(authorization=f"Bearer {credentials['token']}") == 200


def test_limits_approvals_and_waivers_still_apply(upgrade):
    def get_verdict(action, **arguments):
        check = {"calls": [{"action": action, "arguments": arguments}], "user_id": "customer-1"}
        return upgrade.api.post(f"{GUARDRAILS}/check", check | {"run_id": "later"})["verdict"]

    assert get_verdict("wire_money", amount=1) == "pass"
    assert get_verdict("wire_money", amount=3) == "block"
    assert get_verdict("refund", amount=51) == "block"  # 200 of the limit's 250 are used
    assert get_verdict("refund", amount=50) == "pass"
    assert get_verdict("delete_account") == "pass"


def test_a_deleted_run_stays_deleted(upgrade):
    run = {"tenant_id": "acme", "workflow_id": "erased", "run_id": "run-0", "started_at": "2026-04-01"}
    [rejection] = upgrade.api.post("/api/ingest", {"runs": [run]})["rejected"]
    assert "deleted" in rejection["reason"]


def test_deleting_a_run_removes_it_from_a_stored_alert(upgrade, postgres_15, restore_database):
    def delete_onset_run(api):
        [alert] = api.get("/workflows/acme/changed/alerts", type="shift")["items"]
        assert alert["onset_run_id"] in alert["summary"]
        for run_id in {alert["onset_run_id"], *(cause["first_run_id"] for cause in alert["causes"])}:
            api.admin.delete(f"/workflows/acme/changed/runs/{run_id}").raise_for_status()
        [alert] = api.get("/workflows/acme/changed/alerts", type="shift")["items"]
        return [alert["summary"], *(cause["summary"] for cause in alert["causes"])]

    with start_released_function(restore_database(postgres_15)) as released:
        expected_summaries = delete_onset_run(released)
    assert "run-" not in "".join(expected_summaries)
    assert delete_onset_run(upgrade.api) == expected_summaries


def test_a_stored_run_that_is_sent_again_is_a_duplicate(upgrade):
    runs = [record for record in read_exported_records() if record.get("workflow_id") == "support"]
    result = upgrade.api.post("/api/ingest", {"runs": runs})
    assert (result["accepted"], result["duplicates"], result["rejected"]) == (0, 200, [])


def test_pending_work_is_finished(upgrade, credentials, webhook_receiver):
    api, (_, requests) = upgrade.api, webhook_receiver
    requests.clear()
    api.run_jobs()
    run_counts = {workflow["workflow_id"]: workflow["runs"] for workflow in api.get("/workflows")["items"]}
    assert (run_counts["queued"], run_counts["traced"]) == (3, 2)
    assert api.get("/traces/pending")["items"] == []
    assert [Webhook(credentials["webhook_secret"]).verify(*request) for request in requests]


def make_later_runs(first_index, count, **fields):
    """Runs drawn from the recorded traffic, at the recorded interval."""
    recorded = [record for record in read_exported_records() if record.get("workflow_id") == "support"]
    start = min(datetime.fromisoformat(run["started_at"]) for run in recorded)
    return [
        run
        | {"run_id": f"run-{index}", "started_at": (start + timedelta(minutes=10 * index)).isoformat()}
        | fields
        for index, run in enumerate(random.Random(first_index).sample(recorded, count), first_index)
    ]


def test_unchanged_traffic_raises_no_alert_and_changed_traffic_does(upgrade):
    def list_alerts():
        return {alert["id"]: alert["type"] for alert in upgrade.api.get(f"{SUPPORT}/alerts")["items"]}

    earlier_alerts = list_alerts()
    assessments = upgrade.api.ingest_runs(make_later_runs(200, 200))
    upgrade.api.run_jobs()
    assert list_alerts() == earlier_alerts
    assert min(assessment["baseline_run_count"] for assessment in assessments) >= 200

    upgrade.api.ingest_runs(make_later_runs(400, 40, steps=[make_tool_step("escalate")]))
    assert "shift" in list_alerts().values()
    assert "shift" not in earlier_alerts.values()


def test_a_stored_note_is_in_the_history_of_its_alert(upgrade):
    (alert,) = [alert for alert in upgrade.after.responses["/alerts"]["items"] if alert["note"]]
    assert [(entry["action"], entry["actor"], entry["note"]) for entry in alert["history"]] == [
        ("acknowledge", alert["changed_by"], "investigating")
    ]
