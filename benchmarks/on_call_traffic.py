"""Generates weeks of support traffic from recorded conversations and arrival counts, with incidents in it."""

import csv
import gzip
import json
import random
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from conversation_files import load_conversations
from on_call_incidents import INCIDENTS, REFUND_CHECK, build_tool_step, inject_refusal

TENANT = "benchmark"
RUNS_PER_WEEK = 2_500
HOURS_PER_WEEK = 168
DAY_HOURS = range(7, 22)
INCIDENT_START_HOUR = 12
MIN_RECOVERY_HOURS = 16
MAX_TEXT_LENGTH = 300
REFUND_TOOLS = ("return_delivered_order_items", "cancel_pending_order")
MODEL_FILE = "gpt-4.1-2025-04-14"


@dataclass(frozen=True)
class Record:
    sent_at: datetime
    list_name: str  # "runs" or "scores"
    body: dict
    fault: str | None  # the name of the incident that it shows


def _shorten_result(text):
    """Keep the scalar fields of a JSON object, so that a result is small and has its usual shape."""
    with suppress(ValueError):
        if isinstance(result := json.loads(text), dict):
            return {key: value for key, value in result.items() if not isinstance(value, dict | list)}
    return text[:MAX_TEXT_LENGTH]


def _convert_to_steps(messages):
    functions = {call["id"]: call["function"] for m in messages for call in m.get("tool_calls") or ()}
    for message in messages:
        if message["role"] == "assistant":
            usage = message.get("usage") or {}
            yield {
                "name": "chat",
                "kind": "llm",
                "model": "gpt-4.1",
                "input_tokens": usage.get("prompt_tokens", 0),
                "output_tokens": usage.get("completion_tokens", 0),
                "output_payload": (message["content"] or "")[:MAX_TEXT_LENGTH] or None,
                "latency_ms": 250 + 3 * usage.get("completion_tokens", 0),
            }
        elif message["role"] == "tool":
            function = functions[message["tool_call_id"]]
            arguments = json.loads(function["arguments"])
            if function["name"] in REFUND_TOOLS:
                yield build_tool_step(REFUND_CHECK, {"order_id": arguments["order_id"]}, {"eligible": True})
            yield build_tool_step(function["name"], arguments, _shorten_result(message["content"]))


def _load_templates(directory):
    templates = []
    for messages in load_conversations(directory, 1_000, MODEL_FILE):
        steps = list(_convert_to_steps(messages))
        request = next(message["content"] for message in messages if message["role"] == "user")
        templates.append(
            {"input_payload": request, "output_payload": steps[-1]["output_payload"], "steps": steps}
        )
    return templates


def _load_hourly_rates(directory):
    """Return the mean number of runs in each hour of the week, scaled to RUNS_PER_WEEK."""
    counts = [0] * HOURS_PER_WEEK
    with gzip.open(next(Path(directory).glob("*.csv.gz")), "rt") as lines:
        for row in csv.DictReader(lines):
            if (hour := int(row["minute"]) // 60) < 8 * HOURS_PER_WEEK:
                counts[hour % HOURS_PER_WEEK] += int(row["chatgpt_conversation"])
    return [count * RUNS_PER_WEEK / sum(counts) for count in counts]


def _schedule_incidents(names, first_day, rng):
    """Return the incident of each affected hour, and the length of the stream in days."""
    names_by_hour, day = {}, first_day
    for name in rng.sample(names, len(names)):
        start_hour = 24 * day + INCIDENT_START_HOUR
        names_by_hour |= dict.fromkeys(range(start_hour, start_hour + INCIDENTS[name].hours), name)
        day += -(-(INCIDENTS[name].hours + MIN_RECOVERY_HOURS) // 24)
    return names_by_hour, day + bool(names)


class TrafficSource:
    """Retail support. At night the conversations are mostly short ones, and the model answers faster."""

    def __init__(self, conversations_directory, arrivals_directory):
        self.day_templates = _load_templates(Path(conversations_directory) / "retail")
        by_length = sorted(self.day_templates, key=lambda template: len(template["steps"]))
        self.night_templates = by_length + 6 * by_length[: len(by_length) // 3]
        self.new_topic_templates = _load_templates(Path(conversations_directory) / "airline")
        self.hourly_rates = _load_hourly_rates(arrivals_directory)

    def generate_records(self, seed, unchanged_days, incident_names):
        """Return the runs and scores of the workflow `support-SEED`, in the order in which they are sent."""
        rng = random.Random(seed)
        names_by_hour, day_count = _schedule_incidents(incident_names, unchanged_days, rng)
        midnight = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        start_time, records = midnight - timedelta(days=day_count + 1), []
        for hour in range(24 * day_count):
            rate, name = self.hourly_rates[(hour + 24 * seed) % HOURS_PER_WEEK], names_by_hour.get(hour)
            offset = 0
            while rate and (offset := offset + rng.expovariate(rate)) < 1:
                started_at = start_time + timedelta(hours=hour + offset)
                key = {"tenant_id": TENANT, "workflow_id": f"support-{seed}", "run_id": f"run-{len(records)}"}
                records.append(self._generate_run(key, started_at, name, rng))
                if rng.random() < 0.5:
                    records.append(_generate_score(key, started_at, name, rng))
                name = None if name == "exfiltration" else name
        return sorted(records, key=lambda record: record.sent_at)

    def _generate_run(self, key, started_at, incident_name, rng):
        is_day = started_at.hour in DAY_HOURS
        templates = self.day_templates if is_day else self.night_templates
        has_fault = incident_name == "topic" and rng.random() < 0.3
        template = rng.choice(self.new_topic_templates if has_fault else templates)
        scale = rng.lognormvariate(0, 0.2) * (1 if is_day else 0.75)
        steps = [step | {"latency_ms": round(step["latency_ms"] * scale)} for step in template["steps"]]
        run = (
            template | key | {"workflow_version": "v1", "started_at": started_at.isoformat(), "steps": steps}
        )
        inject_refusal(run, rng, rate=0.01)
        if incident_name and (inject := INCIDENTS[incident_name].inject):
            has_fault = inject(run, rng)
        run["latency_ms"] = sum(step["latency_ms"] for step in run["steps"])
        return Record(started_at, "runs", run, incident_name if has_fault else None)


def _generate_score(key, started_at, incident_name, rng):
    is_incident = incident_name == "thumbs"
    is_negative = rng.random() < (0.6 if is_incident else 0.1)
    sent_at = started_at + timedelta(hours=rng.uniform(0.5, 6))
    score = key | {"name": "thumbs_up", "value": not is_negative}
    return Record(sent_at, "scores", score, "thumbs" if is_incident and is_negative else None)
