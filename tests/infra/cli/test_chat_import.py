import gzip
import json

import pytest

from aether_ingest.ingestion.adapters.chat import convert_chat
from aether_stack.cli.main import main
from support.chats import make_call, make_message, make_result

pytestmark = pytest.mark.usefixtures("configured")

MESSAGES = [
    make_message("system", "Be brief."),
    make_message("user", "Refund #W1"),
    make_call("c1", "refund", order="#W1") | {"usage": {"prompt_tokens": 10, "completion_tokens": 2}},
    make_result("c1", "Error: not found"),
    make_message("assistant", "Sorry.\x1b[2J") | {"usage": {"prompt_tokens": 20, "completion_tokens": 3}},
    make_message("user", "Bye"),
]
LINE = {"messages": MESSAGES, "model": "gpt-4o", "reward": 0.0, "user_id": "ann", "status": "resolved"}


@pytest.fixture
def import_lines(tmp_path, tenant):
    def import_lines(*lines):
        path = tmp_path / "chats.jsonl.gz"
        path.write_bytes(gzip.compress("\r\n".join(map(json.dumps, lines)).encode("utf-8-sig")))
        return main(["observe", "--adapter", "chat", "--tenant", tenant, "--workflow", "support", str(path)])

    return import_lines


def test_line_becomes_a_run_whose_transcript_is_the_line(api, tenant, workflow_url, import_lines, capsys):
    assert import_lines(LINE) == 0
    (summary,) = api.get(f"{workflow_url}/history")["items"]
    assert (summary["input_tokens"], summary["output_tokens"], summary["user_id"]) == (30, 5, "ann")
    assert summary["cost_usd"] > 0
    run = api.get(f"{workflow_url}/runs/{summary['run_id']}")["run"]
    assert run["metadata"] == {"reward": 0.0, "status": "resolved"}
    assert [(step["kind"], step["status"]) for step in run["steps"]] == [
        ("llm", "success"),
        ("tool", "failed"),
        ("llm", "success"),
    ]
    assert run["steps"][2]["input_payload"] == {"messages": MESSAGES[:4]}
    capsys.readouterr()
    assert main(["transcript", tenant, "support", summary["run_id"]]) == 0
    assert capsys.readouterr().out.strip().split("\n\n") == [
        "system:\n  Be brief.",
        "user:\n  Refund #W1",
        'assistant:\n  -> refund {"order": "#W1"}',
        "tool refund (error):\n  Error: not found",
        "assistant:\n  Sorry.\\x1b[2J",
        "user:\n  Bye",
    ]


def test_anthropic_line_keeps_its_system_prompt_time_and_cached_tokens(api, workflow_url, import_lines):
    messages = [
        make_message("user", "Refund"),
        make_message("assistant", [{"type": "tool_use", "id": "c1", "name": "refund", "input": {}}]),
        make_message("user", [{"type": "tool_result", "tool_use_id": "c1", "content": "ok"}]),
    ]
    usage = {"input_tokens": 1, "cache_read_input_tokens": 9, "output_tokens": 2}
    fields = {"run_id": "a", "created_at": "2026-12-01T00:00:00Z", "tools": [{"name": "refund"}]}
    assert import_lines({"system": "Be brief.", "messages": messages, "usage": usage} | fields) == 0
    (summary,) = api.get(f"{workflow_url}/history")["items"]
    assert (summary["started_at"][:10], summary["input_tokens"]) == ("2026-12-01", 10)
    transcript = api.get(f"{workflow_url}/runs/a/transcript")
    assert [message["role"] for message in transcript] == ["system", "user", "assistant", "tool"]


def test_equal_lines_are_two_runs_and_a_second_import_adds_only_new_lines(api, workflow_url, import_lines):
    assert import_lines(LINE, LINE) == 0
    assert import_lines(LINE | {"reward": 1}, LINE, LINE) == 0
    assert len(api.get(f"{workflow_url}/history")["items"]) == 3


def test_invalid_lines_are_reported_and_the_others_stored(api, workflow_url, import_lines, capsys):
    assert import_lines({"text": "hi"}, LINE, {"messages": []}, {"messages": [MESSAGES[0], 5]}) == 1
    errors = capsys.readouterr().err
    for expected in ("line 1: messages: Field required", "line 3: messages: expected", "line 4: messages[1]"):
        assert expected in errors
    assert len(api.get(f"{workflow_url}/history")["items"]) == 1


def test_shapes_mode_sends_no_text(api, workflow_url, import_lines, monkeypatch):
    monkeypatch.setenv("AETHER_MONITORING_CONTENT", "shapes")
    assert import_lines(LINE | {"run_id": "a"}) == 0
    run = api.get(f"{workflow_url}/runs/a")["run"]
    assert len(run["steps"]) == 3
    assert "#W1" not in json.dumps(run)


def test_run_size_is_linear_in_the_conversation():
    short, long = (len(json.dumps(convert_chat({"messages": MESSAGES[1:] * count}))) for count in (10, 100))
    assert long < 11 * short
