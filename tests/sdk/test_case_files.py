import csv
import gzip
import io

import pytest

from aether.case_files import CaseFileError, ColumnNames, encode_cases, parse_cases
from aether.wire.datasets import Case

VALUES = [
    *(
        "plain",
        "",
        " padded ",
        "two\r\nlines",
        'a "quote"; b,c',
        "=1+1",
        "'=1+1",
        "'tis",
        "-5",
        "007",
        "1/2",
        "42",
    ),
    *('{"a": 1}', "[truncated", "true", "환불", 42, -1.5, True, None, {"b": [1], "a": None}, []),
]


@pytest.mark.parametrize("file_format", ["csv", "jsonl"])
def test_every_value_survives_the_round_trip(file_format):
    cases = [
        Case(case_id=f"{index:03}", input=value, expected_output=value, turns=["a"], metadata={"k": value})
        for index, value in enumerate(VALUES)
    ]
    assert repr(parse_cases(encode_cases(cases, file_format))) == repr(cases)


def test_a_spreadsheet_neither_evaluates_nor_converts_a_cell():
    content = encode_cases([Case(case_id="007", input=" =cmd()", expected_output="3/4")], "csv")
    assert list(csv.reader(io.StringIO(content.decode("utf-8-sig"))))[1] == ["'007", "' =cmd()", "'3/4"]


@pytest.mark.parametrize(
    "content",
    [
        'ID,Question,Expected Answer,topic\n1,"Où, ça?",007,maps\n'.encode(),
        "sep=;\r\nMay;;;\r\n;;;\r\nid;prompt;ground_truth;topic;\r\n1;Où, ça?;007;maps;\r\n;;".encode(
            "utf-8-sig"
        ),
        "case_id\tinput\treference\ttopic\r1\tOù, ça?\t007\tmaps".encode("utf-16"),
        gzip.compress('{"id": 1, "query": "Où, ça?", "expectedOutput": "007", "topic": "maps"}\n\n'.encode()),
        '{"data": [\n{"id": "1", "input": "Où, ça?", "ideal": "007", "topic": "maps"}]}'.encode(),
    ],
)
def test_usual_layouts_give_the_same_case(content):
    assert parse_cases(content) == [
        Case(case_id="1", input="Où, ça?", expected_output="007", metadata={"topic": "maps"})
    ]


def test_named_columns_take_precedence():
    [case] = parse_cases(
        b"ticket,answer,fix\nq,old,new\n", ColumnNames(input="Ticket", expected_output="fix")
    )
    assert (case.input, case.expected_output, case.metadata) == ("q", "new", {"answer": "old"})
    with pytest.raises(CaseFileError, match="no column is named 'fxi'"):
        parse_cases(b"input,fix\nq,new\n", ColumnNames(expected_output="fxi"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no cases"),
        (b"id,input\n1,a\nTotal: 1\n", "line 3: the column 'input' is empty"),
        (b"a;b\n1;2\n", "found 'a', 'b'"),
        (b"input,expected\nhello, you,hi\n", "line 2: 3 cells"),
        (b'input,expected\na,b\n"open,c\nd,e\n', "line 3: not valid CSV"),
        (b"id,input\n1,a\n1,b\n", "line 3: the id '1' is also on line 2"),
        (b"input\ncaf\xe9\n", "line 2: the text is not UTF-8"),
        (b'{"input": 1}\n{"input": }\n', "line 2, column 11"),
    ],
)
def test_an_invalid_file_is_rejected_with_its_line(content, message):
    with pytest.raises(CaseFileError, match=message):
        parse_cases(content)
