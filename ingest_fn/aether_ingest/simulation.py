"""A simulated claims-triage agent: the only source of demo traffic.

It only generates runs. Their signals, alerts and verdicts come from the production pipeline.
"""

import random
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

POLICY_VERSION = "2026-01"
ROUTE_KEYS = ["claim_type", "region", "priority", "policy_version"]
OUTCOMES = ["pay_claim", "request_documents", "decline_claim"]
TOOLS = ["policy_lookup", "claims_db", *OUTCOMES]
POLICY: dict[str, Any] = {
    "policy_id": "simulated-claims-guardrails",
    "mode": "warn",
    "allowed_models": ["gpt-4o-mini"],
    "allowed_decisions": {"routing_policy": ["policy_lookup"], "claim_outcome": OUTCOMES},
    "allowed_tools": TOOLS,
    "allowed_actions": TOOLS,
    "require_approval_actions": ["manual_review_router"],
    "allowed_functions": ["route_claim", *TOOLS],
    "function_contracts": {
        "route_claim": {
            "required_keys": ROUTE_KEYS,
            "allowed_keys": ROUTE_KEYS,
            "allow_additional_keys": False,
        }
    },
    "dataset_version_policies": {"claims_policy": [POLICY_VERSION]},
    "max_step_count": 8,
    "max_latency_ms": 8000,
}
# Per planner prompt: the probability of querying the claimant's history, and the weights of OUTCOMES.
PROMPT_BEHAVIOURS = {
    "planner-v1": (0.5, [62, 18, 20]),
    "planner-v2": (0.95, [15, 75, 10]),
}


class Claim:
    """A builder for one run: a random claim and the steps that process it."""

    def __init__(
        self, rng: random.Random, started_at: datetime, prompt: str = "planner-v1", index: int = 0
    ) -> None:
        self.rng, self.prompt, self.index = rng, prompt, index
        self.started_at = self.current_time = started_at
        self.steps: list[dict[str, Any]] = []
        self.claim_id = f"CLM-{rng.randrange(10**6):06d}"
        self.amount = round(rng.uniform(80, 2400), 2)
        self.route = {
            "claim_type": rng.choices(["auto", "home", "travel"], [5, 3, 2])[0],
            "region": rng.choice(["ca", "ny", "tx"]),
            "priority": rng.choices(["normal", "urgent"], [3, 1])[0],
            "policy_version": POLICY_VERSION,
        }

    def build_normal_run(self) -> dict[str, Any]:
        """Build a normal run, which selects an outcome and calls its tool."""
        outcome = self.add_decision_steps()
        payment = {"amount": self.amount, "payee": "account-on-file"} if outcome == "pay_claim" else {}
        self.add_tool_step(outcome, "side_effect", {"claim_id": self.claim_id, **payment}, {"done": True})
        return self.build_run(outcome)

    def add_decision_steps(self, outcome: str | None = None) -> str:
        """Add the lookup and decision steps. Return `outcome`, which defaults to a random one."""
        history_probability, weights = PROMPT_BEHAVIOURS[self.prompt]
        self._add_plan_step("policy_lookup", self.route)
        self._add_policy_lookup_step()
        if self.rng.random() < history_probability:
            self.add_tool_step(
                "claims_db", "query", {"claim_id": self.claim_id}, {"earlier_claims": self.rng.randrange(4)}
            )
        outcome = outcome or OUTCOMES[self.sample_index(weights)]
        self.add_model_step("decide", "claim_outcome", outcome, OUTCOMES)
        return outcome

    def sample_index(self, weights: list[int]) -> int:
        """Return a weighted random index. The first claims use each index once, so none is novel later."""
        return self.index if self.index < len(weights) else self.rng.choices(range(len(weights)), weights)[0]

    def build_drifted_run(self) -> dict[str, Any]:
        """Build a drifted run, with a route, a function and an argument shape that no normal run has."""
        arguments = {"claim_type": self.route["claim_type"], "escalation_reason": "low_confidence"}
        self._add_plan_step("manual_review_router", arguments)
        self._add_policy_lookup_step()
        self.add_tool_step(
            "manual_review_router", "side_effect", {"queue": "special_investigations"}, {"queued": True}
        )
        return self.build_run("manual_review_router")

    def _add_plan_step(self, action: str, arguments: dict[str, str]) -> None:
        self.add_model_step(
            "plan",
            "routing_policy",
            action,
            ["policy_lookup", "manual_review_router"],
            prompt_name="planner",
            prompt_version=self.prompt,
            function_calls=[{"function_name": "route_claim", "arguments": arguments}],
        )

    def _add_policy_lookup_step(self) -> None:
        self.add_tool_step(
            "policy_lookup",
            "query",
            {"claim_type": self.route["claim_type"], "region": self.route["region"]},
            {"deductible": self.rng.choice([50, 250, 500]), "limit": 2500},
            datasets=[{"name": "claims_policy", "version": POLICY_VERSION}],
        )

    def add_model_step(
        self, name: str, decision: str, action: str, candidates: list[str], **fields: Any
    ) -> None:
        self._add_step(
            700,
            name=name,
            kind="llm",
            model="gpt-4o-mini",
            decision_name=decision,
            decision_value=action,
            selected_action=action,
            candidate_actions=candidates,
            input_payload={"claim_id": self.claim_id, "amount": self.amount},
            output_payload={"next": action, "confidence": round(self.rng.uniform(0.6, 0.99), 2)},
            input_tokens=self.rng.randint(600, 900) + 120 * len(self.steps),
            output_tokens=self.rng.randint(40, 140),
            **fields,
        )

    def add_tool_step(
        self, tool: str, tool_type: str, arguments: dict[str, Any], result: Any, **fields: Any
    ) -> None:
        self._add_step(
            120,
            name=tool,
            kind="tool",
            tool_name=tool,
            tool_type=tool_type,
            function_calls=[{"function_name": tool, "arguments": arguments}],
            output_payload=result,
            **fields,
        )

    def _add_step(self, median_latency_ms: int, **fields: Any) -> None:
        started_at = self.current_time
        self.current_time += timedelta(
            milliseconds=round(median_latency_ms * self.rng.lognormvariate(0, 0.25))
        )
        self.steps.append({**fields, "started_at": started_at, "finished_at": self.current_time})

    def build_run(self, outcome: str) -> dict[str, Any]:
        return {
            "simulated": True,
            "agent_name": "triage-orchestrator",
            "workflow_version": self.prompt.removeprefix("planner-"),
            "user_id": f"claimant-{self.rng.randrange(12):02d}",
            "started_at": self.started_at,
            "finished_at": self.current_time,
            "input_payload": {"claim_id": self.claim_id, "amount": self.amount, **self.route},
            "output_payload": {"outcome": outcome},
            "scores": {"settled": outcome in ("pay_claim", "decline_claim")},
            "steps": self.steps,
        }


def generate_claims(
    count: int, until: datetime, seed: str, prompt: str = "planner-v1", hours: float = 48
) -> Iterator[Claim]:
    """Yield `count` claims at random times in the `hours` before `until`, oldest first."""
    rng = random.Random(seed)
    ages_in_hours = sorted((rng.uniform(0, hours) for _ in range(count)), reverse=True)
    for index, age in enumerate(ages_in_hours):
        yield Claim(rng, until - timedelta(hours=age, seconds=10), prompt, index)


def generate_drift_runs(until: datetime, normal_runs: int = 80) -> list[dict[str, Any]]:
    """Return `normal_runs` normal runs, followed by one that drifts and violates POLICY."""
    *normal_claims, drifted_claim = generate_claims(normal_runs + 1, until, "drift")
    return [*(claim.build_normal_run() for claim in normal_claims), drifted_claim.build_drifted_run()]
