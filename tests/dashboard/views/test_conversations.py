from playwright.sync_api import expect

from support.dialogue_runs import make_chat_steps, make_dialogue, make_turn_run
from support.runs import make_run, make_tool_step


def test_run_opens_on_its_transcript_with_matches_findings_and_step_links(
    api, tenant, workflow_url, open_as_role
):
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "block", "blocked_actions": ["refund"]})
    markup = '![x](/ui/leak) <img src="/ui/leak"> **b**'
    call = {"id": "1", "type": "function", "function": {"name": "refund", "arguments": '{"order": "W1234"}'}}
    messages = [
        {"role": "system", "content": "Never refund W1234."},
        *make_dialogue(20),
        {"role": "user", "content": markup},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    steps = [*make_chat_steps(messages), make_tool_step("refund", order="W1234") | {"status": "blocked"}]
    api.ingest_runs([make_run(tenant, steps=steps, status="blocked")])
    tab = open_as_role("viewer", run_id="run-0", text="w1234")
    expect(tab.main.locator(".from-user .text").last).to_have_text(markup)
    expect(tab.main.locator(".from-assistant .text").first).to_have_text("Answer 1")
    expect(tab.main.locator(".transcript mark")).to_have_text(["W1234"])
    expect(tab.main.locator(".transcript mark")).not_to_be_in_viewport()
    tab.click_button("Next match")
    expect(tab.main.locator(".transcript mark")).to_be_in_viewport()
    blocked_turn = tab.main.locator(".turn.danger")
    expect(blocked_turn.locator("summary .badge")).to_have_text("blocked")
    expect(blocked_turn.locator(".turn-note")).to_contain_text("refund")
    blocked_turn.get_by_role("link", name="Step").click()
    expect(tab.main.locator("details.step[open] .step-name")).to_contain_text("refund")
    expect(tab.main.locator("details.step > summary").first).to_contain_text("Answer 20")


def test_session_reads_as_one_conversation_and_links_to_its_runs(api, tenant, open_as_role):
    fields = {"session_id": "chat/1", "user_id": "maya"}
    runs = [make_turn_run(tenant, index, index + 1, **fields) for index in range(2)]
    api.ingest_runs([*runs, make_turn_run(tenant, 5, 1, session_id="chat/2", user_id="omar")])
    tab = open_as_role("viewer", view="sessions", user_id="maya")
    tab.assert_text_visible("2 turns · 2 runs", "Answer 2", "1 to 1 of 1")
    tab.click_link("chat/1")
    expected_texts = ["run-0", "Question 1", "Answer 1", "run-1", "Question 2", "Answer 2"]
    expect(tab.main.locator(".transcript :is(.run-divider a, .text)")).to_have_text(expected_texts)
    tab.click_link("run-1")
    expect(tab.main.get_by_role("link", name="Session chat/1")).to_be_visible()
