import json

import pytest

from aether_stack.cli.main import main
from support.runs import make_run

pytestmark = pytest.mark.usefixtures("configured")


def test_history_lists_the_newest_runs_across_pages(api, tenant, capsys, monkeypatch):
    monkeypatch.setattr("aether_stack.cli.api_client.MAX_PAGE_SIZE", 2)
    api.ingest_runs([make_run(tenant, n, workflow_id="a/b 100%") for n in range(5)])
    assert main(["history", tenant, "a/b 100%", "--limit", "3"]) == 0
    header, *rows = capsys.readouterr().out.splitlines()
    assert header.startswith("RUN ID")
    assert [row.split()[0] for row in rows] == ["run-4", "run-3", "run-2"]


def test_history_text_lists_the_matching_runs_with_a_snippet(api, tenant, capsys):
    texts = ["Refund order 1234\x1b[2J", "Refund order 99"]
    api.ingest_runs([make_run(tenant, n, input_payload=text) for n, text in enumerate(texts)])
    assert main(["history", tenant, "support", "--text", "refund #1234"]) == 0
    header, row = capsys.readouterr().out.splitlines()
    assert header.endswith("SNIPPET")
    assert row.startswith("run-0")
    assert "Refund order 1234" in row
    assert "\x1b" not in row


def test_empty_history_prints_a_message_or_an_empty_json_array(tenant, capsys):
    main(["history", tenant, "nothing"])
    assert "no such runs" in capsys.readouterr().out
    main(["history", tenant, "nothing", "--json"])
    assert json.loads(capsys.readouterr().out) == []


def test_key_is_valid_from_creation_until_revocation(api, tenant, capsys):
    assert main(["keys", "create", "billing bot", "--tenant", tenant, "--json"]) == 0
    key = json.loads(capsys.readouterr().out)
    with api.create_client((key["username"], key["password"])) as client:
        assert client.get("/me").json()["role"] == "agent"
        assert main(["keys", "list"]) == 0
        stdout = capsys.readouterr().out
        assert "billing bot" in stdout
        assert key["password"] not in stdout
        assert main(["keys", "revoke", key["username"]]) == 0
        assert client.get("/me").status_code == 401


def test_api_error_is_printed_to_stderr(capsys):
    assert main(["keys", "revoke", "nobody"]) == 1
    assert capsys.readouterr().err == 'error: username: there is no key "nobody"\n'


def test_permission_error_includes_a_credentials_hint(api, tenant, capsys, monkeypatch):
    for name, value in api.get_environment(api.create_key("agent", tenant)).items():
        monkeypatch.setenv(name, value)
    assert main(["history", tenant, "support"]) == 1
    assert "Set AETHER_MONITORING_USERNAME" in capsys.readouterr().err
