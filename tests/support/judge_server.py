"""A scripted OpenAI-compatible endpoint for judges and embeddings."""

import json
from contextlib import contextmanager

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from support.deployment import serve_app

API_KEY = "judge-endpoint-credential"
TOPICS = (("refund", "money"), ("lookup", "find"))


def make_completion(content, usage=(100, 20), finish_reason="stop"):
    text = content if isinstance(content, str) else json.dumps(content)
    usage = usage and {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}], "usage": usage}


def echo_answer(request):
    """Answers with the run's last message, so that each run scripts its own judgment."""
    return make_completion(json.loads(request["messages"][1]["content"])["transcript"][-1]["content"])


def embed_topics(request):
    """One dimension for each of TOPICS, and one for a text about neither."""
    vectors = [[2 * any(word in text for word in topic) for topic in TOPICS] for text in request["input"]]
    return {"data": [{"index": i, "embedding": [*v, int(not any(v))]} for i, v in enumerate(vectors)]}


class JudgeServer:
    """`respond(request)` returns the body, or the status and the body."""

    def __init__(self):
        self.url = None
        self.reset_script()

    def reset_script(self):
        self.requests, self.respond = [], echo_answer

    def get_settings(self):
        models = {"llm_model": "unpriced-judge", "embedding_model": "topics"}
        return {"llm_base_url": f"{self.url}/v1", "llm_api_key": API_KEY, **models}

    async def handle_request(self, request: Request) -> Response:
        if request.headers.get("Authorization") != f"Bearer {API_KEY}":
            return Response(status_code=401)
        self.requests.append(body := await request.json())
        result = await run_in_threadpool(self.respond, body)
        status, content = result if isinstance(result, tuple) else (200, result)
        return JSONResponse(content, status)


@contextmanager
def serve_judge():
    server, app = JudgeServer(), FastAPI()
    for path in ("/v1/chat/completions", "/v1/embeddings"):
        app.post(path)(server.handle_request)
    with serve_app(app) as server.url:
        yield server
