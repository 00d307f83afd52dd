-- Dashboard sessions.

-- Creates a 12-hour session. A session opened from a parent session expires no later than its parent.
create function aether.api_open_session(args jsonb) returns jsonb
language sql set search_path = '' as $$
    insert into aether.admin_devices
    select args ->> 'device_hash', now() + interval '1 year'
    where args ->> 'device_hash' is not null and args ->> 'username' = 'admin' and args ->> 'parent' is null
    on conflict (device_hash) do update set expires_at = excluded.expires_at;
    insert into aether.sessions values (
        args ->> 'token_hash',
        args ->> 'username',
        least(
            now() + interval '12 hours', (select expires_at from aether.sessions where token_hash = args ->> 'parent')
        )
    )
    returning to_jsonb(expires_at);
$$;

-- Deletes a session.
create function aether.api_close_session(args jsonb) returns jsonb
language sql set search_path = '' as $$
    delete from aether.sessions where token_hash = args ->> 'token_hash' returning 'null'::jsonb;
$$;
