from datetime import timedelta

import psycopg
import pytest
from psycopg.types.json import Jsonb

from aether_ingest.api.score_filters import parse_score_filters
from support.runs import START, make_run

TENANT, WORKFLOW_URL = "score-filters", "/workflows/score-filters/support"
RUN_COUNT = 700


def make_scores(index):
    scores = {"quality": index % 10 / 10, "ok": index % 7 != 0}
    if index < 500:
        scores["topic"] = "refund = late" if index % 50 == 0 else "5"
    return scores | ({"a<b": 1} if index == 3 else {})


@pytest.fixture(scope="module", autouse=True)
def _store_runs(api):
    """The newest 250 runs start at the same time, a year after the others."""
    late_start = {"started_at": (START + timedelta(days=365)).isoformat(), "finished_at": None}
    runs = [
        make_run(TENANT, index, run_id=f"{index:03}", steps=[], scores=make_scores(index))
        | {"status": "failed" if index % 3 == 0 else "success"}
        | {"input_payload": "my parcel" if index % 4 == 0 else "my refund"}
        | (late_start if index >= 450 else {})
        for index in range(RUN_COUNT)
    ]
    assert api.post("/api/ingest", {"runs": runs})["accepted"] == RUN_COUNT
    api.put(f"{WORKFLOW_URL}/runs/005/feedback", {"scores": {"thumbs": False}})


@pytest.mark.parametrize(
    ("filters", "is_expected"),
    [
        ({"score": "topic"}, lambda index: index < 500),
        ({"score": "!topic"}, lambda index: index >= 500),
        ({"score": "!quality"}, lambda index: False),
        ({"score": "topic=refund = late"}, lambda index: index < 500 and index % 50 == 0),
        ({"score": "topic != 5"}, lambda index: index < 500 and index % 50 == 0),
        (
            {"score": "topic=5", "status": "failed"},
            lambda index: index < 500 and index % 50 and index % 3 == 0,
        ),
        ({"score": "ok=false", "status": "failed"}, lambda index: index % 21 == 0),
        ({"score": "quality>0"}, lambda index: index % 10 > 0),
        ({"score": ["quality>=0.2", "quality<0.4"]}, lambda index: index % 10 in (2, 3)),
        ({"score": ["quality<=0.1", "!topic"]}, lambda index: index % 10 <= 1 and index >= 500),
        ({"score": '"a<b"=true'}, lambda index: index == 3),
        ({"score": "thumbs=false"}, lambda index: index == 5),
        ({"score": "ok=false", "text": "parcel"}, lambda index: index % 28 == 0),
        ({"score": "topic", "q": "parcel"}, lambda index: index % 4 == 0 and index < 500),
        ({"score": "thumbs", "q": "005"}, lambda index: index == 5),
        ({"score": "thumbs", "text": "parcel"}, lambda index: False),
        ({"score": "thumbs=true"}, lambda index: False),
        ({"score": "thumbs", "since": "2026-04-02"}, lambda index: False),
    ],
)
def test_filter_selects_the_same_runs_in_pages_and_totals(api, filters, is_expected):
    expected = [f"{index:03}" for index in reversed(range(RUN_COUNT)) if is_expected(index)]
    run_ids, cursor = [], ""
    for limit in (3, 20, 1000):
        page = api.get(f"{WORKFLOW_URL}/history", limit=limit, cursor=cursor, **filters)
        run_ids += [item["run_id"] for item in page["items"]]
        if not (cursor := page["next"]):
            break
    assert run_ids == expected
    assert api.get(f"{WORKFLOW_URL}/history/totals", **filters)["runs"] == len(expected)


@pytest.mark.parametrize("index", [1, 200, 449, 451, 699])
def test_adjacent_runs_across_a_gap_and_equal_start_times(api, index):
    matches = [f"{other:03}" for other in range(RUN_COUNT) if other % 10]
    assert api.get(f"{WORKFLOW_URL}/runs/{index:03}/adjacent", score="quality>0") == {
        "previous": min((other for other in matches if int(other) > index), default=None),
        "next": max((other for other in matches if int(other) < index), default=None),
    }


@pytest.mark.parametrize("text", ["", "=1", "quality<", "quality<high", "!quality=1", "quality>1e999", '""'])
def test_invalid_filter_is_rejected_by_name(api, text):
    response = api.admin.get(f"{WORKFLOW_URL}/history", params={"score": text})
    assert (response.status_code, response.json()["detail"][:6]) == (422, "score:")


@pytest.mark.parametrize("score", ["quality", "quality>0.15", "topic=refund = late", "thumbs", "absent"])
def test_rare_and_common_scores_read_a_fraction_of_the_runs_and_scores(api, score):
    arguments = {"tenant_id": TENANT, "workflow_id": "support", "limit": 5}
    arguments["scores"] = parse_score_filters([score])
    with psycopg.connect(api.database_url) as db:
        db.execute("select aether.api_history(%s)", [Jsonb(arguments)])
        counts = db.execute("""
            select relname, seq_tup_read + idx_tup_fetch from pg_stat_xact_user_tables
            where relname in ('runs', 'scores')
        """)
        row_counts = dict(counts.fetchall())
    assert row_counts["runs"] < RUN_COUNT / 4 and row_counts["scores"] < RUN_COUNT, row_counts
