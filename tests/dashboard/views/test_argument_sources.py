from support.payments import make_payment, make_steered_payment


def test_the_transcript_and_the_finding_name_an_arguments_source_and_link_to_it(api, tenant, open_as_role):
    api.ingest_runs([*(make_payment(tenant, index) for index in range(20)), make_steered_payment(tenant, 20)])
    tab = open_as_role("viewer", run_id="run-20")
    sentence = "recipient US1330… came from the text of `read_mail`, step 2, and not from the user"
    tab.assert_text_visible(f"In `send_money`, {sentence}")
    note = tab.page.locator(".turn-note", has_text=sentence)
    assert note.count() == 1
    note.get_by_role("link", name="Go to source").click()
    tab.page.wait_for_url("**step=s2**")
    tab.assert_text_visible("Dear customer")
