-- API keys.

-- Stores a new key with the hash of its secret.
create function aether.api_create_key(args jsonb) returns jsonb
language sql set search_path = '' as $$
    select aether.write_audit_log(args, 'key.create', args - '{secret_hash,actor,tenant_id}'::text[]);
    insert into aether.keys (username, secret_hash, name, role, tenant_id, created_by)
    values (
        args ->> 'username', args ->> 'secret_hash', args ->> 'name', args ->> 'role', args ->> 'tenant_id',
        args ->> 'actor'
    )
    returning to_jsonb(keys) - 'secret_hash';
$$;

-- Lists keys: the tenant's, or all when tenant_id is null.
create function aether.api_keys(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.build_page(array(
        select to_jsonb(keys) - 'secret_hash' from aether.keys
        where (args ->> 'tenant_id' is null or tenant_id = args ->> 'tenant_id')
            and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
        order by id desc limit (args -> 'limit')::integer + 1
    ), args);
$$;

-- Returns a key's tenant, also after the key was revoked. Null for an unknown key, or one for all tenants.
create function aether.api_key_tenant(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select coalesce((select to_jsonb(tenant_id) from aether.keys where username = args ->> 'username'), 'null');
$$;

-- Revokes a key, which invalidates every session that it opened.
create function aether.api_revoke_key(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    revoked_key jsonb;
begin
    update aether.keys set revoked_at = coalesce(revoked_at, now())
    where username = args ->> 'username' and (args ->> 'tenant_id' is null or tenant_id = args ->> 'tenant_id')
    returning to_jsonb(keys) - 'secret_hash' into revoked_key;
    if not found then
        perform aether.raise_api_error(404, 'not_found', format('username: there is no key %s', args -> 'username'));
    end if;
    perform aether.write_audit_log(
        args || revoked_key, 'key.revoke', jsonb_build_object('username', revoked_key -> 'username')
    );
    return revoked_key;
end $$;
