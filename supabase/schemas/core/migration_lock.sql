-- The migration lock lets a migration run under live traffic. Every API call and job holds it in shared mode and a
-- migration holds it exclusively, so no call starts with one version of the schema and ends with another.

-- The key is the ASCII encoding of "aetherdb".
create function aether.acquire_shared_migration_lock() returns void
language plpgsql set search_path = '' as $$
begin
    perform pg_advisory_xact_lock_shared(7018143586054202466);
end $$;

-- The first statement of every migration. It also locks all tables, because direct queries do not take the migration
-- lock and could deadlock with DDL. New calls queue behind a lock request, so each attempt has a timeout that is
-- shorter than the 5 seconds that an agent waits for a check.
create function aether.begin_migration() returns void
language plpgsql set search_path = '' set lock_timeout = 0 as $$
declare
    max_attempts constant integer := 20;
    first_timeout_ms constant integer := 250;
    max_timeout_ms constant integer := 3000;
    deadline timestamptz;
    remaining_ms integer;
    relation regclass;
begin
    for attempt in 1..max_attempts loop
        begin
            perform set_config('lock_timeout', least(first_timeout_ms * attempt, max_timeout_ms)::text, true);
            deadline := clock_timestamp() + current_setting('lock_timeout')::interval;
            perform pg_advisory_xact_lock(7018143586054202466);
            for relation in
                select oid from pg_class where relnamespace = 'aether'::regnamespace and relkind in ('r', 'p')
            loop
                remaining_ms := greatest(1, 1000 * extract(epoch from deadline - clock_timestamp()));
                perform set_config('lock_timeout', remaining_ms::text, true);
                execute format('lock table %s in access exclusive mode', relation);
            end loop;
            return;
        exception when lock_not_available or deadlock_detected then
            perform pg_sleep(1);
        end;
    end loop;
    raise exception 'could not lock the schema aether in % attempts; migrate again when no backup or long query runs',
        max_attempts;
end $$;
