-- Deciding whether a period without runs is anomalous, given a baseline's active ranges. See docs/drift.md.

-- Returns the longest interval of `period` that `active_ranges` do not cover.
create function aether.get_longest_pause(active_ranges tstzmultirange, period tstzrange) returns interval
language plpgsql immutable set search_path = '' as $$
begin
    return (
        select coalesce(max(upper(pause) - lower(pause)), '0') from unnest(multirange(period) - active_ranges) as pause
    );
end $$;

-- Whether it is Saturday or Sunday in some time zone: from Friday noon to Monday noon, UTC.
create function aether.is_possible_weekend(moment timestamptz) returns boolean
language sql immutable set search_path = '' as $$
    select extract(isodow from moment at time zone 'UTC' - interval '12 hours') >= 5;
$$;

-- Whether the inactivity until `check_time` may be the workflow's first weekend: it began when Friday ends in some
-- time zone, and has not lasted longer than a night and two days.
create function aether.is_first_weekend(active_ranges tstzmultirange, check_time timestamptz, longest_pause interval)
returns boolean
language sql stable set search_path = '' as $$
    select lower(active_ranges) > friday - interval '132 hours' -- noon of the previous Saturday
        and upper(active_ranges) between friday and friday + interval '33 hours'
        -- A workflow that is idle at night is not expected to resume before Saturday morning anyway.
        and check_time >= friday + case when longest_pause >= '4 hours' then interval '20 hours' else '12 hours' end
        and check_time - upper(active_ranges) < greatest(longest_pause, '16 hours') + interval '50 hours'
    from (select date_trunc('week', upper(active_ranges), 'UTC') + interval '96 hours') as week (friday);
$$;

-- Tests the last 50 minutes to 9 hours of inactivity against the same hours, plus a margin, of the last 14 days.
-- Returns the reason if one of these windows is anomalous, otherwise null. Weekends are compared only with the same
-- weekday. A day with an outage (one of `outage_times` is in its pause) is skipped unless there are several.
--
-- A window is anomalous if it is 3 times the longest pause of those hours. 1.5 times suffices if a G-test of active
-- 5-minute slots agrees, both over all days and on the same weekday. That test assumes independent slots, so it is not
-- used where it would also have rejected a long earlier pause, as in bursty traffic.
create function aether.find_seasonal_silence(
    active_ranges tstzmultirange, check_time timestamptz, outage_times timestamptz[]
) returns text
language plpgsql stable set search_path = '' as $$
declare
    window_minutes constant integer[] := array[50, 55, 90, 120, 180, 240, 360, 540];
    margin constant interval := interval '90 minutes';
    min_days constant integer := 3;
    min_g constant float8 := 22;
    min_same_weekday_g constant float8 := 13;
    max_short_pause_slots constant integer := 8;
    idle_time constant interval := check_time - upper(active_ranges);
    outages tstzmultirange;
begin
    if idle_time < window_minutes[1] * interval '1 minute' then
        return null;
    end if;
    select coalesce(range_agg(pause), '{}') into outages
    from unnest(multirange(range_merge(active_ranges)) - active_ranges) as pause where pause @> any(outage_times);
    return (
        with earlier_periods as materialized (
            select minutes, period, days_ago % 7 = 0 as is_same_weekday, active_ranges * multirange(period) as activity,
                period && outages and count(*) filter (where period && outages) over (partition by minutes) = 1
                    as is_single_outage
            from unnest(window_minutes) as minutes, generate_series(1, 14) as days_ago,
                lateral (select check_time - days_ago * interval '24 hours') as shifted (moment),
                tstzrange(moment - minutes * interval '1 minute' - margin, moment + margin) as period
            where minutes * interval '1 minute' <= idle_time and lower(period) >= lower(active_ranges)
                and (days_ago % 7 = 0 or not aether.is_possible_weekend(moment))
        ),
        slot_counts as (
            select minutes, is_same_weekday, extract(epoch from upper(period) - lower(period))::float8 / 300 as slots,
                extract(epoch from aether.get_longest_pause(activity, period))::float8 / 300 as pause_slots, (
                    select coalesce(sum(extract(epoch from upper(active) - lower(active))), 0)::float8 / 300
                    from unnest(activity) as active
                ) as active_slots
            from earlier_periods
            where not is_single_outage or (is_same_weekday and aether.is_possible_weekend(check_time))
        ),
        windows as (
            select minutes, minutes / 5 as idle_slots, count(*) as day_count, max(pause_slots) as pause_slots,
                sum(active_slots) as k, sum(slots) as n, aether.compute_g_statistic(
                    sum(active_slots) filter (where is_same_weekday), sum(slots) filter (where is_same_weekday),
                    0, minutes / 5
                ) as same_weekday_g
            from slot_counts group by minutes
            having count(*) >= min_days and (bool_or(is_same_weekday) or not aether.is_possible_weekend(check_time))
        )
        select format(
            'At these hours, its longest pause on %s earlier days was under %s minutes.', day_count,
            round(5 * pause_slots) + 10
        )
        from windows
        where idle_slots >= 3 * (pause_slots + 1) or (
            idle_slots >= 1.5 * pause_slots and aether.compute_g_statistic(k, n, 0, idle_slots) >= min_g
            and coalesce(same_weekday_g >= min_same_weekday_g, true)
            and (pause_slots <= max_short_pause_slots or aether.compute_g_statistic(k, n, 0, pause_slots) < min_g)
        )
        order by minutes limit 1
    );
end $$;

-- Returns why inactivity until `check_time` is anomalous, or null if it is not. A first night and a first weekend
-- cannot be told from an outage, so neither is anomalous. `outage_times` are the times of earlier silence alerts.
create function aether.get_silence_reason(
    active_ranges tstzmultirange, check_time timestamptz, outage_times timestamptz[] default '{}'
) returns text
language plpgsql stable set search_path = '' as $$
declare
    min_silent_pauses constant integer := 3;
    min_history_pauses constant integer := 5;
    history_length constant interval := upper(active_ranges) - lower(active_ranges);
    longest_pause constant interval := greatest(
        aether.get_longest_pause(active_ranges, range_merge(active_ranges)), '5 minutes'
    );
begin
    if history_length < '24 hours' or aether.is_first_weekend(active_ranges, check_time, longest_pause) then
        return null;
    elsif check_time - upper(active_ranges) >= min_silent_pauses * longest_pause
        and history_length >= min_history_pauses * longest_pause then
        return format(
            'Its longest recent pause was under %s minutes.', round(extract(epoch from longest_pause) / 60) + 10
        );
    end if;
    return aether.find_seasonal_silence(active_ranges, check_time, outage_times);
end $$;
