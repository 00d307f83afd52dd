import schemathesis
from hypothesis import Phase, given, settings
from schemathesis import GenerationMode

from support.deployment import ADMIN


def test_schemathesis_finds_no_server_error(create_api, monkeypatch):
    # Generated webhook URLs have arbitrary hosts. This stub prevents any DNS lookup, and none is accepted.
    monkeypatch.setattr("aether_ingest.webhooks.destinations.resolve_host", lambda host: ["127.0.0.1"])
    api = create_api(allow_private_webhooks=False)
    workflow = {"tenant_id": "acme", "workflow_id": "claims"}
    api.post("/demo/seed", workflow | {"environment": "dev"})
    failures = {}

    def send_generated_requests(operation, mode):
        @settings(max_examples=6, phases=[Phase.generate])
        @given(case=operation.as_strategy(generation_mode=mode))
        def send_request(case):
            for values in (case.path_parameters, case.query):
                if isinstance(values, dict) and case.method != "DELETE":
                    values.update({name: workflow[name] for name in workflow if name in values})
            response = case.call(base_url=api.url, auth=ADMIN)
            if response.status_code >= 500:
                failures[operation.label] = (case.as_curl_command(), response.text)

        send_request()

    operations = [
        result.ok()
        for result in schemathesis.openapi.from_dict(api.get("/openapi.json")).get_all_operations()
    ]
    assert len(operations) > 50
    for operation in operations:
        send_generated_requests(operation, GenerationMode.POSITIVE)
        if operation.body:
            send_generated_requests(operation, GenerationMode.NEGATIVE)
    assert not failures, "\n".join(map(str, failures.values()))
