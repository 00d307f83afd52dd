-- The audit log of configuration changes and operator actions.

-- Appends an entry. args has the actor and, where they apply, the tenant_id and workflow_id.
create function aether.write_audit_log(args jsonb, p_action text, p_detail jsonb default '{}') returns void
language sql set search_path = '' as $$
    insert into aether.audit_log (tenant_id, workflow_id, actor, action, detail)
    values (args ->> 'tenant_id', args ->> 'workflow_id', args ->> 'actor', p_action, p_detail);
$$;

-- Lists entries: the tenant's, or all when tenant_id is null.
create function aether.api_audit_log(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.build_page(array(
        select to_jsonb(entry) from aether.audit_log as entry
        where (args ->> 'tenant_id' is null or tenant_id = args ->> 'tenant_id')
            and created_at <@ (select aether.get_time_range(args))
            and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
        order by id desc limit (args -> 'limit')::integer + 1
    ), args);
$$;
