"""OpenAI's embeddings API. The vectors are counted, not recorded."""

from aether.normalization.model_apis.base import (
    JsonObject,
    ModelResponse,
    StreamAccumulator,
    ToolResult,
    list_objects,
    read_error,
)
from aether.normalization.token_usage import read_openai_usage

STEP_NAME = "embeddings"


def read_response(body: JsonObject) -> ModelResponse:
    usage = read_openai_usage(body.get("usage"))
    step_fields = {
        "model": body.get("model"),
        "output_payload": {"embedding_count": len(list_objects(body.get("data")))},
        **(usage and {"output_tokens": 0} | usage),
    }
    return ModelResponse(step_fields, error=read_error(body))


def read_tool_results(request: JsonObject) -> list[ToolResult]:
    return []


def create_accumulator() -> StreamAccumulator:
    raise ValueError("the embeddings API has no stream")
