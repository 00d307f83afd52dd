"""Finding runs by what was said in them."""

import json
import random

import psycopg
import pytest

from aether.text_search import parse_query
from aether_ingest.ingestion import pipeline
from aether_ingest.ingestion.rows import reduce_run
from support.runs import make_run, make_tool_step
from support.spans import make_export_request, make_span, make_tool_span

SYSTEM_PROMPT = {"role": "system", "content": "Follow the handbook."}
TOOLS = [{"type": "function", "function": {"name": "lookup", "description": "Queries the warehouse."}}]


def make_chat_run(tenant, n, question, answer="Done.", **fields):
    request = {"messages": [SYSTEM_PROMPT, {"role": "user", "content": question}], "tools": TOOLS}
    step = {"name": "chat", "kind": "llm", "input_payload": request}
    step["output_payload"] = {"role": "assistant", "content": answer}
    return make_run(tenant, n, steps=[step]) | fields


@pytest.fixture
def find_runs(api, workflow_url):
    def get_run_numbers(**params):
        items = api.get(f"{workflow_url}/history", **params)["items"]
        return [int(item["run_id"].removeprefix("run-")) for item in items]

    return get_run_numbers


def test_text_matches_words_phrases_and_ids(api, tenant, workflow_url, find_runs):
    result = {"note": "first\nsecond", "nested": json.dumps({"city": "Zürich"}), "total": 12.75}
    tool_step = make_tool_step("lookup", user={"id": "raj_sanchez_7340", "email": "raj@example.com"})
    api.ingest_runs(
        [
            make_chat_run(tenant, 0, "Where is order #W2378156?", "You will get a full refund."),
            make_chat_run(tenant, 1, "Is the refund full? Raj Lee, 7340", "A full day. Get a ticket: 60RX9E"),
            make_run(tenant, 2, steps=[tool_step | {"output_payload": result}]),
            make_run(tenant, 3, input_payload="我想退款,订单1234", output_payload="返金しました ขอบคุณครับ"),
            make_chat_run(tenant, 4, "My key is sk-proj-abcdefghijklmnopqrstuvwxyz123456, it's (a|b):* \\"),
        ]
    )
    expected = {
        "refund": [1, 0],
        "REFUND where": [0],
        '"full refund"': [0],
        "“refund full”": [1],
        "refun": [],
        '"get a full"': [0],
        '"w2378156 you"': [],
        "#W2378156": [0],
        "w2378156": [0],
        "60rx9e": [1],
        "raj_sanchez_7340": [2],
        "raj_lee_7340": [1],
        "raj@example.com": [2],
        "12.75": [2],
        "second": [2],
        "zurich": [2],
        "退款": [3],
        "款": [3],
        "款退": [],
        "#1234": [3],
        "返金": [3],
        "ขอบคุณ": [3],
        "handbook": [],
        "warehouse": [],
        "abcdefghijklmnopqrstuvwxyz123456": [],
        "it's (a|b):*": [4],
        "'; --": [],
        "%": [],
        "refund & !where": [0],
        " ": [4, 3, 2, 1, 0],
    }
    assert {query: find_runs(text=query) for query in expected} == expected
    sql = "select run_id from aether_search(%s, 'support', %s)"
    for query in expected.keys() - {" "}:
        run_ids = [row["run_id"] for row in api.execute_sql(sql, tenant, query)]
        assert run_ids == [f"run-{n}" for n in expected[query]], query
        for item in api.get(f"{workflow_url}/history", text=query)["items"]:
            assert item["snippet"]["matches"], query


def test_items_have_previews_and_a_snippet(api, tenant, workflow_url):
    answer = (
        "🦆 The order is late. " + "Filler text. " * 50 + "A <b>Refund</b> for\norder 1234. " + "End. " * 50
    )
    api.ingest_runs([make_chat_run(tenant, 0, "Where is my\norder?", answer)])
    [item] = api.get(f"{workflow_url}/history", text="refund order 1234")["items"]
    text = item["snippet"]["text"]
    assert [text[start:end] for start, end in item["snippet"]["matches"]] == ["Refund", "order", "1234"]
    assert "A <b>Refund</b> for order 1234." in text
    assert text[0] == text[-1] == "…"
    assert item["input_preview"] == "Where is my order?"
    assert item["output_preview"].startswith("🦆 The order is late.")
    assert api.get(f"{workflow_url}/history")["items"][0]["snippet"] is None


def test_a_full_page_takes_no_snippet_from_the_system_prompt(api, tenant, workflow_url):
    questions = [f"Is the {'Handbook' if n % 2 else 'Händbook'} in stock, number {n}?" for n in range(15)]
    padding = " Please reply." * 10
    api.ingest_runs([make_chat_run(tenant, n, question + padding) for n, question in enumerate(questions)])
    items = api.get(f"{workflow_url}/history", text="handbook", limit=12)["items"]
    assert [item["snippet"]["text"] for item in items] == [text + padding for text in questions[:2:-1]]


def test_text_combines_with_filters_and_paging(api, tenant, workflow_url, find_runs):
    """More than 1,000 runs match the filter `status`, so it is checked for each candidate."""
    runs = [make_run(tenant, n, steps=[], input_payload="hello") for n in range(1010)]
    for n in (3, 500, 1009):
        runs[n] |= {"input_payload": "a refund", "user_id": f"user{n}"}
    runs[500]["status"] = "failed"
    runs[7]["error"] = "refund service is down"
    api.ingest_runs(runs)
    api.run_jobs()
    assert find_runs(text="refund", status="success") == [1009, 3]
    assert find_runs(text="refund", status="failed") == [500]
    assert find_runs(text="refund", verdict="block") == []
    assert find_runs(text="refund", search="user3") == [3]
    assert find_runs(text="refund", since=runs[4]["started_at"], until=runs[1009]["started_at"]) == [500]
    assert find_runs(q="user50") == [500]
    assert find_runs(q="refund", status="success") == [1009, 7, 3]
    assert find_runs(q="refund", text="hello") == [7]
    assert find_runs(q="?") == []
    for name, remaining in (("text", [3]), ("q", [7, 3])):
        cursor = api.get(f"{workflow_url}/history", limit=2, **{name: "refund"})["next"]
        assert find_runs(cursor=cursor, **{name: "refund"}) == remaining
        assert api.get(f"{workflow_url}/history/totals", **{name: "refund"})["runs"] == 2 + len(remaining)


def test_the_end_of_a_long_conversation_is_found(api, tenant, find_runs):
    api.ingest_runs([make_chat_run(tenant, 0, " ".join(f"w{n}" for n in range(60_000)))])
    assert find_runs(text='w0 "w59998 w59999"') == [0]
    assert find_runs(text='"w59999 w59998"') == find_runs(text="w60000") == []


def test_each_attempt_is_found_until_the_run_is_deleted(api, tenant, workflow_url, find_runs):
    api.ingest_runs([make_chat_run(tenant, 0, "first try")])
    api.ingest_runs([make_chat_run(tenant, 1, "second try", run_id="run-0")])
    items = api.get(f"{workflow_url}/history", text="try")["items"]
    assert [item["snippet"]["text"] for item in items] == ["second try", "first try"]
    api.admin.delete(f"{workflow_url}/runs/run-0").raise_for_status()
    assert find_runs(text="try") == []
    assert not api.execute_sql("select from aether.run_texts where input_preview ~ ' try$'")


def make_turn_runs(tenant, turn_count):
    runs, history = [], [SYSTEM_PROMPT]
    for n in range(turn_count):
        history = [*history, {"role": "user", "content": f"question{n} about item{n}"}]
        run = make_chat_run(tenant, n, "", f"answer{n}", session_id="session")
        run["steps"][0]["input_payload"]["messages"] = history
        history = [*history, run["steps"][0]["output_payload"]]
        runs.append(run)
    return runs


@pytest.mark.parametrize("newer_run_count", [0, 110], ids=["scan", "word_index"])
def test_each_turn_is_indexed_once_until_its_last_run_is_deleted(
    api, tenant, workflow_url, find_runs, newer_run_count
):
    def count_segments():
        sql = "select from aether.text_segments join aether.workflows as w on w.id = workflow"
        return len(api.execute_sql(f"{sql} where tenant_id = %s", tenant))

    runs = make_turn_runs(tenant, 5)
    api.ingest_runs([runs[2], runs[0]])
    api.ingest_runs([runs[1], *runs[3:]])
    assert count_segments() == 5
    api.ingest_runs([make_chat_run(tenant, 10 + n, "about") for n in range(newer_run_count + 1)])
    assert find_runs(text='about answer0 "about item3"') == [4, 3]
    assert find_runs(text='"about item0"') == [4, 3, 2, 1, 0]
    assert find_runs(text='"item0 about"') == find_runs(text="answer0 done") == []
    for n in (0, 4):
        api.admin.delete(f"{workflow_url}/runs/run-{n}").raise_for_status()
    assert find_runs(text="question0 answer2") == [3, 2]
    assert find_runs(text="question4") == []
    assert count_segments() == 5
    for n in (1, 2, 3):
        api.admin.delete(f"{workflow_url}/runs/run-{n}").raise_for_status()
    assert count_segments() == 1


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_segment_that_ingest_is_using_is_deleted_only_if_ingest_rolls_back(
    api, tenant, workflow_url, find_runs, is_committed
):
    first_run, second_run = make_turn_runs(tenant, 2)
    api.ingest_runs([first_run])
    [segment] = api.execute_sql("select max(id) as id from aether.text_segments")
    with psycopg.connect(api.database_url) as sender:
        rows = pipeline.encode_rows([reduce_run(second_run)])
        sender.execute("select public.aether_call('store_runs', %s)", [rows.decode()])
        api.admin.delete(f"{workflow_url}/runs/run-0").raise_for_status()
        if not is_committed:
            sender.rollback()
    while api.execute_sql("select from aether.released_blocks"):
        api.execute_sql("select aether.prune_released_blocks()")
    assert find_runs(text="question0") == ([1] if is_committed else [])
    assert (
        len(api.execute_sql("select from aether.text_segments where id = %s", segment["id"])) == is_committed
    )


def test_a_trace_is_found_by_the_text_of_a_late_span(api, tenant, workflow_url):
    early_spans = [make_span(1), make_tool_span(2, 1, "lookup", '{"code": "60RX9E"}')]
    late_spans = [make_tool_span(3, 1, "refund", '{"order": 1234}', start=60)]
    with api.create_role_client("agent", tenant) as agent:
        for spans, query in ((early_spans, "60RX9E"), (late_spans, "60RX9E 1234")):
            assert api.get(f"{workflow_url}/history", text=query)["items"] == []
            body = make_export_request(*spans).SerializeToString()
            agent.post("/v1/traces", content=body, headers={"content-type": "application/x-protobuf"})
            api.execute_sql("update aether.traces set due_at = now() where tenant_id = %s", tenant)
            api.run_jobs()
            assert len(api.get(f"{workflow_url}/history", text=query)["items"]) == 1


def test_search_finds_words_inside_unsegmented_errors(api, tenant, find_runs):
    errors = ["连接Redis服务超时", "接続がタイムアウトしました", "فشل الاتصال بالخادم", "หมดเวลาเชื่อมต่อ"]
    api.ingest_runs([make_run(tenant, n, error=error) for n, error in enumerate(errors)])
    expected = {"超时": [0], "Redis": [0], "时": [0], "接": [1, 0], "タイムアウト": [1], "الاتصال": [2]}
    expected |= {"เชื่อม": [3], "时超": [], "连接redis": [0]}
    assert {query: find_runs(search=query) for query in expected} == expected


def test_python_and_sql_parse_a_query_identically(api):
    rng = random.Random(0)
    characters = 'aZ09 "“”「」_#.\\[`{\n\u00a0\u3000\uff0c\u0301\u200d\ufe0f\u2019\uff21'
    characters += "ÉßẞÆİΣςЙёאַ超ガｶﾞー한คืำ🦆☎½²ﬁ≠€"
    queries = ["".join(rng.choices(characters, k=rng.randrange(15))) for _ in range(1000)]
    sql = "select query, aether.parse_text_query(query) as phrases from unnest(%s::text[]) as query"
    for row in api.execute_sql(sql, queries):
        actual = {tuple(word.encode() for word in phrase) for phrase in row["phrases"]}
        assert actual == set(parse_query(row["query"])), row["query"]
