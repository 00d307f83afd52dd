-- Evaluating finished runs and late records, and storing the results.

-- Evaluates finished runs that share the same policies, and writes incidents, limit usage and learned allowlists.
create function aether.evaluate_run_group(baseline_row aether.baselines, policies aether.policy[], run_ids text[])
returns table (run_id text, verdict text, result jsonb)
language plpgsql set search_path = '' as $$
declare
    subjects constant aether.subject[] := aether.load_subjects(baseline_row.workflow, run_ids, true);
    rules constant aether.rule[] := array(
        select unnest(compiled_policy.rules) from unnest(policies) as compiled_policy
    );
    pass_result constant jsonb := aether.build_guardrail_result(policies, '[]');
    clean_subjects aether.subject[] := '{}'::aether.subject[];
    excluded_count integer := 0;
    evaluated_run record;
    all_violations jsonb;
begin
    -- check_violations come from the run's pre-action checks, and may not be visible in its steps.
    for evaluated_run in
        select run_index, evaluation.violations, (
            select jsonb_agg(violation order by incident.id)
            from aether.incidents as incident, jsonb_array_elements(
                aether.fill_stopped_flags(incident.violations, coalesce(incident.stopped, incident.stopped_calls > 0))
            ) as violation
            where incident.workflow = baseline_row.workflow and incident.run_id = run_ids[run_index]
        ) as check_violations
        from generate_subscripts(run_ids, 1) as run_index
        left join aether.evaluate_policies(baseline_row.workflow, policies, subjects, null) as evaluation
            on evaluation.subject_index = run_index
        order by run_index
    loop
        all_violations := evaluated_run.violations;
        if evaluated_run.check_violations is not null then
            evaluated_run.violations := aether.rank_violations(aether.mark_stopped_violations(
                coalesce(evaluated_run.violations, '[]'), (subjects[evaluated_run.run_index]).calls,
                evaluated_run.check_violations
            ));
            all_violations := aether.rank_violations(evaluated_run.violations || evaluated_run.check_violations);
        end if;
        if evaluated_run.violations <> '[]' then
            -- Checks count the calls that they stop. An imported run's checks were made in another deployment.
            perform aether.record_incident(
                baseline_row.workflow, baseline_row.environment, subjects[evaluated_run.run_index], policies,
                evaluated_run.violations,
                case when evaluated_run.check_violations is null and evaluated_run.violations @> '[{"stopped": true}]'
                    then jsonb_array_length(jsonb_path_query_array(
                        (subjects[evaluated_run.run_index]).calls, '$[*] ? (@.status == "blocked")'
                    ))
                    else 0
                end
            );
        end if;
        if all_violations is null then
            result := pass_result;
        else
            result := aether.build_guardrail_result(policies, all_violations);
        end if;
        if all_violations is null and (subjects[evaluated_run.run_index]).status <> 'blocked' then
            clean_subjects := clean_subjects || subjects[evaluated_run.run_index];
        elsif (all_violations @> '[{"source": "stored"}]') is not true then
            excluded_count := excluded_count + 1;
        end if;
        run_id := run_ids[evaluated_run.run_index];
        verdict := result ->> 'verdict';
        return next;
    end loop;
    perform aether.record_limit_usage(baseline_row.workflow, rules, subjects, null);
    update aether.learned_allowlists as allowlist
    set
        (training_run_count, latest_run_epoch, last_seen_by_fact) = (
            select training_run_count, latest_run_epoch, last_seen_by_fact
            from aether.train_allowlist(allowlist, clean_subjects)
        ),
        excluded_run_count = excluded_run_count + excluded_count
    where workflow = baseline_row.workflow and cardinality(clean_subjects) + excluded_count > 0
        and dimension = any(array(select target from unnest(rules) where spec ? 'learns'));
end $$;

-- How many runs from first_index on have the same rules, given that a run which violates the stored policy trains
-- nothing. Finding those takes a second evaluation, so it is tried only after a run with an incident.
create function aether.count_runs_with_same_rules(
    p_workflow bigint, policies aether.policy[], run_ids text[], first_index integer
) returns integer
language plpgsql stable set search_path = '' as $$
declare
    max_runs constant integer := 25;
begin
    if (policies[1]).is_stable and (policies[2]).is_stable is not false then
        return cardinality(run_ids);
    elsif cardinality(policies) > 1 or (policies[1]).source <> 'stored'
        or not exists (select from aether.incidents where workflow = p_workflow and run_id = run_ids[first_index - 1])
    then
        return 1;
    end if;
    -- A limit is left out, because it also depends on the earlier runs.
    return (
        select coalesce(min(run_index), max_runs) from (
            select generate_series(1, max_runs)
            except
            select subject_index from aether.find_violations(
                p_workflow, (policies[1]).rules,
                aether.load_subjects(p_workflow, run_ids[first_index:first_index + max_runs - 1])
            )
            where not is_approved
        ) as passing (run_index)
    );
end $$;

-- Evaluates policies on a baseline's next runs. Consecutive runs are evaluated as a group while no run can change the
-- rules for the next, so verdicts are independent of batching.
create function aether.evaluate_runs(baseline_row aether.baselines, run_ids text[])
returns table (run_id text, verdict text, result jsonb)
language plpgsql set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    stored_document constant jsonb := (aether.get_current_policy(baseline_row.workflow)).document;
    inline_settings jsonb[]; -- each run's inline policy and baseline settings
    start_times timestamptz[];
    run_ids_without_policy text[] := '{}'::text[];
    policies aether.policy[];
    has_periods boolean;
    first_index integer := 1;
    last_index integer;
    max_index integer;
begin
    select
        array_agg(case when run.inline_policy is not null then jsonb_build_object(
            'policy', run.inline_policy, 'observations_before_guardrails', run.observations_before_guardrails,
            'max_observations', run.max_observations, 'sliding_window_days', run.sliding_window_days
        ) end),
        array_agg(run.started_at)
    into inline_settings, start_times
    from unnest(run_ids) as requested_run_id,
        lateral (
            select * from aether.runs where workflow = baseline_row.workflow and runs.run_id = requested_run_id offset 0
        ) as run;
    if stored_document is null and array_remove(inline_settings, null) = '{}' then
        return;
    end if;
    -- Environments share the learned allowlists and limit usage, so the baseline's lock is not sufficient.
    perform aether.acquire_advisory_lock(baseline_row.workflow, 'learning');
    perform aether.separate_concurrent_attempts(baseline_row.workflow, run_ids);
    while first_index <= cardinality(run_ids) loop
        last_index := first_index;
        if stored_document is null and inline_settings[first_index] is null then
            run_ids_without_policy := run_ids_without_policy || run_ids[first_index];
        else
            policies := aether.get_effective_policies(
                baseline_row.workflow, inline_settings[first_index] -> 'policy',
                inline_settings[first_index] - 'policy', run_ids_without_policy
            );
            has_periods := exists (
                select from unnest(policies) as compiled_policy, unnest(compiled_policy.rules) as rule_row
                where rule_row.spec ? 'period_seconds'
            );
            max_index := first_index - 1
                + aether.count_runs_with_same_rules(baseline_row.workflow, policies, run_ids, first_index);
            -- Extend the group while the rules and the inline policy are the same and, for period limits, start times
            -- do not decrease.
            while last_index < least(cardinality(run_ids), max_index)
                and inline_settings[last_index + 1] is not distinct from inline_settings[first_index]
                and (start_times[last_index + 1] >= start_times[last_index] or not has_periods)
            loop
                last_index := last_index + 1;
            end loop;
            return query
            select * from aether.evaluate_run_group(baseline_row, policies, run_ids[first_index:last_index]);
        end if;
        first_index := last_index + 1;
    end loop;
end $$;

-- Evaluates facts and calls that arrived separately from their run against pinned lists, contracts and conditions. If
-- `p_calls` are all of the stored run's calls, budgets, required order and limits are evaluated too. Violations are
-- added to the run's incident, and the run's verdict does not change. Idempotent.
create function aether.evaluate_late_calls(
    p_workflow bigint, p_run_id text, p_facts text[], p_fact_steps text[], p_calls jsonb
) returns jsonb
language plpgsql set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    run record;
    subject_row aether.subject;
    policies aether.policy[];
    compiled_policy aether.policy;
    violations jsonb;
begin
    select environment, inline_policy, calls = p_calls as has_all_calls into run
    from aether.runs where workflow = p_workflow and run_id = p_run_id;
    foreach compiled_policy in array aether.get_effective_policies(p_workflow, run.inline_policy, '{}') loop
        -- Lists without pinned values are skipped, because late records are not used for training.
        compiled_policy.rules := array(
            select rule_row from (select unnest(compiled_policy.rules)) as compiled (rule_row)
            where case when (rule_row).rule_type = 'allow' then (rule_row).spec ? 'pinned'
                else run.has_all_calls or (rule_row).rule_type not in ('budget', 'order', 'limit') end
        );
        policies := policies || compiled_policy;
    end loop;
    if policies is null then
        return null;
    end if;
    subject_row := (aether.load_subjects(p_workflow, array[p_run_id]))[1];
    subject_row.run_id := p_run_id;
    subject_row.started_at := coalesce(subject_row.started_at, now());
    subject_row.facts := p_facts;
    subject_row.fact_steps := p_fact_steps;
    subject_row.calls := coalesce(p_calls, '[]');
    violations := coalesce(
        (
            select evaluation.violations
            from aether.evaluate_policies(p_workflow, policies, array[subject_row], null) as evaluation
        ), '[]'
    );
    perform aether.record_limit_usage(
        p_workflow, array(select unnest(policy_row.rules) from unnest(policies) as policy_row), array[subject_row], null
    );
    if violations <> '[]' then
        violations := aether.rank_violations(aether.mark_stopped_violations(violations, subject_row.calls, coalesce((
            select jsonb_path_query_array(jsonb_agg(incident.violations), '$[*][*]') from aether.incidents as incident
            where workflow = p_workflow and run_id = p_run_id
        ), '[]')));
        perform aether.record_incident(
            p_workflow, coalesce(run.environment, 'default'), subject_row, policies, violations, 0
        );
    end if;
    return aether.build_guardrail_result(policies, violations);
end $$;
