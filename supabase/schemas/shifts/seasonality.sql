-- Recognising a shift that is part of a daily or weekly cycle.

-- Compares the changes in `report` with the runs in `history`. They remain significant if one keeps 75% of `threshold`
-- against those runs. They are repeated if those runs had moved significantly too, on average 40% of the way.
create function aether.compare_with_earlier_runs(
    history aether.feature_history, report aether.shift_report, threshold float8,
    out remains_significant boolean, out is_repeated boolean
)
language sql immutable set search_path = '' as $$
    with earlier_rates as (
        select change.*, coalesce(k, 0) as k,
            case dimension when 'measure' then measured_runs else cardinality(history.positions) end as n
        from jsonb_to_recordset(report.changes) as change (
            dimension text, subject text, value text, level integer, before float8, after float8, before_runs float8,
            after_runs float8
        ), lateral (
            select sum(bit_count(bitmap)) filter (where stored.level >= change.level)::float8,
                sum(bit_count(bitmap))::float8
            from unnest(history.features, history.levels, history.bitmaps) as stored (feature, level, bitmap)
            where feature = concat_ws(e'\t', dimension, subject, value)
        ) as counts (k, measured_runs)
    )
    select
        bool_or(
            explained_share < 1 and aether.compute_g_statistic(after * after_runs, after_runs, k, n) >= 0.75 * threshold
        ),
        avg(explained_share) >= min_explained_share and bool_or(
            explained_share > 0 and aether.compute_g_statistic(before * before_runs, before_runs, k, n) > min_g
        )
    from earlier_rates, lateral (select least((k / n - before) / (after - before), 1)) as attribution (explained_share),
        (values (0.4, 3.84)) as thresholds (min_explained_share, min_g) -- p = 0.05
    where n > 0
    group by min_explained_share;
$$;

-- Whether the runs of `period_history` differ in any feature from the latest other runs at `recent_positions`.
create function aether.is_distinct_period(
    baseline_row aether.baselines, period_history aether.feature_history, recent_positions bigint[]
) returns boolean
language sql stable set search_path = '' as $$
    select exists (
        select from aether.find_shifted_features(
            aether.concat_histories(aether.build_feature_history(baseline_row, array(
                select run_position from unnest(recent_positions) as run_position
                where run_position <> all(period_history.positions) order by run_position desc limit max_other_runs
            )), period_history, max_other_runs + period_runs),
            array[period_runs], min_g
        )
    )
    from (values (200, 16)) as thresholds (max_other_runs, min_g),
        aether.get_history_length(period_history) as period_runs;
$$;

-- Whether the shift in `report` is insignificant against the same hours of earlier days, and those hours either showed
-- it too or differ from other hours in some way. The second case is needed because the features that reach the
-- threshold tend to be those that earlier cycles happened to lack.
--
-- An abrupt shift is compared with the previous day, the previous week and all days between. A shift against a
-- reference period is compared with the first such day and weekday after that period began, because a slow drift also
-- shows on the previous day. More failures and a new version, model, prompt or dataset are never seasonal.
create function aether.is_seasonal_shift(
    baseline_row aether.baselines, history aether.feature_history, report aether.shift_report, threshold float8,
    is_abrupt boolean, test_time timestamptz
) returns boolean
language plpgsql stable set search_path = '' as $$
declare
    max_sampled_runs constant integer := 160;
    max_scanned_runs_per_day constant integer := 500;
    min_period constant interval := interval '1 hour';
    day_length constant interval := interval '24 hours';
    onset_position constant bigint := history.positions[aether.get_history_length(history) - report.window_size + 1];
    onset_time constant timestamptz := (
        select started_at from aether.assessments where baseline = baseline_row.id and position = onset_position
    );
    period_length constant interval := greatest(test_time - onset_time, min_period);
    reference_age_days constant integer := (
        select floor(extract(epoch from onset_time - min(started_at)) / 86400)
        from aether.assessments where baseline = baseline_row.id and position = any(history.positions[:20])
    );
    lags int4range;
    earlier_positions bigint[];
    earlier_history aether.feature_history;
    comparison record;
begin
    if report.severity = 'high' or report.causes @? '$[*] ? (@.kind != "input_mix" && @.first_run_id != null)' then
        return false;
    end if;
    for lags in
        select int4range(first_lag, last_lag, '[]') from (
            values (true, 1, 1), (true, 7, 7), (true, 1, 7), (false, reference_age_days, reference_age_days),
            (false, reference_age_days / 7 * 7, reference_age_days / 7 * 7)
        ) as lag_ranges (is_for_abrupt_shift, first_lag, last_lag)
        where is_for_abrupt_shift = is_abrupt and first_lag > 0
    loop
        earlier_positions := array(
            select earlier_run.position from generate_series(lower(lags), upper(lags) - 1) as days_ago, lateral (
                select run_id from aether.runs
                where workflow = baseline_row.workflow and baseline = baseline_row.id
                    and started_at >= onset_time - days_ago * day_length
                    and started_at <= onset_time - days_ago * day_length + period_length
                order by started_at, run_id limit max_scanned_runs_per_day
            ) as run, lateral (
                select position from aether.assessments
                where workflow = baseline_row.workflow and run_id = run.run_id and position < onset_position offset 0
            ) as earlier_run
            group by earlier_run.position order by hashint8(earlier_run.position) limit max_sampled_runs
        );
        continue when cardinality(earlier_positions) = 0;
        earlier_history := aether.build_feature_history(baseline_row, earlier_positions);
        select * into comparison from aether.compare_with_earlier_runs(earlier_history, report, threshold);
        continue when comparison.remains_significant is not false;
        if comparison.is_repeated then
            return true;
        end if;
        -- A single day is a small sample, against which a real change would stay insignificant for long.
        continue when is_abrupt and lags <> '[1,7]' and not (lags = '[7,7]' and aether.is_possible_weekend(test_time));
        if aether.is_distinct_period(
            baseline_row, earlier_history, history.positions[:cardinality(history.positions) - report.window_size]
        ) then
            return true;
        end if;
    end loop;
    return false;
end $$;
