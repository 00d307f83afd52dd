select aether.begin_migration();

SET local check_function_bodies = off;

DROP INDEX "aether"."limit_usage_by_session";

DROP INDEX "aether"."limit_usage_by_user";

CREATE TABLE "aether"."limit_totals" (
  "workflow"   bigint  NOT NULL,
  "action"     text    NOT NULL,
  "argument"   text    NOT NULL,
  "scope"      text    NOT NULL,
  "scope_id"   text    NOT NULL,
  "level"      integer NOT NULL,
  "bucket"     bigint  NOT NULL,
  "call_count" bigint  NOT NULL,
  "amount"     numeric NOT NULL,
  CONSTRAINT "limit_totals_pkey" PRIMARY KEY (workflow, action, argument, scope, scope_id, level, bucket)
);

ALTER TABLE "aether"."limit_totals"
  SET (fillfactor=80);

ALTER TABLE "aether"."limit_usage"
  ADD COLUMN "is_in_user_totals" boolean NOT NULL DEFAULT false;

ALTER TABLE "aether"."limit_usage"
  ADD COLUMN "is_in_session_totals" boolean NOT NULL DEFAULT false;

CREATE OR REPLACE FUNCTION aether.api_check (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
#variable_conflict use_variable
declare
    v_workflow constant bigint := case
        when args ->> 'guardrail_policy' is null then aether.find_workflow(args)
        else aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id')
    end;
    subject_row aether.subject := jsonb_populate_record(null::aether.subject, args);
    names constant text[] := aether.to_text_array(jsonb_path_query_array(subject_row.calls, '$[*].names[*]'));
    policies constant aether.policy[] := aether.get_effective_policies(
        v_workflow, args -> 'guardrail_policy', args -> 'settings', actions => names
    );
    rules constant aether.rule[] := array(
        select unnest(compiled_policy.rules) from unnest(policies) as compiled_policy
    );
    run_started_at constant timestamptz := (args ->> 'run_started_at')::timestamptz;
    is_contended boolean;
    is_preview constant boolean := (args -> 'preview')::boolean;
    violations jsonb;
    approvals jsonb := '[]'::jsonb;
    denial_violations jsonb;
    has_new_request boolean := false;
    response jsonb;
begin
    if policies = '{}' then
        return '{"mode": "none", "stored_mode": "none", "verdict": "pass"}'::jsonb;
    end if;
    -- Each attempt of a run has its own incidents, approvals and per-run limits.
    subject_row.run_id := aether.resolve_attempt(v_workflow, subject_row.run_id, run_started_at);
    if subject_row.run_id <> args ->> 'run_id' then
        args := args || jsonb_build_object('run_id', subject_row.run_id);
    end if;
    -- Serialise checks of an action that has a limit or requires approval, so that none reads stale usage. Locks are
    -- acquired in name order to avoid deadlocks.
    perform aether.acquire_advisory_lock(v_workflow, 'action ' || name) from (
        select distinct name from unnest(names) as name, unnest(rules) as rule_row
        where rule_row.rule_type = 'limit' and rule_row.target = name
            or rule_row.rule_type = 'approval' and rule_row.spec -> 'pinned' ? name order by name
    ) as contended;
    is_contended := found;

    -- A resumed run inherits the call order and limit usage of the paused runs.
    if args ->> 'resumes_run_id' is not null then
        select resume_chain.resumed, subject_row.succeeded || resume_chain.succeeded
        into subject_row.resumed, subject_row.succeeded
        from aether.get_resumed_runs(v_workflow, args ->> 'resumes_run_id') as resume_chain;
    end if;
    -- Evaluate as if approved, so that no approval is requested for a call that another rule blocks.
    subject_row.approved := (
        select jsonb_object_agg(name, requirement.proposal -> 'names')
        from aether.select_calls_requiring_approval(v_workflow, policies, args -> 'proposals') as requirement,
            jsonb_array_elements_text(requirement.proposal -> 'names') as name
    );
    perform aether.compact_limit_usage(v_workflow, rules, array[subject_row]);
    subject_row.started_at := clock_timestamp();
    violations := coalesce(
        (
            select evaluation.violations
            from aether.evaluate_policies(
                v_workflow, policies, array[subject_row], args -> 'reported', is_preview
            ) as evaluation
        ), '[]'
    );
    if is_contended or violations <> '[]' then -- any other check writes nothing
        perform aether.register_attempt(v_workflow, subject_row.run_id, run_started_at);
    end if;
    if subject_row.approved is not null and not violations @> '[{"verdict": "block"}]' then
        select * into approvals, denial_violations, has_new_request
        from aether.resolve_approvals(v_workflow, policies, args);
        violations := aether.rank_violations(denial_violations || violations);
    end if;

    response := aether.build_guardrail_result(policies, violations) || jsonb_build_object(
        'stored_mode', case when (policies[1]).source = 'stored' then (policies[1]).mode else 'none' end,
        'approvals', approvals, 'requested', has_new_request
    );
    if response ->> 'verdict' = 'block' then
        perform aether.record_incident(
            v_workflow, args ->> 'environment', subject_row, policies, violations, jsonb_array_length(subject_row.calls)
        );
    elsif approvals @> '[{"state": "pending"}]' then
        return response || '{"verdict": "block", "pending": true}';
    elsif not is_preview then
        perform aether.record_limit_usage(v_workflow, rules, array[subject_row], args -> 'reported');
        if violations <> '[]' then
            perform aether.record_incident(v_workflow, args ->> 'environment', subject_row, policies, violations, 0);
        end if;
    end if;
    return response;
end $function$;

CREATE OR REPLACE FUNCTION aether.compact_limit_usage (
  p_workflow bigint,
  rules      aether.rule[],
  subjects   aether.subject[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    min_rows constant integer := 64;
    max_rows constant integer := 10000;
    rule_row aether.rule;
    is_per_user boolean;
    scope_id text;
begin
    foreach rule_row in array rules loop
        continue when rule_row.rule_type <> 'limit' or not rule_row.spec ? 'period_seconds';
        is_per_user := rule_row.spec ->> 'per' = 'user';
        for scope_id in
            select id
            from (select distinct case when is_per_user then user_id else session_id end from unnest(subjects))
                as scopes (id)
            where min_rows = (
                select count(*)
                from aether.select_scope_usage(p_workflow, rule_row, id, '{false}', '-infinity', 'infinity', min_rows)
            )
        loop
            if not aether.try_advisory_lock(p_workflow, 'limit totals') then
                return;
            end if;
            update aether.limit_usage
            set is_in_user_totals = is_in_user_totals or is_per_user,
                is_in_session_totals = is_in_session_totals or not is_per_user
            where ctid = any(array(
                select ctid from aether.limit_usage where ctid = any(array(
                    select row_id from aether.select_scope_usage(
                        p_workflow, rule_row, scope_id, '{false}', '-infinity', 'infinity', max_rows
                    )
                )) for update skip locked
            ));
        end loop;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.find_limit_violations (
  rules   aether.rule[],
  charges aether.limit_charge[]
)
  RETURNS SETOF aether.violation
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    maximums constant numeric[] := array(select (spec -> 'max')::numeric from unnest(rules));
    periods constant numeric[] := array(select (spec -> 'period_seconds')::numeric from unnest(rules));
begin
    return query
    -- Most scopes are within the limit even without a period, and need no sort.
    with candidate_scopes as (
        select charge.rule_index, charge.scope_id from unnest(charges) as charge
        group by charge.rule_index, charge.scope_id
        having sum(charge.amount) > maximums[charge.rule_index] or count(charge.amount) < count(*)
    ),
    running_totals as (
        select charge.*,
            case when charge.is_consumed then 0 else charge.amount end
            + sum(charge.amount) filter (where charge.is_consumed) over period as total
        from unnest(charges) as charge
        where charge.scope_id is null or (charge.rule_index, charge.scope_id) in (select * from candidate_scopes)
        window period as (
            partition by charge.rule_index, charge.scope_id collate "C"
            order by coalesce(round(extract(epoch from charge.called_at) / periods[charge.rule_index], 14), 0)
                + coalesce(charge.subject_index * 1e-22 + charge.call_index * 1e-30, 0)
            range 1 preceding
        )
    )
    select distinct on (running.subject_index, running.rule_index) running.subject_index, running.rule_index,
        running.step_id, (rule_row).target,
        case
            when running.scope_id is null then
                format('%s is limited per %s, but no %2$s_id was given', (rule_row).target, (rule_row).spec ->> 'per')
            when running.amount is null then
                format(
                    '%s of %s is limited, but is not a number from 0 up', (rule_row).spec ->> 'argument',
                    (rule_row).target
                )
            else format(
                '%s of %s would reach %s for this %s%s; the limit is %s',
                coalesce((rule_row).spec ->> 'argument', 'Calls'), (rule_row).target,
                trim_scale(coalesce(running.total, running.amount)), (rule_row).spec ->> 'per',
                ' in ' || periods[running.rule_index] || ' s', trim_scale(maximums[running.rule_index])
            )
        end,
        null::text, false, running.scope_id is not null and running.amount is null
    from running_totals as running, lateral (select rules[running.rule_index]) as violated_rule (rule_row)
    where running.subject_index is not null
        and (
            running.scope_id is null or running.amount is null
                or coalesce(running.total, running.amount) > maximums[running.rule_index]
        )
    -- A call that executed is reported in preference to one that was stopped.
    order by running.subject_index, running.rule_index, running.is_consumed desc, running.amount is null,
        running.call_index;
end $function$;

CREATE OR REPLACE FUNCTION aether.get_prior_charges (
  p_workflow     bigint,
  rules          aether.rule[],
  subjects       aether.subject[],
  charges        aether.limit_charge[],
  reported_usage jsonb
)
  RETURNS aether.limit_charge[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    tick constant interval := '1 microsecond'; -- the resolution of a timestamp
    finished_run_ids constant text[] := array(select run_id from unnest(subjects) where reported_usage is null);
begin
    return array(
        with scopes as (
            select rule_index, scope_id, min(subject_index) as subject_index, min(called_at) as earliest,
                max(called_at) as latest
            from unnest(charges) where scope_id is not null group by rule_index, scope_id
        ),
        -- The charges in [shared_start, earliest) are within the period of every new charge, so only their sum matters.
        periods as materialized (
            select scopes.*, rule_row, (subjects[subject_index]).resumed, earliest - period as first_start,
                case when period is not null then least(latest - period + tick, earliest) end as shared_start
            from scopes, lateral (select rules[rule_index]) as limit_rule (rule_row),
                make_interval(secs => ((rule_row).spec -> 'period_seconds')::integer) as period
        ),
        -- Checks already stored some calls of the finished runs, and `charges` repeats those.
        repeated_usage as materialized (
            select rule_index, scope_id, sum(amount) as total
            from (select distinct unnest(finished_run_ids)) as finished (id), lateral (
                select * from aether.limit_usage where workflow = p_workflow and run_id = finished.id offset 0
            ) as stored
            inner join periods on action = (rule_row).target and argument = coalesce((rule_row).spec ->> 'argument', '')
                and scope_id = case (rule_row).spec ->> 'per' when 'user' then user_id else session_id end
            where called_at >= shared_start and called_at < earliest
            group by rule_index, scope_id
        )
        select (null, rule_index, null, null, scope_id, charged_at, sum(amount), true)::aether.limit_charge
        from periods left join repeated_usage using (rule_index, scope_id), lateral (
            select earliest, aether.sum_scope_usage(p_workflow, rule_row, scope_id, shared_start, earliest)
                - coalesce(repeated_usage.total, 0)
            where shared_start < earliest
            union all
            select called_at, amount
            from (values (first_start, shared_start), (earliest, latest + tick)) as edges (since, until),
                aether.select_scope_usage(p_workflow, rule_row, scope_id, '{false,true}', since, until)
            where shared_start is not null and run_id <> all(finished_run_ids)
            union all
            select null, (aether.get_run_usage(p_workflow, scope_id, rule_row, reported_usage)).total
            where (rule_row).spec ->> 'per' = 'run' and reported_usage is not null
            union all
            select null, (aether.get_run_usage(p_workflow, paused_run_id, rule_row, null)).total
            from unnest(resumed) as paused_run_id where (rule_row).spec ->> 'per' = 'run'
        ) as stored_usage (charged_at, amount)
        group by rule_index, scope_id, charged_at
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.list_time_buckets (
  instant timestamp with time zone
)
  RETURNS TABLE (
    level        integer,
    bucket       bigint,
    last_sibling bigint
  )
  LANGUAGE plpgsql
  IMMUTABLE
  ROWS 5
  SET search_path TO ''
  AS $function$
begin
    for bucket_level in 20..40 by 5 loop
        level := bucket_level;
        bucket := (extract(epoch from instant) * 1000000)::bigint >> level;
        last_sibling := case level when 40 then 9223372036854775807 else bucket | 31 end;
        return next;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.record_limit_usage (
  p_workflow     bigint,
  rules          aether.rule[],
  subjects       aether.subject[],
  reported_usage jsonb
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    -- Limits on the same action and argument share usage rows.
    distinct_limits constant aether.rule[] := array(
        select distinct on ((rule_row).target, (rule_row).spec -> 'argument') rule_row
        from (select unnest(rules)) as compiled (rule_row)
        where (rule_row).rule_type = 'limit'
        order by (rule_row).target, (rule_row).spec -> 'argument', (rule_row).spec -> 'period_seconds' desc nulls last
    );
begin
    if distinct_limits = '{}' then
        return;
    end if;
    insert into aether.limit_usage
    select
        p_workflow, coalesce(subject_row.run_id, gen_random_uuid()::text), (rule_row).target,
        coalesce((rule_row).spec ->> 'argument', ''), coalesce(run_usage.calls, 0) + row_number() over preceding_calls,
        coalesce(charge.amount, 0), coalesce(run_usage.total, 0) + sum(coalesce(charge.amount, 0)) over preceding_calls,
        subject_row.user_id, subject_row.session_id, reported_usage is not null, charge.called_at,
        now() + greatest(make_interval(secs => ((rule_row).spec -> 'period_seconds')::integer), '30 days')
    from unnest(aether.compute_charges(p_workflow, distinct_limits, subjects)) as charge
    inner join unnest(subjects) with ordinality as subject_row on subject_row.ordinality = charge.subject_index
    cross join lateral (select distinct_limits[charge.rule_index]) as limit_rule (rule_row)
    left join lateral (
        select * from aether.get_run_usage(p_workflow, subject_row.run_id, rule_row, reported_usage)
        where reported_usage is not null
    ) as run_usage on true
    where charge.is_consumed
    window preceding_calls as (partition by charge.subject_index, charge.rule_index order by charge.call_index)
    on conflict do nothing;
    if reported_usage is null then -- a check compacts before it evaluates, also if it is then blocked
        perform aether.compact_limit_usage(p_workflow, rules, subjects);
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.select_scope_usage (
  p_workflow bigint,
  rule_row   aether.rule,
  scope_id   text,
  flags      boolean[],
  since      timestamp with time zone,
  until      timestamp with time zone,
  max_rows   integer                  DEFAULT NULL::integer
)
  RETURNS TABLE (
    row_id    tid,
    run_id    text,
    called_at timestamp with time zone,
    amount    numeric
  )
  LANGUAGE plpgsql
  STABLE
  ROWS 10
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET enable_bitmapscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
#variable_conflict use_column
declare
    summed_argument constant text := coalesce(rule_row.spec ->> 'argument', '');
    flag boolean;
begin
    -- With `= any(flags)`, the planner filters by the flag and does not use it as an index condition.
    foreach flag in array flags loop
        if rule_row.spec ->> 'per' = 'user' then
            return query select ctid, run_id, called_at, amount from aether.limit_usage
            where workflow = p_workflow and action = rule_row.target and argument = summed_argument
                and user_id = scope_id and is_in_user_totals = flag and called_at >= since and called_at < until
            limit max_rows;
        else
            return query select ctid, run_id, called_at, amount from aether.limit_usage
            where workflow = p_workflow and action = rule_row.target and argument = summed_argument
                and session_id = scope_id and is_in_session_totals = flag and called_at >= since and called_at < until
            limit max_rows;
        end if;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.sum_scope_usage (
  p_workflow bigint,
  rule_row   aether.rule,
  scope_id   text,
  since      timestamp with time zone,
  until      timestamp with time zone
)
  RETURNS numeric
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return (
        select coalesce(sum(amount), 0)
        from aether.select_scope_usage(p_workflow, rule_row, scope_id, '{false}', since, until)
    ) + case
        when exists (
            select from aether.select_scope_usage(p_workflow, rule_row, scope_id, '{true}', since, 'infinity', 1)
        ) then aether.sum_totals_since(p_workflow, rule_row, scope_id, since)
            - aether.sum_totals_since(p_workflow, rule_row, scope_id, until)
        else 0
    end;
end $function$;

CREATE OR REPLACE FUNCTION aether.sum_totals_since (
  p_workflow bigint,
  rule_row   aether.rule,
  p_scope_id text,
  since      timestamp with time zone
)
  RETURNS numeric
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    smallest_bucket constant interval := '1.048576 seconds';
begin
    return coalesce((
        select sum(amount) from aether.select_scope_usage(
            p_workflow, rule_row, p_scope_id, '{true}', since,
            date_bin(smallest_bucket, since, timestamptz 'epoch') + smallest_bucket
        )
    ), 0) + coalesce((
        select sum(level_amount) from aether.list_time_buckets(since) as start, lateral (
            select sum(amount) as level_amount from aether.limit_totals
            where workflow = p_workflow and action = rule_row.target
                and argument = coalesce(rule_row.spec ->> 'argument', '') and scope = rule_row.spec ->> 'per'
                and scope_id = p_scope_id and level = start.level and bucket > start.bucket
                and bucket <= start.last_sibling
        ) as later_buckets
    ), 0);
end $function$;

CREATE OR REPLACE FUNCTION aether.try_advisory_lock (
  p_workflow bigint,
  lock_name  text
)
  RETURNS boolean
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    return pg_try_advisory_xact_lock(hashtextextended('aether guardrails ' || lock_name, p_workflow));
end $function$;

CREATE OR REPLACE FUNCTION aether.update_limit_totals()
  RETURNS TRIGGER
  LANGUAGE plpgsql
  SET search_path TO ''
  SET jit TO 'off'
  AS $function$
declare
    sign constant integer := tg_argv[0];
    empty_rows tid[];
begin
    perform aether.acquire_advisory_lock(workflow, 'limit totals') from (
        select distinct workflow from changed_rows where is_in_user_totals or is_in_session_totals order by workflow
    ) as changed_workflows;
    if not found then
        return null;
    end if;
    with upserted as (
        insert into aether.limit_totals as total
        select workflow, action, argument, scope, scope_id, level, bucket, sign * count(*), sign * sum(amount)
        from changed_rows, aether.list_time_buckets(called_at), lateral (
            values ('user', user_id, is_in_user_totals), ('session', session_id, is_in_session_totals)
        ) as scopes (scope, scope_id, is_counted)
        where is_counted
        group by workflow, action, argument, scope, scope_id, level, bucket
        on conflict (workflow, action, argument, scope, scope_id, level, bucket) do update
        set call_count = total.call_count + excluded.call_count, amount = total.amount + excluded.amount
        returning ctid, call_count
    )
    select array_agg(ctid) into empty_rows from upserted where call_count <= 0;
    delete from aether.limit_totals where ctid = any(empty_rows);
    return null;
end $function$;

CREATE INDEX limit_usage_by_session ON aether.limit_usage USING btree (workflow, action, argument, session_id, is_in_session_totals, called_at)
  WHERE (session_id IS NOT NULL);

CREATE INDEX limit_usage_by_user ON aether.limit_usage USING btree (workflow, action, argument, user_id, is_in_user_totals, called_at)
  WHERE (user_id IS NOT NULL);

CREATE TRIGGER add_updated_usage AFTER UPDATE ON aether.limit_usage REFERENCING NEW TABLE AS changed_rows FOR EACH STATEMENT EXECUTE FUNCTION aether.update_limit_totals (
  '1'
);

CREATE TRIGGER subtract_deleted_usage AFTER DELETE ON aether.limit_usage REFERENCING OLD TABLE AS changed_rows FOR EACH STATEMENT EXECUTE FUNCTION aether.update_limit_totals (
  '-1'
);

CREATE TRIGGER subtract_updated_usage AFTER UPDATE ON aether.limit_usage REFERENCING OLD TABLE AS changed_rows FOR EACH STATEMENT EXECUTE FUNCTION aether.update_limit_totals (
  '-1'
);

select aether.apply_access_rules();
