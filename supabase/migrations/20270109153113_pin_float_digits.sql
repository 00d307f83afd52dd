select aether.begin_migration();

SET local check_function_bodies = off;

CREATE OR REPLACE FUNCTION aether.api_assess_waiting()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET "TimeZone" TO 'UTC'
  SET jit TO 'off'
  SET work_mem TO '32MB'
  SET extra_float_digits TO '1'
  AS $function$
declare
    max_reported_count constant integer := 100;
    selection record;
    queued_count integer;
begin
    select * into selection from aether.lock_next_baseline();
    if selection.next_baseline is not null then
        begin
            perform aether.assess_baseline(selection.next_baseline);
        exception when query_canceled then
            perform aether.record_assessment_timeout(selection.next_baseline);
        end;
        -- Last, because the row stays locked until the commit.
        insert into aether.assessment_cursors values (selection.next_tenant_hash, selection.next_baseline)
        on conflict (tenant_hash) do update set baseline = excluded.baseline;
    end if;
    queued_count := aether.count_queued_runs(max_reported_count);
    if selection.next_baseline is null and queued_count = max_reported_count then
        -- Other workers have locked every baseline. The caller cannot infer that from a capped count, and would spin.
        perform pg_sleep(0.02);
    end if;
    return queued_count;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_work()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET "TimeZone" TO 'UTC'
  SET jit TO 'off'
  SET extra_float_digits TO '1'
  AS $function$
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
end $function$;

CREATE OR REPLACE FUNCTION public.aether_call (
  operation text,
  args      text
)
  RETURNS text
  LANGUAGE plpgsql
  SECURITY DEFINER
  SET search_path TO ''
  SET "TimeZone" TO 'UTC'
  SET jit TO 'off'
  SET work_mem TO '32MB'
  SET statement_timeout TO '8s'
  SET extra_float_digits TO '1'
  AS $function$
declare
    argument_expression text;
    result text;
    error_status integer := 422;
    error_code text := 'invalid_request';
    error_message text;
begin
    perform aether.acquire_shared_migration_lock();
    select '$1::' || proargtypes[0]::regtype into argument_expression
    from pg_proc
    where pronamespace = 'aether'::regnamespace and proname = ('api_' || operation)::name;
    if not found then
        perform aether.raise_api_error(
            503, 'migration_required', format('the database has no %s; run aether-observer db migrate', operation)
        );
    end if;
    execute format('select aether.%I(%s)::text', 'api_' || operation, argument_expression) into result using args;
    return coalesce(result, 'null');
exception when others then
    -- Client errors: raise_api_error (class AE), an invalid value (22) and an exceeded Postgres limit (54).
    if left(sqlstate, 2) not in ('AE', '22', '54') then
        raise;
    end if;
    error_message := sqlerrm;
    if left(sqlstate, 2) = 'AE' then
        error_status := substring(sqlstate from 3)::integer;
        get stacked diagnostics error_code = pg_exception_detail;
    elsif aether.has_cursor(args) then
        -- The cursor is the only argument of a list operation that reaches SQL without validation.
        error_code := 'invalid_cursor';
        error_message := 'cursor: must be the `next` of this list''s previous page';
    end if;
    return json_build_object('refusal', json_build_array(error_status, error_message), 'code', error_code)::text;
end $function$;

select aether.apply_access_rules();
