import json

import pytest

from aether.client import ApiError, Client
from aether_stack.cli import upload
from aether_stack.cli.main import main
from support.runs import make_run


@pytest.fixture
def observe_with_fault(configured, tenant, tmp_path, monkeypatch):
    """Imports ten runs. A POST whose body contains `marker` fails with `status`."""
    send_request = Client.request
    monkeypatch.setattr(upload, "RETRY_DELAYS_SECONDS", (0,))

    def observe(marker, status):
        def request(client, method, path, body=None, **options):
            if method == "POST" and marker in body:
                raise ApiError(status, "the request failed")
            return send_request(client, method, path, body, **options)

        monkeypatch.setattr(Client, "request", request)
        path = tmp_path / "runs.jsonl"
        path.write_text("\n".join(json.dumps(make_run(tenant, index)) for index in range(10)))
        return main(["observe", "--json", str(path)])

    return observe


@pytest.mark.parametrize("status", [None, 403, 500, 503, 504])
def test_record_that_always_fails_is_reported_alone(api, workflow_url, observe_with_fault, capsys, status):
    assert observe_with_fault(b'"run-3"', status) == 1
    assert [rejection["line"] for rejection in json.loads(capsys.readouterr().out)["rejected"]] == [4]
    assert len(api.get(f"{workflow_url}/history")["items"]) == 9


@pytest.mark.parametrize("status", [None, 400, 403, 503])
def test_failure_of_every_request_is_an_error_and_rejects_no_record(observe_with_fault, capsys, status):
    assert observe_with_fault(b"{", status) != 0
    output = capsys.readouterr()
    assert "the request failed" in output.err
    assert "rejected" not in output.out
