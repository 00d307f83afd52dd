import json

import pytest

from aether_stack.cli.main import main
from support.monitored_runs import make_recent_run


@pytest.mark.usefixtures("configured")
def test_monitor_is_previewed_created_edited_paused_and_deleted(api, tenant, capsys):
    api.ingest_runs([make_recent_run(tenant, 0, status="failed"), make_recent_run(tenant, 1)])

    def run_cli(action, *arguments):
        assert main(["monitors", action, tenant, "support", *arguments]) == 0
        return capsys.readouterr().out

    condition = ("--metric", "error_rate", "--above", "0.2")
    assert len(json.loads(run_cli("preview", *condition, "--json"))) == 1
    assert "Errors: no data." in run_cli("create", "Errors", *condition, "--window", "1h", "--model", "other")
    monitor = json.loads(run_cli("edit", "Errors", "--model", "", "--json"))
    assert (monitor["state"], monitor["value"], monitor["window_seconds"]) == ("firing", 0.5, 3600)
    assert "Errors: paused." in run_cli("pause", str(monitor["id"]))
    assert "Errors: firing." in run_cli("resume", "Errors")
    assert "error_rate > 0.2" in run_cli("list")
    run_cli("delete", "Errors")
    assert run_cli("list") == "No monitors.\n"
    assert main(["monitors", "pause", tenant, "support", "Errors"]) == 1
