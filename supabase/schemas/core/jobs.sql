-- Periodic jobs. pg_cron, the local scheduler and POST /jobs/run all call this function, once per batch.

-- Runs one batch of the due job that ran least recently, and returns the amount of remaining or due work.
-- A job that another caller is running is skipped, and one that fails is retried after its interval.
create function aether.api_work() returns integer
language plpgsql set search_path = '' set timezone = 'UTC' set jit = off
set extra_float_digits = 1 as $$
declare
    job aether.jobs;
    remaining_count integer;
    error_message text;
begin
    select * into job from aether.jobs where remaining > 0 or last_run_at + run_interval <= now()
    order by last_run_at limit 1 for no key update skip locked;
    if found then
        begin
            execute format('select aether.%I()', job.name) into remaining_count;
        exception
            when deadlock_detected then
                remaining_count := 1;
            -- `others` excludes a statement timeout. A job whose last_run_at never advanced would block the rest.
            when query_canceled or others then
                error_message := sqlerrm;
        end;
        update aether.jobs
        set remaining = coalesce(remaining_count, 0), last_run_at = clock_timestamp(), last_error = error_message
        where name = job.name;
    end if;
    return (select sum(greatest(remaining, (last_run_at + run_interval <= now())::integer)) from aether.jobs);
end $$;
