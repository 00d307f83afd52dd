-- Totals of a user's or session's limit usage by time bucket, so that the cost of a check does not grow with the
-- number of earlier calls. A usage row is counted in the totals exactly when its flag for that scope is set.

-- The buckets that contain `instant`. A bucket of level n spans 2 ^ n microseconds, from about a second to 13 days, and
-- contains 32 buckets of the level below. `last_sibling` is the last bucket that has the same parent.
create function aether.list_time_buckets(instant timestamptz)
returns table (level integer, bucket bigint, last_sibling bigint)
language plpgsql immutable rows 5 set search_path = '' as $$
begin
    for bucket_level in 20..40 by 5 loop
        level := bucket_level;
        bucket := (extract(epoch from instant) * 1000000)::bigint >> level;
        last_sibling := case level when 40 then 9223372036854775807 else bucket | 31 end;
        return next;
    end loop;
end $$;

-- Trigger function that adds the rows of a statement to the totals (argument 1) or subtracts them (argument -1).
create function aether.update_limit_totals() returns trigger
language plpgsql set search_path = '' set jit = off as $$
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
end $$;
-- Triggers fire in name order, so an update adds before it subtracts.
create trigger add_updated_usage after update on aether.limit_usage referencing new table as changed_rows
for each statement execute function aether.update_limit_totals('1');
create trigger subtract_updated_usage after update on aether.limit_usage referencing old table as changed_rows
for each statement execute function aether.update_limit_totals('-1');
create trigger subtract_deleted_usage after delete on aether.limit_usage referencing old table as changed_rows
for each statement execute function aether.update_limit_totals('-1');

-- Returns a user's or session's usage rows in [since, until) whose flag for that scope is among `flags`.
create function aether.select_scope_usage(
    p_workflow bigint, rule_row aether.rule, scope_id text, flags boolean[], since timestamptz, until timestamptz,
    max_rows integer default null
) returns table (run_id text, call_number bigint, called_at timestamptz, amount numeric)
language plpgsql stable rows 10 set search_path = '' set enable_seqscan = off set enable_bitmapscan = off
set plan_cache_mode = force_generic_plan as $$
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
end $$;

-- Returns a user's or session's exact usage from `since` on, among the rows that are in the totals: the rest of the
-- smallest bucket row by row, and then at most 31 buckets of each level.
create function aether.sum_totals_since(p_workflow bigint, rule_row aether.rule, p_scope_id text, since timestamptz)
returns numeric
language plpgsql stable set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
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
end $$;

-- Returns a user's or session's exact usage in [since, until).
create function aether.sum_scope_usage(
    p_workflow bigint, rule_row aether.rule, scope_id text, since timestamptz, until timestamptz
) returns numeric
language plpgsql stable set search_path = '' as $$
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
end $$;

-- Moves usage of the subjects' users and sessions into the totals, once a scope has min_rows that are not in them. It
-- never waits for a lock, because the sums are exact either way.
create function aether.compact_limit_usage(p_workflow bigint, rules aether.rule[], subjects aether.subject[])
returns void
language plpgsql set search_path = '' as $$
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
end $$;
