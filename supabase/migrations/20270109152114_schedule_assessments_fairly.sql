select aether.begin_migration();

SET local check_function_bodies = off;

DROP FUNCTION "aether"."count_queued_runs"();

CREATE SEQUENCE "aether"."assessment_tenant_cursor" AS bigint INCREMENT BY 1 MINVALUE -9223372036854775808 MAXVALUE 9223372036854775807 START WITH 0 CACHE 1 NO CYCLE;

CREATE TABLE "aether"."assessment_cursors" (
  "tenant_hash" bigint NOT NULL,
  "baseline"    bigint NOT NULL,
  CONSTRAINT "assessment_cursors_pkey" PRIMARY KEY (tenant_hash)
);

ALTER TABLE "aether"."assessment_cursors"
  SET (fillfactor=50);

ALTER TABLE "aether"."assessment_queue"
  ADD COLUMN "tenant_hash" bigint;

ALTER TABLE "aether"."assessment_queue"
  ADD COLUMN "enqueued_at" timestamp WITH time zone NOT NULL DEFAULT now();

ALTER TABLE "aether"."baselines"
  ADD COLUMN "backoff_level" integer NOT NULL DEFAULT 0;

CREATE OR REPLACE FUNCTION aether.api_assess_waiting()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET "TimeZone" TO 'UTC'
  SET jit TO 'off'
  SET work_mem TO '32MB'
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

CREATE OR REPLACE FUNCTION aether.api_await_assessments (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    v_baseline bigint;
begin
    select stored_run.baseline into v_baseline
    from jsonb_array_elements(args -> 'runs') as requested_run, aether.find_workflow(requested_run) as workflow_key,
        lateral (
            select baseline from aether.runs where workflow = workflow_key and run_id = requested_run ->> 'run_id'
        ) as stored_run
    where not exists (
        select from aether.assessments where workflow = workflow_key and run_id = requested_run ->> 'run_id'
    )
    limit 1;
    if found and args ->> 'wait' is distinct from 'false' then
        if aether.assess_baseline(v_baseline) > 0 then
            return null;
        end if;
    end if;
    return (
        select coalesce(jsonb_agg(
            requested_run || aether.get_assessment(aether.find_workflow(requested_run), requested_run ->> 'run_id')
        ), '[]')
        from jsonb_array_elements(args -> 'runs') as requested_run
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_health()
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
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
        'seconds_waited', jsonb_build_object(
            'runs', round(extract(epoch from now() - first_enqueued_at)),
            'webhooks', (
                select round(extract(epoch from now() - min(next_attempt_at))) from aether.deliveries
                where state = 'pending' and next_attempt_at <= now()
            ),
            'traces', (
                select round(extract(epoch from now() - due_at)) from aether.traces
                where error is null and due_at <= now() order by due_at limit 1
            )
        )
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.assess_baseline (
  p_baseline bigint
)
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    max_batch_weight constant integer := 30000;
    max_batch_size integer;
    baseline_row aether.baselines;
    run_ids text[];
begin
    select * into baseline_row from aether.baselines where id = p_baseline for no key update;
    max_batch_size := aether.get_max_batch_size(baseline_row.backoff_level);
    with queue_head as (
        select arrival, sum(weight) over (order by arrival) - weight as preceding_weight
        from aether.assessment_queue where workflow = baseline_row.workflow and baseline = baseline_row.id
        order by arrival limit max_batch_size
    ),
    dequeued as (
        delete from aether.assessment_queue
        where workflow = baseline_row.workflow and baseline = baseline_row.id
            and arrival <= (select max(arrival) from queue_head where preceding_weight < max_batch_weight)
        returning run_id, arrival
    )
    select array_agg(run_id order by arrival) into run_ids from dequeued;
    if run_ids is not null then
        perform aether.assess_runs_isolating_errors(baseline_row.id, run_ids, 0);
    end if;
    return coalesce(cardinality(run_ids), 0);
end $function$;

CREATE OR REPLACE FUNCTION aether.assess_run_batch (
  baseline_row aether.baselines,
  run_ids      text[],
  p_lag        integer
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    perform aether.subtract_approval_wait_time(baseline_row.workflow, run_ids);
    with verdicts as materialized (select * from aether.evaluate_runs(baseline_row, run_ids)),
    run_signals as materialized (select * from aether.detect_signals(baseline_row, run_ids))
    insert into aether.assessments (
        workflow, baseline, position, started_at, run_id, lag, risk_score, severity, baseline_run_count,
        signal_kinds, signals, explanations, guardrail_verdict, guardrail_result
    )
    select
        baseline_row.workflow, baseline_row.id, baseline_row.assessed_runs + batch_run.run_number,
        (
            select started_at from aether.runs
            where runs.workflow = baseline_row.workflow and runs.run_id = batch_run.run_id
        ),
        run_id, p_lag, run_signals.risk_score, run_signals.severity, run_signals.baseline_run_count,
        array(select distinct signal ->> 'kind' from jsonb_array_elements(run_signals.signals) as signal order by 1),
        nullif(run_signals.signals, '[]'), nullif(run_signals.explanations, '[]'), verdicts.verdict, verdicts.result
    from unnest(run_ids) with ordinality as batch_run (run_id, run_number)
    left join run_signals using (run_id)
    left join verdicts using (run_id);

    perform aether.detect_shifts(baseline_row, run_ids);
    perform aether.raise_run_alerts(baseline_row, run_ids);
    perform aether.update_rollups(baseline_row.workflow, run_ids, 1);
    perform aether.link_run_decisions(baseline_row.workflow, run_ids);
    update aether.baselines
    set assessed_runs = assessed_runs + cardinality(run_ids), assessed_at = clock_timestamp(),
        backoff_level = greatest(backoff_level - 1, 0)
    where id = baseline_row.id;
end $function$;

CREATE OR REPLACE FUNCTION aether.assess_runs_isolating_errors (
  p_baseline bigint,
  run_ids    text[],
  p_lag      integer
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    baseline_row aether.baselines;
    half_size constant integer := cardinality(run_ids) / 2;
begin
    select * into baseline_row from aether.baselines where id = p_baseline;
    perform aether.assess_run_batch(baseline_row, run_ids, p_lag);
exception
    -- Transient database errors are not caused by the run, so it stays in the queue.
    when transaction_rollback or insufficient_resources or lock_not_available or system_error then
        raise;
    when others then
        if half_size > 0 then
            perform aether.assess_runs_isolating_errors(p_baseline, run_ids[:half_size], p_lag);
            perform aether.assess_runs_isolating_errors(p_baseline, run_ids[half_size + 1:], p_lag);
        else
            perform aether.record_assessment_error(baseline_row.workflow, run_ids[1], sqlerrm);
        end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.cancel_overdue_jobs (
  max_duration interval DEFAULT '00:00:40'::interval
)
  RETURNS integer
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    select count(pg_cancel_backend(pid)) from pg_stat_activity
    where application_name = 'aether job' and datname = current_database() and usename = current_user
        and state = 'active' and xact_start < clock_timestamp() - max_duration;
$function$;

CREATE OR REPLACE FUNCTION aether.count_queued_runs (
  max_count integer
)
  RETURNS integer
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select count(*) from (select from aether.assessment_queue limit max_count) as capped_queue;
$function$;

CREATE OR REPLACE FUNCTION aether.get_max_batch_size (
  backoff_level integer
)
  RETURNS integer
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select greatest(200 >> (2 * greatest(backoff_level, 0)), 1);
$function$;

CREATE OR REPLACE FUNCTION aether.lock_next_baseline (
  OUT next_tenant_hash bigint,
  OUT next_baseline bigint
)
  RETURNS record
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    skipped_tenants bigint[] := '{}'::bigint[];
begin
    select last_value into next_tenant_hash from aether.assessment_tenant_cursor;
    loop
        next_tenant_hash := coalesce(
            (
                select tenant_hash from aether.assessment_queue
                where tenant_hash > next_tenant_hash order by tenant_hash limit 1
            ),
            (select tenant_hash from aether.assessment_queue where tenant_hash is not null order by tenant_hash limit 1)
        );
        exit when next_tenant_hash is null or next_tenant_hash = any(skipped_tenants);
        next_baseline := aether.lock_next_tenant_baseline(next_tenant_hash);
        if next_baseline is not null then
            perform setval('aether.assessment_tenant_cursor', next_tenant_hash);
            exit;
        end if;
        skipped_tenants := skipped_tenants || next_tenant_hash;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.lock_next_tenant_baseline (
  p_tenant_hash bigint
)
  RETURNS bigint
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    candidate bigint := (select baseline from aether.assessment_cursors where tenant_hash = p_tenant_hash);
    skipped_baselines bigint[] := '{}'::bigint[];
begin
    loop
        candidate := coalesce(
            (
                select baseline from aether.assessment_queue
                where tenant_hash = p_tenant_hash and baseline > candidate order by baseline limit 1
            ),
            (select baseline from aether.assessment_queue where tenant_hash = p_tenant_hash order by baseline limit 1)
        );
        if candidate is null or candidate = any(skipped_baselines) then
            return null;
        end if;
        perform from aether.baselines where id = candidate for no key update skip locked;
        if found then
            return candidate;
        end if;
        skipped_baselines := skipped_baselines || candidate;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.probe_disk()
  RETURNS text
  LANGUAGE plpgsql
  SET search_path TO ''
  SET work_mem TO '64kB'
  AS $function$
begin
    -- A function scan stores its rows, on disk once they exceed work_mem.
    perform from unnest(array_fill(repeat('x', 1024), array[1024]));
    return null;
exception when disk_full or configuration_limit_exceeded or io_error then
    return sqlerrm;
end $function$;

CREATE OR REPLACE FUNCTION aether.record_assessment_error (
  p_workflow bigint,
  p_run_id   text,
  p_error    text
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    insert into aether.assessments (workflow, baseline, started_at, run_id, error)
    select workflow, baseline, started_at, run_id, p_error
    from aether.runs where workflow = p_workflow and run_id = p_run_id;
$function$;

CREATE OR REPLACE FUNCTION aether.record_assessment_timeout (
  p_baseline bigint
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    baseline_row aether.baselines;
    v_run_id text;
begin
    select * into baseline_row from aether.baselines where id = p_baseline;
    if aether.get_max_batch_size(baseline_row.backoff_level - 1) > 1 then
        update aether.baselines set backoff_level = backoff_level + 1 where id = p_baseline;
        return;
    end if;
    delete from aether.assessment_queue
    where workflow = baseline_row.workflow and baseline = p_baseline and arrival = (
        select min(arrival) from aether.assessment_queue
        where workflow = baseline_row.workflow and baseline = p_baseline
    )
    returning run_id into v_run_id;
    perform aether.record_assessment_error(baseline_row.workflow, v_run_id, 'the assessment exceeded its timeout');
    update aether.baselines set backoff_level = backoff_level - 1 where id = p_baseline;
end $function$;

CREATE OR REPLACE FUNCTION aether.schedule_jobs()
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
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
end $function$;

CREATE OR REPLACE FUNCTION aether.set_queue_tenant_hash()
  RETURNS TRIGGER
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    new.tenant_hash := (select hashtextextended(tenant_id, 0) from aether.workflows where id = new.workflow);
    return new;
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

CREATE INDEX assessment_queue_by_tenant ON aether.assessment_queue USING btree (tenant_hash, baseline)
  WHERE (tenant_hash IS NOT NULL);

CREATE TRIGGER set_tenant_hash
  BEFORE INSERT ON aether.assessment_queue
  FOR EACH ROW
  EXECUTE FUNCTION aether.set_queue_tenant_hash();

update aether.assessment_queue set tenant_hash = hashtextextended(tenant_id, 0)
from aether.workflows where workflows.id = assessment_queue.workflow;

select aether.apply_access_rules();
