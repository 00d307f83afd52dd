import pytest
from markdown_it import MarkdownIt

from aether.gate_report import format_markdown_table, quote_markdown


@pytest.mark.parametrize(
    "text", ["a|b", "`x` ``y``", "<img src=x>", "[a](http://b) @team #1", "**b**", "ends with \\", "`"]
)
def test_text_stays_one_code_span_in_its_table_cell(text):
    markdown = format_markdown_table(("name", "value"), [(quote_markdown(text), "1")])
    *_, cell, last_cell = (t for t in MarkdownIt().enable("table").parse(markdown) if t.type == "inline")
    assert [(token.type, token.content) for token in cell.children] == [("code_inline", text)]
    assert last_cell.content == "1"


def test_line_break_does_not_end_the_table():
    assert quote_markdown("a\n\n# b\u2028c") == "`a  # b c`"
