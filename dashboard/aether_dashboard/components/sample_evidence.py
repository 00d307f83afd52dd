"""Simulated evidence for the sample report on the Audit page."""

from datetime import UTC, datetime, timedelta
from uuid import UUID

SAMPLE_DESCRIPTION = (
    "The agent says that it refunded once and sent an email. The journal has two refunds and no email."
)
_START_TIME = datetime(2026, 4, 1, 9, tzinfo=UTC)
_SIGNALS = ("order.lookup", "refund.issue", "email.send")


def _build_event(
    event_number: int, source_id: str, elapsed_ms: int, offset_ms: int, uncertainty_ms: int
) -> dict[str, object]:
    return {
        "event_id": UUID(int=event_number << 96),
        "parent_event_id": UUID(int=event_number - 1 << 96) if event_number > 1 else None,
        "trace_id": UUID(int=1),
        "execution_id": UUID(int=2),
        "source_id": source_id,
        "layer": "agent" if source_id == "support-agent" else "runtime",
        "signal": _SIGNALS[event_number - 1],
        "outcome": "success",
        "value": 1,
        "unit": "count",
        "timestamp": _START_TIME + timedelta(milliseconds=elapsed_ms + offset_ms),
        "clock_offset_ms": offset_ms,
        "uncertainty_ms": uncertainty_ms,
    }


def build_sample_evidence(tenant_id: str) -> dict[str, object]:
    observations = [
        _build_event(event_number, "support-agent", elapsed_ms, 0, 10)
        for event_number, elapsed_ms in ((1, 60), (2, 480), (3, 900))
    ]
    witnesses = [
        _build_event(event_number, "payment-journal", elapsed_ms, 250, 45)
        for event_number, elapsed_ms in ((1, 45), (2, 420), (2, 610))
    ]
    return {
        "tenant_id": tenant_id,
        "run_id": UUID(int=3),
        "observations": observations,
        "witnesses": witnesses,
    }
