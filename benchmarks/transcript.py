"""Measures the time from navigation until a long transcript is painted, as one run and as a session.

python benchmarks/transcript.py CONVERSATIONS_DIRECTORY [--turns 200]
"""

import argparse
import os
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path
from statistics import median

import servers
from browser import open_dashboard
from conversation_files import join_user_turns, list_question_indexes, load_conversations
from report import missed_targets, report_metric, time_calls_ms

import aether
from aether_stack.database import postgres

WORKFLOW_ID = "transcript"


def record_run(messages, start_index, **fields):
    with aether.run(WORKFLOW_ID, "bench", **fields):
        for index, message in enumerate(messages[start_index:], start_index):
            if message["role"] == "assistant":
                aether.log_step(
                    "chat", "llm", input_payload={"messages": messages[:index]}, output_payload=message
                )


def record_conversation(messages):
    record_run(messages, 0, run_id="whole")
    start_time = datetime.now(UTC) - timedelta(days=1)
    for start_index, end_index in pairwise([*list_question_indexes(messages), len(messages)]):
        started_at = start_time + timedelta(seconds=start_index)
        record_run(messages[:end_index], start_index, session_id="chat", started_at=started_at)
    if aether.flush(300):
        raise SystemExit("error: some runs were not delivered")


def measure_transcripts(cluster_url, messages, repetitions):
    turn_count = len(list_question_indexes(messages))
    views = {"one run": "run&run_id=whole", "one run per turn": "session&session_id=chat"}
    with servers.start_stack(servers.create_database(cluster_url)) as server:
        os.environ.update(server.sdk_environment)
        record_conversation(messages)
        server.wait_until_assessed()
        transcript = server.send_request(
            "GET", f"/workflows/bench/{WORKFLOW_ID}/runs/whole/transcript"
        ).json()
        if len(transcript) != len(messages):
            raise SystemExit(f"error: the transcript has {len(transcript)} of {len(messages)} messages")
        with open_dashboard(server.url, servers.ADMIN_CREDENTIALS, WORKFLOW_ID) as render_view:
            for label, view in views.items():
                timings = time_calls_ms(lambda _, view=view: render_view(view), repetitions)
                name = f"Opening {turn_count} turns ({len(messages)} messages), {label}, median"
                report_metric(name, median(timings), "ms", at_most=1000)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="a directory of .jsonl.gz files of conversations")
    parser.add_argument("--turns", type=int, default=200, help="the number of user messages")
    parser.add_argument("--repetitions", type=int, default=9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, postgres.run_embedded_postgres(Path(directory)) as url:
        os.environ["AETHER_DATA_DIR"] = directory
        messages = join_user_turns(load_conversations(args.directory, args.turns), args.turns)
        measure_transcripts(url, messages, args.repetitions)
    sys.exit(bool(missed_targets))
