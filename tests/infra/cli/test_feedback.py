import json

from aether_stack.cli.main import main
from support.runs import make_run


def test_feedback_is_given_changed_filtered_and_withdrawn(api, tenant, configured, capsys):
    api.ingest_runs([make_run(tenant, index) for index in range(2)])

    def run_cli(command, *arguments):
        assert main([command, tenant, "support", *arguments]) == 0
        return capsys.readouterr().out

    run_cli("feedback", "run-0", "--thumbs", "up", "--label", "late", "--comment", "see order 1234")
    changes = ("--thumbs", "down", "--label", "", "--score", "stars=2", "--json")
    [entry] = json.loads(run_cli("feedback", "run-0", *changes))
    assert (entry["scores"], entry["comment"]) == ({"thumbs": False, "stars": 2}, "see order 1234")
    assert entry["author"] == configured["AETHER_MONITORING_USERNAME"]
    assert "comment: see order 1234" in run_cli("feedback", "run-0")
    table = run_cli("history", "--score", "stars<3", "--score", "thumbs=false")
    assert "stars=2, thumbs=0" in table and "run-1" not in table
    assert run_cli("feedback", "run-0", "--withdraw") == "This run has no feedback.\n"
