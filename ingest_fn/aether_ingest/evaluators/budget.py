"""Model calls under a daily budget that all instances of the function share."""

import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypedDict

from pydantic_core import to_json

from aether.wire.error_codes import ErrorCode
from aether.wire.response import EmptyResponse
from aether.wire.run import Step
from aether_ingest.cancellation import cancellation_event
from aether_ingest.database import Database, Operation
from aether_ingest.errors import ApiException
from aether_ingest.evaluators.endpoint import (
    MAX_OUTPUT_TOKENS,
    ModelError,
    request_completion,
    require_chat_model,
)
from aether_ingest.extraction.pricing import compute_step_cost
from aether_ingest.operations import WorkflowKey

# US dollars per million tokens for a model without a price. Few models cost more.
ASSUMED_INPUT_PRICE, ASSUMED_OUTPUT_PRICE = 15, 75
_POLL_INTERVAL_SECONDS = 0.25
_REASONING_PATTERN = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)


class _Charge(WorkflowKey):
    account: str
    amount_usd: float


class _ReservationArguments(_Charge):
    budget_usd: float


class _Reservation(TypedDict):
    day: str | None
    is_exhausted: bool


class _SettlementArguments(_Charge):
    day: str
    cost_usd: float


RESERVE_COST = Operation[_ReservationArguments, _Reservation]("reserve_model_cost")
SETTLE_COST = Operation[_SettlementArguments, EmptyResponse]("settle_model_cost")


@dataclass(frozen=True)
class Budget:
    workflow: WorkflowKey
    account: str
    daily_usd: float


class BudgetError(ApiException):
    """`is_exhausted` is false if the call may fit once the calls in progress have reported their cost."""

    def __init__(self, budget: Budget, amount_usd: float, *, is_exhausted: bool) -> None:
        message = (
            f"this call may cost ${amount_usd:.3g}, which is more than remains of "
            f"the daily budget of ${budget.daily_usd:g}"
        )
        super().__init__(429, ErrorCode.BUDGET_EXCEEDED, message)
        self.is_exhausted = is_exhausted


def compute_listed_cost(model: str, input_tokens: int, output_tokens: int) -> float | None:
    step = Step(name="judge", model=model, input_tokens=input_tokens, output_tokens=output_tokens)
    return compute_step_cost(step, datetime.now(UTC))


def _compute_cost(model: str, input_tokens: int, output_tokens: int) -> float:
    cost = compute_listed_cost(model, input_tokens, output_tokens)
    assumed_cost = (input_tokens * ASSUMED_INPUT_PRICE + output_tokens * ASSUMED_OUTPUT_PRICE) / 1e6
    return assumed_cost if cost is None else cost


def _reserve_cost(db: Database, budget: Budget, charge: _Charge, deadline: float) -> str:
    """Return the day that was charged. Wait up to half of the remaining time for other calls to settle."""
    wait_deadline = (time.monotonic() + deadline) / 2
    while True:
        reservation = db.execute(RESERVE_COST, {**charge, "budget_usd": budget.daily_usd})
        if reservation["day"] is not None:
            return reservation["day"]
        if reservation["is_exhausted"] or time.monotonic() >= wait_deadline:
            raise BudgetError(budget, charge["amount_usd"], is_exhausted=reservation["is_exhausted"])
        time.sleep(_POLL_INTERVAL_SECONDS)


def generate_answer(
    db: Database,
    budget: Budget,
    instructions: str,
    data: object,
    deadline: float,
    schema: dict[str, Any] | None = None,
) -> str:
    """Send `instructions` as the system message and `data` as JSON, and return the model's complete text.

    Raises BudgetError or ModelError. A call whose cost is unknown is charged its maximum.
    """
    model = require_chat_model(db.settings)
    messages = [
        {"role": "system", "content": instructions},
        {"role": "user", "content": to_json(data, inf_nan_mode="strings").decode()},
    ]
    # A token has at least one byte. The JSON syntax stands for the tokens of the chat template.
    cost = max_cost = _compute_cost(model, len(to_json([messages, schema])), MAX_OUTPUT_TOKENS)
    charge: _Charge = {**budget.workflow, "account": budget.account, "amount_usd": max_cost}
    day = _reserve_cost(db, budget, charge, deadline)
    try:
        completion = request_completion(db.settings, messages, schema, deadline)
        if (usage := completion.usage) and usage.prompt_tokens:
            # Some providers count reasoning tokens only in the total.
            output_tokens = max(usage.completion_tokens, usage.total_tokens - usage.prompt_tokens)
            cost = _compute_cost(model, usage.prompt_tokens, output_tokens)
    except ModelError as error:
        cost = max_cost if error.may_be_billed else 0
        raise
    finally:
        with cancellation_event.set(None):
            db.execute(SETTLE_COST, {**charge, "day": day, "cost_usd": cost})
    choice = completion.choices[0]
    if choice.finish_reason == "length":
        raise ModelError("the model's answer was cut off at its token limit")
    if not (text := _REASONING_PATTERN.sub("", choice.message.content or "").strip()):
        raise ModelError("the model's answer is empty")
    return text
