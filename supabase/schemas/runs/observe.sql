-- Synchronous assessment: the sender waits for the result.

-- A stored run's assessment, or the reason why it has none.
create function aether.get_assessment(p_workflow bigint, p_run_id text) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    assessment aether.assessments;
begin
    select * into assessment from aether.assessments where workflow = p_workflow and run_id = p_run_id;
    if assessment.position is null then
        return jsonb_build_object(
            'run_id', aether.get_run_id(p_run_id), 'assessed', false,
            'reason', coalesce('set aside after an error: ' || assessment.error, 'waiting for its turn')
        );
    end if;
    return jsonb_build_object(
        'run_id', aether.get_run_id(p_run_id), 'assessed', true,
        'risk_score', assessment.risk_score, 'severity', assessment.severity,
        'baseline_run_count', assessment.baseline_run_count, 'lag', assessment.lag,
        'signals', coalesce(assessment.signals, '[]'), 'graph_explanations', coalesce(assessment.explanations, '[]'),
        'guardrail_result', assessment.guardrail_result || jsonb_build_object('stopped', assessment.guardrail_stopped)
    );
end $$;

-- Assesses a stored run in this transaction. A short queue is processed in order. A long one is bypassed, and the
-- assessment's lag is the number of runs that were skipped.
create function aether.assess_run_immediately(p_workflow bigint, p_run_id text) returns jsonb
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    max_inline_queue_length constant integer := 50;
    v_baseline bigint;
    queue_length integer;
begin
    select id into v_baseline from aether.baselines
    where id = (select baseline from aether.runs where workflow = p_workflow and run_id = p_run_id)
    for no key update;
    select count(*) into queue_length from aether.assessment_queue
    where workflow = p_workflow and baseline = v_baseline;
    if queue_length <= max_inline_queue_length then
        perform aether.assess_baseline(v_baseline);
    end if;
    delete from aether.assessment_queue where workflow = p_workflow and baseline = v_baseline and run_id = p_run_id;
    if found then
        perform aether.assess_runs_isolating_errors(v_baseline, array[p_run_id], queue_length - 1);
    end if;
    return aether.get_assessment(p_workflow, p_run_id);
end $$;

-- Stores and assesses the one run in the batch.
create function aether.api_observe(batch text) returns jsonb
language plpgsql set search_path = '' as $$
declare
    records constant jsonb := aether.parse_batch_records(batch);
    reason constant text := aether.store_runs(records, aether.parse_batch_bodies(batch)) #>> '{0,reason}';
begin
    if reason is not null then
        perform aether.raise_api_error(409, 'already_exists', reason);
    end if;
    return (
        select aether.assess_run_immediately(workflow, aether.find_attempt(workflow, run_id, started_at))
        from jsonb_to_recordset(records) as (tenant_id text, workflow_id text, run_id text, started_at timestamptz),
            aether.ensure_workflow(tenant_id, workflow_id) as workflow
    );
end $$;

-- The attempts that `runs` name, each with its key as it is returned.
create function aether.find_requested_attempts(runs jsonb)
returns table (run_key jsonb, workflow_key bigint, attempt_id text)
language plpgsql stable set search_path = '' as $$
begin
    return query
    select run - 'started_at', workflow,
        aether.find_attempt(workflow, run ->> 'run_id', (run ->> 'started_at')::timestamptz)
    from jsonb_array_elements(runs) as run, aether.find_workflow(run) as workflow;
end $$;

-- The baseline of one of `runs` that is stored and not assessed, or null.
create function aether.find_waiting_baseline(runs jsonb) returns bigint
language plpgsql stable set search_path = '' set enable_seqscan = off as $$
begin
    return (
        select stored_run.baseline from aether.find_requested_attempts(runs), lateral (
            select baseline from aether.runs where workflow = workflow_key and run_id = attempt_id
        ) as stored_run
        where not exists (select from aether.assessments where workflow = workflow_key and run_id = attempt_id)
        limit 1
    );
end $$;

-- Assesses one batch from a queue that contains any of args' runs, unless args' `wait` is false. Returns null if one of
-- them still waits after that batch, and otherwise their assessments.
create function aether.api_await_assessments(args jsonb) returns jsonb
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    v_baseline constant bigint := aether.find_waiting_baseline(args -> 'runs');
begin
    if v_baseline is not null and args ->> 'wait' is distinct from 'false' then
        -- Separate statements, so that the second sees the assessments.
        if aether.assess_baseline(v_baseline) > 0 then
            if aether.find_waiting_baseline(args -> 'runs') is not null then
                return null;
            end if;
        end if;
    end if;
    return (
        select coalesce(jsonb_agg(run_key || aether.get_assessment(workflow_key, attempt_id)), '[]')
        from aether.find_requested_attempts(args -> 'runs')
    );
end $$;
