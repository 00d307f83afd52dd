"""Requests to the configured OpenAI-compatible endpoint. No result or error contains its API key."""

import asyncio
import math
import ssl
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import httpx
from pydantic import BaseModel, Field, FiniteFloat, ValidationError
from pydantic_core import from_json, to_json

from aether.json_text import sanitize_json
from aether.masking import mask_json
from aether.wire.error_codes import ErrorCode
from aether.wire.fields import Count
from aether_ingest.errors import ApiException
from aether_ingest.settings import Settings

MAX_OUTPUT_TOKENS = 2_000  # includes a reasoning model's hidden tokens
MAX_RESPONSE_BYTES = 16_000_000
MAX_EMBEDDING_DIMENSIONS = 4_096
_MAX_ERROR_LENGTH = 300
_MIN_SECRET_LENGTH = 8  # Local servers take a placeholder such as `none`, which also occurs in answers.
_RETRYABLE_STATUS_CODES = (408, 409, 429)
_INVALID_REQUEST_STATUS_CODES = (400, 422)


class ModelError(ApiException):
    """A call gave no usable answer. `may_be_billed` is false if the endpoint certainly generated nothing."""

    def __init__(
        self,
        message: str,
        *,
        is_retryable: bool = False,
        may_be_billed: bool = True,
        endpoint_status: int | None = None,
    ) -> None:
        super().__init__(502, ErrorCode.MODEL_FAILED, message)
        self.is_retryable, self.may_be_billed = is_retryable, may_be_billed
        self.endpoint_status = endpoint_status


class TokenUsage(BaseModel):
    prompt_tokens: Count = 0
    completion_tokens: Count = 0
    total_tokens: Count = 0


class _Message(BaseModel):
    content: str | None = None


class Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class Completion(BaseModel):
    choices: list[Choice] = Field(min_length=1)
    usage: TokenUsage | None = None


class _Embedding(BaseModel):
    index: int = 0
    embedding: list[FiniteFloat] = Field(min_length=1, max_length=MAX_EMBEDDING_DIMENSIONS)


class _EmbeddingList(BaseModel):
    data: list[_Embedding]


def require_chat_model(settings: Settings) -> str:
    if not (settings.llm_base_url and settings.llm_model):
        message = "no model is configured; set AETHER_LLM_BASE_URL and AETHER_LLM_MODEL on the server"
        raise ApiException(409, ErrorCode.MODEL_NOT_CONFIGURED, message)
    return settings.llm_model


def request_completion(
    settings: Settings, messages: list[dict[str, str]], schema: dict[str, Any] | None, deadline: float
) -> Completion:
    """`schema` is the JSON Schema of the answer, and `deadline` is a value of `time.monotonic()`."""
    request = {"model": require_chat_model(settings), "messages": messages}
    json_schema = {"name": "answer", "strict": True, "schema": schema}
    structured = {"response_format": {"type": "json_schema", "json_schema": json_schema}} if schema else {}
    # OpenAI's reasoning models reject max_tokens and temperature, and some servers reject a schema.
    variants: list[dict[str, Any]] = [
        {"max_tokens": MAX_OUTPUT_TOKENS, "temperature": 0, **structured},
        {"max_completion_tokens": MAX_OUTPUT_TOKENS, **structured},
        {"max_tokens": MAX_OUTPUT_TOKENS},
    ]
    errors = []
    for variant in variants:
        try:
            return _post_json(settings, "/chat/completions", request | variant, Completion, deadline)
        except ModelError as error:
            if error.endpoint_status not in _INVALID_REQUEST_STATUS_CODES:
                raise
            errors.append(error)
    raise errors[0]


def request_embeddings(settings: Settings, texts: Sequence[str], deadline: float) -> list[list[float]]:
    """Return a unit vector for each of `texts`."""
    request = {"model": settings.embedding_model, "input": texts}
    items = _post_json(settings, "/embeddings", request, _EmbeddingList, deadline).data
    if len(items) != len(texts):
        raise ModelError(f"the model endpoint returned {len(items)} embeddings for {len(texts)} texts")
    vectors = []
    for item in sorted(items, key=lambda item: item.index):
        norm = math.hypot(*item.embedding) or 1
        vectors.append([round(component / norm, 5) for component in item.embedding])
    return vectors


def mask_text(text: str) -> str:
    """Mask secrets in a model's text, and replace the characters that Postgres cannot store."""
    masked: str = from_json(mask_json(sanitize_json(to_json({"text": text}))))["text"]
    return masked


@cache
def _get_ssl_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _post_json[Result: BaseModel](
    settings: Settings, path: str, request: dict[str, Any], result_type: type[Result], deadline: float
) -> Result:
    timeout = deadline - time.monotonic()
    if timeout <= 0:
        raise ModelError("no time was left to call the model", is_retryable=True, may_be_billed=False)
    try:
        # asyncio bounds the whole exchange, whereas httpx's timeouts apply to each read.
        exchange = asyncio.wait_for(_send_request(settings, path, request), timeout)
        status, body = asyncio.run(exchange, loop_factory=asyncio.new_event_loop)
    except TimeoutError:
        raise ModelError(f"the model did not answer within {timeout:.0f} s", is_retryable=True) from None
    except httpx.HTTPError as error:  # Its message can quote a header.
        raise ModelError(
            f"the connection to the model endpoint failed ({type(error).__name__})",
            is_retryable=True,
            may_be_billed=not isinstance(error, httpx.ConnectError),
        ) from None
    if settings.llm_api_key and len(settings.llm_api_key) >= _MIN_SECRET_LENGTH:
        body = body.replace(settings.llm_api_key.encode(), b"[masked]")
    if status != 200:
        raise ModelError(
            f"the model endpoint responded with {status}: {_describe_failure(status, body)}",
            is_retryable=status >= 500 or status in _RETRYABLE_STATUS_CODES,
            may_be_billed=status == 504,
            endpoint_status=status,
        )
    try:
        return result_type.model_validate_json(sanitize_json(body))
    except ValidationError:
        raise ModelError(f"the model endpoint's response to {path} is not in the OpenAI format") from None


async def _send_request(settings: Settings, path: str, request: dict[str, Any]) -> tuple[int, bytes]:
    url = f"{settings.llm_base_url}{path}"
    headers = {"Authorization": f"Bearer {settings.llm_api_key}"} if settings.llm_api_key else {}
    body = bytearray()
    async with (
        httpx.AsyncClient(timeout=None, verify=_get_ssl_context()) as client,
        client.stream("POST", url, json=request, headers=headers) as response,
    ):
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > MAX_RESPONSE_BYTES:
                raise ModelError(f"the model endpoint's response exceeds {MAX_RESPONSE_BYTES:,} bytes")
    return response.status_code, bytes(body)


def _describe_failure(status: int, body: bytes) -> str:
    if status in (401, 403):  # The body can quote a part of the key.
        return "check AETHER_LLM_API_KEY"
    try:
        error = from_json(body)["error"]
        message = str(error["message"] if isinstance(error, dict) else error)
    except ValueError, LookupError, TypeError:
        return "check AETHER_LLM_BASE_URL, which usually ends with /v1" if status < 405 else "no details"
    return mask_text(message[:10_000])[:_MAX_ERROR_LENGTH]
