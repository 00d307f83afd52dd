-- A release that corrects how spans are read changes the facts and measures of an unchanged agent. That is not drift.
-- Such a release raises MAPPING_VERSION in the function, and its migration sets baselines.outdated_mapping_version.

-- At the first run that a newer mapping has read, restarts shift detection and the cost tests, and mutes run alerts
-- until the baseline has adapted. Signals and guardrails are unaffected. Returns the updated row.
create function aether.adopt_span_mapping(baseline_row aether.baselines, run_ids text[]) returns aether.baselines
language plpgsql set search_path = '' as $$
declare
    -- A measure is evidence until more than 10 of the last 100 runs are comparable, and a fact until it occurs 3 times.
    muted_run_count constant integer := 20;
    last_outdated_position bigint;
begin
    select baseline_row.assessed_runs + min(batch_run.run_index) - 1 into last_outdated_position
    from unnest(run_ids) with ordinality as batch_run (id, run_index), lateral (
        select body from aether.runs where workflow = baseline_row.workflow and run_id = batch_run.id offset 0
    ) as run
    where (run.body -> 'otel_mapping_version')::jsonb > to_jsonb(baseline_row.outdated_mapping_version);
    if last_outdated_position is null then
        return baseline_row;
    end if;
    update aether.shift_detector_state set
        last_check_position = last_outdated_position, latest_alert = null, recent_history = null,
        previous_history = null, reference_history = null
    where workflow = baseline_row.workflow and baseline = baseline_row.id;
    delete from aether.degradation_tests
    where workflow = baseline_row.workflow and baseline = baseline_row.id and kind in ('cost', 'call_cost')
        and alert is null;
    update aether.baselines
    set outdated_mapping_version = null, muted_through_position = last_outdated_position + muted_run_count
    where id = baseline_row.id
    returning * into baseline_row;
    return baseline_row;
end $$;
