-- The webhook events of an alert: its trigger, escalation, acknowledgement and resolution.

-- Enqueues one event of an alert for one webhook.
create function aether.enqueue_alert_delivery(
    endpoint aether.webhooks, alert_row aether.alerts, p_kind text, p_summary text
) returns void
language plpgsql set search_path = '' as $$
begin
    perform aether.enqueue_delivery(
        endpoint, alert_row.workflow, p_kind, p_summary, coalesce(alert_row.detected_run_id, alert_row.onset_run_id),
        jsonb_build_object(
            'alert_id', alert_row.id, 'environment', alert_row.environment, 'severity', alert_row.severity
        )
    );
end $$;

-- Triggers each matching webhook that has not received the alert at its current severity, or each one if is_reminder.
-- A webhook receives at most max_run_alerts run alerts an hour of one workflow, environment and severity. One that is
-- skipped is sent when a run joins it after that hour.
create function aether.enqueue_alert_triggers(alert_row aether.alerts, is_reminder boolean default false) returns void
language plpgsql set search_path = '' as $$
declare
    max_run_alerts constant integer := 5;
    endpoint aether.webhooks;
    recent_count integer := 0;
begin
    if alert_row.imported or (alert_row.type = 'run' and alert_row.severity not in ('high', 'critical')) then
        return;
    end if;
    for endpoint in
        select * from aether.list_matching_webhooks(
            alert_row.workflow, array[alert_row.type, alert_row.type || '_resolved'], alert_row.environment,
            alert_row.severity
        ) as matching
        where is_reminder or not exists (
            select from aether.alert_recipients
            where workflow = alert_row.workflow and alert = alert_row.id and webhook = matching.id
                and aether.get_severity_rank(severity) >= aether.get_severity_rank(alert_row.severity)
        )
    loop
        if alert_row.type = 'run' and not is_reminder then
            select count(*) into recent_count
            from aether.alert_recipients as recipient
            inner join aether.alerts as other on (other.workflow, other.id) = (recipient.workflow, recipient.alert)
            where recipient.workflow = alert_row.workflow and recipient.webhook = endpoint.id
                and recipient.severity = alert_row.severity and recipient.notified_at > now() - interval '1 hour'
                and other.type = 'run' and other.environment = alert_row.environment;
            continue when recent_count >= max_run_alerts;
        end if;
        insert into aether.alert_recipients (workflow, alert, webhook, severity)
        values (alert_row.workflow, alert_row.id, endpoint.id, alert_row.severity)
        on conflict (workflow, alert, webhook) do update set severity = excluded.severity, notified_at = now();
        continue when not coalesce(alert_row.type = any(endpoint.events), true);
        perform aether.enqueue_alert_delivery(endpoint, alert_row, alert_row.type, alert_row.summary || case
            when recent_count < max_run_alerts - 1 then ''
            else format(' Further %s run alerts in this hour appear only in the dashboard.', alert_row.severity)
        end);
    end loop;
end $$;

-- Enqueues what webhooks have not yet received about an alert. Call it after the alert opens, escalates or closes.
-- The resolution goes to the recipients of the trigger. PagerDuty always receives it, or its incident would stay open.
create function aether.enqueue_alert_event(alert_row aether.alerts) returns void
language plpgsql set search_path = '' as $$
declare
    resolved_kind constant text := alert_row.type || '_resolved';
begin
    if alert_row.closed_at is not null then
        perform aether.enqueue_alert_delivery(
            endpoint, alert_row, resolved_kind, initcap(alert_row.state) || ': ' || alert_row.summary
        )
        from aether.list_alert_recipients(alert_row) as endpoint
        where endpoint.format = 'pagerduty' or coalesce(resolved_kind = any(endpoint.events), true);
        delete from aether.alert_recipients where workflow = alert_row.workflow and alert = alert_row.id;
    elsif alert_row.state <> 'snoozed' then
        perform aether.enqueue_alert_triggers(alert_row);
    end if;
end $$;

-- Acknowledges the alert in PagerDuty. The other formats have no such event.
create function aether.enqueue_alert_acknowledgement(alert_row aether.alerts) returns void
language plpgsql set search_path = '' as $$
begin
    perform aether.enqueue_alert_delivery(endpoint, alert_row, 'acknowledged', alert_row.summary)
    from aether.list_alert_recipients(alert_row) as endpoint
    where endpoint.format = 'pagerduty';
end $$;

-- The webhooks that an alert was routed to.
create function aether.list_alert_recipients(alert_row aether.alerts) returns setof aether.webhooks
language sql stable set search_path = '' as $$
    select endpoint.*
    from aether.alert_recipients as recipient inner join aether.webhooks as endpoint on endpoint.id = recipient.webhook
    where recipient.workflow = alert_row.workflow and recipient.alert = alert_row.id
    order by endpoint.id;
$$;
