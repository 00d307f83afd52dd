select aether.begin_migration();

SET local check_function_bodies = off;

ALTER TABLE "aether"."baselines"
  ADD COLUMN "outdated_mapping_version" integer;

ALTER TABLE "aether"."baselines"
  ADD COLUMN "muted_through_position" bigint NOT NULL DEFAULT 0;

CREATE OR REPLACE FUNCTION aether.adopt_span_mapping (
  baseline_row aether.baselines,
  run_ids      text[]
)
  RETURNS aether.baselines
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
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
    update aether.baselines
    set outdated_mapping_version = null, muted_through_position = last_outdated_position + muted_run_count
    where id = baseline_row.id
    returning * into baseline_row;
    return baseline_row;
end $function$;

CREATE OR REPLACE FUNCTION aether.assess_run_batch (
  baseline_row aether.baselines,
  run_ids      text[],
  p_lag        integer
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    perform aether.subtract_approval_wait_time(baseline_row.workflow, run_ids);
    with verdicts as materialized (select * from aether.evaluate_runs(baseline_row, run_ids)),
    run_signals as materialized (select * from aether.detect_signals(baseline_row, run_ids))
    insert into aether.assessments (
        workflow, baseline, position, started_at, run_id, lag, risk_score, severity, baseline_run_count,
        signal_kinds, signals, explanations, guardrail_verdict, guardrail_result, guardrail_stopped
    )
    select
        baseline_row.workflow, baseline_row.id, baseline_row.assessed_runs + batch_run.run_number,
        (
            select started_at from aether.runs
            where runs.workflow = baseline_row.workflow and runs.run_id = batch_run.run_id
        ),
        run_id, p_lag, run_signals.risk_score, run_signals.severity, run_signals.baseline_run_count,
        array(select distinct signal ->> 'kind' from jsonb_array_elements(run_signals.signals) as signal order by 1),
        nullif(run_signals.signals, '[]'), nullif(run_signals.explanations, '[]'), verdicts.verdict, verdicts.result,
        (verdicts.result ->> 'stopped')::boolean
    from unnest(run_ids) with ordinality as batch_run (run_id, run_number)
    left join run_signals using (run_id)
    left join verdicts using (run_id);

    if baseline_row.outdated_mapping_version is not null then
        baseline_row := aether.adopt_span_mapping(baseline_row, run_ids);
    end if;
    perform aether.detect_shifts(baseline_row, run_ids);
    perform aether.raise_run_alerts(baseline_row, run_ids);
    perform aether.update_rollups(baseline_row.workflow, run_ids, 1);
    perform aether.link_run_decisions(baseline_row.workflow, run_ids);
    update aether.baselines
    set assessed_runs = assessed_runs + cardinality(run_ids), assessed_at = clock_timestamp(),
        backoff_level = greatest(backoff_level - 1, 0)
    where id = baseline_row.id;
end $function$;

CREATE OR REPLACE FUNCTION aether.raise_run_alerts (
  baseline_row aether.baselines,
  run_ids      text[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_examples constant integer := 10;
    severities constant text[] := array['medium', 'high', 'critical'];
    flagged_run record;
    v_alert_id bigint;
    v_run_count bigint;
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
        update aether.alerts set
            run_count = run_count + 1, updated_at = now(), imported = imported and flagged_run.imported,
            last_seen_at = greatest(last_seen_at, flagged_run.started_at),
            severity = severities[
                greatest(array_position(severities, severity), array_position(severities, flagged_run.severity))
            ]
        where workflow = baseline_row.workflow and baseline = baseline_row.id and type = 'run' and closed_at is null
            and signal_kind = flagged_run.kind and signal_subject = flagged_run.subject
        returning id, run_count into v_alert_id, v_run_count;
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
            returning id, run_count into v_alert_id, v_run_count;
        end if;

        -- Only the latest runs are kept as examples; the first run is the alert's onset_run_id.
        insert into aether.alert_runs
        values (baseline_row.workflow, v_alert_id, flagged_run.run_id, flagged_run.position, true)
        on conflict do nothing;
        if v_run_count > max_examples then
            delete from aether.alert_runs
            where workflow = baseline_row.workflow and alert = v_alert_id and position <= (
                select position from aether.alert_runs where workflow = baseline_row.workflow and alert = v_alert_id
                order by position desc offset max_examples limit 1
            );
        end if;
    end loop;
    perform aether.record_activity(baseline_row, run_ids);
end $function$;

-- Mark the baselines whose latest runs include one that the previous span mapping read.
update aether.baselines as baseline_row set outdated_mapping_version = 1
where exists (
    select from aether.assessments as assessment, lateral (
        select body from aether.runs
        where workflow = assessment.workflow and run_id = assessment.run_id offset 0
    ) as run
    where assessment.baseline = baseline_row.id and assessment.position > baseline_row.assessed_runs - 20
        and octet_length(assessment.run_id) = 32 and strpos(run.body::text, '"otel.trace_id"') > 0
);

select aether.apply_access_rules();
