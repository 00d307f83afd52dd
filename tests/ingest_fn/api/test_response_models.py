"""The routes, their OpenAPI document and the typed client agree with each other and with the database.

The function sends most results from SQL without validating them, so these tests are what validates them.
"""

import inspect
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, get_args

import pytest
from psycopg.types.json import Jsonb
from pydantic import BaseModel

from aether import ApiError, Client
from aether.evidence.exercise import run_exercise
from aether.typed_client import (
    DatasetApi,
    DeploymentApi,
    EvaluatorApi,
    ExperimentApi,
    MonitorApi,
    WorkflowApi,
    iterate_items,
)
from aether.wire.datasets import Case, CaseChange
from aether.wire.evaluators import EvaluatorDefinition
from aether.wire.experiments import ExperimentDefinition
from aether.wire.guardrails import StoredPolicy
from aether.wire.response import ResponseModel, format_timestamp
from aether.wire.scores import ScoreDirectionRequest
from aether_ingest import health, operations
from aether_ingest.database import Operation
from aether_ingest.discovery import import_submodules
from support.deployment import ADMIN, create_database, start_deployment
from support.experiments import make_result
from support.judge_server import make_completion, serve_judge
from support.monitored_runs import make_monitor, make_recent_run
from support.runs import START, make_run, make_tool_step

TENANT, WORKFLOW = "acme", "support"
MEMBER_ID = "6f1c2a9e-0b7d-4c55-9a53-2f4f6f0c8e11"
# OpenTelemetry exporters call these, and the typed client does not.
OTLP_ROUTES = {("POST", "/v1/traces"), ("POST", "/v1/logs")}


@dataclass
class RecordedCall:
    client_method: Any
    http_method: str
    path: str
    result: Any


class RecordingClient(Client):
    def __init__(self, url):
        super().__init__(url, *ADMIN, timeout=120)
        self.calls = []

    def request(self, method, path, *args, **kwargs):
        self._last_request = method, path
        return super().request(method, path, *args, **kwargs)

    def record_call(self, client_method, /, *args, **kwargs):
        result = client_method(*args, **kwargs)
        self.calls.append(RecordedCall(client_method, *self._last_request, result))
        return result


def call_run_routes(call, api, workflow):
    refund = make_tool_step("refund", amount=5) | {"event_id": "e1", "started_at": START.isoformat()}
    plan = {"name": "plan", "kind": "llm", "model": "gpt-4o", "input_tokens": 10, "output_tokens": 5}
    runs = [
        make_run(TENANT, index, steps=[plan, refund], workflow_version="v1", scores={"quality": 1})
        for index in range(100)
    ] + [
        make_run(TENANT, index, steps=[plan, make_tool_step("escalate")], workflow_version="v2")
        for index in range(100, 160)
    ]
    run_key = {"tenant_id": TENANT, "workflow_id": WORKFLOW}
    batch = {
        "runs": [*runs, {}],
        "open_runs": [run_key | {"run_id": "open", "started_at": START}],
        "losses": [run_key | {"loss_id": "l1", "reason": "queue_full", "count": 1}],
    }
    call(api.ingest_batch, batch, assess=True)
    call(api.run_jobs)
    call(workflow.list_runs)
    call(workflow.list_run_texts)
    call(workflow.get_history_totals)
    chat_fields = {"session_id": "chat", "input_payload": "Refund order 1234", "output_payload": "Done"}
    call(api.ingest_batch, {"runs": [make_run(TENANT, -1, **chat_fields)]})
    call(workflow.get_run_transcript, "run--1")
    call(workflow.get_session_transcript, "chat")
    call(workflow.list_sessions)
    call(workflow.get_adjacent_runs, "run-1")
    call(workflow.put_feedback, "run-0", {"thumbs": True, "label": "polite"}, "resolved")
    call(workflow.list_feedback, "run-0")
    call(workflow.delete_feedback, "run-0")
    call(workflow.get_timeline)
    call(workflow.get_usage)
    call(workflow.get_graph)
    call(workflow.put_score_direction, "quality", ScoreDirectionRequest(direction="lower", bad_labels=["x"]))
    call(workflow.list_score_directions)
    call(workflow.delete_score_direction, "quality")
    call(workflow.list_variants)
    call(workflow.compare_variants, "version", "v1", "v2")
    call(workflow.get_run_observations, "run-0")
    call(api.analyze_evidence, run_exercise(TENANT)[0].to_bytes())
    call(api.list_facts, TENANT, WORKFLOW)
    call(api.list_workflows)
    call(api.list_open_runs)


def call_alert_routes(call, api, workflow):
    call(api.list_all_alerts)
    [shift] = call(workflow.list_alerts, type="shift").items
    assert shift.changes and shift.causes
    call(workflow.get_alert, shift.id)
    call(workflow.update_alert, shift.id, "snooze", note="later", hours=1)
    call(workflow.pin_reference)
    call(workflow.list_references)
    call(workflow.unpin_reference)


def store_monitored_run(call, api, workflow):
    run = make_recent_run(TENANT, 0, workflow_id="monitored", status="failed", scores={"helpful": 1})
    api.client.post("/observe", run)


def call_monitor_routes(call, api, workflow):
    monitors = MonitorApi(api.client, TENANT, "monitored")
    assert call(monitors.preview_monitor, make_monitor()).firings
    monitor = call(monitors.create_monitor, make_monitor())
    call(monitors.replace_monitor, monitor.id, monitor.build_definition(paused=True))
    call(monitors.get_monitor, monitor.id)
    call(monitors.list_monitors)
    call(monitors.list_score_timelines)
    call(monitors.delete_monitor, monitor.id)


def call_guardrail_routes(call, api, workflow):
    call(workflow.suggest_policy)
    policy = {
        "mode": "block",
        "blocked_actions": ["refund"],
        "blocked_tools": ["refund"],
        "require_approval_actions": ["pay"],
        "dynamic_baseline": {"models_from_history": True},
    }
    call(workflow.backtest_policy, policy)
    call(workflow.put_policy, policy)
    call(workflow.get_policy)
    call(workflow.list_policy_versions)
    call(workflow.list_policy_rules)
    call(workflow.get_policy_mode)
    waiver = call(workflow.create_waiver, "blocked_tools", "migration", datetime.now(UTC) + timedelta(days=1))
    call(workflow.list_waivers)
    call(api.observe_run, make_run(TENANT, 200, steps=[make_tool_step("refund")]))
    call(workflow.check_calls, {"calls": [{"action": "refund"}]})
    call(workflow.revoke_waiver, waiver.id)
    call(api.list_all_incidents)
    call(workflow.accept_incident, call(workflow.list_incidents).items[0].id, "expected")
    [approval] = call(workflow.check_calls, {"calls": [{"action": "pay"}], "run_id": "open"}).approvals
    call(api.list_approvals)
    call(api.approve_request, approval.id)
    call(api.deny_request, approval.id, "revoked")


def call_decision_routes(call, api, workflow):
    decision = {
        "tenant_id": TENANT,
        "workflow_id": WORKFLOW,
        "run_id": "run-0",
        "decision_id": "d1",
        "chosen": {"action": "refund", "cost": 5},
        "alternatives": [{"action": "coupon", "cost": 1.5}],
    }
    call(api.record_decision, decision)
    diff = call(api.get_replay_diff, "d1", index=0)
    call(api.store_replay, "d1", diff.model_dump() | {"source": "handler", "handler": "handle_refund"})
    assert call(api.get_decision, "d1").replays == call(api.list_replays, "d1", index=0).items != []
    call(api.list_decisions)
    call(api.list_opportunity_costs)
    assert call(workflow.get_run, "run-0").decisions


def call_evaluator_routes(call, api, workflow):
    evaluators = EvaluatorApi(api.client, TENANT, WORKFLOW)
    definition = EvaluatorDefinition(name="solved", prompt="Was it solved?", sample_rate=1)
    call(evaluators.create_evaluator, definition)
    run = make_run(TENANT, 900, input_payload="Refund order 1234")
    api.ingest_batch({"runs": [run]}, assess=True)
    api.run_jobs()
    workflow.put_feedback("run-900", {"thumbs": True})
    assert call(evaluators.get_evaluator, "solved").agreements
    call(evaluators.update_evaluator, definition)
    call(evaluators.list_evaluators)
    call(evaluators.list_evaluations, "solved")
    call(evaluators.retry_evaluations, "solved")
    call(evaluators.try_evaluator, definition)
    call(evaluators.judge_run, "solved", run)
    call(evaluators.explain_alert, workflow.list_alerts().items[0].id)
    call(evaluators.delete_evaluator, "solved")


def call_experiment_routes(call, api, workflow):
    datasets, experiments = (
        api_class(api.client, TENANT, WORKFLOW) for api_class in (DatasetApi, ExperimentApi)
    )
    call(datasets.create_dataset, "d")
    call(experiments.create_experiment, ExperimentDefinition(name="e"))
    for collection, name in ((datasets, "d"), (experiments, "e")):
        call(collection.add_runs, name, max_cases=1)
        call(collection.add_cases, name, [Case(case_id="c", input="question")])
        call(collection.list_cases, name, recordings=True)
    call(experiments.add_results, "e", [make_result("c", exact=True)])
    call(datasets.update_case, "d", "c", CaseChange(expected_output="answer"))
    for list_method in (datasets.list_datasets, experiments.list_experiments):
        call(list_method)
    for method in (experiments.list_results, experiments.list_case_comparisons, workflow.compare_experiment):
        call(method, "e")
    call(experiments.get_case_detail, "e", "c")
    call(experiments.get_experiment, "e")
    call(experiments.delete_experiment, "e")
    call(datasets.get_case, "d", "c")
    call(datasets.delete_case, "d", "c")
    call(datasets.get_dataset, "d")
    call(datasets.delete_dataset, "d")


def call_admin_routes(call, api, workflow):
    call(api.get_health)
    call(api.get_current_caller)
    call(api.create_session)
    call(api.delete_session)
    call(api.revoke_key, call(api.create_key, "reader", "viewer").username)
    call(api.list_keys)
    call(api.add_member, TENANT, MEMBER_ID)
    call(api.list_members)
    call(api.remove_member, TENANT, MEMBER_ID)
    webhook = call(api.create_webhook, TENANT, api.client.url, events=["silence"])
    call(api.list_webhooks)
    call(api.get_webhook, webhook.id)
    call(api.send_test_event, webhook.id)
    call(api.list_deliveries, webhook.id)
    call(api.delete_webhook, webhook.id)
    span = {
        "traceId": "ab" * 16,
        "spanId": "cd" * 8,
        "name": "agent",
        "startTimeUnixNano": "1775000000000000000",
    }
    resource = {"attributes": [{"key": "aether.tenant_id", "value": {"stringValue": TENANT}}]}
    api.client.post(
        "/v1/traces", {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": [span]}]}]}
    )
    call(api.list_pending_traces)
    call(api.seed_demo, TENANT, "demo")
    call(api.list_audit_entries)
    call(api.export_records, TENANT)
    call(api.set_retention, TENANT, 36_500)
    call(api.get_retention, TENANT)
    call(api.set_archive, TENANT, None)
    call(api.get_archive, TENANT)
    call(api.preview_retention, TENANT, 30)
    call(workflow.delete_run, "run-1")
    call(api.delete_user, TENANT, "user")
    call(api.delete_tenant, TENANT, confirm=TENANT)


@pytest.fixture(scope="module")
def calls(cluster, _template):
    """A call of every method of the typed client, on a deployment with every kind of record."""
    with (
        serve_judge() as judge,
        start_deployment(create_database(cluster, _template), **judge.get_settings()) as deployment,
        RecordingClient(deployment.url) as client,
    ):
        judge.respond = lambda _: make_completion({"reason": "It was refunded.", "value": True})
        for call_routes in (
            call_run_routes,
            call_alert_routes,
            call_guardrail_routes,
            call_decision_routes,
            store_monitored_run,
            call_monitor_routes,
            call_evaluator_routes,
            call_experiment_routes,
            call_admin_routes,
        ):
            call_routes(client.record_call, DeploymentApi(client), WorkflowApi(client, TENANT, WORKFLOW))
            deployment.run_jobs()
    return client.calls


@pytest.fixture(scope="module")
def openapi(api):
    return api.get("/openapi.json")


@pytest.fixture(scope="module")
def routes(openapi):
    paths = openapi["paths"]
    return {
        (method.upper(), path): route
        for path in paths
        for method, route in paths[path].items()
        if path != "/metrics"  # It is text for Prometheus, and has no model.
    }


def match_route(routes, call):
    [key] = [
        (method, template)
        for method, template in routes
        if method == call.http_method and re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", template), call.path)
    ]
    return key


def resolve_schema(openapi, response):
    schema = response["content"]["application/json"]["schema"]
    return openapi["components"]["schemas"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def iterate_models(value):
    if isinstance(value, BaseModel):
        yield value
        value = [getattr(value, name) for name in type(value).model_fields]
    if isinstance(value, list):
        for item in value:
            yield from iterate_models(item)


def test_every_response_has_a_typed_schema(openapi, routes):
    untyped = [
        (key, status)
        for key, route in routes.items()
        for status, response in route["responses"].items()
        if "properties" not in resolve_schema(openapi, response)
        and "$ref" not in resolve_schema(openapi, response).get("items", ())  # a list of models
    ]
    assert untyped == []
    assert [
        key for key, route in routes.items() if not {"200", "4XX", "5XX"} <= route["responses"].keys()
    ] == []


def test_every_schema_reference_resolves(openapi):
    referenced = set(re.findall(r"#/components/schemas/([^']+)", str(openapi)))
    assert referenced - openapi["components"]["schemas"].keys() == set()


def test_typed_client_has_a_method_for_every_route(routes, calls):
    assert routes.keys() - {match_route(routes, call) for call in calls} == OTLP_ROUTES
    methods = {
        name
        for api in (DatasetApi, ExperimentApi, DeploymentApi, EvaluatorApi, MonitorApi, WorkflowApi)
        for name in dir(api)
        if not name.startswith(("_", "iterate_"))
    }
    assert methods == {call.client_method.__name__ for call in calls}


def test_typed_client_returns_the_documented_model(openapi, routes, calls):
    for call in calls:
        schema = resolve_schema(openapi, routes[match_route(routes, call)]["responses"]["200"])
        if isinstance(call.result, BaseModel):
            assert schema["title"] == type(call.result).__name__, call.path
        elif isinstance(call.result, list):
            item_names = {type(item).__name__ for item in call.result}
            assert item_names == {schema["items"]["$ref"].rpartition("/")[2]}, call.path
        else:  # a PolicyDocument, which is a dict
            assert call.result.keys() <= schema["properties"].keys(), call.path


def test_typed_client_accepts_exactly_the_documented_query_parameters(routes, calls):
    for call in calls:
        route = routes[match_route(routes, call)]
        documented = {
            parameter["name"] for parameter in route.get("parameters", []) if parameter["in"] == "query"
        }
        named, unpacked = set(), set()
        for name, parameter in inspect.signature(call.client_method).parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                unpacked |= set(get_args(parameter.annotation)[0].__annotations__)
            elif name == "options":
                unpacked |= set(get_args(parameter.annotation)[0].model_fields)
            else:
                named.add(name)
        assert documented <= named | unpacked, call.path
        assert unpacked <= documented or call.http_method == "PUT", call.path  # there they are the body


def test_responses_have_no_undeclared_fields(calls):
    undeclared = {
        (type(model).__name__, name)
        for call in calls
        for model in iterate_models(call.result)
        if isinstance(model, ResponseModel) and not isinstance(model, StoredPolicy)
        for name in model.model_extra
    }
    assert undeclared == set()
    assert [call.path for call in calls if getattr(call.result, "items", None) == []] == []


def test_every_operation_exists_in_the_database(api):
    modules = [
        health,
        operations,
        *import_submodules("aether_ingest.api"),
        *import_submodules("aether_ingest.api.routes"),
    ]
    declared = {
        f"api_{value.name}"
        for module in modules
        for value in vars(module).values()
        if isinstance(value, Operation)
    }
    functions = api.execute_sql("select proname from pg_proc where pronamespace = 'aether'::regnamespace")
    assert len(declared) > 70
    assert declared - {function["proname"] for function in functions} == set()


@pytest.mark.parametrize("fraction", ["", ".5", ".00012", ".123456"])
def test_timestamps_are_formatted_as_postgres_formats_them(fraction):
    text = f"2027-01-02T09:00:10{fraction}+00:00"
    assert format_timestamp(datetime.fromisoformat(text)) == text


def test_model_from_the_typed_client_keeps_the_json_that_was_sent(api, tenant, workflow_url):
    api.observe_run(make_run(tenant))
    with Client(api.url, *ADMIN) as client:
        workflow = WorkflowApi(client, tenant, "support")
        detail, [summary] = workflow.get_run("run-0"), workflow.list_runs().items
    assert repr(detail.to_json_object()) == repr(api.get(f"{workflow_url}/runs/run-0"))
    assert repr([summary.to_json_object()]) == repr(api.get(f"{workflow_url}/history")["items"])


def test_iterate_items_follows_the_cursor(api, tenant):
    api.ingest_runs([make_run(tenant, index) for index in range(5)])
    with Client(api.url, *ADMIN) as client:
        runs = iterate_items(WorkflowApi(client, tenant, "support").list_runs, limit=2)
        assert [run.run_id for run in runs] == [f"run-{index}" for index in reversed(range(5))]


def test_response_of_another_shape_raises_api_error(api, monkeypatch):
    with Client(api.url, *ADMIN) as client:
        monkeypatch.setattr(client, "request", lambda *args, **kwargs: {"status": "fine"})
        with pytest.raises(ApiError, match=r"GET .*/health returned an invalid response: status"):
            DeploymentApi(client).get_health()


@pytest.mark.parametrize(
    ("invalid_fields", "expected_step_count"),
    [
        ({"guardrail_policy": {"removed_rule": 1}}, 1),
        ({"steps": [{"name": "plan", "kind": "removed_kind"}]}, 1),
        ({"guardrail_removed_field": 1}, 0),
    ],
)
def test_stored_run_that_no_longer_validates_stays_readable(
    api, tenant, workflow_url, invalid_fields, expected_step_count
):
    api.observe_run(make_run(tenant, steps=[{"name": "plan"}]))
    api.execute_sql(
        """update aether.runs set body = (body::jsonb || %s)::json
        where workflow = (select id from aether.workflows where tenant_id = %s)""",
        Jsonb(invalid_fields),
        tenant,
    )
    assert invalid_fields.items() <= api.get(f"{workflow_url}/runs/run-0")["run"].items()
    with Client(api.url, *ADMIN) as client:
        run = WorkflowApi(client, tenant, "support").get_run("run-0").run
        assert DeploymentApi(client).export_records(tenant).items
    assert (run.run_id, len(run.steps)) == ("run-0", expected_step_count)


def test_stored_decision_that_no_longer_validates_stays_readable(api, tenant):
    api.post("/decisions", {"tenant_id": tenant, "decision_id": "d1", "chosen": {"action": "a"}})
    api.execute_sql(
        """update aether.decisions set body = body || '{"schema_version": 0}' where tenant_id = %s""", tenant
    )
    with Client(api.url, *ADMIN) as client:
        assert DeploymentApi(client).get_decision("d1", tenant_id=tenant).schema_version == 0


def test_recording_a_run_does_not_import_the_typed_client_or_its_models():
    script = """
import sys, aether
with aether.run(workflow_id="support"):
    aether.log_step("plan")
print([name for name in sys.modules if name.startswith(("aether.typed_client", "aether.wire.history"))])
"""
    environment = os.environ | {"AETHER_MONITORING_ENABLED": "false"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "[]\n"
