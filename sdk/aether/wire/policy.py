"""The guardrail policy schema. Unlike a run, a policy rejects unknown keys."""

import json
import re
from collections import Counter
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    StrictBool,
    StrictInt,
    StringConstraints,
    model_validator,
)

from aether.normalization.arguments import normalize_argument_key
from aether.wire.fields import (
    Amount,
    CaseInsensitiveEnum,
    Count,
    Id,
    Name,
    describe_unknown_name,
    normalize_id,
)

T = TypeVar("T")
MAX_RULES = 500
MAX_LIST_LENGTH = 10_000
MAX_PERIOD_SECONDS = 366 * 86_400

_StrippedName = Annotated[Name, StringConstraints(strip_whitespace=True)]
# Without normalization, extra whitespace or another Unicode form would leave a blocked name unmatched.
NormalizedName = Annotated[_StrippedName, AfterValidator(normalize_id)]
NameList = Annotated[list[NormalizedName], Field(max_length=MAX_LIST_LENGTH)]
RuleList = Annotated[list[T], Field(max_length=MAX_RULES)]
ValueList = Annotated[
    list[StrictBool | StrictInt | Annotated[FiniteFloat, Field(strict=True)] | Name],
    Field(max_length=MAX_LIST_LENGTH),
]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2_000)]


def _validate_dotted_name(name: str) -> str:
    """Reject JSONPath syntax, which matches no argument: an optional condition would always pass."""
    if re.search(r"^\$\.|\[[*\d]*\]", name):
        raise ValueError("write a dotted name, such as items.price, with no $ or brackets")
    return name


ArgumentName = Annotated[Id, AfterValidator(normalize_argument_key), AfterValidator(_validate_dotted_name)]
KeyList = Annotated[NameList, AfterValidator(lambda keys: list(map(normalize_argument_key, keys)))]


def _normalize_path_keys(path: str) -> str:
    """Normalize the keys of an SQL/JSON path. Its string literals are compared with exact values."""
    return re.sub(
        r'(?P<literal>"(?:[^"\\]|\\.)*")|\.\s*"(?:[^"\\]|\\.)*"|[^".]+',
        lambda match: match["literal"] or normalize_argument_key(match[0]),
        path,
    )


def parse_policy_json(text: bytes) -> Any:
    """Parse JSON and reject duplicate keys, since keeping only the last would silently drop rules."""

    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ValueError(f"the key {key[:100]!r} appears {count} times; merge them into one")
        return dict(pairs)

    return json.loads(text, object_pairs_hook=reject_duplicate_keys)


class Mode(CaseInsensitiveEnum):
    OBSERVE = "observe"
    WARN = "warn"
    BLOCK = "block"


class Scope(CaseInsensitiveEnum):
    RUN = "run"
    SESSION = "session"
    USER = "user"


class StrictModel(BaseModel):
    """Rejects unknown keys, since a misspelled key would silently disable a rule."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, fields: Any) -> Any:
        for key in fields if isinstance(fields, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(describe_unknown_name("key", key, cls.model_fields))
        return fields


class FunctionContract(StrictModel):
    required_keys: KeyList | None = None
    allowed_keys: KeyList | None = None
    allow_additional_keys: bool | None = Field(
        None, description="Defaults to false when allowed_keys is set."
    )


class ArgumentCondition(StrictModel):
    """Constraints on one argument of an action, or an SQL/JSON path predicate over all its arguments."""

    action: Id
    argument: ArgumentName | None = Field(
        None, description="A dotted path into objects and lists: items.price."
    )
    min: FiniteFloat | None = None
    max: FiniteFloat | None = None
    one_of: ValueList | None = None
    none_of: ValueList | None = None
    matches: Text | None = Field(None, description="A regular expression for the whole value.")
    optional: bool | None = Field(None, description="The argument may be absent or null.")
    path: Annotated[Text, AfterValidator(_normalize_path_keys)] | None = Field(
        None, description="For example: $.amount <= $.balance"
    )

    @model_validator(mode="after")
    def _validate_condition(self) -> Self:
        has_constraint = any(
            constraint is not None
            for constraint in (self.min, self.max, self.one_of, self.none_of, self.matches)
        )
        if self.path and (self.argument or has_constraint or self.optional):
            raise ValueError(
                "path cannot be combined with argument or its constraints; use a separate condition"
            )
        if not self.path and not (self.argument and has_constraint):
            raise ValueError("needs path, or argument with one of min, max, one_of, none_of and matches")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min must not be greater than max")
        return self


def _normalize_source(source: str) -> str:
    tool = source.removeprefix("tool:").strip()
    if source != "input" and not (source.startswith("tool:") and tool):
        raise ValueError(f"a source is input or tool:NAME, not {source[:100]!r}")
    return source if source == "input" else f"tool:{normalize_id(tool)}"


class ArgumentSource(StrictModel):
    """Where the value of one argument of an action may come from."""

    action: Id
    argument: ArgumentName = Field(description="A dotted path into objects and lists: payee.iban.")
    allowed_sources: RuleList[Annotated[_StrippedName, AfterValidator(_normalize_source)]] = Field(
        description="`input` for the user's messages, or `tool:NAME` for a field of that tool's result."
    )
    require_approval: bool = Field(False, description="Ask for approval instead of blocking.")


class Limit(StrictModel):
    """A limit on an action's call count, or on the sum of one of its arguments."""

    action: Id
    per: Scope = Scope.RUN
    period_seconds: int | None = Field(None, ge=1, le=MAX_PERIOD_SECONDS)
    max_calls: Count | None = None
    argument: ArgumentName | None = Field(None, description="The argument that max_sum applies to.")
    max_sum: Amount | None = None

    @model_validator(mode="after")
    def _validate_limit(self) -> Self:
        if self.max_calls is None and self.max_sum is None:
            raise ValueError("needs max_calls or max_sum")
        if (self.argument is None) != (self.max_sum is None):
            raise ValueError("max_sum and argument must be set together")
        if (self.per is Scope.RUN) != (self.period_seconds is None):
            raise ValueError(
                "period_seconds is required if per is user or session, and not allowed if per is run"
            )
        return self


class RequiredOrder(StrictModel):
    action: Id
    after: Id = Field(description="Must have succeeded earlier in the same run.")


class DynamicBaseline(StrictModel):
    """Selects the allow-lists that also accept the values observed in the workflow's clean runs."""

    decisions_from_history: bool = False
    actions_from_history: bool = False
    functions_from_history: bool = False
    tools_from_history: bool = False
    models_from_history: bool = False
    prompts_from_history: bool = False
    observations_before_guardrails: int | None = Field(None, ge=0, le=1_000, description="Defaults to 3.")
    max_observations: int | None = Field(None, ge=1, le=1_000_000)
    sliding_window_days: float | None = Field(None, gt=0, le=36_500)


class Policy(StrictModel):
    """An absent list restricts nothing; an empty allow-list allows nothing."""

    policy_id: Id | None = None
    tenant_id: Id | None = None
    workflow_id: Id | None = None
    description: Text | None = None
    mode: Mode = Mode.WARN
    allowed_decisions: NameList | dict[NormalizedName, NameList] | None = None
    allowed_actions: NameList | None = None
    blocked_actions: NameList | None = None
    require_approval_actions: NameList | None = None
    approval_ttl_seconds: int | None = Field(
        None, ge=1, le=MAX_PERIOD_SECONDS, description="Defaults to 3600."
    )
    allowed_functions: NameList | None = None
    blocked_functions: NameList | None = None
    allowed_tools: NameList | None = None
    blocked_tools: NameList | None = None
    allowed_models: NameList | None = None
    allowed_prompts: NameList | None = None
    dataset_version_policies: dict[NormalizedName, NameList] | None = Field(None, max_length=MAX_RULES)
    function_contracts: dict[NormalizedName, FunctionContract] | None = Field(None, max_length=MAX_RULES)
    argument_conditions: RuleList[ArgumentCondition] | None = None
    argument_sources: RuleList[ArgumentSource] | None = None
    limits: RuleList[Limit] | None = None
    required_order: RuleList[RequiredOrder] | None = None
    max_step_count: Count | None = None
    max_latency_ms: Amount | None = None
    max_tokens: Count | None = None
    max_cost_usd: Amount | None = None
    dynamic_baseline: DynamicBaseline | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_version_fields(cls, fields: Any) -> Any:
        """Ignore server-assigned fields, so that a policy read from the API can be submitted unchanged."""
        if not isinstance(fields, dict):
            return fields
        return {
            key: value for key, value in fields.items() if key not in ("version", "created_at", "created_by")
        }
