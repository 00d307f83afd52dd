-- The webhook outbox. An event stays pending until its delivery succeeds or its attempts are exhausted.

-- Whether an earlier event of one of the delivery's alerts is still pending. A webhook receives them in order.
create function aether.is_delivery_blocked(delivery aether.deliveries) returns boolean
language plpgsql stable set search_path = '' as $$
begin
    return delivery.alert_ids <> '{}' and exists (
        select from aether.deliveries
        where webhook = delivery.webhook and id < delivery.id and state = 'pending' and alert_ids <> '{}'
            and alert_ids && delivery.alert_ids
    );
end $$;

-- Enqueues an event for one webhook, in the transaction that caused it. It joins the latest delivery of its kind if
-- that has had no attempt, unless an alert's event would be dropped or reordered. A PagerDuty event has one dedup key,
-- so it combines only events of no alert that have the same severity and environment.
create function aether.enqueue_delivery(
    endpoint aether.webhooks, p_workflow bigint, p_kind text, p_summary text, p_run_id text, p_detail jsonb
) returns void
language plpgsql set search_path = '' as $$
declare
    max_stored_events constant integer := 10;
    incident_interval constant interval := interval '1 minute';
    event constant jsonb := jsonb_build_array(jsonb_build_object(
        'summary', p_summary, 'run_id', aether.get_run_id(p_run_id), 'detail', p_detail, 'occurred_at', now()
    ));
    v_alert_ids constant bigint[] := array_remove(array[(p_detail ->> 'alert_id')::bigint], null);
    merge_filter constant jsonb := case endpoint.format
        when 'pagerduty' then jsonb_build_array(jsonb_build_object('detail', jsonb_build_object(
            'severity', p_detail -> 'severity', 'environment', p_detail -> 'environment'
        )))
        else '[]'
    end;
begin
    -- Skipping a locked delivery creates a second one, which is preferable to blocking a guardrail check.
    update aether.deliveries
    set event_count = event_count + 1, alert_ids = alert_ids || v_alert_ids,
        events = case when event_count < max_stored_events then events || event else events end
    where id = (
        select id from aether.deliveries as latest
        where state = 'pending' and attempts = 0 and id = (
            select id from aether.deliveries
            where webhook = endpoint.id and workflow = p_workflow and kind = p_kind and events @> merge_filter
            order by id desc limit 1
        ) and (v_alert_ids = '{}' or (
            endpoint.format <> 'pagerduty' and event_count < max_stored_events and not exists (
                select from aether.deliveries
                where webhook = endpoint.id and id > latest.id and alert_ids && v_alert_ids
            )
        ))
        for update skip locked
    );
    if not found then
        -- The first incident is due immediately, and later ones once per incident_interval.
        insert into aether.deliveries (workflow, webhook, kind, events, alert_ids, next_attempt_at)
        values (p_workflow, endpoint.id, p_kind, event, v_alert_ids, greatest(now(), (
            select coalesce((log #>> '{0,at}')::timestamptz, created_at) + incident_interval from aether.deliveries
            where webhook = endpoint.id and workflow = p_workflow and kind = p_kind and p_kind = 'incident'
                and events @> merge_filter
            order by id desc limit 1
        )));
    end if;
end $$;

-- Whether the caller can send this delivery now. A function that passes no message_version predates PagerDuty, custom
-- headers and the Slack titles of run and monitor alerts, so those deliveries wait for its successor.
create function aether.is_delivery_claimable(delivery aether.deliveries, args jsonb) returns boolean
language plpgsql stable set search_path = '' as $$
begin
    if not args ? 'message_version' and exists (
        select from aether.webhooks
        where id = delivery.webhook
            and (format = 'pagerduty' or headers <> '{}' or (format = 'slack' and delivery.kind ~ '^(run|monitor)'))
    ) then
        return false;
    end if;
    return not aether.is_delivery_blocked(delivery);
end $$;

-- Claims a batch of due deliveries, first attempts first: any delivery, the one with args' id, or the new approval
-- requests of args' workflow. The next attempt is scheduled, with exponential backoff, before this one is made, so a
-- sender that crashes loses nothing. `remaining` includes the deliveries that this batch may unblock.
create function aether.api_claim_deliveries(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    batch_size constant integer := 8;
    first_retry_delay constant interval := interval '30 seconds';
    max_retry_delay constant interval := interval '1 hour';
    items jsonb;
begin
    with claimed_deliveries as (
        update aether.deliveries set
            attempts = attempts + 1,
            next_attempt_at = now() + least(first_retry_delay * 2 ^ least(attempts, 7), max_retry_delay)
        where id = any(array(
            select id from aether.deliveries as delivery
            where state = 'pending' and next_attempt_at <= now() and id = coalesce((args -> 'id')::bigint, id) and (
                not args ? 'workflow_id'
                or (workflow, kind, attempts) = ((select aether.find_workflow(args)), 'approval_request', 0)
            ) and aether.is_delivery_claimable(delivery, args)
            order by attempts, kind <> 'approval_request', id limit batch_size for update skip locked
        ))
        returning *
    )
    select jsonb_agg(to_jsonb(claimed_deliveries) || jsonb_build_object(
        'url', endpoint.url, 'format', endpoint.format, 'secret', endpoint.secret, 'tenant_id', endpoint.tenant_id,
        'workflow_id', coalesce(w.workflow_id, endpoint.workflow_id, '*'), 'headers', endpoint.headers,
        'routing_key', endpoint.routing_key
    )) into items
    from claimed_deliveries
    inner join aether.webhooks as endpoint on endpoint.id = claimed_deliveries.webhook
    left join aether.workflows as w on w.id = claimed_deliveries.workflow;
    return jsonb_build_object(
        'items', coalesce(items, '[]'),
        'remaining', (
            select count(*) from aether.deliveries as delivery
            where state = 'pending' and next_attempt_at <= now() and (
                aether.is_delivery_claimable(delivery, args)
                or items @> jsonb_build_array(jsonb_build_object('webhook', webhook, 'alert_ids', alert_ids[1:1]))
            )
        )
    );
end $$;

-- Logs an attempt. A delivery fails permanently after 30 attempts (about a day), a test delivery after one, and a
-- PagerDuty event on status 400, which its documentation says not to retry.
create function aether.api_finish_delivery(args jsonb) returns jsonb
language sql set search_path = '' as $$
    update aether.deliveries set
        log = log || jsonb_build_array(args -> 'outcome' || jsonb_build_object('at', now())),
        state = case
            when (args #> '{outcome,delivered}')::boolean then 'delivered'
            when attempts >= 30 or kind = 'test' then 'failed'
            when args #> '{outcome,status}' = '400'
                and (select format from aether.webhooks where id = deliveries.webhook) = 'pagerduty' then 'failed'
            else state
        end
    where id = (args -> 'id')::bigint
    returning to_jsonb(state);
$$;
