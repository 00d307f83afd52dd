import base64
import dataclasses
import enum
import io
import json
import os
from collections import OrderedDict, namedtuple
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import PurePosixPath
from uuid import UUID

import numpy
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import aether
from aether._serialization import redaction
from aether._serialization.serializer import MAX_VALUE_CHARS, encode_if_plain_json
from aether.masking import MASKED, TRUNCATED, UNCAPTURED


class BrokenRepr:
    def __repr__(self):
        raise RuntimeError


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Claim:
    amount: Decimal
    pin: str = dataclasses.field(default="1234", repr=False)


class Login(pydantic.BaseModel):
    user: str
    phrase: pydantic.SecretStr


def make_cyclic_list():
    value = [1]
    value += [value, value]
    return value


@pytest.fixture
def record_value(delivered_runs):
    def record_and_read_value(value):
        with aether.run("support"):
            aether.log_step("plan", output_payload={"value": value, "sibling": 1})
        payload = delivered_runs()[-1]["steps"][0]["output_payload"]
        assert payload["sibling"] == 1
        return payload["value"]

    return record_and_read_value


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (make_cyclic_list(), [1, f"{UNCAPTURED} cycle", f"{UNCAPTURED} cycle"]),
        ({(1, 2): "a", 3: Colour.RED}, {"[1,2]": "a", "3": "red"}),
        (b"\xff\x00", f"{UNCAPTURED} 2 bytes"),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (Claim(Decimal("1.10")), {"amount": "1.10"}),
        (Login(user="u", phrase="p"), {"user": "u", "phrase": "**********"}),
        ([numpy.float32(0.5), numpy.arange(2), numpy.bool_(True)], [0.5, [0, 1], True]),
        (BrokenRepr(), f"{UNCAPTURED} BrokenRepr raised RuntimeError"),
        (len, f"{UNCAPTURED} <built-in function len>"),
        (OrderedDict(a=namedtuple("Point", "x")({1})), {"a": [[1]]}),
        ([datetime(2026, 1, 2, tzinfo=UTC), PurePosixPath("/a")], ["2026-01-02T00:00:00Z", "/a"]),
        ([Colour.RED, float("nan"), -float("inf")], ["red", "NaN", "-Infinity"]),
        (1 << 20_000, f"{TRUNCATED} a huge integer"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_non_json_value_is_converted_without_affecting_sibling_fields(record_value, value, expected):
    assert record_value(value) == expected


def test_iterators_and_files_are_not_consumed(record_value):
    class IteratorModel(pydantic.BaseModel):
        items: object

    sources = [(n for n in [1]), iter([1]), map(int, "1"), io.StringIO("1")]
    assert json.dumps(record_value([*sources, IteratorModel(items=sources[0])])).count(UNCAPTURED) == 5
    assert [len(list(source)) for source in sources] == [1] * 4


def test_value_is_snapshotted_before_later_mutation(delivered_runs):
    messages = ["first"]
    with aether.run("support", input_payload=messages), aether.step("plan", input_payload=messages):
        aether.log_step("send", input_payload=messages)
        messages.append("second")
    (run,) = delivered_runs()
    assert [activity["input_payload"] for activity in (run, *run["steps"])] == [["first"]] * 3


def test_nul_surrogates_non_finite_floats_and_large_integers_are_stored(stored_run, tenant):
    numbers = [2**53 + 1, 2**64 + 1]
    with aether.run("support", tenant) as run:
        aether.log_step("a\x00b", output_payload={"a\x00b": float("nan"), "literal": "\\u0000", "n": numbers})
        aether.log_step("b", output_payload={"\ud83e": "\ud83e", float("inf"): float("inf"), "n": numbers})
    assert [step["output_payload"] for step in stored_run(run)["steps"]] == [
        {"a\u2400b": "NaN", "literal": "\\u0000", "n": numbers},
        {"\ufffd": "\ufffd", "Infinity": "Infinity", "n": numbers},
    ]


def test_large_output_and_image_are_truncated_with_their_original_length(stored_run, tenant):
    image = "data:image/png;base64," + base64.b64encode(os.urandom(30_000)).decode()
    with aether.run("support", tenant) as run:
        aether.log_step("read", output_payload={"text": "word " * 4_000_000, "image": image, "pages": 3})
    output = stored_run(run)["steps"][0]["output_payload"]
    assert output["text"].endswith(f"{TRUNCATED} 20000000 characters in all")
    assert output["image"] == f"{image[:54]} {TRUNCATED} {len(image)} characters in all"
    assert output["pages"] == 3


def test_oversized_run_is_stored_with_every_step(stored_run, tenant):
    with aether.run("support", tenant) as run:
        for n in range(40):
            call = {"function_name": "read", "arguments": {"page": n}}
            aether.log_step("read", output_payload=" " + os.urandom(100_000).hex(), function_calls=[call])
    steps = stored_run(run)["steps"]
    assert [step["function_calls"][0]["arguments"]["page"] for step in steps] == list(range(40))
    assert all(step["output_payload"].endswith(f"{TRUNCATED} 200001 characters in all") for step in steps)


@pytest.mark.parametrize("depth", [100, 230, 5_000])
def test_deep_nesting_is_truncated(stored_run, tenant, depth):
    value = []
    for _ in range(depth):
        value = [value]
    with aether.run("support", tenant, input_payload=value) as run:
        pass
    assert TRUNCATED in json.dumps(stored_run(run)["input_payload"])


def test_exponentially_expanding_value_is_truncated(record_value):
    value = ["a"]
    for _ in range(12):
        value = [value] * 10
    assert TRUNCATED in json.dumps(record_value(value))


@pytest.mark.parametrize("name", ["a/b", "50% off", "请求 处理", "?x=1#y"])
def test_unusual_ids_work_in_routes_and_links(api, configured, tenant, name):
    aether.init(name, tenant, run_id=name)
    result = aether.finish()
    (run,) = aether.Client().pages(aether.client.workflow_path(tenant, name) + "/history")
    assert run["run_id"] == name
    assert api.admin.build_request("GET", result.dashboard_url).url.params["workflow_id"] == name


def test_invalid_field_moves_to_metadata_and_the_run_is_stored(stored_run, tenant, caplog):
    with aether.run("support", tenant, tags="urgent") as run:
        aether.log_step("plan", "chain", model="gpt-4o", input_tokens=-1)
    stored_run = stored_run(run)
    assert stored_run["steps"][0]["model"] == "gpt-4o"
    rejected_fields = {"tags": "urgent", "steps[0].kind": "chain", "steps[0].input_tokens": -1}
    assert stored_run["metadata"] == {"refused_fields": rejected_fields}
    assert "steps[0].kind: Input should be 'llm'" in caplog.text


ARBITRARY_VALUES = st.recursive(
    st.one_of(st.text(st.characters()), st.integers(), st.floats(), st.binary(), st.decimals(), st.none()),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=10,
)


@given(ARBITRARY_VALUES, st.sampled_from(["metadata", "function_calls", "name"]), st.booleans())
def test_any_value_in_any_field_becomes_strict_json_on_one_line(value, field, shapes_only):
    encoded = (not shapes_only and encode_if_plain_json({field: value})) or redaction.encode_redacted_fields(
        {field: value}, shapes_only
    )
    assert b"\n" not in encoded
    assert isinstance(json.loads(encoded, parse_constant=pytest.fail), dict)


def test_secrets_are_masked_in_every_field_before_they_are_sent(delivered_runs):
    key = "sk-" + "Zq7Lm2Xw9Rt4Vb8Nc3Hd6Jf1"
    with pytest.raises(OSError), aether.run("support", metadata={"config": Login(user=key, phrase="")}):
        aether.log_step("call", input_payload=[(b"authorization", b"hunter2")], prompt_text=f"use {key}")
        raise OSError(f"bad key {key}")
    text = json.dumps(delivered_runs())
    assert (key in text, "hunter2" in text, text.count(MASKED)) == (False, False, 4)


def test_mask_function_receives_a_copy_of_each_content_field(delivered_runs):
    def remove_email(value):
        if isinstance(value, dict):
            value.pop("email", None)
        return value

    aether.set_mask(remove_email)
    customer = {"email": "a@example.com", "password": "p"}
    with aether.run("support", input_payload=customer):
        call = {"function_name": "find", "arguments": json.dumps(customer)}
        aether.log_step("find", function_calls=[call], output_payload=customer, custom=customer)
    assert "a@example.com" not in json.dumps(delivered_runs())
    assert delivered_runs()[0]["input_payload"] == {"password": MASKED}
    assert delivered_runs()[0]["steps"][0]["user_masked"]
    assert "email" in customer


def test_value_is_withheld_if_the_mask_function_raises(stored_run, tenant, caplog):
    aether.set_mask(lambda value: value["private"])
    with aether.run("support", tenant) as run:
        aether.log_step("plan", model="gpt-4o", prompt_text="my address", metadata={"note": "my address"})
    (step,) = stored_run(run)["steps"]
    assert (step["prompt_text"], step["metadata"]) == (redaction.WITHHELD, {"note": redaction.WITHHELD})
    assert step["model"] == "gpt-4o"
    assert "my address" not in caplog.text


def test_shapes_only_keeps_keys_sizes_and_equality_but_no_content(delivered_runs, monkeypatch):
    monkeypatch.setenv("AETHER_MONITORING_CONTENT", "shapes")
    text = "Dear Sir, my claim for the flooded cellar is still open."
    with aether.run("support"):
        for amount in (98765, 98765, 12345):
            aether.log_step("pay", model="m", input_tokens=3, input_payload={"a": amount, "b": [text]})
    first, same, other = (step["input_payload"] for step in delivered_runs()[0]["steps"])
    assert first == same != other
    assert (len(first["b"][0]), first["b"][0].count(" ")) == (len(text), text.count(" "))
    assert first["a"].startswith(MASKED)
    assert "cellar" not in json.dumps(delivered_runs())
    assert delivered_runs()[0]["steps"][0]["input_tokens"] == 3


def test_shapes_only_still_detects_drift(configured, tenant, monkeypatch):
    monkeypatch.setenv("AETHER_MONITORING_CONTENT", "shapes")

    def get_signal_kinds(recipient="ann", claim=1, note="x" * 100, **extra_arguments):
        aether.init("support", tenant, input_payload={"claim": claim})
        call = {"function_name": "pay", "arguments": {"to": recipient, **extra_arguments}}
        aether.log_step("pay", "tool", function_calls=[call], output_payload=note)
        return {signal.kind for signal in aether.finish(latency_ms=5).signals}

    assert [get_signal_kinds() for _ in range(30)] == [set()] * 30
    assert "new_argument_value" in get_signal_kinds(recipient="eve")
    assert "function_arguments_drift" in get_signal_kinds(urgent=True)
    assert "input_schema_drift" in get_signal_kinds(claim="1")
    assert "payload_volume_drift" in get_signal_kinds(note="word " * 10_000)


def test_inline_policy_is_exempt_from_all_masking(delivered_runs, monkeypatch):
    monkeypatch.setenv("AETHER_MONITORING_CONTENT", "shapes")
    aether.set_mask(lambda value: 1 / 0)
    policy = {
        "function_contracts": {"reset_password": {"required_keys": ["token", "user"]}},
        "allowed_tools": [f"tool {n}" for n in range(40_000)],
    }
    with aether.run("support", guardrail_policy=policy, user_id="password=x"):
        pass
    with aether.run("support") as run:
        run.set(guardrail_policy=policy)
    assert [run["guardrail_policy"] for run in delivered_runs()] == [policy] * 2


class CustomRepr:
    def __init__(self, text):
        self.text = text

    def __repr__(self):
        return self.text


@pytest.mark.parametrize(
    ("prefix", "secret"),
    [
        ("ghp_", "Zq7Xw" * 8),
        ("eyJhbGciOiJIUzI1NiJ9.", "Zq7Xw" * 60 + ".c2lnbmF0dXJl"),
        ("postgres://app:", "Zq7Xw" * 3 + "@db/app"),
    ],
)
@pytest.mark.parametrize(("max_length", "value_type"), [(MAX_VALUE_CHARS, str), (1_000, CustomRepr)])
def test_secret_spanning_the_truncation_point_is_masked(
    delivered_runs, prefix, secret, max_length, value_type
):
    with aether.run("support"):
        for offset in range(1, len(secret), 7):
            text = "," * (max_length - len(prefix) - offset) + prefix + secret + "," * 9_000
            aether.log_step("plan", output_payload=value_type(text))
    assert "Zq" not in json.dumps([step["output_payload"] for step in delivered_runs()[0]["steps"]])


def test_truncated_json_string_is_masked_by_its_keys(record_value):
    text = json.dumps({"headers": [{"name": "Authorization", "value": "Zq7Xw"}], "rows": ["row"] * 90_000})
    truncated = record_value(text)
    assert ("Zq7Xw" in truncated, truncated.endswith(f"{len(text)} characters in all")) == (False, True)
    assert truncated.count("row") > 30_000


def test_truncated_json_lines_keep_lines_after_the_first(record_value):
    assert record_value('{"password": "Zq7Xw"}\n' + '{"row": 1}\n' * 90_000).count("row") > 20_000


def test_truncation_drops_the_partial_last_word_of_a_string_or_stream(delivered_runs, monkeypatch):
    monkeypatch.setattr("aether._tracing.generators.MAX_RECORDED_YIELDS", 3)
    with aether.run("support"):
        list(aether.step(lambda: (yield from ("use", " ghp_", "Zq7Xw", "Zq7Xw" * 7)))())
        aether.log_step("plan", output_payload="," * (MAX_VALUE_CHARS - 14) + " 123-45-6789 and more")
    stream, plan = (step["output_payload"] for step in delivered_runs()[0]["steps"])
    assert (stream, "123" in plan) == (f"use {TRUNCATED} 4 items in all", False)
