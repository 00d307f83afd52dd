-- Operators' actions on an alert, and its history.

-- Appends the alert's current changed_by, note and snoozed_until to its history.
create function aether.record_alert_action(alert_row aether.alerts, p_action text) returns void
language sql set search_path = '' as $$
    insert into aether.alert_actions (workflow, alert, action, actor, note, snoozed_until)
    values (alert_row.workflow, alert_row.id, p_action, alert_row.changed_by, alert_row.note, alert_row.snoozed_until);
$$;

-- The reason that a closed alert cannot be reopened, or null.
create function aether.get_reopen_conflict(alert_row aether.alerts) returns text
language sql stable set search_path = '' as $$
    select case
        when alert_row.changed_by is null then 'Aether resolved it because its condition ended'
        when successor.id is not null then format('alert %s was raised after it closed and is still live', successor.id)
        when alert_row.type = 'monitor' and not exists (
            select from aether.monitors where id = alert_row.monitor_id and alert = alert_row.id
        ) then 'its monitor has recovered, changed or been deleted since'
        when alert_row.type = 'silence' and exists (
            select from aether.activity
            where workflow = alert_row.workflow and baseline = alert_row.baseline
                and upper(active_ranges) > alert_row.detected_at
        ) then 'runs have arrived since'
        when alert_row.type = 'shift' and not exists (
            select from aether.alert_snapshots where workflow = alert_row.workflow and alert = alert_row.id
        ) then 'the release that closed it did not keep the previous baseline'
    end
    from (
        select max(id) from aether.alerts
        where workflow = alert_row.workflow and baseline = alert_row.baseline and type = alert_row.type
            and closed_at is null and (signal_kind, signal_subject, monitor_id)
                is not distinct from (alert_row.signal_kind, alert_row.signal_subject, alert_row.monitor_id)
            -- Two shifts can be live together, but at most one alert of any other type and subject.
            and (type <> 'shift' or id > (
                select last_alert from aether.alert_snapshots
                where workflow = alert_row.workflow and alert = alert_row.id
            ))
    ) as successor (id);
$$;

-- Locks an alert after its baseline or monitor, which is the order that assessment and evaluation use.
create function aether.lock_alert(args jsonb) returns aether.alerts
language plpgsql set search_path = '' as $$
declare
    v_id constant bigint := (aether.api_alert(args) -> 'id')::bigint;
    alert_row aether.alerts;
begin
    if args ->> 'state' in ('open', 'resolved', 'accepted') then
        select * into alert_row from aether.alerts where id = v_id;
        perform from aether.baselines where id = alert_row.baseline for no key update;
        perform from aether.monitors where id = alert_row.monitor_id for no key update;
    end if;
    select * into alert_row from aether.alerts where id = v_id for no key update;
    return alert_row;
end $$;

-- Sets an alert's state to args.state. A closed alert can only be reopened. args.expected_history_length, if present,
-- must equal the number of entries in the alert's history.
create function aether.api_change_alert(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    new_state constant text := args ->> 'state';
    alert_row aether.alerts := aether.lock_alert(args);
    conflict_reason text;
begin
    if (args ->> 'expected_history_length')::integer <> (
        select count(*) from aether.alert_actions where workflow = alert_row.workflow and alert = alert_row.id
    ) then
        perform aether.raise_api_error(409, 'conflict', format(
            'alert %s was changed by %s in the meantime, and is %s',
            alert_row.id, coalesce(alert_row.changed_by, 'Aether'), alert_row.state
        ));
    elsif alert_row.closed_at is not null then
        if new_state = alert_row.state then
            return aether.api_alert(args);
        elsif new_state <> 'open' then
            perform aether.raise_api_error(
                409, 'conflict', format('alert_id: alert %s is already %s', alert_row.id, alert_row.state)
            );
        end if;
        conflict_reason := aether.get_reopen_conflict(alert_row);
        if conflict_reason is not null then
            perform aether.raise_api_error(
                409, 'conflict', format('alert %s stays %s: %s', alert_row.id, alert_row.state, conflict_reason)
            );
        end if;
        perform aether.restore_alert_snapshot(alert_row, args);
    end if;

    update aether.alerts set
        state = new_state, changed_by = args ->> 'actor', note = args ->> 'note',
        snoozed_until = case new_state when 'snoozed' then now() + (args -> 'hours')::float8 * interval '1 hour' end,
        closed_at = case when new_state in ('resolved', 'accepted') then now() end,
        -- Otherwise expire_alerts could resolve a reopened run alert immediately.
        updated_at = case when closed_at is null then updated_at else now() end
    where workflow = alert_row.workflow and id = alert_row.id
    returning * into alert_row;
    perform aether.record_alert_action(alert_row, args ->> 'action');
    perform aether.write_audit_log(args, 'alert.' || (args ->> 'action'), jsonb_strip_nulls(
        jsonb_build_object('alert_id', alert_row.id, 'note', args -> 'note', 'snoozed_until', alert_row.snoozed_until)
    ));
    if alert_row.closed_at is not null then
        perform aether.enqueue_alert_event(alert_row);
    elsif new_state = 'acknowledged' then
        perform aether.enqueue_alert_acknowledgement(alert_row);
    elsif new_state = 'open' then
        -- It may have escalated while it was snoozed, or its recipients have received a resolution.
        perform aether.enqueue_alert_triggers(alert_row);
    end if;
    if alert_row.closed_at is not null and alert_row.type = 'shift' then
        perform aether.store_alert_snapshot(alert_row);
        if new_state = 'accepted' then
            -- A reference period that stayed pinned would raise the same alert again.
            perform aether.api_unpin_reference(args || jsonb_build_object('environment', alert_row.environment));
        end if;
    end if;
    return aether.api_alert(args);
end $$;
