-- Deciding whether a shift warrants an alert, storing the alert, and testing whether the shift has reverted.

-- Returns the window with the strongest evidence that a shift has reverted. It tests the alert's most significant
-- change, or its first change if that feature has shifted again. In a window after the detection, the rate must be
-- closer to the old rate than to the new one and not significantly different from the old. `evidence` is the G
-- statistic against the new rate. It is infinite after 160 such runs, or after 10 if the feature has shifted again.
create function aether.compute_recovery_evidence(
    alert_row aether.alerts, history aether.feature_history, shifted_features aether.feature_contrast[],
    out window_size integer, out evidence float8
)
language plpgsql immutable set search_path = '' as $$
declare
    max_g_against_old_rate constant float8 := 10;
    run_count constant integer := aether.get_history_length(history);
    runs_since_detection constant integer := (
        select count(*) from unnest(history.positions) as run_position where run_position > alert_row.detected_position
    );
    no_runs constant varbit := repeat('0', run_count)::varbit;
    tested_change record;
    hit_bits varbit;
    observed_bits varbit;
begin
    select parts.*, concat_ws(e'\t', dimension, subject, value) as feature into tested_change
    from jsonb_array_elements(alert_row.changes) with ordinality as change_list (change, change_number),
        jsonb_to_record(change) as parts (
            dimension text, subject text, value text, level integer, before float8, after float8, before_runs float8,
            after_runs float8, p_value float8
        )
    order by
        change_number = 1
        and concat_ws(e'\t', dimension, subject, value) in (select feature from unnest(shifted_features)) desc,
        p_value, change_number
    limit 1;
    select
        coalesce(bit_or(bitmap) filter (where level >= tested_change.level), no_runs),
        case tested_change.dimension when 'measure' then coalesce(bit_or(bitmap), no_runs) else ~no_runs end
    into hit_bits, observed_bits
    from unnest(history.features, history.levels, history.bitmaps) as stored (feature, level, bitmap)
    where feature = tested_change.feature;

    select candidate_size, case
        when candidate_size = 160
            or candidate_size >= 10 and tested_change.feature in (select feature from unnest(shifted_features))
                then 'infinity'
        else aether.compute_g_statistic(tested_change.after * tested_change.after_runs, tested_change.after_runs, k, n)
    end
    into window_size, evidence
    from unnest(array[5, 10, 20, 40, 80, 160]) as candidate_size,
        bit_count(substring(hit_bits from run_count - candidate_size + 1)) as k,
        bit_count(substring(observed_bits from run_count - candidate_size + 1)) as n
    where candidate_size <= runs_since_detection
        and abs(k - n * tested_change.before) < abs(k - n * tested_change.after)
        and aether.compute_g_statistic(
            tested_change.before * tested_change.before_runs, tested_change.before_runs, k, n
        ) < max_g_against_old_rate
    order by 2 desc, 1 limit 1;
end $$;

-- Writes `report` to a shift alert, with up to five runs that exhibit its leading change and three earlier runs that
-- do not.
create function aether.store_shift_report(
    baseline_row aether.baselines, p_alert_id bigint, history aether.feature_history, report aether.shift_report
) returns aether.alerts
language sql set search_path = '' as $$
    delete from aether.alert_runs where workflow = baseline_row.workflow and alert = p_alert_id;
    with representative_runs as (
        select run_position, is_after_onset,
            row_number() over (partition by is_after_onset order by run_index desc) as recency
        from unnest(history.positions) with ordinality as runs (run_position, run_index),
            unnest(array[report.leading_change]) as contrast,
            lateral (select run_index > cardinality(history.positions) - report.window_size) as split (is_after_onset)
        where get_bit(contrast.observed_bits, run_index::integer - 1) = 1
            and (get_bit(contrast.hit_bits, run_index::integer - 1) = 1) = (
                is_after_onset = (contrast.k1 * contrast.n0 > contrast.k0 * contrast.n1)
            )
    )
    insert into aether.alert_runs
    select baseline_row.workflow, p_alert_id, run_id, run_position, is_after_onset
    from representative_runs, aether.get_runs_at_positions(baseline_row, array[run_position])
    where recency <= case when is_after_onset then 5 else 3 end;
    update aether.alerts set
        severity = report.severity, changes = report.changes, shift_description = report.description,
        summary = aether.format_shift_summary(
            compared_with, onset_run_id, report.description, report.causes, report.severity
        ),
        -- The API returns `causes` as stored, so the internal `label` key moves to a column of its own.
        causes = to_jsonb(array(select cause - 'label' from jsonb_array_elements(report.causes) as cause)),
        cause_labels = (
            select coalesce(jsonb_object_agg(cause ->> 'kind', cause -> 'label'), '{}')
            from jsonb_array_elements(report.causes) as cause where cause ->> 'label' is not null
        )
    where workflow = baseline_row.workflow and id = p_alert_id
    returning alerts;
$$;

-- Whether most of the runs at `positions` are imported, so that one skewed timestamp cannot suppress a webhook.
create function aether.are_runs_imported(baseline_row aether.baselines, positions bigint[]) returns boolean
language sql stable set search_path = '' as $$
    select mode() within group (order by (
        select aether.is_imported(coalesce(r.finished_at, r.started_at), r.received_at)
        from aether.runs as r where r.workflow = baseline_row.workflow and r.run_id = requested_run.run_id
    ))
    from aether.get_runs_at_positions(baseline_row, positions) as requested_run;
$$;

-- Opens the alert for a shift detected at `p_position` and notifies webhooks.
create function aether.open_shift_alert(
    baseline_row aether.baselines, history aether.feature_history, report aether.shift_report, p_compared_with text,
    p_position bigint, p_detected_at timestamptz
) returns bigint
language plpgsql set search_path = '' as $$
declare
    window_positions constant bigint[] :=
        history.positions[aether.get_history_length(history) - report.window_size + 1:];
    v_alert_id bigint;
begin
    insert into aether.alerts (
        workflow, baseline, environment, type, severity, summary, compared_with, onset_run_id, onset_position, onset_at,
        detected_run_id, detected_position, detected_at, last_seen_at, run_count, imported
    )
    select
        baseline_row.workflow, baseline_row.id, baseline_row.environment, 'shift', report.severity, report.description,
        p_compared_with, onset.run_id, window_positions[onset.run_index], least(onset.started_at, now()),
        detected.run_id, p_position, p_detected_at, p_detected_at, p_position - window_positions[onset.run_index] + 1,
        aether.are_runs_imported(baseline_row, window_positions[cardinality(window_positions) - 4:])
    from (
        select * from aether.get_runs_at_positions(baseline_row, window_positions) order by run_index limit 1
    ) as onset,
        aether.get_runs_at_positions(baseline_row, array[p_position]) as detected
    returning id into v_alert_id;
    perform aether.enqueue_alert_event(aether.store_shift_report(baseline_row, v_alert_id, history, report));
    return v_alert_id;
end $$;

-- Whether an input-driven shift warrants an alert. It must have lasted 40 runs, still be present in the last 10, and
-- follow 90 runs without over-dispersion. At most one low-severity alert is raised in 7 days.
create function aether.is_new_input_mix(
    baseline_row aether.baselines, history aether.feature_history, report aether.shift_report, test_time timestamptz
) returns boolean
language sql stable set search_path = '' as $$
    select report.window_size >= min_shifted_runs
        and aether.get_history_length(history) - report.window_size >= min_stable_runs
        and abs(k - n * contrast.k1 / contrast.n1) < abs(k - n * contrast.k0 / contrast.n0)
        and not exists (
            select from unnest(history.features, history.bitmaps) as stored (feature, bitmap),
                substring(bitmap for length(bitmap) - report.window_size) as bits_before
            where split_part(feature, e'\t', 1) in ('tool', 'action', 'decision')
                and aether.compute_dispersion(bits_before, bits_before | ~bits_before) > 1
        )
        and not (report.severity = 'low' and exists (
            select from aether.alerts
            where workflow = baseline_row.workflow and baseline = baseline_row.id and type = 'shift'
                and severity = 'low'
                and detected_at > test_time - interval '7 days'
        ))
    from (values (40, 90)) as thresholds (min_shifted_runs, min_stable_runs),
        unnest(array[report.leading_change]) as contrast,
        bit_count(substring(contrast.hit_bits from length(contrast.hit_bits) - 9)) as k,
        bit_count(substring(contrast.observed_bits from length(contrast.observed_bits) - 9)) as n;
$$;

-- Moves a report's onset to the run in which its most likely cause first appeared, if that run is within the 99%
-- confidence region of the estimated onset.
create function aether.align_onset_with_cause(
    baseline_row aether.baselines, history aether.feature_history, report aether.shift_report, threshold float8
) returns aether.shift_report
language plpgsql stable set search_path = '' as $$
declare
    confidence_region_width constant float8 := 10.6; -- in units of G
    contrast constant aether.feature_contrast := report.leading_change;
    runs_since_cause constant integer := aether.get_history_length(history) + 1 - array_position(history.positions, (
        select position from aether.assessments
        where workflow = baseline_row.workflow and run_id = report.causes #>> '{0,first_run_id}'
    ));
    aligned_report aether.shift_report;
begin
    if runs_since_cause <> contrast.window_size
        and aether.compute_window_g_statistic(contrast, runs_since_cause)
            >= aether.compute_window_g_statistic(contrast, contrast.window_size) - confidence_region_width then
        aligned_report := aether.build_shift_report(baseline_row, history, runs_since_cause, threshold, true);
    end if;
    return case when aligned_report.window_size is null then report else aligned_report end;
end $$;

-- Returns the report for the strongest group of shifted features that warrants an alert, or null. Features are
-- grouped by window size, so that an input-driven change cannot mask another change.
create function aether.confirm_shift(
    baseline_row aether.baselines, history aether.feature_history, shifted_features aether.feature_contrast[],
    threshold float8, is_abrupt boolean, test_time timestamptz
) returns aether.shift_report
language plpgsql stable set search_path = '' as $$
declare
    feature_group aether.feature_contrast[];
    report aether.shift_report;
begin
    for feature_group in
        select array_agg(contrast order by evidence desc, feature) from unnest(shifted_features) as contrast
        group by window_size order by max(evidence) desc, window_size
    loop
        report := aether.build_shift_report(
            baseline_row, history,
            case
                when is_abrupt then aether.estimate_runs_since_onset(feature_group) else (feature_group[1]).window_size
            end,
            threshold, is_abrupt
        );
        continue when report.window_size is null;
        if (
            aether.has_new_tool(report.changes) and not aether.has_tool_burst(shifted_features)
            or not report.is_input_driven
            or report.is_input_driven and aether.is_new_input_mix(baseline_row, history, report, test_time)
        ) is true
            and not aether.is_seasonal_shift(baseline_row, history, report, threshold, is_abrupt, test_time) then
            return case
                when is_abrupt then aether.align_onset_with_cause(baseline_row, history, report, threshold) else report
            end;
        end if;
    end loop;
    return null;
end $$;

-- Whether `report` continues an existing alert: it has the same cause, as in a staged rollout, or the same changes
-- have grown gradually with no new cause. A report of more failures is never a continuation.
create function aether.is_shift_continuation(report aether.shift_report, alert_row aether.alerts) returns boolean
language sql immutable set search_path = '' as $$
    with directions as (
        select is_new, change_number, entry ->> 'dimension' as dimension, entry ->> 'subject' as subject,
            entry ->> 'value' as value, entry -> 'after' > entry -> 'before' as has_increased
        from (values (true, report.changes), (false, alert_row.changes)) as lists (is_new, changes),
            jsonb_array_elements(changes) with ordinality as change_list (entry, change_number)
    )
    select report.severity <> 'high' and case
        when report.causes @? '$[*] ? (@.kind != "input_mix")' then not exists (
            select entry -> 'kind', entry -> 'name', entry -> 'after' > entry -> 'before'
            from jsonb_array_elements(report.causes) as entry
            except
            select entry -> 'kind', entry -> 'name', entry -> 'after' > entry -> 'before'
            from jsonb_array_elements(alert_row.causes) as entry
        )
        else report.window_size >= min_gradual_runs and not exists (
            select dimension, subject, value, has_increased from directions where is_new and change_number <= 2
            except
            select dimension, subject, value, has_increased from directions where not is_new
        )
    end
    from (values (30)) as thresholds (min_gradual_runs);
$$;
