"""Reads a seeded sample of recorded conversations, and joins them into a long one."""

import gzip
import json
import random
from itertools import chain
from pathlib import Path


def load_conversations(directory, count, file_stem="*"):
    """Return the `messages` of `count` lines of the files `file_stem`.jsonl.gz under `directory`."""
    paths = sorted(Path(directory).rglob(f"{file_stem}.jsonl.gz"))
    lines = [line for path in paths for line in gzip.decompress(path.read_bytes()).splitlines()]
    if not lines:
        raise SystemExit(f"error: no conversations in {file_stem}.jsonl.gz files under {directory}")
    return [json.loads(line)["messages"] for line in random.Random(0).sample(lines, min(count, len(lines)))]


def join_user_turns(conversations, turn_count):
    """Join recorded conversations into one that has `turn_count` user messages."""
    messages = [
        {name: value for name, value in message.items() if name != "usage"}
        for index, message in enumerate(chain.from_iterable(map(trim_conversation, conversations)))
        if message["role"] != "system" or index == 0
    ]
    return messages[: [*list_question_indexes(messages), None][turn_count]]


def trim_conversation(messages):
    """Remove the customer's unanswered last message."""
    return messages[:-1] if messages[-1]["role"] == "user" else messages


def list_question_indexes(messages):
    return [index for index, message in enumerate(messages) if message["role"] == "user"]
