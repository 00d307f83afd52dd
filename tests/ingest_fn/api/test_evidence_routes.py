import codecs
import hashlib

import pytest

from aether.evidence import analyze
from aether.evidence.exercise import run_exercise
from support.runs import START, make_run, make_tool_step

PATH = "/v1/observability/analyze"


@pytest.fixture
def evidence(tenant):
    return run_exercise(tenant)[0].to_bytes()


@pytest.mark.parametrize(
    ("role", "status"), [("auditor", 200), ("operator", 200), ("admin", 200), ("viewer", 403), ("agent", 403)]
)
def test_only_auditors_operators_and_admins_of_the_tenant_may_analyze(api, tenant, evidence, role, status):
    assert api.create_role_client(role, tenant).post(PATH, content=evidence).status_code == status
    assert api.create_role_client(role, "other").post(PATH, content=evidence).status_code == 403


def test_report_equals_the_offline_one_with_the_file_hash_and_nothing_is_stored(api, tenant, evidence):
    file_content = codecs.BOM_UTF8 + evidence
    report = api.admin.post(PATH, content=file_content).json()["data"]
    assert report["input_sha256"] == hashlib.sha256(file_content).hexdigest()
    assert report == analyze(file_content).model_dump(mode="json")
    assert not api.execute_sql("select from aether.workflows where tenant_id = %s", tenant)


def test_invalid_or_oversized_evidence_is_rejected(api, evidence):
    response = api.admin.post(PATH, content=evidence.replace(b'"count"', b'"kg"'))
    assert (response.status_code, "observations[0].unit" in response.text) == (422, True)
    assert api.admin.post(PATH, content=evidence + b" " * 2**20).status_code == 413


def test_observations_are_the_steps_that_have_an_event_id(api, tenant, workflow_url):
    refund = make_tool_step("refund", amount=5) | {"event_id": "k1", "started_at": START.isoformat()}
    api.observe_run(make_run(tenant, steps=[make_tool_step("lookup"), refund]))
    exported = api.get(f"{workflow_url}/runs/run-0/observations")
    assert [(item["signal"], item["outcome"]) for item in exported["observations"]] == [("refund", "success")]
    assert api.post(PATH, exported)["data"]["status"] == "inconclusive"
