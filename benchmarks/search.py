"""Measures text search through the API, snippets included. A missed target gives exit status 1.

    python benchmarks/search.py DIRECTORY [--count 100000]

DIRECTORY has .jsonl.gz files whose lines have `messages` in the OpenAI chat format. A sample of them is
ingested, and the rows are then copied in bulk. Each copy has its own ticket id and customer id, and its own
text index, and shares its template's stored messages.
"""

import argparse
import json
import random
import re
import sys
from dataclasses import replace
from datetime import UTC, datetime
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import conversation_runs
import psycopg
import servers
from conversation_files import load_conversations
from psycopg import sql
from report import get_p95, missed_targets, report_metric, time_calls_ms

from aether.normalization.messages import build_transcript
from aether.wire.run import Run
from aether_ingest.extraction.text_index import build_text_index
from aether_stack.database import postgres

TEMPLATE_COUNT = 400
TARGET_P95_MS = 150
HISTORY_PATH = "/workflows/benchmark/support/history"
PLACEHOLDER = "COPYNUMBER"
FIRST_START = datetime(2026, 1, 1, tzinfo=UTC)
COPY_RUNS_SQL = """
with templates as materialized (
    select *, body::text as body_text, substring(run_id from 10)::integer as template_number from aether.runs
)
insert into aether.runs ({columns}) select {values}
from generate_series(0, {count} - 1) as n inner join templates on template_number = n % {template_count}
"""


def build_templates(conversations):
    tools = conversation_runs.infer_tool_definitions(conversations)
    arguments = {"ticket": f"#T{PLACEHOLDER}", "customer": f"raj_sanchez_{PLACEHOLDER}"}
    ticket_step = {"name": "open_ticket", "kind": "tool", "input_payload": arguments, "output_payload": "ok"}
    templates = []
    for number, messages in enumerate(conversations):
        run = conversation_runs.build_run(number, messages, tools, conversation_runs.build_openai_call)
        templates.append(run | {"run_id": f"template-{number}", "steps": [*run["steps"], ticket_step]})
    return templates


def replace_placeholder(message, number):
    if not any(call.name == "open_ticket" for call in message.tool_calls):
        return message
    [call] = message.tool_calls
    arguments = {name: value.replace(PLACEHOLDER, str(number)) for name, value in call.arguments.items()}
    return replace(message, tool_calls=(replace(call, arguments=arguments),))


def copy_runs(connection, template_count, count):
    overrides = {
        "run_id": "'copy-' || n",
        "started_at": f"timestamptz '{FIRST_START}' + n * interval '1 minute'",
        "body": f"replace(body_text, '{PLACEHOLDER}', n::text)::json",
    }
    columns = [column.name for column in connection.execute("select * from aether.runs limit 0").description]
    connection.execute(
        sql.SQL(COPY_RUNS_SQL).format(
            columns=sql.SQL(", ".join(columns)),
            values=sql.SQL(", ".join(overrides.get(name, name) for name in columns)),
            count=count,
            template_count=template_count,
        )
    )


def copy_text_indexes(connection, workflow, templates, count):
    transcripts = [build_transcript(Run.model_validate(run)) for run in templates]

    def build_parameters(n):
        transcript = transcripts[n % len(transcripts)]
        index = build_text_index([replace_placeholder(message, n) for message in transcript])
        return workflow, f"copy-{n}", json.dumps(index)

    command = "select aether.replace_run_text(%s, %s, %s::jsonb)"
    for numbers in batched(range(count), 1000, strict=False):
        connection.cursor().executemany(command, map(build_parameters, numbers))


def load_database(server, templates, count):
    for run in templates:
        server.send_request("POST", "/api/ingest", json={"runs": [run]})
    with psycopg.connect(server.database_url, autocommit=True) as connection:
        [workflow] = connection.execute("select workflow from aether.runs limit 1").fetchone()
        # Only deletion reads this index, and the copies would all update the same entries.
        connection.execute("drop index aether.runs_by_block")
        copy_runs(connection, len(templates), count)
        copy_text_indexes(connection, workflow, templates, count)
        connection.execute("vacuum analyze")
        connection.execute("checkpoint")
        [size] = connection.execute(
            "select pg_total_relation_size('aether.run_texts')"
            " + pg_total_relation_size('aether.text_segments')"
        ).fetchone()
    report_metric("index and previews for each conversation", size / (count + len(templates)) / 1000, "kB")


def build_queries(conversations, count):
    rng = random.Random(0)
    order_ids = sorted(set(re.findall(r"#W\d{7}", json.dumps(conversations)))) or ["1234"]
    return {
        "rare id": [f"#T{rng.randrange(count)}" for _ in range(20)],
        "rare id of several words": [f"raj_sanchez_{rng.randrange(count)}" for _ in range(20)],
        "order id, in every copy of a conversation": rng.choices(order_ids, k=20),
        "common words": ["order", "refund", "please confirm", "cancel order", "address", "thank you"],
        "common phrase": ['"thank you"', '"would you like to"', '"gift card"', '"please confirm"'],
        "absent phrase of common words": ['"order the please"', '"you the"', '"your to"', '"id my order"'],
        "absent phrase of common pairs": ['"would you for your order"', '"let me know if you for"'],
        "rare id and common word": [f"order #T{rng.randrange(count)}" for _ in range(20)],
        "no match": [f"absent{n}" for n in range(20)],
    }


def measure_search(cluster_url, directory, count):
    conversations = load_conversations(directory, min(count, TEMPLATE_COUNT))
    with servers.start_function(servers.create_database(cluster_url)) as server:
        load_database(server, build_templates(conversations), count)
        for name, queries in build_queries(conversations, count).items():

            def send_query(n, queries=queries):
                server.send_request("GET", HISTORY_PATH, params={"text": queries[n % len(queries)]})

            report_metric(f"p95, {name}", get_p95(time_calls_ms(send_query, 40)), "ms", at_most=TARGET_P95_MS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--count", type=int, default=100_000, help="conversations (default: 100000)")
    args = parser.parse_args()
    with TemporaryDirectory() as data_directory, postgres.run_embedded_postgres(Path(data_directory)) as url:
        measure_search(url, args.directory, args.count)
    sys.exit(bool(missed_targets))
