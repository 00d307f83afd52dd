"""Sessions: the runs of a workflow that share a `session_id`."""

from pydantic import Field

from aether.wire.response import Number, Page, ResponseModel, Timestamp


class SessionSummary(ResponseModel):
    session_id: str
    user_id: str | None = Field(description="That of the latest run that has one.")
    started_at: Timestamp
    last_active_at: Timestamp
    run_count: int = Field(description="A retried run counts once.")
    turn_count: int | None = Field(description="The user's messages. Null until a run has been indexed.")
    cost_usd: Number | None = Field(description="Includes superseded attempts.")
    unpriced_runs: int = Field(
        description="The attempts that `cost_usd` omits, because their cost is unknown."
    )
    scores: dict[str, Number | str] = Field(description="The mean over the runs, or the latest run's label.")
    last_message: str | None
    capped: bool = Field(description="The session has more than 1,000 runs; the figures cover the newest.")


class SessionPage(Page[SessionSummary]):
    total: int = Field(description="The number of sessions that match.")
    total_capped: bool = Field(description="More than 50,000 runs match; `total` covers the newest.")
