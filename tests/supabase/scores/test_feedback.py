from datetime import UTC, datetime, timedelta

import pytest

from support.runs import START, make_run


@pytest.fixture
def feedback_url(api, tenant, workflow_url):
    api.ingest_runs([make_run(tenant, scores={"quality": 0.25, "tone": "kind"})])
    return f"{workflow_url}/runs/run-0/feedback"


@pytest.fixture
def operators(api, tenant):
    return [api.create_role_client("operator", tenant) for _ in range(3)]


def get_scores(api, tenant, workflow_url):
    """The scores of run-0, which the run, the history and the view must agree on."""
    scores = api.get(f"{workflow_url}/runs/run-0")["scores"]
    [item] = [item for item in api.get(f"{workflow_url}/history")["items"] if item["attempt_id"] == "run-0"]
    rows = api.execute_sql("select * from aether_scores where tenant_id = %s and run_id = 'run-0'", tenant)
    assert scores == item["scores"] == {row["name"]: row["label"] or row["value"] for row in rows}
    assert len(rows) == len(scores)
    return scores


def test_each_author_changes_and_withdraws_only_their_own(api, tenant, workflow_url, feedback_url, operators):
    first, second, _ = operators
    first.put(feedback_url, json={"scores": {"thumbs": True}, "comment": "good"})
    second.put(feedback_url, json={"scores": {"thumbs": False}})
    assert get_scores(api, tenant, workflow_url)["thumbs"] == 0.5
    changed = first.put(feedback_url, json={"scores": {"thumbs": False}}).json()
    assert datetime.now(UTC) - datetime.fromisoformat(changed["scored_at"]) < timedelta(minutes=5)
    items = api.get(feedback_url)["items"]
    assert [item["author"] for item in items] == [
        client.get("/me").json()["username"] for client in operators[:2]
    ]
    assert (items[0], changed["comment"], changed["scores"]) == (changed, None, {"thumbs": False})
    assert first.delete(feedback_url).status_code == first.delete(feedback_url).status_code == 200
    assert api.get(feedback_url)["items"] == items[1:]
    assert get_scores(api, tenant, workflow_url)["thumbs"] == 0


def test_people_override_a_program_until_they_withdraw(api, tenant, workflow_url, feedback_url, operators):
    for client, tone in zip(operators, ("rude", "rude", "cold"), strict=True):
        client.put(feedback_url, json={"scores": {"quality": 0.1, "tone": tone}})
    reference = {"tenant_id": tenant, "workflow_id": "support", "run_id": "run-0", "author": "someone"}
    api.post("/api/ingest", {"scores": [reference | {"name": "quality", "value": 0.75}]})
    assert get_scores(api, tenant, workflow_url) == {"quality": 0.1, "tone": "rude"}
    operators[0].delete(feedback_url)
    assert get_scores(api, tenant, workflow_url)["tone"] == "cold"  # the later of two equally frequent labels
    for client in operators:
        client.delete(feedback_url)
    assert get_scores(api, tenant, workflow_url) == {"quality": 0.75, "tone": "kind"}


def test_invalid_feedback_is_rejected_and_secrets_are_masked(api, workflow_url, feedback_url):
    for body in (
        {"comment": "  "},
        {"comment": "x", "author": "someone"},
        {"comment": "x", "scored_at": "2020-01-01"},
        {"comment": "x" * 10_001},
        {"scores": {"thumbs": None}},
        {"scores": {str(index): 1 for index in range(21)}},
    ):
        assert api.admin.put(feedback_url, json=body).status_code == 422, body
    assert api.admin.put(f"{workflow_url}/runs/absent/feedback", json={"comment": "x"}).status_code == 404
    secret = "sk-proj-" + "a1B2c3D4" * 6
    stored = api.put(feedback_url, {"scores": {"leaked_secret": 1}, "comment": f"it said {secret}"})
    assert stored["scores"] == {"leaked_secret": 1}
    assert stored["comment"].startswith("it said ") and secret not in stored["comment"]


def test_feedback_stays_with_its_attempt_through_export_and_deletion(
    api, tenant, workflow_url, feedback_url, operators
):
    operators[0].put(feedback_url, json={"scores": {"thumbs": False}, "comment": "wrong order"})
    api.ingest_runs([make_run(tenant, 1, run_id="run-0")])
    assert api.get(feedback_url)["items"] == []
    operators[1].put(feedback_url, json={"scores": {"thumbs": True}})
    copy = f"{tenant}-copy"
    batch = {
        name: [
            item | {"tenant_id": copy} for item in api.get(f"/tenants/{tenant}/export", list=name)["items"]
        ]
        for name in ("runs", "feedback")
    }
    forged = api.create_role_client("agent", copy).post("/api/ingest", json=batch).json()
    assert [rejection["code"] for rejection in forged["rejected"]] == ["permission_denied"] * 2
    for _ in range(2):
        assert api.post("/api/ingest", batch)["rejected"] == []
    query = """select run_id, author, scores, comment, scored_at from aether_feedback
        where tenant_id = %s order by run_id"""
    rows = api.execute_sql(query, tenant)
    assert [row["scores"] for row in rows] == [{"thumbs": True}, {"thumbs": False}]
    assert api.execute_sql(query, copy) == rows
    api.admin.delete(f"{workflow_url}/runs/run-0")
    assert api.execute_sql(query, tenant) == []
    late = api.post("/api/ingest", {"feedback": [batch["feedback"][0] | {"tenant_id": tenant}]})
    assert [rejection["code"] for rejection in late["rejected"]] == ["not_found"]


def test_comparison_counts_a_run_once_however_many_people_scored_it(api, tenant, workflow_url, operators):
    api.ingest_runs([make_run(tenant, index, workflow_version=f"v{index}") for index in range(2)])
    for client, value in zip(operators, (1, 2, 6), strict=True):
        client.put(f"{workflow_url}/runs/run-0/feedback", json={"scores": {"stars": value}})
    [row] = api.execute_sql(
        "select * from aether_compare(%s, 'support', 'version', 'v0', 'v1') where metric = 'score: stars'",
        tenant,
    )
    assert (row["runs_a"], row["value_a"], row["runs_b"]) == (1, 3, 0)


def test_adjacent_runs_of_a_run_that_feedback_took_out_of_the_list(api, tenant, workflow_url):
    api.ingest_runs([make_run(tenant, index, started_at=START.isoformat()) for index in range(4)])
    for index in (1, 2):
        api.put(f"{workflow_url}/runs/run-{index}/feedback", {"scores": {"thumbs": True}})
    adjacent = [api.get(f"{workflow_url}/runs/run-{index}/adjacent", score="!thumbs") for index in range(4)]
    assert [(item["previous"], item["next"]) for item in adjacent] == [
        ("run-3", None),
        ("run-3", "run-0"),
        ("run-3", "run-0"),
        (None, "run-0"),
    ]
