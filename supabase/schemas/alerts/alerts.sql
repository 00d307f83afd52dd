-- Operations common to all alert types: listing, resolution and expiry.

-- Whether a run counts as imported history, which triggers no webhook. The 12-hour margin covers an SDK that delivers
-- its spool after an outage, and an agent west of Greenwich that sends local time as UTC.
create function aether.is_imported(ended_at timestamptz, received_at timestamptz) returns boolean
language plpgsql stable set search_path = '' as $$
begin
    return ended_at < received_at - interval '12 hours';
end $$;

-- Resolves a live alert automatically and notifies webhooks.
create function aether.resolve_alert(p_workflow bigint, p_id bigint) returns void
language plpgsql set search_path = '' as $$
declare
    alert_row aether.alerts;
begin
    update aether.alerts set state = 'resolved', closed_at = now(), snoozed_until = null, changed_by = null, note = null
    where workflow = p_workflow and id = p_id and closed_at is null
    returning * into alert_row;
    if found then
        perform aether.record_alert_action(alert_row, 'resolve');
        perform aether.enqueue_alert_event(alert_row);
    end if;
end $$;

-- Returns one alert as a row of public.aether_alerts.
create function aether.api_alert(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    response jsonb;
begin
    select to_jsonb(view_row) into response from public.aether_alerts as view_row
    where tenant_id = args ->> 'tenant_id' and workflow_id = args ->> 'workflow_id' and id = (args -> 'id')::bigint;
    if not found then
        perform aether.raise_api_error(
            404, 'not_found', format('alert_id: this workflow has no alert %s', args -> 'id')
        );
    end if;
    return response;
end $$;

-- Lists alerts, newest first. They are ordered by the run that raised them, because ids depend on batching. A null
-- filter matches every alert. An alert is in the time range if its condition held at some time in it: from its onset
-- until it was last seen or, unless it is about single runs, for as long as it is not closed.
create function aether.api_alerts(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    fetch_limit constant integer := (args -> 'limit')::integer + 1;
    time_range constant tstzrange := aether.get_time_range(args);
    cursor_row record;
begin
    select detected_at, detected_position, id into cursor_row from aether.alerts where id = (args ->> 'cursor')::bigint;
    if args ->> 'cursor' is null then
        select 'infinity'::timestamptz as detected_at, 0::bigint as detected_position, 0::bigint as id into cursor_row;
    end if;
    return aether.build_page(array(
        select aether.api_alert(to_jsonb(page_rows))
        from (
            select w.tenant_id, w.workflow_id, matching.*
            from aether.workflows as w, lateral (
                select detected_at, detected_position, a.id from aether.alerts as a
                where a.workflow = w.id
                    and (detected_at, detected_position, a.id)
                    < (cursor_row.detected_at, cursor_row.detected_position, cursor_row.id)
                    and type = coalesce(args ->> 'type', type)
                    and environment = coalesce(args ->> 'environment', environment)
                    and coalesce(args ->> 'state', state) in (state, case when closed_at is null then 'live' end)
                    and time_range && tstzrange(onset_at, case
                        when type = 'run' or closed_at is not null then greatest(onset_at, detected_at, last_seen_at)
                    end, '[]')
                order by 1 desc, 2 desc, 3 desc limit fetch_limit
            ) as matching
            where w.tenant_id = coalesce(args ->> 'tenant_id', w.tenant_id)
                and w.workflow_id = coalesce(args ->> 'workflow_id', w.workflow_id)
            order by detected_at desc, detected_position desc, matching.id desc limit fetch_limit
        ) as page_rows
        order by detected_at desc, detected_position desc, id desc
    ), args);
end $$;

-- Job: reopens alerts whose snooze has expired, and resolves run alerts that have had no new run for a day. Returns 1
-- if more alerts may be due, otherwise 0.
create function aether.expire_alerts() returns integer
language plpgsql set search_path = '' as $$
declare
    batch_size constant integer := 500;
    alert_row aether.alerts;
    processed_count integer := 0;
begin
    for alert_row in
        select * from aether.alerts
        where closed_at is null and coalesce(
            snoozed_until, case type when 'run' then updated_at + interval '1 day' end
        ) <= now()
        limit batch_size for no key update skip locked
    loop
        processed_count := processed_count + 1;
        if alert_row.state = 'snoozed' then
            update aether.alerts set state = 'open', snoozed_until = null, changed_by = null, note = null
            where workflow = alert_row.workflow and id = alert_row.id
            returning * into alert_row;
            perform aether.record_alert_action(alert_row, 'reopen');
            perform aether.enqueue_alert_triggers(alert_row, is_reminder => true);
        else
            perform aether.resolve_alert(alert_row.workflow, alert_row.id);
        end if;
    end loop;
    return (processed_count = batch_size)::integer;
end $$;
