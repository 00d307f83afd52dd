"""Sends one run synchronously and returns its assessment."""

from pydantic import ValidationError

from aether._transport.spool import Batch
from aether._transport.worker import INVALID_BATCH_STATUS_CODES, DeliveryWorker
from aether.client import ApiError
from aether.wire.assessment import Assessment, IngestResult
from aether.wire.fields import format_validation_error

BACKLOG_TIMEOUT_SECONDS = 2.0

# The first validation imports more of pydantic. Doing it here keeps that import under the import lock.
IngestResult.model_validate({"assessments": [Assessment(), {}]})


def send_for_assessment(worker: DeliveryWorker, batch: Batch, timeout: float) -> Assessment:
    """Send the one run in `batch`. If the request fails, enqueue the run for background delivery."""
    (line,) = batch.lines
    has_response = False
    try:
        if worker.backoff.is_rate_limited:
            return Assessment(reason=f"{worker.backoff.last_error}; the run will be delivered later")
        # Pending records go first: earlier runs are part of the baseline, and decisions are part of this run.
        if worker.has_pending_records and not worker.backoff.is_active:
            worker.request_delivery(min(timeout, BACKLOG_TIMEOUT_SECONDS))
        result = IngestResult.model_validate(worker.post_lines([line], timeout, assess=True))
        has_response = True
        if result.rejected:
            worker.handle_rejection(line, result.rejected[0].reason)
            return Assessment(reason=result.rejected[0].reason)
        return (
            result.assessments[0]
            if result.assessments
            else Assessment(reason="the response has no assessment")
        )
    except ApiError as error:
        if error.status not in INVALID_BATCH_STATUS_CODES:
            worker.backoff.record_failure(error)
        return Assessment(reason=f"{error}; the run will be delivered later")
    except ValidationError as error:
        return Assessment(reason=f"the response is invalid: {format_validation_error(error)}")
    finally:
        if not has_response:
            worker.enqueue_line(line)
        batch.delete()
