select aether.begin_migration();

-- Detaches aether_steps from the private view that is dropped below. It is defined again in this transaction.
do $$
begin
    execute format('create or replace view public.aether_steps as select %s', (
        select string_agg(format(
            'null::%s %s as %I', atttypid::regtype, 'collate ' || nullif(attcollation, 0)::regcollation, attname
        ), ', ' order by attnum)
        from pg_attribute where attrelid = 'public.aether_steps'::regclass
    ));
end $$;

SET local check_function_bodies = off;

DROP VIEW "aether"."run_steps";

DROP FUNCTION "aether"."backfill_minute_rollups"();

DROP FUNCTION "aether"."compute_tombstone_digest"(text[]);

DROP FUNCTION "aether"."find_requested_attempts"(jsonb);

DROP FUNCTION "aether"."get_run_id"(text);

DROP FUNCTION "aether"."is_whole_period"(timestamp WITH time zone, timestamp WITH time zone, timestamp WITH time zone, timestamp WITH time zone, text);

DROP FUNCTION "aether"."list_monitored_runs"(bigint, text[]);

DROP FUNCTION "aether"."list_range_decision_totals"(bigint[], timestamp WITH time zone, timestamp WITH time zone);

DROP FUNCTION "aether"."list_range_usage"(bigint, timestamp WITH time zone, timestamp WITH time zone, text);

CREATE TABLE "aether"."score_periods" (
  "workflow"    bigint                   NOT NULL,
  "period"      timestamp with time zone NOT NULL,
  "series"      bigint                   NOT NULL,
  "score_count" integer                  NOT NULL,
  "name"        text                     NOT NULL,
  "total"       numeric                  NOT NULL,
  "label"       text,
  "environment" text                     NOT NULL,
  CONSTRAINT "score_periods_pkey" PRIMARY KEY (workflow, name, period, series)
);

ALTER TABLE "aether"."score_periods"
  SET (fillfactor=90);

CREATE TABLE "aether"."usage_rollups" (
  "workflow"            bigint                   NOT NULL,
  "grain"               text                     NOT NULL,
  "period"              timestamp with time zone NOT NULL,
  "environment"         text                     NOT NULL,
  "model"               text                     NOT NULL,
  "calls"               bigint                   NOT NULL,
  "unpriced_calls"      bigint                   NOT NULL,
  "input_tokens"        numeric                  NOT NULL,
  "output_tokens"       numeric                  NOT NULL,
  "cached_input_tokens" numeric                  NOT NULL,
  "cost_usd"            double precision         NOT NULL,
  CONSTRAINT "usage_rollups_grain_check" CHECK ((grain = ANY (ARRAY['hour'::text, 'day'::text]))),
  CONSTRAINT "usage_rollups_pkey" PRIMARY KEY (workflow, grain, period, environment, model)
);

ALTER TABLE "aether"."usage_rollups"
  SET (fillfactor=80);

ALTER TABLE "aether"."runs"
  ADD COLUMN "step_fields" jsonb;

ALTER TABLE "aether"."runs"
  ADD COLUMN "tenant_name" text;

ALTER TABLE "aether"."runs"
  ADD COLUMN "workflow_name" text;

CREATE TYPE "aether"."model_usage" AS (
  "model"               text,
  "calls"               bigint,
  "unpriced_calls"      bigint,
  "input_tokens"        bigint,
  "output_tokens"       bigint,
  "cached_input_tokens" bigint,
  "cost_usd"            double precision
);

CREATE OR REPLACE FUNCTION aether.api_archive_status (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    with tenant_workflows as (select id from aether.workflows where tenant_id = args ->> 'tenant_id'),
    objects as (select * from aether.archive_objects where workflow_key in (select id from tenant_workflows)),
    orphaned_objects as (
        select * from aether.archive_objects
        where starts_with(key, args ->> 'key_prefix') and workflow_key not in (select id from tenant_workflows)
    ),
    setting as (select * from aether.archive_settings where tenant_id = args ->> 'tenant_id'),
    last_failure as (
        select error, failed_at from objects where error is not null
        union all
        select error, failed_at from orphaned_objects where error is not null
        union all
        select last_error, failed_at from setting where last_error is not null
        order by failed_at desc limit 1
    )
    select jsonb_build_object(
        'tenant_id', args -> 'tenant_id', 'days', (select days from setting),
        'is_configured', args ->> 'location' is not null,
        'run_count', coalesce(sum(run_count), 0), 'byte_count', coalesce(sum(byte_count), 0),
        'backlog_run_count', (
            select count(*) from (
                select from setting, tenant_workflows as w, lateral (
                    select from aether.runs
                    where workflow = w.id and archive_frame is null
                        and started_at < aether.compute_retention_cutoff(setting.days)
                    offset 0
                ) as due_runs
                limit (args -> 'max_backlog')::integer
            ) as backlog
        ),
        'pending_erasure_count',
        count(*) filter (where run_count > 0 and id in (select object_id from aether.archive_erasures))
        + (select count(*) from orphaned_objects),
        'unverified_object_count', count(*) filter (where location is distinct from args ->> 'location'),
        'last_error', (select error from last_failure), 'last_error_at', (select failed_at from last_failure)
    )
    from objects;
$function$;

CREATE OR REPLACE FUNCTION aether.api_await_assessments (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    v_baseline constant bigint := aether.find_waiting_baseline(args -> 'runs');
begin
    if v_baseline is not null and args ->> 'wait' is distinct from 'false' then
        -- Separate statements, so that the second sees the assessments.
        if aether.assess_baseline(v_baseline) > 0 then
            if aether.find_waiting_baseline(args -> 'runs') is not null then
                return null;
            end if;
        end if;
    end if;
    return (
        select coalesce(jsonb_agg(run_key || aether.get_assessment(workflow_key, attempt_id)), '[]')
        from aether.find_requested_attempts(args -> 'runs')
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_commit_archive_upload (
  args jsonb
)
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    v_workflow constant bigint := (args -> 'workflow')::bigint;
    v_object_id constant uuid := (args ->> 'id')::uuid;
    frame record;
    stored_run record;
    frame_id bigint;
    used_block_ids bigint[];
    archived_count integer := 0;
begin
    if not aether.release_archive_lease(args) then
        return 0;
    end if;
    perform from aether.baselines where workflow = v_workflow order by id for no key update;
    for frame in
        select * from jsonb_to_recordset(args -> 'frames')
            as (run_id text, version text, byte_offset integer, byte_count integer, body_bytes integer, digest uuid)
    loop
        select body, calls, block_ids into stored_run from aether.runs
        where workflow = v_workflow and run_id = frame.run_id and xmin::text = frame.version
        for no key update skip locked;
        continue when not found;
        insert into aether.archive_frames (object_id, byte_offset, byte_count, body_bytes, digest, call_steps)
        values (
            v_object_id, frame.byte_offset, frame.byte_count, frame.body_bytes, frame.digest,
            aether.extract_call_steps(stored_run.body, stored_run.calls)
        )
        returning id into frame_id;
        update aether.runs set
            archive_frame = frame_id, body = aether.build_archived_body(body), marker = null, block_ids = null,
            slice_starts = null, slice_ends = null, step_fields = null
        where workflow = v_workflow and run_id = frame.run_id;
        used_block_ids := used_block_ids || stored_run.block_ids;
        archived_count := archived_count + 1;
    end loop;
    perform aether.prune_blocks(v_workflow, used_block_ids);
    update aether.archive_objects set run_count = archived_count, byte_count = (args -> 'byte_count')::bigint
    where id = v_object_id;
    if archived_count > 0 and archived_count = jsonb_array_length(args -> 'frames') then
        delete from aether.archive_erasures where object_id = v_object_id;
    end if;
    update aether.archive_settings set last_error = null, failed_at = null
    where tenant_id = (select tenant_id from aether.workflows where id = v_workflow) and last_error is not null;
    return archived_count;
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
end $function$;

CREATE OR REPLACE FUNCTION aether.api_opportunity_costs (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  SET enable_nestloop TO 'off'
  AS $function$
declare
    workflow_keys constant bigint[] := array(select id from aether.select_workflows(args));
    since constant timestamptz := aether.get_range_start(args);
    until constant timestamptz := aether.get_range_end(args);
    whole_start constant timestamptz :=
        least(date_trunc('day', since - interval '1 microsecond', 'UTC') + interval '24 hours', until);
    whole_end constant timestamptz := greatest(date_trunc('day', until, 'UTC'), whole_start);
    time_zone constant text := aether.get_period_zone(args, 'day');
    max_local_days constant integer := 14; -- before the latest day, outside UTC
begin
    return (
        with edge_totals as materialized (
            select * from aether.list_edge_decision_totals(workflow_keys, since, whole_start, whole_end, until)
        ),
        -- Reading the table twice is faster than storing its rows.
        period_totals as not materialized (
            select * from aether.decision_totals
            where workflow = any(workflow_keys) and day >= (whole_start at time zone 'UTC')::date
                and day < (whole_end at time zone 'UTC')::date
            union all
            select * from edge_totals
        ),
        choices as materialized (
            select
                workflow, name, chosen_action, sum(decisions) as decisions, sum(priced_decisions) as priced_decisions,
                sum(chosen_cost) filter (where priced_decisions > 0) as chosen_cost,
                sum(left_on_table) filter (where priced_decisions > 0) as left_on_table
            from period_totals group by 1, 2, 3
        ),
        top_choices as (
            select * from choices order by left_on_table desc nulls last, decisions desc, 1, 2, 3
            offset aether.get_page_offset(args) limit (args -> 'limit')::integer
        ),
        -- Only the returned choices need daily totals.
        top_choice_totals as materialized (
            select * from period_totals
            where (workflow, name, chosen_action) in (select workflow, name, chosen_action from top_choices)
        ),
        best_alternatives as (
            select distinct on (1, 2, 3) workflow, name, chosen_action, cheapest_alternative
            from top_choice_totals where left_on_table > 0 group by 1, 2, 3, 4
            order by 1, 2, 3, sum(left_on_table) desc, 4
        ),
        series_start as materialized (
            select case time_zone when 'UTC' then '-infinity' else max(day) - max_local_days end as first_day
            from top_choice_totals
        ),
        local_totals as (
            select * from top_choice_totals
            union all
            select correction.* from (
                select distinct workflow, day from top_choice_totals
                where time_zone <> 'UTC' and day + 1 >= (select first_day from series_start)
            ) as utc_days,
                aether.list_day_corrections(utc_days.workflow, utc_days.day, since, until, time_zone) as correction
        ),
        daily_series as (
            select workflow, name, chosen_action, jsonb_agg(day_totals order by day) as days
            from (
                select workflow, name, chosen_action, day, jsonb_build_object(
                    'day', day, 'decisions', sum(decisions),
                    'left_on_table', case when sum(priced_decisions) > 0 then sum(left_on_table) end
                ) as day_totals
                from local_totals where day >= (select first_day from series_start)
                group by 1, 2, 3, 4 having sum(decisions) > 0
            ) as choice_days
            group by 1, 2, 3
        )
        select aether.build_ranking_page(array(
            select (to_jsonb(item) - 'workflow') || jsonb_build_object('days', coalesce(days, '[]')) from (
                select * from top_choices
                inner join (
                    select id as workflow, tenant_id, nullif(workflow_id, '') as workflow_id from aether.workflows
                ) as workflow_names using (workflow)
                left join daily_series using (workflow, name, chosen_action)
                left join best_alternatives using (workflow, name, chosen_action)
            ) as item
            order by left_on_table desc nulls last, decisions desc, workflow, name, chosen_action
        ), args, (select count(*) from choices))
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_score_timelines (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    since constant timestamptz := aether.get_range_start(args);
    until constant timestamptz := aether.get_range_end(args);
    v_grain constant text := args ->> 'grain';
    v_environment constant text := args ->> 'environment';
    time_zone constant text := aether.get_period_zone(args, v_grain);
    -- The periods that the range cuts are read from the scores themselves.
    split_periods constant timestamptz[] := array(
        select distinct date_bin('15 minutes', bound, 'epoch') from unnest(array[since, until]) as bound
        where bound <> date_bin('15 minutes', bound, 'epoch')
    );
begin
    return aether.build_page(array(
        select jsonb_build_object('name', score_name, 'points', points)
        from aether.list_counted_score_names(v_workflow) as score_name, lateral (
            select jsonb_agg(point order by period, label) as points from (
                select date_trunc(v_grain, period, time_zone) as period, label, sum(score_count) as count,
                    case when label is null then (sum(total) / sum(score_count))::float8 end as mean
                from (
                    select period, label, environment, score_count, total from aether.score_periods
                    where workflow = v_workflow and name = score_name and period >= since and period < until
                        and period <> all(split_periods)
                    union all
                    select split_period, label, environment, 1, aether.clamp_score(value)
                    from unnest(split_periods) as split_period, lateral (
                        select * from aether.counted_scores
                        where workflow = v_workflow and name = score_name and minute >= split_period
                            and minute < split_period + interval '15 minutes'
                        offset 0
                    ) as period_scores
                    where coalesce(given_at, minute) >= since and coalesce(given_at, minute) < until
                ) as range_totals
                where environment = coalesce(v_environment, environment)
                    and score_name > coalesce(args ->> 'cursor', '')
                group by 1, 2
            ) as point
        ) as timeline
        where points is not null limit (args -> 'limit')::integer + 1
    ), args, 'name');
end $function$;

CREATE OR REPLACE FUNCTION aether.apply_retention()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    run_batch_size constant integer := 1000;
    record_batch_size constant integer := 2000;
    relation text;
    time_column text;
    deleted_count bigint;
    unfinished_table_count integer := 0;
begin
    perform aether.delete_runs(workflow, aether.list_expired_runs(workflow, cutoff, run_batch_size), false)
    from (
        select * from (select * from aether.list_retention_cutoffs() order by random() offset 0) as cutoffs
        where aether.list_expired_runs(workflow, cutoff, 1) <> '{}' limit 1
    ) as selected_workflow;
    if found then
        return 1;
    end if;
    for relation, time_column in
        values ('scores', 'scored_at'), ('decisions', 'decided_at'), ('open_runs', 'reported_at'),
            ('drop_reports', 'reported_at'), ('incidents', 'created_at'), ('approvals', 'expires_at'),
            ('deliveries', 'next_attempt_at'), ('alerts', 'closed_at'), ('traces', 'due_at'),
            ('checked_attempts', 'started_at')
    loop
        -- The tables have different keys, and (tableoid, ctid) identifies a row of any of them within a statement.
        -- `case` looks up the run of an expired row only.
        -- `is true` makes the subquery a hashed filter. As a join, it could be planned as a quadratic nested loop.
        execute format($q$
            with batch as materialized (
                select expired.tableoid, expired.ctid
                from aether.list_retention_cutoffs() as cutoffs inner join aether.%1$I as expired using (workflow)
                where case when expired.%2$I < cutoff then %3$s end limit $1
            )
            delete from aether.%1$I
            where ctid = any(array(select ctid from batch)) and ((tableoid, ctid) in (select * from batch)) is true
        $q$, relation, time_column, case
            when format('aether.%I', relation)::regclass in (select aether.list_tables_with_column('run_id')) then
                'not exists (select from aether.runs where workflow = expired.workflow and run_id = expired.run_id
                    offset 0)'
            else 'true'
        end) using record_batch_size;
        get diagnostics deleted_count = row_count;
        unfinished_table_count := unfinished_table_count + (deleted_count = record_batch_size)::integer;
        if relation = 'traces' and deleted_count > 0 then
            delete from aether.trace_parts as part
            where not exists (select from aether.traces where workflow = part.workflow and run_id = part.run_id);
        end if;
    end loop;
    return unfinished_table_count;
end $function$;

CREATE OR REPLACE FUNCTION aether.backfill_rollups()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    batch_size constant integer := 500;
    backfill aether.rollup_backfills;
    batch_start timestamptz;
    run_ids text[];
begin
    select * into backfill from aether.rollup_backfills order by counted_since desc limit 1;
    if not found then
        return 0;
    end if;
    perform from aether.baselines where workflow = backfill.workflow order by id for no key update;
    batch_start := coalesce((
        select started_at from aether.runs where workflow = backfill.workflow and started_at < backfill.counted_since
        order by started_at desc offset batch_size limit 1
    ), '-infinity');
    update aether.rollup_backfills set counted_since = batch_start where workflow = backfill.workflow;
    run_ids := array(
        select run_id from aether.runs
        where workflow = backfill.workflow and started_at >= batch_start and started_at < backfill.counted_since
    );
    perform aether.update_usage_rollups(backfill.workflow, run_ids, 1);
    perform aether.update_minute_rollups(backfill.workflow, run_ids, 1);
    delete from aether.rollup_backfills where workflow = backfill.workflow and counted_since = '-infinity';
    return 1;
end $function$;

CREATE OR REPLACE FUNCTION aether.backfill_run_names()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    batch_size constant integer := 500;
begin
    update aether.runs set (tenant_name, workflow_name) = (
        select tenant_id, workflow_id from aether.workflows where id = workflow
    )
    where ctid = any(array(
        select ctid from aether.runs
        where tenant_name is null and workflow_name is null and (workflow in (select id from aether.workflows)) is true
        limit batch_size for no key update skip locked
    ));
    return found::integer;
end $function$;

CREATE OR REPLACE FUNCTION aether.build_usage_report (
  p_workflow bigint,
  args       jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    page_size constant integer := coalesce((args ->> 'limit')::integer, 1000);
    group_by constant text := args ->> 'by';
begin
    return (
        with usage_groups as materialized (select * from aether.sum_range_usage(p_workflow, args))
        select aether.build_ranking_page(array(
            select to_jsonb(usage_groups) from usage_groups
            order by case when group_by = 'day' then key end desc, cost_usd desc nulls last, input_tokens desc, key
            offset aether.get_page_offset(args) limit page_size
        ), args, count(*)) || jsonb_build_object('by', group_by, 'totals', jsonb_build_object(
            'key', null, 'calls', coalesce(sum(calls), 0), 'unpriced_calls', coalesce(sum(unpriced_calls), 0),
            'input_tokens', coalesce(sum(input_tokens), 0), 'output_tokens', coalesce(sum(output_tokens), 0),
            'cached_input_tokens', coalesce(sum(cached_input_tokens), 0), 'cost_usd', sum(cost_usd)
        ))
        from usage_groups
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.compute_tombstone_digest (
  VARIADIC ids text[]
)
  RETURNS uuid
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return left(encode(sha256(convert_to(to_json(ids)::text, 'utf8')), 'hex'), 32)::uuid;
end $function$;

CREATE OR REPLACE FUNCTION aether.count_runs_with_same_rules (
  p_workflow  bigint,
  policies    aether.policy[],
  run_ids     text[],
  first_index integer
)
  RETURNS integer
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_runs constant integer := 25;
begin
    if (policies[1]).is_stable and (policies[2]).is_stable is not false then
        return cardinality(run_ids);
    elsif cardinality(policies) > 1 or (policies[1]).source <> 'stored'
        or not exists (select from aether.incidents where workflow = p_workflow and run_id = run_ids[first_index - 1])
    then
        return 1;
    end if;
    -- A limit is left out, because it also depends on the earlier runs.
    return (
        select coalesce(min(run_index), max_runs) from (
            select generate_series(1, max_runs)
            except
            select subject_index from aether.find_violations(
                p_workflow, (policies[1]).rules,
                aether.load_subjects(p_workflow, run_ids[first_index:first_index + max_runs - 1])
            )
            where not is_approved
        ) as passing (run_index)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.delete_empty_rollups (
  p_workflow bigint,
  days       date[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    since constant timestamptz := (select min(day)::timestamp at time zone 'UTC' from unnest(days) as day);
    until constant timestamptz := (select (max(day) + 1)::timestamp at time zone 'UTC' from unnest(days) as day);
begin
    delete from aether.rollups
    where workflow = p_workflow and grain in ('hour', 'day') and period >= since and period < until and runs = 0;
    delete from aether.usage_rollups
    where workflow = p_workflow and grain in ('hour', 'day') and period >= since and period < until and calls = 0;
    delete from aether.daily_usage where workflow = p_workflow and day = any(days) and calls = 0;
end $function$;

CREATE OR REPLACE FUNCTION aether.delete_runs (
  p_workflow        bigint,
  requested_run_ids text[],
  is_permanent      boolean
)
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    max_batch_bytes constant integer := 50000000;
    workflow_row aether.workflows;
    workflow_keys bigint[] := array[p_workflow];
    run_ids text[];
    run_days date[];
    stored_count integer;
    relation regclass;
begin
    select * into workflow_row from aether.workflows where id = p_workflow;
    if not found then
        return 0;
    end if;
    perform from aether.baselines where workflow = p_workflow order by id for no key update;
    select array_agg(id) into run_ids
    from (
        select id, sum(content_bytes) over (order by n) - coalesce(content_bytes, 0)
        from (
            select case when is_permanent then aether.get_run_id(id) else id end, min(n)
            from unnest(requested_run_ids) with ordinality as attempt (id, n)
            group by 1
        ) as requested (id, n), aether.measure_run_content(p_workflow, id) as content_bytes
    ) as sized_runs (id, preceding_bytes)
    where coalesce(preceding_bytes, 0) < max_batch_bytes;
    select run_ids || array_agg(distinct attempt_id) filter (where attempt_id not in (select unnest(run_ids))),
        count(distinct id) filter (where is_stored)
    into run_ids, stored_count
    from unnest(run_ids) as id, aether.list_attempts(p_workflow, id);
    select array_agg(distinct (started_at at time zone 'UTC')::date) into run_days
    from aether.runs where workflow = p_workflow and run_id = any(run_ids);

    perform aether.update_rollups(p_workflow, run_ids, -1);
    perform aether.delete_empty_rollups(p_workflow, run_days);
    perform aether.remove_runs_from_facts(p_workflow, run_ids);
    perform aether.remove_runs_from_notifications(p_workflow, run_ids);
    update aether.approvals set outcome_run_id = null where workflow = p_workflow and outcome_run_id = any(run_ids);
    if is_permanent then
        -- Spans and decisions may have no workflow_id, so the run is deleted from the unnamed workflow too.
        workflow_keys := workflow_keys || aether.find_workflow(to_jsonb(workflow_row) || '{"workflow_id": ""}');
        insert into aether.tombstones
        select distinct
            aether.compute_tombstone_digest(workflow_row.tenant_id, tombstone_workflow_id, aether.get_run_id(run_id)),
            'infinity'::timestamptz
        from unnest(run_ids) as run_id, unnest(array[workflow_row.workflow_id, '']) as tombstone_workflow_id
        on conflict do nothing;
        delete from aether.case_versions where workflow = p_workflow and source_run_ids && run_ids;
        perform aether.delete_label_tests(p_workflow, run_ids);
    end if;
    perform aether.release_run_content(p_workflow, run_ids);
    -- Limit usage is exempt from retention, or a short retention would weaken limits over a longer period.
    for relation in
        select * from aether.list_tables_with_column('run_id') as run_table
        where run_table <> 'aether.runs'::regclass and (is_permanent or run_table <> 'aether.limit_usage'::regclass)
    loop
        execute format('delete from %s where workflow = any($1) and run_id = any($2)', relation)
        using workflow_keys, run_ids;
    end loop;
    -- Decisions keep the run_id, so those of expired attempts are the ones before the first remaining attempt.
    delete from aether.decisions as decision
    using (
        select id, (select min(started_at) from aether.list_attempts(p_workflow, id) where is_stored) as first_start
        from (
            select distinct aether.get_run_id(attempt_id) from unnest(run_ids) as attempt_id
            where attempt_id <> aether.get_run_id(attempt_id)
        ) as retried (id)
        offset 0
    ) as remaining
    where decision.workflow = p_workflow and decision.run_id = remaining.id
        and decision.decided_at < remaining.first_start;
    return stored_count;
end $function$;

CREATE OR REPLACE FUNCTION aether.evaluate_runs (
  baseline_row aether.baselines,
  run_ids      text[]
)
  RETURNS TABLE (
    run_id  text,
    verdict text,
    result  jsonb
  )
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    stored_document constant jsonb := (aether.get_current_policy(baseline_row.workflow)).document;
    inline_settings jsonb[]; -- each run's inline policy and baseline settings
    start_times timestamptz[];
    run_ids_without_policy text[] := '{}'::text[];
    policies aether.policy[];
    has_periods boolean;
    first_index integer := 1;
    last_index integer;
    max_index integer;
begin
    select
        array_agg(case when run.inline_policy is not null then jsonb_build_object(
            'policy', run.inline_policy, 'observations_before_guardrails', run.observations_before_guardrails,
            'max_observations', run.max_observations, 'sliding_window_days', run.sliding_window_days
        ) end),
        array_agg(run.started_at)
    into inline_settings, start_times
    from unnest(run_ids) as requested_run_id,
        lateral (
            select * from aether.runs where workflow = baseline_row.workflow and runs.run_id = requested_run_id offset 0
        ) as run;
    if stored_document is null and array_remove(inline_settings, null) = '{}' then
        return;
    end if;
    -- Environments share the learned allowlists and limit usage, so the baseline's lock is not sufficient.
    perform aether.acquire_advisory_lock(baseline_row.workflow, 'learning');
    perform aether.separate_concurrent_attempts(baseline_row.workflow, run_ids);
    while first_index <= cardinality(run_ids) loop
        last_index := first_index;
        if stored_document is null and inline_settings[first_index] is null then
            run_ids_without_policy := run_ids_without_policy || run_ids[first_index];
        else
            policies := aether.get_effective_policies(
                baseline_row.workflow, inline_settings[first_index] -> 'policy',
                inline_settings[first_index] - 'policy', run_ids_without_policy
            );
            has_periods := exists (
                select from unnest(policies) as compiled_policy, unnest(compiled_policy.rules) as rule_row
                where rule_row.spec ? 'period_seconds'
            );
            max_index := first_index - 1
                + aether.count_runs_with_same_rules(baseline_row.workflow, policies, run_ids, first_index);
            -- Extend the group while the rules and the inline policy are the same and, for period limits, start times
            -- do not decrease.
            while last_index < least(cardinality(run_ids), max_index)
                and inline_settings[last_index + 1] is not distinct from inline_settings[first_index]
                and (start_times[last_index + 1] >= start_times[last_index] or not has_periods)
            loop
                last_index := last_index + 1;
            end loop;
            return query
            select * from aether.evaluate_run_group(baseline_row, policies, run_ids[first_index:last_index]);
        end if;
        first_index := last_index + 1;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.extend_run (
  p_workflow bigint,
  run_row    jsonb,
  body_line  text
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    new_run constant aether.runs := jsonb_populate_record(null::aether.runs, run_row - 'terms');
    is_assessed boolean;
    previous_block_ids bigint[];
    content record;
begin
    perform from aether.baselines
    where id = (select baseline from aether.runs where workflow = p_workflow and run_id = new_run.run_id)
    for no key update;
    is_assessed := exists (
        select from aether.assessments where workflow = p_workflow and run_id = new_run.run_id and position is not null
    );
    perform aether.update_rollups(p_workflow, array[new_run.run_id], -1);
    select block_ids into previous_block_ids from aether.runs where workflow = p_workflow and run_id = new_run.run_id;
    select * into content from aether.store_contents(array[p_workflow], array[new_run.session_id], array[body_line]);
    update aether.runs set
        started_at = case when is_assessed then started_at else new_run.started_at end,
        facts = case when is_assessed then facts else new_run.facts end,
        fact_steps = case when is_assessed then fact_steps else new_run.fact_steps end,
        provenance = case when is_assessed then provenance else new_run.provenance end,
        measures = case when is_assessed then measures else new_run.measures end,
        finished_at = new_run.finished_at, latency_ms = new_run.latency_ms, status = new_run.status,
        incomplete = new_run.incomplete, input_tokens = new_run.input_tokens, output_tokens = new_run.output_tokens,
        cost_usd = new_run.cost_usd, model_usage = new_run.model_usage, step_costs = new_run.step_costs,
        step_count = new_run.step_count, payload_bytes = new_run.payload_bytes, agent_name = new_run.agent_name,
        workflow_version = new_run.workflow_version, session_id = new_run.session_id, user_id = new_run.user_id,
        calls = new_run.calls, outcomes = new_run.outcomes, body = coalesce(content.body, body_line::json),
        marker = content.marker, block_ids = content.block_ids, slice_starts = content.slice_starts,
        slice_ends = content.slice_ends, step_fields = new_run.step_fields,
        terms = array_to_tsvector(aether.to_text_array(run_row -> 'terms') || ('workflow=' || p_workflow))
    where workflow = p_workflow and run_id = new_run.run_id;
    perform aether.replace_run_text(p_workflow, new_run.run_id, run_row -> 'text_index');
    perform aether.prune_blocks(p_workflow, previous_block_ids || content.created_block_ids);
    perform aether.update_rollups(p_workflow, array[new_run.run_id], 1);
    if is_assessed then
        perform aether.evaluate_late_calls(
            p_workflow, new_run.run_id, new_run.facts, new_run.fact_steps, new_run.calls
        );
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_condition_violations (
  p_workflow bigint,
  rules      aether.rule[],
  subjects   aether.subject[]
)
  RETURNS SETOF aether.violation
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_nestloop TO 'off'
  SET enable_mergejoin TO 'off'
  SET jit TO 'off'
  AS $function$
declare
    redaction_pattern constant text := '\[(masked|truncated|uncaptured)\]';
    formatted_number_pattern constant text := aether.get_formatted_number_pattern();
begin
    return query
    with conditions as materialized (
        select ordinality as rule_index, spec, spec ? 'error' as is_invalid, spec ->> 'pattern' as pattern,
            (spec ->> 'compiled_path')::jsonpath as path, spec -> 'one_of' as one_of, spec -> 'none_of' as none_of,
            (spec -> 'min')::numeric as minimum, (spec -> 'max')::numeric as maximum
        from unnest(rules) with ordinality where rule_type = 'condition'
    ),
    evaluated_conditions as (
        select subject_index, rule_index, step_id, spec, value, arguments, case
            when is_invalid then 'invalid_condition'
            when path is not null then case
                when arguments::text ~ redaction_pattern and exists (
                    select from jsonb_each_text(arguments) as argument
                    where argument.value ~ redaction_pattern
                        and (strpos(spec ->> 'path', argument.key) > 0 or spec ->> 'path' ~ '\$\.\*')
                ) then 'arguments_redacted'
                when not aether.matches_json_path(arguments, path) then 'path_mismatch'
            end
            when value is null then case when spec -> 'optional' is distinct from 'true' then 'missing' end
            when jsonb_typeof(value) in ('object', 'array') then 'not_scalar'
            when jsonb_typeof(value) = 'string' and strpos(value #>> '{}', '[') > 0
                and value #>> '{}' ~ redaction_pattern then 'value_redacted'
            when amount is null and coalesce(minimum, maximum) is not null then 'not_number'
            when amount > maximum then 'above_max'
            when amount < minimum then 'below_min'
            when one_of is not null and not one_of @> value and (one_of @> to_jsonb(amount)) is not true
                and not one_of ? (value #>> '{}') then 'not_allowed'
            when none_of is not null and (none_of @> value or none_of @> to_jsonb(amount) or none_of ? (value #>> '{}'))
                then 'forbidden'
            -- The list may spell the number differently, as "60.00" for 60. double() rounds, so it only preselects.
            when amount is not null and none_of is not null and amount in (
                select aether.parse_number(listed #>> '{}') from jsonb_path_query(
                    spec, '$.none_of[*] ? ((@.double() - $amount).abs() <= $amount.abs() * 1e-13)',
                    jsonb_build_object('amount', amount), true
                ) as listed
            ) then 'forbidden'
            -- "1,000" cannot be compared with a forbidden 1000, and no other text with a list of numbers only.
            when amount is null and none_of is not null and spec @? '$.none_of[*] ? (exists(@.double()))' and (
                value #>> '{}' ~ formatted_number_pattern or not spec @? '$.none_of[*] ? (@.type() != "number")'
            ) then 'not_number'
            when pattern is not null and value #>> '{}' !~ pattern then 'pattern_mismatch'
        end as failure_code
        from aether.read_arguments(p_workflow, rules, 'condition', subjects) inner join conditions using (rule_index)
        offset 0
    ),
    failures as (
        select *, case failure_code
            when 'invalid_condition' then 'cannot be tested: ' || (spec ->> 'error')
            when 'arguments_redacted' then 'are masked or cut short, so cannot be tested'
            when 'path_mismatch' then 'do not satisfy ' || substr(spec ->> 'path', length('strict ') + 1)
            when 'missing' then 'is missing'
            when 'not_scalar' then 'is not a single value'
            when 'value_redacted' then 'is masked, cut short or unreadable, so cannot be tested'
            when 'not_number' then 'is not a number'
            when 'above_max' then 'is above ' || trim_scale((spec -> 'max')::numeric)
            when 'below_min' then 'is below ' || trim_scale((spec -> 'min')::numeric)
            when 'not_allowed' then 'is not among the allowed values'
            when 'forbidden' then 'is among the forbidden values'
            when 'pattern_mismatch' then 'does not match ' || (spec ->> 'matches')
        end as message
        from evaluated_conditions where failure_code is not null
    )
    select
        subject_index, rule_index, step_id, coalesce(left(value #>> '{}', 100), message),
        coalesce(spec ->> 'argument', 'The arguments') || ' of ' || (spec ->> 'action')
        || coalesce(' (' || left(value #>> '{}', 100) || ') ', ' ') || message,
        null::text, false,
        -- is_missing_argument: the tool's default values may still supply the argument.
        failure_code = 'missing' or failure_code = 'path_mismatch' and exists (
            select from regexp_matches(spec ->> 'path', '\$\.(\w+)', 'g') as path_match
            where not arguments ? path_match[1]
        )
    from failures;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_requested_attempts (
  runs jsonb
)
  RETURNS TABLE (
    run_key      jsonb,
    workflow_key bigint,
    attempt_id   text
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return query
    select run - 'started_at', workflow,
        aether.find_attempt(workflow, run ->> 'run_id', (run ->> 'started_at')::timestamptz)
    from jsonb_array_elements(runs) as run, aether.find_workflow(run) as workflow;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_runs_by_fields (
  p_workflow  bigint,
  args        jsonb,
  max_results integer
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    -- Terms are common, and a scan is short, if the newest sample_size runs include min_common_matches matches. With
    -- min_daily_matches, a large workflow has too many to read them all from the index.
    sample_size constant integer := 1000;
    min_common_matches constant integer := 5 + least(max_results / 60, 150);
    min_daily_matches constant integer := 15;
    criteria aether.run_filter := aether.parse_run_filter(args);
    -- A word is a prefix query, which would read all its runs again for each day.
    can_search_by_day constant boolean := max_results > sample_size and criteria.terms::text !~ $r$':\*$r$
        and coalesce(criteria.severities, criteria.verdicts) is null;
    max_index_matches constant integer := greatest(case when not can_search_by_day then 3 * max_results end, 5000);
    match_count integer;
    run_ids text[];
begin
    if args ? 'run_ids' then
        return (aether.filter_runs(p_workflow, args, aether.to_text_array(args -> 'run_ids')))[:max_results];
    end if;
    if criteria.terms is not null then
        match_count := cardinality(aether.scan_recent_runs(p_workflow, criteria, min_common_matches, sample_size));
    end if;
    if match_count < min_common_matches then
        if not can_search_by_day or match_count < min_daily_matches then
            run_ids := aether.search_term_index(p_workflow, criteria, max_results, max_index_matches);
        end if;
        if run_ids is null and can_search_by_day then
            run_ids := aether.search_term_index_by_day(p_workflow, criteria, max_results);
        elsif run_ids is null and match_count = 0 then
            criteria := aether.apply_upper_bound(criteria, aether.find_last_matching_day(p_workflow, criteria), '');
        end if;
    end if;
    return case
        when run_ids is not null then run_ids
        when coalesce(criteria.severities, criteria.verdicts) is null
            then aether.scan_recent_runs(p_workflow, criteria, max_results, null)
        else aether.scan_assessments(p_workflow, criteria, max_results)
    end;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_runs_by_text (
  p_workflow  bigint,
  args        jsonb,
  max_results integer
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    max_listed_runs constant integer := greatest(1000, jsonb_array_length(args -> 'run_ids'));
    criteria aether.run_filter := aether.parse_run_filter(args);
    -- Matches are common if the newest sample_size runs include min_common_matches of them. For one page of
    -- results, a scan is faster than the word index down to a lower share.
    sample_size constant integer := case when max_results <= 250 then 400 else 100 end;
    min_common_matches constant integer := 4;
    max_scanned_runs constant integer := 0.6 * sample_size * max_results;
    range_predicate constant text :=
        'workflow = $1 and started_at >= ($2).since and (started_at, run_id) < (($2).until, ($2).until_run_id)';
    recent_query constant text := 'select * from aether.run_texts where segment_ids is not null and '
        || range_predicate || ' order by started_at desc, run_id desc ';
    phrase_predicate constant text := aether.build_run_predicate(args -> 'phrases');
    rarest_phrase jsonb;
    filter_predicate text := 'true';
    filtered_ids text[];
    run_ids text[];
begin
    if args -> 'phrases' = '[]' then
        return array[]::text[];
    end if;
    if num_nonnulls(criteria.terms, criteria.severities, criteria.verdicts, args -> 'run_ids') > 0 then
        filtered_ids := aether.find_runs_by_fields(p_workflow, args, max_listed_runs + 1);
        if cardinality(filtered_ids) <= max_listed_runs then
            return aether.verify_text_candidates(p_workflow, criteria, filtered_ids, $q$
                select listed.* from unnest($3) as id,
                    lateral (select * from aether.run_texts where workflow = $1 and run_id = id offset 0) as listed
            $q$, 'true', phrase_predicate, max_results);
        end if;
        criteria := aether.apply_upper_bound(criteria, (
            select started_at + interval '1 microsecond' from aether.runs
            where workflow = p_workflow and run_id = filtered_ids[1]
        ), '');
        filter_predicate := $q$
            (($2).terms is null or (
                select terms @@ ($2).terms from aether.runs where workflow = $1 and run_id = candidate.run_id
            ))
            and (coalesce(($2).severities, ($2).verdicts) is null or (
                select (($2).severities is null or severity = any(($2).severities))
                    and (($2).verdicts is null or guardrail_verdict = any(($2).verdicts))
                from aether.assessments where workflow = $1 and run_id = candidate.run_id
            ))
        $q$;
    end if;
    if cardinality(aether.verify_text_candidates(
        p_workflow, criteria, null, recent_query || 'limit ' || sample_size, 'true', phrase_predicate,
        min_common_matches
    )) = min_common_matches or not aether.has_more_candidates(p_workflow, criteria, recent_query, sample_size) then
        run_ids := aether.verify_text_candidates(
            p_workflow, criteria, null, recent_query || 'limit ' || max_scanned_runs, filter_predicate,
            phrase_predicate, max_results
        );
        if cardinality(run_ids) = max_results
            or not aether.has_more_candidates(p_workflow, criteria, recent_query, max_scanned_runs) then
            return run_ids;
        end if;
    end if;
    rarest_phrase := aether.find_rarest_phrase(p_workflow, args -> 'phrases');
    -- With the range inside the subquery, the planner could choose a B-tree index instead of run_texts_by_segment.
    return aether.verify_text_candidates(p_workflow, criteria, null, format(
        $q$
            select distinct on (started_at, run_id) indexed.*
            from (select id from aether.text_segments where %s and %s offset 0) as segment, lateral (
                select workflow, started_at, run_id, segment_ids from aether.run_texts
                where segment_ids @> array[segment.id] offset 0
            ) as indexed
            where %s order by started_at desc, run_id desc
        $q$,
        aether.build_word_predicate(p_workflow, rarest_phrase), aether.build_phrase_predicate(rarest_phrase),
        range_predicate
    ), filter_predicate, phrase_predicate, max_results);
end $function$;

CREATE OR REPLACE FUNCTION aether.find_waiting_baseline (
  runs jsonb
)
  RETURNS bigint
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
begin
    return (
        select stored_run.baseline from aether.find_requested_attempts(runs), lateral (
            select baseline from aether.runs where workflow = workflow_key and run_id = attempt_id
        ) as stored_run
        where not exists (select from aether.assessments where workflow = workflow_key and run_id = attempt_id)
        limit 1
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.get_backfill_start (
  p_workflow bigint
)
  RETURNS timestamp WITH time zone
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return coalesce((select counted_since from aether.rollup_backfills where workflow = p_workflow), '-infinity');
end $function$;

CREATE OR REPLACE FUNCTION aether.get_run_id (
  attempt_id text
)
  RETURNS text
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    return regexp_replace(attempt_id, '~attempt-[0-9]{8}T[0-9]{12}Z$', '');
end $function$;

CREATE OR REPLACE FUNCTION aether.insert_runs (
  records jsonb,
  bodies  text[]
)
  RETURNS integer[]
  LANGUAGE plpgsql
  SET search_path TO ''
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    stored_indexes integer[];
    unstored_contents jsonb;
begin
    with incoming as materialized (
        select * from rows from (jsonb_to_recordset(records) as (
            index integer, tenant_id text, workflow_id text, environment text, run_id text,
            started_at timestamptz, finished_at timestamptz, latency_ms float8, input_tokens bigint,
            output_tokens bigint, cost_usd float8, step_count integer, payload_bytes integer, incomplete boolean,
            simulated boolean, status text, agent_name text, workflow_version text, session_id text, user_id text,
            tags text[], observations_before_guardrails integer, max_observations integer,
            sliding_window_days float8, inline_policy jsonb, facts text[], fact_steps text[], measures jsonb,
            calls jsonb, model_usage jsonb, step_costs float8[], terms text[], scores jsonb, text_index jsonb,
            outcomes jsonb, provenance jsonb, step_fields jsonb
        )) with ordinality
    ),
    target_baselines as materialized (
        select distinct_names.*, b.workflow, b.id as baseline
        from (select distinct tenant_id, workflow_id, environment from incoming order by 1, 2, 3) as distinct_names,
            aether.ensure_baseline(aether.ensure_workflow(tenant_id, workflow_id), environment) as b
    ),
    shared_contents as materialized (
        select line_number as ordinality, workflows[line_number] as content_workflow, content.*
        from (
            select array_agg(workflow order by ordinality) as workflows,
                array_agg(session_id order by ordinality) as session_ids
            from incoming inner join target_baselines using (tenant_id, workflow_id, environment)
        ) as scopes, aether.store_contents(workflows, session_ids, bodies) as content
    ),
    inserted_runs as (
        insert into aether.runs (
            workflow, baseline, started_at, finished_at, latency_ms, input_tokens, output_tokens, cost_usd,
            step_count, payload_bytes, incomplete, simulated, run_id, environment, status, agent_name,
            workflow_version, session_id, user_id, tags, observations_before_guardrails, max_observations,
            sliding_window_days, inline_policy, facts, fact_steps, measures, calls, model_usage, step_costs, outcomes,
            provenance, terms, body, marker, block_ids, slice_starts, slice_ends, step_fields, tenant_name,
            workflow_name
        )
        select
            workflow, baseline, started_at, finished_at, latency_ms, input_tokens, output_tokens, cost_usd,
            step_count, payload_bytes, incomplete, simulated, run_id, environment, status, agent_name,
            workflow_version, session_id, user_id, tags, observations_before_guardrails, max_observations,
            sliding_window_days, inline_policy, facts, fact_steps, measures, calls, model_usage, step_costs, outcomes,
            provenance, array_to_tsvector(terms || ('workflow=' || workflow)), coalesce(body, bodies[ordinality]::json),
            marker, block_ids, slice_starts, slice_ends, step_fields, tenant_id, workflow_id
        from incoming inner join target_baselines using (tenant_id, workflow_id, environment)
        left join shared_contents using (ordinality)
        where (
            select checked.started_at <> incoming.started_at from aether.checked_attempts as checked
            where checked.workflow = target_baselines.workflow and checked.run_id = incoming.run_id
        ) is not true
        order by workflow, run_id collate "C", index
        on conflict do nothing
        returning workflow, baseline, run_id, started_at, cardinality(facts) + step_count as weight
    ),
    accepted_runs as (
        select distinct on (inserted_runs.workflow, inserted_runs.run_id)
            inserted_runs.*, incoming.index, incoming.ordinality, incoming.scores, incoming.text_index
        from incoming
        inner join target_baselines using (tenant_id, workflow_id, environment)
        inner join inserted_runs
            on inserted_runs.baseline = target_baselines.baseline and inserted_runs.run_id = incoming.run_id
                and inserted_runs.started_at = incoming.started_at
        order by inserted_runs.workflow, inserted_runs.run_id, incoming.index
    ),
    inserted_queue_entries as (
        insert into aether.assessment_queue (workflow, baseline, weight, run_id)
        select workflow, baseline, weight, run_id from accepted_runs order by index
    ),
    inserted_texts as (
        insert into aether.run_texts
        select accepted_runs.workflow, accepted_runs.started_at, accepted_runs.run_id, t.input_preview,
            t.output_preview, t.user_message_count, t.turn_count,
            aether.store_segments(accepted_runs.workflow, text_index -> 'segments')
        from accepted_runs, jsonb_populate_record(null::aether.run_texts, text_index) as t
    ),
    inserted_scores as (
        -- A score that was sent separately takes precedence, whichever arrived first.
        insert into aether.scores
        select accepted_runs.workflow, accepted_runs.run_id, score.name, score.value, score.label, score.scored_at,
            score.comment
        from accepted_runs, jsonb_populate_recordset(null::aether.scores, scores) as score
        on conflict do nothing
    )
    select array(select index from accepted_runs), (
        select jsonb_agg(jsonb_build_object('workflow', content_workflow, 'block_ids', created_block_ids))
        from shared_contents
        where created_block_ids is not null and ordinality not in (select ordinality from accepted_runs)
    ) into stored_indexes, unstored_contents;
    if unstored_contents is not null then
        perform aether.prune_blocks(workflow, block_ids)
        from jsonb_to_recordset(unstored_contents) as (workflow bigint, block_ids bigint[]);
    end if;
    return stored_indexes;
end $function$;

CREATE OR REPLACE FUNCTION aether.is_seasonal_shift (
  baseline_row aether.baselines,
  history      aether.feature_history,
  report       aether.shift_report,
  threshold    double precision,
  is_abrupt    boolean,
  test_time    timestamp with time zone
)
  RETURNS boolean
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_sampled_runs constant integer := 160;
    max_scanned_runs_per_day constant integer := 500;
    min_period constant interval := interval '1 hour';
    day_length constant interval := interval '24 hours';
    onset_position constant bigint := history.positions[aether.get_history_length(history) - report.window_size + 1];
    onset_time constant timestamptz := (
        select started_at from aether.assessments where baseline = baseline_row.id and position = onset_position
    );
    period_length constant interval := greatest(test_time - onset_time, min_period);
    reference_age_days constant integer := (
        select floor(extract(epoch from onset_time - min(started_at)) / 86400)
        from aether.assessments where baseline = baseline_row.id and position = any(history.positions[:20])
    );
    lags int4range;
    earlier_positions bigint[];
    earlier_history aether.feature_history;
    comparison record;
begin
    if report.severity = 'high' or report.causes @? '$[*] ? (@.kind != "input_mix" && @.first_run_id != null)' then
        return false;
    end if;
    for lags in
        select int4range(first_lag, last_lag, '[]') from (
            values (true, 1, 1), (true, 7, 7), (true, 1, 7), (false, reference_age_days, reference_age_days),
            (false, reference_age_days / 7 * 7, reference_age_days / 7 * 7)
        ) as lag_ranges (is_for_abrupt_shift, first_lag, last_lag)
        where is_for_abrupt_shift = is_abrupt and first_lag > 0
    loop
        earlier_positions := array(
            select earlier_run.position from generate_series(lower(lags), upper(lags) - 1) as days_ago, lateral (
                select run_id from aether.runs
                where workflow = baseline_row.workflow and baseline = baseline_row.id
                    and started_at >= onset_time - days_ago * day_length
                    and started_at <= onset_time - days_ago * day_length + period_length
                order by started_at, run_id limit max_scanned_runs_per_day
            ) as run, lateral (
                select position from aether.assessments
                where workflow = baseline_row.workflow and run_id = run.run_id and position < onset_position offset 0
            ) as earlier_run
            group by earlier_run.position order by hashint8(earlier_run.position) limit max_sampled_runs
        );
        continue when cardinality(earlier_positions) = 0;
        earlier_history := aether.build_feature_history(baseline_row, earlier_positions);
        select * into comparison from aether.compare_with_earlier_runs(earlier_history, report, threshold);
        continue when comparison.remains_significant is not false;
        if comparison.is_repeated then
            return true;
        end if;
        -- A single day is a small sample, against which a real change would stay insignificant for long.
        continue when is_abrupt and lags <> '[1,7]' and not (lags = '[7,7]' and aether.is_possible_weekend(test_time));
        if aether.is_distinct_period(
            baseline_row, earlier_history, history.positions[:cardinality(history.positions) - report.window_size]
        ) then
            return true;
        end if;
    end loop;
    return false;
end $function$;

CREATE OR REPLACE FUNCTION aether.list_edge_decision_totals (
  workflow_keys bigint[],
  since         timestamp with time zone,
  whole_start   timestamp with time zone,
  whole_end     timestamp with time zone,
  until         timestamp with time zone
)
  RETURNS SETOF aether.decision_totals
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  SET enable_nestloop TO 'on'
  AS $function$
begin
    return query
    select
        workflow_key, (decided_at at time zone 'UTC')::date, null::uuid, name, chosen_action, cheapest_alternative,
        count(*), count(chosen_cost - cheapest_cost),
        coalesce(sum(chosen_cost) filter (where cheapest_cost is not null), 0),
        sum(greatest(chosen_cost - cheapest_cost, 0))
    from unnest(workflow_keys) as workflow_key,
        (values (since, whole_start), (whole_end, until)) as edges (edge_start, edge_end), lateral (
            select * from aether.decisions
            where workflow = workflow_key and decided_at >= edge_start and decided_at < edge_end offset 0
        ) as edge_decisions
    group by 1, 2, name, chosen_action, cheapest_alternative;
end $function$;

CREATE OR REPLACE FUNCTION aether.list_monitored_runs (
  p_workflow  bigint,
  run_ids     text[],
  ended_since timestamp with time zone DEFAULT '-infinity'::timestamp WITH time zone
)
  RETURNS TABLE (
    run_id       text,
    started_at   timestamp with time zone,
    ended_at     timestamp with time zone,
    environment  text,
    version      text,
    models       text[],
    is_failed    boolean,
    latency_ms   double precision,
    model_usage  jsonb,
    tool_results jsonb
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET jit TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
begin
    return query
    select monitored.* from unnest(run_ids) as requested (id), lateral (
        select
            requested.id collate "default", r.started_at, least(coalesce(r.finished_at, r.started_at), r.received_at),
            r.environment, r.workflow_version, aether.list_term_values(r.terms, 'model'), r.status = 'failed',
            r.latency_ms, r.model_usage, case when r.outcomes is not null then r.outcomes -> 'tools' else (
                -- A run that an earlier release stored has no outcomes.
                select jsonb_agg(tool_totals) from (
                    select call #>> '{names,0}' as name, count(*) as calls,
                        count(*) filter (where call ->> 'status' = 'failed') as errors
                    from jsonb_array_elements(r.calls) as call
                    where (call -> 'names') ?| aether.list_term_values(r.terms, 'tool')
                        and coalesce(call ->> 'status', 'failed') = 'failed'
                    group by 1
                ) as tool_totals
            ) end
        from aether.runs as r inner join aether.assessments as a using (workflow, run_id)
        where r.workflow = p_workflow and r.run_id = requested.id and a.position is not null
            and least(coalesce(r.finished_at, r.started_at), r.received_at) >= ended_since
        offset 0
    ) as monitored;
end $function$;

CREATE OR REPLACE FUNCTION aether.list_range_rollups (
  p_workflow bigint,
  since      timestamp with time zone,
  until      timestamp with time zone,
  p_grain    text,
  time_zone  text
)
  RETURNS SETOF aether.rollups
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
begin
    return query
    with pieces as materialized (select * from aether.split_time_range(p_workflow, since, until, p_grain, time_zone))
    select piece_rollup.* from pieces, lateral (
        select * from aether.rollups where workflow = p_workflow and grain = piece_grain and period = piece_start
        offset 0
    ) as piece_rollup
    union all
    select
        p_workflow, p_grain, min(started_at), environment, count(*),
        count(*) filter (where status = 'success'), count(*) filter (where status = 'failed'),
        count(*) filter (where severity in ('medium', 'high', 'critical')),
        count(*) filter (where guardrail_verdict = 'warn'), count(*) filter (where guardrail_verdict = 'block'),
        count(*) filter (where simulated), sum(step_count), count(latency_ms), coalesce(sum(latency_ms), 0),
        count(tokens), coalesce(sum(tokens), 0), count(cost_usd), coalesce(sum(cost_usd), 0),
        count(*) filter (where guardrail_stopped and guardrail_verdict <> 'pass')
    from pieces, lateral (
        select * from aether.assessed_runs
        where workflow = p_workflow and started_at >= piece_start and started_at < piece_end offset 0
    ) as piece_runs
    where piece_grain is null
    group by date_trunc(p_grain, started_at, time_zone), environment;
end $function$;

CREATE OR REPLACE FUNCTION aether.remove_common_words (
  p_workflow bigint,
  terms      tsquery
)
  RETURNS tsquery
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    sample_bytes constant integer := 200000;
    max_sample_size constant integer := 200;
    min_common_share constant float8 := 0.1;
    sample_percent constant real := 100.0 * sample_bytes / greatest(pg_relation_size('aether.runs'), sample_bytes);
    words constant tsquery[] := array(
        select word[1]::tsquery from regexp_matches(terms::text, $r$' [^']+':\*$r$, 'g') as word
    );
    common_words tsquery[];
    common_word tsquery;
begin
    if cardinality(words) < 2 then
        return terms;
    end if;
    common_words := array(
        select word from unnest(words) as word, (
            select runs.terms from aether.runs tablesample system (sample_percent) limit max_sample_size
        ) as sampled_runs
        group by word having avg((sampled_runs.terms @@ word)::integer) > min_common_share
    );
    if cardinality(common_words) < cardinality(words) then
        foreach common_word in array common_words loop
            terms := ts_rewrite(terms, common_word, aether.build_term_query('workflow', p_workflow::text));
        end loop;
    end if;
    return terms;
end $function$;

CREATE OR REPLACE FUNCTION aether.remove_runs_from_alerts (
  p_workflow bigint,
  run_ids    text[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    affected aether.alerts;
    is_onset_deleted boolean;
begin
    for affected in
        select * from aether.alerts
        where workflow = p_workflow and (
            -- Each subquery is hashed once. An array operator would compare every run with every alert.
            onset_run_id in (select unnest(run_ids)) or detected_run_id in (select unnest(run_ids))
            or exists (
                select from jsonb_array_elements(causes) as cause
                where (cause ->> 'first_run_id' in (select unnest(run_ids))) is true
            )
            or id in (select alert from aether.alert_runs where workflow = p_workflow and run_id = any(run_ids))
        )
        for no key update
    loop
        is_onset_deleted := coalesce(affected.onset_run_id = any(run_ids), false);
        if is_onset_deleted then
            affected.onset_run_id := null;
        end if;
        if affected.type = 'shift' then
            affected.causes := aether.remove_runs_from_causes(affected.causes, affected.cause_labels, run_ids);
            if affected.changes #>> '{0,error_text}' is not null then
                affected.changes := affected.changes #- '{0,error_text}';
                affected.shift_description := aether.describe_degradation(affected.changes);
            end if;
            affected.summary := aether.format_shift_summary(
                affected.compared_with, affected.onset_run_id, affected.shift_description, affected.causes,
                affected.severity
            );
        elsif affected.type = 'run' and is_onset_deleted then
            affected.summary := format('Runs were flagged for %s.', replace(affected.signal_kind, '_', ' '));
        end if;
        update aether.alerts set
            causes = affected.causes, summary = affected.summary, onset_run_id = affected.onset_run_id,
            changes = affected.changes, shift_description = affected.shift_description,
            detected_run_id = case when detected_run_id <> all(run_ids) then detected_run_id end
        where workflow = p_workflow and id = affected.id;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.search_term_index (
  p_workflow  bigint,
  criteria    aether.run_filter,
  max_results integer,
  max_scanned integer
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    -- The workflow is a term too. A predicate on its column would let the planner choose a B-tree index instead.
    term_query constant tsquery := aether.remove_common_words(p_workflow, criteria.terms)
        && aether.build_term_query('workflow', p_workflow::text);
begin
    return (
        with term_matches as materialized (
            select started_at, run_id from aether.runs where terms @@ term_query and (terms @@ criteria.terms) is true
            limit max_scanned + 1
        )
        select array(
            select run_id from (
                select * from term_matches
                where started_at >= criteria.since and (started_at, run_id) < (criteria.until, criteria.until_run_id)
                order by started_at desc, run_id desc offset 0
            ) as candidate
            where coalesce(criteria.severities, criteria.verdicts) is null or (
                select (criteria.severities is null or severity = any(criteria.severities))
                    and (criteria.verdicts is null or guardrail_verdict = any(criteria.verdicts))
                from aether.assessments where workflow = p_workflow and run_id = candidate.run_id
            )
            limit max_results
        )
        where (select count(*) from term_matches) <= max_scanned
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.search_term_index_by_day (
  p_workflow  bigint,
  criteria    aether.run_filter,
  max_results integer
)
  RETURNS text[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET "TimeZone" TO 'UTC'
  SET enable_seqscan TO 'off'
  AS $function$
declare
    term_query constant tsquery := criteria.terms && aether.build_term_query('workflow', p_workflow::text);
    day_start timestamptz := criteria.until + interval '1 microsecond';
    max_day_matches constant integer := 2 * max_results;
    day_ids text[];
    day_match_count integer;
    run_ids text[] := array[]::text[];
begin
    while cardinality(run_ids) < max_results loop
        select date_trunc('day', max(started_at)) into day_start from aether.runs
        where workflow = p_workflow and started_at >= criteria.since and started_at < day_start;
        exit when day_start is null;
        select count(*), array_agg(run_id order by started_at desc, run_id desc) filter (
            where started_at >= criteria.since and (started_at, run_id) < (criteria.until, criteria.until_run_id)
        ) into day_match_count, day_ids
        from (
            select started_at, run_id from aether.runs
            where terms @@ term_query and array[(started_at at time zone 'UTC')::date] && array[day_start::date]
            limit max_day_matches
        ) as day_matches;
        if day_match_count = max_day_matches then
            criteria := aether.apply_upper_bound(criteria, day_start + interval '24 hours', '');
            return run_ids || aether.scan_recent_runs(p_workflow, criteria, max_results - cardinality(run_ids), null);
        end if;
        run_ids := run_ids || day_ids;
    end loop;
    return run_ids[:max_results];
end $function$;

CREATE OR REPLACE FUNCTION aether.select_calls_by_name (
  subjects aether.subject[],
  names    text[]
)
  RETURNS TABLE (
    subject_index  bigint,
    call_index     integer,
    name           text,
    step_id        text,
    status         text,
    arguments      jsonb,
    arguments_path text
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
#variable_conflict use_column
declare
    name_set constant jsonb := jsonb_object(names, names); -- jsonb keys use binary search; arrays use a linear scan
begin
    return query
    select subject_index, call_index, name, call ->> 'step', call ->> 'status', call -> 'args', call ->> 'at'
    from (
        -- A call has at most three names, and most have one.
        select *, unnest(case
            when jsonb_array_length(call_names) = 1 then array[call_names ->> 0]
            else array[call_names ->> 0, call_names ->> 1, call_names ->> 2]
        end) as name
        from (
            select *, call -> 'names' as call_names from (
                select subject_index, jsonb_array_elements(calls) as call,
                    generate_series(1, jsonb_array_length(calls)) as call_index
                from (
                    select (unnest(subjects)).calls, generate_subscripts(subjects, 1)::bigint as subject_index
                ) as subject_rows
            ) as listed_calls
            offset 0
        ) as subject_calls
    ) as named_calls
    where name_set ? name;
end $function$;

CREATE OR REPLACE FUNCTION aether.serialize_scores (
  p_workflow bigint,
  attempt_id text
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET jit TO 'off'
  AS $function$
begin
    -- The view is several times slower than the table, and differs from it only for a run with feedback.
    if exists (select from aether.feedback where workflow = p_workflow and run_id = attempt_id) then
        return (
            select coalesce(json_object_agg(name, coalesce(to_json(label), to_json(value)) order by name), '{}')
            from public.aether_scores where workflow_key = p_workflow and run_id = attempt_id
        );
    end if;
    return (
        select coalesce(json_object_agg(name, coalesce(to_json(label), to_json(value)) order by name), '{}')
        from aether.scores where workflow = p_workflow and run_id = attempt_id
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.split_time_range (
  p_workflow bigint,
  since      timestamp with time zone,
  until      timestamp with time zone,
  max_grain  text,
  time_zone  text
)
  RETURNS TABLE (
    piece_grain text,
    piece_start timestamp with time zone,
    piece_end   timestamp with time zone
  )
  LANGUAGE plpgsql
  STABLE
  ROWS 100
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
begin
    return query
    with days as materialized (
        select period, max_grain = 'day' and period >= since and period + interval '24 hours' <= until
            and date_trunc('day', period, time_zone)
                = date_trunc('day', period + interval '23:59:59.999999', time_zone) as is_whole
        from aether.rollups
        where workflow = p_workflow and grain = 'day' and period > since - interval '24 hours' and period < until
        group by period
    )
    select 'day', period, period + interval '24 hours' from days where is_whole
    union all
    select
        case when hour_start >= since and hour_start + interval '1 hour' <= until
            and date_trunc('day', hour_start, time_zone)
                = date_trunc('day', hour_start + interval '00:59:59.999999', time_zone) then 'hour'
        end,
        greatest(hour_start, since), least(hour_start + interval '1 hour', until)
    from days, lateral (
        select distinct hourly.period from aether.rollups as hourly
        where workflow = p_workflow and grain = 'hour' and hourly.period >= days.period
            and hourly.period > since - interval '1 hour'
            and hourly.period < least(days.period + interval '24 hours', until)
    ) as day_hours (hour_start)
    where not is_whole;
end $function$;

CREATE OR REPLACE FUNCTION aether.sum_range_usage (
  p_workflow bigint,
  args       jsonb
)
  RETURNS TABLE (
    key                 text,
    calls               numeric,
    unpriced_calls      numeric,
    input_tokens        numeric,
    output_tokens       numeric,
    cached_input_tokens numeric,
    cost_usd            numeric
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
#variable_conflict use_column
declare
    is_by_model constant boolean := args ->> 'by' = 'model';
    is_by_user constant boolean := args ->> 'by' = 'user';
    v_environment constant text := args ->> 'environment';
    time_zone constant text := aether.get_period_zone(args, args ->> 'by');
    -- Pieces that start earlier are read from daily_usage and runs.
    rollups_start constant timestamptz :=
        case when is_by_user then 'infinity' else aether.get_backfill_start(p_workflow) end;
begin
    return query
    with pieces as materialized (
        select *, (piece_start at time zone time_zone)::date::text as local_day, case
            when piece_grain is not null and piece_start >= rollups_start then 'usage_rollups'
            when piece_grain = 'day' then 'daily_usage'
            else 'runs'
        end as source
        from aether.split_time_range(
            p_workflow, aether.get_range_start(args), aether.get_range_end(args), 'day', time_zone
        )
    )
    select
        nullif(case when is_by_model then model when is_by_user then user_id else local_day end, ''),
        sum(calls), sum(unpriced_calls), sum(input_tokens), sum(output_tokens), sum(cached_input_tokens),
        -- The cast rounds to 15 digits, so that the order of rows does not change a group's rank between two pages.
        case when sum(calls) > sum(unpriced_calls) then sum(cost_usd)::numeric end
    from (
        select local_day, null as user_id, total.* from pieces, lateral (
            select environment, model, calls, unpriced_calls, input_tokens, output_tokens, cached_input_tokens, cost_usd
            from aether.usage_rollups where workflow = p_workflow and grain = piece_grain and period = piece_start
            offset 0
        ) as total
        where source = 'usage_rollups'
        union all
        select local_day, total.* from pieces, lateral (
            select
                user_id, environment, model, calls, unpriced_calls, input_tokens, output_tokens, cached_input_tokens,
                cost_usd
            from aether.daily_usage where workflow = p_workflow and day = (piece_start at time zone 'UTC')::date
            offset 0
        ) as total
        where source = 'daily_usage'
        union all
        select (started_at at time zone time_zone)::date::text, user_id, environment, total.* from pieces, lateral (
            select started_at, user_id, environment, model_usage from aether.assessed_runs
            where workflow = p_workflow and started_at >= piece_start and started_at < piece_end offset 0
        ) as piece_runs, jsonb_populate_recordset(null::aether.model_usage, model_usage) as total
        where source = 'runs'
    ) as usage_rows
    where calls > 0 and (v_environment is null or environment = v_environment)
    group by 1;
end $function$;

CREATE OR REPLACE FUNCTION aether.summarize_trials (
  p_workflow       bigint,
  trials           aether.compared_trial[],
  options          jsonb,
  required_metrics text[]
)
  RETURNS SETOF aether.metric_summary
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  SET enable_nestloop TO 'off'
  SET enable_sort TO 'off'
  SET jit TO 'off'
  AS $function$
    with thresholds (min_indicator_count, max_indicator_rows, min_coverage_ratio, min_coverage_z, min_sample_size)
        as not materialized (values (5, 200, 0.9, 2, 10)),
    clustered as materialized (
        select (trial).*, cluster_id, is_paired,
            1::float8 / count(*) over (partition by (trial).is_b, cluster_id) as weight
        from aether.assign_clusters(trials)
    ),
    totals as materialized (
        select count(*) filter (where not is_b and is_success) as successes_a,
            count(*) filter (where is_b and is_success) as successes_b, bool_or(is_paired) as is_paired
        from clustered
    ),
    score_values as materialized (
        select is_b, cluster_id, is_success, key as name, jsonb_typeof(value) = 'null' as is_error,
            case jsonb_typeof(value)
                when 'number' then value::float8 when 'boolean' then value::boolean::integer
            end as number,
            case when jsonb_typeof(value) = 'string' then value #>> '{}' end as label
        from clustered, jsonb_each(scores)
    ),
    label_directions as materialized (
        select name, label, aether.get_label_direction(p_workflow, name, label) as label_direction
        from (select distinct name, label from score_values where label is not null) as labels
    ),
    -- The scores that have a numeric value. A label has one if some label of its score is good or bad.
    numeric_scores as materialized (
        select name, bool_and(number in (0, 1)) is not false as is_binary, case
            when options -> 'lower_is_better' ? name then -1
            else coalesce(nullif(aether.get_score_direction(p_workflow, name), 0), max(abs(label_direction)), 0)
        end as direction
        from score_values left join label_directions using (name, label)
        group by name having count(number) > 0 or bool_or(label_direction <> 0) or bool_and(is_error)
            or bool_or(is_error) and 'score: ' || name = any(required_metrics)
    ),
    samples (is_b, cluster_id, "group", metric, direction, x) as (
        select is_b, cluster_id, 'outcome', outcome_metric.* from clustered, lateral (
            values
            ('success_rate', 1, is_success::integer::float8), ('steps', -1, step_count),
            ('latency_ms', -1, latency_ms), ('tokens', -1, tokens), ('cost_usd', -1, cost_usd)
        ) as outcome_metric
        union all
        -- A label that is neither good nor bad is half-way between them.
        select is_b, cluster_id, 'outcome', 'score: ' || name, direction,
            coalesce(number, (1 + direction * label_direction) / 2.0)
        from score_values inner join numeric_scores using (name) left join label_directions using (name, label)
        union all
        select is_b, cluster_id, 'outcome', 'score: ' || name, direction, (1 - direction) / 2
        from clustered, numeric_scores
        where options @> '{"is_experiment": true}' and not is_success and is_binary and direction <> 0
            and not coalesce(scores ? name, false)
        union all
        select is_b, cluster_id, 'behaviour', key, 0, value::float8 from clustered, jsonb_each(measures)
        where strpos(key, E'\t') = 0
    ),
    cluster_means as materialized (
        select "group", metric, direction, bool_and(x in (0, 1)) as is_binary,
            avg(x) filter (where not is_b) as a, avg(x) filter (where is_b) as b,
            count(*) filter (where not is_b) as runs_a, count(*) filter (where is_b) as runs_b
        -- Rounded, because squaring a very small number raises an underflow error.
        from (select is_b, cluster_id, "group", metric, direction, round(x * 1e15) / 1e15 as x from samples) as rounded
        where x is not null group by "group", metric, direction, cluster_id
    ),
    -- A sparse score, such as people's feedback, stays unpaired if few cases have it in both variants.
    metric_pairing as (
        select "group", metric, avg(b) as overall_mean_b,
            (select is_paired from totals) and 2 * count(a + b) >= greatest(least(count(a), count(b)), 1) as is_paired
        from cluster_means group by "group", metric
    ),
    numeric_summaries as (
        select "group", metric, direction,
            bool_and(is_binary) and (metric = 'success_rate' or metric ^@ 'score: ') as is_share,
            sum(runs_a)::bigint as runs_a, sum(runs_b)::bigint as runs_b, count(a) as n_a, count(b) as n_b,
            avg(a) as mean_a, avg(b) as mean_b, var_samp(a) as variance_a, var_samp(b) as variance_b,
            case when is_paired then coalesce(covar_samp(a, b), 0) end as covariance, overall_mean_b
        from cluster_means inner join metric_pairing using ("group", metric)
        where not is_paired or a + b is not null group by "group", metric, direction, is_paired, overall_mean_b
    ),
    score_counts as (
        select 'score: ' || name as metric,
            count(*) filter (where not is_b and not is_error) as scored_a,
            count(*) filter (where is_b and not is_error) as scored_b,
            count(*) filter (where not is_b and is_success and not is_error)::float8 as covered_a,
            count(*) filter (where is_b and is_success and not is_error)::float8 as covered_b,
            greatest(avg(is_error::integer) filter (where is_b), avg(is_error::integer) filter (where not is_b))
                as error_share
        from score_values inner join numeric_scores using (name) group by name
    ),
    -- A score is missing if its scorer often failed, if only a has enough of it for a test, or if significantly fewer
    -- of b's successful runs have it. The scores that remain may be those of the easy cases.
    missing_scores (metric) as materialized (
        select metric from score_counts, totals, thresholds,
            cast(covered_a / nullif(successes_a, 0) as float8) as coverage_a,
            cast(covered_b / nullif(successes_b, 0) as float8) as coverage_b,
            cast((covered_a + covered_b) / nullif(successes_a + successes_b, 0) as float8) as pooled
        where error_share > 1 - min_coverage_ratio
            or scored_a >= min_sample_size and scored_b < min_sample_size and coverage_b < coverage_a
            or coverage_b = 0 and coverage_a = 1
            or coverage_b < min_coverage_ratio * coverage_a and coverage_a - coverage_b > min_coverage_z
                * sqrt(pooled * (1 - pooled) * (1.0 / nullif(successes_a, 0) + 1.0 / nullif(successes_b, 0)))
    ),
    -- Binary indicators: a fact in the population of all runs, or a label in that of the runs with that score.
    label_weights as materialized (
        select is_b, cluster_id, name, label, 1::float8 / count(*) over (partition by is_b, cluster_id, name) as weight
        from score_values where not is_error
    ),
    indicator_sums as (
        select indicator, population, count(*) as cluster_count, sum(a) as sum_a, sum(b) as sum_b,
            sum(a * a) as squares_a, sum(b * b) as squares_b, sum(a * b) as products
        from (
            select indicator, population, coalesce(sum(weight) filter (where not is_b), 0) as a,
                coalesce(sum(weight) filter (where is_b), 0) as b
            from (
                select fact collate "C", '', is_b, cluster_id, weight from clustered, unnest(facts) as fact
                where split_part(fact, E'\t', 1)
                    in ('tool', 'action', 'function', 'decision', 'tool_failure', 'tool_transition')
                union all
                select format('score: %s = %s', name, label), name, is_b, cluster_id, weight
                from label_weights where label is not null
            ) as occurrences (indicator, population, is_b, cluster_id, weight)
            group by indicator, population, cluster_id
        ) as cluster_shares
        group by indicator, population
    ),
    population_sizes as (
        select population, count(*) filter (where not is_b) as runs_a, count(*) filter (where is_b) as runs_b,
            count(distinct cluster_id) filter (where not is_b) as n_a,
            count(distinct cluster_id) filter (where is_b) as n_b,
            (select is_paired from totals) and 2 * count(distinct cluster_id) = count(distinct (is_b, cluster_id))
                as is_paired
        from (select '', is_b, cluster_id from clustered union all select name, is_b, cluster_id from label_weights)
            as members (population, is_b, cluster_id)
        group by population
    ),
    -- One call is often recorded as an action, a function and a tool. Only the tool's row is kept.
    indicators as (
        select distinct on (substring(metric from ': (.*)'), sum_a, sum_b) indicator_sums.*, metric
        from indicator_sums, thresholds, cast(case when population <> '' then indicator else replace(
            regexp_replace(indicator, E'\t+', ': '), E'\t',
            case when indicator ^@ 'decision' then ' = ' else ' → ' end
        ) end as text) as metric
        where sum_a + sum_b >= min_indicator_count
        order by substring(metric from ': (.*)'), sum_a, sum_b, metric desc
    )
    select numeric_summaries.*, metric in (select metric from missing_scores) from numeric_summaries
    union all
    select 'outcome', metric, 1, false, 0, 0, 0, 0, null, null, null, null, null, null, true
    from (
        select unnest(required_metrics) union select metric from missing_scores
        except select metric from numeric_summaries
    ) as absent (metric)
    union all (
        select 'behaviour', metric, 0, true, runs_a, runs_b, n_a, n_b, sum_a / nullif(n_a, 0), sum_b / nullif(n_b, 0),
            case when n_a > 1 then (squares_a - sum_a ^ 2 / n_a) / (n_a - 1) end,
            case when n_b > 1 then (squares_b - sum_b ^ 2 / n_b) / (n_b - 1) end,
            case when is_paired and n_a > 1 then (products - sum_a * sum_b / n_a) / (n_a - 1) end, null, false
        from indicators inner join population_sizes using (population)
        where sum_a + sum_b < n_a + n_b - 1e-6
        order by sum_a + sum_b desc, metric limit (select max_indicator_rows from thresholds)
    );
$function$;

CREATE OR REPLACE FUNCTION aether.update_minute_rollups (
  p_workflow bigint,
  run_ids    text[],
  sign       integer
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET jit TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    cutoff constant timestamptz := aether.get_minute_rollup_cutoff();
    v_counted_since constant timestamptz := aether.get_backfill_start(p_workflow);
    emptied_minutes timestamptz[];
begin
    with batch as materialized (
        select run.*, date_bin('1 minute', ended_at, 'epoch') as minute,
            hashtextextended(row(environment, version, models)::text, 0) as series
        from aether.list_monitored_runs(p_workflow, run_ids, cutoff) as run
        where started_at >= v_counted_since
    ),
    -- One union and one grouping, because joins of these CTEs would be planned as nested loops.
    entries as (
        select minute, series, 'run' as kind, null as name, null::integer as bound, sign * count(*) as amount,
            sign * count(*) filter (where is_failed) as error_count, environment, version, to_jsonb(models) as models
        from batch group by minute, series, environment, version, batch.models
        union all
        select minute, series, 'tool', name, null, sign * sum(calls), sign * sum(errors), null, null, null
        from batch, jsonb_to_recordset(tool_results) as (name text, calls integer, errors integer)
        group by minute, series, name
        union all
        select minute, series, 'cost', model, null, sign * sum(round(cost_usd, 12)), null, null, null, null
        from batch, jsonb_to_recordset(model_usage) as (model text, cost_usd numeric)
        group by minute, series, model
        union all
        select minute, series, 'latency', null, bound,
            sign * sum(count(*)) over (partition by minute, series order by bound), null, null, null, null
        from batch, aether.round_latency_up(latency_ms) as bound
        where bound is not null group by minute, series, bound
    ),
    upserted as (
        insert into aether.minute_rollups as total
        select
            p_workflow, minute, series,
            sum(amount) filter (where kind = 'run'), sum(error_count) filter (where kind = 'run'),
            coalesce(sum(amount) filter (where kind = 'tool'), 0),
            coalesce(sum(error_count) filter (where kind = 'tool'), 0),
            min(environment), min(version), aether.to_text_array(jsonb_agg(models) filter (where kind = 'run') -> 0),
            coalesce(jsonb_object_agg(name, trim_scale(amount)) filter (where kind = 'cost'), '{}'),
            coalesce(jsonb_object_agg(name, amount) filter (where kind = 'tool'), '{}'),
            coalesce(jsonb_object_agg(name, error_count) filter (where kind = 'tool' and error_count <> 0), '{}'),
            row(
                array_agg(bound order by bound) filter (where kind = 'latency'),
                array_agg(amount::integer order by bound) filter (where kind = 'latency')
            )::aether.latency_histogram
        from entries group by minute, series
        on conflict (workflow, minute, series) do update set
            runs = total.runs + excluded.runs,
            failures = total.failures + excluded.failures,
            tool_calls = total.tool_calls + excluded.tool_calls,
            tool_errors = total.tool_errors + excluded.tool_errors,
            cost_by_model = aether.add_totals(total.cost_by_model, excluded.cost_by_model),
            calls_by_tool = aether.add_totals(total.calls_by_tool, excluded.calls_by_tool),
            errors_by_tool = aether.add_totals(total.errors_by_tool, excluded.errors_by_tool),
            latencies = aether.add_histograms(total.latencies, excluded.latencies)
        returning minute, runs
    )
    select array_agg(minute) into emptied_minutes from upserted where runs <= 0;
    if emptied_minutes is not null then
        delete from aether.minute_rollups where workflow = p_workflow and minute = any(emptied_minutes) and runs <= 0;
    end if;

    -- A score may arrive before its run, and late spans may change a run's models.
    insert into aether.stale_scores (workflow, run_id)
    select p_workflow, id from unnest(run_ids) as id
    where sign = 1 and coalesce(
        (select true from aether.scores where workflow = p_workflow and run_id = id limit 1),
        (select true from aether.feedback where workflow = p_workflow and run_id = id limit 1)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.update_rollups (
  p_workflow bigint,
  run_ids    text[],
  sign       integer
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
begin
    with batch as materialized (
        select assessed_run.* from unnest(run_ids) as id, lateral (
            select * from aether.assessed_runs where workflow = p_workflow and run_id = id offset 0
        ) as assessed_run
    ),
    upserted_rollups as (
        insert into aether.rollups as total
        select
            p_workflow, grain, date_trunc(grain, started_at, 'UTC'), environment,
            sign * count(*),
            sign * count(*) filter (where status = 'success'),
            sign * count(*) filter (where status = 'failed'),
            sign * count(*) filter (where severity in ('medium', 'high', 'critical')),
            sign * count(*) filter (where guardrail_verdict = 'warn'),
            sign * count(*) filter (where guardrail_verdict = 'block'),
            sign * count(*) filter (where simulated),
            sign * sum(step_count),
            sign * count(latency_ms), sign * coalesce(sum(latency_ms), 0),
            sign * count(tokens), sign * coalesce(sum(tokens), 0),
            sign * count(cost_usd), sign * coalesce(sum(cost_usd), 0),
            sign * count(*) filter (where guardrail_stopped and guardrail_verdict <> 'pass')
        from batch, unnest(array['hour', 'day']) as grain
        group by 2, 3, 4
        on conflict (workflow, grain, period, environment) do update set
            runs = total.runs + excluded.runs,
            successes = total.successes + excluded.successes,
            failures = total.failures + excluded.failures,
            flagged = total.flagged + excluded.flagged,
            warned = total.warned + excluded.warned,
            stopped = total.stopped + excluded.stopped,
            blocked = total.blocked + excluded.blocked,
            simulated = total.simulated + excluded.simulated,
            steps = total.steps + excluded.steps,
            runs_with_latency = total.runs_with_latency + excluded.runs_with_latency,
            latency_ms = total.latency_ms + excluded.latency_ms,
            runs_with_tokens = total.runs_with_tokens + excluded.runs_with_tokens,
            tokens = total.tokens + excluded.tokens,
            priced_runs = total.priced_runs + excluded.priced_runs,
            cost_usd = total.cost_usd + excluded.cost_usd
    )
    insert into aether.daily_usage as total
    select
        p_workflow, (started_at at time zone 'UTC')::date, environment, model_totals.model, coalesce(user_id, ''),
        sign * sum(model_totals.calls), sign * sum(model_totals.unpriced_calls), sign * sum(model_totals.input_tokens),
        sign * sum(model_totals.output_tokens), sign * sum(model_totals.cached_input_tokens),
        sign * sum(model_totals.cost_usd)
    from batch, jsonb_populate_recordset(null::aether.model_usage, model_usage) as model_totals
    group by 2, 3, 4, 5
    on conflict (workflow, day, environment, model, user_id) do update set
        calls = total.calls + excluded.calls,
        unpriced_calls = total.unpriced_calls + excluded.unpriced_calls,
        input_tokens = total.input_tokens + excluded.input_tokens,
        output_tokens = total.output_tokens + excluded.output_tokens,
        cached_input_tokens = total.cached_input_tokens + excluded.cached_input_tokens,
        cost_usd = total.cost_usd + excluded.cost_usd;
    perform aether.update_usage_rollups(p_workflow, run_ids, sign);
    perform aether.update_minute_rollups(p_workflow, run_ids, sign);
end $function$;

CREATE OR REPLACE FUNCTION aether.update_score_rollups()
  RETURNS TRIGGER
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    sign constant integer := case tg_op when 'INSERT' then 1 else -1 end;
begin
    insert into aether.score_rollups as existing
    select
        workflow, minute, hashtextextended(row(label, environment, version, models)::text, 0), sign * count(*), name,
        sign * sum(aether.clamp_score(value)), label, environment, version, models
    from changed_scores group by workflow, name, minute, label, environment, version, models
    on conflict (workflow, name, minute, series) do update
    set score_count = existing.score_count + excluded.score_count, total = existing.total + excluded.total;
    insert into aether.score_periods as existing
    select
        workflow, date_bin('15 minutes', minute, 'epoch'), hashtextextended(row(label, environment)::text, 0),
        sign * count(*), name, sign * sum(aether.clamp_score(value)), label, environment
    from changed_scores group by workflow, name, 2, label, environment
    on conflict (workflow, name, period, series) do update
    set score_count = existing.score_count + excluded.score_count, total = existing.total + excluded.total;
    if sign = -1 then
        delete from aether.score_periods as total
        using (select distinct workflow, name, date_bin('15 minutes', minute, 'epoch') from changed_scores) as changed
        where (total.workflow, total.name, total.period) = (changed.workflow, changed.name, changed.date_bin)
            and total.score_count <= 0;
        delete from aether.score_rollups as total
        using (select distinct workflow, name, minute from changed_scores) as changed
        where (total.workflow, total.name, total.minute) = (changed.workflow, changed.name, changed.minute)
            and total.score_count <= 0;
    end if;
    return null;
end $function$;

CREATE OR REPLACE FUNCTION aether.update_usage_rollups (
  p_workflow bigint,
  run_ids    text[],
  sign       integer
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    counted_since constant timestamptz := aether.get_backfill_start(p_workflow);
begin
    with hourly_usage as (
        select
            date_trunc('hour', started_at, 'UTC') as hour_start, environment, model, sum(calls) as calls,
            sum(unpriced_calls) as unpriced_calls, sum(input_tokens) as input_tokens,
            sum(output_tokens) as output_tokens, sum(cached_input_tokens) as cached_input_tokens,
            sum(cost_usd) as cost_usd
        from unnest(run_ids) as id, lateral (
            select started_at, environment, model_usage from aether.assessed_runs
            where workflow = p_workflow and run_id = id offset 0
        ) as assessed_run, jsonb_populate_recordset(null::aether.model_usage, model_usage)
        where started_at >= counted_since group by 1, 2, 3
    )
    insert into aether.usage_rollups as total
    select
        p_workflow, grain, date_trunc(grain, hour_start, 'UTC'), environment, model, sign * sum(calls),
        sign * sum(unpriced_calls), sign * sum(input_tokens), sign * sum(output_tokens),
        sign * sum(cached_input_tokens), sign * sum(cost_usd)
    from hourly_usage, unnest(array['hour', 'day']) as grain
    group by 2, 3, 4, 5
    on conflict (workflow, grain, period, environment, model) do update set
        calls = total.calls + excluded.calls,
        unpriced_calls = total.unpriced_calls + excluded.unpriced_calls,
        input_tokens = total.input_tokens + excluded.input_tokens,
        output_tokens = total.output_tokens + excluded.output_tokens,
        cached_input_tokens = total.cached_input_tokens + excluded.cached_input_tokens,
        cost_usd = total.cost_usd + excluded.cost_usd;
end $function$;

CREATE OR REPLACE VIEW "aether"."assessed_runs" WITH (security_invoker=true) AS  SELECT r.workflow,
    r.started_at,
    r.environment,
    r.status,
    r.simulated,
    r.step_count,
    r.latency_ms,
    r.cost_usd,
    r.user_id,
    r.model_usage,
    a.severity,
    a.guardrail_verdict,
    a.guardrail_stopped,
    (r.input_tokens + r.output_tokens) AS tokens,
    r.run_id
   FROM (aether.runs r
     CROSS JOIN LATERAL ( SELECT assessment.workflow,
            assessment.baseline,
            assessment."position",
            assessment.started_at,
            assessment.assessed_at,
            assessment.risk_score,
            assessment.baseline_run_count,
            assessment.lag,
            assessment.run_id,
            assessment.severity,
            assessment.signal_kinds,
            assessment.guardrail_verdict,
            assessment.signals,
            assessment.explanations,
            assessment.guardrail_result,
            assessment.error,
            assessment.guardrail_stopped
           FROM aether.assessments assessment
          WHERE ((assessment.workflow = r.workflow) AND (assessment.run_id = r.run_id))
         OFFSET 0) a)
  WHERE (a."position" IS NOT NULL);

CREATE OR REPLACE VIEW "aether"."named_runs" WITH (security_invoker=true) AS  SELECT all_runs.has_names,
    all_runs.tenant_id,
    all_runs.workflow_id,
    all_runs.workflow,
    all_runs.baseline,
    all_runs.started_at,
    all_runs.finished_at,
    all_runs.received_at,
    all_runs.latency_ms,
    all_runs.input_tokens,
    all_runs.output_tokens,
    all_runs.cost_usd,
    all_runs.step_count,
    all_runs.payload_bytes,
    all_runs.incomplete,
    all_runs.simulated,
    all_runs.run_id,
    all_runs.environment,
    all_runs.status,
    all_runs.agent_name,
    all_runs.workflow_version,
    all_runs.session_id,
    all_runs.user_id,
    all_runs.tags,
    all_runs.observations_before_guardrails,
    all_runs.max_observations,
    all_runs.sliding_window_days,
    all_runs.inline_policy,
    all_runs.facts,
    all_runs.fact_steps,
    all_runs.measures,
    all_runs.calls,
    all_runs.model_usage,
    all_runs.step_costs,
    all_runs.terms,
    all_runs.body,
    all_runs.marker,
    all_runs.block_ids,
    all_runs.slice_starts,
    all_runs.slice_ends,
    all_runs.outcomes,
    all_runs.provenance,
    all_runs.archive_frame,
    all_runs.step_fields,
    all_runs.tenant_name,
    all_runs.workflow_name
   FROM ( SELECT true AS has_names,
            r.tenant_name AS tenant_id,
            r.workflow_name AS workflow_id,
            r.workflow,
            r.baseline,
            r.started_at,
            r.finished_at,
            r.received_at,
            r.latency_ms,
            r.input_tokens,
            r.output_tokens,
            r.cost_usd,
            r.step_count,
            r.payload_bytes,
            r.incomplete,
            r.simulated,
            r.run_id,
            r.environment,
            r.status,
            r.agent_name,
            r.workflow_version,
            r.session_id,
            r.user_id,
            r.tags,
            r.observations_before_guardrails,
            r.max_observations,
            r.sliding_window_days,
            r.inline_policy,
            r.facts,
            r.fact_steps,
            r.measures,
            r.calls,
            r.model_usage,
            r.step_costs,
            r.terms,
            r.body,
            r.marker,
            r.block_ids,
            r.slice_starts,
            r.slice_ends,
            r.outcomes,
            r.provenance,
            r.archive_frame,
            r.step_fields,
            r.tenant_name,
            r.workflow_name
           FROM aether.runs r
        UNION ALL
         SELECT false AS has_names,
            (( SELECT jsonb_object_agg(w.id, w.tenant_id) AS jsonb_object_agg
                   FROM aether.workflows w) ->> (r.workflow)::text) AS tenant_id,
            (( SELECT jsonb_object_agg(w.id, w.workflow_id) AS jsonb_object_agg
                   FROM aether.workflows w) ->> (r.workflow)::text) AS workflow_id,
            r.workflow,
            r.baseline,
            r.started_at,
            r.finished_at,
            r.received_at,
            r.latency_ms,
            r.input_tokens,
            r.output_tokens,
            r.cost_usd,
            r.step_count,
            r.payload_bytes,
            r.incomplete,
            r.simulated,
            r.run_id,
            r.environment,
            r.status,
            r.agent_name,
            r.workflow_version,
            r.session_id,
            r.user_id,
            r.tags,
            r.observations_before_guardrails,
            r.max_observations,
            r.sliding_window_days,
            r.inline_policy,
            r.facts,
            r.fact_steps,
            r.measures,
            r.calls,
            r.model_usage,
            r.step_costs,
            r.terms,
            r.body,
            r.marker,
            r.block_ids,
            r.slice_starts,
            r.slice_ends,
            r.outcomes,
            r.provenance,
            r.archive_frame,
            r.step_fields,
            r.tenant_name,
            r.workflow_name
           FROM aether.runs r) all_runs
  WHERE
        CASE
            WHEN all_runs.has_names THEN (all_runs.tenant_name IS NOT NULL)
            ELSE ((all_runs.tenant_name IS NULL) AND (all_runs.workflow_name IS NULL) AND ( SELECT true
               FROM aether.runs r
              WHERE (r.tenant_name IS NULL)
              ORDER BY r.tenant_name DESC
             LIMIT 1))
        END;

CREATE OR REPLACE VIEW "aether"."run_contents" WITH (security_invoker=true) AS  SELECT r.workflow,
    r.run_id,
    r.environment,
    r.started_at,
    r.step_costs,
    content.body,
    content.marker,
    content.shared_values,
        CASE
            WHEN (content.marker IS NULL) THEN content.body
            ELSE (( SELECT ( SELECT array_to_string(ARRAY( SELECT
                                    CASE
WHEN (parts.part_number = 1) THEN parts.part
ELSE (
CASE
 WHEN (parts.kind = ANY (ARRAY['v'::text, 't'::text])) THEN ( SELECT
   CASE parts.kind
    WHEN 'v'::text THEN joined.joined
    ELSE replace(joined.joined, (('"'::text || parts.separator) || '"'::text), ''::text)
   END AS replace
    FROM array_to_string(ARRAY( SELECT array_to_string(arguments.shared_values[((split_part(bounds.bounds, '-'::text, 1))::integer + 1):((split_part(bounds.bounds, '-'::text, '-1'::integer))::integer + 1)], parts.separator) AS array_to_string
      FROM string_to_table(parts.target, ','::text) bounds(bounds)), parts.separator) joined(joined))
 ELSE ( SELECT
   CASE parts.kind
    WHEN 'p'::text THEN (member.member)::text
    ELSE (member.member #>> '{}'::text[])
   END AS "case"
    FROM string_to_array(parts.target, '/'::text) path(path),
     LATERAL json_extract_path((arguments.shared_values[((path.path[1])::integer + 1)])::json, VARIADIC path.path[2:]) member(member))
END || substr(parts.part, (length(parts.target) + 3)))
                                    END AS "case"
                               FROM ( SELECT split.part,
                                        split.part_number,
                                        "left"(split.part, 1) AS kind,
                                        substr(split_part(split.part, '"'::text, 1), 2) AS target,
 CASE
  WHEN starts_with(split.part, 't'::text) THEN chr(30)
  ELSE ','::text
 END AS separator
                                       FROM string_to_table(arguments.fragment, ('"'::text || arguments.marker)) WITH ORDINALITY split(part, part_number)) parts
                              ORDER BY parts.part_number), ''::text) AS array_to_string) AS array_to_string
               FROM ( SELECT (content.body)::text AS body,
                        content.marker,
                        content.shared_values) arguments(fragment, marker, shared_values)))::json
        END AS expanded_body,
    r.step_fields
   FROM aether.runs r,
    LATERAL ( SELECT r.body,
            r.marker,
                CASE
                    WHEN (r.marker IS NOT NULL) THEN ARRAY( SELECT unnest(slices.slice) AS unnest
                       FROM ( SELECT block.texts[r.slice_starts[slice_number.slice_number]:r.slice_ends[slice_number.slice_number]] AS slice
                               FROM ( SELECT DISTINCT unnest(r.block_ids) AS unnest) used(block_id),
                                LATERAL ( SELECT b.texts[1:] AS texts
                                       FROM aether.message_blocks b
                                      WHERE ((b.workflow = r.workflow) AND (b.id = used.block_id))
                                     OFFSET 0) block,
                                LATERAL unnest(array_positions(r.block_ids, used.block_id)) slice_number(slice_number)
                              ORDER BY slice_number.slice_number) slices)
                    ELSE NULL::text[]
                END AS shared_values
         OFFSET 0) content;

CREATE OR REPLACE VIEW "aether"."step_rows" WITH (security_invoker=true) AS  SELECT run.workflow,
    run.run_id,
    run.environment,
    run.started_at,
    run.step_costs,
    item."position",
    split.steps[item."position"] AS step,
        CASE
            WHEN (run.marker IS NULL) THEN split.steps[item."position"]
            ELSE (( SELECT ( SELECT array_to_string(ARRAY( SELECT
                                    CASE
WHEN (parts.part_number = 1) THEN parts.part
ELSE (
CASE
 WHEN (parts.kind = ANY (ARRAY['v'::text, 't'::text])) THEN ( SELECT
   CASE parts.kind
    WHEN 'v'::text THEN joined.joined
    ELSE replace(joined.joined, (('"'::text || parts.separator) || '"'::text), ''::text)
   END AS replace
    FROM array_to_string(ARRAY( SELECT array_to_string(arguments.shared_values[((split_part(bounds.bounds, '-'::text, 1))::integer + 1):((split_part(bounds.bounds, '-'::text, '-1'::integer))::integer + 1)], parts.separator) AS array_to_string
      FROM string_to_table(parts.target, ','::text) bounds(bounds)), parts.separator) joined(joined))
 ELSE ( SELECT
   CASE parts.kind
    WHEN 'p'::text THEN (member.member)::text
    ELSE (member.member #>> '{}'::text[])
   END AS "case"
    FROM string_to_array(parts.target, '/'::text) path(path),
     LATERAL json_extract_path((arguments.shared_values[((path.path[1])::integer + 1)])::json, VARIADIC path.path[2:]) member(member))
END || substr(parts.part, (length(parts.target) + 3)))
                                    END AS "case"
                               FROM ( SELECT split_1.part,
                                        split_1.part_number,
                                        "left"(split_1.part, 1) AS kind,
                                        substr(split_part(split_1.part, '"'::text, 1), 2) AS target,
 CASE
  WHEN starts_with(split_1.part, 't'::text) THEN chr(30)
  ELSE ','::text
 END AS separator
                                       FROM string_to_table(arguments.fragment, ('"'::text || arguments.marker)) WITH ORDINALITY split_1(part, part_number)) parts
                              ORDER BY parts.part_number), ''::text) AS array_to_string) AS array_to_string
               FROM ( SELECT (split.steps[item."position"])::text AS steps,
                        run.marker,
                        run.shared_values) arguments(fragment, marker, shared_values)))::json
        END AS expanded_step,
    item.fields
   FROM aether.run_contents run,
    LATERAL ( SELECT ARRAY( SELECT json_array_elements((run.body -> 'steps'::text)) AS json_array_elements) AS steps
         OFFSET 0) split,
    LATERAL jsonb_array_elements(COALESCE(run.step_fields, ((run.body -> 'steps'::text))::jsonb)) WITH ORDINALITY item(fields, "position");

CREATE OR REPLACE VIEW "public"."aether_observations" WITH (security_invoker=true) AS  SELECT r.tenant_id,
    r.workflow_id,
    r.environment,
    r.run_id,
    r.agent_name,
    r.workflow_version,
    r.session_id,
    r.user_id,
    r.tags,
    r.status,
    r.started_at,
    r.finished_at,
    r.received_at,
    r.step_count,
    r.latency_ms,
    r.payload_bytes,
    r.input_tokens,
    r.output_tokens,
    r.cost_usd,
    r.incomplete,
    r.simulated,
    (a."position" IS NOT NULL) AS assessed,
    a.risk_score,
    a.severity,
    a.baseline_run_count,
    a.signal_kinds,
    a.signals,
    a.guardrail_verdict,
    a.guardrail_result,
    a.error AS assessment_error,
        CASE
            WHEN (r.marker IS NULL) THEN r.body
            ELSE ( SELECT c.expanded_body
               FROM aether.run_contents c
              WHERE ((c.workflow = r.workflow) AND (c.run_id = r.run_id)))
        END AS run,
    r.workflow AS workflow_key,
    regexp_replace(r.run_id, '~attempt-[0-9]{8}T[0-9]{12}Z$'::text, ''::text) AS original_run_id,
    a.guardrail_stopped
   FROM ((aether.named_runs r
     LEFT JOIN aether.workflows w ON (((r.tenant_id = w.tenant_id) AND (r.workflow_id = w.workflow_id))))
     LEFT JOIN aether.assessments a ON (((w.id = a.workflow) AND (r.workflow = a.workflow) AND (r.run_id = a.run_id))))
  WHERE COALESCE((w.id = r.workflow), false);

CREATE OR REPLACE VIEW "public"."aether_steps" WITH (security_invoker=true) AS  SELECT w.tenant_id,
    w.workflow_id,
    s.environment,
    s.run_id,
    s.started_at AS run_started_at,
    s."position",
    (s.fields ->> 'step_id'::text) AS step_id,
    (s.fields ->> 'parent_step_id'::text) AS parent_step_id,
    (s.fields ->> 'name'::text) AS name,
    COALESCE((s.fields ->> 'kind'::text), 'other'::text) AS kind,
    COALESCE((s.fields ->> 'status'::text), 'success'::text) AS status,
    (s.fields ->> 'model'::text) AS model,
    (s.fields ->> 'prompt_name'::text) AS prompt_name,
    (s.fields ->> 'prompt_version'::text) AS prompt_version,
    (s.fields ->> 'tool_name'::text) AS tool_name,
    (s.fields ->> 'decision_name'::text) AS decision_name,
    (s.fields ->> 'decision_value'::text) AS decision_value,
    (s.fields ->> 'selected_action'::text) AS selected_action,
    times.started_at,
        CASE
            WHEN (NOT (s.fields @> '{"measure_status": {"latency": "unavailable"}}'::jsonb)) THEN COALESCE(((s.fields ->> 'latency_ms'::text))::double precision, (
            CASE
                WHEN (times.finished_at >= times.started_at) THEN ((1000)::numeric * EXTRACT(epoch FROM (times.finished_at - times.started_at)))
                ELSE NULL::numeric
            END)::double precision)
            ELSE NULL::double precision
        END AS latency_ms,
        CASE
            WHEN counts.has_tokens THEN ((s.fields ->> 'input_tokens'::text))::bigint
            ELSE NULL::bigint
        END AS input_tokens,
        CASE
            WHEN counts.has_tokens THEN ((s.fields ->> 'output_tokens'::text))::bigint
            ELSE NULL::bigint
        END AS output_tokens,
    s.step_costs[s."position"] AS cost_usd,
    (s.fields ->> 'error'::text) AS error,
    s.expanded_step AS step
   FROM (((aether.workflows w
     JOIN aether.step_rows s ON ((w.id = s.workflow)))
     CROSS JOIN LATERAL ( SELECT ((s.fields ->> 'started_at'::text))::timestamp with time zone AS started_at,
            ((s.fields ->> 'finished_at'::text))::timestamp with time zone AS finished_at) times)
     CROSS JOIN LATERAL ( SELECT (NOT (s.fields @> '{"measure_status": {"tokens": "unavailable"}}'::jsonb)) AS has_tokens) counts);

CREATE INDEX named_runs_by_id ON aether.runs USING btree (tenant_name, workflow_name, run_id);

CREATE INDEX named_runs_by_start ON aether.runs USING btree (tenant_name, workflow_name, started_at);

CREATE INDEX session_runs_by_user ON aether.runs USING btree (workflow, user_id, started_at, session_id)
  WHERE ((session_id IS NOT NULL) AND (user_id IS NOT NULL));

COMMENT ON VIEW "public"."aether_observations" IS 'One row for each attempt of a run, with its assessment.';

COMMENT ON VIEW "public"."aether_steps" IS 'One row for each step. Filter by workflow and by run or time.';

comment on column public.aether_observations.workflow_key is 'The key from aether_experiments.';
alter table aether.runs alter column step_fields set compression lz4;

delete from aether.jobs where "name" = 'backfill_minute_rollups';
insert into aether.jobs ("name", "run_interval", "remaining", "last_run_at", "last_error") values ('backfill_rollups', '00:01:00', '0', '2000-01-01 00:00:00+00', NULL);
insert into aether.jobs ("name", "run_interval", "remaining", "last_run_at", "last_error") values ('backfill_run_names', '01:00:00', '0', '2000-01-01 00:00:00+00', NULL);

insert into aether.score_periods
select
    workflow, date_bin('15 minutes', minute, 'epoch'), hashtextextended(row(label, environment)::text, 0),
    sum(score_count), name, sum(total), label, environment
from aether.score_rollups group by workflow, name, 2, label, environment;

-- One backfill fills both minute_rollups and usage_rollups.
delete from aether.minute_rollups;
delete from aether.rollup_backfills;
insert into aether.rollup_backfills (workflow) select id from aether.workflows;

select aether.apply_access_rules();
