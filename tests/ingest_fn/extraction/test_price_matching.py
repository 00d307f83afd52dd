from datetime import UTC, datetime

import pytest
from genai_prices import Usage, calc_price

from aether.wire.run import Step
from aether_ingest.extraction.pricing import compute_step_cost

TIMESTAMP = datetime(2027, 1, 1, tzinfo=UTC)
BEDROCK_ID = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"


def compute_cost(model, provider=None, **fields):
    counts = {"input_tokens": 1000, "output_tokens": 100} | fields
    return compute_step_cost(Step(name="call", model=model, provider=provider, **counts), TIMESTAMP)


@pytest.mark.parametrize(
    ("model", "provider", "listed_model", "seller"),
    [
        (BEDROCK_ID, "anthropic", BEDROCK_ID, "aws"),
        (BEDROCK_ID, None, BEDROCK_ID, "aws"),
        (f"bedrock/converse/{BEDROCK_ID}", "litellm", BEDROCK_ID, "aws"),
        (f"arn:aws:bedrock:us-east-1:123:inference-profile/{BEDROCK_ID}", "aws.bedrock", BEDROCK_ID, "aws"),
        ("models/gemini-2.5-flash", "google_genai", "gemini-2.5-flash", "google"),
        ("projects/p/locations/l/publishers/google/models/gemini-2.5-pro", None, "gemini-2.5-pro", "google"),
        ("gemini/gemini-2.5-flash", None, "gemini-2.5-flash", "google"),
        ("openai:gpt-4o", None, "gpt-4o", "openai"),
        ("openai/gpt-4o", "gcp.vertex.agent", "gpt-4o", "openai"),
        ("gpt-4o", "azure.ai.openai", "gpt-4o", "azure"),
        ("azure/gpt-4o", None, "gpt-4o", "azure"),
        ("gpt-4o", "our-gateway", "gpt-4o", "openai"),
        ("deepseek-chat", "openai", "deepseek-chat", "deepseek"),
        ("text-embedding-3-small", None, "text-embedding-3-small", "openai"),
        ("openai/gpt-oss-120b", "groq.chat", "openai/gpt-oss-120b", "groq"),
        ("groq/openai/gpt-oss-120b", None, "openai/gpt-oss-120b", "groq"),
        ("openrouter/deepseek/deepseek-r1", "openai", "deepseek/deepseek-r1", "openrouter"),
    ],
)
def test_model_has_the_price_of_its_seller(model, provider, listed_model, seller):
    usage = Usage(input_tokens=1000, output_tokens=100)
    expected = calc_price(usage, listed_model, provider_id=seller, genai_request_timestamp=TIMESTAMP)
    assert compute_cost(model, provider) == pytest.approx(float(expected.total_price))


@pytest.mark.parametrize(
    ("model", "provider", "expected"),
    [
        ("deepseek-r1:8b", "ollama", 0),
        ("ollama_chat/mistral", None, 0),
        ("deepseek/deepseek-r1:free", "openai", 0),
        ("gpt-oss:120b-cloud", "ollama", None),
        ("deepseek-r1:8b", "openai", None),
        ("deepseek-chat", "groq", None),
        ("deepseek-r1", "vllm", None),
        ("hosted_vllm/deepseek-r1", None, None),
        ("whisper-1", "openai", None),
        ("openai/" * 60, None, None),
    ],
)
def test_local_free_and_unlisted_models_do_not_have_another_sellers_price(model, provider, expected):
    assert compute_cost(model, provider) == expected


@pytest.mark.parametrize(
    ("model", "fields", "expected"),
    [
        ("gpt-5", {"service_tier": "priority"}, 0.0045),
        ("gpt-5", {"service_tier": "flex"}, 0.001125),
        ("gpt-5", {"service_tier": "default"}, 0.00225),
        ("gpt-5", {"service_tier": "scale"}, None),
        ("gpt-5", {"service_tier": "priority", "provider": "azure"}, None),
        ("claude-haiku-4-5", {"service_tier": "batch"}, 0.00075),
        ("claude-haiku-4-5", {"cache_write_tokens": 1000, "cache_write_1h_tokens": 600}, 0.0022),
        ("gpt-audio", {"input_audio_tokens": 900, "output_audio_tokens": 50}, 0.03275),
        ("gpt-4o", {"input_audio_tokens": 900}, None),
        ("gpt-realtime", {"input_audio_tokens": 900, "cached_input_tokens": 500}, None),
        ("gpt-4o", {"input_tokens": 200, "cached_input_tokens": 800}, None),
        ("gpt-5", {"reasoning_tokens": 101}, None),
        ("claude-haiku-4-5", {"cache_write_1h_tokens": 1}, None),
    ],
)
def test_tiers_and_subtotals_have_their_own_price_or_none(model, fields, expected):
    assert compute_cost(model, **fields) == pytest.approx(expected)
