-- The queue of runs to judge. It is filled from assessed runs by the job itself, so ingest does no work for it.

create function aether.get_max_evaluation_attempts() returns integer
language sql immutable set search_path = '' as $$
    select 4;
$$;

-- Queues the sampled runs among the next positions of each baseline. Returns whether positions remain.
create function aether.sample_runs(evaluator_row aether.evaluators) returns boolean
language plpgsql set search_path = '' as $$
declare
    max_positions constant integer := 2000;
    max_age constant interval := interval '1 day';
    hash_count constant bigint := 4294967296;
    sample_rate constant numeric := (evaluator_row.definition -> 'sample_rate')::numeric;
    is_exhausted constant boolean := evaluator_row.exhausted_on is not distinct from current_date;
    unsampled record;
    last_position bigint;
    has_remaining boolean := false;
begin
    for unsampled in
        select b.id, b.environment, b.assessed_runs, coalesce(c.position, 0) as position
        from aether.baselines as b
        left join aether.evaluator_cursors as c
            on b.workflow = c.workflow and c.evaluator = evaluator_row.id and b.id = c.baseline
        where b.workflow = evaluator_row.workflow and b.assessed_runs > coalesce(c.position, 0)
    loop
        last_position := least(unsampled.assessed_runs, unsampled.position + max_positions);
        has_remaining := has_remaining or last_position < unsampled.assessed_runs;
        insert into aether.evaluations (workflow, evaluator, run_id, state)
        select workflow, evaluator_row.id, run_id, case when is_exhausted then 'skipped' else 'pending' end
        from aether.assessments
        where baseline = unsampled.id and position between unsampled.position + 1 and last_position
            and unsampled.environment = coalesce(evaluator_row.definition ->> 'environment', unsampled.environment)
            and assessed_at > now() - max_age
            -- All evaluators use one hash, so that their samples overlap and their scores can be compared.
            and (hashtextextended(aether.get_run_id(run_id), 0) & (hash_count - 1)) < sample_rate * hash_count
        order by position
        on conflict do nothing;
        insert into aether.evaluator_cursors
        values (evaluator_row.workflow, evaluator_row.id, unsampled.id, last_position)
        on conflict (workflow, evaluator, baseline) do update set position = excluded.position;
    end loop;
    return has_remaining;
end $$;

-- Samples new runs, and leases up to `limit` due evaluations for lease_seconds, taking turns between evaluators.
create function aether.api_claim_evaluations(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    max_items constant integer := (args -> 'limit')::integer;
    max_sampled_evaluators constant integer := 20;
    evaluator_row aether.evaluators;
    has_remaining boolean := false;
    items jsonb;
begin
    for evaluator_row in
        select * from aether.evaluators as e
        where not (definition -> 'paused')::boolean and exists (
            select from aether.baselines as b
            left join aether.evaluator_cursors as c
                on b.workflow = c.workflow and c.evaluator = e.id and b.id = c.baseline
            where b.workflow = e.workflow and b.assessed_runs > coalesce(c.position, 0)
        )
        order by random() limit max_sampled_evaluators for no key update skip locked
    loop
        has_remaining := aether.sample_runs(evaluator_row) or has_remaining;
    end loop;
    with due_evaluations as materialized (
        select
            e.workflow, e.id as evaluator, due.id, e.definition, e.judge_version, w.tenant_id, w.workflow_id,
            due.attempt_count >= aether.get_max_evaluation_attempts() as is_abandoned
        from aether.evaluators as e
        inner join aether.workflows as w on e.workflow = w.id
        cross join lateral (
            -- Newest first, so that a judge that cannot keep up still scores current traffic.
            select id, attempt_count, due_at from aether.evaluations
            where evaluator = e.id and state = 'pending' and due_at <= now()
            order by due_at desc limit max_items for no key update skip locked
        ) as due
        where not (e.definition -> 'paused')::boolean
        order by row_number() over (partition by e.id order by due.due_at desc), random() limit max_items
    ),
    abandoned as (
        update aether.evaluations as evaluation
        set state = 'failed', lease = null, updated_at = now(), error = 'every attempt was interrupted'
        from due_evaluations as due
        where (evaluation.workflow, evaluation.evaluator, evaluation.id) = (due.workflow, due.evaluator, due.id)
            and is_abandoned
    ),
    leased as (
        update aether.evaluations as evaluation set
            lease = gen_random_uuid(), attempt_count = attempt_count + 1, judge_version = due.judge_version,
            due_at = now() + make_interval(secs => (args -> 'lease_seconds')::float8)
        from due_evaluations as due
        where (evaluation.workflow, evaluation.evaluator, evaluation.id) = (due.workflow, due.evaluator, due.id)
            and not is_abandoned
        returning due.tenant_id, due.workflow_id, due.definition, due.id, evaluation.run_id, evaluation.lease
    )
    select coalesce(jsonb_agg(leased), '[]') into items from leased;
    return jsonb_build_object('items', items, 'has_remaining', has_remaining);
end $$;

-- Records the outcome of a leased evaluation: scored, failed, retryable or over_budget. It stores no score if
-- the lease was lost, or if the run or the evaluator was deleted.
create function aether.api_finish_evaluation(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    first_backoff constant interval := interval '30 seconds';
    v_workflow constant bigint := aether.find_workflow(args);
    outcome constant text := args ->> 'outcome';
    evaluator_row aether.evaluators;
    evaluation aether.evaluations;
begin
    -- With this lock, the run is neither deleted nor superseded by a retry until its score is stored.
    perform from aether.baselines where workflow = v_workflow order by id for share;
    select * into evaluator_row from aether.evaluators
    where workflow = v_workflow and name = args ->> 'name' for no key update;
    update aether.evaluations set
        state = case
            when outcome in ('scored', 'failed') then outcome
            when outcome = 'over_budget' then 'skipped'
            when attempt_count < aether.get_max_evaluation_attempts() then 'pending'
            else 'failed'
        end,
        due_at = now() + first_backoff * 4 ^ (attempt_count - 1), lease = null, updated_at = now(),
        value = nullif(args -> 'value', 'null'), reason = args ->> 'reason', error = args ->> 'error'
    where workflow = v_workflow and evaluator = evaluator_row.id and id = (args -> 'id')::bigint
        and lease = (args ->> 'lease')::uuid
    returning * into evaluation;
    if not found then
        return '{}'::jsonb;
    elsif not exists (select from aether.runs where workflow = v_workflow and run_id = evaluation.run_id) then
        delete from aether.evaluations where workflow = v_workflow and run_id = evaluation.run_id;
    elsif outcome = 'scored' then
        perform aether.api_store_scores(jsonb_build_array(jsonb_build_object(
            'tenant_id', args -> 'tenant_id', 'workflow_id', args -> 'workflow_id', 'run_id', evaluation.run_id,
            'name', evaluator_row.name, 'comment', evaluation.reason,
            case jsonb_typeof(evaluation.value) when 'string' then 'label' else 'value' end,
            case jsonb_typeof(evaluation.value)
                when 'boolean' then to_jsonb(evaluation.value::boolean::integer) else evaluation.value
            end
        )));
    elsif outcome = 'over_budget' then
        -- A backlog would use up the next day's budget on old runs, so it is skipped too.
        update aether.evaluators set exhausted_on = current_date where id = evaluator_row.id;
        update aether.evaluations set state = 'skipped', error = null, updated_at = now()
        where evaluator = evaluator_row.id and state = 'pending' and lease is null;
    end if;
    return '{}'::jsonb;
end $$;

-- Queues an evaluator's latest failed and skipped runs again.
create function aether.api_retry_evaluations(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    max_runs constant integer := 1000;
    evaluator_row constant aether.evaluators := aether.require_evaluator(args);
    queued_count integer;
begin
    update aether.evaluations set state = 'pending', attempt_count = 0, due_at = now(), error = null, updated_at = now()
    where workflow = evaluator_row.workflow and evaluator = evaluator_row.id and state in ('failed', 'skipped')
        and id = any(array(
            select id from aether.evaluations
            where workflow = evaluator_row.workflow and evaluator = evaluator_row.id and state in ('failed', 'skipped')
            order by id desc limit max_runs
        ));
    get diagnostics queued_count = row_count;
    perform aether.write_audit_log(args, 'evaluator.retry', jsonb_build_object('name', evaluator_row.name));
    return jsonb_build_object('queued', queued_count);
end $$;

-- The run that a model is to read; null if it is not stored.
create function aether.api_attempt_content(args jsonb) returns json
language sql stable set search_path = '' as $$
    select aether.read_run_content(aether.find_workflow(args), args ->> 'run_id');
$$;
