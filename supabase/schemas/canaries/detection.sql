-- Canary analysis: tracking new variants, and opening and resolving their alerts. See docs/drift.md.

-- Stores the variants of the runs at `p_positions` that the baseline does not have yet. Those of its first runs are
-- not candidates, so a split that was always there is normal. Neither are those of a baseline that has no variants
-- stored, because they may have run for long.
create function aether.register_variants(baseline_row aether.baselines, p_positions bigint[]) returns void
language plpgsql set search_path = '' as $$
declare
    min_baseline_runs constant integer := 50;
    initial_scan_runs constant integer := 320;
    max_idle_runs constant integer := 10000;
    has_variants constant boolean := exists (
        select from aether.variants where workflow = baseline_row.workflow and baseline = baseline_row.id
    );
begin
    delete from aether.variants
    where workflow = baseline_row.workflow and baseline = baseline_row.id and alert is null
        and positions[cardinality(positions)] < p_positions[1] - max_idle_runs;
    insert into aether.variants (workflow, baseline, key, kind, subject, value, first_position, positions)
    select baseline_row.workflow, baseline_row.id, key, kind, subject, value, min(run_position), case
        when has_variants and min(run_position) > min_baseline_runs and value <> '' then '{}'::bigint[]
    end
    from aether.get_run_variants(baseline_row, array(
        select generate_series(greatest(1, p_positions[1] - initial_scan_runs), p_positions[1] - 1)
        where not has_variants
    ) || p_positions)
    group by key, kind, subject, value
    on conflict do nothing;
end $$;

-- Returns the evidence that the runs of `history` no longer show the change in a canary alert; null if there is none.
create function aether.compute_canary_recovery(alert_row aether.alerts, history aether.feature_history) returns float8
language sql immutable set search_path = '' as $$
    select evidence from aether.compute_recovery_evidence(alert_row, aether.add_skipped_tools(history, array(
        select concat_ws(e'\t', dimension, subject, value)
        from jsonb_to_recordset(alert_row.changes) as change (dimension text, subject text, value text)
        where dimension = 'skipped_tool'
    )), '{}');
$$;

-- Resolves the alerts of withdrawn candidates, and restarts the analysis of those whose alert is resolved. A candidate
-- is withdrawn once it has had no run for 10 times its usual gap, unless the runs that replaced it behave as it did.
create function aether.close_canary_alerts(
    baseline_row aether.baselines, history aether.feature_history, current_position bigint
) returns void
language plpgsql set search_path = '' as $$
declare
    min_idle_gaps constant integer := 10;
    min_idle_runs constant integer := 20;
    gap_sample_size constant integer := 20;
    min_evidence constant float8 := 6;
    candidate aether.variants;
    alert_row aether.alerts;
    latest_positions bigint[];
    last_position bigint;
begin
    for candidate in
        select * from aether.variants
        where workflow = baseline_row.workflow and baseline = baseline_row.id and alert is not null
            and closed_position is null
    loop
        select * into alert_row from aether.alerts where workflow = baseline_row.workflow and id = candidate.alert;
        if found and alert_row.closed_at is null then
            latest_positions := candidate.positions[cardinality(candidate.positions) - gap_sample_size:];
            last_position := latest_positions[cardinality(latest_positions)];
            continue when current_position - last_position < greatest(
                min_idle_runs,
                min_idle_gaps * (last_position - latest_positions[1]) / (cardinality(latest_positions) - 1)
            );
            alert_row.detected_position := last_position;
            continue when (aether.compute_canary_recovery(alert_row, history) >= min_evidence) is not true;
            perform aether.resolve_alert(baseline_row.workflow, alert_row.id);
        end if;
        update aether.variants set
            positions = case when alert_row.state is distinct from 'accepted' then '{}'::bigint[] end,
            run_count = 0, closed_position = current_position
        where workflow = baseline_row.workflow and baseline = baseline_row.id and key = candidate.key;
    end loop;
end $$;

-- Tests one candidate. Opens its alert, unless a live shift alert already names it as a cause. If it has an alert,
-- resolves that once the candidate is fixed, and otherwise makes its report more precise.
create function aether.evaluate_candidate(
    baseline_row aether.baselines, candidate aether.variants, recent_positions bigint[], threshold float8,
    current_position bigint, test_time timestamptz
) returns void
language plpgsql set search_path = '' as $$
declare
    max_revision_runs constant integer := 120;
    recovery_runs constant integer := 80;
    weak_evidence constant float8 := 6;
    strong_evidence constant float8 := 16;
    alert_row aether.alerts;
    recovery_evidence float8;
    comparison aether.control_comparison;
begin
    select * into alert_row from aether.alerts
    where workflow = baseline_row.workflow and id = candidate.alert and candidate.closed_position is null;
    if found then
        update aether.alerts set run_count = candidate.run_count, last_seen_at = test_time
        where workflow = baseline_row.workflow and id = alert_row.id;
        recovery_evidence := aether.compute_canary_recovery(alert_row, aether.build_feature_history(
            baseline_row, candidate.positions[cardinality(candidate.positions) - recovery_runs + 1:]
        ));
        if recovery_evidence >= strong_evidence then
            perform aether.resolve_alert(baseline_row.workflow, alert_row.id);
        end if;
        if recovery_evidence >= weak_evidence or candidate.run_count > max_revision_runs then
            return;
        end if;
    elsif exists (
        select from aether.alerts
        where workflow = baseline_row.workflow and baseline = baseline_row.id and type = 'shift' and closed_at is null
            and causes @> jsonb_build_array(jsonb_build_object(
                'kind', candidate.kind, 'name', aether.prefix_with_noun(candidate.subject, candidate.value)
            ))
    ) then
        return;
    end if;

    comparison := aether.compare_with_control(baseline_row, candidate, recent_positions, threshold);
    if (comparison.report).window_size is null then
        return;
    elsif alert_row.id is not null then
        perform aether.enqueue_alert_event(
            aether.store_shift_report(baseline_row, alert_row.id, comparison.history, comparison.report)
        );
        return;
    end if;
    alert_row.id := aether.open_shift_alert(
        baseline_row, comparison.history, comparison.report, 'concurrent', current_position, test_time
    );
    update aether.alerts set run_count = candidate.run_count
    where workflow = baseline_row.workflow and id = alert_row.id;
    update aether.variants set alert = alert_row.id, control_name = comparison.control_name, closed_position = null
    where workflow = baseline_row.workflow and baseline = baseline_row.id and key = candidate.key;
end $$;

-- Adds a block of sampled runs to their candidates, and tests each candidate after every 5 of its runs, then every 20,
-- then every 40. One without an alert stops being a candidate after 400 runs. A block of known variants that are not
-- candidates writes nothing. `history` is the shift detector's, and includes the block.
create function aether.detect_canary_shifts(
    baseline_row aether.baselines, block_positions bigint[], block_variants aether.feature_history,
    history aether.feature_history, threshold float8, current_position bigint, test_time timestamptz
) returns void
language plpgsql set search_path = '' as $$
declare
    frequent_test_runs constant integer := 60;
    max_candidate_runs constant integer := 400;
    threshold_offset constant float8 := 2; -- these tests come on top of the shift detector's
    observed record;
    candidate aether.variants;
    test_interval integer;
begin
    perform aether.close_canary_alerts(baseline_row, history, current_position);
    for observed in
        select block_variant.key, stored.key is null as is_new, array(
            select run_position from unnest(block_variants.positions) with ordinality as runs (run_position, run_index)
            where get_bit(bitmap, run_index::integer - 1) = 1
        ) as positions
        from (
            select hashtextextended(feature, 0) as key, split_part(feature, e'\t', 1) as kind, bitmap
            from unnest(block_variants.features, block_variants.bitmaps) as variant (feature, bitmap)
        ) as block_variant left join lateral (
            select key, positions from aether.variants
            where workflow = baseline_row.workflow and baseline = baseline_row.id and key = block_variant.key offset 0
        ) as stored on true
        where stored.key is null or stored.positions is not null
        order by kind desc, block_variant.key -- a workflow version is named in preference to its prompts and models
    loop
        if observed.is_new then
            perform aether.register_variants(baseline_row, block_positions);
        end if;
        update aether.variants set
            run_count = run_count + cardinality(observed.positions),
            positions = case when run_count < max_candidate_runs or (alert is not null and closed_position is null)
                then positions[cardinality(positions) - max_candidate_runs + 1:] || observed.positions
            end
        where workflow = baseline_row.workflow and baseline = baseline_row.id and key = observed.key
            and positions is not null
        returning * into candidate;
        continue when candidate.positions is null;
        test_interval := case
            when candidate.run_count <= frequent_test_runs then 5
            when candidate.run_count <= max_candidate_runs then 20
            else 40
        end;
        if candidate.run_count % test_interval < cardinality(observed.positions) then
            perform aether.evaluate_candidate(
                baseline_row, candidate, history.positions, threshold + threshold_offset, current_position, test_time
            );
        end if;
    end loop;
end $$;

-- Whether a shift in the whole workflow is the rollout or withdrawal of a candidate that has its own alert, and so
-- needs no second one. A report of more failures is covered only by an alert about failures.
create function aether.is_covered_by_canary_alert(
    baseline_row aether.baselines, history aether.feature_history, report aether.shift_report
) returns boolean
language sql stable set search_path = '' as $$
    select exists (
        select from aether.variants as candidate
        inner join aether.alerts as alert_row on alert_row.workflow = candidate.workflow and id = candidate.alert
        left join lateral (
            select (change -> 'after' > change -> 'before') = (leading_change -> 'after' > leading_change -> 'before')
            from jsonb_array_elements(alert_row.changes) as change,
                jsonb_array_element(report.changes, 0) as leading_change
            where (change -> 'dimension', change -> 'subject', change -> 'value')
                = (leading_change -> 'dimension', leading_change -> 'subject', leading_change -> 'value')
        ) as shared_change (has_same_direction) on true,
            jsonb_path_query_array(
                report.causes, '$[*] ? (@.kind == $kind && @.after > @.before).name',
                jsonb_build_object('kind', candidate.kind)
            ) as rising_names
        where candidate.workflow = baseline_row.workflow and candidate.baseline = baseline_row.id
            and (report.severity <> 'high' or alert_row.severity = 'high') and case
                when alert_row.state = 'accepted'
                    then rising_names ? aether.prefix_with_noun(candidate.subject, candidate.value)
                when alert_row.state = 'resolved' then (closed_position < history.positions[1]) is not true
                    and (rising_names ? control_name or not has_same_direction)
                else has_same_direction is not null
                    or rising_names ?| array[control_name, aether.prefix_with_noun(candidate.subject, candidate.value)]
            end
    );
$$;
