import hashlib
import json
import stat

import pytest

from aether_stack.cli.main import main
from support.runs import make_run


def run_observability(*arguments):
    return main(["observability", *map(str, arguments)])


@pytest.fixture
def exercise_directory(tmp_path):
    assert run_observability("validate", "--output", tmp_path / "run", "--tenant", "acme") == 0
    return tmp_path / "run"


def test_exercise_makes_two_calls_and_detects_each_injected_fault(exercise_directory):
    result = json.loads((exercise_directory / "validation.json").read_text())
    assert (result["status"], result["effect_count"]) == ("passed", 2)
    assert [case["report"]["status"] for case in result["cases"].values()] == [
        "consistent",
        *["inconsistent"] * 3,
        "inconclusive",
    ]
    assert result["calls"][1]["duration_ms"] >= 40
    assert [
        stat.S_IMODE(path.stat().st_mode) for path in (exercise_directory, *exercise_directory.iterdir())
    ] == [
        0o700,
        0o600,
        0o600,
    ]


def test_exercise_fails_when_the_comparison_reports_no_findings(tmp_path, monkeypatch):
    monkeypatch.setattr("aether.evidence._compare.check_parent_links", lambda *_: ())
    assert run_observability("validate", "--output", tmp_path / "run") == 3


def test_existing_files_are_not_overwritten(exercise_directory, capsys):
    evidence_path = exercise_directory / "evidence.json"
    original_content = evidence_path.read_bytes()
    assert run_observability("validate", "--output", exercise_directory, "--tenant", "acme") == 2
    assert run_observability("analyze", evidence_path, evidence_path) == 2
    assert evidence_path.read_bytes() == original_content
    assert capsys.readouterr().err.count("File exists") == 2


def test_analyze_exits_0_3_or_2(exercise_directory, tmp_path, capsys):
    evidence_path = exercise_directory / "evidence.json"
    assert run_observability("analyze", evidence_path, tmp_path / "same.json") == 0
    report = json.loads((tmp_path / "same.json").read_text())
    assert report["input_sha256"] == hashlib.sha256(evidence_path.read_bytes()).hexdigest()

    evidence_path.write_text(json.dumps(json.loads(evidence_path.read_text()) | {"witnesses": []}))
    assert run_observability("analyze", evidence_path, tmp_path / "alone.json") == 3
    assert "Inconclusive: 0 matched" in capsys.readouterr().out

    evidence_path.write_text("{}")
    assert run_observability("analyze", evidence_path, tmp_path / "none.json") == 2
    assert run_observability("analyze", tmp_path / "absent.json", tmp_path / "none.json") == 2
    assert "evidence.json: tenant_id: Field required" in capsys.readouterr().err
    assert not (tmp_path / "none.json").exists()


@pytest.fixture
def compare_arguments(api, configured, tenant):
    """The arguments of `compare`, without the journal, for a run with one refund."""
    step = {"name": "refund", "event_id": "pay-1", "started_at": "2026-04-01T09:00:00Z"}
    api.ingest_runs([make_run(tenant, steps=[step])])
    return "compare", tenant, "support", "run-0"


@pytest.mark.parametrize(
    ("name", "preamble", "separator"),
    [("a.csv", "sep=;\n", ";"), ("a.csv", "Payments by event id, April\n\n", ","), ("a.tsv", "", "\t")],
)
def test_lines_above_the_journal_header_are_skipped(
    compare_arguments, tmp_path, capsys, name, preamble, separator
):
    table = '"Event ID",Timestamp\n' + "pay-1,2026-04-01T09:00:00Z\n" * 2
    (tmp_path / name).write_text(preamble + table.replace(",", separator))
    assert run_observability(*compare_arguments, tmp_path / name) == 3
    assert "1 duplicated" in capsys.readouterr().out


def test_entry_above_the_header_is_rejected(compare_arguments, tmp_path, capsys):
    entry = "pay-1,2026-04-01T09:00:00Z\n"
    (tmp_path / "a.csv").write_text(f"{entry}event_id,timestamp\n{entry}")
    assert run_observability(*compare_arguments, tmp_path / "a.csv") == 2
    assert "row 1 looks like an entry, but is above the header" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("table", "status", "expected_output"),
    [
        ('timestamp,"Amount\n(USD)",event_id\n2026-04-01T09:00:00Z,5,pay-1\n', 0, "1 matched"),
        ("April,\nevent_id,timestamp\npay-1,2026-04-01T09:00:00Z\n", 0, "1 matched"),
        ('"event_id";"timestamp"\n"pay-1";"2026-04-01T09:00:00Z"\n', 0, "1 matched"),
        ("", 3, "Inconclusive"),
    ],
)
def test_spreadsheet_csv_variants_are_parsed(
    compare_arguments, tmp_path, capsys, table, status, expected_output
):
    (tmp_path / "a.csv").write_text(table)
    assert run_observability(*compare_arguments, tmp_path / "a.csv", "--uncertainty-ms", "1000") == status
    assert expected_output in capsys.readouterr().out


def test_csv_without_a_header_is_rejected(compare_arguments, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("pay-1,2026-04-01T09:00:00Z\n")
    assert run_observability(*compare_arguments, tmp_path / "a.csv") == 2
    assert "no line names the column event_id" in capsys.readouterr().err
