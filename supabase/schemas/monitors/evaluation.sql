-- Evaluating monitors, and opening and resolving their alerts.

-- The runs of a window that contribute most to crossing the threshold, among its latest max_candidates.
create function aether.list_monitor_examples(monitor aether.monitors, window_end timestamptz) returns text[]
language plpgsql stable set search_path = '' as $$
declare
    max_examples constant integer := 5;
    max_candidates constant integer := 2000;
    since constant timestamptz := window_end - aether.get_monitor_window(monitor);
    direction constant integer := case monitor.operator when '>' then 1 else -1 end;
begin
    if starts_with(monitor.metric, 'score:') then
        return array(
            select run_id from (
                select run_id, minute, coalesce(value, (label = monitor.label)::integer) as contribution
                from aether.counted_scores
                where workflow = monitor.workflow and name = substr(monitor.metric, length('score:') + 1)
                    and minute >= since and minute < window_end and (label is null) = (monitor.label is null)
                    and environment = coalesce(monitor.environment, environment)
                    and (monitor.version is null or version = monitor.version)
                    and (monitor.model is null or monitor.model = any(models))
                order by minute desc limit max_candidates
            ) as candidates
            where contribution * direction > monitor.threshold * direction
            order by contribution * direction desc, minute desc, run_id limit max_examples
        );
    end if;
    return array(
        select run_id from aether.list_monitored_runs(monitor.workflow, array(
            select run_id from aether.runs
            -- The margin covers runs that started before the window, and agents whose clock is ahead.
            where workflow = monitor.workflow
                and started_at between since - interval '1 day' and since + interval '2 days'
            order by started_at desc limit max_candidates
        )), lateral (
            select case monitor.metric
                when 'error_rate' then is_failed::integer
                when 'latency_p95_ms' then latency_ms
                when 'tool_error_rate' then (
                    select sum(errors) from jsonb_to_recordset(tool_results) as (name text, errors integer)
                    where name = coalesce(monitor.tool, name)
                )
                when 'cost_usd' then (
                    select sum(cost_usd) from jsonb_to_recordset(model_usage) as (model text, cost_usd float8)
                    where model = coalesce(monitor.model, model)
                )
                else 1
            end
        ) as measured (contribution)
        where ended_at >= since and ended_at < window_end and environment = coalesce(monitor.environment, environment)
            and (monitor.version is null or version = monitor.version)
            and (monitor.model is null or monitor.model = any(models))
            and (monitor.metric in ('cost_usd', 'run_count')
                or contribution * direction > monitor.threshold * direction)
        order by contribution * direction desc nulls last, ended_at desc limit max_examples
    );
end $$;

-- Opens the alert of a monitor whose window ending at window_end crossed the threshold, and returns its id.
create function aether.open_monitor_alert(monitor aether.monitors, window_end timestamptz) returns bigint
language plpgsql set search_path = '' as $$
declare
    examples text[];
    alert_row aether.alerts;
begin
    -- Deletion takes these locks, so no example is deleted before it is linked.
    perform from aether.baselines where workflow = monitor.workflow order by id for share;
    examples := aether.list_monitor_examples(monitor, window_end);
    insert into aether.alerts (
        workflow, baseline, monitor_id, environment, type, severity, summary, onset_at, detected_run_id, detected_at,
        last_seen_at, imported
    ) values (
        monitor.workflow, 0, monitor.id, coalesce(monitor.environment, ''), 'monitor', monitor.severity,
        aether.format_monitor_summary(monitor, window_end), window_end - aether.get_monitor_window(monitor),
        examples[1], now(), now(), false
    )
    returning * into alert_row;
    insert into aether.alert_runs (workflow, alert, run_id, position, is_example)
    select monitor.workflow, alert_row.id, run_id, example_rank, true
    from unnest(examples) with ordinality as example (run_id, example_rank);
    perform aether.enqueue_alert_event(alert_row);
    return alert_row.id;
end $$;

-- Evaluates a monitor whose row the caller has locked. It reads the last complete window, and the one that ends with
-- the current minute. Either may fire it, but a shortfall needs both: the second lacks the rest of the minute.
create function aether.evaluate_monitor(monitor aether.monitors) returns void
language plpgsql set search_path = '' as $$
declare
    complete_end constant timestamptz := date_bin('1 minute', now(), 'epoch');
    window_length constant interval := aether.get_monitor_window(monitor);
    is_shortfall constant boolean := aether.is_shortfall_monitor(monitor);
    selected record;
    alert_row aether.alerts;
begin
    if exists (
        select from aether.rollup_backfills
        where workflow = monitor.workflow and counted_since > complete_end - window_length
    ) then
        update aether.monitors set evaluated_at = clock_timestamp() where id = monitor.id;
        return;
    end if;
    select * into selected
    from aether.list_monitor_windows(monitor, complete_end, complete_end + interval '1 minute')
    order by is_breached = is_shortfall, case when is_shortfall then measure end desc, window_end desc limit 1;
    monitor.value := aether.compute_window_value(monitor, selected.window_end, selected.measure);
    monitor.sample_count := selected.sample_count;

    -- Runs that wait for assessment are in no rollup, so a backlog would look like a shortfall.
    if selected.is_breached and not (is_shortfall and monitor.breached_at is null and exists (
        select from aether.assessment_queue where workflow = monitor.workflow and enqueued_at < complete_end
    )) then
        monitor.breached_at := least(selected.window_end, now());
        update aether.alerts set last_seen_at = now()
        where workflow = monitor.workflow and id = monitor.alert and closed_at is null;
        select * into alert_row from aether.alerts where workflow = monitor.workflow and id = monitor.alert;
        -- After a person resolves the alert, it takes a window of newer data to open another.
        if not found or (alert_row.state = 'resolved' and alert_row.closed_at <= now() - window_length) then
            monitor.alert := aether.open_monitor_alert(monitor, selected.window_end);
        end if;
    elsif monitor.breached_at + aether.get_recovery_period(monitor) <= now() then
        perform aether.resolve_alert(monitor.workflow, monitor.alert);
        monitor.breached_at := null;
        monitor.alert := null;
    end if;
    update aether.monitors set
        evaluated_at = clock_timestamp(), value = monitor.value, sample_count = monitor.sample_count,
        breached_at = monitor.breached_at, alert = monitor.alert
    where id = monitor.id;
end $$;

-- Job: evaluates monitors until the deadline, those that have waited longest first. Returns 1 if one is still due.
create function aether.evaluate_monitors() returns integer
language plpgsql set search_path = '' as $$
declare
    deadline constant timestamptz := clock_timestamp() + interval '1 second';
    due_before constant timestamptz := now() - interval '15 seconds';
    v_id bigint;
    monitor aether.monitors;
begin
    for v_id in
        select id from aether.monitors where not paused and workflow in (select id from aether.workflows)
        order by evaluated_at nulls first
    loop
        select * into monitor from aether.monitors where id = v_id and not paused for no key update skip locked;
        continue when not found;
        if clock_timestamp() > deadline then
            return coalesce(monitor.evaluated_at < due_before, true)::integer;
        end if;
        perform aether.evaluate_monitor(monitor);
    end loop;
    return 0;
end $$;
