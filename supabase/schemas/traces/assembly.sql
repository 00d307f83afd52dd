-- Assembling staged traces into runs. The ingest function leases traces, assembles them, and stores each run in the
-- transaction that deletes its spans. If it crashes in between, the lease expires and nothing has changed.

-- Leases a batch of due traces, each with its spans, its SDK run and, for late spans, its stored run. A trace whose
-- lease has expired before is leased alone, so that a trace which crashes its worker does not affect others.
create function aether.api_claim_traces() returns json
language plpgsql set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    max_bytes constant integer := 4000000;
    max_traces constant integer := 100;
    max_attempts constant integer := 5;
    lease_duration constant interval := interval '1 minute';
    min_retry_delay constant interval := interval '10 seconds';
    trace aether.traces;
    due_traces aether.traces[];
    trace_ids_with_runs text[];
    sdk_run json;
    stored_body json;
    item json;
    items json[] := '{}'::json[];
    claimed_bytes bigint := 0;
begin
    due_traces := array(
        select t from aether.traces as t where error is null and due_at <= now() and leased_until <= now()
        order by due_at limit max_traces for update skip locked
    );
    trace_ids_with_runs := aether.list_trace_ids_with_runs(due_traces);
    foreach trace in array due_traces loop
        exit when claimed_bytes > max_bytes or (claimed_bytes > 0 and trace.attempts > 0);
        sdk_run := null;
        stored_body := null;
        if trace.run_id = any(trace_ids_with_runs) then
            sdk_run := aether.find_sdk_run(trace);
            stored_body := aether.read_run_body(
                aether.find_trace_workflow(trace.tenant_id, trace.run_id), trace.run_id collate "default"
            );
        end if;
        if sdk_run is null and aether.is_sdk_run_expected(trace) then
            update aether.traces set due_at = now() + greatest(min_retry_delay, (now() - received_at) / 10)
            where workflow = trace.workflow and run_id = trace.run_id;
            continue;
        end if;
        update aether.traces set
            attempts = attempts + 1, lease = gen_random_uuid(), leased_until = now() + lease_duration,
            error = case when attempts >= max_attempts then format('not stored after %s attempts', attempts) end
        where workflow = trace.workflow and run_id = trace.run_id
        returning * into trace;
        continue when trace.error is not null;
        item := (
            select json_build_object(
                'home', trace.workflow, 'tenant_id', trace.tenant_id, 'run_id', trace.run_id, 'lease', trace.lease,
                'stored', stored_body, 'sdk_run', sdk_run, 'digests', coalesce(json_agg(digest), '[]'),
                'parts', coalesce(json_agg(body order by arrival), '[]'), 'shared_values', array(
                    select shared_values from aether.trace_values
                    where workflow = trace.workflow and run_id = trace.run_id
                )
            )
            from aether.trace_parts where workflow = trace.workflow and run_id = trace.run_id
        );
        items := items || item; -- in place; with the query as its operand, `||` would copy all items
        claimed_bytes := claimed_bytes + trace.bytes + coalesce(octet_length(stored_body::text), 0)
            + coalesce(octet_length(sdk_run::text), 0);
        exit when trace.attempts > 1;
    end loop;
    return json_build_object('items', items, 'remaining', (
        select count(*) from (
            select from aether.traces where error is null and due_at <= now() and leased_until <= now() limit 100000
        ) as remaining_traces
    ));
end $$;

-- Updates a stored run with late spans. An assessed run keeps the facts and measures that its baseline counted.
create function aether.extend_run(p_workflow bigint, run_row jsonb, body_line text) returns void
language plpgsql set search_path = '' as $$
declare
    new_run constant aether.runs := jsonb_populate_record(null::aether.runs, run_row - 'terms');
    is_assessed boolean;
    previous_block_ids bigint[];
    content record;
begin
    perform from aether.baselines
    where id = (select baseline from aether.runs where workflow = p_workflow and run_id = new_run.run_id)
    for no key update;
    is_assessed := exists (
        select from aether.assessments where workflow = p_workflow and run_id = new_run.run_id and position is not null
    );
    perform aether.update_rollups(p_workflow, array[new_run.run_id], -1);
    select block_ids into previous_block_ids from aether.runs where workflow = p_workflow and run_id = new_run.run_id;
    select * into content from aether.store_contents(array[p_workflow], array[new_run.session_id], array[body_line]);
    update aether.runs set
        started_at = case when is_assessed then started_at else new_run.started_at end,
        facts = case when is_assessed then facts else new_run.facts end,
        fact_steps = case when is_assessed then fact_steps else new_run.fact_steps end,
        provenance = case when is_assessed then provenance else new_run.provenance end,
        measures = case when is_assessed then measures else new_run.measures end,
        finished_at = new_run.finished_at, latency_ms = new_run.latency_ms, status = new_run.status,
        incomplete = new_run.incomplete, input_tokens = new_run.input_tokens, output_tokens = new_run.output_tokens,
        cost_usd = new_run.cost_usd, model_usage = new_run.model_usage, step_costs = new_run.step_costs,
        step_count = new_run.step_count, payload_bytes = new_run.payload_bytes, agent_name = new_run.agent_name,
        workflow_version = new_run.workflow_version, session_id = new_run.session_id, user_id = new_run.user_id,
        calls = new_run.calls, outcomes = new_run.outcomes, body = coalesce(content.body, body_line::json),
        marker = content.marker, block_ids = content.block_ids, slice_starts = content.slice_starts,
        slice_ends = content.slice_ends, step_fields = new_run.step_fields,
        terms = array_to_tsvector(aether.to_text_array(run_row -> 'terms') || ('workflow=' || p_workflow))
    where workflow = p_workflow and run_id = new_run.run_id;
    perform aether.replace_run_text(p_workflow, new_run.run_id, run_row -> 'text_index');
    perform aether.prune_blocks(p_workflow, previous_block_ids || content.created_block_ids);
    perform aether.update_rollups(p_workflow, array[new_run.run_id], 1);
    if is_assessed then
        perform aether.evaluate_late_calls(
            p_workflow, new_run.run_id, new_run.facts, new_run.fact_steps, new_run.calls
        );
    end if;
end $$;

-- Stores assembled runs and deletes their spans. A run whose lease was lost is skipped.
create function aether.api_store_traces(batch text) returns jsonb
language plpgsql set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    records jsonb := aether.parse_batch_records(batch);
    bodies text[] := aether.parse_batch_bodies(batch);
    submitted_traces constant aether.assembled_trace[] := array(
        -- In the operation's JSON, the staging workflow has the key `home`.
        select (index, home, tenant_id, coalesce(trace_id, run_id), lease, change, digests)::aether.assembled_trace
        from jsonb_to_recordset(records) as (
            index integer, home bigint, tenant_id text, run_id text, trace_id text, lease uuid, change text,
            digests uuid[]
        )
    );
    leased_traces aether.assembled_trace[] := array(
        select candidate from unnest(submitted_traces) as candidate, lateral (
            select from aether.traces
            where workflow = candidate.staging_workflow and run_id = candidate.run_id and lease = candidate.lease
            for update
        ) as locked_trace
    );
    indexes constant integer[] := array(select index from unnest(submitted_traces));
    record_number integer;
    new_run_numbers integer[];
    trace aether.assembled_trace;
    rejections jsonb := '[]'::jsonb;
begin
    for trace in select * from unnest(leased_traces) where change in ('extended', 'joined') loop
        record_number := array_position(indexes, trace.index);
        begin
            if trace.change = 'extended' then
                perform aether.extend_run(
                    aether.find_trace_workflow(trace.tenant_id, trace.run_id), records -> (record_number - 1),
                    bodies[record_number]
                );
            elsif not aether.join_trace(trace, records -> (record_number - 1), bodies[record_number]) then
                -- The spans stay staged, and are joined to the run as it is now.
                update aether.traces set attempts = 0, lease = null, leased_until = '-infinity'
                where workflow = trace.staging_workflow and run_id = trace.run_id;
                leased_traces := array_remove(leased_traces, trace);
            end if;
        exception
            -- Transient database errors are not caused by the trace, so it is retried.
            when transaction_rollback or insufficient_resources or lock_not_available or system_error then
                raise;
            when others then
                rejections := rejections || aether.build_rejection(trace.index, 'invalid_request', sqlerrm);
        end;
    end loop;
    new_run_numbers := array(select array_position(indexes, index) from unnest(leased_traces) where change = 'new');
    if cardinality(new_run_numbers) < cardinality(indexes) then
        select coalesce(jsonb_agg(records -> (run_number - 1)), '[]'), array_agg(bodies[run_number])
        into records, bodies from unnest(new_run_numbers) as run_number;
    end if;
    rejections := rejections || aether.store_runs(records, bodies);

    leased_traces := array(
        select candidate from unnest(leased_traces) as candidate where candidate.index not in (
            select index from jsonb_to_recordset(rejections) as rejection (index integer, reason text)
            where reason is not null
        )
    );
    foreach trace in array leased_traces loop
        delete from aether.trace_parts
        where workflow = trace.staging_workflow and run_id = trace.run_id and digest = any(trace.digests);
        delete from aether.traces
        where workflow = trace.staging_workflow and run_id = trace.run_id and not exists (
            select from aether.trace_parts where workflow = trace.staging_workflow and run_id = trace.run_id
        );
        continue when found;
        -- Spans that arrived during assembly are now late spans.
        update aether.traces set
            span_count = remaining_parts.span_count, idle_timeout = '0', due_at = now(),
            attempts = 0, lease = null, leased_until = '-infinity', bytes = remaining_parts.bytes + (
                select coalesce(sum(bytes), 0) from aether.trace_values
                where workflow = trace.staging_workflow and run_id = trace.run_id
            )
        from (
            select sum(span_count) as span_count, sum(bytes) as bytes from aether.trace_parts
            where workflow = trace.staging_workflow and run_id = trace.run_id
        ) as remaining_parts
        where workflow = trace.staging_workflow and run_id = trace.run_id;
    end loop;
    return rejections;
end $$;

-- Marks a trace that cannot be assembled as failed, with its error. Its spans are kept.
create function aether.api_set_trace_aside(args jsonb) returns jsonb
language sql set search_path = '' as $$
    update aether.traces set error = args ->> 'error'
    where workflow = (args -> 'home')::bigint and run_id = args ->> 'run_id' and lease = (args ->> 'lease')::uuid
    returning 'true'::jsonb;
$$;

-- Resets failed traces for another attempt: the tenant's, or all when tenant_id is null.
create function aether.api_retry_traces(args jsonb) returns jsonb
language sql set search_path = '' as $$
    with reset_traces as (
        update aether.traces set error = null, attempts = 0, lease = null, leased_until = '-infinity'
        where error is not null and tenant_id = coalesce(args ->> 'tenant_id', tenant_id)
        returning run_id
    )
    select to_jsonb(count(*)) from reset_traces;
$$;
