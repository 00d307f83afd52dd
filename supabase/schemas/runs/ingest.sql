-- Storing ingested records. Each operation takes an array of records and returns those that it did not store, as
-- {index, reason, code}. A null reason marks an identical duplicate.

-- The JSON array of records, which is the first line of a batch.
create function aether.parse_batch_records(batch text) returns jsonb
language plpgsql immutable set search_path = '' as $$
begin
    return split_part(batch, e'\n', 1)::jsonb;
end $$;

-- The run bodies, one per line after the first. Embedded in the records, a body would be parsed three times, which
-- doubles the time to parse a batch.
create function aether.parse_batch_bodies(batch text) returns text[]
language plpgsql immutable set search_path = '' as $$
begin
    return (string_to_array(batch, e'\n'))[2:];
end $$;

-- Inserts the runs whose id no other attempt has, enqueues them for assessment in the order of their index, and returns
-- their indexes. They are inserted in key order, so that overlapping batches cannot deadlock.
create function aether.insert_runs(records jsonb, bodies text[]) returns integer[]
language plpgsql set search_path = '' set plan_cache_mode = force_generic_plan as $$
declare
    stored_indexes integer[];
    unstored_contents jsonb;
begin
    with incoming as materialized (
        select * from rows from (jsonb_to_recordset(records) as (
            index integer, tenant_id text, workflow_id text, environment text, run_id text,
            started_at timestamptz, finished_at timestamptz, latency_ms float8, input_tokens bigint,
            output_tokens bigint, cost_usd float8, step_count integer, payload_bytes integer, incomplete boolean,
            simulated boolean, status text, agent_name text, workflow_version text, session_id text, user_id text,
            tags text[], observations_before_guardrails integer, max_observations integer,
            sliding_window_days float8, inline_policy jsonb, facts text[], fact_steps text[], measures jsonb,
            calls jsonb, model_usage jsonb, step_costs float8[], terms text[], scores jsonb, text_index jsonb,
            outcomes jsonb, provenance jsonb, step_fields jsonb
        )) with ordinality
    ),
    target_baselines as materialized (
        select distinct_names.*, b.workflow, b.id as baseline
        from (select distinct tenant_id, workflow_id, environment from incoming order by 1, 2, 3) as distinct_names,
            aether.ensure_baseline(aether.ensure_workflow(tenant_id, workflow_id), environment) as b
    ),
    shared_contents as materialized (
        select line_number as ordinality, workflows[line_number] as content_workflow, content.*
        from (
            select array_agg(workflow order by ordinality) as workflows,
                array_agg(session_id order by ordinality) as session_ids
            from incoming inner join target_baselines using (tenant_id, workflow_id, environment)
        ) as scopes, aether.store_contents(workflows, session_ids, bodies) as content
    ),
    inserted_runs as (
        insert into aether.runs (
            workflow, baseline, started_at, finished_at, latency_ms, input_tokens, output_tokens, cost_usd,
            step_count, payload_bytes, incomplete, simulated, run_id, environment, status, agent_name,
            workflow_version, session_id, user_id, tags, observations_before_guardrails, max_observations,
            sliding_window_days, inline_policy, facts, fact_steps, measures, calls, model_usage, step_costs, outcomes,
            provenance, terms, body, marker, block_ids, slice_starts, slice_ends, step_fields, tenant_name,
            workflow_name
        )
        select
            workflow, baseline, started_at, finished_at, latency_ms, input_tokens, output_tokens, cost_usd,
            step_count, payload_bytes, incomplete, simulated, run_id, environment, status, agent_name,
            workflow_version, session_id, user_id, tags, observations_before_guardrails, max_observations,
            sliding_window_days, inline_policy, facts, fact_steps, measures, calls, model_usage, step_costs, outcomes,
            provenance, array_to_tsvector(terms || ('workflow=' || workflow)), coalesce(body, bodies[ordinality]::json),
            marker, block_ids, slice_starts, slice_ends, step_fields, tenant_id, workflow_id
        from incoming inner join target_baselines using (tenant_id, workflow_id, environment)
        left join shared_contents using (ordinality)
        where (
            select checked.started_at <> incoming.started_at from aether.checked_attempts as checked
            where checked.workflow = target_baselines.workflow and checked.run_id = incoming.run_id
        ) is not true
        order by workflow, run_id collate "C", index
        on conflict do nothing
        returning workflow, baseline, run_id, started_at, cardinality(facts) + step_count as weight
    ),
    accepted_runs as (
        select distinct on (inserted_runs.workflow, inserted_runs.run_id)
            inserted_runs.*, incoming.index, incoming.ordinality, incoming.scores, incoming.text_index
        from incoming
        inner join target_baselines using (tenant_id, workflow_id, environment)
        inner join inserted_runs
            on inserted_runs.baseline = target_baselines.baseline and inserted_runs.run_id = incoming.run_id
                and inserted_runs.started_at = incoming.started_at
        order by inserted_runs.workflow, inserted_runs.run_id, incoming.index
    ),
    inserted_queue_entries as (
        insert into aether.assessment_queue (workflow, baseline, weight, run_id)
        select workflow, baseline, weight, run_id from accepted_runs order by index
    ),
    inserted_texts as (
        insert into aether.run_texts
        select accepted_runs.workflow, accepted_runs.started_at, accepted_runs.run_id, t.input_preview,
            t.output_preview, t.user_message_count, t.turn_count,
            aether.store_segments(accepted_runs.workflow, text_index -> 'segments')
        from accepted_runs, jsonb_populate_record(null::aether.run_texts, text_index) as t
    ),
    inserted_scores as (
        -- A score that was sent separately takes precedence, whichever arrived first.
        insert into aether.scores
        select accepted_runs.workflow, accepted_runs.run_id, score.name, score.value, score.label, score.scored_at,
            score.comment
        from accepted_runs, jsonb_populate_recordset(null::aether.scores, scores) as score
        on conflict do nothing
    )
    select array(select index from accepted_runs), (
        select jsonb_agg(jsonb_build_object('workflow', content_workflow, 'block_ids', created_block_ids))
        from shared_contents
        where created_block_ids is not null and ordinality not in (select ordinality from accepted_runs)
    ) into stored_indexes, unstored_contents;
    if unstored_contents is not null then
        perform aether.prune_blocks(workflow, block_ids)
        from jsonb_to_recordset(unstored_contents) as (workflow bigint, block_ids bigint[]);
    end if;
    return stored_indexes;
end $$;

-- Stores runs. A run whose id is stored with another start time is another attempt.
create function aether.store_runs(records jsonb, bodies text[]) returns jsonb
language plpgsql set search_path = '' as $$
declare
    stored_indexes integer[];
    submitted record;
    rejection jsonb;
    rejections jsonb[] := array[]::jsonb[];
    has_new_attempt boolean := false;
begin
    if records @? '$[*].checked_started_at' then
        perform aether.change_attempt_start(
            aether.ensure_workflow(tenant_id, workflow_id), run_id, checked_started_at, started_at
        )
        from jsonb_to_recordset(records) as (
            tenant_id text, workflow_id text, run_id text, started_at timestamptz, checked_started_at timestamptz
        )
        where checked_started_at is not null;
    end if;
    stored_indexes := aether.insert_runs(records, bodies);
    if cardinality(stored_indexes) = jsonb_array_length(records) then
        return '[]'::jsonb;
    end if;
    -- Separate statements, so that their snapshots include a duplicate that a concurrent sender has just committed.
    for submitted in
        select index, run_id, started_at, ordinality::integer,
            aether.ensure_workflow(tenant_id, workflow_id) as workflow
        from rows from (jsonb_to_recordset(records) as (
            index integer, tenant_id text, workflow_id text, run_id text, started_at timestamptz
        )) with ordinality
        where index <> all(stored_indexes) order by workflow, index
    loop
        -- A duplicate takes no lock. A new attempt is looked up again once it has the locks, which keep assessments and
        -- other senders from using an id while it moves.
        for has_locks in 0..1 loop
            rejection := aether.reject_stored_attempt(
                submitted.workflow, submitted.run_id, submitted.started_at, bodies[submitted.ordinality],
                submitted.index
            );
            exit when rejection is not null or has_locks = 1;
            perform from aether.baselines where workflow = submitted.workflow order by id for no key update;
        end loop;
        if rejection is not null then
            rejections := rejections || rejection;
            continue;
        end if;
        has_new_attempt := true;
        stored_indexes := stored_indexes || aether.insert_runs(
            jsonb_build_array(records -> (submitted.ordinality - 1) || jsonb_build_object(
                'run_id', aether.allocate_attempt_id(submitted.workflow, submitted.run_id, submitted.started_at)
            )),
            array[bodies[submitted.ordinality]]
        );
        -- A concurrent sender or check took the id. The batch must be sent again, not reported as stored.
        if submitted.index <> all(stored_indexes) then
            raise serialization_failure using message = 'run_id: another attempt was stored concurrently';
        end if;
    end loop;
    if has_new_attempt then
        perform aether.restore_queue_order(records, stored_indexes);
    end if;
    return to_jsonb(rejections);
end $$;

-- Enqueues the stored runs of a batch again in the order of their index, because its new attempts were inserted last.
create function aether.restore_queue_order(records jsonb, stored_indexes integer[]) returns void
language sql set search_path = '' as $$
    with stored_runs as materialized (
        select index, workflow, aether.find_attempt(workflow, run_id, started_at) as run_id
        from jsonb_to_recordset(records) as (
            index integer, tenant_id text, workflow_id text, run_id text, started_at timestamptz
        ), aether.ensure_workflow(tenant_id, workflow_id) as workflow
        where index = any(stored_indexes)
    ),
    dequeued as (
        delete from aether.assessment_queue as entry using stored_runs
        where entry.workflow = stored_runs.workflow and entry.run_id = stored_runs.run_id
        returning entry.*, stored_runs.index
    )
    insert into aether.assessment_queue (workflow, baseline, weight, run_id)
    select workflow, baseline, weight, run_id from dequeued order by index;
$$;

-- Stores a batch of runs.
create function aether.api_store_runs(batch text) returns jsonb
language plpgsql set search_path = '' as $$
begin
    return aether.store_runs(aether.parse_batch_records(batch), aether.parse_batch_bodies(batch));
end $$;

-- Stores scores. For the same run and name, the later scored_at takes precedence.
create function aether.api_store_scores(batch jsonb) returns jsonb
language sql set search_path = '' as $$
    insert into aether.scores as existing
    select distinct on (1, 2, 3)
        workflow,
        case
            when run_started_at is null then run_id else aether.resolve_scored_attempt(workflow, run_id, run_started_at)
        end,
        name, value, label, coalesce(scored_at, now()), comment
    from jsonb_to_recordset(batch) as (
        index integer, tenant_id text, workflow_id text, run_id text, name text, value float8, label text,
        scored_at timestamptz, comment text, run_started_at timestamptz
    ), aether.ensure_workflow(tenant_id, workflow_id) as workflow
    order by 1, 2, 3, 6 desc, index desc
    on conflict (workflow, run_id, name) do update
    set value = excluded.value, label = excluded.label, scored_at = excluded.scored_at, comment = excluded.comment
    where excluded.scored_at >= existing.scored_at;
    select '[]'::jsonb;
$$;

-- Stores reports of runs that are in progress.
create function aether.api_store_open_runs(batch jsonb) returns jsonb
language sql set search_path = '' as $$
    insert into aether.open_runs as existing (workflow, run_id, environment, started_at, step_count, last_step)
    select distinct on (1, 2)
        aether.ensure_workflow(tenant_id, workflow_id), run_id, environment, started_at, step_count, last_step
    from jsonb_to_recordset(batch) as (
        tenant_id text, workflow_id text, run_id text, environment text, started_at timestamptz, step_count bigint,
        last_step text
    )
    order by 1, 2, started_at desc, step_count desc
    on conflict (workflow, run_id) do update
    set step_count = excluded.step_count, last_step = excluded.last_step, reported_at = now(),
        environment = excluded.environment, started_at = excluded.started_at
    where (excluded.started_at, excluded.step_count) >= (existing.started_at, existing.step_count);
    select '[]'::jsonb;
$$;

-- Stores an SDK's counts of dropped records.
create function aether.api_store_losses(batch jsonb) returns jsonb
language sql set search_path = '' as $$
    insert into aether.drop_reports (workflow, loss_id, reason, count)
    select aether.ensure_workflow(tenant_id, workflow_id), loss_id, reason, count
    from jsonb_to_recordset(batch) as (tenant_id text, workflow_id text, loss_id text, reason text, count bigint)
    order by 1, 2
    on conflict do nothing;
    select '[]'::jsonb;
$$;

-- Whether the attempt in a report, or a later one, is stored.
create function aether.has_finished(open_run aether.open_runs) returns boolean
language plpgsql stable set search_path = '' as $$
begin
    return exists (
        select from aether.runs
        where workflow = open_run.workflow and run_id = open_run.run_id
            and greatest(started_at, finished_at) >= open_run.started_at
    );
end $$;

-- Job: deletes the reports of runs that have finished since. Until then, queries filter them out.
create function aether.prune_open_runs() returns integer
language sql set search_path = '' as $$
    delete from aether.open_runs as open_run
    where aether.has_finished(open_run);
    select 0;
$$;
