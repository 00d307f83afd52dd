-- The policy key argument_sources. A call's `sources` maps each argument path to one entry for each value, or to one
-- for all values if they are equal. An entry lists `input`, `tool:NAME` for a field, `text:NAME` for prose,
-- `unreadable` or `unreported`, and in a session `=SPELLING`, which is looked up in the input of earlier runs.

-- Returns whether the user said the value of `entry` in one of the session's latest earlier runs.
create function aether.is_in_session_input(p_workflow bigint, subject_row aether.subject, entry jsonb) returns boolean
language plpgsql stable set search_path = '' as $$
declare
    max_runs constant integer := 1000;
begin
    return subject_row.session_id is not null and exists (
        select from (
            select provenance ->> 'input' as input_tokens from aether.runs
            where workflow = p_workflow and session_id = subject_row.session_id
                and started_at < subject_row.started_at
            order by started_at desc limit max_runs
        ) as earlier_runs, jsonb_array_elements_text(entry) as item
        where starts_with(item, '=') and strpos(input_tokens, ' ' || substr(item, 2) || ' ') > 0
    );
end $$;

-- Says where the value of `entry` came from, and where it may come from.
create function aether.describe_source_entry(entry jsonb, allowed_sources jsonb) returns text
language plpgsql immutable set search_path = '' as $$
begin
    return case
        when entry is null then 'was recorded without its sources'
        when entry ? 'unreadable'
            then 'is masked, cut short or recorded in shapes-only mode, so it cannot be traced'
        when entry ? 'unreported'
            then 'has an unknown source, because the check sent none (no open run, an older SDK or a direct request)'
        else coalesce('came from ' || (
            select string_agg(case
                when item = 'input' then 'the user'
                when starts_with(item, 'tool:') then format('a field of `%s`', substr(item, 6))
                else format('the text of `%s`', substr(item, 6))
            end, ' and ')
            from jsonb_array_elements_text(entry) as item where not starts_with(item, '=')
        ), 'is in neither the user''s input nor an earlier result')
    end || '; it must come from ' || coalesce((
        select string_agg(
            case when item = 'input' then 'the user' else format('a field of `%s`', substr(item, 6)) end, ' or '
        )
        from jsonb_array_elements_text(allowed_sources) as item
    ), 'an allowed source');
end $$;

-- Returns the first value of each call and rule that no allowed source holds. `is_traced` is false for a call that
-- was stored without sources.
create function aether.find_source_failures(p_workflow bigint, rules aether.rule[], subjects aether.subject[])
returns table (
    subject_index bigint, rule_index bigint, call_index integer, step_id text, status text, argument_values jsonb,
    value text, summary text, is_traced boolean
)
language plpgsql stable set search_path = '' set jit = off as $$
#variable_conflict use_column
begin
    return query
    with call_sources as materialized (
        select subject_row.ordinality as subject_index, jsonb_array_elements(calls) -> 'sources' as sources,
            generate_series(1, jsonb_array_length(calls)) as call_index
        from unnest(subjects) with ordinality as subject_row
    ),
    -- The two sets are combined by grouping, because the planner would join them with a quadratic nested loop.
    arguments as materialized (
        select subject_index, call_index, (array_agg(sources) filter (where sources is not null))[1] as sources,
            jsonb_agg(details) filter (where details is not null) as rule_details
        from (
            select subject_index, call_index, sources, null::jsonb as details from call_sources
            union all
            select subject_index, call_index, null, jsonb_build_object(
                'rule_index', rule_index, 'step_id', step_id, 'status', status, 'argument_values',
                coalesce(jsonb_agg(value) filter (where value <> '""'), '[]')
            )
            from aether.read_arguments(p_workflow, rules, 'source', subjects)
            group by subject_index, call_index, rule_index, step_id, status
        ) as combined
        group by subject_index, call_index
    )
    select
        subject_index, rule_index, call_index, step_id, status, argument_values, shown_value,
        concat(
            failure.path, ' of ', spec ->> 'action', ' (' || shown_value || ')', ' ',
            aether.describe_source_entry(failure.entry, spec -> 'allowed_sources')
        ),
        sources is not null
    from arguments,
        jsonb_to_recordset(rule_details) as details (
            rule_index bigint, step_id text, status text, argument_values jsonb
        ),
        lateral (select (rules[rule_index]).spec, (rules[rule_index]).spec ->> 'argument') as rule_spec (spec, argument),
        lateral (
            select argument as path, case when status = 'proposed' then '["unreported"]'::jsonb end as entry,
                1::bigint as value_index
            where sources is null and argument_values <> '[]'
            union all
            select case when is_parent then argument else key end,
                case when is_parent then '["unreadable"]'::jsonb else item.entry end, item.value_index
            from jsonb_each(sources) as path_sources (key, entries),
                -- A parent that is a scalar or is truncated may hide the argument.
                lateral (select key = '' or starts_with(argument, key || '.')) as parent (is_parent),
                jsonb_array_elements(entries) with ordinality as item (entry, value_index)
            where case
                when is_parent then true
                when not starts_with(key || '.', argument || '.') then false
                when item.entry ?| (rules[rule_index]).allowed then false
                when spec -> 'allowed_sources' ? 'input'
                    then not aether.is_in_session_input(p_workflow, subjects[subject_index], item.entry)
                else true
            end
            limit 1
        ) as failure,
        lateral (
            select left(coalesce(
                case when failure.path = argument then argument_values ->> (failure.value_index::integer - 1) end,
                argument_values ->> 0
            ), 100)
        ) as shown (shown_value);
end $$;

-- Evaluates argument sources. Under require_approval, each used approval covers one call with the same values. The
-- fact of a call that was stored without sources is 'untraced'.
create function aether.find_source_violations(p_workflow bigint, rules aether.rule[], subjects aether.subject[])
returns setof aether.violation
language plpgsql stable set search_path = '' as $$
begin
    if not exists (select from unnest(rules) where rule_type = 'source') then
        return;
    end if;
    return query
    select subject_index, rule_index, step_id, value, summary, case when not is_traced then 'untraced' end,
        case
            when (rules[rule_index]).spec -> 'require_approval' is distinct from 'true' then false
            when status = 'proposed' then ((subjects[subject_index]).approved ? (rules[rule_index]).target) is true
            when status in ('paused', 'blocked') then status = 'paused'
            else execution_number <= (
                select count(*) from aether.approvals as approval
                where workflow = p_workflow and outcome_run_id = (subjects[subject_index]).run_id and state = 'used'
                    and (subjects[subject_index]).calls -> (call_index - 1) -> 'names' ? approval.action
                    and aether.resolve_argument_path(
                        approval.used_arguments, string_to_array((rules[rule_index]).spec ->> 'argument', '.')
                    ) @> argument_values
            )
        end, false
    from (
        select *, count(*) filter (where (status in ('paused', 'blocked')) is not true) over (
            partition by subject_index, rule_index, argument_values order by call_index
        ) as execution_number
        from aether.find_source_failures(p_workflow, rules, subjects)
    ) as failures;
end $$;

-- Marks each proposed call that needs approval for the source of an argument with the policy, the rule and a reason.
create function aether.mark_source_approvals(
    p_workflow bigint, policies aether.policy[], subject_row aether.subject, proposals jsonb
) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    requirement record;
begin
    for requirement in
        select call_index, (array_agg(jsonb_build_object(
            'policy_index', policy_index, 'rule_index', rule_index, 'action', (rule_row).target
        )))[1] || jsonb_build_object('reason', string_agg(distinct summary, '. ')) as details
        from generate_subscripts(policies, 1) as policy_index,
            aether.find_source_failures(p_workflow, (policies[policy_index]).rules, array[subject_row]),
            lateral (select (policies[policy_index]).rules[rule_index]) as failed_rule (rule_row)
        where (policies[policy_index]).mode = 'block' and (rule_row).spec -> 'require_approval' = 'true'
            and aether.find_active_waiver(p_workflow, policies[policy_index], rule_row) is null
        group by call_index
    loop
        proposals := jsonb_set(
            proposals, array[(requirement.call_index - 1)::text, 'source_approval'], requirement.details
        );
    end loop;
    return proposals;
end $$;

-- Suggests a rule for each argument of an action with a side effect that, in at least five runs and without exception,
-- was an identifier from the user or from a field of at most three tools.
create function aether.suggest_source_rules(p_workflow bigint, subjects aether.subject[]) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    min_runs constant integer := 5;
    max_tools constant integer := 3;
begin
    return (
        with entries as materialized (
            select subject_row.ordinality as run_index, action, path,
                subject_row.facts && array(
                    select e'side_effect\t\t' || name from jsonb_array_elements_text(call -> 'names') as name
                ) as has_side_effect,
                (call -> 'args' #> string_to_array(path, '.'))::text
                    ~ '^[^ ]*(\w@\w|[a-zA-Z][./][a-zA-Z]|[a-zA-Z][-_]?\d|"\+?\d{7})' as is_identifier,
                case
                    when entry ? 'input'
                        or aether.is_in_session_input(p_workflow, subjects[subject_row.ordinality], entry) then 'input'
                    else jsonb_path_query_first(entry, '$[*] ? (@ starts with "tool:")') #>> '{}'
                end as source
            from unnest(subjects) with ordinality as subject_row, jsonb_array_elements(subject_row.calls) as call,
                jsonb_array_elements_text(call -> 'names') as action,
                jsonb_each(call -> 'sources') as path_sources (path, path_entries),
                jsonb_array_elements(path_entries) as entry
            where length(path) between 1 and 200 and path !~ '^\$\.|\[' and length(action) <= 200
        )
        select jsonb_build_object('argument_sources', jsonb_agg(rule_spec)) from (
            select jsonb_build_object(
                'action', action, 'argument', path, 'allowed_sources', jsonb_agg(distinct source order by source)
            ) as rule_spec
            from entries group by action, path
            having count(distinct run_index) >= min_runs and bool_and(source is not null)
                and bool_or(has_side_effect) and bool_or(is_identifier)
                and count(distinct source) filter (where source <> 'input') <= max_tools
            order by action, path limit 500
        ) as suggested_rules
    );
end $$;
