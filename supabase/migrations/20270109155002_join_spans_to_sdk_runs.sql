select aether.begin_migration();

SET local check_function_bodies = off;

CREATE OR REPLACE FUNCTION aether.api_claim_traces()
  RETURNS json
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    max_bytes constant integer := 4000000;
    max_traces constant integer := 100;
    max_attempts constant integer := 5;
    lease_duration constant interval := interval '1 minute';
    min_retry_delay constant interval := interval '10 seconds';
    trace aether.traces;
    due_traces aether.traces[];
    should_search_terms boolean;
    sdk_run json;
    stored_body json;
    items json[] := '{}'::json[];
    claimed_bytes bigint := 0;
begin
    due_traces := array(
        select t from aether.traces as t where error is null and due_at <= now() and leased_until <= now()
        order by due_at limit max_traces for update skip locked
    );
    should_search_terms := aether.has_runs_for_traces(array(select run_id::text from unnest(due_traces)));
    foreach trace in array due_traces loop
        exit when claimed_bytes > max_bytes or (claimed_bytes > 0 and trace.attempts > 0);
        sdk_run := aether.find_sdk_run(trace, should_search_terms);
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
        select body into stored_body from aether.runs
        where workflow = (select aether.find_trace_workflow(trace.tenant_id, trace.run_id)) and run_id = trace.run_id;
        items := items || (
            select json_build_object(
                'home', trace.workflow, 'tenant_id', trace.tenant_id, 'run_id', trace.run_id, 'lease', trace.lease,
                'stored', stored_body, 'sdk_run', sdk_run, 'digests', coalesce(json_agg(digest), '[]'),
                'parts', coalesce(json_agg(body order by arrival), '[]')
            )
            from aether.trace_parts where workflow = trace.workflow and run_id = trace.run_id
        );
        claimed_bytes := claimed_bytes + trace.bytes + coalesce(octet_length(stored_body::text), 0)
            + coalesce(octet_length(sdk_run::text), 0);
        exit when trace.attempts > 1;
    end loop;
    return json_build_object('items', items, 'remaining', (
        select count(*) from (
            select from aether.traces where error is null and due_at <= now() and leased_until <= now() limit 100000
        ) as remaining_traces
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.api_store_traces (
  batch text
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    records constant jsonb := aether.parse_batch_records(batch);
    bodies constant text[] := aether.parse_batch_bodies(batch);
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
    trace aether.assembled_trace;
    rejections jsonb := '[]'::jsonb;
begin
    for trace in select * from unnest(leased_traces) where change in ('extended', 'joined') loop
        record_number := array_position(indexes, trace.index);
        begin
            if trace.change = 'extended' then
                perform aether.extend_run(
                    aether.find_trace_workflow(trace.tenant_id, trace.run_id), records -> (record_number - 1),
                    bodies[record_number]::json
                );
            elsif not aether.join_trace(trace, records -> (record_number - 1), bodies[record_number]::json) then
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
    rejections := rejections || (
        select aether.store_runs(coalesce(jsonb_agg(records -> (run_number - 1)), '[]'), array_agg(bodies[run_number]))
        from unnest(leased_traces), array_position(indexes, index) as run_number where change = 'new'
    );

    leased_traces := array(
        select candidate from unnest(leased_traces) as candidate where candidate.index not in (
            select index from jsonb_to_recordset(rejections) as rejection (index integer, reason text)
            where reason is not null
        )
    );
    foreach trace in array leased_traces loop
        delete from aether.trace_parts
        where workflow = trace.staging_workflow and run_id = trace.run_id and digest = any(trace.digests);
        -- Spans that arrived during assembly are now late spans.
        update aether.traces set
            span_count = remaining_parts.span_count, bytes = remaining_parts.bytes, idle_timeout = '0', due_at = now(),
            attempts = 0, lease = null, leased_until = '-infinity'
        from (
            select sum(span_count) as span_count, sum(bytes) as bytes from aether.trace_parts
            where workflow = trace.staging_workflow and run_id = trace.run_id having count(*) > 0
        ) as remaining_parts
        where workflow = trace.staging_workflow and run_id = trace.run_id;
        if not found then
            delete from aether.traces where workflow = trace.staging_workflow and run_id = trace.run_id;
        end if;
    end loop;
    return rejections;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_sdk_run (
  trace               aether.traces,
  should_search_terms boolean
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
begin
    return (
        select json_build_object('workflow', workflow, 'run_id', run_id, 'step_count', step_count, 'body', body)
        from (
            select r.* from aether.workflows as w, lateral (
                select workflow, run_id, started_at, step_count, body from aether.runs
                where workflow = w.id and run_id = trace.run_id offset 0
            ) as r
            where w.tenant_id = trace.tenant_id collate "default"
                and r.body #>> '{metadata,otel.trace_id}' is distinct from trace.run_id
            union all
            select workflow, run_id, started_at, step_count, body from aether.runs
            where should_search_terms and terms @@ aether.build_term_query('trace', trace.run_id collate "default")
                and (select tenant_id from aether.workflows where id = workflow) = trace.tenant_id collate "default"
        ) as candidate
        order by case when started_at <= (
            select to_timestamp((body #>> '{spans,0,start}')::numeric / 1e9) from aether.trace_parts
            where workflow = trace.workflow and run_id = trace.run_id order by arrival limit 1
        ) then started_at end desc nulls last, started_at
        limit 1
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.has_runs_for_traces (
  trace_ids text[]
)
  RETURNS boolean
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    term_query constant tsquery := (
        select string_agg(aether.build_term_query('trace', id)::text, ' | ')::tsquery from unnest(trace_ids) as id
    );
begin
    return term_query is not null and exists (select from aether.runs where terms @@ term_query);
end $function$;

CREATE OR REPLACE FUNCTION aether.is_sdk_run_expected (
  trace aether.traces
)
  RETURNS boolean
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_wait constant interval := interval '1 hour';
begin
    return trace.received_at > now() - max_wait and exists (
        select from aether.trace_parts
        where workflow = trace.workflow and run_id = trace.run_id and strpos(body::text, '"aether.recorded"') > 0
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.join_trace (
  trace   aether.assembled_trace,
  run_row jsonb,
  p_body  json
)
  RETURNS boolean
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    claimed_run constant aether.runs := jsonb_populate_record(null::aether.runs, run_row -> 'sdk_run');
    trace_workflow constant bigint := aether.find_trace_workflow(trace.tenant_id, trace.run_id);
begin
    perform from aether.baselines where workflow in (claimed_run.workflow, trace_workflow)
    order by id for no key update;
    if not exists (
        select from aether.runs
        where workflow = claimed_run.workflow and run_id = claimed_run.run_id and step_count = claimed_run.step_count
            and started_at = (run_row ->> 'started_at')::timestamptz
    ) then
        return false;
    end if;
    perform aether.extend_run(
        claimed_run.workflow, run_row || jsonb_build_object('run_id', claimed_run.run_id), p_body
    );
    if trace_workflow is not null then
        perform aether.delete_runs(trace_workflow, array[trace.run_id::text], false);
    end if;
    return true;
end $function$;

CREATE OR REPLACE FUNCTION aether.restage_assembled_traces()
  RETURNS TRIGGER
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    run_tenant_id constant text := (select tenant_id from aether.workflows where id = new.workflow);
begin
    insert into aether.traces (workflow, tenant_id, run_id, idle_timeout, due_at, span_count, bytes)
    select aether.ensure_workflow(run_tenant_id, ''), run_tenant_id, trace_id, '0', now(), 0, 0
    from unnest(tsvector_to_array(new.terms)) as term, substring(term from '^trace=(.*)') as trace_id
    where trace_id is not null and aether.find_trace_workflow(run_tenant_id, trace_id) is not null
    order by trace_id
    on conflict do nothing;
    return null;
end $function$;

CREATE TRIGGER restage_assembled_traces
  AFTER INSERT ON aether.runs
  FOR EACH ROW
  WHEN ((new.terms @@ '''trace='':*'::tsquery))
  EXECUTE FUNCTION aether.restage_assembled_traces();

select aether.apply_access_rules();
