-- A monitor's value over sliding windows of whole minutes. The live evaluation and the preview both read these.

create function aether.get_monitor_window(monitor aether.monitors) returns interval
language sql immutable set search_path = '' as $$
    select make_interval(secs => monitor.window_seconds);
$$;

-- How long no window may cross the threshold before a monitor resolves.
create function aether.get_recovery_period(monitor aether.monitors) returns interval
language sql immutable set search_path = '' as $$
    select least(greatest(aether.get_monitor_window(monitor), interval '5 minutes'), interval '30 minutes');
$$;

-- Whether a monitor fires on too small a sum. Missing data looks like that, so its windows must be complete.
create function aether.is_shortfall_monitor(monitor aether.monitors) returns boolean
language sql immutable set search_path = '' as $$
    select monitor.operator = '<' and monitor.metric in ('run_count', 'cost_usd');
$$;

create function aether.select_minute_rollups(monitor aether.monitors, since timestamptz, until timestamptz)
returns setof aether.minute_rollups
language sql stable set search_path = '' as $$
    select * from aether.minute_rollups
    where workflow = monitor.workflow and minute >= since and minute < until
        and environment = coalesce(monitor.environment, environment)
        and (monitor.version is null or version = monitor.version)
        and (monitor.model is null or monitor.model = any(models));
$$;

-- A monitor's two sums in each rollup. Its value is their ratio, or the amount alone for spend and volume. For latency,
-- the amount is the number of runs below the threshold, or for the operator > at or below it.
create function aether.list_monitor_samples(monitor aether.monitors, since timestamptz, until timestamptz)
returns table (minute timestamptz, amount numeric, sample_count bigint)
language plpgsql stable set search_path = '' as $$
declare
    max_fast_ms integer;
begin
    if starts_with(monitor.metric, 'score:') then
        return query
        select s.minute, case when monitor.label is null then total when label = monitor.label then score_count end,
            score_count::bigint
        from aether.score_rollups as s
        where workflow = monitor.workflow and name = substr(monitor.metric, length('score:') + 1)
            and s.minute >= since and s.minute < until and (label is null) = (monitor.label is null)
            and environment = coalesce(monitor.environment, environment)
            and (monitor.version is null or version = monitor.version)
            and (monitor.model is null or monitor.model = any(models));
        return;
    elsif monitor.metric = 'latency_p95_ms' then
        max_fast_ms := least(
            case monitor.operator when '>' then floor(monitor.threshold) else ceil(monitor.threshold) - 1 end, 2e9
        );
    end if;
    return query
    select
        r.minute,
        case monitor.metric
            when 'run_count' then runs
            when 'error_rate' then failures
            when 'tool_error_rate'
                then case when monitor.tool is null then tool_errors else (errors_by_tool -> monitor.tool)::numeric end
            when 'latency_p95_ms' then (latencies).cumulative_counts[width_bucket(max_fast_ms, (latencies).bounds)]
            when 'cost_usd' then (
                select sum(value::numeric) from jsonb_each(cost_by_model) where key = coalesce(monitor.model, key)
            )
        end,
        case monitor.metric
            when 'tool_error_rate'
                then case when monitor.tool is null then tool_calls else (calls_by_tool -> monitor.tool)::bigint end
            when 'latency_p95_ms' then (latencies).cumulative_counts[cardinality((latencies).bounds)]
            else runs
        end
    from aether.select_minute_rollups(monitor, since, until) as r;
end $$;

-- The window that ends at each minute from first_end to last_end. For latency, `measure` is the share of slow runs,
-- which decides whether the percentile crosses the threshold without computing it; otherwise it is the value.
create function aether.list_monitor_windows(monitor aether.monitors, first_end timestamptz, last_end timestamptz)
returns table (window_end timestamptz, measure float8, sample_count bigint, is_breached boolean)
language sql stable set search_path = '' as $$
    with samples as (
        select * from aether.list_monitor_samples(monitor, first_end - aether.get_monitor_window(monitor), last_end)
        union all
        select minute, 0, 0
        from generate_series(first_end - interval '1 minute', last_end - interval '1 minute', '1 minute') as minute
    ),
    windows as (
        select
            minute + interval '1 minute' as ended_at, coalesce(sum(sum(amount)) over sliding, 0) as amount,
            coalesce(sum(sum(samples.sample_count)) over sliding, 0) as total_count
        from samples group by minute
        window sliding as (
            order by minute range make_interval(secs => monitor.window_seconds - 60) preceding
        )
    )
    select ended_at, measured::float8, total_count::bigint, total_count >= monitor.min_count and coalesce(case
        when monitor.metric = 'latency_p95_ms' then (measured > 0.05) = (monitor.operator = '>')
        when monitor.operator = '>' then measured > monitor.threshold::numeric
        else measured < monitor.threshold::numeric
    end, false)
    from windows, lateral (
        select case
            when monitor.metric in ('run_count', 'cost_usd') then amount
            when monitor.metric = 'latency_p95_ms' then (total_count - amount) / nullif(total_count, 0)
            else amount / nullif(total_count, 0)
        end
    ) as ratio (measured)
    where ended_at >= first_end;
$$;

-- The value of a window from list_monitor_windows. The 95th percentile is by nearest rank. It is found by bisection,
-- which reads about 15 buckets of each histogram, where merging them would read hundreds.
create function aether.compute_window_value(monitor aether.monitors, window_end timestamptz, measure float8)
returns float8
language plpgsql stable set search_path = '' set plan_cache_mode = force_generic_plan as $$
declare
    histograms aether.latency_histogram[];
    target_rank bigint;
    low integer;
    high integer;
    middle integer;
begin
    if monitor.metric <> 'latency_p95_ms' or measure is null then
        return measure;
    end if;
    select array_agg(latencies), ceil(0.95 * sum((latencies).cumulative_counts[bucket_count])),
        min((latencies).bounds[1]), max((latencies).bounds[bucket_count])
    into histograms, target_rank, low, high
    from aether.select_minute_rollups(monitor, window_end - aether.get_monitor_window(monitor), window_end),
        cardinality((latencies).bounds) as bucket_count;
    while low < high loop
        middle := low + (high - low) / 2;
        if (select sum(cumulative_counts[width_bucket(middle, bounds)]) from unnest(histograms)) >= target_rank then
            high := middle;
        else
            low := middle + 1;
        end if;
    end loop;
    return low;
end $$;

-- When a monitor with args' definition would have fired, and its worst value in each period. The time range is cut
-- to the last two weeks, because older rollups are deleted.
create function aether.api_preview_monitor(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    monitor constant aether.monitors := jsonb_populate_record(
        null::aether.monitors, args -> 'definition' || jsonb_build_object('workflow', aether.find_workflow(args))
    );
    recovery_period constant interval := aether.get_recovery_period(monitor);
    max_points constant integer := 168;
    range_end constant timestamptz := least((args ->> 'until')::timestamptz, now());
    range_start constant timestamptz := greatest((args ->> 'since')::timestamptz, now() - interval '336 hours');
    period constant interval := greatest(aether.get_monitor_window(monitor), make_interval(
        mins => ceil(extract(epoch from range_end - range_start) / 60 / max_points)::integer
    ));
    -- A range that ends now includes the current minute's window, which is incomplete.
    last_end constant timestamptz := date_bin('1 minute', range_end, 'epoch')
        + case when range_end = now() then interval '1 minute' else interval '0' end;
    first_end timestamptz := date_bin('1 minute', range_start, 'epoch') + interval '1 minute';
begin
    if aether.is_shortfall_monitor(monitor) then
        -- The time before a workflow's first run is no outage.
        first_end := greatest(first_end, aether.get_monitor_window(monitor) + (
            select date_bin('1 minute', min(started_at), 'epoch') from aether.runs where workflow = monitor.workflow
        ));
    end if;
    return (
        with windows as materialized (
            select *, measure * case monitor.operator when '>' then 1 else -1 end as badness
            from aether.list_monitor_windows(monitor, first_end, last_end)
            where window_end <= range_end or not aether.is_shortfall_monitor(monitor)
        ),
        breaches as (
            select window_end, window_end - lag(window_end) over (order by window_end) as gap
            from windows where is_breached
        ),
        firings as (
            select least(min(window_end), range_end) as fired_at,
                case
                    when max(window_end) + recovery_period <= range_end then max(window_end) + recovery_period
                end as resolved_at
            from (
                select window_end, count(*) filter (where gap > recovery_period) over (order by window_end) as episode
                from breaches
            ) as numbered_breaches
            group by episode
        ),
        points as (
            select least(window_end, range_end) as at,
                aether.compute_window_value(monitor, window_end, measure) as value
            from (
                select distinct on (date_bin(period, window_end, 'epoch')) window_end, measure from windows
                where measure is not null and sample_count >= monitor.min_count
                order by date_bin(period, window_end, 'epoch'), badness desc, sample_count desc, window_end
            ) as worst_windows
        )
        select jsonb_build_object(
            'since', least(first_end, range_end), 'until', range_end,
            'firings', array(select to_jsonb(firings) from firings order by fired_at desc),
            'points', array(select to_jsonb(points) from points order by at)
        )
    );
end $$;
