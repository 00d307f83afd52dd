-- Suggesting a draft policy from a workflow's clean runs.

-- Returns twice `observed_max`, rounded up to two significant digits.
create function aether.compute_suggested_maximum(observed_max numeric) returns numeric
language sql immutable strict set search_path = '' as $$
    select case when observed_max > 0 then trim_scale(ceil(2 * observed_max / unit) * unit) else 0 end
    from power(10::numeric, floor(log(greatest(2 * observed_max, 1e-9))) - 1) as unit;
$$;

-- Suggests allowlists and dataset versions. A per-name list is suggested only if it appears complete: the share of
-- occurrences whose value occurred in only one run estimates the probability of an unseen value (Good-Turing), and
-- must be at most 5%.
create function aether.suggest_lists(subjects aether.subject[]) returns jsonb
language sql stable set search_path = '' as $$
    with fact_counts as (
        select dimension, split_part(fact, e'\t', 2) as fact_subject, split_part(fact, e'\t', 3) as name,
            count(*) as run_count
        from unnest(subjects) as subject_row, unnest(subject_row.facts) as fact, split_part(fact, e'\t', 1) as dimension
        where dimension in ('action', 'tool', 'function', 'model', 'prompt', 'decision', 'dataset')
        group by dimension, fact
    ),

    flat_lists as (
        select
            'allowed_' || dimension || 's' as key,
            jsonb_agg(concat_ws(':', nullif(fact_subject, ''), nullif(name, '')) order by fact_subject, name) as list
        from fact_counts
        where dimension not in ('decision', 'dataset')
        group by dimension having count(*) <= 500
    ),

    per_name_lists as (
        select dimension, fact_subject, jsonb_agg(name order by name) as list
        from fact_counts
        where dimension in ('decision', 'dataset')
        group by dimension, fact_subject
        having count(*) <= 50 and sum(run_count) >= 5 and count(*) filter (where run_count = 1) <= 0.05 * sum(run_count)
    )

    select coalesce(jsonb_object_agg(key, list), '{}') from (
        select key, list from flat_lists
        union all
        select
            case dimension when 'decision' then 'allowed_decisions' else 'dataset_version_policies' end as key,
            jsonb_object_agg(fact_subject, list) as list
        from per_name_lists group by dimension having count(*) <= 500
    ) as lists;
$$;

-- Suggests contracts, conditions and per-run call limits for the 100 most frequently called functions that occur in
-- at least five runs. A numeric argument gets a maximum of twice its observed maximum, and a minimum of zero if it
-- was never negative. A string argument gets a list of values if the list appears complete, as in
-- aether.suggest_lists.
create function aether.suggest_call_rules(subjects aether.subject[]) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    min_runs constant integer := 5;
    max_listed_values constant integer := 20;
    max_unseen_probability constant numeric := 0.05;
begin
    return (
        with calls as materialized (
            select subject_row.ordinality as run_index, call #>> '{names,0}' as action, call -> 'names' as names,
                call -> 'args' as arguments
            from unnest(subjects) with ordinality as subject_row, jsonb_array_elements(subject_row.calls) as call
            where call ? 'args'
        ),
        -- A rule applies to every call with a matching name, so all such calls are included.
        named_calls as materialized (
            select run_index, name as action, arguments from calls, jsonb_array_elements_text(names) as name
            where name in (
                select action from calls where arguments <> '{}'
                group by action having count(distinct run_index) >= min_runs order by count(*) desc, action limit 100
            )
        ),
        functions as (
            select action, sum(calls) as calls, max(calls) as max_calls_per_run
            from (select action, count(*) as calls from named_calls group by action, run_index) as per_run
            group by action
        ),
        value_counts as (
            select action, key, value, count(*) as calls, count(distinct run_index) as run_count,
                case when jsonb_typeof(value) = 'number' then value::numeric end as number
            from named_calls, jsonb_each(arguments) group by action, key, value
        ),
        argument_keys as (
            select
                action, key, sum(value_counts.calls) = min(function_counts.calls) as is_required,
                sum(run_count) as run_count,
                sum(value_counts.calls) filter (where value <> 'null') < min(function_counts.calls) as is_optional,
                case
                    when sum(run_count) filter (where value <> 'null') < min_runs or length(key) not between 1 and 200
                        then null
                    -- Numeric ids get no bounds.
                    when bool_and(jsonb_typeof(value) in ('number', 'null'))
                        and key !~ '(^|_)[iI][dD]$|[a-z]I[dD]$' then
                        jsonb_build_object(
                            'max', aether.compute_suggested_maximum(max(number)),
                            'min', case when min(number) >= 0 then 0 end
                        )
                    -- Free text, dates and masked values get no list.
                    when bool_and(
                        value = 'null' or jsonb_typeof(value) = 'string' and value #>> '{}' !~ '\s|\[|^\d{4}-\d\d-\d\d'
                    )
                        and count(*) <= max_listed_values
                        and count(*) filter (where run_count = 1) <= max_unseen_probability * sum(run_count) then
                        jsonb_build_object('one_of', jsonb_agg(value order by value) filter (where value <> 'null'))
                end as condition_spec
            from value_counts inner join functions as function_counts using (action) group by action, key
        )
        select jsonb_build_object(
            'function_contracts', (
                select jsonb_object_agg(action, contract) from (
                    select action, jsonb_build_object(
                        'required_keys', jsonb_agg(key order by key) filter (where is_required),
                        'allowed_keys', jsonb_agg(key order by key)
                    ) as contract
                    from argument_keys group by action
                    having count(*) <= 100 and min(run_count) > 1 and max(length(key)) <= 500
                ) as contracts
            ),
            'argument_conditions', (
                select jsonb_agg(condition) from (
                    select condition_spec || jsonb_build_object(
                        'action', action, 'argument', key, 'optional', nullif(is_optional, false)
                    )
                    from argument_keys where condition_spec is not null order by action, key limit 500
                ) as conditions (condition)
            ),
            'limits', (
                select jsonb_agg(
                    jsonb_build_object('action', action, 'max_calls', 2 * max_calls_per_run) order by action
                )
                from functions
            )
        )
    );
end $$;

-- Suggests a policy from the latest runs that are not flagged and have no unaccepted incident.
create function aether.api_suggest_policy(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    min_runs constant integer := 5;
    max_runs constant integer := 2000;
    v_workflow constant bigint := aether.find_workflow(args);
    subjects constant aether.subject[] := aether.load_subjects(v_workflow, aether.select_clean_run_ids(
        v_workflow, args ->> 'environment', coalesce((args ->> 'until')::timestamptz, 'infinity'), max_runs, true
    ));
begin
    if cardinality(subjects) < min_runs then
        perform aether.raise_api_error(
            409, 'conflict', format(
                'a suggestion needs %s stable runs, and there are %s', min_runs, cardinality(subjects)
            )
        );
    end if;
    return jsonb_strip_nulls(aether.suggest_lists(subjects) || aether.suggest_call_rules(subjects)
        || aether.suggest_source_rules(v_workflow, subjects) || (
        select jsonb_build_object(
            'mode', 'warn', 'description', format('Suggested from %s stable runs.', count(*)),
            'max_step_count', nullif(2 * max(step_count), 0),
            'max_latency_ms', case
                when count(latency_ms) = count(*) then greatest(aether.compute_suggested_maximum(max(latency_ms)), 1000)
            end,
            'max_tokens', case
                when count(tokens) = count(*) then nullif(aether.compute_suggested_maximum(max(tokens)), 0)
            end,
            'max_cost_usd', case
                when count(cost_usd) = count(*) then nullif(aether.compute_suggested_maximum(max(cost_usd)), 0)
            end
        )
        from unnest(subjects)
    ));
end $$;
