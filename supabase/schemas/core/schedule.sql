-- Schedules the jobs in pg_cron. Without it, `serve` or a scheduled call to /jobs/run runs the same jobs.

-- Cancels pg_cron's batches that have run for longer than max_duration. statement_timeout cannot bound them: a loop
-- that commits must be the only statement of its command, and the timeout must be set before a statement starts.
create function aether.cancel_overdue_jobs(max_duration interval default '40 seconds') returns integer
language sql set search_path = '' as $$
    select count(pg_cancel_backend(pid)) from pg_stat_activity
    where application_name = 'aether job' and datname = current_database() and usename = current_user
        and state = 'active' and xact_start < clock_timestamp() - max_duration;
$$;

-- Creates or replaces the pg_cron entries. Call it if pg_cron is enabled after the migrations.
create function aether.schedule_jobs() returns void
language plpgsql set search_path = '' as $$
declare
    -- Each batch commits separately. pg_cron never starts a job while its previous run is active.
    loop_command constant text := $job$
        do $loop$ begin
            loop
                perform aether.acquire_shared_migration_lock();
                perform set_config('application_name', 'aether job', true);
                exit when aether.%I() = 0 or clock_timestamp() > statement_timestamp() + interval '50 seconds';
                commit;
                perform pg_sleep(0.005);
            end loop;
        end $loop$
    $job$;
    -- Schedules in seconds need pg_cron 1.5. A version string can be "1.4-1".
    loop_schedule constant text := (
        select case
            when regexp_split_to_array(extversion, '\D+')::integer[] >= '{1,5}' then '5 seconds'
            else '* * * * *'
        end
        from pg_extension where extname = 'pg_cron'
    );
    schedule_query constant text := 'select cron.schedule($1, $2, $3)';
begin
    if not exists (select from pg_namespace where nspname = 'cron' and has_schema_privilege(oid, 'usage')) then
        return;
    end if;
    -- A large migration overflows the cache invalidation queue, and pg_cron then misses jobs that are scheduled
    -- before it has drained the queue, which it does once a second.
    perform pg_sleep(2);
    execute schedule_query using 'aether-assess', loop_schedule, format(loop_command, 'api_assess_waiting');
    execute schedule_query using 'aether-jobs', loop_schedule, format(loop_command, 'api_work');
    execute schedule_query using 'aether-cancel-overdue', loop_schedule, $job$
        set statement_timeout = '10s'; select aether.cancel_overdue_jobs()
    $job$;
    -- pg_cron never prunes its own log.
    execute schedule_query using 'aether-prune-log', '17 * * * *', $job$
        set statement_timeout = '40s';
        delete from cron.job_run_details
        where end_time < now() - interval '1 day' and jobid in (select jobid from cron.job where jobname ~ '^aether-')
    $job$;
end $$;
