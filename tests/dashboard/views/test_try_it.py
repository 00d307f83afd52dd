import json
import re

from playwright.sync_api import expect

from aether.wire.history import RunDetail
from aether_dashboard.views.try_it import create_editable_document
from support.runs import make_run


def test_dry_run_shows_violations_and_stores_nothing(api, tenant, workflow_url, open_as_role):
    api.ingest_runs([make_run(tenant)])
    tab = open_as_role("operator", view="try_it")
    tab.fill_field("Inline policy (optional)", '{"mode": "block", "blocked_actions": ["lookup"]}')
    tab.click_button("Dry run")
    tab.assert_text_visible("lookup is blocked", "violated a block rule")
    tab.select_tab("Seed the demo")
    tab.assert_text_visible("Fills a workflow")
    tab.select_tab("Dry run")
    tab.assert_text_visible("lookup is blocked")
    expect(tab.page.get_by_label("Inline policy (optional)")).to_have_value(re.compile("blocked_actions"))

    own_policy = {"mode": "block", "blocked_actions": ["lookups"], "max_step_count": 0}
    tab.page.get_by_label("Payload").fill(json.dumps(make_run(tenant, guardrail_policy=own_policy)))
    expect(tab.main.get_by_text("lookup is blocked").first).to_be_hidden()
    tab.page.get_by_label("Payload").blur()
    tab.assert_text_visible("The input has changed")
    tab.click_button("Dry run")
    tab.assert_text_visible("has its own policy", "The run used", "Did you mean 'lookup'?")
    tab.fill_field("Payload", json.dumps(make_run(tenant, workflow_id="suport")))
    tab.click_button("Dry run")
    tab.assert_text_visible("Did you mean support?")
    tab.fill_field("Payload", "{")
    tab.click_button("Dry run")
    tab.assert_text_visible("the payload is not valid JSON")
    assert len(api.get(f"{workflow_url}/history")["items"]) == 1


def test_editable_document_keeps_empty_payloads_and_zeros(api, tenant, workflow_url):
    api.ingest_runs([make_run(tenant, steps=[{"name": "a", "output_payload": [], "input_tokens": 0}])])
    detail = RunDetail.model_validate(api.get(f"{workflow_url}/runs/run-0"))
    (step,) = create_editable_document(detail.run)["steps"]
    assert (step["output_payload"], step["input_tokens"], "tags" in step) == ([], 0, False)
