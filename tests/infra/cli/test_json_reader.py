import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aether_stack.cli import json_reader

RECORDS = [{"id": n, "text": "Zoë\u2028{", "steps": [{"big": 2**64 + 1}]} for n in range(3)]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
FORMATS = {
    "json lines": "\n".join(LINES) + "\n",
    "no final newline": "\n".join(LINES),
    "blank lines": "\n \n" + "\n\n".join(LINES) + "\n\n",
    "crlf": "\r\n".join(LINES) + "\r\n",
    "bom": "\ufeff" + "\n".join(LINES),
    "files with a bom joined by cat": "".join(f"\ufeff{line}\n" for line in LINES),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "array with no indent": json.dumps(RECORDS, indent=0),
    "array with a record on each line": "[\n" + ",\n".join(LINES) + "\n]",
    "concatenated indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
}


@pytest.fixture(scope="module")
def parse_content(tmp_path_factory):
    path = tmp_path_factory.mktemp("documents") / "runs"

    def parse_content(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        documents = list(json_reader.read_documents(str(path)))
        values = [document.value for document in documents if not document.error]
        return values, [(document.line, document.error) for document in documents if document.error]

    return parse_content


@pytest.mark.parametrize("format_name", FORMATS)
def test_every_format_is_parsed_plain_and_gzipped(parse_content, format_name):
    assert (
        parse_content(FORMATS[format_name])
        == parse_content(gzip.compress(FORMATS[format_name].encode()))
        == (RECORDS, [])
    )


def test_utf16_with_crlf_is_parsed(parse_content):
    assert parse_content(FORMATS["crlf"].encode("utf-16")) == (RECORDS, [])


@pytest.mark.parametrize(
    ("malformed_line", "expected_error"),
    [
        ("{'id': 1}", "expecting property name enclosed in double quotes at line 3, column 2"),
        ('{"id": 1, "steps": [', "the record ends too early"),
        ('{"id": "cut', "the record ends too early"),
        ("Traceback (most recent call last):", "not valid JSON"),
        ("2026-01-01 INFO started", "expected a JSON object"),
        ('{"deep": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=range(6),
)
def test_malformed_line_is_reported_and_skipped(parse_content, malformed_line, expected_error):
    values, [(line, error)] = parse_content("\n".join([LINES[0], "", malformed_line, *LINES[1:]]))
    assert (values, line) == (RECORDS, 3)
    assert expected_error in error


def test_malformed_array_element_is_skipped(parse_content):
    values, [(line, error)] = parse_content(FORMATS["indented array"].replace('"id": 1,', '"id": 1'))
    assert (values, line) == ([RECORDS[0], RECORDS[2]], 11)
    assert "at line 13, column 5" in error


@pytest.mark.parametrize("separator", [",", ", "])
@pytest.mark.parametrize(
    "corruption", [('"id": 1,', '"id": 1'), ("]}", "],}"), ('"text"', '"text'), ("}]", "}")]
)
def test_malformed_element_of_a_single_line_array_is_skipped(parse_content, corruption, separator):
    values, [(_, error)] = parse_content(
        f"[{separator.join([LINES[0], LINES[1].replace(*corruption), LINES[2]])}]"
    )
    assert values == [RECORDS[0], RECORDS[2]]
    assert error.startswith("not valid JSON")


def test_record_with_invalid_utf8_is_rejected(parse_content):
    values, errors = parse_content(b'{"name": "Zo\xeb"}\n' + FORMATS["json lines"].encode())
    assert (values, errors) == (RECORDS, [(1, "the text is not UTF-8; save the file as UTF-8")])


def test_truncated_file_yields_its_complete_records_and_one_error(parse_content):
    for content in (gzip.compress(FORMATS["json lines"].encode())[:-4], FORMATS["array"][:-1]):
        values, errors = parse_content(content)
        assert (values, len(errors)) == (RECORDS, 1)


def test_block_over_the_size_limit_is_rejected(parse_content, monkeypatch):
    monkeypatch.setattr(json_reader, "MAX_BLOCK_CHARACTERS", 1000)
    assert "over 1,000 characters" in parse_content(gzip.compress(b" " * 10**6))[1][0][1]


@given(st.integers(1, len(LINES[1]) - 1))
def test_line_truncated_at_any_offset_does_not_affect_adjacent_lines(parse_content, length):
    values, errors = parse_content("\n".join([LINES[0], LINES[1][:length], LINES[2]]))
    assert (values, [line for line, _ in errors]) == ([RECORDS[0], RECORDS[2]], [2])
