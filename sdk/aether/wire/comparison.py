"""The variants of a workflow, and the statistical comparison of two of them."""

import math
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from aether.wire.response import Number, ResponseModel, Timestamp

VariantDimension = Literal["version", "model", "prompt", "environment", "tag", "period"]
MetricVerdict = Literal["too_few_runs", "no_difference", "negligible", "changed", "better", "worse"]
GateStatus = Literal["passed", "regressed", "below_minimum", "missing", "too_few_runs"]

EXIT_REGRESSION = 3
EXIT_INCONCLUSIVE = 4


def _validate_minimum(entry: str) -> str:
    name, _, value = entry.rpartition("=")
    try:
        threshold = float(value)
    except ValueError:
        threshold = math.nan
    if not name.strip() or not abs(threshold) <= 1e15:
        raise ValueError(f"{entry!r} is not NAME=NUMBER, such as correct=0.9")
    return f"{name.strip()}={round(threshold, 15)}"


class GateOptions(BaseModel):
    confidence: float = Field(
        default=0.95, ge=0.5, le=0.9999, description="The probability that an unchanged variant passes."
    )
    tolerance: float = Field(
        default=0.02, ge=0, le=100, description="A smaller relative change is negligible."
    )
    allowance: float = Field(
        default=0.2, ge=0, le=100, description="The relative increase in cost, tokens or latency that passes."
    )
    min_score: list[Annotated[str, AfterValidator(_validate_minimum)]] = Field(
        default=[], description="NAME=NUMBER: the worst mean of a score, or of success_rate, that passes."
    )
    strict: bool = Field(
        default=False, description="Every run must succeed, and pass each pass-or-fail score."
    )
    gate_on: list[str] = Field(default=[], description="Only these scores and measures gate.")
    ignore: list[str] = Field(default=[], description="Scores and measures that do not gate.")
    lower_is_better: list[str] = Field(
        default=[], description="Scores for which lower is better, whatever their stored direction."
    )


class ComparisonOptions(GateOptions):
    environment: str | None = Field(default=None, description="Only this environment's runs.")
    max_runs: int = Field(
        default=2000, ge=10, le=20_000, description="How many of each variant's newest runs to use."
    )


class ComparisonQuery(ComparisonOptions):
    by: VariantDimension
    a: str = Field(description="The variant to compare against. A period is start/end; either may be empty.")
    b: str


class Variant(ResponseModel):
    by: VariantDimension
    value: str
    runs: int
    first_seen: Timestamp
    last_seen: Timestamp


class VariantList(ResponseModel):
    items: list[Variant]


class MetricComparison(ResponseModel):
    group: Literal["outcome", "behaviour"]
    metric: str
    unit: Literal["share", "mean"]
    runs_a: int
    runs_b: int
    value_a: Number | None
    value_b: Number | None
    difference: Number | None
    low: Number | None = Field(description="The lower bound of the interval for `difference`.")
    high: Number | None
    p_value: Number | None
    verdict: MetricVerdict
    gate: GateStatus | None = Field(description="Null for a row that does not gate.")
    paired_cases: int | None = Field(description="Null for an unpaired test.")
    detectable_difference: Number | None = Field(description="The test finds one this large 4 times in 5.")
    threshold: Number | None = Field(description="The row's value in `min_score`.")


class GateResult(ResponseModel, GateOptions):
    """The verdict on b. The first of `metrics` is the success rate, which covers every compared run."""

    a: str | None = Field(description="Null for an experiment with no baseline.")
    b: str
    runs_a: int
    runs_b: int
    regression: bool
    conclusive: bool
    summary: str
    metrics: list[MetricComparison]

    @property
    def exit_status(self) -> int:
        if self.regression:
            return EXIT_REGRESSION
        return 0 if self.conclusive else EXIT_INCONCLUSIVE


class Comparison(ComparisonQuery, GateResult):
    """The verdict on two variants of a workflow, with the query that selected them."""
