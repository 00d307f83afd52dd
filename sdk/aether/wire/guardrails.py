"""Stored policies, backtests, incidents, waivers and approval requests."""

from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field, GetJsonSchemaHandler
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

from aether.wire.assessment import Verdict, Violation
from aether.wire.policy import Mode, Policy
from aether.wire.response import DocumentedAs, ResponseModel, Timestamp

ApprovalRequestState = Literal["pending", "approved", "used", "denied", "timed_out", "expired"]
PolicyDocument = Annotated[dict[str, Any], DocumentedAs(Policy)]
"""A policy as the JSON document that users edit. `Policy.model_validate` gives typed access to its rules."""
RunStored = Annotated[bool, Field(description="False until the run has ended and arrived.")]


class StoredPolicy(ResponseModel):
    """One version of a policy. Its rules are extra fields, so one that no longer validates is readable."""

    policy_id: str
    tenant_id: str
    workflow_id: str
    mode: Mode
    description: str | None = None
    version: int
    created_by: str
    created_at: Timestamp

    def to_document(self) -> PolicyDocument:
        """The policy without `version`, `created_by` and `created_at`."""
        return self.model_dump(
            mode="json", exclude_unset=True, exclude={"version", "created_by", "created_at"}
        )

    @classmethod
    def __get_pydantic_json_schema__(
        cls, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        """Document the rules too."""
        json_schema = handler(schema)
        policy_schema = handler.resolve_ref_schema(handler(Policy.__pydantic_core_schema__))
        definition = handler.resolve_ref_schema(json_schema)
        definition["properties"] = policy_schema["properties"] | definition["properties"]
        return json_schema


class PolicyMode(ResponseModel):
    mode: Literal["none", "observe", "warn", "block"]


class PolicyRule(ResponseModel):
    rule: str = Field(description="The name by which a waiver refers to the rule.")
    kind: str
    settings: dict[str, Any] | None = Field(
        default=None, description="Only for a condition, source or limit."
    )
    warming_up: bool | None = Field(default=None, description="Only for a rule that learns from history.")
    learned: list[str] | None = Field(default=None, description="Only for a rule that learns from history.")


class BacktestExample(ResponseModel):
    run_id: str
    summary: str


class BacktestRule(ResponseModel):
    rule: str
    kind: str
    runs: int
    examples: list[BacktestExample]


class Backtest(ResponseModel):
    mode: Mode
    runs: int
    since: Timestamp | None
    until: Timestamp | None
    violating: int
    warned: int
    blocked: int = Field(description="Runs that would get the verdict block. Only checked calls are stopped.")
    untraced: int = Field(
        default=0, description="Runs that were stored without sources, which `argument_sources` skipped."
    )
    rules: list[BacktestRule]


class Incident(ResponseModel):
    tenant_id: str
    workflow_id: str
    environment: str
    run_id: str | None
    attempt_id: str | None = None
    run_stored: RunStored = True
    id: int
    created_at: Timestamp
    policy_id: str | None
    policy_version: int | None
    mode: Mode
    verdict: Verdict
    stopped: bool = Field(description="Whether its worst violation was stopped before it ran.")
    stopped_calls: int
    violations: list[Violation]
    summary: str
    accepted_at: Timestamp | None
    accepted_by: str | None
    note: str | None


class Waiver(ResponseModel):
    id: int
    rule: str
    reason: str
    expires_at: Timestamp
    created_by: str
    created_at: Timestamp
    revoked_by: str | None
    active: bool


class RevokedWaiver(Waiver):
    restored_rules: list[str] = Field(
        description="Its rules in the current policy that no waiver covers now."
    )
    remaining_waivers: list[Waiver] = Field(description="Those that still cover one, latest expiry first.")

    def describe_effect(
        self, format_time: Callable[[datetime], str], format_rule: Callable[[str], str] = str
    ) -> str:
        """Say what is in force after the revocation."""
        clauses = [f"{format_rule(rule)} applies again" for rule in self.restored_rules]
        last_waivers = {waiver.rule: waiver for waiver in reversed(self.remaining_waivers)}
        clauses += [
            f"{format_rule(rule)} is still waived by {waiver.created_by} "
            f"until {format_time(waiver.expires_at)}"
            for rule, waiver in last_waivers.items()
        ]
        return "; ".join(clauses) or f"{format_rule(self.rule)} is no longer in the policy"


class ApprovalRequest(ResponseModel):
    tenant_id: str
    workflow_id: str
    environment: str
    run_id: str | None
    attempt_id: str | None = None
    run_stored: RunStored = True
    id: int
    user_id: str | None
    action: str
    arguments: Any = Field(description="The arguments of the call, with secrets masked.")
    reason: str | None = Field(default=None, description="Where an argument came from, if that is the cause.")
    policy_version: int | None
    state: ApprovalRequestState
    requested_at: Timestamp
    expires_at: Timestamp
    decided_at: Timestamp | None
    decided_by: str | None
    note: str | None
    used_at: Timestamp | None
