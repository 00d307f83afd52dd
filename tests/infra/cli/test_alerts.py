import json

import pytest

from aether_stack.cli.main import main
from support.traffic import TrafficGenerator, list_shift_alerts


@pytest.fixture
def run_alerts(configured, capsys):
    def run_command(*arguments, expected_status=0):
        assert main(["alerts", *map(str, arguments)]) == expected_status
        captured = capsys.readouterr()
        return captured.err if expected_status else captured.out

    return run_command


@pytest.fixture
def alert_arguments(api, tenant, workflow_url):
    """The TENANT, WORKFLOW and ID arguments of a shift alert."""
    traffic = TrafficGenerator(tenant)
    api.ingest_runs(
        traffic.generate_runs(60) + traffic.generate_runs(30, refund=0.9, llm={"model": "small-2\x9b2J"})
    )
    return tenant, "support", list_shift_alerts(api, workflow_url)[0]["id"]


def test_alerts_are_listed_by_default_and_can_be_filtered(run_alerts, alert_arguments):
    assert "`refund` is called" in run_alerts()
    alerts = json.loads(
        run_alerts("list", *alert_arguments[:2], "--type", "shift", "--state", "live", "--json")
    )
    assert [alert["id"] for alert in alerts] == [alert_arguments[2]]
    for command_line in ("list --state accepted", "--state accepted", "--state accepted list"):
        assert run_alerts(*command_line.split()) == "There are no such alerts.\n"


def test_show_prints_rates_causes_and_examples_with_control_characters_escaped(run_alerts, alert_arguments):
    stdout = run_alerts("show", *alert_arguments)
    assert all(part in stdout for part in ("BEFORE", r"Cause 1: Model small-2\x9b2J", "Examples: run-"))
    assert "\x9b" not in stdout


def test_alert_is_acknowledged_snoozed_and_accepted(run_alerts, alert_arguments):
    assert "is acknowledged" in run_alerts("acknowledge", *alert_arguments)
    assert "is snoozed until" in run_alerts("snooze", *alert_arguments, "--hours", 2)
    assert (
        json.loads(run_alerts("accept", *alert_arguments, "--note", "intended", "--json"))["note"]
        == "intended"
    )
    assert "already accepted" in run_alerts("snooze", *alert_arguments, expected_status=1)


def test_reference_period_is_pinned_and_unpinned(run_alerts, alert_arguments):
    stdout = run_alerts("pin", *alert_arguments[:2], "--since", "2026-04-01", "--until", "2026-04-01 10:00")
    assert stdout.startswith("Pinned 60 runs in default")
    assert "since" in run_alerts("pin", *alert_arguments[:2], "--since", "yesterday", expected_status=1)
    assert [run_alerts("unpin", *alert_arguments[:2]) for _ in range(2)] == [
        "Unpinned.\n",
        "No period was pinned.\n",
    ]
