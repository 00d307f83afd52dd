-- Which webhooks receive an event.

-- The position of a severity in ascending order.
create function aether.get_severity_rank(severity text) returns integer
language sql immutable set search_path = '' as $$
    select array_position(array['info', 'low', 'medium', 'high', 'critical'], severity);
$$;

-- The webhooks that subscribe to any of `kinds` in this workflow and environment, at this severity. An empty
-- p_environment, as of a monitor without that filter, matches every webhook.
create function aether.list_matching_webhooks(p_workflow bigint, kinds text[], p_environment text, p_severity text)
returns setof aether.webhooks
language plpgsql stable set search_path = '' as $$
begin
    return query
    select endpoint.* from aether.workflows as w inner join aether.webhooks as endpoint using (tenant_id)
    where w.id = p_workflow and coalesce(endpoint.workflow_id, w.workflow_id) = w.workflow_id
        and coalesce(endpoint.events && kinds, true)
        and (endpoint.environments is null or p_environment = any(endpoint.environments || ''::text))
        and aether.get_severity_rank(p_severity) >= aether.get_severity_rank(endpoint.min_severity)
    order by endpoint.id;
end $$;

-- Enqueues an event that belongs to no alert, such as an incident or an approval_request, for every matching webhook.
-- It is high if a call that the policy blocks was executed, and otherwise medium.
create function aether.enqueue_webhook_event(
    p_workflow bigint, p_kind text, p_summary text, p_run_id text default null, p_detail jsonb default '{}'
) returns void
language plpgsql set search_path = '' as $$
declare
    severity constant text := case
        when p_detail -> 'stopped' = 'false' and p_detail ->> 'verdict' <> 'warn' then 'high' else 'medium'
    end;
begin
    perform aether.enqueue_delivery(
        endpoint, p_workflow, p_kind, p_summary, p_run_id, p_detail || jsonb_build_object('severity', severity)
    )
    from aether.list_matching_webhooks(p_workflow, array[p_kind], p_detail ->> 'environment', severity) as endpoint;
end $$;
