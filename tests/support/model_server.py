"""A loopback server that plays scripted turns in the formats of the OpenAI and Anthropic APIs.

A turn is an assistant message in the OpenAI chat format, with its `usage`. The benchmarks use this too.
"""

import json
import threading
from collections import deque
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import NamedTuple

MODEL_SUFFIX = "-2025-04-14"
"""Appended to the requested model, to give the model that answered."""
_CHARACTERS_PER_DELTA = 16
_call_numbers = count(1)


class RawReply(NamedTuple):
    """Sent as it is. `parts` are bytes, or functions that are called between them, for example to wait."""

    parts: list
    status: int = 200
    content_type: str = "application/json"


def make_turn(text=None, *calls, input_tokens=100, output_tokens=10):
    """Each of `calls` is a name and its arguments."""
    tool_calls = [
        {
            "id": f"call_{next(_call_numbers)}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for name, arguments in calls
    ]
    usage = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}
    return {"role": "assistant", "content": text, "usage": usage} | (
        {"tool_calls": tool_calls} if calls else {}
    )


def make_json_reply(body, status=200):
    return RawReply([json.dumps(body).encode()], status)


def make_stream_reply(parts):
    return RawReply(parts, content_type="text/event-stream")


def encode_event(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()


def _split_text(text):
    text = text or ""
    return [
        text[start : start + _CHARACTERS_PER_DELTA] for start in range(0, len(text), _CHARACTERS_PER_DELTA)
    ]


def build_chat_body(turn, model):
    usage = turn["usage"]
    choice = {
        "index": 0,
        "message": {name: value for name, value in turn.items() if name != "usage"},
        "finish_reason": "tool_calls" if turn.get("tool_calls") else "stop",
    }
    total = {"total_tokens": usage["prompt_tokens"] + usage["completion_tokens"]}
    return {"id": "chat-1", "object": "chat.completion", "created": 1, "model": model} | {
        "choices": [choice],
        "usage": usage | total,
    }


def build_chat_frames(turn, model, include_usage=False):
    body = build_chat_body(turn, model)
    deltas = [{"role": "assistant"}, *({"content": text} for text in _split_text(turn["content"]))]
    for index, call in enumerate(turn.get("tool_calls") or ()):
        function = call["function"]
        deltas.append({"tool_calls": [call | {"index": index, "function": function | {"arguments": ""}}]})
        deltas += [
            {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
            for text in _split_text(function["arguments"])
        ]
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": body["choices"][0]["finish_reason"]})
    header = {"id": "chat-1", "object": "chat.completion.chunk", "created": 1, "model": model}
    events = [header | {"choices": [choice]} for choice in choices]
    if include_usage:
        events = [event | {"usage": None} for event in events]
        events.append(header | {"choices": [], "usage": body["usage"]})
    return [*map(encode_event, events), b"data: [DONE]\n\n"]


def build_responses_body(turn, model):
    text_part = {"type": "output_text", "text": turn["content"], "annotations": []}
    message = {"type": "message", "id": "msg_1", "role": "assistant", "content": [text_part]}
    calls = [
        {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"], **call["function"]}
        for call in turn.get("tool_calls") or ()
    ]
    usage = turn["usage"]
    return {"id": "resp_1", "object": "response", "created_at": 1, "model": model, "status": "completed"} | {
        "output": ([message] if turn["content"] else []) + calls,
        "usage": {"input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]},
    }


def build_responses_frames(turn, model):
    body = build_responses_body(turn, model)
    events = [("created", {"response": body | {"status": "in_progress", "output": [], "usage": None}})]
    for index, item in enumerate(body["output"]):
        ids = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            part, ids = item["content"][0], ids | {"content_index": 0}
            events.append(("output_item.added", ids | {"item": item | {"content": []}}))
            events.append(("content_part.added", ids | {"part": part | {"text": ""}}))
            deltas = [ids | {"delta": text, "logprobs": []} for text in _split_text(part["text"])]
            events += [("output_text.delta", delta) for delta in deltas]
        else:
            events.append(("output_item.added", ids | {"item": item | {"arguments": ""}}))
            deltas = [ids | {"delta": text} for text in _split_text(item["arguments"])]
            events += [("function_call_arguments.delta", delta) for delta in deltas]
        events.append(("output_item.done", ids | {"item": item}))
    events.append(("completed", {"response": body}))
    return [
        encode_event({"type": f"response.{name}", "sequence_number": number, **fields})
        for number, (name, fields) in enumerate(events)
    ]


def build_messages_body(turn, model):
    calls = [
        {"type": "tool_use", "id": call["id"], "name": call["function"]["name"]}
        | {"input": json.loads(call["function"]["arguments"])}
        for call in turn.get("tool_calls") or ()
    ]
    usage = turn["usage"]
    return {"id": "msg_1", "type": "message", "role": "assistant", "model": model} | {
        "content": ([{"type": "text", "text": turn["content"]}] if turn["content"] else []) + calls,
        "stop_reason": "tool_use" if calls else "end_turn",
        "usage": {"input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]},
    }


def build_messages_frames(turn, model):
    body = build_messages_body(turn, model)
    first_message = body | {"content": [], "stop_reason": None, "usage": body["usage"] | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": first_message}, {"type": "ping"}]
    for index, block in enumerate(body["content"]):
        if block["type"] == "text":
            empty_block = block | {"text": ""}
            deltas = [{"type": "text_delta", "text": text} for text in _split_text(block["text"])]
        else:
            empty_block, texts = block | {"input": {}}, _split_text(json.dumps(block["input"]))
            deltas = [{"type": "input_json_delta", "partial_json": text} for text in texts]
        events.append({"type": "content_block_start", "index": index, "content_block": empty_block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    usage = {"output_tokens": body["usage"]["output_tokens"]}
    events.append({"type": "message_delta", "delta": {"stop_reason": body["stop_reason"]}, "usage": usage})
    return [*map(encode_event, events), encode_event({"type": "message_stop"})]


_BUILDERS_BY_PATH = {
    "completions": (build_chat_body, build_chat_frames),
    "responses": (build_responses_body, build_responses_frames),
    "messages": (build_messages_body, build_messages_frames),
}


class ModelServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _ModelHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.replies = deque()
        """The turns or `RawReply`s to send, in order."""
        self.requests = deque(maxlen=100)

    def build_reply(self, path, request):
        turn = self.replies.popleft()
        if isinstance(turn, RawReply):
            return turn
        build_body, build_frames = _BUILDERS_BY_PATH[path.partition("?")[0].rpartition("/")[2]]
        model = request["model"] + MODEL_SUFFIX
        if not request.get("stream"):
            return make_json_reply(build_body(turn, model))
        return make_stream_reply(build_frames(turn, model, **request.get("stream_options", {})))

    def handle_error(self, *_):
        """Ignore the broken connection of a client that abandoned a stream."""


class _ModelHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        reply = self.server.build_reply(self.path, request)
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        for part in reply.parts:
            if callable(part):
                part()
            else:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


@contextmanager
def serve_models():
    with ModelServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
