"""Records with random times over twelve days, and their figures as plain Python computes them.

The days include 2026-03-29, on which Europe's clocks change.
"""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from functools import cache

from support.deployment import wait_until
from support.runs import make_tool_step

TENANT_ID = "ranges"
WORKFLOW_URL = f"/workflows/{TENANT_ID}/support"
FIRST_DAY = datetime(2026, 3, 22, tzinfo=UTC)
DAY_COUNT = 12
RUN_COUNT, USER_COUNT, ACTION_COUNT = 240, 40, 35
UNPRICED_MODEL = "in-house"
BLOCKED_TOOL = "delete_account"


def is_in_range(timestamp, since, until):
    return (since is None or since <= timestamp) and (until is None or timestamp < until)


@dataclass(frozen=True)
class Records:
    runs: list[dict]
    decisions: list[dict]
    flagged_run_ids: frozenset[str] = frozenset()
    """The drift detector's results, which are an input of the figures."""

    def select_runs(self, since=None, until=None, environment=None):
        return [
            run
            for run in self.runs
            if is_in_range(get_start(run), since, until) and environment in (None, run["environment"])
        ]

    def select_decisions(self, since=None, until=None):
        return [item for item in self.decisions if is_in_range(get_decision_time(item), since, until)]


def get_start(run):
    return datetime.fromisoformat(run["started_at"])


def get_decision_time(decision):
    return datetime.fromisoformat(decision["timestamp"])


def make_random_time(rng):
    """A third of the times are on a boundary: midnight in UTC, midnight in India, or a whole hour."""
    day = FIRST_DAY + timedelta(days=rng.randrange(DAY_COUNT))
    if rng.random() < 1 / 3:
        hours = rng.choice([0, 18.5, rng.randrange(24)])
        return day + timedelta(hours=hours, microseconds=rng.choice([0, -1]))
    return day + timedelta(microseconds=rng.randrange(86_400_000_000))


def _make_model_step(rng):
    model = rng.choice(["large", "large", "small", "small", UNPRICED_MODEL])
    step = {"name": "plan", "kind": "llm", "model": model}
    step |= {"input_tokens": rng.randrange(100, 900), "output_tokens": rng.randrange(10, 90)}
    return step if model == UNPRICED_MODEL else step | {"cost_usd": rng.randrange(1, 90) / 100}


def make_random_run(rng, index, started_at):
    steps = [_make_model_step(rng) for _ in range(rng.randrange(4))]
    user_index = rng.randrange(USER_COUNT + 2)
    return {
        "tenant_id": TENANT_ID,
        "workflow_id": "support",
        "run_id": f"run-{index}",
        "environment": rng.choice(["prod", "prod", "staging"]),
        "status": rng.choice(["success", "success", "success", "failed"]),
        "user_id": f"user-{user_index}" if user_index < USER_COUNT else None,
        "session_id": f"session-{user_index}",
        "started_at": started_at.isoformat(),
        "latency_ms": rng.randrange(100, 900),
        "steps": [*steps, make_tool_step(BLOCKED_TOOL if rng.random() < 0.1 else "lookup")],
    }


def _make_decision(rng, index):
    """Each action is chosen both in the workflow and outside any, so the ranking has 70 rows."""
    chosen = {"action": f"action-{index % ACTION_COUNT}"}
    return {
        "tenant_id": TENANT_ID,
        "workflow_id": "support" if index % 2 else None,
        "decision_id": f"decision-{index}",
        "name": "refund",
        "timestamp": make_random_time(rng).isoformat(),
        "chosen": chosen | ({"cost": rng.randrange(500)} if rng.random() < 0.9 else {}),
        "alternatives": [{"action": "coupon", "cost": rng.randrange(200)}],
    }


def get_score(run):
    """Each run's score `quality`, which is given when the run starts."""
    return run["latency_ms"] / 1000


@cache
def ingest_range_records(api):
    """Store the records once for each deployment. Tests must not change them."""
    rng = random.Random(20)
    start_times = sorted(make_random_time(rng) for _ in range(RUN_COUNT))
    runs = [make_random_run(rng, index, started_at) for index, started_at in enumerate(start_times)]
    decisions = [_make_decision(rng, index) for index in range(ACTION_COUNT * 6)]
    scores = [
        {key: run[key] for key in ("tenant_id", "workflow_id", "run_id")}
        | {"name": "quality", "value": get_score(run), "scored_at": run["started_at"]}
        for run in runs
    ]
    api.put(f"{WORKFLOW_URL}/guardrails/policy", {"mode": "block", "blocked_tools": [BLOCKED_TOOL]})
    assessments = api.ingest_runs(runs)
    assert not api.post("/api/ingest", {"decisions": decisions, "scores": scores})["rejected"]
    wait_until(lambda: api.execute_sql("select aether.count_stale_scores() = 0 as is_done")[0]["is_done"])
    flagged = [item for item in assessments if item["severity"] in ("medium", "high", "critical")]
    return Records(runs, decisions, frozenset(item["run_id"] for item in flagged))


def list_calls(runs):
    return [step for run in runs for step in run["steps"] if "model" in step]


def is_violating(run):
    return run["steps"][-1]["name"] == BLOCKED_TOOL


def sum_usage(calls):
    costs = [call["cost_usd"] for call in calls if "cost_usd" in call]
    return {
        "calls": len(calls),
        "unpriced_calls": len(calls) - len(costs),
        "input_tokens": sum(call["input_tokens"] for call in calls),
        "output_tokens": sum(call["output_tokens"] for call in calls),
        "cost_usd": sum(costs) if costs else None,
    }


def compute_usage(runs, by, zone=UTC):
    calls_by_key = defaultdict(list)
    for run in runs:
        for call in list_calls([run]):
            day = get_start(run).astimezone(zone).date().isoformat()
            calls_by_key[{"model": call["model"], "user": run["user_id"], "day": day}[by]].append(call)
    return {key: sum_usage(calls) for key, calls in calls_by_key.items()}


def group_by_period(runs, grain, zone=UTC):
    """Return the runs by the start of their UTC hour, or of their day in `zone`, oldest first."""
    runs_by_period = defaultdict(list)
    for run in sorted(runs, key=get_start):
        hour_start = get_start(run).replace(minute=0, second=0, microsecond=0)
        day_start = datetime.combine(get_start(run).astimezone(zone).date(), time.min, zone)
        runs_by_period[hour_start if grain == "hour" else day_start.astimezone(UTC)].append(run)
    return dict(runs_by_period)


def compute_ranking(decisions):
    """Return (decision count, potential saving or None) by (workflow_id, chosen action)."""
    counts, savings = Counter(), Counter()
    for decision in decisions:
        key = (decision["workflow_id"], decision["chosen"]["action"])
        counts[key] += 1
        if "cost" in decision["chosen"]:
            savings[key] += max(0, decision["chosen"]["cost"] - decision["alternatives"][0]["cost"])
    return {key: (count, savings.get(key)) for key, count in counts.items()}
