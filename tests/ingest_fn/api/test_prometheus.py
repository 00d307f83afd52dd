"""GET /metrics, as Prometheus's own parser reads it."""

from prometheus_client.parser import text_string_to_metric_families

from support.monitored_runs import make_monitor, make_recent_run
from support.runs import make_tool_step

LABEL = 'say "hi"\\\ntwice'


def scrape_samples(client):
    response = client.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    return [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]


def sum_samples(samples, name, **labels):
    return sum(s.value for s in samples if s.name == f"aether_{name}" and labels.items() <= s.labels.items())


def test_metrics_are_the_tenants_own_and_counters_survive_deletion(api, tenant, workflow_url):
    steps = [make_tool_step("refund") | {"status": "failed"}, make_tool_step("refund")]
    api.ingest_runs([make_recent_run(f"other-{tenant}", 0)])
    api.ingest_runs([make_recent_run(tenant, 0, status="failed", tool_steps=steps, scores={"helpful": 1})])
    api.ingest_runs([make_recent_run(tenant, 1, latency_ms=4000, scores={"helpful": 0, "tone": LABEL})])
    api.post(f"{workflow_url}/monitors", make_monitor())
    api.run_jobs()
    api.post("/api/ingest", {"runs": [make_recent_run(tenant, 2)]})
    client = api.create_role_client("viewer", tenant)
    samples = scrape_samples(client)
    counters = {
        "runs_total": 2,
        "run_failures_total": 1,
        "tool_calls_total": 2,
        "tool_errors_total": 1,
        "cost_usd_total": 0.5,
        "tokens_total": 220,
        "run_latency_seconds_sum": 5,
        "run_latency_seconds_count": 2,
    }
    assert {sample.labels["tenant_id"] for sample in samples} == {tenant}
    assert {name: sum_samples(samples, name) for name in counters} == counters
    bounds = ("0.5", "1.0", "5.0", "+Inf")
    assert [sum_samples(samples, "run_latency_seconds_bucket", le=bound) for bound in bounds] == [0, 1, 2, 2]
    assert sum_samples(samples, "score_mean", score="helpful") == 0.5
    assert sum_samples(samples, "recent_scores", score="tone", label=LABEL) == 1
    assert sum_samples(samples, "open_alerts", type="monitor", severity="high") == 1
    assert sum_samples(samples, "queued_runs") == 1
    assert sum_samples(samples, "queue_lag_seconds") > 0

    api.admin.delete(f"{workflow_url}/runs/run-0").raise_for_status()
    samples = scrape_samples(client)
    assert {name: sum_samples(samples, name) for name in counters} == counters
