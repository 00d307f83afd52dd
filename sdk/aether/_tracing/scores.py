"""Scores that are sent separately from their run."""

from datetime import UTC, datetime
from typing import Any

from aether._logging import log_internal_error
from aether._serialization.redaction import redact_value
from aether._serialization.serializer import snapshot_value
from aether._tracing.delivery import wait_if_serverless
from aether._transport.worker import DeliveryWorker


def convert_score_value(value: Any) -> Any:
    """Return `value` as JSON. A Decimal would otherwise become a string, which is a label."""
    return float(value) if type(value).__name__ == "Decimal" else snapshot_value(value)


def redact_comment(worker: DeliveryWorker, comment: Any) -> Any:
    try:
        return redact_value(comment, worker.settings.shapes_only)
    except Exception as error:
        log_internal_error(error)
        return None


def send_score(
    worker: DeliveryWorker, run_ids: dict[str, str | None], name: str, value: Any, comment: Any
) -> None:
    try:
        record = {
            **run_ids,
            "name": name,
            "value": convert_score_value(value),
            "scored_at": datetime.now(UTC),
        }
        record = snapshot_value(record)
        if comment is not None:
            record["comment"] = redact_comment(worker, comment)
        worker.enqueue_record("scores", record)
        wait_if_serverless(worker)
    except Exception as error:
        log_internal_error(error)
