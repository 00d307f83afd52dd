-- OpenTelemetry spans, staged until their trace's idle timeout. A trace's workflow is that of its root span, which
-- arrives last, so spans are staged in their tenant's unnamed workflow. They are deleted once the run is stored.

-- The workflow in which this trace's run is already stored, or null. SDK runs are found in joining.sql.
create function aether.find_trace_workflow(p_tenant_id text, p_run_id text) returns bigint
language plpgsql stable set search_path = '' as $$
begin
    return (
        select min(workflow) from aether.runs
        where run_id = p_run_id collate "C" and octet_length(run_id) = 32 and strpos(body::text, '"otel.trace_id"') > 0
            and (select tenant_id from aether.workflows where id = workflow) = p_tenant_id collate "default"
            and body #>> '{metadata,otel.trace_id}' = p_run_id
        group by run_id -- without it, the planner would compute min() by scanning the primary key
    );
end $$;

-- Returns `part` without the values that its trace has already staged. The trace stays locked, so that assembly cannot
-- delete those values before this part is committed.
create function aether.omit_staged_values(part aether.submitted_trace_part) returns aether.submitted_trace_part
language plpgsql set search_path = '' as $$
begin
    perform from aether.traces where workflow = part.staging_workflow and run_id = part.run_id for no key update;
    if found then
        select array_agg(key), json_object_agg(key, value) into part.value_digests, part.shared_values
        from json_each(part.shared_values)
        where key not in (
            select unnest(digests) from aether.trace_values
            where workflow = part.staging_workflow and run_id = part.run_id
        );
    end if;
    return part;
end $$;

-- Reads a batch of trace parts, in key order. A part's body and its shared values, an object by digest, are on lines of
-- their own, so that Postgres parses them once. Version 0.1.0 sends the body in the first line.
create function aether.read_trace_parts(batch text) returns setof aether.submitted_trace_part
language plpgsql set search_path = '' as $$
declare
    lines constant text[] := string_to_array(batch, e'\n');
    line_number integer := 1;
    part aether.submitted_trace_part;
begin
    for part in select * from json_populate_recordset(null::aether.submitted_trace_part, lines[1]::json) loop
        part.staging_workflow := aether.ensure_workflow(part.tenant_id collate "default", '');
        if part.body is null then
            line_number := line_number + 1;
            part.body := lines[line_number]::json;
        end if;
        if part.value_digests is not null then
            line_number := line_number + 1;
            part.shared_values := lines[line_number]::json;
            part := aether.omit_staged_values(part);
        end if;
        return next part;
    end loop;
end $$;

-- Stages trace parts, and returns those that exceed a trace's limits as {index, reason, code}. A value counts toward
-- max_bytes once, however many spans repeat it.
create function aether.api_store_trace_parts(batch text) returns jsonb
language plpgsql set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    max_spans constant integer := 10000;
    max_bytes constant integer := 32000000;
    -- A trace with a longer idle timeout is still waiting for its root span.
    max_rooted_idle_timeout constant interval := interval '10 seconds';
    rejections jsonb;
    traces_without_root aether.traces[];
begin
    with incoming as materialized (
        select submitted.*, value_bytes,
            coalesce(t.span_count, 0) + sum(submitted.span_count) over preceding_parts <= max_spans
            and coalesce(t.bytes, 0) + sum(submitted.bytes + value_bytes) over preceding_parts <= max_bytes
                as is_within_limits
        from aether.read_trace_parts(batch) as submitted
        cross join coalesce(octet_length(submitted.shared_values::text), 0) as value_bytes
        left join lateral (
            select span_count, bytes from aether.traces
            where workflow = staging_workflow and run_id = submitted.run_id offset 0
        ) as t on true
        where not exists (
            select from aether.trace_parts
            where workflow = staging_workflow and run_id = submitted.run_id and digest = submitted.digest offset 0
        )
        window preceding_parts as (partition by submitted.tenant_id, submitted.run_id order by submitted.index)
    ),
    inserted_parts as (
        insert into aether.trace_parts (workflow, run_id, digest, span_count, bytes, body)
        select staging_workflow, run_id, digest, span_count, bytes, body from incoming where is_within_limits
        order by tenant_id, run_id, digest
        on conflict do nothing
        returning workflow as staging_workflow, run_id, digest
    ),
    inserted_values as (
        insert into aether.trace_values (workflow, run_id, bytes, digests, shared_values)
        select staging_workflow, run_id, value_bytes, value_digests, shared_values
        from inserted_parts inner join incoming using (staging_workflow, run_id, digest)
        where value_digests is not null
    ),
    upserted_traces as (
        insert into aether.traces as t (workflow, tenant_id, run_id, idle_timeout, due_at, span_count, bytes)
        select staging_workflow, tenant_id, run_id, min(quiet), now() + min(quiet), sum(span_count),
            sum(bytes + value_bytes)
        from inserted_parts inner join incoming using (staging_workflow, run_id, digest)
        group by 1, 2, 3 order by 2, 3
        on conflict (workflow, run_id) do update set
            idle_timeout = least(t.idle_timeout, excluded.idle_timeout),
            due_at = now() + least(t.idle_timeout, excluded.idle_timeout),
            span_count = t.span_count + excluded.span_count,
            bytes = t.bytes + excluded.bytes
        returning t
    )
    select
        array(select t from upserted_traces where (t).idle_timeout > max_rooted_idle_timeout),
        (
            select jsonb_agg(aether.build_rejection(index, 'payload_too_large', format(
                'trace %s: more than %s spans or %s bytes', run_id, max_spans, max_bytes
            )))
            from incoming where not is_within_limits
        )
    into traces_without_root, rejections;

    -- Late spans have no root span to wait for. A separate statement, so that its snapshot includes a run that has just
    -- been committed.
    update aether.traces as t set idle_timeout = '0', due_at = now()
    from unnest(traces_without_root) as late_trace
    where t.workflow = late_trace.workflow and t.run_id = late_trace.run_id
        and aether.find_trace_workflow(late_trace.tenant_id, late_trace.run_id) is not null;
    return coalesce(rejections, '[]'::jsonb);
end $$;

-- Lists the traces that are not yet runs: the tenant's, or all when tenant_id is null.
create function aether.api_pending_traces(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.build_page(array(
        select jsonb_build_object(
            'id', sort_key, 'tenant_id', tenant_id, 'trace_id', run_id, 'span_count', span_count,
            'received_at', received_at, 'due_at', due_at, 'error', error
        )
        from aether.traces, concat_ws(' ', to_char(received_at, 'YYYYMMDDHH24MISSUS'), run_id, tenant_id) as sort_key
        where tenant_id = coalesce(args ->> 'tenant_id', tenant_id)
            and (args ->> 'cursor' is null or sort_key < args ->> 'cursor')
        order by sort_key desc limit (args -> 'limit')::integer + 1
    ), args);
$$;
