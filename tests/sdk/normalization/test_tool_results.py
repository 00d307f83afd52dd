"""Which tool results report a failure."""

import json
from types import SimpleNamespace

import pytest
from langchain_core.messages import ToolMessage
from mcp.types import CallToolResult

from aether.normalization.tool_results import get_returned_error

MCP_ERROR = {"content": [{"type": "text", "text": "mismatch"}], "isError": True}


class LazyProxy:
    def __getattr__(self, name):
        pytest.fail(f"__getattr__ was called for {name}")


@pytest.mark.parametrize(
    "result",
    [
        MCP_ERROR,
        json.dumps(MCP_ERROR),
        json.dumps(MCP_ERROR).encode(),
        ValueError("mismatch"),
        CallToolResult.model_validate(MCP_ERROR),
        {"type": "tool_result", "content": "mismatch", "is_error": True},
        SimpleNamespace(is_error=True, content="mismatch"),
        {"toolUseId": "1", "status": "error", "content": [{"text": "mismatch"}]},
        ToolMessage("mismatch", tool_call_id="1", status="error"),
    ],
)
def test_flagged_result_gives_its_text(result):
    assert get_returned_error(result) == "mismatch"


def test_flagged_result_without_text_gives_a_default_message():
    assert get_returned_error({"isError": True}) == "the tool returned an error result"


def test_other_results_are_not_errors():
    results = [
        None,
        "isError",
        '{"isError": tru',
        MCP_ERROR | {"isError": False},
        {"status": "error", "job_id": 7},
        {"log": MCP_ERROR},
        ToolMessage("verified", tool_call_id="1"),
        SimpleNamespace(is_error=lambda: False),
        LazyProxy(),
    ]
    assert [get_returned_error(result) for result in results] == [None] * len(results)


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"error": {"code": -32602, "message": "unknown user"}}, "unknown user"),
        ({"result": {"isError": True, "content": [{"text": "no match"}]}}, "no match"),
        ({"result": {"isError": False}}, None),
    ],
)
def test_json_rpc_response_reports_its_error(fields, expected_error):
    assert get_returned_error({"jsonrpc": "2.0", "id": 1} | fields) == expected_error
