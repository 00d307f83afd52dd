-- Silence detection: alerts when a workflow that normally has regular runs stops sending them.

-- Records a batch as activity and resolves a live silence alert. Imported runs, and runs received in a baseline's
-- first ten minutes, are recorded at their end time. Other runs are recorded at their arrival time; otherwise an
-- agent with a lagging clock or batched uploads would always appear silent.
create function aether.record_activity(baseline_row aether.baselines, run_ids text[]) returns void
language plpgsql set search_path = '' as $$
declare
    retained_period constant tstzrange := tstzrange(now() - interval '15 days', null);
    new_periods tstzmultirange;
    is_live boolean;
    stored_periods tstzmultirange;
    live_from timestamptz;
begin
    select active_ranges, monitored_since + interval '10 minutes' into stored_periods, live_from
    from aether.activity where workflow = baseline_row.workflow and baseline = baseline_row.id;
    select range_agg(tstzrange(slot, slot + interval '5 minutes')), bool_or(not aether.is_imported(slot, received_at))
    into new_periods, is_live
    from (
        select max(received_at) as received_at, date_bin('5 minutes', case
            when received_at >= live_from and not aether.is_imported(ended_at, received_at) then received_at
            else least(ended_at, received_at)
        end, 'epoch') as slot
        from unnest(run_ids) as id, lateral (
            select coalesce(finished_at, started_at) as ended_at, received_at, simulated
            from aether.runs where workflow = baseline_row.workflow and run_id = id limit 1
        ) as run
        where not simulated group by 2
    ) as slots
    where retained_period @> slot;
    if new_periods is null or stored_periods @> new_periods then
        return;
    end if;

    insert into aether.activity as existing (workflow, baseline, active_ranges, check_at)
    values (
        baseline_row.workflow, baseline_row.id, new_periods,
        case when is_live then upper(new_periods) + interval '15 minutes' end
    )
    on conflict (workflow, baseline) do update set
        active_ranges = (existing.active_ranges + new_periods) * multirange(retained_period),
        check_at = case
            when upper(new_periods) > upper(existing.active_ranges) then excluded.check_at else existing.check_at
        end;
    if is_live and upper(new_periods) > upper(stored_periods) then
        perform aether.resolve_alert(workflow, id) from aether.alerts
        where workflow = baseline_row.workflow and baseline = baseline_row.id and type = 'silence'
            and closed_at is null;
    end if;
end $$;

-- Job: checks each baseline after 15 minutes without a run, then every five minutes, and opens silence alerts.
-- Returns 1 if more baselines may be due, otherwise 0.
create function aether.detect_silence() returns integer
language plpgsql set search_path = '' as $$
declare
    min_assessed_runs constant integer := 10;
    batch_size constant integer := 200;
    idle_baseline record;
    alert_row aether.alerts;
    processed_count integer := 0;
begin
    for idle_baseline in
        select
            activity.*, b.environment,
            case
                when b.assessed_runs >= min_assessed_runs and not exists (
                    select from aether.assessment_queue where workflow = b.workflow and baseline = b.id
                ) then aether.get_silence_reason(active_ranges, now(), array(
                    select detected_at from aether.alerts
                    where workflow = b.workflow and baseline = b.id and type = 'silence'
                        and detected_at >= lower(active_ranges)
                ))
            end as reason
        from (
            select * from aether.activity where check_at <= now()
            order by check_at limit batch_size for no key update skip locked
        ) as activity
        inner join aether.baselines as b on b.id = activity.baseline
    loop
        processed_count := processed_count + 1;
        update aether.activity
        set check_at = case
            when idle_baseline.reason is null and upper(active_ranges) > now() - interval '15 days'
                then date_bin('5 minutes', now(), 'epoch') + interval '5 minutes'
        end
        where workflow = idle_baseline.workflow and baseline = idle_baseline.baseline;
        continue when idle_baseline.reason is null;

        insert into aether.alerts (
            workflow, baseline, environment, type, severity, summary, onset_run_id, onset_at, detected_at,
            last_seen_at, imported
        )
        select
            idle_baseline.workflow, idle_baseline.baseline, idle_baseline.environment, 'silence', 'high',
            format(
                'No run has arrived since %s UTC. %s', to_char(ended_at at time zone 'UTC', 'YYYY-MM-DD HH24:MI'),
                idle_baseline.reason
            ),
            run_id, ended_at, now(), ended_at, false
        from (
            -- Clamped to the last active slot, because the last run may be late or have a skewed timestamp.
            select run_id, greatest(
                least(coalesce(finished_at, started_at), received_at, upper(idle_baseline.active_ranges)),
                upper(idle_baseline.active_ranges) - interval '5 minutes'
            ) as ended_at
            from aether.runs
            where workflow = idle_baseline.workflow and run_id = (
                select run_id from aether.assessments
                where baseline = idle_baseline.baseline and position is not null
                order by position desc limit 1
            )
        ) as last_run
        returning * into alert_row;
        if found then
            perform aether.enqueue_alert_event(alert_row);
        end if;
    end loop;
    return (processed_count = batch_size)::integer;
end $$;
