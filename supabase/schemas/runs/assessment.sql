-- Assessing runs: each exactly once, in arrival order, one baseline per transaction.

-- Runs every assessment stage on a batch. The caller holds the baseline's row lock. The n-th run gets the position
-- baseline_row.assessed_runs + n.
create function aether.assess_run_batch(baseline_row aether.baselines, run_ids text[], p_lag integer) returns void
language plpgsql set search_path = '' set plan_cache_mode = force_generic_plan as $$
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
    perform aether.detect_degradations(baseline_row, run_ids);
    perform aether.detect_shifts(baseline_row, run_ids);
    perform aether.raise_run_alerts(baseline_row, run_ids);
    perform aether.update_rollups(baseline_row.workflow, run_ids, 1);
    perform aether.increment_counters(baseline_row, run_ids);
    perform aether.link_run_decisions(baseline_row.workflow, run_ids);
    update aether.baselines
    set assessed_runs = assessed_runs + cardinality(run_ids), assessed_at = clock_timestamp(),
        backoff_level = greatest(backoff_level - 1, 0)
    where id = baseline_row.id;
end $$;

create function aether.record_assessment_error(p_workflow bigint, p_run_id text, p_error text) returns void
language sql set search_path = '' as $$
    insert into aether.assessments (workflow, baseline, started_at, run_id, error)
    select workflow, baseline, started_at, run_id, p_error
    from aether.runs where workflow = p_workflow and run_id = p_run_id;
$$;

-- Assesses runs. A batch that raises is bisected until the failing run is isolated, and that run's error is stored.
create function aether.assess_runs_isolating_errors(p_baseline bigint, run_ids text[], p_lag integer) returns void
language plpgsql set search_path = '' as $$
declare
    baseline_row aether.baselines;
    half_size constant integer := cardinality(run_ids) / 2;
begin
    select * into baseline_row from aether.baselines where id = p_baseline;
    perform aether.assess_run_batch(baseline_row, run_ids, p_lag);
exception
    -- Transient database errors are not caused by the run, so it stays in the queue.
    when transaction_rollback or insufficient_resources or lock_not_available or system_error then
        raise;
    when others then
        if half_size > 0 then
            perform aether.assess_runs_isolating_errors(p_baseline, run_ids[:half_size], p_lag);
            perform aether.assess_runs_isolating_errors(p_baseline, run_ids[half_size + 1:], p_lag);
        else
            perform aether.record_assessment_error(baseline_row.workflow, run_ids[1], sqlerrm);
        end if;
end $$;

-- 200 runs, and a quarter as many for each level of backoff.
create function aether.get_max_batch_size(backoff_level integer) returns integer
language sql immutable set search_path = '' as $$
    select greatest(200 >> (2 * greatest(backoff_level, 0)), 1);
$$;

-- Assesses one batch from the head of a baseline's queue, and returns its size.
create function aether.assess_baseline(p_baseline bigint) returns integer
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    max_batch_weight constant integer := 30000;
    max_batch_size integer;
    baseline_row aether.baselines;
    run_ids text[];
begin
    select * into baseline_row from aether.baselines where id = p_baseline for no key update;
    max_batch_size := aether.get_max_batch_size(baseline_row.backoff_level);
    with queue_head as (
        select arrival, sum(weight) over (order by arrival) - weight as preceding_weight
        from aether.assessment_queue where workflow = baseline_row.workflow and baseline = baseline_row.id
        order by arrival limit max_batch_size
    ),
    dequeued as (
        delete from aether.assessment_queue
        where workflow = baseline_row.workflow and baseline = baseline_row.id
            and arrival <= (select max(arrival) from queue_head where preceding_weight < max_batch_weight)
        returning run_id, arrival
    )
    select array_agg(run_id order by arrival) into run_ids from dequeued;
    if run_ids is not null then
        perform aether.assess_runs_isolating_errors(baseline_row.id, run_ids, 0);
    end if;
    return coalesce(cardinality(run_ids), 0);
end $$;

-- Enqueues the runs whose assessment failed again, and returns their number.
create function aether.api_retry_set_aside(args jsonb) returns jsonb
language sql set search_path = '' as $$
    with failed_assessments as (
        delete from aether.assessments
        where error is not null and workflow in (
            select id from aether.workflows where args ->> 'tenant_id' is null or tenant_id = args ->> 'tenant_id'
        )
        returning workflow, baseline, run_id, assessed_at
    ),
    inserted_queue_entries as (
        insert into aether.assessment_queue (workflow, baseline, weight, run_id)
        select workflow, baseline, 1000, run_id from failed_assessments order by assessed_at
    )
    select to_jsonb(count(*)) from failed_assessments;
$$;
