from urllib.parse import quote

from aether_ingest.api.routes import transcripts
from support.chats import make_message, make_model_step
from support.runs import make_run

SESSION_ID = "chat/東京 #1%2F?"
SESSION_PATH = f"/sessions/{quote(SESSION_ID, safe='')}/transcript"
TEXTS = ["Refund?", "Sure?", "yes", "Really?", "yes", "Done."]
CHAT = [make_message(("user", "assistant")[index % 2], text) for index, text in enumerate(TEXTS)]


def make_turn_run(tenant, end, **fields):
    steps = [make_model_step(CHAT[:end], CHAT[end])]
    return make_run(
        tenant, end, **{"run_id": f"turn/{end}", "session_id": SESSION_ID, "steps": steps} | fields
    )


def test_session_reads_as_one_conversation_with_its_attempts(api, tenant, workflow_url):
    failed_step = make_model_step(CHAT[:3], None, status="failed")
    failed_run = make_run(tenant, 2, run_id="turn/3", session_id=SESSION_ID, steps=[failed_step])
    api.post("/api/ingest", {"runs": [*(make_turn_run(tenant, end) for end in (5, 1, 3)), failed_run]})
    transcript = api.get(workflow_url + SESSION_PATH)
    assert [message["content"] for message in transcript] == TEXTS
    attempt_id = transcript[2]["run_id"]
    assert attempt_id.startswith("turn/3~attempt-")
    assert [message["run_id"] for message in transcript[3:]] == ["turn/3", "turn/5", "turn/5"]
    for run_id, message_count in ((attempt_id, 3), ("turn/3", 4)):
        messages = api.get(f"{workflow_url}/runs/{quote(run_id, safe='')}/transcript")
        assert [(message["content"], message["run_id"], message["step_id"]) for message in messages] == [
            (text, run_id, "s1") for text in TEXTS[:message_count]
        ]


def test_session_over_the_limit_is_rejected_and_readable_by_period(api, tenant, workflow_url, monkeypatch):
    monkeypatch.setattr(transcripts, "MAX_SESSION_RUNS", 2)
    runs = [make_turn_run(tenant, end) for end in (1, 3, 5)]
    api.post("/api/ingest", {"runs": runs})
    response = api.admin.get(workflow_url + SESSION_PATH)
    assert (response.status_code, response.json()["code"]) == (422, "invalid_request")
    response = api.admin.get(workflow_url + SESSION_PATH, params={"until": runs[2]["started_at"]})
    assert [message["content"] for message in response.json()] == TEXTS[:4]


def test_unknown_run_and_session_are_not_found(api, tenant, workflow_url):
    api.post("/api/ingest", {"runs": [make_run(tenant, steps=[])]})
    assert api.get(f"{workflow_url}/runs/run-0/transcript") == []
    for path in ("/runs/other/transcript", SESSION_PATH):
        assert api.admin.get(workflow_url + path).status_code == 404
