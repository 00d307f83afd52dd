-- The figures of GET /metrics.

-- Adds runs to their baseline's counters. Each run is counted once, when it is assessed.
create function aether.increment_counters(baseline_row aether.baselines, run_ids text[]) returns void
language plpgsql set search_path = '' set plan_cache_mode = force_generic_plan as $$
declare
    latency_bounds_ms constant integer[] :=
        array[100, 250, 500, 1000, 2500, 5000, 10000, 20000, 30000, 60000, 120000, 300000, 600000];
begin
    with batch as materialized (select * from aether.list_monitored_runs(baseline_row.workflow, run_ids)),
    totals as (
        select total.key, total.value from (
            select count(*) as runs, count(*) filter (where is_failed) as failures,
                count(latency_ms) as latency_count, coalesce(sum(latency_ms), 0) as latency_ms
            from batch
        ) as run_totals, lateral (
            select coalesce(round(sum(cost_usd), 12), 0) as cost_usd, coalesce(sum(input_tokens), 0) as input_tokens,
                coalesce(sum(output_tokens), 0) as output_tokens, coalesce(sum(unpriced_calls), 0) as unpriced_calls
            from batch, jsonb_to_recordset(model_usage) as (
                cost_usd numeric, input_tokens numeric, output_tokens numeric, unpriced_calls bigint
            )
        ) as usage_totals, jsonb_each(to_jsonb(run_totals) || to_jsonb(usage_totals)) as total
        union all
        select 'latency_le_' || bound, to_jsonb(count(*) filter (where latency_ms <= bound))
        from batch, unnest(latency_bounds_ms) as bound group by bound
    )
    insert into aether.counters as existing
    select
        baseline_row.workflow, baseline_row.environment, (select jsonb_object_agg(key, value) from totals),
        coalesce(jsonb_object_agg(tool, calls), '{}'), coalesce(jsonb_object_agg(tool, errors), '{}')
    from (
        select name as tool, sum(calls) as calls, sum(errors) as errors
        from batch, jsonb_to_recordset(tool_results) as (name text, calls integer, errors integer)
        group by name order by name limit 200
    ) as tool_totals
    on conflict (workflow, environment) do update set
        totals = aether.add_totals(existing.totals, excluded.totals),
        calls_by_tool = aether.add_totals(existing.calls_by_tool, excluded.calls_by_tool),
        errors_by_tool = aether.add_totals(existing.errors_by_tool, excluded.errors_by_tool);
end $$;

-- The counters and gauges of each workflow that matches args.
create function aether.api_metrics(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    max_queued_count constant integer := 100000;
    max_score_series constant integer := 200;
    score_window_start constant timestamptz := date_bin('1 minute', now(), 'epoch') - interval '59 minutes';
begin
    return to_jsonb(array(
        select jsonb_build_object(
            'tenant_id', w.tenant_id, 'workflow_id', w.workflow_id,
            'counters', array(select to_jsonb(c) from aether.counters as c where workflow = w.id order by environment),
            'scores', array(
                select jsonb_build_object(
                    'name', name, 'environment', environment, 'label', label, 'count', sum(score_count),
                    'mean', case when label is null then (sum(total) / sum(score_count))::float8 end
                )
                from aether.list_counted_score_names(w.id) as score_name, lateral (
                    select * from aether.score_rollups
                    where workflow = w.id and name = score_name and minute >= score_window_start offset 0
                ) as recent
                group by name, environment, label order by sum(score_count) desc, name, environment, label
                limit max_score_series
            ),
            'alerts', array(
                select jsonb_build_object('type', type, 'severity', severity, 'count', count(*))
                from aether.alerts where workflow = w.id and closed_at is null group by type, severity
            ),
            'queued_runs', queue.run_count, 'queue_lag_seconds', coalesce(queue.lag_seconds, 0)
        )
        from aether.select_workflows(args) as w, lateral (
            select count(*), extract(epoch from now() - min(enqueued_at)) from (
                select enqueued_at from aether.assessment_queue where workflow = w.id limit max_queued_count
            ) as capped_queue
        ) as queue (run_count, lag_seconds)
        where w.workflow_id <> '' order by w.tenant_id, w.workflow_id
    ));
end $$;
