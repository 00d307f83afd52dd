-- Creating, listing, testing and deleting webhooks.

-- A webhook as the API returns it: without its secret, routing key and header values, and with only the host and
-- the last characters of its URL, which may contain a token.
-- A function that passes no message_version accepts no run or monitor kinds.
create function aether.serialize_webhook(endpoint aether.webhooks, args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select to_jsonb(endpoint) - array['secret', 'url', 'headers', 'routing_key'] || jsonb_build_object(
        'host', substring(endpoint.url from '://(?:[^/]*@)?([^/]+)'),
        'destination_suffix', (
            select right(secret_part, least(4, length(secret_part) / 4))
            from coalesce(endpoint.routing_key, substring(endpoint.url from '://[^/]+/(.*?)/*$'), '') as secret_part
        ),
        'header_names', array(select jsonb_object_keys(endpoint.headers) order by 1),
        'all_events', endpoint.events is null,
        'events', array(
            select kind from unnest(coalesce(endpoint.events, array[
                'shift', 'shift_resolved', 'silence', 'silence_resolved', 'run', 'run_resolved', 'monitor',
                'monitor_resolved', 'incident', 'approval_request'
            ])) as kind
            where args ? 'message_version' or kind !~ '^(run|monitor)'
        ),
        'is_failing', coalesce((
            select state <> 'delivered' from aether.deliveries
            where webhook = endpoint.id and log <> '[]' order by id desc limit 1
        ), false)
    );
$$;

-- The webhook with args' id. Raises not_found unless it belongs to args' tenant_id, or that is null.
create function aether.get_accessible_webhook(args jsonb) returns aether.webhooks
language plpgsql stable set search_path = '' as $$
declare
    endpoint aether.webhooks;
begin
    select * into endpoint from aether.webhooks
    where id = (args -> 'id')::numeric and tenant_id = coalesce(args ->> 'tenant_id', tenant_id);
    if not found then
        perform aether.raise_api_error(404, 'not_found', format('webhook_id: there is no webhook %s', args -> 'id'));
    end if;
    return endpoint;
end $$;

-- Adds a webhook. Null `events` means every kind.
-- A function that passes no message_version lists its six kinds instead.
create function aether.api_create_webhook(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    endpoint aether.webhooks := jsonb_populate_record(null::aether.webhooks, args);
begin
    if not args ? 'message_version' and (select count(distinct kind) from unnest(endpoint.events) as kind) = 6 then
        endpoint.events := null;
    end if;
    insert into aether.webhooks (
        tenant_id, workflow_id, url, format, events, secret, created_by, name, min_severity, environments, headers,
        routing_key
    ) values (
        endpoint.tenant_id, endpoint.workflow_id, endpoint.url, endpoint.format, endpoint.events, endpoint.secret,
        args ->> 'actor', endpoint.name, coalesce(endpoint.min_severity, 'low'), endpoint.environments,
        coalesce(endpoint.headers, '{}'), endpoint.routing_key
    )
    returning * into endpoint;
    perform aether.write_audit_log(args, 'webhook.create', aether.serialize_webhook(endpoint, args));
    return aether.serialize_webhook(endpoint, args);
end $$;

-- One webhook, with the size of its delivery log.
create function aether.api_webhook(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.serialize_webhook(endpoint, args) || jsonb_build_object(
        'delivery_count', (select count(*) from aether.deliveries where webhook = endpoint.id)
    )
    from aether.get_accessible_webhook(args) as endpoint;
$$;

-- Lists webhooks: the tenant's, or all when tenant_id is null.
create function aether.api_webhooks(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.build_page(array(
        select aether.serialize_webhook(endpoint, args) from aether.webhooks as endpoint
        where tenant_id = coalesce(args ->> 'tenant_id', tenant_id)
            and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
        order by id desc limit (args -> 'limit')::integer + 1
    ), args);
$$;

-- Deletes a webhook and its deliveries.
create function aether.api_delete_webhook(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    serialized constant jsonb := aether.serialize_webhook(aether.get_accessible_webhook(args), args);
begin
    delete from aether.webhooks where id = (serialized -> 'id')::bigint;
    perform aether.write_audit_log(args || serialized, 'webhook.delete', serialized);
    return serialized;
end $$;

-- Enqueues a test delivery and claims it before a job can. It belongs to no workflow.
create function aether.api_test_webhook(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    delivery_id bigint;
    claimed jsonb;
begin
    insert into aether.deliveries (workflow, webhook, kind, events, next_attempt_at)
    select 0, id, 'test', jsonb_build_array(jsonb_build_object(
        'summary', 'Aether can reach this webhook.', 'run_id', null, 'detail', '{"severity": "info"}'::jsonb,
        'occurred_at', now()
    )), now()
    from aether.get_accessible_webhook(args)
    returning id into delivery_id;
    claimed := aether.api_claim_deliveries(args || jsonb_build_object('id', delivery_id)) #> '{items,0}';
    if claimed is null then
        perform aether.raise_api_error(409, 'conflict', 'webhook_id: redeploy the function to use this webhook');
    end if;
    return claimed;
end $$;

-- A webhook's delivery log.
create function aether.api_deliveries(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    endpoint constant aether.webhooks := aether.get_accessible_webhook(args);
begin
    return aether.build_page(array(
        select to_jsonb(d) - 'workflow' - 'alert_ids' || jsonb_build_object('workflow_id', w.workflow_id)
        from aether.deliveries as d left join aether.workflows as w on w.id = d.workflow
        where d.webhook = endpoint.id and (args ->> 'cursor' is null or d.id < (args ->> 'cursor')::bigint)
        order by d.id desc limit (args -> 'limit')::integer + 1
    ), args);
end $$;
