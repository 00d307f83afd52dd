-- Tenant membership, which lets a signed-in Supabase user read that tenant through the public views.

-- Adds a member. Idempotent.
create function aether.api_add_member(args jsonb) returns jsonb
language sql set search_path = '' as $$
    select aether.write_audit_log(args, 'member.add', jsonb_build_object('user_id', args -> 'user_id'));
    insert into aether.members (user_id, tenant_id) values ((args ->> 'user_id')::uuid, args ->> 'tenant_id')
    on conflict (user_id, tenant_id) do update set added_at = members.added_at
    returning to_jsonb(members);
$$;

-- Removes a member, whose next query returns none of the tenant's rows.
create function aether.api_remove_member(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    removed_member jsonb;
begin
    delete from aether.members where user_id = (args ->> 'user_id')::uuid and tenant_id = args ->> 'tenant_id'
    returning to_jsonb(members) into removed_member;
    if not found then
        perform aether.raise_api_error(
            404, 'not_found', format('user_id: %s is not a member of %s', args ->> 'user_id', args -> 'tenant_id')
        );
    end if;
    perform aether.write_audit_log(args, 'member.remove', jsonb_build_object('user_id', args -> 'user_id'));
    return removed_member;
end $$;

-- Lists members: the tenant's, or all when tenant_id is null.
create function aether.api_members(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.build_page(array(
        select to_jsonb(members) from aether.members
        where tenant_id = coalesce(args ->> 'tenant_id', tenant_id)
            and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
        order by id desc limit (args -> 'limit')::integer + 1
    ), args);
$$;
