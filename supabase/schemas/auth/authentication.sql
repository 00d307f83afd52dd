-- Authenticating callers, and enforcing their rate limits.

-- Adds p_hits to the subject's counter for the current minute, and returns the new count.
create function aether.increment_rate_counter(p_subject text, p_hits integer) returns integer
language plpgsql set search_path = '' as $$
declare
    hit_count integer;
begin
    insert into aether.rate_counters as counter values (p_subject, date_trunc('minute', now()), p_hits)
    on conflict (subject) do update set
        hits = excluded.hits + case when counter.minute >= excluded.minute then counter.hits else 0 end,
        minute = greatest(counter.minute, excluded.minute)
    returning hits into hit_count;
    return hit_count;
end $$;

-- Returns {caller}, or {status, detail} on failure. It never raises, because the counters must be committed. Only the
-- admin password is guessable, so it is the only valid credential that a throttled address cannot use: an attacker
-- cannot lock out a valid key, a session, or a device that has signed in with that password.
create function aether.api_authenticate(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    max_failures_per_minute constant integer := 20;
    uses_session constant boolean := args ->> 'token_hash' is not null;
    v_username text := args ->> 'username';
    is_admin_password_attempt constant boolean := not uses_session and v_username = 'admin';
    caller jsonb;
    known_device_hash text;
begin
    if uses_session then
        select username into v_username from aether.sessions
        where token_hash = args ->> 'token_hash' and expires_at > now();
    end if;
    if v_username = 'admin' and (uses_session or (args -> 'is_admin_password')::boolean) then
        caller := '{"username": "admin", "name": "admin", "role": "admin", "tenant_id": null}';
    else
        select jsonb_build_object('username', username, 'name', name, 'role', role, 'tenant_id', tenant_id)
        into caller from aether.keys
        where username = v_username and revoked_at is null and (uses_session or secret_hash = args ->> 'secret_hash');
    end if;
    if args ->> 'device_hash' is not null then
        select device_hash into known_device_hash from aether.admin_devices
        where device_hash = args ->> 'device_hash' and expires_at > now();
    end if;
    if (caller is null or is_admin_password_attempt) and aether.increment_rate_counter(
        concat_ws(' ', 'failed', is_admin_password_attempt, coalesce(known_device_hash, args ->> 'address')),
        (caller is null)::integer
    ) > max_failures_per_minute then
        return '{"status": 429, "detail": "too many failed sign-ins from here; wait a minute, or use a key"}'::jsonb;
    elsif caller is null then
        return jsonb_build_object(
            'status', 401,
            'detail', case when uses_session then 'the session has ended' else 'wrong username or password' end
        );
    elsif aether.increment_rate_counter('key ' || v_username, 1) > (args -> 'rate_limit')::integer then
        return jsonb_build_object(
            'status', 429, 'detail', format('this key is limited to %s requests a minute', args -> 'rate_limit')
        );
    end if;
    return jsonb_build_object('caller', caller);
end $$;

-- Rolls the operation back if the credentials in args' `unconfirmed`, which the ingest function accepted from its
-- cache, are revoked or rate limited. Call it last, because the key's counter stays locked until the commit.
create function aether.confirm_key(args jsonb) returns void
language plpgsql set search_path = '' as $$
declare
    authentication constant jsonb := aether.api_authenticate(args -> 'unconfirmed');
begin
    if not authentication ? 'caller' then
        perform aether.raise_api_error(
            (authentication -> 'status')::integer,
            case authentication ->> 'status' when '429' then 'rate_limited' else 'unauthenticated' end,
            authentication ->> 'detail'
        );
    end if;
end $$;

-- Job: deletes expired sessions, expired devices and old rate counters.
create function aether.prune_auth_state() returns integer
language sql set search_path = '' as $$
    delete from aether.sessions where expires_at < now();
    delete from aether.admin_devices where expires_at < now();
    delete from aether.rate_counters where minute < now() - interval '2 minutes';
    select 0;
$$;
