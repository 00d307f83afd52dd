-- Joining spans to a run that an SDK recorded. Such a run has the trace's id as its run_id or in its trace_ids, which
-- are indexed as the terms `trace=<id>`.

-- The ids of those traces that some run lists or has as its own id. It takes one scan of the term index for a batch,
-- and the other traces need no further lookups.
create function aether.list_trace_ids_with_runs(traces aether.traces[]) returns text[]
language plpgsql stable set search_path = '' set enable_seqscan = off as $$
declare
    term_query constant tsquery := (
        select string_agg(aether.build_term_query('trace', run_id collate "default")::text, ' | ')::tsquery
        from unnest(traces)
    );
begin
    return array(
        select unnest(aether.list_term_values(terms, 'trace')) from aether.runs
        where term_query is not null and terms @@ term_query
        union all
        select trace.run_id collate "default" from unnest(traces) as trace, lateral (
            select id from aether.workflows where tenant_id = trace.tenant_id collate "default" offset 0
        ) as w, lateral (select from aether.runs where workflow = w.id and run_id = trace.run_id offset 0) as run
    );
end $$;

-- The SDK run that a trace's spans join, as {workflow, run_id, step_count, body}; null if none is stored. If several
-- runs share the trace, it is the last one that started before the trace's first staged span, or else the first.
create function aether.find_sdk_run(trace aether.traces) returns json
language plpgsql stable set search_path = '' set enable_seqscan = off as $$
begin
    return (
        select json_build_object(
            'workflow', workflow, 'run_id', run_id, 'step_count', step_count,
            'body', aether.read_run_body(workflow, run_id)
        )
        from (
            select r.* from aether.workflows as w, lateral (
                select workflow, run_id, started_at, step_count, body from aether.runs
                where workflow = w.id and run_id = trace.run_id offset 0
            ) as r
            where w.tenant_id = trace.tenant_id collate "default"
                and r.body #>> '{metadata,otel.trace_id}' is distinct from trace.run_id
            union all
            select workflow, run_id, started_at, step_count, body from aether.runs
            where terms @@ aether.build_term_query('trace', trace.run_id collate "default")
                and (select tenant_id from aether.workflows where id = workflow) = trace.tenant_id collate "default"
        ) as candidate
        order by case when started_at <= (
            select to_timestamp((body #>> '{spans,0,start}')::numeric / 1e9) from aether.trace_parts
            where workflow = trace.workflow and run_id = trace.run_id order by arrival limit 1
        ) then started_at end desc nulls last, started_at
        limit 1
    );
end $$;

-- Whether an SDK has marked some of the trace's spans as recorded, so that its run is expected.
create function aether.is_sdk_run_expected(trace aether.traces) returns boolean
language plpgsql stable set search_path = '' as $$
declare
    max_wait constant interval := interval '1 hour';
begin
    return trace.received_at > now() - max_wait and exists (
        select from aether.trace_parts
        where workflow = trace.workflow and run_id = trace.run_id and strpos(body::text, '"aether.recorded"') > 0
    );
end $$;

-- Stores an SDK run with a trace's spans, and deletes the run that earlier spans of the trace had become. Returns false
-- if the SDK run has changed since it was claimed, because another of its traces was joined.
create function aether.join_trace(trace aether.assembled_trace, run_row jsonb, body_line text) returns boolean
language plpgsql set search_path = '' as $$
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
        claimed_run.workflow, run_row || jsonb_build_object('run_id', claimed_run.run_id), body_line
    );
    if trace_workflow is not null then
        perform aether.delete_runs(trace_workflow, array[trace.run_id::text], false);
    end if;
    return true;
end $$;

-- Stages, without spans, each trace of a new SDK run that has already become a run of its own.
create function aether.restage_assembled_traces() returns trigger
language plpgsql set search_path = '' as $$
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
end $$;

create trigger restage_assembled_traces after insert on aether.runs for each row
when (new.terms @@ '''trace='':*'::tsquery)
execute function aether.restage_assembled_traces();
