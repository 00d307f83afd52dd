import pytest

import aether
from aether.limits import MAX_COMMENT_LENGTH
from support.runs import make_run


@pytest.fixture
def get_scores(api, tenant, configured):
    def fetch_scores():
        assert aether.flush(60) == 0
        rows = api.execute_sql("select * from aether_scores where tenant_id = %s", tenant)
        return {row["name"]: (row["value"], row["comment"]) for row in rows}

    return fetch_scores


def test_comment_is_stored_masked_and_replaced_with_its_value(api, tenant, workflow_url, get_scores):
    with aether.run("support", tenant, run_id="r"):
        aether.score("tone", 1, "polite")
        aether.score("accuracy", 0, comment="first attempt")
        aether.score("accuracy", 1)
    aether.score(
        "safe", False, "sent password=hunter2222", run_id="r", workflow_id="support", tenant_id=tenant
    )

    assert get_scores() == {
        "tone": (1, "polite"),
        "accuracy": (1, None),
        "safe": (0, "sent password=[masked]"),
    }
    comments = api.get(f"{workflow_url}/runs/r")["score_comments"]
    assert comments == {"tone": "polite", "safe": "sent password=[masked]"}


def test_comment_passes_through_the_mask_function(tenant, get_scores):
    aether.set_mask(lambda value: value.replace("Ada", "NAME") if isinstance(value, str) else value)
    with aether.run("support", tenant):
        aether.score("tone", 1, "Ada was satisfied")
    assert get_scores() == {"tone": (1, "NAME was satisfied")}


def test_api_truncates_an_over_long_comment(api, tenant, get_scores):
    score = make_run(tenant) | {"name": "tone", "value": 1, "comment": "word " * 5_000}
    assert api.post("/api/ingest", {"scores": [score]})["accepted"] == 1
    _, comment = get_scores()["tone"]
    assert len(comment) == MAX_COMMENT_LENGTH
    assert comment.endswith("[truncated]")
