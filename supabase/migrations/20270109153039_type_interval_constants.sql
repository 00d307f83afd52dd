select aether.begin_migration();

SET local check_function_bodies = off;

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
    tick constant interval := interval '1 microsecond'; -- the resolution of a timestamp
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
    smallest_bucket constant interval := interval '1.048576 seconds';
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

select aether.apply_access_rules();
