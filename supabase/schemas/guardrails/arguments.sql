-- Reading argument values from calls, and evaluating conditions on them.

-- Returns a JSON array of the values at `path`, descending through objects and arrays. A missing value is null. A
-- value under a masked, truncated or scalar parent is the marker "[uncaptured]", so that `optional` does not accept
-- it.
create function aether.resolve_argument_path(value jsonb, path text[]) returns jsonb
language plpgsql immutable set search_path = '' as $$
begin
    case
        when coalesce(value, 'null') = 'null' then
            return '[null]'::jsonb;
        when path = '{}' then
            return '[]' || value;
        when jsonb_typeof(value) = 'array' then
            return to_jsonb(array(
                select jsonb_array_elements(aether.resolve_argument_path(item, path))
                from jsonb_array_elements(value) as item
            ));
        when jsonb_typeof(value) = 'object' and (value ? path[1] or not value ? '[truncated]') then
            return aether.resolve_argument_path(value -> path[1], path[2:]);
        else
            return '["[uncaptured]"]'::jsonb;
    end case;
end $$;

-- Returns the number that `value` spells in plain or scientific notation, or null.
create function aether.parse_number(value text) returns numeric
language plpgsql immutable strict set search_path = '' as $$
begin
    return case
        when length(value) < 100 and value ~ '^ *[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9][0-9]?)? *$'
            then value::numeric
    end;
end $$;

-- Returns the subjects' calls, with one row for each of a call's names that is in `names`. If an argument was too
-- long to store with the call, `arguments_path` locates the arguments in the run's steps.
create function aether.select_calls_by_name(subjects aether.subject[], names text[])
returns table (
    subject_index bigint, call_index integer, name text, step_id text, status text, arguments jsonb, arguments_path text
)
language plpgsql stable set search_path = '' as $$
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
end $$;

-- Joins calls with the rules of type `p_rule_type` (condition or limit) that apply to them, and returns the argument
-- value for each pair. A condition gets one row per array element, and a JSON path condition gets all `arguments`. A
-- hash join is forced: the planner assumes that an array has few rows and would choose a quadratic nested loop.
create function aether.read_arguments(
    p_workflow bigint, rules aether.rule[], p_rule_type text, subjects aether.subject[]
) returns table (
    subject_index bigint, rule_index bigint, call_index integer, step_id text, status text, arguments jsonb,
    value jsonb, amount numeric
)
language plpgsql stable set search_path = '' set enable_nestloop = off set enable_mergejoin = off set jit = off as $$
#variable_conflict use_column
declare
    targets constant text[] := array(select target from unnest(rules) where rule_type = p_rule_type);
begin
    if targets = '{}' then
        return;
    end if;
    return query
    with argument_rules as materialized (
        select ordinality as rule_index, target, spec ? 'path' as reads_all_arguments, spec ->> 'argument' as argument,
            string_to_array(spec ->> 'argument', '.') as path,
            rule_type = 'condition' and spec -> 'optional' = 'true' and not spec ?| '{path,error}' as is_optional
        from unnest(rules) with ordinality where rule_type = p_rule_type
    ),
    calls as materialized (select * from aether.select_calls_by_name(subjects, targets)),
    matched as not materialized (
        select subject_index, rule_index, call_index, step_id, status, argument, path, arguments, arguments_path,
            arguments_path is not null
                and (
                    reads_all_arguments or coalesce(arguments -> argument, arguments -> path[1]) = '{}'
                ) as needs_run_body
        from calls inner join argument_rules on name = target
        -- An optional argument that a call omits cannot violate its condition.
        where (
            is_optional and arguments_path is null and jsonb_typeof(arguments) = 'object'
            and not (arguments ? argument or arguments ? path[1] or arguments ? '[truncated]')
        ) is not true
    ),
    -- Values too long to store with the call are read from the run's body, which is parsed once per run.
    -- Arguments never contain a reference to a shared value, so the body is not expanded.
    resolved_calls as (
        select subject_index, rule_index, call_index, step_id, status, argument, path, arguments from matched
        where needs_run_body is not true
        union all
        select matched_call.subject_index, matched_call.rule_index, matched_call.call_index, matched_call.step_id,
            matched_call.status, matched_call.argument, matched_call.path,
            stored.steps #> string_to_array(matched_call.arguments_path, ',')
        from (
            select subject_index, array_agg(matched) as pending_calls from matched where needs_run_body
            group by subject_index
        ) as by_run
        left join lateral (
            select coalesce(
                body -> 'steps', (select call_steps from aether.archive_frames where id = archive_frame)
            )::jsonb as steps
            from aether.runs
            where workflow = p_workflow and run_id = (subjects[by_run.subject_index]).run_id offset 0
        ) as stored on true
        cross join unnest(by_run.pending_calls) as matched_call (
            subject_index bigint, rule_index bigint, call_index integer, step_id text, status text, argument text,
            path text[], arguments jsonb, arguments_path text, needs_run_body boolean
        )
    )
    select
        subject_index, rule_index, call_index, step_id, status,
        case when p_rule_type = 'condition' and path is null then arguments end, nullif(item, 'null'),
        case jsonb_typeof(item)
            when 'number' then item::numeric
            when 'string' then case when item #>> '{}' ~ '^[ +-]*[0-9.]' then aether.parse_number(item #>> '{}') end
        end
    from (
        select *, unnest(case
            when p_rule_type = 'limit' or path is null or jsonb_typeof(argument_value) <> 'array'
                then array[argument_value]
            -- An omitted argument is the common case and needs no recursive search.
            when argument_value is null and jsonb_typeof(arguments) = 'object'
                and not arguments ? path[1] and not arguments ? '[truncated]' then array[argument_value]
            else array(
                select jsonb_array_elements(coalesce(argument_value, aether.resolve_argument_path(arguments, path)))
            )
        end) as item
        from (
            select *, coalesce(arguments -> argument, arguments #> path) as argument_value from resolved_calls offset 0
        ) as argument_values
    ) as items;
end $$;

-- Evaluates argument conditions. A condition that cannot be evaluated is violated. A hash join is forced, as above.
create function aether.find_condition_violations(p_workflow bigint, rules aether.rule[], subjects aether.subject[])
returns setof aether.violation
language plpgsql stable set search_path = '' set enable_nestloop = off set enable_mergejoin = off set jit = off as $$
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
end $$;
