-- The state of the database and of its queues.

-- Returns why the database cannot write 1 MB to its disk, or null. It writes a temporary file and changes no table.
create function aether.probe_disk() returns text
language plpgsql set search_path = '' set work_mem = '64kB' as $$
begin
    -- A function scan stores its rows, on disk once they exceed work_mem.
    perform from unnest(array_fill(repeat('x', 1024), array[1024]));
    return null;
exception when disk_full or configuration_limit_exceeded or io_error then
    return sqlerrm;
end $$;

-- The health check. It is unauthenticated, so it returns no tenant data.
-- Each value of seconds_waited is for the item of that queue that has been due the longest, or null if none is due.
create function aether.api_health() returns jsonb
language plpgsql set search_path = '' as $$
declare
    max_queued_count constant integer := 100000;
    queued_count integer;
    first_enqueued_at timestamptz;
begin
    select count(*), min(enqueued_at) into queued_count, first_enqueued_at
    from (select enqueued_at from aether.assessment_queue limit max_queued_count) as capped_queue;
    return jsonb_build_object(
        'schema_version', (select max(version) from supabase_migrations.schema_migrations),
        'jobs', jsonb_build_object(
            'seconds_since_run', (
                select round(extract(epoch from now() - max(last_run_at))) from aether.jobs
                where last_run_at > '2000-01-01Z'
            ),
            'failing', array(select name from aether.jobs where last_error is not null order by name),
            'waiting_runs', queued_count
        ),
        'is_read_only', current_setting('transaction_read_only')::boolean,
        'disk_error', aether.probe_disk(),
        -- A failed task is retried within a minute, so an older failure is of a task that is no longer due.
        'is_archive_failing', exists (
            select failed_at from aether.archive_settings where failed_at > now() - interval '3 minutes'
            union all
            select failed_at from aether.archive_objects
            where id in (select object_id from aether.archive_erasures) and failed_at > now() - interval '3 minutes'
        ),
        'seconds_waited', jsonb_build_object(
            'runs', round(extract(epoch from now() - first_enqueued_at)),
            'webhooks', (
                select round(extract(epoch from now() - min(next_attempt_at))) from aether.deliveries as delivery
                where state = 'pending' and next_attempt_at <= now() and not aether.is_delivery_blocked(delivery)
            ),
            'traces', (
                select round(extract(epoch from now() - due_at)) from aether.traces
                where error is null and due_at <= now() order by due_at limit 1
            )
        )
    );
end $$;
