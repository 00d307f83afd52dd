from datetime import timedelta
from types import SimpleNamespace

from aether.evidence import Report
from aether_dashboard.components.evidence_report import position_events
from support.dashboard_data import make_april_date


def make_time(seconds):
    return make_april_date(1) + timedelta(seconds=seconds)


def test_uncalibrated_event_has_offset_but_no_interval():
    calibrated = SimpleNamespace(
        timestamp=make_time(9), earliest=make_time(1), corrected_at=make_time(2), latest=make_time(3)
    )
    uncalibrated = SimpleNamespace(timestamp=make_time(5), earliest=None, corrected_at=None, latest=None)
    events, length_ms = position_events(Report.model_construct(timeline=[uncalibrated, calibrated]))
    assert [(event.offset_ms, event.interval_ms) for event in events] == [(1000, (0, 2000)), (4000, None)]
    assert length_ms == 4000
