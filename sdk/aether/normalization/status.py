"""The status of a step or run that ends with an exception."""

from typing import Any

from aether._serialization.serializer import describe_error

# Keyed by class name, because a span has only the name, and so that no framework has to be imported.
_STATUS_BY_CLASS_NAME = {
    "WorkflowGuardrailStop": "blocked",
    "ApprovalPending": "paused",
    "GraphInterrupt": "paused",
    "GraphBubbleUp": "success",
    "CancelledError": "cancelled",
    "GeneratorExit": "cancelled",
    "KeyboardInterrupt": "cancelled",
}
_GROUP_STATUS_PRECEDENCE = ("blocked", "failed", "paused", "cancelled")


def get_exception_class_status(class_name: str) -> str | None:
    """Return the status for a control-flow exception, or None. `class_name` can include its module."""
    return _STATUS_BY_CLASS_NAME.get(class_name.rpartition(".")[2])


def get_exception_outcome(error: object) -> dict[str, Any]:
    """Return the `status` and `error` fields for an exception, or for an error value that a caller passed."""
    if not isinstance(error, BaseException):
        return {} if isinstance(error, str) and not error else {"status": "failed", "error": error}
    if isinstance(error, SystemExit) and not error.code:
        return {}
    if isinstance(error, BaseExceptionGroup):
        return _merge_outcomes([get_exception_outcome(member) for member in error.exceptions])
    # The most derived class that has a status determines the result.
    statuses = (get_exception_class_status(base.__name__) for base in type(error).__mro__)
    status = next(filter(None, statuses), "failed")
    if status in ("failed", "blocked"):
        return {"status": status, "error": describe_error(error)}
    return {"status": status}


def _merge_outcomes(outcomes: list[dict[str, Any]]) -> dict[str, Any]:
    statuses = {outcome.get("status") for outcome in outcomes}
    status = next((candidate for candidate in _GROUP_STATUS_PRECEDENCE if candidate in statuses), "success")
    message = "; ".join(outcome["error"] for outcome in outcomes if "error" in outcome)
    return {"status": status, "error": message} if message else {"status": status}
