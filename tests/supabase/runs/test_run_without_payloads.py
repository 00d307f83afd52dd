from support.runs import make_run


def test_run_without_payloads_keeps_every_other_field(api, tenant, workflow_url):
    messages = [{"role": "user", "content": "Where is my order? " * 20}]
    payloads = {"input_payload": {"messages": messages}, "output_payload": "On its way."}
    step_payloads = payloads | {"prompt_text": "Be brief.", "metadata": {"messages": messages}}
    step = {"name": "chat", "kind": "llm", "model": "gpt-4o", "input_tokens": 9, "output_tokens": 2}
    api.ingest_runs([make_run(tenant, steps=[step | step_payloads] * 2, **payloads)])
    expected = api.get(f"{workflow_url}/runs/run-0")
    assert expected["run"]["steps"][1]["input_payload"] == payloads["input_payload"]
    expected["run"] |= dict.fromkeys(payloads)
    for stored_step in expected["run"]["steps"]:
        stored_step |= dict.fromkeys(step_payloads) | {"metadata": {}}
    assert api.get(f"{workflow_url}/runs/run-0", payloads=False) == expected
