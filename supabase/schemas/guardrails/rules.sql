-- Compiling a policy document to rules. Checks, finished runs and backtests all evaluate the same rules.

-- Anchors a condition's regular expression, and compiles its JSON path in strict mode, so that a missing value fails
-- it. An error is returned under the key 'error': a policy that is being stored or backtested is then rejected, and
-- one that is being evaluated is violated.
create function aether.prepare_condition(condition jsonb) returns jsonb
language plpgsql immutable set search_path = '' as $$
declare
    pattern constant text := regexp_replace(condition ->> 'matches', '^(\(\?[a-z]+\))?(.*)$', '\1^(?:\2)$');
    path constant text := regexp_replace(condition ->> 'path', '^\s*(strict |lax )?', 'strict ');
    parsed_path jsonpath;
    compiled_path text;
begin
    if path is null then
        perform aether.validate_pattern(condition ->> 'matches', true);
        perform '' ~ (condition ->> 'matches'), '' ~ pattern;
        return condition || jsonb_build_object('pattern', pattern);
    end if;
    -- Parsing compiles the patterns, so they are validated before it, and again without comments and escapes.
    perform aether.validate_path_patterns(path);
    parsed_path := path::jsonpath;
    perform aether.validate_path_patterns(parsed_path::text);
    if regexp_replace(parsed_path::text, '"(\\.|[^"\\])*"', '""', 'g') ~ '\$""' then
        raise exception 'a path has no variables; write $.name for an argument';
    end if;
    compiled_path := aether.compile_json_path(path);
    perform compiled_path::jsonpath;
    return condition || jsonb_build_object('path', path, 'compiled_path', compiled_path);
exception when others then
    return (condition - 'path') || jsonb_build_object('error', sqlerrm);
end $$;

-- Identifies a rule by its settings, without those that compilation or learning adds.
create function aether.compute_rule_digest(spec jsonb) returns text
language plpgsql immutable set search_path = '' as $$
begin
    return left(md5((spec - '{armed,pattern,compiled_path,error}'::text[])::text), 8);
end $$;

-- Appends a digest to the name of each rule that shares it with a different rule. Such rules are sorted by their
-- bounds, strictest first, because an incident's summary is its first violation.
create function aether.disambiguate_rule_names(rules aether.rule[]) returns aether.rule[]
language plpgsql immutable set search_path = '' as $$
begin
    return array(
        select (
            case
                when min(digest) over same_name = max(digest) over same_name then id else id || '.' || digest
            end,
            kind, rule_type, target, allowed, required, spec
        )::aether.rule
        from unnest(rules) with ordinality, aether.compute_rule_digest(spec) as digest
        window same_name as (partition by id)
        order by min(ordinality) over same_name, (spec -> 'max')::numeric, (spec -> 'min')::numeric desc nulls last,
            ordinality
    );
end $$;

-- Compiles a policy document to rules, in the order in which their violations are listed. If `actions` is given, the
-- call rules of other actions are omitted, so that the cost of a check does not grow with the number of tools.
create function aether.compile_policy(document jsonb, actions text[] default null) returns aether.rule[]
language plpgsql immutable set search_path = '' as $$
declare
    policy_json constant jsonb := jsonb_strip_nulls(document);
    run_rules aether.rule[];
    call_rules aether.rule[];
begin
    run_rules := array(
        select (id, kind, rule_type, target, null, null, jsonb_strip_nulls(spec))::aether.rule
        from (
            values
            ('allowed_decisions', 'decision_guardrail_violation', 'allow', 'decision'),
            ('allowed_actions', 'action_guardrail_violation', 'allow', 'action'),
            ('blocked_actions', 'blocked_action', 'deny', 'action'),
            ('require_approval_actions', 'approval_required_action', 'approval', 'action'),
            ('allowed_functions', 'function_guardrail_violation', 'allow', 'function'),
            ('blocked_functions', 'blocked_function', 'deny', 'function'),
            ('allowed_tools', 'tool_guardrail_violation', 'allow', 'tool'),
            ('blocked_tools', 'blocked_tool', 'deny', 'tool'),
            ('allowed_models', 'model_guardrail_violation', 'allow', 'model'),
            ('allowed_prompts', 'prompt_guardrail_violation', 'allow', 'prompt'),
            ('dataset_version_policies', 'dataset_version_violation', 'allow', 'dataset'),
            ('max_step_count', 'step_count_guardrail_violation', 'budget', 'steps'),
            ('max_latency_ms', 'latency_guardrail_violation', 'budget', 'ms'),
            ('max_tokens', 'token_budget_violation', 'budget', 'tokens'),
            ('max_cost_usd', 'cost_budget_violation', 'budget', 'USD')
        ) as catalog (id, kind, rule_type, target),
        lateral (
            select rule_type = 'allow' and (policy_json -> 'dynamic_baseline' -> (target || 's_from_history')) = 'true'
        ) as learning (learns),
        jsonb_build_object('learns', nullif(learns, false), 'pinned', case
            when learns and policy_json -> id = '[]' then null
            -- A tool that requires approval is not also reported as missing from allowed_tools.
            when id = 'allowed_tools'
                then (policy_json -> id) || coalesce(policy_json -> 'require_approval_actions', '[]')
            else policy_json -> id
        end) as spec
        where policy_json ? id or learns
    );
    call_rules := array(
        select (
            'function_contracts.' || key, 'function_contract_violation', 'contract', key,
            case when not coalesce((value -> 'allow_additional_keys')::boolean, not value ? 'allowed_keys') then
                aether.to_text_array(
                    coalesce(value -> 'allowed_keys', '[]') || coalesce(value -> 'required_keys', '[]')
                )
            end,
            coalesce(aether.to_text_array(value -> 'required_keys'), '{}'), value
        )::aether.rule
        from jsonb_each(policy_json -> 'function_contracts') where actions is null or key = any(actions)
        union all
        select (
            concat_ws(
                '.', 'argument_conditions', condition_spec ->> 'action', condition_spec ->> 'argument',
                left(md5(condition_spec ->> 'path'), 8)
            ),
            'argument_condition_violation', 'condition', condition_spec ->> 'action', null, null,
            case
                when condition_spec ?| '{matches,path}' then aether.prepare_condition(condition_spec)
                else condition_spec
            end
        )::aether.rule
        from jsonb_array_elements(policy_json -> 'argument_conditions') as condition_spec
        where actions is null or condition_spec ->> 'action' = any(actions)
        union all
        select (
            concat_ws('.', 'argument_sources', source_spec ->> 'action', source_spec ->> 'argument'),
            'argument_source_violation', 'source', source_spec ->> 'action',
            aether.to_text_array(source_spec -> 'allowed_sources'), null, source_spec
        )::aether.rule
        from jsonb_array_elements(policy_json -> 'argument_sources') as source_spec
        where actions is null or source_spec ->> 'action' = any(actions)
        union all
        select (
            concat_ws('.', 'required_order', order_spec ->> 'action', order_spec ->> 'after'),
            'required_order_violation', 'order',
            order_spec ->> 'action', null, array[order_spec ->> 'after'], order_spec
        )::aether.rule
        from jsonb_array_elements(policy_json -> 'required_order') as order_spec
        where actions is null or order_spec ->> 'action' = any(actions)
        union all
        select (
            concat_ws(
                '.', 'limits', limit_spec ->> 'action', coalesce(argument, 'calls'), per,
                limit_spec ->> 'period_seconds'
            ),
            kind, 'limit', limit_spec ->> 'action', null, null,
            jsonb_strip_nulls(jsonb_build_object(
                'argument', argument, 'max', maximum, 'per', per, 'period_seconds', limit_spec -> 'period_seconds'
            ))
        )::aether.rule
        from jsonb_array_elements(policy_json -> 'limits') as limit_spec, coalesce(limit_spec ->> 'per', 'run') as per,
        lateral (
            values
            ('call_limit_violation', null, limit_spec -> 'max_calls'),
            ('sum_limit_violation', limit_spec ->> 'argument', limit_spec -> 'max_sum')
        ) as measures (kind, argument, maximum)
        where maximum is not null and (actions is null or limit_spec ->> 'action' = any(actions))
    );
    if cardinality(call_rules) > 1 then -- a separate test, so that a check of one rule runs no further query
        if exists (select from unnest(call_rules) group by id having count(*) > 1) then
            call_rules := aether.disambiguate_rule_names(call_rules);
        end if;
    end if;
    return run_rules || call_rules;
end $$;
