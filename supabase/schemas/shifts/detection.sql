-- The shift detector's main loop and state transitions. See docs/drift.md.

-- Resolves the shifts that have reverted and updates the detector state for alerts that an operator closed. Weaker
-- evidence suffices if some feature has shifted. While behaviour is reverting, it returns the history to continue
-- with, so that the reversion is not detected as a new shift; otherwise it returns null.
create function aether.resolve_recovered_shifts(
    baseline_row aether.baselines, history aether.feature_history, shifted_features aether.feature_contrast[],
    current_position bigint, test_time timestamptz
) returns aether.feature_history
language plpgsql set search_path = '' as $$
declare
    weak_evidence constant float8 := 6;
    strong_evidence constant float8 := 16;
    min_reverted_runs constant integer := 10;
    latest_alert_id constant bigint := (
        select latest_alert from aether.shift_detector_state
        where workflow = baseline_row.workflow and baseline = baseline_row.id
    );
    has_shifted_features constant boolean := cardinality(shifted_features) > 0;
    next_history aether.feature_history;
    alert_row aether.alerts;
    reversion record;
begin
    for alert_row in
        select * from aether.alerts where workflow = baseline_row.workflow and id = any(latest_alert_id || array(
            select id from aether.alerts
            where workflow = baseline_row.workflow and baseline = baseline_row.id and type = 'shift'
                and closed_at is null and compared_with <> 'concurrent'
            order by id desc limit 10
        ))
        order by id desc
    loop
        if alert_row.closed_at is null then
            continue when aether.is_degradation_alert(baseline_row.workflow, alert_row.id);
            reversion := aether.compute_recovery_evidence(alert_row, history, shifted_features);
            if has_shifted_features and reversion.evidence >= weak_evidence and next_history.positions is null then
                next_history := history;
            end if;
            update aether.alerts set run_count = current_position - onset_position + 1, last_seen_at = test_time
            where workflow = baseline_row.workflow and id = alert_row.id
                and (reversion.evidence >= weak_evidence) is not true;
            continue when (
                reversion.window_size >= min_reverted_runs
                and reversion.evidence >= case when has_shifted_features then weak_evidence else strong_evidence end
            ) is not true;
            perform aether.resolve_alert(baseline_row.workflow, alert_row.id);
        end if;

        -- Restore the history from before the latest shift, unless that shift was accepted or an older shift has
        -- ended since.
        if alert_row.state <> 'accepted' then
            next_history := coalesce(
                (select previous_history from aether.shift_detector_state
                    where workflow = baseline_row.workflow and baseline = baseline_row.id
                        and latest_alert = alert_row.id),
                aether.concat_histories(history, null, 0)
            );
        end if;
        update aether.shift_detector_state
        set latest_alert = null, previous_history = null,
            reference_history = case alert_row.state when 'accepted' then reference_history end
        where workflow = baseline_row.workflow and baseline = baseline_row.id;
    end loop;
    return next_history;
end $$;

-- Recomputes the report of the latest shift, because its rates and causes become more precise with more runs.
create function aether.update_latest_shift_report(
    baseline_row aether.baselines, history_since_onset aether.feature_history, threshold float8
) returns void
language plpgsql set search_path = '' as $$
declare
    max_combined_runs constant integer := 480;
    v_alert_id bigint;
    is_abrupt boolean;
    history aether.feature_history;
    report aether.shift_report;
begin
    select id, compared_with = 'preceding' into v_alert_id, is_abrupt
    from aether.shift_detector_state as detector inner join aether.alerts as alert_row using (workflow, baseline)
    where workflow = baseline_row.workflow and baseline = baseline_row.id and id = latest_alert;
    if found then
        select (previous_history).* into history from aether.shift_detector_state
        where workflow = baseline_row.workflow and baseline = baseline_row.id;
        history := aether.concat_histories(history, history_since_onset, max_combined_runs);
        report := aether.build_shift_report(
            baseline_row, history, aether.get_history_length(history_since_onset), threshold, is_abrupt
        );
        if report.window_size is not null and aether.is_degradation_alert(baseline_row.workflow, v_alert_id) then
            perform aether.add_alert_changes(v_alert_id, report.changes);
        elsif report.window_size is not null then
            perform aether.store_shift_report(baseline_row, v_alert_id, history, report);
        end if;
    end if;
end $$;

-- Opens or updates an alert if `shifted_features` are confirmed as a shift. Returns the history since the onset, or
-- null if there is no shift. Later runs are compared with that history, so a second shift is detected separately.
create function aether.raise_shift_alert(
    baseline_row aether.baselines, history aether.feature_history, shifted_features aether.feature_contrast[],
    threshold float8, compared_with text, current_position bigint, test_time timestamptz
) returns aether.feature_history
language plpgsql set search_path = '' as $$
declare
    max_history_runs constant integer := 320;
    report constant aether.shift_report := aether.confirm_shift(
        baseline_row, history, shifted_features, threshold, compared_with = 'preceding', test_time
    );
    history_since_onset aether.feature_history;
    latest_shift aether.alerts;
begin
    if report.window_size is null then
        return null;
    end if;
    history_since_onset := aether.concat_histories(history, null, report.window_size);
    if aether.is_covered_by_degradation(baseline_row, history, report, threshold) then
        return history_since_onset;
    end if;
    select alert_row.* into latest_shift from aether.shift_detector_state as detector
    inner join aether.alerts as alert_row using (workflow, baseline)
    where workflow = baseline_row.workflow and baseline = baseline_row.id and id = latest_alert;
    if found and aether.is_shift_continuation(report, latest_shift) then
        perform aether.update_latest_shift_report(baseline_row, history_since_onset, threshold);
        update aether.shift_detector_state set reference_history = null
        where workflow = baseline_row.workflow and baseline = baseline_row.id;
    elsif aether.is_covered_by_canary_alert(baseline_row, history, report) then
        update aether.shift_detector_state set reference_history = null
        where workflow = baseline_row.workflow and baseline = baseline_row.id;
    else
        latest_shift.id := aether.open_shift_alert(
            baseline_row, history, report, compared_with, current_position, test_time
        );
        update aether.shift_detector_state
        set latest_alert = latest_shift.id,
            previous_history = aether.concat_histories(history, null, max_history_runs, report.window_size),
            reference_history = null
        where workflow = baseline_row.workflow and baseline = baseline_row.id;
    end if;
    return history_since_onset;
end $$;

-- Detects slow drift, which a sliding window would absorb, by comparing the latest runs with a fixed period: the
-- pinned period, or the first 160 runs since the last shift. The pinned period is skipped while a shift alert is
-- live, because that alert already reports the difference.
create function aether.detect_reference_shift(
    baseline_row aether.baselines, latest_history aether.feature_history, threshold float8, current_position bigint,
    test_time timestamptz
) returns aether.feature_history
language plpgsql set search_path = '' as $$
declare
    min_runs_after_pinned_period constant integer := 40;
    max_combined_runs constant integer := 480;
    reference_runs constant integer := 160;
    compared_with text := 'pinned';
    combined_history aether.feature_history;
    window_size integer;
begin
    update aether.shift_detector_state
        set reference_history = aether.concat_histories(
            latest_history, null, reference_runs, aether.get_history_length(latest_history) - reference_runs
        )
    where workflow = baseline_row.workflow and baseline = baseline_row.id
        and (reference_history).positions is null and aether.get_history_length(latest_history) >= reference_runs;
    select (history).* into combined_history from aether.pinned_references
    where workflow = baseline_row.workflow and baseline = baseline_row.id and not exists (
        select from aether.alerts
        where workflow = baseline_row.workflow and baseline = baseline_row.id and type = 'shift' and closed_at is null
    );
    if not found then
        compared_with := 'reference';
        select (reference_history).* into combined_history from aether.shift_detector_state
        where workflow = baseline_row.workflow and baseline = baseline_row.id;
    end if;
    select least(reference_runs, count(*)) into window_size from unnest(latest_history.positions) as run_position
    where run_position > combined_history.positions[cardinality(combined_history.positions)];
    if window_size < (case compared_with when 'pinned' then min_runs_after_pinned_period else reference_runs end) then
        return null;
    end if;
    combined_history := aether.concat_histories(
        combined_history, aether.concat_histories(latest_history, null, window_size), max_combined_runs
    );
    return aether.raise_shift_alert(
        baseline_row, combined_history,
        array(
            select contrast
            from aether.find_significant_features(combined_history, array[window_size], threshold) as contrast
        ),
        threshold, compared_with, current_position, test_time
    );
end $$;

-- Appends newly assessed runs to the baseline's history and tests for a shift after every block of sampled runs. Each
-- test is a G-test of every feature over several window sizes. The threshold rises with the logarithm of the feature
-- count, which is a Bonferroni-style correction for multiple comparisons.
create function aether.detect_shifts(baseline_row aether.baselines, run_ids text[]) returns void
language plpgsql set search_path = '' set plan_cache_mode = force_generic_plan set enable_seqscan = off as $$
declare
    base_threshold constant float8 := 22; -- G statistic; p = 3e-6
    max_threshold_ratio constant integer := 100; -- threshold_offset is at most 2 ln of this
    calibrated_seconds_per_run constant float8 := 600; -- faster traffic gets a threshold_offset
    runs_per_threshold_step constant float8 := 300;
    runs_per_stride_step constant integer := 1000;
    min_runs_for_larger_blocks constant integer := 400;
    low_volume_seconds_per_run constant float8 := 1800;
    calibrated_feature_count constant float8 := 800;
    window_sizes constant integer[] := array[5, 10, 20, 40, 80, 120];
    min_runs_before_window constant integer := 20;
    max_history_runs constant integer := 320;
    reference_test_interval constant integer := 40; -- sampled runs
    revision_run_counts constant integer[] := array[20, 40, 80]; -- runs after an onset
    sampling_interval_seconds constant float8 := 15;
    max_stride constant integer := 100;
    last_position constant bigint := baseline_row.assessed_runs + cardinality(run_ids);
    detector record;
    positions bigint[];
    block aether.run_features;
    history aether.feature_history;
    next_history aether.feature_history;
    threshold float8;
    shifted_features aether.feature_contrast[];
    test_time timestamptz;
    seconds_per_run float8;
begin
    select last_check_position, last_check_at, block_size, stride, threshold_offset, sample_count into detector
    from aether.shift_detector_state where workflow = baseline_row.workflow and baseline = baseline_row.id;
    if not found then
        insert into aether.shift_detector_state (workflow, baseline, last_check_position)
        values (baseline_row.workflow, baseline_row.id, baseline_row.assessed_runs)
        returning last_check_position, last_check_at, block_size, stride, threshold_offset, sample_count into detector;
    end if;
    if last_position < detector.last_check_position + detector.block_size * detector.stride then
        return;
    end if;

    history := (
        select recent_history from aether.shift_detector_state
        where workflow = baseline_row.workflow and baseline = baseline_row.id
    );
    while last_position >= detector.last_check_position + detector.block_size * detector.stride loop
        -- Sample at a pseudo-random offset in each stride, to avoid aliasing with periodic traffic.
        positions := array(
            select stride_start + abs(hashint8(stride_start)::bigint) % detector.stride
            from generate_series(
                detector.last_check_position + 1, detector.last_check_position + detector.block_size * detector.stride,
                detector.stride
            ) as stride_start
        );
        detector.last_check_position := detector.last_check_position + detector.block_size * detector.stride;
        detector.sample_count := detector.sample_count + detector.block_size;
        block := aether.read_run_features(baseline_row, positions);
        history := aether.concat_histories(history, block.history, max_history_runs);
        select started_at into test_time from aether.assessments
        where baseline = baseline_row.id and position = detector.last_check_position;
        seconds_per_run := abs(extract(epoch from test_time - coalesce(detector.last_check_at, test_time)))
            / (detector.block_size * detector.stride);
        detector.last_check_at := test_time;
        test_time := least(test_time, now()); -- a future timestamp must not keep an alert first in the list

        threshold := base_threshold + detector.threshold_offset + 2
            * ln(greatest(1, cardinality(history.features) / calibrated_feature_count));
        perform aether.detect_canary_shifts(
            baseline_row, positions, block.variant_history, history, threshold, detector.last_check_position, test_time
        );
        shifted_features := array(
            select contrast from aether.find_significant_features(history, array(
                select window_size from unnest(window_sizes) as window_size
                where aether.get_history_length(history) - window_size
                    >= greatest(min_runs_before_window, window_size / 2)
            ), threshold) as contrast
        );
        next_history := aether.resolve_recovered_shifts(
            baseline_row, history, shifted_features, detector.last_check_position, test_time
        );
        if next_history.positions is null and cardinality(shifted_features) > 0 then
            next_history := aether.raise_shift_alert(
                baseline_row, history, shifted_features, threshold, 'preceding', detector.last_check_position, test_time
            );
        end if;
        if next_history.positions is null and detector.sample_count % reference_test_interval < detector.block_size then
            next_history := aether.detect_reference_shift(
                baseline_row, history, threshold, detector.last_check_position, test_time
            );
        end if;
        if next_history.positions is not null then
            history := next_history;
        elsif exists (
            select from unnest(revision_run_counts) as window_size
            where aether.get_history_length(history) - window_size between 0 and detector.block_size - 1
        ) then
            perform aether.update_latest_shift_report(baseline_row, history, threshold);
        end if;

        -- A high-volume workflow is sampled and gets a higher threshold, so that false alerts scale with time and not
        -- with run count. Both adjustments grow with the position, so a short burst is unaffected.
        seconds_per_run := greatest(seconds_per_run, 0.001);
        detector.stride := greatest(1, floor(least(
            sampling_interval_seconds / seconds_per_run, 1 + detector.last_check_position / runs_per_stride_step,
            max_stride
        )));
        detector.block_size := case
            when detector.last_check_position < min_runs_for_larger_blocks then 5
            when seconds_per_run > low_volume_seconds_per_run then 5
            when seconds_per_run > sampling_interval_seconds then 10
            else 20
        end;
        detector.threshold_offset := 2 * ln(greatest(1, least(
            calibrated_seconds_per_run / seconds_per_run, detector.last_check_position / runs_per_threshold_step,
            max_threshold_ratio
        )));
    end loop;
    update aether.shift_detector_state
    set last_check_position = detector.last_check_position, last_check_at = detector.last_check_at,
        block_size = detector.block_size, stride = detector.stride, threshold_offset = detector.threshold_offset,
        sample_count = detector.sample_count, recent_history = history
    where workflow = baseline_row.workflow and baseline = baseline_row.id;
end $$;
