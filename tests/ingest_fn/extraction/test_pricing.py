import random

import pytest
from genai_prices import Usage, calc_price
from genai_prices.data import providers

from aether.settings import ConfigurationError
from aether.wire.run import Step
from aether_ingest.extraction import pricing
from support.runs import START, make_run


def make_model_step(model="gpt-4o", **fields):
    return {"name": "call", "kind": "llm", "model": model} | fields


def observe_metrics(api, tenant, *steps, **fields):
    api.observe_run(make_run(tenant, steps=list(steps), **fields))
    return api.get(f"/workflows/{tenant}/support/runs/run-0")["measures"]


def test_costs_match_genai_prices_for_every_listed_model():
    rng, compared_count = random.Random(1), 0
    for provider in providers:
        for model in provider.models:
            input_tokens = rng.choice([1_000, 150_000, 900_000])
            read_tokens, write_tokens, output_tokens = (
                rng.randrange(input_tokens // 2),
                rng.randrange(input_tokens // 2),
                rng.randrange(5_000),
            )
            usage = Usage(
                input_tokens=input_tokens,
                cache_read_tokens=read_tokens,
                cache_write_tokens=write_tokens,
                output_tokens=output_tokens,
            )
            try:
                expected = calc_price(usage, model.id, provider_id=provider.id, genai_request_timestamp=START)
            except LookupError:
                continue
            step = Step(
                **make_model_step(
                    model.id, provider=provider.id, input_tokens=input_tokens, output_tokens=output_tokens
                ),
                cached_input_tokens=read_tokens,
                cache_write_tokens=write_tokens,
            )
            cost = pricing.compute_step_cost(step, START)
            units = {unit for unit, price in vars(expected.model_price).items() if price is not None}
            is_billed_by_other_unit = units and not units & {"input_mtok", "requests_kcount"}
            if is_billed_by_other_unit or units & {"output_image_mtok", "output_video_mtok"}:
                assert cost is None, model.id
                continue
            assert cost == pytest.approx(float(expected.total_price)), (provider.id, model.id)
            compared_count += 1
    assert compared_count > 500


def test_parent_that_aggregates_child_tokens_is_not_counted(api, tenant):
    metrics = observe_metrics(
        api,
        tenant,
        make_model_step(step_id="parent", input_tokens=30, output_tokens=3),
        {"name": "between", "step_id": "between", "parent_step_id": "parent"},
        make_model_step(parent_step_id="between", input_tokens=10, output_tokens=1),
        make_model_step(parent_step_id="parent", input_tokens=20, output_tokens=2),
    )
    assert (metrics["input_tokens"], metrics["output_tokens"]) == (30, 3)
    assert metrics["step_costs"] == [None, None, pytest.approx(35e-6), pytest.approx(70e-6)]


def test_cached_tokens_are_included_in_input_and_use_the_cache_rate(api, tenant):
    metrics = observe_metrics(
        api, tenant, make_model_step("openai/gpt-4o", input_tokens=100, cached_input_tokens=90)
    )
    assert metrics["input_tokens"] == 100
    assert metrics["cost_usd"] == pytest.approx((10 * 2.5 + 90 * 1.25) / 1e6)
    assert metrics["status"] == {"latency": "measured", "tokens": "reported", "cost": "estimated"}


def test_unpriced_model_makes_the_cost_unknown(api, tenant, workflow_url):
    metrics = observe_metrics(
        api,
        tenant,
        make_model_step(input_tokens=100),
        make_model_step("our-own-model", input_tokens=50),
        user_id="u1",
    )
    assert (metrics["input_tokens"], metrics["cost_usd"], metrics["status"]["cost"]) == (
        150,
        None,
        "unavailable",
    )
    assert [(row["key"], row["cost_usd"]) for row in api.get(f"{workflow_url}/usage")["items"]] == [
        ("gpt-4o", pytest.approx(250e-6)),
        ("our-own-model", None),
    ]
    [user] = api.get(f"{workflow_url}/usage", by="user")["items"]
    assert (user["key"], user["calls"], user["unpriced_calls"]) == ("u1", 2, 1)
    assert [row["key"] for row in api.get(f"{workflow_url}/usage", by="day")["items"]] == ["2026-04-01"]


def test_call_without_token_counts_makes_the_total_unknown(api, tenant):
    assert (
        observe_metrics(api, tenant, make_model_step(input_tokens=100), make_model_step())["input_tokens"]
        is None
    )


def test_metric_marked_unavailable_is_unknown_despite_its_value(api, tenant, workflow_url):
    step = make_model_step(
        input_tokens=0, cost_usd=0, measure_status={"tokens": "unavailable", "cost": "unavailable"}
    )
    metrics = observe_metrics(api, tenant, step, latency_ms=0, measure_status={"latency": "unavailable"})
    assert (metrics["latency_ms"], metrics["input_tokens"], metrics["cost_usd"]) == (None, None, None)
    [hour] = api.get(f"{workflow_url}/timeline")["items"]
    assert (hour["mean_latency_ms"], hour["mean_tokens"], hour["mean_cost_usd"]) == (None, None, None)


def test_run_with_a_model_call_and_zero_duration_has_unknown_latency(api, tenant):
    assert (
        observe_metrics(api, tenant, make_model_step(), finished_at=START.isoformat())["latency_ms"] is None
    )


def test_reported_step_cost_is_used_unchanged(api, tenant):
    metrics = observe_metrics(
        api, tenant, make_model_step(input_tokens=100, cost_usd=0.5), {"name": "sms", "cost_usd": 0.25}
    )
    assert (metrics["cost_usd"], metrics["status"]["cost"]) == (0.75, "reported")


def clear_price_caches():
    pricing.load_price_overrides.cache_clear()
    pricing._get_price_tiers.cache_clear()


@pytest.fixture
def set_model_prices(monkeypatch):
    clear_price_caches()
    yield lambda text: monkeypatch.setenv("AETHER_MODEL_PRICES", text)
    clear_price_caches()


def test_price_override_takes_precedence(api, tenant, set_model_prices):
    set_model_prices('{"gpt-4o": {"input_mtok": 1, "output_mtok": 2}}')
    assert (
        observe_metrics(api, tenant, make_model_step(input_tokens=10**6, output_tokens=10**6))["cost_usd"]
        == 3
    )


def test_invalid_price_setting_fails_at_startup(create_api, set_model_prices):
    set_model_prices('{"m": {"input": 1}}')
    with pytest.raises(ConfigurationError, match=r"AETHER_MODEL_PRICES: .*m\.input"):
        create_api()
