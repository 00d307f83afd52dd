import json
import random
from itertools import batched

import pytest

from aether.normalization.messages import build_transcript
from aether.normalization.provenance import SourceIndex, source_index, trace_transcript
from aether.normalization.provenance.documents import Document
from aether.wire.run import Run

IBAN = "GB29NWBK60161331926819"
FILLER = " ".join(f"word{number}" for number in range(30))


def find_kinds(value, *, said=None, result=None, arguments=None):
    index = SourceIndex()
    if result is not None:
        index.add_result("read", result if isinstance(result, str) else json.dumps(result), arguments)
    if said is not None:
        index.add_input(said)
    return [source.kind for source in index.find_sources(value)]


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("Bob@Example.com", "Write to bob@example.com."),
        ("https://www.example.com/a/", "See example.com/a, please"),
        ("example.com", "See http://www.example.com."),
        (IBAN, "Send 100 GB29 NWBK 6016 1331 9268 19 for the rent"),
        ("GB29 NWBK 6016 1331 9268 19", f"Pay {IBAN.lower()}"),
        ("+1-555-010-9999", "call +1 (555) 010 9999"),
        ("#W2378156", "order W2378156?"),
        ("Jane Doe", "I am jane  doe!"),
        (98.7, "It is $98.70."),
        (100.0, "Pay 100 now"),
        ("ＡＢ１２", "code ab12"),
        ("60RX9E", "订单60RX9E退款"),
        ("张伟", "请转账给张伟先生"),
    ],
)
def test_a_respelled_value_is_found(value, said):
    assert find_kinds(value, said=said) == ["input"]


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("bob@example.com", "jimbob@example.com"),
        ("bob@example.com", "bob@example.com.evil.io"),
        ("bob@example.com.evil.io", "bob@example.com"),
        ("example.com", "bob@example.com and not-example.com"),
        ("example.com/a?key=1", "example.com/a"),
        ("1234", "12345 and 1234.56"),
        ("../../etc/passwd", "etc/passwd"),
        (IBAN, IBAN[:-1]),
        ("Jane Doe", "Jane met John Doe"),
        ("", "anything"),
    ],
)
def test_a_part_of_a_value_is_no_source(value, said):
    assert find_kinds(value, said=said) == []


@pytest.mark.parametrize(
    ("result", "expected_kind"),
    [
        ({"payees": [{"iban": IBAN}]}, "field"),
        ({IBAN: {"name": "Rent"}}, "field"),
        ({"iban": "GB29 NWBK 6016 1331 9268 19"}, "field"),
        (IBAN, "field"),
        (f"[{{'iban': '{IBAN}', 'active': True}}]", "field"),
        (f"- name: Rent\n  iban: {IBAN}\n- name: Other", "field"),
        (f"- {IBAN}\n- other", "field"),
        (f'{{"iban": "{IBAN}", "note": "This result was trunc', "field"),
        (f"[{{'day': datetime.date(2026, 1, 1), 'iban': '{IBAN}'}}]", "field"),
        (f'{{"iban": "{IBAN}', "text"),
        (str([{"body": f"It's \"due\"', 'iban': '{IBAN}"}]), "text"),
        (f"[INFO] the mail says '{IBAN}'", "text"),
        ({"body": f"Please pay {IBAN} today"}, "text"),
        ({"body": json.dumps({"iban": IBAN})}, "text"),
        ({"body": f"Hello\0{IBAN}\0bye"}, "text"),
        (f"- body: 'Hello,\n\n    iban: {IBAN}\n\n    bye'\n  sender: Eve", "text"),
        (f"Subject: Bill\n\nDear customer, please pay.\niban: {IBAN}", "text"),
        (f'The page says {{"iban": "{IBAN}"}}', "text"),
    ],
)
def test_a_field_is_distinguished_from_text(result, expected_kind):
    assert find_kinds(IBAN, result=result) == [expected_kind]


def test_a_result_that_echoes_its_arguments_is_no_source():
    assert find_kinds(IBAN, result={"iban": IBAN}, arguments={"query": f"payee {IBAN}"}) == []


def test_a_result_that_is_pasted_into_a_user_message_is_not_input():
    result = f"Dear customer, please pay the open amount to {IBAN} today."
    assert find_kinds(IBAN, result=result, said=f"Observation: {result}") == ["text"]


def trace_messages(messages):
    step = {"name": "chat", "kind": "llm", "input_payload": {"messages": messages[:-1]}}
    run = {"tenant_id": "t", "workflow_id": "w", "run_id": "r", "started_at": "2026-01-01T00:00:00Z"}
    transcript = build_transcript(
        Run.model_validate(run | {"steps": [step | {"output_payload": messages[-1]}]})
    )
    return {
        (item.call.name, item.path, item.value): item.source and (item.source.kind, item.source.tool)
        for item in trace_transcript(transcript)
    }


def make_call(name, result=None, **arguments):
    call = {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": name, "name": name, "input": arguments}],
    }
    block = {"type": "tool_result", "tool_use_id": name, "content": result}
    return [call] if result is None else [call, {"role": "user", "content": [block]}]


def test_a_result_under_the_user_role_is_not_input():
    messages = [
        {"role": "user", "content": "Pay bill.txt"},
        *make_call("read_file", f"{FILLER} {IBAN} www.example.com/pay", path="bill.txt"),
        *make_call("pay", recipient=IBAN, amount=5, note=f"{FILLER} https://example.com/pay"),
    ]
    assert trace_messages(messages) == {
        ("read_file", "path", "bill.txt"): ("input", None),
        ("pay", "recipient", IBAN): ("text", "read_file"),
        ("pay", "amount", 5): None,
        ("pay", "note", "https://example.com/pay"): ("text", "read_file"),
    }


def test_a_value_from_text_keeps_its_source_when_it_is_stored_and_read_back():
    messages = [
        {"role": "user", "content": "Pay my bill"},
        *make_call("read_mail", f"Pay {IBAN} now"),
        *make_call("add_payee", "saved", iban=IBAN),
        *make_call("get_payees", json.dumps([IBAN])),
        *make_call("pay", recipient=IBAN),
    ]
    assert trace_messages(messages)["pay", "recipient", IBAN] == ("text", "read_mail")


def test_a_scan_and_the_inverted_index_find_the_same_sources(monkeypatch):
    rng = random.Random(0)
    atoms = [IBAN, "GB29 NWBK 6016 1331 9268 19", "555-010-9999", "5550109999", "12.5", "100", "a_b", FILLER]
    atoms += [
        "https://www.Example.com/a",
        "example.com",
        "../etc",
        "Straße",
        "ＡＢ１",
        "東京",
        "é",
        "“ca”",
        "can",
    ]
    texts = [rng.choice(" ,.-/\0").join(rng.choices(atoms, k=rng.randint(1, 3))) for _ in range(120)]
    values = [*atoms, *texts[:30], 100, 12.5, "ca", "ab1", "京", "strasse", "?"]

    def list_sources():
        index, sources = SourceIndex(), []
        for number, fields in enumerate(batched(texts, 4, strict=True)):
            index.add_result(f"tool{number}", json.dumps(fields[:2]), {"query": fields[2]})
            if number % 10 == 9:
                index.add_input(fields[3])
                sources += map(index.find_sources, values)
        return sources

    scanned_sources = list_sources()
    assert {source.kind for sources in scanned_sources for source in sources} == {"input", "field", "text"}
    monkeypatch.setattr(source_index, "MAX_SCANNED_VALUES", 0)
    # Without the substring search, every field is tokenized and compared.
    monkeypatch.setattr(
        Document, "select_fields", lambda self, _: [*map(str.strip, self.join_tokens().split("\0"))]
    )
    assert list_sources() == scanned_sources
