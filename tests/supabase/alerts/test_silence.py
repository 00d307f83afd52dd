import random
from datetime import UTC, datetime, timedelta

import pytest

from support.runs import make_run
from support.traffic import subscribe_webhook

MONDAY = datetime(2026, 3, 2, tzinfo=UTC)


def make_past_runs(tenant, minutes, **fields):
    now = datetime.now(UTC)
    return [
        make_run(
            tenant,
            age_minutes,
            started_at=(now - timedelta(minutes=age_minutes)).isoformat(),
            finished_at=None,
            **fields,
        )
        for age_minutes in sorted(minutes, reverse=True)
    ]


def ingest_steady_runs(api, tenant, minutes, **fields):
    """Ingests runs of these ages after 8 days of activity, so that no test depends on the weekday."""
    api.ingest_runs(make_past_runs(tenant, minutes, **fields))
    api.execute_sql(
        "update aether.activity set active_ranges = active_ranges"
        " + multirange(tstzrange(lower(active_ranges) - interval '8 days', lower(active_ranges)))"
        " from aether.workflows where id = workflow and tenant_id = %s",
        tenant,
    )


def detect_silence_alerts(api, workflow_url):
    api.execute_sql("select aether.detect_silence()")
    return api.get(f"{workflow_url}/alerts", type="silence")["items"]


def get_silence_reason(api, hours, check_hour, outage_hours=()):
    """`hours` (the run start times), `check_hour` and `outage_hours` are offsets from MONDAY."""
    return api.execute_sql(
        "select aether.get_silence_reason(range_agg(tstzrange(t, t + interval '5 minutes')), %s, %s)"
        " as reason from unnest(%s) as started, date_bin('5 minutes', started, 'epoch') as t",
        *(
            MONDAY + timedelta(hours=check_hour),
            [MONDAY + timedelta(hours=hour) for hour in outage_hours],
            [MONDAY + timedelta(hours=hour) for hour in hours if hour < check_hour],
        ),
    )[0]["reason"]


def list_office_hours(end_hour):
    return [n / 12 for n in range(int(end_hour * 12)) if n // 288 % 7 < 5 and 9 <= n / 12 % 24 < 17]


def test_steady_runs_that_stop_raise_one_alert_which_the_next_run_resolves(api, tenant, workflow_url):
    list_events = subscribe_webhook(api, tenant)
    ingest_steady_runs(api, tenant, range(30, 90))
    detect_silence_alerts(api, workflow_url)
    (alert,) = detect_silence_alerts(api, workflow_url)
    assert (alert["state"], alert["severity"], alert["onset_run_id"]) == ("open", "high", "run-30")

    api.ingest_runs(make_past_runs(tenant, [105]))
    assert [item["state"] for item in detect_silence_alerts(api, workflow_url)] == ["open"]
    api.ingest_runs(make_past_runs(tenant, [0]))
    assert [item["state"] for item in detect_silence_alerts(api, workflow_url)] == ["resolved"]
    assert list_events() == ["silence", "silence_resolved"]


def test_closed_alert_can_be_reopened_until_runs_arrive(api, tenant, workflow_url):
    ingest_steady_runs(api, tenant, range(30, 90))
    (alert,) = detect_silence_alerts(api, workflow_url)
    alert_url = f"{workflow_url}/alerts/{alert['id']}"
    for action, state in [("resolve", "resolved"), ("reopen", "open"), ("accept", "accepted")]:
        api.post(f"{alert_url}/{action}")
        assert [item["state"] for item in detect_silence_alerts(api, workflow_url)] == [state]
    api.ingest_runs(make_past_runs(tenant, [0]))
    assert "runs have arrived since" in api.admin.post(f"{alert_url}/reopen").json()["detail"]


@pytest.mark.parametrize(
    ("minutes", "fields"),
    [
        pytest.param(range(2, 60), {}, id="still running"),
        pytest.param(range(30, 90), {"simulated": True}, id="simulated"),
        pytest.param(range(2000, 2060), {}, id="imported"),
    ],
)
def test_steady_runs_that_are_current_or_not_live_raise_no_alert(api, tenant, workflow_url, minutes, fields):
    ingest_steady_runs(api, tenant, minutes, **fields)
    assert detect_silence_alerts(api, workflow_url) == []


@pytest.mark.parametrize(
    "minutes",
    [
        pytest.param(range(30, 90), id="under a day of history"),
        pytest.param(range(60, 72), id="one short session"),
        pytest.param([60, 61, 62, 200, 201, 700, 701, 702, 703, 2000, 2001], id="irregular"),
    ],
)
def test_expected_inactivity_raises_no_alert(api, tenant, workflow_url, minutes):
    api.ingest_runs(make_past_runs(tenant, minutes))
    assert detect_silence_alerts(api, workflow_url) == []


def test_a_future_timestamp_does_not_postpone_the_check(api, tenant):
    api.ingest_runs([make_run(tenant, started_at="2999-01-01T00:00:00Z", finished_at=None)])
    query = "select check_at from aether.activity join aether.workflows on id = workflow where tenant_id = %s"
    assert api.execute_sql(query, tenant)[0]["check_at"] < datetime.now(UTC) + timedelta(minutes=30)


def test_nights_and_weekends_are_learned(api):
    for check_hour in range(7 * 24 + 10, 14 * 24 + 10, 3):
        assert get_silence_reason(api, list_office_hours(check_hour), check_hour) is None, check_hour


def test_a_daytime_outage_of_an_office_hours_workflow_is_detected(api):
    tuesday = 8 * 24
    assert "At these hours" in get_silence_reason(api, list_office_hours(tuesday + 11), tuesday + 13.5)
    assert "At these hours" in get_silence_reason(api, list_office_hours(tuesday), tuesday + 11)


def test_an_hourly_job_is_silent_after_three_hours(api):
    assert get_silence_reason(api, range(48), 49.5) is None
    assert get_silence_reason(api, range(48), 50.1) is not None


def test_poisson_arrivals_are_not_silence(api):
    rng, hours = random.Random(0), [0.0]
    while hours[-1] < 14 * 24:
        hours.append(hours[-1] + rng.expovariate(1 / 2))
    assert [check_hour for check_hour in hours[10:] if get_silence_reason(api, hours, check_hour)] == []


@pytest.mark.parametrize("utc_offset", [-8, 0, 9])
def test_an_office_hours_workflow_may_be_idle_on_its_first_weekend_but_no_longer(api, utc_offset):
    week = [hour - utc_offset for hour in list_office_hours(5 * 24)]
    monday = 7 * 24 + 9 - utc_offset
    assert [
        check_hour
        for check_hour in range(4 * 24 + 18 - utc_offset, monday, 2)
        if get_silence_reason(api, week, check_hour)
    ] == []
    assert get_silence_reason(api, week, monday + 3)


@pytest.mark.parametrize("utc_offset", [-8, 0, 9])
def test_a_workflow_that_runs_all_day_on_weekdays_may_be_idle_on_its_first_weekend(api, utc_offset):
    week = [n / 12 - utc_offset for n in range(5 * 288)]
    monday = 7 * 24 - utc_offset
    assert not any(get_silence_reason(api, week, hour) for hour in range(monday - 47, monday + 1, 6))
    assert get_silence_reason(api, week, monday + 20)
    assert get_silence_reason(api, week[: 3 * 288], 3 * 24 - utc_offset + 0.3)


def test_a_first_night_is_not_silence(api):
    assert not any(get_silence_reason(api, list_office_hours(24), hour) for hour in range(18, 34, 3))


def list_daily_cycle_hours(end_hour):
    """Poisson arrivals of 20 runs an hour from 9:00 to midnight, and 0.5 at night."""
    rng = random.Random(0)
    return [n / 60 for n in range(end_hour * 60) if rng.random() < (20 if n / 60 % 24 >= 9 else 0.5) / 60]


@pytest.mark.parametrize("outage_hour", [15 * 24 + 12, 15 * 24 + 21, 19 * 24 + 15])
def test_a_daytime_outage_is_detected_within_an_hour_despite_long_pauses_at_night(api, outage_hour):
    hours = list_daily_cycle_hours(outage_hour)
    assert get_silence_reason(api, hours, outage_hour + 0.5) is None
    assert "At these hours" in get_silence_reason(api, hours, outage_hour + 55 / 60)


def test_one_earlier_outage_does_not_mask_the_next_but_a_repeated_pause_is_learned(api):
    def check_after_outages(days):
        hours = [h for h in list_office_hours(10 * 24 + 12) if not (h // 24 in days and 12 <= h % 24 < 14)]
        return get_silence_reason(api, hours, 10 * 24 + 13, [day * 24 + 13 for day in days])

    assert check_after_outages([9]) is not None
    assert check_after_outages([8, 9]) is None


def test_runs_that_keep_arriving_with_lagging_timestamps_are_not_silence(api, tenant, workflow_url):
    ingest_steady_runs(api, tenant, range(61, 120))
    api.execute_sql(
        "update aether.activity set monitored_since = now() - interval '1 hour'"
        " from aether.workflows where id = workflow and tenant_id = %s",
        tenant,
    )
    api.ingest_runs(make_past_runs(tenant, [60]))
    assert detect_silence_alerts(api, workflow_url) == []


def test_a_late_run_does_not_backdate_a_silence(api, tenant, workflow_url):
    ingest_steady_runs(api, tenant, range(30, 90))
    api.ingest_runs(make_past_runs(tenant, [10**7]))
    (alert,) = detect_silence_alerts(api, workflow_url)
    assert datetime.fromisoformat(alert["onset_at"]) > datetime.now(UTC) - timedelta(hours=1)
