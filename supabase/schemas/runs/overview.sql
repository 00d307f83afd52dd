-- Overviews of workflows and of the deployment, read from rollups.

-- A workflow's totals over the range in args, with the keys of the view aether_experiments.
create function aether.sum_workflow_range(p_workflow bigint, args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
begin
    return (
        select to_jsonb(totals) from (
            select
                coalesce(sum(runs), 0) as runs, sum(successes)::float8 / nullif(sum(runs), 0) as success_rate,
                coalesce(sum(flagged), 0) as flagged_runs, coalesce(sum(warned + blocked), 0) as violating_runs,
                coalesce(sum(stopped), 0) as stopped_runs,
                sum(latency_ms) / nullif(sum(runs_with_latency), 0) as mean_latency_ms,
                case when sum(priced_runs) > 0 then sum(cost_usd) end as cost_usd,
                coalesce(sum(priced_runs), 0) as priced_runs
            from aether.list_range_rollups(
                p_workflow, aether.get_range_start(args), aether.get_range_end(args), 'day', 'UTC'
            )
        ) as totals
    );
end $$;

-- The start of a range that has at least the latest day_count days with runs of the range in args, in any time zone.
create function aether.find_recent_range_start(p_workflow bigint, args jsonb, day_count integer) returns timestamptz
language plpgsql stable set search_path = '' as $$
declare
    until constant timestamptz := aether.get_range_end(args);
    -- A day of another zone overlaps two UTC days.
    utc_day_count constant integer := day_count * case aether.get_period_zone(args, 'day') when 'UTC' then 1 else 2 end;
begin
    return greatest(aether.get_range_start(args), (
        select distinct period from aether.rollups where workflow = p_workflow and grain = 'day' and period < until
        order by period desc offset utc_day_count + 1 limit 1
    ));
end $$;

-- The latest max_days days that had runs in the range in args, oldest first.
create function aether.list_trend_points(p_workflow bigint, args jsonb) returns jsonb[]
language plpgsql stable set search_path = '' as $$
declare
    max_days constant integer := 14;
    since constant timestamptz := aether.find_recent_range_start(p_workflow, args, max_days);
    time_zone constant text := aether.get_period_zone(args, 'day');
begin
    return array(
        select to_jsonb(daily_totals) from (
            select date_trunc('day', period, time_zone) as period, sum(runs) as runs, sum(flagged) as flagged
            from aether.list_range_rollups(p_workflow, since, aether.get_range_end(args), 'day', time_zone)
            group by 1 order by 1 desc limit max_days
        ) as daily_totals order by period
    );
end $$;

-- Every accessible workflow with its open alerts, and its totals and trend over the range in args.
create function aether.api_workflows(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
begin
    return aether.build_page(array(
        select (to_jsonb(workflow_totals) - 'workflow_key') || jsonb_build_object(
            'id', w.id,
            'environments', array(select environment from aether.baselines where workflow = w.id order by id),
            'waiting_runs', (
                select count(*)
                from (select from aether.assessment_queue where workflow = w.id limit 10000) as capped_queue
            ),
            'set_aside_runs', (select count(*) from aether.assessments where workflow = w.id and error is not null),
            'lost_records', (
                select coalesce(jsonb_object_agg(reason, dropped_count), '{}')
                from (
                    select reason, sum(count) as dropped_count from aether.drop_reports where workflow = w.id group by 1
                ) as drops_by_reason
            ),
            'open_runs', array(
                select to_jsonb(open_run) - 'workflow' from aether.open_runs as open_run
                where workflow = w.id and not aether.has_finished(open_run)
                order by started_at desc limit 20
            ),
            'trend', aether.list_trend_points(w.id, args),
            'usage', case when args ->> 'usage' = 'true' then
                aether.build_usage_report(w.id, args || '{"by": "model", "cursor": null}') -> 'totals'
            end
        ) || case
            when coalesce(args ->> 'since', args ->> 'until') is null then '{}'
            else aether.sum_workflow_range(w.id, args)
        end
        from aether.workflows as w, lateral (
            select * from public.aether_experiments as e
            where e.tenant_id = w.tenant_id and e.workflow_id = w.workflow_id offset 0
        ) as workflow_totals
        where (args ->> 'tenant_id' is null or w.tenant_id = args ->> 'tenant_id')
            and (args ->> 'workflow_id' is null or w.workflow_id = args ->> 'workflow_id')
            and (args ->> 'cursor' is null or w.id < (args ->> 'cursor')::bigint)
        order by w.id desc limit (args -> 'limit')::integer + 1
    ), args);
end $$;

-- A page of the unfinished runs of every accessible workflow, newest first.
create function aether.api_open_runs(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    with unfinished_runs as materialized (
        select w.tenant_id, w.workflow_id, open_run.*
        from aether.select_workflows(args) as w inner join aether.open_runs as open_run on w.id = open_run.workflow
        where not aether.has_finished(open_run)
    )

    select aether.build_ranking_page(array(
        select to_jsonb(unfinished_runs) - 'workflow' from unfinished_runs order by started_at desc, workflow, run_id
        offset aether.get_page_offset(args) limit (args -> 'limit')::integer
    ), args, (select count(*) from unfinished_runs));
$$;

-- A workflow's totals for its latest max_periods hours or days that had runs, oldest first.
create function aether.api_timeline(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    max_periods constant integer := 1000;
    max_days_at_hourly_grain constant integer := 7;
    since constant timestamptz := aether.get_range_start(args);
    until constant timestamptz := aether.get_range_end(args);
    v_grain constant text := coalesce(args ->> 'grain', (
        select case when count(distinct period) > max_days_at_hourly_grain then 'day' else 'hour' end
        from aether.rollups
        where workflow = v_workflow and grain = 'day' and period >= since and period < until
    ));
    time_zone constant text := aether.get_period_zone(args, v_grain);
begin
    return jsonb_build_object('grain', v_grain, 'items', array(
        select to_jsonb(period_totals) from (
            select
                date_trunc(v_grain, period, time_zone) as period, sum(runs) as runs, sum(successes) as successes,
                sum(failures) as failures, sum(flagged) as flagged, sum(warned) as warned, sum(blocked) as blocked,
                sum(stopped) as stopped, sum(steps)::float8 / sum(runs) as mean_steps,
                sum(latency_ms) / nullif(sum(runs_with_latency), 0) as mean_latency_ms,
                sum(tokens)::float8 / nullif(sum(runs_with_tokens), 0) as mean_tokens,
                sum(cost_usd) / nullif(sum(priced_runs), 0) as mean_cost_usd
            from aether.list_range_rollups(v_workflow, since, until, v_grain, time_zone)
            where runs > 0 and (args ->> 'environment' is null or environment = args ->> 'environment')
            group by 1 order by 1 desc limit max_periods
        ) as period_totals order by period
    ));
end $$;

-- A page of tokens and cost by model, user or day, with the totals of all pages. The most expensive come first, or
-- the latest days.
create function aether.build_usage_report(p_workflow bigint, args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    page_size constant integer := coalesce((args ->> 'limit')::integer, 1000);
    group_by constant text := args ->> 'by';
begin
    return (
        with usage_groups as materialized (select * from aether.sum_range_usage(p_workflow, args))
        select aether.build_ranking_page(array(
            select to_jsonb(usage_groups) from usage_groups
            order by case when group_by = 'day' then key end desc, cost_usd desc nulls last, input_tokens desc, key
            offset aether.get_page_offset(args) limit page_size
        ), args, count(*)) || jsonb_build_object('by', group_by, 'totals', jsonb_build_object(
            'key', null, 'calls', coalesce(sum(calls), 0), 'unpriced_calls', coalesce(sum(unpriced_calls), 0),
            'input_tokens', coalesce(sum(input_tokens), 0), 'output_tokens', coalesce(sum(output_tokens), 0),
            'cached_input_tokens', coalesce(sum(cached_input_tokens), 0), 'cost_usd', sum(cost_usd)
        ))
        from usage_groups
    );
end $$;

create function aether.api_usage(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.build_usage_report(aether.find_workflow(args), args);
$$;
