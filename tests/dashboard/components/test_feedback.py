import pytest
from playwright.sync_api import expect

from aether_dashboard.components.scores import describe_score
from support.runs import make_run

COMMENT = "![x](http://127.0.0.1:1/x.png) <b>wrong</b> order"


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("thumbs", False, "Thumbs down"),
        ("thumbs", 0.5, "50% thumbs up"),
        ("thumbs", 4, "thumbs: 4"),
        ("label", "late", "late"),
        ("solved", True, "solved: true"),
    ],
)
def test_score_descriptions(name, value, expected):
    assert describe_score(name, value)[0] == expected


def test_operator_reviews_a_filtered_list_run_by_run(api, tenant, workflow_url, open_as_role):
    questions = ["I want a refund", "Where is my parcel?", "Still no refund"]
    api.ingest_runs(
        [
            make_run(tenant, index, input_payload=text, output_payload="Sorry")
            for index, text in enumerate(questions)
        ]
    )
    api.put(f"{workflow_url}/runs/run-2/feedback", {"comment": "seen by the admin"})
    tab = open_as_role("operator", view="runs", score="!thumbs")
    tab.page.get_by_label("Search", exact=True).fill("refund")
    tab.page.keyboard.press("Enter")
    expect(tab.main.locator("tbody mark")).to_have_text(["refund", "refund"])
    tab.click_link("run-2")
    tab.assert_text_visible("seen by the admin")
    tab.page.get_by_role("button", name="Thumbs down").click()
    tab.assert_text_visible("test operator (you)")
    tab.fill_field("Label", "late")
    tab.fill_field("Comment", COMMENT)
    tab.click_button("Save")
    expect(tab.main.locator(".list-item.feedback p").first).to_have_text(COMMENT)
    expect(tab.page.get_by_label("Comment", exact=True)).to_have_count(0)
    assert api.get(f"{workflow_url}/runs/run-2")["scores"] == {"thumbs": 0, "label": "late"}
    tab.click_button("Next run")
    tab.assert_text_visible("I want a")
    assert (tab.query["run_id"], tab.query["text"], tab.query["score"]) == ("run-0", "refund", "!thumbs")
    expect(tab.page.get_by_label("Comment", exact=True)).to_have_value("")
    expect(tab.get_button("Previous run")).to_be_disabled()
    tab.page.go_back()
    tab.click_button("Withdraw")
    expect(tab.main.locator(".list-item.feedback p")).to_have_text(["seen by the admin"])
