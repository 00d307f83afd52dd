from zoneinfo import ZoneInfo

from aether.wire.alerts import Alert, ShiftChange
from aether_dashboard.components import formatting
from aether_dashboard.components.markup import build_tag
from aether_dashboard.components.shift_changes import (
    build_alert_summary,
    compute_change_bars,
    highlight_feature_names,
)
from support.dashboard_data import make_april_date


def test_bars_show_typical_value_for_measure_and_rate_for_fact():
    fields = {"dimension": "measure", "subject": "", "value": "latency_ms", "before": 0.1, "after": 0.9}
    with_values = ShiftChange.model_construct(**fields, before_value=500, after_value=2000)
    without_values = ShiftChange.model_construct(**fields, before_value=None, after_value=None)
    assert compute_change_bars(with_values) == [("before", 0.25, "500 ms"), ("after", 1, "2 s")]
    assert compute_change_bars(without_values) == [("before", 0.1, "10%"), ("after", 0.9, "90%")]


def test_only_feature_names_in_backticks_are_highlighted():
    parts = highlight_feature_names(
        "`pay` in run `x`", [ShiftChange.model_construct(subject="", value="pay")]
    )
    assert build_tag("p", parts) == "<p><code>pay</code> in run `x`</p>"


def test_silence_summary_states_its_onset_in_the_time_zone(monkeypatch):
    monkeypatch.setattr(formatting, "get_time_zone", lambda: ZoneInfo("Asia/Tokyo"))
    summary = "No run has arrived since 2026-04-01 00:00 UTC."
    alert = Alert.model_construct(type="silence", summary=summary, onset_at=make_april_date(1))
    assert build_alert_summary(alert) == ["No run has arrived since Apr 1, 2026, 09:00 JST."]
