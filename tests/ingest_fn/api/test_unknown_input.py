import re

from aether_stack.cli.diagnostics.deployment_checks import _check_schema_version


def test_misspelled_filter_names_the_nearest_parameter(api, workflow_url):
    response = api.admin.get(f"{workflow_url}/history", params={"user": "x"})
    assert (response.status_code, response.json()["code"]) == (422, "invalid_request")
    assert response.json()["detail"] == "unknown query parameter 'user'; the nearest valid one is 'user_id'"


def test_every_route_rejects_an_unknown_query_parameter_and_body_key(api, tenant):
    record_paths = ("/observe", "/decisions", "/v1/traces", "/v1/logs")
    failures = []
    for path, specs in api.get("/openapi.json")["paths"].items():
        url = re.sub(r"\{\w+\}", "1", path.replace("{tenant_id}", tenant).replace("{action}", "acknowledge"))
        for method in specs:
            response = api.admin.request(method, url, params={"misspelled": 1})
            if response.status_code != 422 or "'misspelled'" not in response.text:
                failures.append(f"{method} {path}: query")
            if method != "get" and path not in record_paths:
                response = api.admin.request(method, url, json={"misspelled": 1})
                if response.status_code not in (400, 422):
                    failures.append(f"{method} {path}: body")
    assert failures == []


def test_every_documented_query_parameter_is_known(api, tenant):
    for path, specs in api.get("/openapi.json")["paths"].items():
        url = re.sub(r"\{\w+\}", "1", path.replace("{tenant_id}", tenant))
        for method, spec in specs.items():
            params = {item["name"]: "" for item in spec.get("parameters", ()) if item["in"] == "query"}
            # The last parameter fails the request, after all the others have been checked.
            response = api.admin.request(method, url, params=params | {"misspelled": ""})
            assert "'misspelled'" in response.text, (method, path)


def test_numeric_decision_id_is_returned_as_the_stored_string(api, tenant):
    receipt = api.post("/decisions", {"tenant_id": tenant, "decision_id": 7, "chosen": "a"})
    assert receipt["decision_id"] == api.get("/decisions/7", tenant_id=tenant)["decision_id"] == "7"


def test_doctor_fails_for_a_database_without_a_schema_version():
    result = _check_schema_version(None)
    assert (result.state, result.detail) == ("fail", "the database has not been migrated")
