from playwright.sync_api import expect

from aether.wire.experiments import ExperimentDefinition
from support.experiments import create_apis, make_result, make_session_runs

MARKDOWN = "**late** ![x](/ui/leak)"


def test_a_run_becomes_a_case_and_its_regression_is_shown_side_by_side(api, tenant, open_as_role):
    datasets, experiments = create_apis(api, tenant)
    api.ingest_runs(make_session_runs(tenant, MARKDOWN, "Which order?", "W17", "Refunded.", session_id="s"))
    tab = open_as_role("operator", run_id="run-1")

    tab.click_link("Add to a dataset")
    tab.fill_field("Dataset", "refunds")
    tab.fill_field("Expected output", "Refunded.")
    tab.click_button("Add")
    tab.assert_text_visible("Added 1 case.", MARKDOWN, "2 turns")
    tab.click_link("run-1")
    tab.fill_field("Expected output", '{"refunded": true}')
    tab.click_button("Save")
    tab.assert_text_visible("The case is saved.")
    assert datasets.get_case("refunds", "run-1").expected_output == {"refunded": True}
    tab.page.get_by_role("button", name="Remove case").click()
    tab.click_button("Confirm")
    tab.assert_text_visible("No cases")
    tab.click_button("Undo")
    tab.assert_text_visible("Undone.", "2 turns")
    download = tab.page.request.get(
        f"/ui/dataset?tenant_id={tenant}&workflow_id=support&name=refunds&format=csv"
    )
    assert MARKDOWN in download.text()

    experiments.create_experiment(ExperimentDefinition(name="fix", dataset="refunds"))
    runs = make_session_runs(tenant, MARKDOWN, "Which order?", "W17", "No such order.")
    experiments.add_results("fix", [make_result("run-1", "No such order.", status="diverged", runs=runs)])
    tab.click_sidebar_link("Experiments")
    tab.click_link("fix")
    tab.assert_text_visible("The gate", "1 regressed", MARKDOWN)
    tab.click_link("run-1")
    tab.assert_text_visible("3 identical messages before the first difference")
    expect(tab.main.locator(".side-by-side .turn.warning .text")).to_have_text(
        ["Refunded.", "No such order."]
    )
    assert tab.page.locator("img[src*=leak], strong").count() == 0
