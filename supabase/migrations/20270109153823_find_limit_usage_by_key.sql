select aether.begin_migration();

SET local check_function_bodies = off;

DROP FUNCTION "aether"."select_scope_usage"(bigint, aether.rule, text, boolean[], timestamp WITH time zone, timestamp WITH time zone, integer);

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
            -- Each row is found by its key, and its ctid is used only within this statement and workflow.
            update aether.limit_usage
            set is_in_user_totals = is_in_user_totals or is_per_user,
                is_in_session_totals = is_in_session_totals or not is_per_user
            where (workflow = p_workflow) is true and ctid = any(array(
                select locked.ctid from aether.select_scope_usage(
                    p_workflow, rule_row, scope_id, '{false}', '-infinity', 'infinity', max_rows
                ) as pending, lateral (
                    select stored.ctid from aether.limit_usage as stored
                    where (stored.workflow, stored.run_id, stored.action, stored.argument, stored.call_number) = (
                        p_workflow, pending.run_id, rule_row.target, coalesce(rule_row.spec ->> 'argument', ''),
                        pending.call_number
                    )
                    for update skip locked
                ) as locked
            ));
        end loop;
    end loop;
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
    run_id      text,
    call_number bigint,
    called_at   timestamp with time zone,
    amount      numeric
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
            return query select run_id, call_number, called_at, amount from aether.limit_usage
            where workflow = p_workflow and action = rule_row.target and argument = summed_argument
                and user_id = scope_id and is_in_user_totals = flag and called_at >= since and called_at < until
            limit max_rows;
        else
            return query select run_id, call_number, called_at, amount from aether.limit_usage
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
        ) then aether.sum_totals_since(p_workflow, rule_row, scope_id, since) - case
            when exists (
                select from aether.select_scope_usage(p_workflow, rule_row, scope_id, '{true}', until, 'infinity', 1)
            ) then aether.sum_totals_since(p_workflow, rule_row, scope_id, until)
            else 0
        end
        else 0
    end;
end $function$;

CREATE OR REPLACE FUNCTION aether.update_limit_totals()
  RETURNS TRIGGER
  LANGUAGE plpgsql
  SET search_path TO ''
  SET jit TO 'off'
  AS $function$
declare
    sign constant integer := tg_argv[0];
    empty_totals aether.limit_totals[];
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
        returning total
    )
    select array_agg(total) into empty_totals from upserted where (total).call_count <= 0;
    if empty_totals is not null then
        delete from aether.limit_totals where (workflow, action, argument, scope, scope_id, level, bucket) in (
            select workflow, action, argument, scope, scope_id, level, bucket from unnest(empty_totals)
        );
    end if;
    return null;
end $function$;

select aether.apply_access_rules();
