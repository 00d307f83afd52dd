-- The text of a monitor's alert, in plain units.

-- A number with separators, and with four significant digits unless it has more before the decimal point.
create function aether.format_quantity(quantity numeric) returns text
language sql immutable set search_path = '' as $$
    select case
        when abs(quantity) >= 1e15 then to_char(quantity, '9.99EEEE')
        when abs(quantity) >= 1000 then to_char(quantity, 'FM9,999,999,999,999,990')
        else trim_scale(round(quantity, 3 - coalesce(floor(log(nullif(abs(quantity), 0)))::integer, 0)))::text
    end;
$$;

create function aether.format_monitor_value(monitor aether.monitors, value float8) returns text
language sql immutable set search_path = '' as $$
    select case
        when monitor.metric in ('error_rate', 'tool_error_rate') or monitor.label is not null
            then aether.format_quantity(round(value::numeric * 100, 4)) || '%'
        when monitor.metric = 'latency_p95_ms' then aether.format_quantity(value::numeric / 1000) || ' s'
        when monitor.metric = 'cost_usd' and value >= 1 then to_char(value::numeric, 'FM$999,999,999,999,990.00')
        when monitor.metric = 'cost_usd'
            then '$' || regexp_replace(aether.format_quantity(value::numeric), '\.\d$', '\&0')
        else aether.format_quantity(value::numeric)
    end;
$$;

create function aether.format_window(window_seconds integer) returns text
language sql immutable set search_path = '' as $$
    select case
        when window_seconds = 60 then 'minute'
        when window_seconds = 3600 then 'hour'
        when window_seconds % 3600 = 0 then window_seconds / 3600 || ' hours'
        else window_seconds / 60 || ' minutes'
    end;
$$;

-- Such as "Checkout errors: the error rate is 25% over the last 15 minutes (40 runs), above 10%."
create function aether.format_monitor_summary(monitor aether.monitors, window_end timestamptz) returns text
language sql stable set search_path = '' as $$
    select concat(
        monitor.name, ': ',
        case
            when monitor.metric = 'error_rate' then 'the error rate'
            when monitor.tool is not null then format('the error rate of `%s`', monitor.tool)
            when monitor.metric = 'tool_error_rate' then 'the tool error rate'
            when monitor.metric = 'latency_p95_ms' then 'p95 latency'
            when monitor.metric = 'cost_usd' then 'spend'
            when monitor.metric = 'run_count' then 'the number of runs'
            when monitor.label is not null then format('the share of "%s" in `%s`', monitor.label, score_name)
            else format('the mean of `%s`', score_name)
        end,
        ' for ' || nullif(concat_ws(' and ', 'version ' || monitor.version, 'model ' || monitor.model), ''),
        ' is ', aether.format_monitor_value(monitor, monitor.value),
        ' over the last ', aether.format_window(monitor.window_seconds),
        case when monitor.metric <> 'run_count' then format(
            ' (%s %s%s)', aether.format_quantity(monitor.sample_count),
            case
                when monitor.metric = 'tool_error_rate' then 'call' when score_name is null then 'run' else 'score'
            end,
            case when monitor.sample_count <> 1 then 's' end
        ) end,
        case monitor.operator when '>' then ', above ' else ', below ' end,
        aether.format_monitor_value(monitor, monitor.threshold), '.',
        (
            select format(' `%s` has the most errors: %s.', key, aether.format_quantity(sum(value::numeric)))
            from aether.select_minute_rollups(monitor, window_end - aether.get_monitor_window(monitor), window_end),
                jsonb_each(errors_by_tool)
            where monitor.metric = 'tool_error_rate' and monitor.tool is null and monitor.operator = '>'
            group by key order by sum(value::numeric) desc, key limit 1
        )
    )
    from substring(monitor.metric from '^score:(.*)') as score_name;
$$;
