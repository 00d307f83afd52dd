-- Read-only queries that find rule violations.

-- Evaluates allowlists, denylists and approval requirements against facts. Each distinct fact is evaluated once.
create function aether.find_name_violations(rules aether.rule[], subjects aether.subject[])
returns setof aether.violation
language plpgsql stable set search_path = '' as $$
declare
    -- A denylist or an approval requirement matches a name in any of these dimensions.
    call_dimensions constant text[] := '{action,tool,function}'::text[];
    patterns constant text[] := array(
        select target || e'\t%' from unnest(rules) where rule_type = 'allow'
        union select unnest(call_dimensions) || e'\t%' from unnest(rules) where rule_type in ('deny', 'approval')
    );
    approval_actions constant text[] := (
        select aether.to_text_array(spec -> 'pinned') from unnest(rules) where rule_type = 'approval'
    );
    approvals constant jsonb[] := array(select approved from unnest(subjects));
begin
    return query
    with distinct_facts as materialized (
        select fact, array_agg(subject_index) as subjects, array_agg(step_id) as step_ids,
            fact like any(array['%[truncated]%', '%[invalid]%']) as is_marked
        from (
            select subject_row.ordinality as subject_index, unnest(subject_row.facts) collate "C" as fact,
                unnest(subject_row.fact_steps) as step_id
            from unnest(subjects) with ordinality as subject_row where patterns <> '{}'
        ) as all_facts
        where fact like any(patterns)
        group by fact
    ),
    violating_facts as materialized (
        select rule_row.ordinality as rule_index, distinct_facts.*, name, value,
            rule_row.rule_type <> 'deny' and dimension = any(call_dimensions || '{decision}') as is_approvable,
            case rule_row.rule_type
                when 'allow' then format('%s %s is not allowed', initcap(dimension), value)
                when 'deny' then format('%s is blocked', value)
                else format('%s needs approval', value)
            end as summary
        from distinct_facts, split_part(fact, e'\t', 1) as dimension, split_part(fact, e'\t', 2) as fact_subject,
            split_part(fact, e'\t', 3) as name, concat_ws(':', nullif(fact_subject, ''), nullif(name, '')) as value,
            unnest(rules) with ordinality as rule_row,
            -- Decisions and datasets may have a list for each name.
            lateral (
                select case jsonb_typeof(rule_row.spec -> 'pinned')
                    when 'object' then rule_row.spec -> 'pinned' -> fact_subject else rule_row.spec -> 'pinned'
                end
            ) as pinned_list (pinned)
        where case
            -- A marked name is incomplete. It matches every denied name that it could be, and no allowed name.
            when rule_row.rule_type in ('deny', 'approval') and is_marked
                then dimension = any(call_dimensions) and exists (
                    select from jsonb_array_elements_text(pinned) as denied_name,
                        btrim(split_part(split_part(name, '[truncated]', 1), '[invalid]', 1)) as prefix
                    where starts_with(denied_name, prefix) or starts_with(prefix, denied_name)
                )
            when rule_row.rule_type in ('deny', 'approval')
                then dimension = any(call_dimensions) and pinned ? btrim(name)
            -- A list without pinned values is not enforced until its warm-up ends ('armed').
            when rule_row.rule_type = 'allow' and rule_row.target = dimension
                and (pinned is not null or rule_row.spec ? 'armed') then is_marked or (
                    fact = any(rule_row.allowed) or pinned ? name
                    or dimension = 'prompt' and pinned ?| array[fact_subject, value]
                ) is not true
        end
    )
    select
        occurrence.subject_index, violating_fact.rule_index, occurrence.step_id, violating_fact.value,
        violating_fact.summary, violating_fact.fact,
        (
            violating_fact.is_approvable
                and approvals[occurrence.subject_index] -> violating_fact.name ?| approval_actions
        ) is true, false
    from violating_facts as violating_fact,
        unnest(violating_fact.subjects, violating_fact.step_ids) as occurrence (subject_index, step_id)
    -- The order of a run's violations must not depend on the other runs in `subjects`.
    order by violating_fact.fact;
end $$;

-- Evaluates the step, latency, token and cost budgets. An unknown value violates its budget.
create function aether.find_budget_violations(rules aether.rule[], subjects aether.subject[])
returns setof aether.violation
language plpgsql stable set search_path = '' as $$
begin
    return query
    with budgets as materialized (
        select ordinality as rule_index, id, target, (spec -> 'pinned')::numeric as maximum
        from unnest(rules) with ordinality where rule_type = 'budget'
    )
    select
        subject_row.ordinality, budget.rule_index, null::text, budget.id,
        -- The use is rounded up, so that it never reads as within the budget.
        coalesce(
            'The run used ' || aether.format_budget_amount(budget.target, ceil(used / resolution) * resolution),
            'The run''s use is unknown'
        ) || '; the budget is ' || aether.format_budget_amount(budget.target, budget.maximum),
        null::text, false, false
    from budgets as budget, unnest(subjects) with ordinality as subject_row, lateral (
        select case budget.target
            when 'steps' then subject_row.step_count when 'ms' then subject_row.latency_ms
            when 'tokens' then subject_row.tokens else subject_row.cost_usd
        end
    ) as usage (used), lateral (
        select case
            when budget.target in ('steps', 'ms', 'tokens') then 1
            when used >= 0.1 then 0.01 when used >= 0.001 then 0.0001 else 0.000001
        end
    ) as rounding (resolution)
    where (used <= budget.maximum) is not true;
end $$;

-- Evaluates function contracts and required order against the names and argument keys of calls. A hash join is
-- forced, as in aether.read_arguments.
create function aether.find_call_violations(rules aether.rule[], subjects aether.subject[])
returns setof aether.violation
language plpgsql stable set search_path = '' set enable_nestloop = off set enable_mergejoin = off set jit = off as $$
declare
    names constant text[] := array(
        select target from unnest(rules) where rule_type in ('contract', 'order')
        union all select required[1] from unnest(rules) where rule_type = 'order'
    );
begin
    if names = '{}' then
        return;
    end if;
    return query
    with calls as materialized (select * from aether.select_calls_by_name(subjects, names)),
    contracts as materialized (select * from unnest(rules) with ordinality where rule_type = 'contract'),
    order_rules as materialized (
        select ordinality as rule_index, target, required[1] as prerequisite, unnest(array[target, required[1]]) as name
        from unnest(rules) with ordinality where rule_type = 'order'
    ),
    contract_violations as materialized (
        select call.subject_index, contract.ordinality as rule_index, call.step_id, contract.target,
            (
                select string_agg(key, ', ') from unnest(contract.required) as key where not arguments ? key
            ) as missing_keys,
            (
                select string_agg(key, ', ') from jsonb_object_keys(arguments - contract.allowed) as key
            ) as unexpected_keys
        from calls as call inner join contracts as contract on call.name = contract.target
        where not arguments ?& contract.required or arguments - contract.allowed <> '{}'
    ),
    -- The first call of each ordered action, and the first successful call (null status) of its prerequisite.
    first_calls as (
        select
            subject_index, rule_index, target, prerequisite,
            min(call_index) filter (where name = target) as first_call_index,
            min(call_index) filter (
                where name = target and (status in ('blocked', 'paused')) is not true
            ) as first_executed_index,
            min(call_index) filter (where name = prerequisite and status is null) as first_prerequisite_index
        from calls inner join order_rules using (name)
        group by subject_index, rule_index, target, prerequisite
    )
    select subject_index, rule_index, step_id, problem, format('%s was called %s', target, problem), null::text, false,
        unexpected_keys is null
    from contract_violations,
        concat_ws(' and ', 'without ' || missing_keys, 'with the unexpected ' || left(unexpected_keys, 200)) as problem
    union all
    select
        subject_index, rule_index, (subjects[subject_index]).calls -> (reported_index - 1) ->> 'step', target,
        format('%s came before %s had succeeded', target, prerequisite), null, false, false
    -- A call that executed is reported in preference to one that was stopped.
    from first_calls, lateral (
        select case
            when first_executed_index <= coalesce(first_prerequisite_index, first_executed_index)
                then first_executed_index
            else first_call_index
        end
    ) as reported (reported_index)
    where first_call_index <= coalesce(first_prerequisite_index, first_call_index)
        and (prerequisite = any((subjects[subject_index]).succeeded)) is not true;
end $$;

-- Evaluates all rules except limits, which also depend on other runs.
create function aether.find_violations(p_workflow bigint, rules aether.rule[], subjects aether.subject[])
returns setof aether.violation
language plpgsql stable set search_path = '' as $$
begin
    return query select * from aether.find_name_violations(rules, subjects);
    return query select * from aether.find_budget_violations(rules, subjects);
    return query select * from aether.find_call_violations(rules, subjects);
    return query select * from aether.find_condition_violations(p_workflow, rules, subjects);
    return query select * from aether.find_source_violations(p_workflow, rules, subjects);
end $$;
