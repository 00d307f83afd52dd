-- Run alerts. Flagged runs whose strongest signal has the same kind and subject share one alert.

-- Resolves the medium run alerts that no run has joined in the hour and the 20 runs up to `p_position`. About 1.5% of
-- normal runs are flagged, so an outlier that does not recur needs no attention. A change of configuration or of a
-- contract is not an outlier, and its alert stays until expire_alerts resolves it.
create function aether.resolve_outlier_alerts(baseline_row aether.baselines, p_position bigint) returns void
language plpgsql set search_path = '' as $$
declare
    min_idle_runs constant integer := 20;
    min_idle_time constant interval := interval '1 hour';
begin
    perform aether.resolve_alert(workflow, id) from aether.alerts as alert_row
    where workflow = baseline_row.workflow and baseline = baseline_row.id and type = 'run' and closed_at is null
        and severity = 'medium' and state <> 'snoozed'
        and signal_kind not in (select kind from aether.dimensions where is_contract)
        and last_seen_at + min_idle_time <= (
            select least(started_at, now()) from aether.assessments
            where baseline = baseline_row.id and position = p_position
        )
        and p_position - min_idle_runs >= greatest(detected_position, (
            select max(position) from aether.alert_runs where workflow = alert_row.workflow and alert = alert_row.id
        ));
end $$;

-- Adds each flagged run to the live alert for its strongest signal, or opens that alert. Also records the batch as
-- activity, which resolves a silence alert.
create function aether.raise_run_alerts(baseline_row aether.baselines, run_ids text[]) returns void
language plpgsql set search_path = '' as $$
declare
    max_examples constant integer := 10;
    severities constant text[] := array['medium', 'high', 'critical'];
    flagged_run record;
    alert_row aether.alerts;
begin
    for flagged_run in
        select
            run_id, assessment.position, least(assessment.started_at, now()) as started_at, assessment.severity,
            strongest.signal ->> 'kind' as kind,
            coalesce(strongest.signal ->> 'subject', '') as subject, strongest.signal ->> 'summary' as summary, (
                select aether.is_imported(coalesce(run.finished_at, run.started_at), run.received_at)
                from aether.runs as run where run.workflow = assessment.workflow and run.run_id = assessment.run_id
            ) as imported
        from unnest(run_ids) as id, lateral (
            select * from aether.assessments where workflow = baseline_row.workflow and run_id = id limit 1
        ) as assessment, lateral (
            select signal from jsonb_array_elements(assessment.signals) with ordinality
                as signal_list (signal, signal_index)
            order by (signal -> 'score')::float8 desc, signal_index limit 1
        ) as strongest
        where assessment.severity = any(severities) and assessment.position > baseline_row.muted_through_position
        order by assessment.position
    loop
        perform aether.resolve_outlier_alerts(baseline_row, flagged_run.position - 1);
        update aether.alerts set
            run_count = run_count + 1, updated_at = now(), imported = imported and flagged_run.imported,
            last_seen_at = greatest(last_seen_at, flagged_run.started_at),
            severity = severities[
                greatest(array_position(severities, severity), array_position(severities, flagged_run.severity))
            ]
        where workflow = baseline_row.workflow and baseline = baseline_row.id and type = 'run' and closed_at is null
            and signal_kind = flagged_run.kind and signal_subject = flagged_run.subject
        returning * into alert_row;
        if not found then
            insert into aether.alerts (
                workflow, baseline, environment, type, severity, summary, onset_run_id, onset_at, detected_run_id,
                detected_position, detected_at, last_seen_at, run_count, signal_kind, signal_subject, imported
            ) values (
                baseline_row.workflow, baseline_row.id, baseline_row.environment, 'run', flagged_run.severity,
                flagged_run.summary, flagged_run.run_id, flagged_run.started_at, flagged_run.run_id,
                flagged_run.position, flagged_run.started_at, flagged_run.started_at, 1,
                flagged_run.kind, flagged_run.subject, flagged_run.imported
            )
            returning * into alert_row;
        end if;
        perform aether.enqueue_alert_event(alert_row);

        -- Only the latest runs are kept as examples; the first run is the alert's onset_run_id.
        insert into aether.alert_runs
        values (baseline_row.workflow, alert_row.id, flagged_run.run_id, flagged_run.position, true)
        on conflict do nothing;
        if alert_row.run_count > max_examples then
            delete from aether.alert_runs
            where workflow = baseline_row.workflow and alert = alert_row.id and position <= (
                select position from aether.alert_runs where workflow = baseline_row.workflow and alert = alert_row.id
                order by position desc offset max_examples limit 1
            );
        end if;
    end loop;
    perform aether.resolve_outlier_alerts(baseline_row, baseline_row.assessed_runs + cardinality(run_ids));
    perform aether.record_activity(baseline_row, run_ids);
end $$;
