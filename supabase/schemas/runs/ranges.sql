-- Exact totals over a time range [since, until). A period that the range covers is read from its rollup, and one that
-- it cuts is read from finer rollups or from its runs, by their index on started_at.

-- The figures of the runs that the rollups count. `offset 0` makes each assessment one lookup by its key.
create view aether.assessed_runs as
select
    r.workflow, r.started_at, r.environment, r.status, r.simulated, r.step_count, r.latency_ms, r.cost_usd, r.user_id,
    r.model_usage, a.severity, a.guardrail_verdict, a.guardrail_stopped, r.input_tokens + r.output_tokens as tokens,
    r.run_id
from aether.runs as r
cross join lateral (
    select * from aether.assessments as assessment
    where assessment.workflow = r.workflow and assessment.run_id = r.run_id -- noqa: RF03
    offset 0 -- noqa: AM09
) as a
where a.position is not null;

-- The bounds of the range in args. A missing bound is infinite.
create function aether.get_range_start(args jsonb) returns timestamptz
language sql stable set search_path = '' as $$
    select coalesce((args ->> 'since')::timestamptz, '-infinity');
$$;

create function aether.get_range_end(args jsonb) returns timestamptz
language sql stable set search_path = '' as $$
    select coalesce((args ->> 'until')::timestamptz, 'infinity');
$$;

-- The zone in which periods of this grain start. Hours are always those of UTC, like their rollups.
create function aether.get_period_zone(args jsonb, grain text) returns text
language sql immutable set search_path = '' as $$
    select coalesce(case grain when 'day' then args ->> 'time_zone' end, 'UTC');
$$;

-- Splits the part of a range that has runs into pieces that each lie within one period of max_grain in time_zone. A
-- piece is a whole day or hour in UTC, which has a rollup of that grain, or a part of an hour, whose grain is null.
create function aether.split_time_range(
    p_workflow bigint, since timestamptz, until timestamptz, max_grain text, time_zone text
) returns table (piece_grain text, piece_start timestamptz, piece_end timestamptz)
language plpgsql stable rows 100 set search_path = '' set enable_seqscan = off
set plan_cache_mode = force_generic_plan as $$
begin
    return query
    with days as materialized (
        select period, max_grain = 'day' and period >= since and period + interval '24 hours' <= until
            and date_trunc('day', period, time_zone)
                = date_trunc('day', period + interval '23:59:59.999999', time_zone) as is_whole
        from aether.rollups
        where workflow = p_workflow and grain = 'day' and period > since - interval '24 hours' and period < until
        group by period
    )
    select 'day', period, period + interval '24 hours' from days where is_whole
    union all
    select
        case when hour_start >= since and hour_start + interval '1 hour' <= until
            and date_trunc('day', hour_start, time_zone)
                = date_trunc('day', hour_start + interval '00:59:59.999999', time_zone) then 'hour'
        end,
        greatest(hour_start, since), least(hour_start + interval '1 hour', until)
    from days, lateral (
        select distinct hourly.period from aether.rollups as hourly
        where workflow = p_workflow and grain = 'hour' and hourly.period >= days.period
            and hourly.period > since - interval '1 hour'
            and hourly.period < least(days.period + interval '24 hours', until)
    ) as day_hours (hour_start)
    where not is_whole;
end $$;

-- The totals of a range's assessed runs, as rows that each lie within one period of p_grain in time_zone.
create function aether.list_range_rollups(
    p_workflow bigint, since timestamptz, until timestamptz, p_grain text, time_zone text
) returns setof aether.rollups
language plpgsql stable set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    return query
    with pieces as materialized (select * from aether.split_time_range(p_workflow, since, until, p_grain, time_zone))
    select piece_rollup.* from pieces, lateral (
        select * from aether.rollups where workflow = p_workflow and grain = piece_grain and period = piece_start
        offset 0
    ) as piece_rollup
    union all
    select
        p_workflow, p_grain, min(started_at), environment, count(*),
        count(*) filter (where status = 'success'), count(*) filter (where status = 'failed'),
        count(*) filter (where severity in ('medium', 'high', 'critical')),
        count(*) filter (where guardrail_verdict = 'warn'), count(*) filter (where guardrail_verdict = 'block'),
        count(*) filter (where simulated), sum(step_count), count(latency_ms), coalesce(sum(latency_ms), 0),
        count(tokens), coalesce(sum(tokens), 0), count(cost_usd), coalesce(sum(cost_usd), 0),
        count(*) filter (where guardrail_stopped and guardrail_verdict <> 'pass')
    from pieces, lateral (
        select * from aether.assessed_runs
        where workflow = p_workflow and started_at >= piece_start and started_at < piece_end offset 0
    ) as piece_runs
    where piece_grain is null
    group by date_trunc(p_grain, started_at, time_zone), environment;
end $$;

-- The usage of the assessed runs in the range and environment in args, by args.by: model, user or day.
create function aether.sum_range_usage(p_workflow bigint, args jsonb)
returns table (
    key text, calls numeric, unpriced_calls numeric, input_tokens numeric, output_tokens numeric,
    cached_input_tokens numeric, cost_usd numeric
)
language plpgsql stable set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_column
declare
    is_by_model constant boolean := args ->> 'by' = 'model';
    is_by_user constant boolean := args ->> 'by' = 'user';
    v_environment constant text := args ->> 'environment';
    time_zone constant text := aether.get_period_zone(args, args ->> 'by');
    -- Pieces that start earlier are read from daily_usage and runs.
    rollups_start constant timestamptz :=
        case when is_by_user then 'infinity' else aether.get_backfill_start(p_workflow) end;
begin
    return query
    with pieces as materialized (
        select *, (piece_start at time zone time_zone)::date::text as local_day, case
            when piece_grain is not null and piece_start >= rollups_start then 'usage_rollups'
            when piece_grain = 'day' then 'daily_usage'
            else 'runs'
        end as source
        from aether.split_time_range(
            p_workflow, aether.get_range_start(args), aether.get_range_end(args), 'day', time_zone
        )
    )
    select
        nullif(case when is_by_model then model when is_by_user then user_id else local_day end, ''),
        sum(calls), sum(unpriced_calls), sum(input_tokens), sum(output_tokens), sum(cached_input_tokens),
        -- The cast rounds to 15 digits, so that the order of rows does not change a group's rank between two pages.
        case when sum(calls) > sum(unpriced_calls) then sum(cost_usd)::numeric end
    from (
        select local_day, null as user_id, total.* from pieces, lateral (
            select environment, model, calls, unpriced_calls, input_tokens, output_tokens, cached_input_tokens, cost_usd
            from aether.usage_rollups where workflow = p_workflow and grain = piece_grain and period = piece_start
            offset 0
        ) as total
        where source = 'usage_rollups'
        union all
        select local_day, total.* from pieces, lateral (
            select
                user_id, environment, model, calls, unpriced_calls, input_tokens, output_tokens, cached_input_tokens,
                cost_usd
            from aether.daily_usage where workflow = p_workflow and day = (piece_start at time zone 'UTC')::date
            offset 0
        ) as total
        where source = 'daily_usage'
        union all
        select (started_at at time zone time_zone)::date::text, user_id, environment, total.* from pieces, lateral (
            select started_at, user_id, environment, model_usage from aether.assessed_runs
            where workflow = p_workflow and started_at >= piece_start and started_at < piece_end offset 0
        ) as piece_runs, jsonb_populate_recordset(null::aether.model_usage, model_usage) as total
        where source = 'runs'
    ) as usage_rows
    where calls > 0 and (v_environment is null or environment = v_environment)
    group by 1;
end $$;
