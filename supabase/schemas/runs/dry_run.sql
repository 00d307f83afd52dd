-- Dry runs: the real assessment, rolled back. A dry run has a temporary id. If it was sent with the id of a stored run,
-- it replaces that run, and is compared only with the runs before it.

-- Gives a dry run the approvals and imported waivers of the run that it replaces, and removes that run from limits and
-- from the training of new allowlists. Returns that run's assessment, or null if it is not stored.
create function aether.replace_stored_run(p_workflow bigint, stored_id text, dry_run_id text)
returns aether.assessments
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    max_later_runs constant integer := 1000;
    assessment aether.assessments;
begin
    if not exists (select from aether.runs where workflow = p_workflow and run_id = stored_id) then
        return null;
    end if;
    perform aether.assess_run_immediately(p_workflow, stored_id);
    -- Assessment takes this lock before it changes limit usage.
    perform aether.acquire_advisory_lock(p_workflow, 'learning');
    delete from aether.assessments where workflow = p_workflow and run_id = stored_id returning * into assessment;
    -- A later run with an earlier start time is within the period of a limit, but did not count when this one arrived.
    delete from aether.limit_usage where workflow = p_workflow and run_id = any(stored_id || array(
        select run_id::text collate "default" from aether.assessments
        where baseline = assessment.baseline and started_at <= assessment.started_at
            and position between assessment.position and assessment.position + max_later_runs
    ));
    update aether.approvals
    set outcome_run_id = dry_run_id, run_id = case when run_id = stored_id then dry_run_id else run_id end
    where workflow = p_workflow and outcome_run_id = stored_id;
    update aether.imported_waivers set run_id = dry_run_id where workflow = p_workflow and run_id = stored_id;
    return assessment;
end $$;

-- The columns of a run from which its signals are computed.
create function aether.get_signal_inputs(p_workflow bigint, p_run_id text) returns jsonb
language sql stable set search_path = '' as $$
    select jsonb_build_array(
        started_at, facts, fact_steps, provenance, step_count, latency_ms, payload_bytes, input_tokens, output_tokens,
        cost_usd, observations_before_guardrails, max_observations, sliding_window_days
    )
    from aether.runs where workflow = p_workflow and run_id = p_run_id;
$$;

-- Returns the signal fields of an assessment for a dry run at the position of the run that it replaces. A baseline
-- keeps only its current state, so for an edited run a temporary one is built from two windows of earlier runs: one to
-- compare with, and one that calibrates the threshold of each run in that window.
create function aether.detect_signals_at_position(replaced aether.assessments, dry_run_id text) returns jsonb
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    temporary_baseline aether.baselines;
begin
    if aether.get_signal_inputs(replaced.workflow, replaced.run_id)
        <> aether.get_signal_inputs(replaced.workflow, dry_run_id) then
        temporary_baseline.id := -replaced.baseline;
        temporary_baseline.workflow := replaced.workflow;
        temporary_baseline.assessed_runs := 0;
        select risk_score, severity, baseline_run_count, signals, explanations
        into replaced.risk_score, replaced.severity, replaced.baseline_run_count, replaced.signals,
            replaced.explanations
        from aether.detect_signals(temporary_baseline, array(
            select run_id::text collate "default" from aether.assessments
            where baseline = replaced.baseline and position < replaced.position
                and position >= replaced.position - 2 * aether.get_baseline_window_size()
            order by position
        ) || dry_run_id)
        where run_id = dry_run_id;
    end if;
    return jsonb_build_object(
        'risk_score', replaced.risk_score, 'severity', replaced.severity,
        'baseline_run_count', replaced.baseline_run_count, 'signals', coalesce(replaced.signals, '[]'),
        'graph_explanations', coalesce(replaced.explanations, '[]')
    );
end $$;

-- Returns the assessment that the one run in the batch would get, and stores nothing.
create function aether.api_dry_run(batch text) returns jsonb
language plpgsql set search_path = '' as $$
declare
    dry_run constant jsonb := aether.parse_batch_records(batch) -> 0;
    dry_run_id constant text := dry_run ->> 'run_id';
    v_workflow constant bigint := aether.find_workflow(dry_run);
    replaced aether.assessments;
    assessment jsonb;
begin
    replaced := aether.replace_stored_run(
        v_workflow,
        aether.find_attempt(v_workflow, dry_run ->> 'sent_run_id', (dry_run ->> 'started_at')::timestamptz), dry_run_id
    );
    assessment := aether.api_observe(batch);
    if replaced.position is not null and assessment -> 'assessed' = 'true'
        and replaced.baseline = (select baseline from aether.runs where workflow = v_workflow and run_id = dry_run_id)
    then
        assessment := assessment || aether.detect_signals_at_position(replaced, dry_run_id);
    end if;
    raise sqlstate 'AEDRY';
exception when sqlstate 'AEDRY' then
    return assessment;
end $$;
