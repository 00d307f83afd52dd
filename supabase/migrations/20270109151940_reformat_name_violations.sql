select aether.begin_migration();

SET local check_function_bodies = off;

CREATE OR REPLACE FUNCTION aether.find_name_violations (
  rules    aether.rule[],
  subjects aether.subject[]
)
  RETURNS SETOF aether.violation
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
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
        unnest(violating_fact.subjects, violating_fact.step_ids) as occurrence (subject_index, step_id);
end $function$;

select aether.apply_access_rules();
