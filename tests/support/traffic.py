"""A simulated support agent whose behaviour can be changed between runs."""

import random
from datetime import timedelta

from support.runs import START, make_run, make_tool_step

# Maps each user request to the tools that the agent calls for it.
TASKS = {
    "where is my parcel": ["find_order", "track_parcel"],
    "change my delivery address": ["find_order", "update_address"],
    "send a copy of my invoice": ["find_invoice", "send_email"],
    "what are your opening hours": ["search_help"],
    "close my account": ["verify_identity", "close_account"],
    "is this item in stock": ["search_catalogue", "check_stock"],
}


class TrafficGenerator:
    """Generates runs from one seeded random stream. Extra keyword arguments become run fields."""

    def __init__(self, tenant, seed=0, start=START, interval=timedelta(minutes=10), **fields):
        self.tenant, self.random, self.fields = tenant, random.Random(seed), fields
        self.start, self.interval, self.run_count = start, interval, 0

    def generate_runs(self, count, **behaviour):
        return [self.generate_run(**behaviour) for _ in range(count)]

    def generate_run(
        self, task=None, refund=0.12, escalate=0, fail=0.01, words=30, latency=1000, llm=None, **fields
    ):
        uniform = self.random.random
        task = task or self.random.choice(list(TASKS))
        tools = TASKS[task] + ["search_help"] * (uniform() < 0.3)
        tools += ["refund"] * (uniform() < refund) + ["escalate"] * (uniform() < escalate)
        steps = [{"name": "plan", "kind": "llm", "model": "small-1", "prompt_name": "planner"} | (llm or {})]
        steps += [make_tool_step(tool, order=self.run_count) for tool in tools]
        if uniform() < fail:
            steps[1]["status"] = "failed"
        run = make_run(
            self.tenant,
            self.run_count,
            started_at=(self.start + self.interval * self.run_count).isoformat(),
            finished_at=None,
            latency_ms=latency * self.random.lognormvariate(0, 0.2),
            input_payload=f"{task}, order {self.run_count}",
            output_payload="Done" + " word" * round(words * self.random.lognormvariate(0, 0.3)) + ".",
            steps=steps,
        )
        self.run_count += 1
        return run | self.fields | fields


def get_run_index(run_id):
    return int(run_id.removeprefix("run-"))


def list_shift_alerts(api, workflow_url):
    """A workflow's shift alerts, oldest first."""
    return api.get(f"{workflow_url}/alerts", type="shift")["items"][::-1]


def subscribe_webhook(api, tenant):
    """Adds a webhook, and returns a function that lists the event kinds queued for it."""
    events = ["shift", "shift_resolved", "silence", "silence_resolved"]
    (webhook,) = api.execute_sql(
        "insert into aether.webhooks (tenant_id, url, format, events, secret, created_by)"
        " values (%s, %s, 'json', %s, 'whsec_c2VjcmV0', 'test') returning id",
        *(tenant, f"{api.url}/no-such-hook", events),
    )
    query = "select kind, event_count from aether.deliveries where webhook = %s order by id"
    return lambda: [
        row["kind"] for row in api.execute_sql(query, webhook["id"]) for _ in range(row["event_count"])
    ]
