"""The scale benchmark's reads: API routes, dashboard pages and SQL views."""

import re
import time
from datetime import timedelta
from statistics import median

import psycopg
import servers
from browser import open_dashboard
from report import get_p95, missed_targets, report_metric, time_calls_ms
from scale_data import WORKFLOW_PATH

from aether_dashboard.layout import VIEWS

MEMBER_ID = "6f1c2a9e-0b7d-4c55-9a53-2f4f6f0c8e11"
REPETITION_COUNT, MAX_SECONDS_PER_PATH = 20, 2
SQL_TARGETS_MS = {"The newest runs": 20, "Failures by tool": 2000}  # by the heading in docs/sql.md
RANGE_ROUTES = (
    "timeline",
    "usage",
    "sessions",
    "guardrails/incidents",
    "evaluators",
    "evaluators/polite/evaluations",
)
MONITOR = {
    "name": "slow",
    "metric": "latency_p95_ms",
    "operator": ">",
    "threshold": 1e5,
    "window_seconds": 3600,
}
INSERT_EVALUATIONS = """
insert into aether.evaluations (workflow, evaluator, run_id, state, judge_version, value, updated_at)
select workflow, id, run_id, 'scored', 1, 'true', started_at
from aether.evaluators inner join aether.assessments using (workflow)
where position % 10 = 0 order by started_at
"""


def add_monitor_and_evaluations(server):
    """The evaluations are inserted in SQL, because an evaluator needs a model."""
    if not server.send_request("GET", f"{WORKFLOW_PATH}/evaluators").json()["items"]:
        server.send_request("POST", f"{WORKFLOW_PATH}/monitors", json=MONITOR)
        evaluator = {"name": "polite", "prompt": "Is the answer polite?", "paused": True}
        server.send_request("POST", f"{WORKFLOW_PATH}/evaluators", json=evaluator)
        servers.query_scalar(server.database_url, INSERT_EVALUATIONS)
        servers.query_scalar(server.database_url, "vacuum analyze aether.evaluations")


def generate_read_paths(end_time, age_days):
    """The ids and times are those of the copy that is `age_days` old. No time is on a rollup's boundary."""
    past_time, next_day_time, last_day_time = (
        (end_time - timedelta(days=days, seconds=40_007)).strftime("%FT%TZ")
        for days in (age_days, age_days - 1, 1)
    )
    run_id, session_id = f"d{age_days}-run-4240", f"d{age_days}-session-9"
    user_filter = f"user_id=user-{age_days}"
    ranges = (f"since={last_day_time}", f"until={past_time}", f"since={past_time}&until={next_day_time}")
    filters = [
        *(
            "",
            f"cursor={past_time} z",
            f"since={past_time}",
            f"until={past_time}",
            "status=failed",
            "status=paused",
        ),
        *("severity=medium&severity=high&severity=critical", "severity=info", "verdict=warn", "verdict=pass"),
        *("tool=get_order", "model=gpt-4o", "model=none", "tag=web", "version=v0", user_filter),
        *(
            f"session_id={session_id}",
            "metadata=tier=gold&status=failed&tag=mobile",
            "search=order",
            "search=run-4242",
        ),
        *(f"tag=web&cursor={past_time} z", "verdict=warn&tag=web", f"{user_filter}&severity=info"),
        *(
            "score=helpful",
            "score=!helpful",
            "score=helpful=false&tag=web",
            "score=reward<0.001",
            "score=none",
        ),
        *(ranges[2], "text=refund", 'text="credit label"', "text=absent", f"text=refund&until={past_time}"),
    ]
    yield from (f"{WORKFLOW_PATH}/history?{query}" for query in filters)
    yield from (f"{WORKFLOW_PATH}/history/totals?{query}" for query in filters if "cursor" not in query)
    for query in ("", f"cursor={past_time} z", user_filter, "user_id=none", f"session_id={session_id}"):
        yield f"{WORKFLOW_PATH}/sessions?{query}"
    yield from ("/health", "/workflows?limit=100", f"/workflows?usage=true&since={past_time}", "/alerts")
    yield from (f"/approvals?{query}" for query in ("", "state=pending", "state=timed_out", "cursor=5"))
    for query in (
        "",
        f"cursor={past_time}_0",
        "name=rare",
        "action=deny",
        f"run_id={run_id}",
        "name=rare&action=deny",
    ):
        yield from (f"/decisions?{query}", f"/decisions?workflow_id=w0&{query}")
    yield from (f"/decisions/d{age_days}-decision-run-4240{path}" for path in ("", "/replay?index=0"))
    yield from (f"/opportunity-costs?{query}" for query in ("", "workflow_id=w0", f"since={past_time}"))
    yield from (f"/facts?tenant_id=bench&workflow_id=w0&query={query}" for query in ("", "order"))
    yield from (f"/tenants/bench/export?list={name}" for name in ("runs", "scores", "decisions"))
    for path in (
        f"runs/{run_id}",
        f"runs/{run_id}/adjacent",
        f"runs/{run_id}/adjacent?score=reward<0.01",
        "timeline",
        "usage",
        "usage?by=user",
        "usage?by=day",
        f"usage?by=user&since={past_time}",
        f"timeline?since={past_time}",
        "timeline?grain=day&time_zone=Asia/Kolkata",
        "alerts",
        "graph",
        "variants",
        *(f"runs/{run_id}/transcript", f"sessions/{session_id}/transcript", "history/texts"),
        *("monitors", "scores", "timeline/scores"),
        *(f"{name}?{query}" for name in RANGE_ROUTES for query in ranges),
    ):
        yield f"{WORKFLOW_PATH}/{path}"
    yield from (f"/{name}?{query}" for name in ("alerts", "incidents", "approvals") for query in ranges)
    yield from (
        "/metrics",
        f"{WORKFLOW_PATH}/guardrails/incidents",
        f"{WORKFLOW_PATH}/compare?by=tag&a=web&b=mobile",
    )
    yield f"{WORKFLOW_PATH}/compare?by=period&a=/{past_time}&b={past_time}/"


def measure_api_reads(server, end_time, day_count):
    """Each repetition has the ids and times of another day, so that its rows are not cached."""
    ages = [
        1 + (day_count - 2) * (7 * n % REPETITION_COUNT) // REPETITION_COUNT
        for n in range(REPETITION_COUNT + 1)
    ]
    requests = [
        ("GET", paths, None)
        for paths in zip(*(generate_read_paths(end_time, age) for age in ages), strict=True)
    ]
    requests.append(("POST", [f"{WORKFLOW_PATH}/monitors/preview"] * len(ages), MONITOR))
    for method, paths, body in requests:
        server.http.request(method, paths[0], json=body)
        timings = []
        for path in paths[1:]:
            start_time = time.perf_counter()
            response = server.http.request(method, path, json=body)
            timings.append((time.perf_counter() - start_time) * 1000)
            if not response.is_success:  # such as a statement timeout, which must not end the benchmark
                print(f"error: {path}: {response.status_code} {response.text[:200]}")
                missed_targets.append(path)
            if sum(timings) > MAX_SECONDS_PER_PATH * 1000:
                break
        name = re.sub(r"\d{4}-[\d-]+T[\d:]+Z", "T", paths[1].replace(WORKFLOW_PATH, "W"))
        report_metric(name[:65], get_p95(sorted(timings)), "ms p95", at_most=200)


def measure_dashboard_pages(server):
    """Time each page from navigation until its charts are painted, with a warm browser cache."""
    tabs = {
        "workflow": ("graph", "facts", "cost"),
        "guardrails": ("policy", "incidents", "approvals"),
        "decisions": ("list", "list&decision=decision-run-4240&alternative=0"),
        "decisions&scope=all": ("ranking", "list"),
        "run&run_id=run-4240": ("steps", "diff"),
    }
    with open_dashboard(server.url, servers.ADMIN_CREDENTIALS, "w0") as render_view:
        for view in (*VIEWS, *(f"{view}&tab={tab}" for view, names in tabs.items() for tab in names)):
            timings = time_calls_ms(lambda _, view=view: render_view(view), 3)
            report_metric(f"Dashboard, loaded and rendered: {view}", median(timings) / 1000, "s", at_most=1.5)


def generate_queries(latest_start):
    """Yield (name, SQL) for common queries and the docs' queries, with now() at the last run's start."""
    name_filter = "where tenant_id = 'bench' and workflow_id = 'w0'"
    key_filter = f"where workflow_key = (select workflow_key from aether_experiments {name_filter})"
    for view, time_column in (("observations", "started_at"), ("decisions", "decided_at")):
        for filter_type, where in (("name", name_filter), ("key", key_filter)):
            query = f"select * from aether_{view} {where} order by {time_column} desc limit 50"
            yield f"{view}, newest 50, by {filter_type}", query
    for view in ("incidents", "approvals", "alerts"):
        yield f"{view}, newest 50", f"select * from aether_{view} {name_filter} order by id desc limit 50"
    for view in ("observations", "steps", "scores", "decisions"):
        yield f"{view} of one run", f"select * from aether_{view} {name_filter} and run_id = 'run-4240'"
    last_day_filter = f"started_at between '{latest_start - timedelta(days=1)}' and '{latest_start}'"
    yield (
        "a day's totals",
        f"select count(*), sum(cost_usd) from aether_observations {name_filter} and {last_day_filter}",
    )
    yield "every workflow", "select * from aether_experiments"
    substitutions = {
        "acme": "bench",
        "claims-triage": "w0",
        "'v1', 'v2'": "'v-1', 'v0'",
        "now()": f"timestamptz '{latest_start}'",
    }
    substitutions["current_date"] = f"date '{latest_start.date()}'"
    for page in ("sql.md", "decisions.md"):
        for section in re.split(r"\n#+ ", (servers.ROOT / "docs" / page).read_text()):
            for query in re.findall(r"```sql\n(.*?)```", section, re.DOTALL):
                for placeholder, replacement in substitutions.items():
                    query = query.replace(placeholder, replacement)
                yield section.partition("\n")[0], query


def time_query_ms(connection, query):
    """Return the duration of the first execution if it exceeds MAX_SECONDS_PER_PATH, or else a median."""
    start_time = time.perf_counter()
    connection.execute(query)
    if (elapsed := time.perf_counter() - start_time) > MAX_SECONDS_PER_PATH:
        return elapsed * 1000
    return median(time_calls_ms(lambda _: connection.execute(query), 3))


def measure_sql_views(server, latest_start):
    """Time the queries as the owner and as a member under row-level security."""
    server.send_request("PUT", f"/tenants/bench/members/{MEMBER_ID}")
    for role_name in ("owner", "member"):
        with psycopg.connect(server.database_url, autocommit=True, prepare_threshold=None) as connection:
            if role_name == "member":
                connection.execute(
                    f"""set role authenticated; set request.jwt.claims = '{{"sub": "{MEMBER_ID}"}}'"""
                )
            for name, query in generate_queries(latest_start):
                if role_name == "owner" or "aether_compare" not in query:  # a member can call no function
                    elapsed_ms = time_query_ms(connection, query)
                    report_metric(
                        f"SQL, {role_name}: {name}", elapsed_ms, "ms", at_most=SQL_TARGETS_MS.get(name)
                    )
