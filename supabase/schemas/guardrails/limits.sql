-- Limits on call counts and argument sums per run, session or user.

-- Converts the subjects' calls to charges. A negative amount would reduce the total, so it is treated as invalid.
create function aether.compute_charges(p_workflow bigint, rules aether.rule[], subjects aether.subject[])
returns aether.limit_charge[]
language plpgsql stable set search_path = '' as $$
declare
    scopes constant text[] := array(select spec ->> 'per' from unnest(rules));
    is_sum constant boolean[] := array(select spec ? 'argument' from unnest(rules));
begin
    return array(
        select (
            subject_index, rule_index, call_index, step_id,
            case scopes[rule_index]
                when 'user' then (subject_row).user_id when 'session' then (subject_row).session_id
                else (subject_row).run_id
            end,
            (subject_row).started_at, case when not is_sum[rule_index] then 1 when amount >= 0 then amount end,
            (status in ('blocked', 'paused')) is not true
        )::aether.limit_charge
        from aether.read_arguments(p_workflow, rules, 'limit', subjects),
            lateral (select subjects[subject_index]) as charged_subject (subject_row)
    );
end $$;

-- Returns, for each subject and limit, the first charge whose running total exceeds the limit. One window definition
-- serves all limits: the sort key is time in units of the limit's period, so `range 1 preceding` spans one period.
-- The low-order decimals of the key encode run and call order. A per-run limit has no period, so its frame contains
-- all earlier charges.
create function aether.find_limit_violations(rules aether.rule[], charges aether.limit_charge[])
returns setof aether.violation
language plpgsql stable set search_path = '' as $$
declare
    maximums constant numeric[] := array(select (spec -> 'max')::numeric from unnest(rules));
    periods numeric[];
    candidate_rule_indexes bigint[];
    candidate_scope_ids text[];
begin
    -- Most scopes are within the limit even without a period, and need no sort.
    select array_agg(candidate.rule_index), array_agg(candidate.scope_id)
    into candidate_rule_indexes, candidate_scope_ids
    from (
        select charge.rule_index, charge.scope_id from unnest(charges) as charge
        group by charge.rule_index, charge.scope_id
        having charge.scope_id is null or sum(charge.amount) > maximums[charge.rule_index]
            or count(charge.amount) < count(*)
    ) as candidate;
    if candidate_rule_indexes is null then
        return;
    end if;
    periods := array(select (spec -> 'period_seconds')::numeric from unnest(rules));
    return query
    with running_totals as (
        select charge.*,
            case when charge.is_consumed then 0 else charge.amount end
            + sum(charge.amount) filter (where charge.is_consumed) over period as total
        from unnest(charges) as charge
        where charge.scope_id is null or (charge.rule_index, charge.scope_id) in (
            select * from unnest(candidate_rule_indexes, candidate_scope_ids)
        )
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
                aether.format_exact_number(coalesce(running.total, running.amount)), (rule_row).spec ->> 'per',
                ' in ' || aether.format_milliseconds(periods[running.rule_index] * 1000.0),
                aether.format_exact_number(maximums[running.rule_index])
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
end $$;

-- Returns a run's usage of a limit: the larger of the stored usage and the usage that the agent reports.
create function aether.get_run_usage(
    p_workflow bigint, p_run_id text, rule_row aether.rule, reported_usage jsonb, out calls bigint, out total numeric
)
language plpgsql stable set search_path = '' as $$
begin
    select call_number, run_total into calls, total from aether.limit_usage
    where workflow = p_workflow and run_id = p_run_id and action = rule_row.target
        and argument = coalesce(rule_row.spec ->> 'argument', '')
    order by call_number desc limit 1;
    calls := greatest(calls, (reported_usage -> rule_row.target -> 'calls')::bigint, 0);
    total := case
        when rule_row.spec ? 'argument'
            then greatest(
                total, (reported_usage -> rule_row.target -> 'sums' -> (rule_row.spec ->> 'argument'))::numeric, 0
            )
        else calls
    end;
end $$;

-- Returns one charge for each limit of a check's `charges`, with the usage so far. All calls of a check have the same
-- time, so they have the same period. `reported_usage` is the usage that the open run reports.
create function aether.sum_usage_for_check(
    p_workflow bigint, rules aether.rule[], subject_row aether.subject, charges aether.limit_charge[],
    reported_usage jsonb
) returns aether.limit_charge[]
language plpgsql stable set search_path = '' as $$
declare
    period_end constant timestamptz := subject_row.started_at + interval '1 microsecond';
    charge aether.limit_charge;
    rule_row aether.rule;
    paused_run_id text;
    total numeric;
    prior_charges aether.limit_charge[] := '{}'::aether.limit_charge[];
begin
    for charge in select distinct on (rule_index) * from unnest(charges) where scope_id is not null loop
        rule_row := rules[charge.rule_index];
        if rule_row.spec ->> 'per' = 'run' then
            total := (aether.get_run_usage(p_workflow, charge.scope_id, rule_row, reported_usage)).total;
            foreach paused_run_id in array coalesce(subject_row.resumed, '{}') loop
                total := total + (aether.get_run_usage(p_workflow, paused_run_id, rule_row, null)).total;
            end loop;
        else
            total := aether.sum_scope_usage(
                p_workflow, rule_row, charge.scope_id,
                period_end - make_interval(secs => (rule_row.spec -> 'period_seconds')::integer), period_end
            );
        end if;
        prior_charges := prior_charges || (
            null, charge.rule_index, null, null, charge.scope_id, charge.called_at, total, true
        )::aether.limit_charge;
    end loop;
    return prior_charges;
end $$;

-- Returns the stored charges that count toward the same limits as `charges`, which has all calls of finished runs.
create function aether.get_prior_charges(
    p_workflow bigint, rules aether.rule[], subjects aether.subject[], charges aether.limit_charge[]
) returns aether.limit_charge[]
language plpgsql stable set search_path = '' as $$
declare
    tick constant interval := interval '1 microsecond'; -- the resolution of a timestamp
    finished_run_ids constant text[] := array(select run_id from unnest(subjects));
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
            select null, (aether.get_run_usage(p_workflow, paused_run_id, rule_row, null)).total
            from unnest(resumed) as paused_run_id where (rule_row).spec ->> 'per' = 'run'
        ) as stored_usage (charged_at, amount)
        group by rule_index, scope_id, charged_at
    );
end $$;

-- Inserts the subjects' calls into aether.limit_usage. Calls that a check already inserted are skipped.
create function aether.record_limit_usage(
    p_workflow bigint, rules aether.rule[], subjects aether.subject[], reported_usage jsonb
) returns void
language plpgsql set search_path = '' as $$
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
end $$;

-- Job: deletes up to 10,000 expired usage rows. Returns 1 if more may remain, otherwise 0.
create function aether.prune_limit_usage() returns integer
language sql set search_path = '' as $$
    with deleted as (
        delete from aether.limit_usage
        where (workflow, run_id, action, argument, call_number) in (
            select workflow, run_id, action, argument, call_number from aether.limit_usage
            where expires_at < now() limit 10000
        )
        returning 1
    )
    select count(*) / 10000 from deleted;
$$;
