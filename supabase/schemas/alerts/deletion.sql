-- Removing deleted runs from alerts.

-- A shift's causes without these runs. An input cause also loses its name, which is a word from the runs' input.
create function aether.remove_runs_from_causes(causes jsonb, cause_labels jsonb, run_ids text[]) returns jsonb
language sql stable set search_path = '' as $$
    select to_jsonb(array(
        select cause || case
            when cause ->> 'kind' = 'input_mix'
                then '{"name": null, "first_run_id": null, "summary": "The mix of inputs changed."}'
            when cause ->> 'first_run_id' = any(run_ids) then jsonb_build_object(
                'first_run_id', null,
                'summary', aether.format_first_appearance(cause_labels ->> (cause ->> 'kind'), null)
            )
            else '{}'
        end
        from jsonb_array_elements(causes) as cause
    ));
$$;

-- Removes runs that are about to be deleted from the alerts that refer to them, and renders each summary again.
-- A run alert's summary was copied from its onset run, so it is replaced with a generic one.
create function aether.remove_runs_from_alerts(p_workflow bigint, run_ids text[]) returns void
language plpgsql set search_path = '' set plan_cache_mode = force_custom_plan as $$
declare
    affected aether.alerts;
    is_onset_deleted boolean;
begin
    for affected in
        select * from aether.alerts
        where workflow = p_workflow and (
            -- Each subquery is hashed once. An array operator would compare every run with every alert.
            onset_run_id in (select unnest(run_ids)) or detected_run_id in (select unnest(run_ids))
            or exists (
                select from jsonb_array_elements(causes) as cause
                where (cause ->> 'first_run_id' in (select unnest(run_ids))) is true
            )
            or id in (select alert from aether.alert_runs where workflow = p_workflow and run_id = any(run_ids))
        )
        for no key update
    loop
        is_onset_deleted := coalesce(affected.onset_run_id = any(run_ids), false);
        if is_onset_deleted then
            affected.onset_run_id := null;
        end if;
        if affected.type = 'shift' then
            affected.causes := aether.remove_runs_from_causes(affected.causes, affected.cause_labels, run_ids);
            if affected.changes #>> '{0,error_text}' is not null then
                affected.changes := affected.changes #- '{0,error_text}';
                affected.shift_description := aether.describe_degradation(affected.changes);
            end if;
            affected.summary := aether.format_shift_summary(
                affected.compared_with, affected.onset_run_id, affected.shift_description, affected.causes,
                affected.severity
            );
        elsif affected.type = 'run' and is_onset_deleted then
            affected.summary := format('Runs were flagged for %s.', replace(affected.signal_kind, '_', ' '));
        end if;
        update aether.alerts set
            causes = affected.causes, summary = affected.summary, onset_run_id = affected.onset_run_id,
            changes = affected.changes, shift_description = affected.shift_description,
            detected_run_id = case when detected_run_id <> all(run_ids) then detected_run_id end
        where workflow = p_workflow and id = affected.id;
    end loop;
end $$;
