import random
from unittest.mock import patch

import pytest

from aether.masking import MASKED
from support.runs import make_run

RUN_COUNT = 150


def make_swap_run(tenant, index, token, secrets):
    arguments = {"token": token, "amount": 5} | secrets
    call = {"function_name": "swap", "arguments": arguments}
    step = {"name": "swap", "kind": "tool", "function_calls": [call]}
    return make_run(tenant, index, steps=[step], input_payload={"request": "swap now"} | secrets)


@pytest.mark.parametrize(
    "secrets",
    [{}, {"cvv": 123, "number": 4111111111111111}, {"STRIPE_KEY": "alpha-bravo", "card": "4242424242424242"}],
)
def test_values_that_the_last_release_masked_differently_are_not_drift(api, tenant, workflow_url, secrets):
    # The last release masked every `token`, and none of `secrets`.
    with patch("aether_ingest.ingestion.rows.mask_json", lambda body: body):
        api.ingest_runs([make_swap_run(tenant, index, MASKED, secrets) for index in range(RUN_COUNT)])
    tokens = random.Random(0).choices(["USDC", "WETH"], k=RUN_COUNT)
    api.ingest_runs(
        [make_swap_run(tenant, RUN_COUNT + index, token, secrets) for index, token in enumerate(tokens)]
    )
    runs = api.get(f"{workflow_url}/history", limit=1000)["items"]
    assert len(runs) == 2 * RUN_COUNT
    assert [run["signal_kinds"] for run in runs if run["signal_kinds"]] == []
    assert api.get(f"{workflow_url}/alerts")["items"] == []
