import pytest

from aether.normalization.token_usage import read_langchain_response

TOTALS = {"input_tokens": 100, "output_tokens": 10}


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        (
            {
                "input_token_details": {
                    "cache_creation": 0,
                    "ephemeral_5m_input_tokens": 30,
                    "ephemeral_1h_input_tokens": 60,
                }
            },
            {"cache_write_tokens": 90, "cache_write_1h_tokens": 60},
        ),
        (
            {
                "input_token_details": {"flex_cache_read": 90, "flex": 10},
                "output_token_details": {"flex_reasoning": 4},
            },
            {"cached_input_tokens": 90, "reasoning_tokens": 4, "service_tier": "flex"},
        ),
        (
            {"output_token_details": {"reasoning": 50}, "total_tokens": 160},
            {"output_tokens": 60, "reasoning_tokens": 50},
        ),
        ({"total_cost": 0}, {"input_tokens": 0, "output_tokens": 0, "cost_usd": 0}),
    ],
    ids=["cache lifetimes", "service tier", "reasoning outside the output", "local cache hit"],
)
def test_usage_metadata_is_converted_to_step_fields(usage, expected):
    assert read_langchain_response(TOTALS | usage, {}) == TOTALS | expected


def test_names_that_a_stream_repeats_are_collapsed():
    fields = read_langchain_response(None, {"model_name": "gpt-5gpt-5", "service_tier": "flexflexflex"})
    assert fields == {"model": "gpt-5", "service_tier": "flex"}
