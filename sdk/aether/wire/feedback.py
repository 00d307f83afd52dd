"""People's feedback on a run."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from aether.limits import MAX_COMMENT_LENGTH
from aether.wire.fields import Id, Name, Time
from aether.wire.policy import StrictModel
from aether.wire.response import Number, ResponseModel, Timestamp
from aether.wire.run import RunReference, ScoreValue

THUMBS_SCORE = "thumbs"
"""The name of the score for thumbs up (true) or down (false)."""
LABEL_SCORE = "label"
MAX_FEEDBACK_SCORES = 20

_Scores = Annotated[dict[Id, ScoreValue], Field(max_length=MAX_FEEDBACK_SCORES)]
_Comment = Annotated[str, Field(max_length=MAX_COMMENT_LENGTH)]


class FeedbackRequest(StrictModel):
    """The caller's feedback. Its author and time are set by the server."""

    scores: _Scores = Field(default_factory=dict, description="A number, boolean or label by score name.")
    comment: _Comment | None = None

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        self.comment = (self.comment or "").strip() or None
        if not (self.scores or self.comment):
            raise ValueError("feedback needs a score or a comment; DELETE withdraws it")
        return self


class Feedback(ResponseModel):
    author: str = Field(description="The username of the key that gave it.")
    author_name: str
    scores: dict[str, bool | Number | str]
    comment: str | None
    scored_at: Timestamp


class ExportedFeedback(RunReference):
    """Feedback in an export. Only an admin may import it, because it names its author."""

    run_started_at: Time | None = Field(None, description="Selects an attempt. Defaults to the latest.")
    author: Id
    author_name: Name
    scores: _Scores
    comment: _Comment | None = None
    scored_at: Time
