import hashlib
import json
import re
from datetime import UTC, datetime, timedelta

from aether.evidence.exercise import run_exercise
from support.monitored_runs import make_monitor
from support.rendered_page import RenderedPage
from support.runs import make_run


def test_log_describes_entries_in_words(api, tenant, workflow_url):
    api.ingest_runs([make_run(tenant)])
    api.put(f"{workflow_url}/guardrails/policy", {"max_step_count": 5})
    api.post(f"{workflow_url}/monitors", make_monitor("error_rate", window_seconds=21_600))
    expires_at = datetime.now(UTC) + timedelta(hours=1)
    waiver = {"rule": "max_step_count", "reason": "a sale", "expires_at": expires_at.isoformat()}
    api.post(f"{workflow_url}/guardrails/waivers", waiver)
    page = RenderedPage(api.url, api.create_key("auditor", tenant), {"view": "audit", "tab": "log"})
    details = {row["What"].partition(f" {tenant}")[0]: row["Detail"] for row in page.list_rows("Detail")}
    assert list(details) == ["Key created", "Waiver created", "Monitor created", "Policy saved"]
    assert "Window 6 h" in details["Monitor created"]
    assert "Rule Most steps" in details["Waiver created"]
    assert re.findall(r"[a-z]_[a-z]|\dT\d", " ".join(details.values())) == []


def test_uploaded_evidence_produces_downloadable_report(tenant, open_as_role, tmp_path):
    evidence = json.loads(run_exercise(tenant)[0].model_dump_json())
    del evidence["witnesses"][0]
    (path := tmp_path / "evidence.json").write_text(json.dumps(evidence))
    tab = open_as_role("auditor", view="audit", sample=1)
    tab.assert_text_visible("refund.issue", "duplicate")
    assert tab.page.locator("input[type=file]").count() == 0
    tab.click_button("Compare another file")
    tab.page.locator("input[type=file]").set_input_files(path)
    tab.assert_text_visible("reference.effect", "Inconsistent", "Timeline", "conflict")
    with tab.page.expect_download() as download:
        tab.click_button("Download the report")
    report = json.loads(download.value.path().read_text())
    assert download.value.url.startswith("blob:")
    assert download.value.suggested_filename == "aether-observability-report.json"
    assert (report["missing"], report["input_sha256"]) == (1, hashlib.sha256(path.read_bytes()).hexdigest())
    tab.click_button("Compare another file")
    path.write_bytes(b" " * 3_000_000)
    tab.page.locator("input[type=file]").set_input_files(path)
    tab.assert_text_visible("Upload an evidence file")
    assert tab.main.get_by_text("consistent").count() == 0
