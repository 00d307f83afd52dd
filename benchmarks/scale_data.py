"""Generates the scale benchmark's data: runs in 100 workflows, one of which contains half of them.

One run in five has a decision, one in four a score, and one in a thousand an approval request.
"""

import json
import random
from datetime import UTC, datetime, time, timedelta
from itertools import chain

import throughput
from standard_run import make_standard_run

WORKFLOW_PATH = "/workflows/bench/w0"
RUNS_PER_DAY = 17_280
CHUNK_SIZE = 3000
FIRST_START = datetime.combine(datetime.now(UTC).date() - timedelta(days=2), time(), UTC)
ACTIONS = ["refund", "part_refund", "voucher", "replace", "escalate", "deny"]
ENCODED_STEP_LISTS = [json.dumps(make_standard_run(n)["steps"], separators=(",", ":")) for n in range(4999)]


def make_run_ids(n, prefix):
    workflow_id = f"w{0 if n % 2 == 0 else 1 + n // 100 % 99}"
    return {"tenant_id": "bench", "workflow_id": workflow_id, "run_id": f"{prefix}-{n}"}


def get_start_time(n):
    return FIRST_START + timedelta(days=1) * n / RUNS_PER_DAY


def encode_run(n, prefix):
    """Encode a standard run with labels of varying selectivity, for the filters to match."""
    rng = random.Random(n)
    steps = rng.choice(ENCODED_STEP_LISTS)
    if n % 5000 == 4:
        steps = steps.replace('"kind":"tool"', '"kind":"tool","selected_action":"wire_money"', 1)
    run = make_run_ids(n, prefix) | {
        "started_at": get_start_time(n).isoformat(),
        "latency_ms": rng.lognormvariate(7.5, 0.3),
        "status": "failed" if rng.random() < 0.03 else "success",
        "workflow_version": "v0",
        "user_id": f"user-{rng.randrange(5000)}",
        "session_id": f"session-{n // 20}",
        "tags": [rng.choice(["web", "mobile"])],
        "metadata": {"tier": rng.choice(["free", "free", "gold"])},
        "scores": {"reward": rng.random()} if n % 10 == 0 else {},
    }
    return f'{json.dumps(run)[:-1]},"steps":{steps}}}'


def encode_run_batches(start_index, end_index, prefix="run"):
    for start in range(start_index, end_index, throughput.BATCH_SIZE):
        run_indexes = range(start, min(start + throughput.BATCH_SIZE, end_index))
        runs = ",".join(encode_run(n, prefix) for n in run_indexes)
        yield f'{{"runs":[{runs}]}}'.encode()


def make_decision(n, prefix="run"):
    """Half of the decisions have a step in their run. The others are standalone, and are evaluated later."""
    rng = random.Random(n)
    chosen, *discarded = ({"action": name, "cost": rng.randrange(500)} for name in rng.sample(ACTIONS, 3))
    return make_run_ids(n, prefix) | {
        "decision_id": f"decision-{prefix}-{n}",
        "step_id": "s4" if n % 20 < 10 else None,
        "name": "rare" if n % 5000 == 0 else rng.choice(["refund_policy", "routing"]),
        "timestamp": get_start_time(n).timestamp(),
        "context": {"order_id": f"ORD-{n}"},
        "chosen": chosen,
        "alternatives": discarded,
    }


def make_score(n, prefix="run"):
    return make_run_ids(n, prefix) | {
        "name": "helpful",
        "value": n % 3 > 0,
        "scored_at": get_start_time(n).isoformat(),
    }


def encode_record_batches(name, records):
    return (json.dumps({name: records[n : n + 200]}).encode() for n in range(0, len(records), 200))


def exercise_approval(server, n):
    """Of ten approval requests, one stays pending, one is denied and eight are approved and used."""
    check = {"run_id": f"run-{n}", "calls": [{"action": "refund", "arguments": {"order": n}}]}
    check["guardrail_policy"] = {"mode": "block", "require_approval_actions": ["refund"]}
    (request,) = server.send_request("POST", f"{WORKFLOW_PATH}/guardrails/check", json=check).json()[
        "approvals"
    ]
    if outcome_index := n // 1000 % 10:
        server.send_request(
            "POST", f"/approvals/{request['id']}/{'deny' if outcome_index == 1 else 'approve'}"
        )
        server.send_request("POST", f"{WORKFLOW_PATH}/guardrails/check", json=check)


def send_runs(server, run_count):
    """Send `run_count` runs with their records through the API, and wait until they are assessed."""
    for start_index in range(0, run_count, CHUNK_SIZE):
        run_indexes = range(start_index, min(start_index + CHUNK_SIZE, run_count))
        for n in run_indexes[::1000]:
            exercise_approval(server, n)
        bodies = chain(
            encode_run_batches(run_indexes.start, run_indexes.stop),
            encode_record_batches("decisions", [make_decision(n) for n in run_indexes[::5]]),
            encode_record_batches("scores", [make_score(n) for n in run_indexes[::6]]),
        )
        throughput.send_bodies(server, "/api/ingest", bodies, {})
    server.wait_until_assessed()
