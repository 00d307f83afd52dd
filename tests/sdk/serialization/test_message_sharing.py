import asyncio
import copy
import gc
import json
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, Field

import aether
from aether._serialization import redaction
from aether._sharing import shared_form
from aether._tracing.decisions import get_local_steps
from aether.masking import mask_json
from aether.normalization.sharing.references import is_shared_run

SYSTEM_PROMPT = "You are a retail agent, and you follow the policy. " * 10
API_KEY = "sk-proj-" + "aB3dE6gH9jK2mN5pQ8sT1vW4"


class ModelMessage(BaseModel):
    role: str
    content: object
    hidden: str = Field("never recorded", repr=False)


@dataclass
class DataclassMessage:
    role: str
    content: object


def make_message(index, content=None):
    return {
        "role": ("user", "assistant")[index % 2],
        "content": content or f"turn {index} of the conversation.",
    }


def make_history(length):
    return [make_message(index) for index in range(length)]


def list_inputs(run):
    return [step.get("input_payload") for step in run["steps"]]


def list_sent_runs(endpoint):
    assert aether.flush(60) == 0
    return [json.dumps(run) for batch in endpoint.batches for run in batch.get("runs", [])]


# Each converts a history to what is logged, and to what is expected if that differs.
FORMS = {
    "list": (list, None),
    "request": (lambda history: {"system": SYSTEM_PROMPT, "messages": history, "n": 1}, None),
    "nested": (lambda history: {"request": {"batch": [history]}}, None),
    "json text": (json.dumps, None),
    "json request": (lambda history: json.dumps({"messages": history, "tools": [{"a": 1}]}, indent=1), None),
    "pydantic": (lambda history: [ModelMessage(**message) for message in history], list),
    "dataclass": (lambda history: tuple(DataclassMessage(**message) for message in history), list),
    "pairs": (
        lambda history: [tuple(message.values()) for message in history],
        lambda history: [list(message.values()) for message in history],
    ),
}


@pytest.mark.parametrize(("convert", "convert_expected"), FORMS.values(), ids=FORMS)
def test_each_message_is_sent_once(endpoint, convert, convert_expected):
    history = make_history(20)
    with aether.run("support", "acme") as run:
        for length in range(2, 20, 2):
            with aether.step(
                "chat", "llm", prompt_text=SYSTEM_PROMPT, input_payload=convert(history[:length])
            ) as step:
                pass
        expected = [(convert_expected or convert)(history[:length]) for length in range(2, 20, 2)]
        assert list_inputs({"steps": run.get_steps()}) == expected
    [sent] = list_sent_runs(endpoint)
    assert [sent.count(text) for text in (SYSTEM_PROMPT, "turn 0 ", "turn 9 ", "never recorded")] == [
        1,
        1,
        1,
        0,
    ]
    assert list_inputs(endpoint.list_records()[0]) == expected
    assert (step.get("input_payload"), step.get("prompt_text")) == (expected[-1], SYSTEM_PROMPT)


@pytest.mark.parametrize("result_form", ["openai", "anthropic"])
def test_reply_and_tool_result_are_sent_once(endpoint, result_form):
    result, history = "order 17 has shipped; " * 40, make_history(1)
    content = result if result_form == "openai" else [{"type": "tool_result", "content": result}]
    chat = aether.step(lambda messages: make_message(len(messages)))
    with aether.run("support", "acme"):
        history.append(chat(history))
        aether.log_step("get_order", "tool", output_payload=result)
        chat([*history, {"role": "tool", "content": content}])
    [sent] = list_sent_runs(endpoint)
    assert (sent.count(result), sent.count("turn 1 ")) == (1, 1)
    assert [step["output_payload"] for step in endpoint.list_records()[0]["steps"][:2]] == [
        history[1],
        result,
    ]


def edit_randomly(rng, history):
    index = rng.choice((-1, -1, -3, rng.randrange(len(history)))) % len(history)
    message = history[index]
    match rng.randrange(10):
        case 0:
            message.setdefault("data", [{}])[0]["value"] = rng.choice((1, True, 1.0, 0, False, 0.0, -0.0))
        case 1:
            message["role"] = message.pop("role", "user")
        case 2:
            message["content"] = rng.choice(("yes", "no", None))
        case 3:
            history.insert(index, copy.deepcopy(rng.choice(history)))
        case 4 if len(history) > 2:
            del history[rng.choice((1, index or 1))]
        case 5:
            history.append({})
        case 6:
            history.append(make_message(0, "yes"))
        case _:
            history.append(make_message(rng.randrange(1000)))


@pytest.mark.parametrize("convert", [list, json.dumps], ids=["list", "json text"])
def test_lists_edited_in_place_are_recorded_as_they_were(delivered_runs, convert):
    expected = []
    for seed in range(15):
        rng, histories = random.Random(seed), [make_history(3), make_history(3)]
        with aether.run("support", "acme"):
            for _ in range(60):
                edit_randomly(rng, history := rng.choice(histories))
                aether.log_step("chat", "llm", input_payload=convert(history))
                expected.append(json.dumps(convert(history)))
    # Compared as text, which distinguishes 1, 1.0 and True and the order of keys.
    assert [json.dumps(payload) for run in delivered_runs() for payload in list_inputs(run)] == expected


@pytest.mark.parametrize("message_class", [ModelMessage, DataclassMessage])
def test_objects_edited_in_place_are_recorded_as_they_were(delivered_runs, message_class):
    history = [message_class(role="user", content=[1]), make_message(1)]
    with aether.run("support", "acme"):
        for value in (1, True, 1.0, iter("never consumed")):
            history[0].content[0] = value
            aether.log_step("chat", "llm", input_payload=history)
    contents = [json.dumps(payload[0]["content"]) for payload in list_inputs(delivered_runs()[0])]
    assert contents == ["[1]", "[true]", "[1.0]", '["[uncaptured] str_ascii_iterator"]']
    assert next(value) == "n"


@pytest.mark.parametrize("convert", [list, json.dumps], ids=["list", "json text"])
def test_size_is_linear_and_long_conversation_is_whole(endpoint, convert):
    for turn_count in (15, 150):
        history = []
        with aether.run("support", "acme"):
            for index in range(turn_count):
                history += [make_message(0, "yes"), make_message(1, f"answer {index:03} " * 180)]
                reply = make_message(1, f"a reply {index:03} that the history does not keep")
                aether.log_step("chat", "llm", input_payload=convert(history), output_payload=reply)
    short_run, long_run = list_sent_runs(endpoint)
    assert len(long_run) < 11 * len(short_run)
    assert list_inputs(endpoint.list_records()[1])[-1] == convert(history)


def test_earlier_steps_keep_their_last_messages_past_the_expansion_limit(delivered_runs, monkeypatch):
    monkeypatch.setattr(shared_form, "_MAX_EXPANDED_BYTES", 100_000)
    history = make_history(100)
    with aether.run("support", "acme"):
        for length in range(1, 101):
            aether.log_step("chat", "llm", input_payload=history[:length])
    payloads = list_inputs(delivered_runs()[0])
    notice, *kept = payloads[49]
    assert (notice, kept) == (f"[truncated] {50 - len(kept)} earlier messages", history[50 - len(kept) : 50])
    assert payloads[-1] == history
    assert len(json.dumps(payloads, separators=(",", ":"))) < 105_000


def test_oversized_run_truncates_its_longest_messages(delivered_runs, monkeypatch):
    monkeypatch.setattr(redaction, "_MAX_REQUEST_BYTES", 20_000)
    history = [make_message(0, random.Random(0).randbytes(30_000).hex(" ")), make_message(1)]
    with aether.run("support", "acme"):
        aether.log_step("chat", "llm", input_payload=history[:1])
        aether.log_step("chat", "llm", input_payload=history)
    first_message, second_message = list_inputs(delivered_runs()[0])[1]
    assert first_message["content"].endswith("[truncated] 89999 characters in all")
    assert second_message == history[1]


SECRET_PAYLOADS = [
    [
        make_message(0, f"my key is {API_KEY}"),
        make_message(1) | {"guardrail_policy": {"password": "hunter22"}},
    ],
    json.dumps(
        [make_message(0, "hello " * 20) | {"password": "hunter22"}, make_message(1, "token=a1b2c3d4")]
    ),
    {"system": f"{SYSTEM_PROMPT} {API_KEY}", "messages": make_history(2)},
    {"credentials": make_history(2), "deep": {"secret": {"messages": make_history(2)}}},
    {"name": "password", "value": make_history(2)},
    {"kind": "Secret", "data": make_history(2)},
    ["authorization", make_history(2)],
    [make_message(0), "X-Api-Key", make_message(1)],
    [["user", "hello"], ["password", "hunter22"]],
    [make_message(0, "data:image/png;base64," + "QUJD" * 3_000), make_message(1, float("nan"))],
    [make_message(0, "a\ud800b")],
]


def redact_history(value):
    if isinstance(value, list) and len(value) == 2:
        raise ValueError
    return json.loads(json.dumps(value).replace("turn", "TURN"))


@pytest.mark.parametrize("content", ["full", "shapes"])
@pytest.mark.parametrize("user_mask", [None, redact_history])
def test_redaction_equals_that_of_unshared_fields(delivered_runs, monkeypatch, content, user_mask):
    monkeypatch.setenv("AETHER_MONITORING_CONTENT", content)
    aether.set_mask(user_mask)
    result = f"{SYSTEM_PROMPT} password=hunter22"
    payloads = [*SECRET_PAYLOADS * 2, make_history(3), make_message(3), result, [make_message(0, result)] * 3]
    steps = [{"name": "chat", "input_payload": payload, "output_payload": payload} for payload in payloads]
    with aether.run("support", "acme"):
        for fields in steps:
            aether.log_step(**fields)
    expected = [
        json.loads(mask_json(redaction.encode_redacted_fields(fields, content == "shapes")))
        for fields in steps
    ]
    recorded_steps = delivered_runs()[0]["steps"]
    assert [
        {name: step[name] for name in step.keys() - {"step_id", "started_at"}} for step in recorded_steps
    ] == expected


def test_threads_and_tasks_record_their_own_conversations(delivered_runs):
    def make_conversation(name):
        return [
            make_message(0, SYSTEM_PROMPT),
            *(make_message(index, f"{name} {index}") for index in range(40)),
        ]

    def log_conversation(name):
        for length in range(1, 42):
            aether.log_step(name, "llm", input_payload=make_conversation(name)[:length])

    async def log_in_tasks():
        await asyncio.gather(*(asyncio.to_thread(log_conversation, name) for name in "efgh"))

    with aether.run("support", "acme"), ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(log_conversation, name) for name in "abcd"]
        asyncio.run(log_in_tasks())
        assert [future.result() for future in futures] == [None] * 4
    steps = delivered_runs()[0]["steps"]
    for name in "abcdefgh":
        expected = [make_conversation(name)[:length] for length in range(1, 42)]
        assert [step["input_payload"] for step in steps if step["name"] == name] == expected


def test_closed_run_releases_its_messages_and_keeps_its_fields(endpoint):
    history = make_history(4)
    with aether.run("support", "acme", input_payload=history[:2], metadata={"history": history}) as run:
        aether.log_step("chat", "llm", input_payload=history)
        table = weakref.ref(run.message_table)
    gc.collect()
    assert (table(), run.get("input_payload")) == (None, history[:2])
    assert aether.flush(60) == 0
    assert endpoint.list_records()[0]["metadata"] == {"history": history}


def test_run_without_repeats_is_sent_in_the_full_form(endpoint):
    with aether.run("support", "acme"):
        aether.log_step("chat", "llm", input_payload=make_history(3), output_payload=make_message(3))
    [sent] = map(json.loads, list_sent_runs(endpoint))
    assert not is_shared_run(sent)
    assert list_inputs(sent) == [make_history(3)]


def test_replay_reads_full_payloads_after_the_run_has_closed(endpoint):
    with aether.run("support", "acme"):
        aether.log_step("chat", "llm", input_payload=make_history(3))
        decision = aether.record_decision(name="route", chosen="refund")
    assert get_local_steps(decision.decision_id)[0]["input_payload"] == make_history(3)


def test_shared_run_with_an_invalid_field_is_repaired_and_stored(stored_run, tenant):
    history = make_history(4)
    with aether.run("support", tenant) as run:
        aether.log_step("chat", "chain", input_payload=history[:2])
        aether.log_step("chat", "llm", input_payload=history)
    stored = stored_run(run)
    assert list_inputs(stored) == [history[:2], history]
    assert stored["metadata"]["refused_fields"] == {"steps[0].kind": "chain"}
