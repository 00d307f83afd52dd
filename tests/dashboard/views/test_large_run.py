import base64
import random

from support.spans import make_export_request, make_span


def test_run_over_the_hosts_response_limit_is_displayed(api, tenant, open_as_role):
    generator, agent = random.Random(0), api.create_role_client("agent", tenant)
    for number in range(1, 121):
        text = " ".join(base64.b32encode(generator.randbytes(10)).decode().lower() for _ in range(3_400))
        request = make_export_request(make_span(number, 1 if number > 1 else None, {"input.value": text}))
        headers = {"content-type": "application/x-protobuf"}
        agent.post("/v1/traces", content=request.SerializeToString(), headers=headers).raise_for_status()
    api.execute_sql("update aether.traces set due_at = now() where tenant_id = %s", tenant)
    api.run_jobs()
    run_id = f"{1:032x}"
    assert api.admin.get(f"/workflows/{tenant}/support/runs/{run_id}").json()["code"] == "response_too_large"
    open_as_role("viewer", run_id=run_id, tab="steps").assert_text_visible("span 2")
