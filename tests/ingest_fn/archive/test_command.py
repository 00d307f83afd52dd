"""The `archive` command."""

import json

from aether_stack.cli.main import main


def test_set_status_and_off(archive, monkeypatch, capsys):
    for name, value in archive.api.get_environment().items():
        monkeypatch.setenv(name, value)

    def run_cli(action, *arguments):
        assert main(["archive", action, archive.tenant, *arguments]) == 0
        return capsys.readouterr().out

    archive.ingest_turns(2)
    assert (
        run_cli("set", "30")
        == "Runs are archived after 30 days.\nArchived runs: 0 (0 bytes)\nRuns waiting: 2\n"
    )
    archive.run_job()
    assert json.loads(run_cli("status", "--json"))["run_count"] == 2
    assert run_cli("off").startswith("Archiving is off.\nArchived runs: 2 (")
    assert main(["archive", "set", archive.tenant, "0"]) == 1
