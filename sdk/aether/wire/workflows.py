"""Workflow summaries, timelines and token usage."""

from typing import Literal

from pydantic import Field

from aether.wire.response import CountedPage, Number, ResponseModel, Timestamp

TimelineGrain = Literal["hour", "day"]
UsageGrouping = Literal["model", "user", "day"]


class OpenRunReport(ResponseModel):
    """The latest progress report of a run that has not finished."""

    run_id: str
    environment: str
    started_at: Timestamp
    step_count: int
    last_step: str | None
    reported_at: Timestamp


class WorkflowOpenRun(OpenRunReport):
    tenant_id: str
    workflow_id: str


class TrendPoint(ResponseModel):
    period: Timestamp
    runs: int
    flagged: int


class UsageTotals(ResponseModel):
    key: str | None = Field(description="The model, user id or day; null for calls without one.")
    calls: int
    unpriced_calls: int
    input_tokens: int
    output_tokens: int
    cached_input_tokens: int
    cost_usd: Number | None


class WorkflowSummary(ResponseModel):
    id: int
    tenant_id: str
    workflow_id: str
    environments: list[str]
    runs: int
    success_rate: Number | None
    flagged_runs: int
    violating_runs: int
    stopped_runs: int = Field(description="The violating runs that were stopped.")
    mean_latency_ms: Number | None
    cost_usd: Number | None
    priced_runs: int
    simulated: bool
    last_seen_at: Timestamp | None
    open_alerts: int
    waiting_runs: int = Field(description="Runs that are queued for assessment, counted up to 10,000.")
    set_aside_runs: int = Field(description="Runs whose assessment failed.")
    lost_records: dict[str, int] = Field(description="Records that SDKs dropped, by reason.")
    open_runs: list[OpenRunReport] = Field(description="The 20 newest. `GET /open-runs` lists all.")
    trend: list[TrendPoint] = Field(description="The latest 14 days that have runs, oldest first.")
    usage: UsageTotals | None = Field(None, description="Null unless requested with `usage=true`.")


class TimelinePoint(ResponseModel):
    period: Timestamp
    runs: int
    successes: int
    failures: int
    flagged: int
    warned: int
    blocked: int
    stopped: int = Field(description="The warned and blocked runs that were stopped.")
    mean_steps: Number
    mean_latency_ms: Number | None
    mean_tokens: Number | None
    mean_cost_usd: Number | None


class Timeline(ResponseModel):
    grain: TimelineGrain
    items: list[TimelinePoint]


class UsageReport(CountedPage[UsageTotals]):
    """The most expensive items come first, or the latest days."""

    by: UsageGrouping
    totals: UsageTotals = Field(description="The sum over all pages.")
