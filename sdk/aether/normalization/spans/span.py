"""A span, independent of the format that it arrived in."""

from typing import Any, TypedDict

Attributes = dict[str, Any]
StepFields = dict[str, Any]


class Span(TypedDict):
    """A decoded span. Staged spans are stored as JSON with these keys. Times are Unix nanoseconds."""

    id: str
    parent: str | None
    remote_parent: bool
    name: str
    start: int
    end: int
    error: str | None
    """The status message of a span that failed, which may be empty."""
    attributes: Attributes
    events: list[dict[str, Any]]
    links: list[dict[str, Any]]
