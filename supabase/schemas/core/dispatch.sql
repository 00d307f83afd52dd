-- The single entry point through which the ingest function calls the private schema.

-- Runs aether.api_<operation> on a JSON document. Text in and text out suits both transports, and the Data API's
-- row limit never truncates a single value. A rejected call is rolled back, and returns
-- {"refusal": [status, message], "code": code}.
-- statement_timeout here does not bound a running call. The Data API reads it from the catalog and sets it before the
-- call; the Postgres transport sets its own.
-- Supabase sets extra_float_digits = 0, which rounds floats, so every entry point overrides it.
create function public.aether_call(operation text, args text) returns text
language plpgsql security definer
set search_path = '' set timezone = 'UTC' set jit = off set work_mem = '32MB' set statement_timeout = '8s'
set extra_float_digits = 1 as $$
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
end $$;
