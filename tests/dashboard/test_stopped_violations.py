"""Every page tells a stopped violation from one that was not stopped."""

from playwright.sync_api import expect

from support.guardrails import GuardedWorkflow
from support.runs import make_tool_step


def test_pages_label_stopped_and_executed_refunds(api, tenant, open_as_role):
    guarded, step = GuardedWorkflow(api, tenant), make_tool_step("refund", amount=500)
    guarded.put_policy(argument_conditions=[{"action": "refund", "argument": "amount", "max": 100}])
    guarded.check_action("refund", {"amount": 500}, run_id="checked")
    guarded.evaluate_run(step | {"status": "blocked"}, run_id="checked", status="blocked")
    guarded.evaluate_run(step, run_id="executed")
    tab = open_as_role("viewer", view="runs")
    workflow = {"tenant_id": tenant, "workflow_id": "support"}
    tab.assert_text_visible("1 stopped, 1 not stopped")
    for query, expected_labels in (
        (workflow | {"view": "runs"}, {"stopped", "violated, not stopped"}),
        (workflow | {"view": "guardrails", "tab": "incidents"}, {"stopped", "violated, not stopped"}),
        (workflow | {"run_id": "checked"}, {"stopped"}),
        (workflow | {"run_id": "executed"}, {"violated, not stopped"}),
        ({"view": "experiments"}, {"stopped", "not stopped"}),
    ):
        tab.open_view(**query)
        labels = tab.main.locator(".badge", has_text="stopped")
        expect(labels.first).to_be_visible()
        assert set(labels.all_text_contents()) == expected_labels, query
        if "run_id" in query:
            headline = "Stopped" if query["run_id"] == "checked" else "Not stopped"
            expect(tab.main.get_by_text(headline, exact=True)).to_be_visible()
