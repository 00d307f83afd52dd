import random
from datetime import timedelta

import pytest

from support.dialogue_runs import make_chat_steps, make_dialogue, make_turn_run
from support.runs import START, make_run


def list_sessions(api, workflow_url, **filters):
    return api.get(f"{workflow_url}/sessions", **filters)["items"]


def get_figures(session):
    return tuple(session[name] for name in ("run_count", "turn_count", "cost_usd", "scores", "last_message"))


def make_priced_turn(tenant, index, turn_number, **fields):
    run = make_turn_run(tenant, index, turn_number, session_id="chat", user_id="maya", **fields)
    run["steps"][0]["cost_usd"] = 0.25
    return run


def test_figures_follow_retries_and_deletion(api, tenant, workflow_url):
    first_run = make_priced_turn(tenant, 0, 1, scores={"quality": 1, "mood": "calm"})
    api.ingest_runs([first_run, make_priced_turn(tenant, 1, 2, scores={"quality": 0}), make_run(tenant, 9)])
    (session,) = list_sessions(api, workflow_url)
    assert get_figures(session) == (2, 2, 0.5, {"mood": "calm", "quality": 0.5}, "Answer 2")
    assert (session["user_id"], session["last_active_at"]) == ("maya", "2026-04-01T00:10:01+00:00")

    api.ingest_runs([make_priced_turn(tenant, 2, 2, run_id="run-1", scores={"quality": 1, "mood": "angry"})])
    (session,) = list_sessions(api, workflow_url)
    assert get_figures(session) == (2, 2, 0.75, {"mood": "angry", "quality": 1}, "Answer 2")

    api.admin.delete(f"{workflow_url}/runs/run-1").raise_for_status()
    (session,) = list_sessions(api, workflow_url)
    assert get_figures(session) == (1, 1, 0.25, {"mood": "calm", "quality": 1}, "Answer 1")
    api.admin.delete(f"{workflow_url}/runs/run-0").raise_for_status()
    assert api.get(f"{workflow_url}/sessions") == {
        "items": [],
        "next": None,
        "total": 0,
        "total_capped": False,
    }


def test_turn_count_is_the_number_of_user_messages_however_they_were_recorded(api, tenant, workflow_url):
    dialogue = make_dialogue(4)
    fields_by_session = {
        "one run": [{"steps": make_chat_steps(dialogue)}],
        "no steps": [{"steps": [], "input_payload": {"messages": dialogue}}],
        "whole history": [{"steps": make_chat_steps(dialogue[:end], end - 1)} for end in (2, 4, 6, 8)],
        "recent history": [{"steps": make_chat_steps(dialogue[:end][-4:])[-1:]} for end in (2, 4, 6, 8)],
        "no history": [{"steps": [], "input_payload": "yes", "output_payload": "Done."}] * 4,
    }
    api.ingest_runs(
        [
            make_run(tenant, index, run_id=f"{session_id}-{index}", session_id=session_id, **fields)
            for session_id, runs in fields_by_session.items()
            for index, fields in enumerate(runs)
        ]
    )
    turn_counts = {
        session["session_id"]: session["turn_count"] for session in list_sessions(api, workflow_url)
    }
    assert turn_counts == dict.fromkeys(fields_by_session, 4)


def test_pages_list_each_matching_session_once_by_its_latest_matching_run(api, tenant, workflow_url):
    generator = random.Random(0)
    rows = [
        (generator.randrange(30), f"chat {generator.randrange(15)}", generator.choice("ab"))
        for _ in range(60)
    ]
    api.ingest_runs(
        [
            make_run(tenant, index, run_id=f"run-{number}", session_id=session_id, user_id=user_id, steps=[])
            for number, (index, session_id, user_id) in enumerate(rows)
        ]
    )
    for first_index, end_index, user_id in [(0, 30, ""), (7, 19, ""), (3, 22, "a")]:
        matches = [row for row in rows if first_index <= row[0] < end_index and user_id in ("", row[2])]
        expected_ids = list(dict.fromkeys(row[1] for row in sorted(matches, reverse=True)))
        since, until = (
            (START + timedelta(minutes=10 * index)).isoformat() for index in (first_index, end_index)
        )
        session_ids, page = [], {"next": ""}
        while page["next"] is not None:
            page = api.get(
                f"{workflow_url}/sessions",
                since=since,
                until=until,
                user_id=user_id,
                limit=4,
                cursor=page["next"],
            )
            session_ids += [session["session_id"] for session in page["items"]]
        assert (session_ids, page["total"]) == (expected_ids, len(expected_ids))
    assert [item["session_id"] for item in list_sessions(api, workflow_url, session_id="chat 3")] == [
        "chat 3"
    ]


@pytest.mark.parametrize("cursor", ["today", "2026-13-01T00:00:00+00:00 chat"])
def test_invalid_cursor_is_rejected(api, tenant, workflow_url, cursor):
    api.ingest_runs([make_run(tenant, session_id="chat")])
    assert api.admin.get(f"{workflow_url}/sessions", params={"cursor": cursor}).status_code == 422
