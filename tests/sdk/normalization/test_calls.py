import pytest

from aether.normalization.calls import get_executed_tool, is_tool_wrapper


@pytest.mark.parametrize(
    ("kind", "tool_name", "expected"),
    [
        ("tool", None, "step name"),
        ("tool", "refund", "refund"),
        ("retrieval", "search", "search"),
        ("retrieval", None, None),
        ("llm", "refund", None),
        ("guardrail", "refund", None),
    ],
)
def test_executed_tool_depends_on_the_step_kind(kind, tool_name, expected):
    assert get_executed_tool(kind, "step name", tool_name) == expected


def test_step_is_a_wrapper_only_if_its_child_executes_the_same_tool():
    child_tools = {("parent", "refund")}
    assert is_tool_wrapper("parent", "refund", child_tools)
    assert not is_tool_wrapper("parent", "lookup", child_tools)
    assert not is_tool_wrapper("sibling", "refund", child_tools)
