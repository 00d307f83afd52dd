"""Which values of a score are better."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from aether.wire.fields import Id
from aether.wire.policy import StrictModel
from aether.wire.response import ResponseModel

Direction = Literal["higher", "lower", "neutral"]
_Labels = Annotated[list[Id], Field(max_length=100)]


class ScoreDirectionRequest(StrictModel):
    """Labels such as `pass` and `fail` keep their meaning, unless they are listed or the score is neutral."""

    direction: Direction = Field(description="Which numbers are better. A neutral score never gates.")
    good_labels: _Labels = Field(default_factory=list)
    bad_labels: _Labels = Field(default_factory=list)

    @model_validator(mode="after")
    def _require_disjoint_labels(self) -> Self:
        good_labels = {label.strip().lower() for label in self.good_labels}
        for label in self.bad_labels:
            if label.strip().lower() in good_labels:
                raise ValueError(f"the label {label!r} cannot be both good and bad")
        return self


class ScoreDirection(ResponseModel):
    name: str
    direction: Direction
    good_labels: list[str]
    bad_labels: list[str]
    neutral_labels: list[str] = Field(description="Up to 50 recent labels that are neither good nor bad.")
    is_default: bool = Field(description="Nothing is stored, and the direction is inferred from the name.")
