-- Rollups of runs by minute, which monitors read: their maintenance and pruning.

-- Two weeks for a preview, and the longest window before them.
create function aether.get_minute_rollup_cutoff() returns timestamptz
language sql stable set search_path = '' as $$
    select date_bin('1 minute', now(), 'epoch') - interval '384 hours';
$$;

-- The values of one field of a run's filter terms, such as `model`, in order.
create function aether.list_term_values(terms tsvector, field text) returns text[]
language plpgsql immutable set search_path = '' as $$
declare
    prefix constant text := field || '=';
    term text;
    term_values text[] := array[]::text[];
begin
    foreach term in array tsvector_to_array(terms) loop
        if term ^@ prefix then
            term_values := term_values || substr(term, length(prefix) + 1);
        end if;
    end loop;
    return term_values;
end $$;

-- The assessed runs among run_ids, as monitors count them. A run belongs to the minute in which it ended: by its
-- start, a slow run would arrive after its window had passed.
create function aether.list_monitored_runs(
    p_workflow bigint, run_ids text[], ended_since timestamptz default '-infinity'
) returns table (
    run_id text, started_at timestamptz, ended_at timestamptz, environment text, version text, models text[],
    is_failed boolean, latency_ms float8, model_usage jsonb, tool_results jsonb
)
language plpgsql stable set search_path = '' set enable_seqscan = off set jit = off
set plan_cache_mode = force_generic_plan as $$
begin
    return query
    select monitored.* from unnest(run_ids) as requested (id), lateral (
        select
            requested.id collate "default", r.started_at, least(coalesce(r.finished_at, r.started_at), r.received_at),
            r.environment, r.workflow_version, aether.list_term_values(r.terms, 'model'), r.status = 'failed',
            r.latency_ms, r.model_usage, case when r.outcomes is not null then r.outcomes -> 'tools' else (
                -- A run that an earlier release stored has no outcomes.
                select jsonb_agg(tool_totals) from (
                    select call #>> '{names,0}' as name, count(*) as calls,
                        count(*) filter (where call ->> 'status' = 'failed') as errors
                    from jsonb_array_elements(r.calls) as call
                    where (call -> 'names') ?| aether.list_term_values(r.terms, 'tool')
                        and coalesce(call ->> 'status', 'failed') = 'failed'
                    group by 1
                ) as tool_totals
            ) end
        from aether.runs as r inner join aether.assessments as a using (workflow, run_id)
        where r.workflow = p_workflow and r.run_id = requested.id and a.position is not null
            and least(coalesce(r.finished_at, r.started_at), r.received_at) >= ended_since
        offset 0
    ) as monitored;
end $$;

-- Adds two objects of numbers by key. Past max_keys, new keys are dropped, which bounds the size of a row.
create function aether.add_totals(existing jsonb, added jsonb) returns jsonb
language plpgsql immutable set search_path = '' as $$
declare
    max_keys constant integer := 200;
begin
    if added = '{}' then
        return existing;
    end if;
    return (
        select coalesce(jsonb_object_agg(key, total), '{}') from (
            select key, sum(value::numeric) as total
            from (
                select *, true as is_existing from jsonb_each(existing)
                union all
                select *, false from jsonb_each(added)
            ) as entries
            group by key order by bool_or(is_existing) desc, key limit max_keys
        ) as totals
    );
end $$;

create function aether.round_latency_up(latency_ms float8) returns integer
language plpgsql immutable strict set search_path = '' as $$
declare
    whole_ms constant integer := ceil(least(latency_ms, 2e9));
    step constant integer := 10 ^ greatest(length(whole_ms::text) - 3, 0);
begin
    return (whole_ms + step - 1) / step * step;
end $$;

create function aether.list_histogram_buckets(histogram aether.latency_histogram)
returns table (bound integer, bucket_count integer)
language plpgsql immutable set search_path = '' as $$
begin
    return query
    select bucket.bound, bucket.cumulative_count - coalesce(bucket.previous_count, 0)
    from unnest(histogram.bounds, histogram.cumulative_counts, 0 || histogram.cumulative_counts)
        as bucket (bound, cumulative_count, previous_count)
    where bucket.bound is not null;
end $$;

create function aether.add_histograms(existing aether.latency_histogram, added aether.latency_histogram)
returns aether.latency_histogram
language plpgsql immutable set search_path = '' as $$
begin
    return (
        select row(array_agg(bound order by bound), array_agg(cumulative_count order by bound))
            ::aether.latency_histogram
        from (
            select bound, (sum(sum(bucket_count)) over (order by bound))::integer as cumulative_count
            from (
                select * from aether.list_histogram_buckets(existing)
                union all
                select * from aether.list_histogram_buckets(added)
            ) as buckets
            group by bound having sum(bucket_count) <> 0
        ) as merged
    );
end $$;

-- Adds assessed runs to the rollups by minute (sign 1) or subtracts them (sign -1), and marks their scores as stale.
-- The caller holds the locks of their baselines.
create function aether.update_minute_rollups(p_workflow bigint, run_ids text[], sign integer) returns void
language plpgsql set search_path = '' set enable_seqscan = off set jit = off
set plan_cache_mode = force_generic_plan as $$
declare
    cutoff constant timestamptz := aether.get_minute_rollup_cutoff();
    v_counted_since constant timestamptz := aether.get_backfill_start(p_workflow);
    emptied_minutes timestamptz[];
begin
    with batch as materialized (
        select run.*, date_bin('1 minute', ended_at, 'epoch') as minute,
            hashtextextended(row(environment, version, models)::text, 0) as series
        from aether.list_monitored_runs(p_workflow, run_ids, cutoff) as run
        where started_at >= v_counted_since
    ),
    -- One union and one grouping, because joins of these CTEs would be planned as nested loops.
    entries as (
        select minute, series, 'run' as kind, null as name, null::integer as bound, sign * count(*) as amount,
            sign * count(*) filter (where is_failed) as error_count, environment, version, to_jsonb(models) as models
        from batch group by minute, series, environment, version, batch.models
        union all
        select minute, series, 'tool', name, null, sign * sum(calls), sign * sum(errors), null, null, null
        from batch, jsonb_to_recordset(tool_results) as (name text, calls integer, errors integer)
        group by minute, series, name
        union all
        select minute, series, 'cost', model, null, sign * sum(round(cost_usd, 12)), null, null, null, null
        from batch, jsonb_to_recordset(model_usage) as (model text, cost_usd numeric)
        group by minute, series, model
        union all
        select minute, series, 'latency', null, bound,
            sign * sum(count(*)) over (partition by minute, series order by bound), null, null, null, null
        from batch, aether.round_latency_up(latency_ms) as bound
        where bound is not null group by minute, series, bound
    ),
    upserted as (
        insert into aether.minute_rollups as total
        select
            p_workflow, minute, series,
            sum(amount) filter (where kind = 'run'), sum(error_count) filter (where kind = 'run'),
            coalesce(sum(amount) filter (where kind = 'tool'), 0),
            coalesce(sum(error_count) filter (where kind = 'tool'), 0),
            min(environment), min(version), aether.to_text_array(jsonb_agg(models) filter (where kind = 'run') -> 0),
            coalesce(jsonb_object_agg(name, trim_scale(amount)) filter (where kind = 'cost'), '{}'),
            coalesce(jsonb_object_agg(name, amount) filter (where kind = 'tool'), '{}'),
            coalesce(jsonb_object_agg(name, error_count) filter (where kind = 'tool' and error_count <> 0), '{}'),
            row(
                array_agg(bound order by bound) filter (where kind = 'latency'),
                array_agg(amount::integer order by bound) filter (where kind = 'latency')
            )::aether.latency_histogram
        from entries group by minute, series
        on conflict (workflow, minute, series) do update set
            runs = total.runs + excluded.runs,
            failures = total.failures + excluded.failures,
            tool_calls = total.tool_calls + excluded.tool_calls,
            tool_errors = total.tool_errors + excluded.tool_errors,
            cost_by_model = aether.add_totals(total.cost_by_model, excluded.cost_by_model),
            calls_by_tool = aether.add_totals(total.calls_by_tool, excluded.calls_by_tool),
            errors_by_tool = aether.add_totals(total.errors_by_tool, excluded.errors_by_tool),
            latencies = aether.add_histograms(total.latencies, excluded.latencies)
        returning minute, runs
    )
    select array_agg(minute) into emptied_minutes from upserted where runs <= 0;
    if emptied_minutes is not null then
        delete from aether.minute_rollups where workflow = p_workflow and minute = any(emptied_minutes) and runs <= 0;
    end if;

    -- A score may arrive before its run, and late spans may change a run's models.
    insert into aether.stale_scores (workflow, run_id)
    select p_workflow, id from unnest(run_ids) as id
    where sign = 1 and coalesce(
        (select true from aether.scores where workflow = p_workflow and run_id = id limit 1),
        (select true from aether.feedback where workflow = p_workflow and run_id = id limit 1)
    );
end $$;

-- Job: deletes a batch of the rollups that no monitor can read any more. Returns 1 if more may remain, otherwise 0.
create function aether.prune_minute_rollups() returns integer
language plpgsql set search_path = '' as $$
declare
    batch_size constant integer := 5000;
    cutoff constant timestamptz := aether.get_minute_rollup_cutoff();
    deleted_count integer;
begin
    delete from aether.minute_rollups as total using (
        select expired.* from aether.workflows as w, lateral (
            select workflow, minute, series from aether.minute_rollups
            where workflow = w.id and minute < cutoff limit batch_size
        ) as expired
        limit batch_size
    ) as batch
    where (total.workflow, total.minute, total.series) = (batch.workflow, batch.minute, batch.series);
    get diagnostics deleted_count = row_count;
    return (deleted_count = batch_size)::integer;
end $$;
