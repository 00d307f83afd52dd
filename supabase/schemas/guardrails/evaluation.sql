-- Policy evaluation: applies each policy's rules, mode and waivers to subjects.

-- Returns a rule's settings for the `expected` field of a violation, truncated to max_length characters.
create function aether.describe_rule_expectation(rule_row aether.rule) returns jsonb
language plpgsql immutable set search_path = '' as $$
declare
    max_length constant integer := 1000;
    settings constant jsonb := (rule_row.spec - '{action,armed,learns,pattern,compiled_path}'::text[]) || case
        when rule_row.spec ? 'learns' then jsonb_build_object('learned', aether.get_learned_names(rule_row)) else '{}'
    end;
begin
    return case
        when length(settings::text) > max_length then to_jsonb(left(settings::text, max_length) || '...')
        else settings
    end;
end $$;

-- Serialises a violation for API responses. Its verdict follows from the policy's mode and any waiver.
-- finished_run_id is null for a check, to which no imported waiver applies.
create function aether.serialize_violation(
    p_workflow bigint, compiled_policy aether.policy, violation aether.violation, finished_run_id text default null
) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    rule_row constant aether.rule := compiled_policy.rules[violation.rule_index];
    waiver constant jsonb := coalesce(
        (
            select imported.waiver from aether.imported_waivers as imported
            where compiled_policy.source = 'stored' and workflow = p_workflow and run_id = finished_run_id
                and aether.is_rule_covered(rule_row, rule, null)
            limit 1
        ),
        aether.find_active_waiver(p_workflow, compiled_policy, rule_row)
    );
begin
    return jsonb_strip_nulls(jsonb_build_object(
        'kind', rule_row.kind, 'rule', rule_row.id, 'summary', violation.summary, 'step_id', violation.step_id,
        'value', violation.value, 'expected', aether.describe_rule_expectation(rule_row),
        'fact', case when rule_row.spec ? 'learns' then violation.fact end, 'source', compiled_policy.source,
        'policy_id', compiled_policy.policy_id, 'policy_version', compiled_policy.version, 'mode', compiled_policy.mode,
        'waived', waiver is not null, 'waiver', waiver,
        'verdict', case
            when waiver is not null or compiled_policy.mode = 'observe' then 'pass' else compiled_policy.mode
        end
    ));
end $$;

-- Evaluates `subjects` under each policy separately. Returns a row for each subject that must be excluded from
-- training, with the violations that no approval overrides. `reported_usage` is non-null for a check.
create function aether.evaluate_policies(
    p_workflow bigint, policies aether.policy[], subjects aether.subject[], reported_usage jsonb,
    ignore_missing_arguments boolean default false
) returns table (subject_index bigint, violations jsonb)
language plpgsql stable set search_path = '' as $$
#variable_conflict use_column
declare
    max_violations_per_rule constant integer := 100;
    compiled_policy aether.policy;
    charges aether.limit_charge[];
    prior_charges aether.limit_charge[];
    policy_violations aether.violation[];
    subject_indexes bigint[] := '{}'::bigint[];
    serialized_violations jsonb[] := '{}'::jsonb[];
begin
    foreach compiled_policy in array policies loop
        policy_violations := array(
            select violation from aether.find_violations(p_workflow, compiled_policy.rules, subjects) as violation
        );
        charges := aether.compute_charges(p_workflow, compiled_policy.rules, subjects);
        if charges <> '{}' then
            prior_charges := case
                when reported_usage is null
                    then aether.get_prior_charges(p_workflow, compiled_policy.rules, subjects, charges)
                else aether.sum_usage_for_check(p_workflow, compiled_policy.rules, subjects[1], charges, reported_usage)
            end;
            policy_violations := policy_violations || array(
                select violation
                from aether.find_limit_violations(compiled_policy.rules, charges || prior_charges) as violation,
                    lateral (select compiled_policy.rules[violation.rule_index]) as limit_rule (rule_row)
                -- Skip a period limit if every call was checked: checks use the server's clock, which is more
                -- reliable.
                where reported_usage is not null or not (rule_row).spec ? 'period_seconds' or (
                    select count(*) from aether.limit_usage
                    where workflow = p_workflow and run_id = (subjects[violation.subject_index]).run_id
                        and action = (rule_row).target
                        and argument = coalesce((rule_row).spec ->> 'argument', '') and is_checked
                ) < (
                    select greatest(count(*), 1) from unnest(charges) as charge
                    where (charge.subject_index, charge.rule_index) = (violation.subject_index, violation.rule_index)
                        and charge.is_consumed
                )
            );
        end if;
        continue when policy_violations = '{}';
        -- An approved call is not a violation. If the approval overrode an allowlist, a null entry excludes the run
        -- from training.
        select
            subject_indexes || array_agg(subject_index order by rule_index, violation_index),
            serialized_violations || array_agg(
                case
                    when not is_approved then aether.serialize_violation(
                        p_workflow, compiled_policy, violation,
                        case when reported_usage is null then (subjects[subject_index]).run_id end
                    )
                end order by rule_index, violation_index
            )
        into subject_indexes, serialized_violations
        from (
            select
                violation, (violation).subject_index, (violation).rule_index, (violation).is_approved, violation_index,
                row_number() over (
                    partition by (violation).subject_index, (violation).rule_index
                    order by (violation).is_approved, violation_index
                ) as rank_in_rule
            from (
                select unnest(policy_violations), generate_subscripts(policy_violations, 1)
            ) as violation_list (violation, violation_index)
        ) as numbered
        where rank_in_rule <= max_violations_per_rule
            and not (ignore_missing_arguments and (violation).is_missing_argument)
            and not (is_approved and (compiled_policy.rules[rule_index]).rule_type in ('approval', 'source'));
    end loop;
    -- Violations are marked before they are deduplicated, so that a call that executed is kept. The caller marks them
    -- again with what the run's checks stopped.
    return query
    select violating_index,
        aether.rank_violations(aether.mark_stopped_violations(
            coalesce(jsonb_agg(violation order by violation_index) filter (where violation is not null), '[]'),
            (subjects[violating_index]).calls, '[]'
        ))
    from unnest(subject_indexes, serialized_violations)
        with ordinality as violation_list (violating_index, violation, violation_index)
    group by violating_index;
end $$;
