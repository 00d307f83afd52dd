select aether.begin_migration();

SET local check_function_bodies = off;

ALTER TABLE "aether"."assessments"
  ADD COLUMN "guardrail_stopped" boolean;

ALTER TABLE "aether"."incidents"
  ADD COLUMN "stopped" boolean;

ALTER TABLE "aether"."rollups"
  ADD COLUMN "stopped" bigint NOT NULL DEFAULT 0;

CREATE OR REPLACE FUNCTION aether.api_check (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
#variable_conflict use_variable
declare
    v_workflow constant bigint := case
        when args ->> 'guardrail_policy' is null then aether.find_workflow(args)
        else aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id')
    end;
    subject_row aether.subject := jsonb_populate_record(null::aether.subject, args);
    names constant text[] := aether.to_text_array(jsonb_path_query_array(subject_row.calls, '$[*].names[*]'));
    policies constant aether.policy[] := aether.get_effective_policies(
        v_workflow, args -> 'guardrail_policy', args -> 'settings', actions => names
    );
    rules constant aether.rule[] := array(
        select unnest(compiled_policy.rules) from unnest(policies) as compiled_policy
    );
    run_started_at constant timestamptz := (args ->> 'run_started_at')::timestamptz;
    is_contended boolean;
    is_preview constant boolean := (args -> 'preview')::boolean;
    violations jsonb;
    approvals jsonb := '[]'::jsonb;
    denial_violations jsonb;
    has_new_request boolean := false;
    response jsonb;
begin
    if policies = '{}' then
        return '{"mode": "none", "stored_mode": "none", "verdict": "pass"}'::jsonb;
    end if;
    -- Each attempt of a run has its own incidents, approvals and per-run limits.
    subject_row.run_id := aether.resolve_attempt(v_workflow, subject_row.run_id, run_started_at);
    if subject_row.run_id <> args ->> 'run_id' then
        args := args || jsonb_build_object('run_id', subject_row.run_id);
    end if;
    -- Serialise checks of an action that has a limit or requires approval, so that none reads stale usage. Locks are
    -- acquired in name order to avoid deadlocks.
    perform aether.acquire_advisory_lock(v_workflow, 'action ' || name) from (
        select distinct name from unnest(names) as name, unnest(rules) as rule_row
        where rule_row.rule_type = 'limit' and rule_row.target = name
            or rule_row.rule_type = 'approval' and rule_row.spec -> 'pinned' ? name order by name
    ) as contended;
    is_contended := found;

    -- A resumed run inherits the call order and limit usage of the paused runs.
    if args ->> 'resumes_run_id' is not null then
        select resume_chain.resumed, subject_row.succeeded || resume_chain.succeeded
        into subject_row.resumed, subject_row.succeeded
        from aether.get_resumed_runs(v_workflow, args ->> 'resumes_run_id') as resume_chain;
    end if;
    -- Evaluate as if approved, so that no approval is requested for a call that another rule blocks.
    subject_row.approved := (
        select jsonb_object_agg(name, requirement.proposal -> 'names')
        from aether.select_calls_requiring_approval(v_workflow, policies, args -> 'proposals') as requirement,
            jsonb_array_elements_text(requirement.proposal -> 'names') as name
    );
    perform aether.compact_limit_usage(v_workflow, rules, array[subject_row]);
    subject_row.started_at := clock_timestamp();
    violations := coalesce(
        (
            select evaluation.violations
            from aether.evaluate_policies(
                v_workflow, policies, array[subject_row], args -> 'reported', is_preview
            ) as evaluation
        ), '[]'
    );
    if is_contended or violations <> '[]' then -- any other check writes nothing
        perform aether.register_attempt(v_workflow, subject_row.run_id, run_started_at);
    end if;
    if subject_row.approved is not null and not violations @> '[{"verdict": "block"}]' then
        select * into approvals, denial_violations, has_new_request
        from aether.resolve_approvals(v_workflow, policies, args);
        violations := aether.rank_violations(denial_violations || violations);
    end if;

    if violations <> '[]' then
        violations := to_jsonb(array(
            select violation || jsonb_build_object('stopped', violations @> '[{"verdict": "block"}]')
            from jsonb_array_elements(violations) as violation
        ));
    end if;

    response := aether.build_guardrail_result(policies, violations) || jsonb_build_object(
        'stored_mode', case when (policies[1]).source = 'stored' then (policies[1]).mode else 'none' end,
        'approvals', approvals, 'requested', has_new_request
    );
    if response ->> 'verdict' = 'block' then
        perform aether.record_incident(
            v_workflow, args ->> 'environment', subject_row, policies, violations, jsonb_array_length(subject_row.calls)
        );
    elsif approvals @> '[{"state": "pending"}]' then
        return response || '{"verdict": "block", "pending": true}';
    elsif not is_preview then
        perform aether.record_limit_usage(v_workflow, rules, array[subject_row], args -> 'reported');
        if violations <> '[]' then
            perform aether.record_incident(v_workflow, args ->> 'environment', subject_row, policies, violations, 0);
        end if;
    end if;
    return response;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_history (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    page_size constant integer := (args -> 'limit')::integer;
    v_workflow constant bigint := aether.find_workflow(args);
    run_ids constant text[] := aether.find_runs(v_workflow, args, page_size + 1);
begin
    return json_build_object(
        'items', (
            select coalesce(json_agg(item order by started_at desc, attempt_id desc), '[]') from (
                select
                    aether.get_run_id(r.run_id) as run_id, r.run_id as attempt_id,
                    r.started_at, r.environment, r.status, r.agent_name, r.workflow_version, r.session_id,
                    r.user_id, r.tags, r.step_count, r.latency_ms, r.input_tokens, r.output_tokens, r.cost_usd,
                    r.incomplete, r.simulated, a.position is not null as assessed, a.risk_score, a.severity,
                    coalesce(a.signal_kinds, '{}') as signal_kinds, a.guardrail_verdict, a.guardrail_stopped
                from unnest(run_ids[:page_size]) as matched (id)
                cross join lateral (
                    select * from aether.runs where workflow = v_workflow and run_id = matched.id offset 0
                ) as r
                left join lateral (
                    select * from aether.assessments where workflow = r.workflow and run_id = r.run_id offset 0
                ) as a on true
            ) as item
        ),
        'next', (
            select (to_json(started_at) #>> '{}') || ' ' || run_id from aether.runs
            where workflow = v_workflow and run_id = run_ids[page_size] and cardinality(run_ids) > page_size
        )
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_history_totals (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    max_runs constant integer := 10000;
    v_workflow constant bigint := aether.find_workflow(args);
    run_ids constant text[] := aether.find_runs(v_workflow, args, max_runs + 1);
begin
    return (
        select to_json(totals) from (
            select
                count(*) as runs, cardinality(run_ids) > max_runs as capped,
                count(*) filter (where status = 'success') as successes,
                count(*) filter (where severity in ('medium', 'high', 'critical')) as flagged,
                count(*) filter (where guardrail_verdict <> 'pass') as violating,
                count(*) filter (where guardrail_verdict <> 'pass' and guardrail_stopped) as stopped,
                percentile_cont(0.5) within group (order by latency_ms) as median_latency_ms,
                percentile_cont(0.95) within group (order by latency_ms) as p95_latency_ms,
                sum(cost_usd) as cost_usd, count(cost_usd) as priced_runs
            from unnest(run_ids[:max_runs]) as matched (id)
            cross join lateral (
                select * from aether.runs where workflow = v_workflow and run_id = matched.id offset 0
            ) as r
            left join lateral (
                select severity, guardrail_verdict, guardrail_stopped from aether.assessments
                where workflow = r.workflow and run_id = r.run_id offset 0
            ) as a on true
        ) as totals
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_timeline (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    max_periods constant integer := 1000;
    max_days_at_hourly_grain constant integer := 7;
    v_grain constant text := coalesce(args ->> 'grain', (
        select case when count(distinct period) > max_days_at_hourly_grain then 'day' else 'hour' end
        from aether.rollups
        where workflow = v_workflow and grain = 'day'
            and period >= coalesce((args ->> 'since')::timestamptz, '-infinity')
    ));
begin
    return jsonb_build_object('grain', v_grain, 'items', array(
        select to_jsonb(period_totals) from (
            select
                period, sum(runs) as runs, sum(successes) as successes, sum(failures) as failures,
                sum(flagged) as flagged, sum(warned) as warned, sum(blocked) as blocked, sum(stopped) as stopped,
                sum(steps)::float8 / sum(runs) as mean_steps,
                sum(latency_ms) / nullif(sum(runs_with_latency), 0) as mean_latency_ms,
                sum(tokens)::float8 / nullif(sum(runs_with_tokens), 0) as mean_tokens,
                sum(cost_usd) / nullif(sum(priced_runs), 0) as mean_cost_usd
            from aether.rollups
            where workflow = v_workflow and grain = v_grain and runs > 0
                and period >= coalesce(date_trunc(v_grain, (args ->> 'since')::timestamptz), '-infinity')
                and (args ->> 'environment' is null or environment = args ->> 'environment')
            group by period order by period desc limit max_periods
        ) as period_totals order by period
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.assess_run_batch (
  baseline_row aether.baselines,
  run_ids      text[],
  p_lag        integer
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    perform aether.subtract_approval_wait_time(baseline_row.workflow, run_ids);
    with verdicts as materialized (select * from aether.evaluate_runs(baseline_row, run_ids)),
    run_signals as materialized (select * from aether.detect_signals(baseline_row, run_ids))
    insert into aether.assessments (
        workflow, baseline, position, started_at, run_id, lag, risk_score, severity, baseline_run_count,
        signal_kinds, signals, explanations, guardrail_verdict, guardrail_result, guardrail_stopped
    )
    select
        baseline_row.workflow, baseline_row.id, baseline_row.assessed_runs + batch_run.run_number,
        (
            select started_at from aether.runs
            where runs.workflow = baseline_row.workflow and runs.run_id = batch_run.run_id
        ),
        run_id, p_lag, run_signals.risk_score, run_signals.severity, run_signals.baseline_run_count,
        array(select distinct signal ->> 'kind' from jsonb_array_elements(run_signals.signals) as signal order by 1),
        nullif(run_signals.signals, '[]'), nullif(run_signals.explanations, '[]'), verdicts.verdict, verdicts.result,
        (verdicts.result ->> 'stopped')::boolean
    from unnest(run_ids) with ordinality as batch_run (run_id, run_number)
    left join run_signals using (run_id)
    left join verdicts using (run_id);

    perform aether.detect_shifts(baseline_row, run_ids);
    perform aether.raise_run_alerts(baseline_row, run_ids);
    perform aether.update_rollups(baseline_row.workflow, run_ids, 1);
    perform aether.link_run_decisions(baseline_row.workflow, run_ids);
    update aether.baselines
    set assessed_runs = assessed_runs + cardinality(run_ids), assessed_at = clock_timestamp(),
        backoff_level = greatest(backoff_level - 1, 0)
    where id = baseline_row.id;
end $function$;

CREATE OR REPLACE FUNCTION aether.backfill_stopped_flags()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
declare
    batch_size constant integer := 200;
    v_workflow constant bigint := (select min(workflow) from aether.incidents where stopped is null);
    incident record;
    check_violations jsonb;
    is_counted boolean;
begin
    -- Assessment and deletion take the same locks before they change rollups.
    perform from aether.baselines where workflow = v_workflow order by id for no key update;
    for incident in
        select i.*, coalesce(run.calls, '[]') as calls, run.started_at, run.environment as run_environment, not exists (
            select from aether.approvals where workflow = v_workflow and outcome_run_id = i.run_id and state = 'used'
        ) as has_no_approved_call
        from (
            select * from aether.incidents where workflow = v_workflow and stopped is null
            order by id limit batch_size for no key update
        ) as i
        left join aether.runs as run on run.workflow = v_workflow and run.run_id = i.run_id
    loop
        check_violations := aether.fill_stopped_flags(incident.violations, incident.stopped_calls > 0);
        update aether.incidents set stopped = (aether.rank_violations(
            aether.mark_stopped_violations(violations, incident.calls, check_violations, incident.has_no_approved_call)
        ) #> '{0,stopped}')::boolean
        where workflow = v_workflow and id = incident.id;
        update aether.assessments set guardrail_stopped = (aether.rank_violations(aether.mark_stopped_violations(
            guardrail_result -> 'violations', incident.calls, check_violations, incident.has_no_approved_call
        )) #> '{0,stopped}')::boolean
        where workflow = v_workflow and run_id = incident.run_id and guardrail_stopped is null
        returning guardrail_stopped and guardrail_verdict <> 'pass' into is_counted;
        if is_counted then
            update aether.rollups set stopped = stopped + 1
            where workflow = v_workflow and environment = incident.run_environment and (grain, period) in (
                ('hour', date_trunc('hour', incident.started_at, 'UTC')),
                ('day', date_trunc('day', incident.started_at, 'UTC'))
            );
        end if;
    end loop;
    return (v_workflow is not null)::integer;
end $function$;

CREATE OR REPLACE FUNCTION aether.build_guardrail_result (
  policies   aether.policy[],
  violations jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    worst_violation constant jsonb := violations -> 0;
begin
    return jsonb_build_object(
        'policy_id', case
            when worst_violation is null then (policies[1]).policy_id else worst_violation ->> 'policy_id'
        end,
        'policy_version', (policies[1]).version, 'mode', coalesce(worst_violation ->> 'mode', (policies[1]).mode),
        'verdict', coalesce(worst_violation ->> 'verdict', 'pass'), 'stopped', worst_violation -> 'stopped',
        'violations', violations,
        'graph_explanations', case when worst_violation is null then '{}' else array(
            select jsonb_build_object(
                'signal_kind', violation -> 'kind', 'current_state', violation -> 'value',
                'baseline_state', violation -> 'expected',
                'graph_facts', array[concat('Step ' || (violation ->> 'step_id') || ': ', violation ->> 'summary')]
            )
            from jsonb_array_elements(violations) as violation
        ) end
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.evaluate_late_calls (
  p_workflow   bigint,
  p_run_id     text,
  p_facts      text[],
  p_fact_steps text[],
  p_calls      jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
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
end $function$;

CREATE OR REPLACE FUNCTION aether.evaluate_policies (
  p_workflow               bigint,
  policies                 aether.policy[],
  subjects                 aether.subject[],
  reported_usage           jsonb,
  ignore_missing_arguments boolean          DEFAULT false
)
  RETURNS TABLE (
    subject_index bigint,
    violations    jsonb
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
#variable_conflict use_column
declare
    max_violations_per_rule constant integer := 100;
    compiled_policy aether.policy;
    charges aether.limit_charge[];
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
            policy_violations := policy_violations || array(
                select violation from aether.find_limit_violations(
                    compiled_policy.rules,
                    charges || aether.get_prior_charges(
                        p_workflow, compiled_policy.rules, subjects, charges, reported_usage
                    )
                ) as violation, lateral (select compiled_policy.rules[violation.rule_index]) as limit_rule (rule_row)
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
            and not (is_approved and (compiled_policy.rules[rule_index]).rule_type = 'approval');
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
end $function$;

CREATE OR REPLACE FUNCTION aether.evaluate_run_group (
  baseline_row aether.baselines,
  policies     aether.policy[],
  run_ids      text[]
)
  RETURNS TABLE (
    run_id  text,
    verdict text,
    result  jsonb
  )
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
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
        if evaluated_run.violations <> '[]' then
            evaluated_run.violations := aether.rank_violations(aether.mark_stopped_violations(
                evaluated_run.violations, (subjects[evaluated_run.run_index]).calls,
                coalesce(evaluated_run.check_violations, '[]')
            ));
            perform aether.record_incident(
                baseline_row.workflow, baseline_row.environment, subjects[evaluated_run.run_index], policies,
                evaluated_run.violations, 0
            );
        end if;
        all_violations := coalesce(
            evaluated_run.violations || evaluated_run.check_violations, evaluated_run.violations,
            evaluated_run.check_violations
        );
        if all_violations is null then
            result := pass_result;
        else
            result := aether.build_guardrail_result(policies, aether.rank_violations(all_violations));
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
end $function$;

CREATE OR REPLACE FUNCTION aether.fill_stopped_flags (
  violations jsonb,
  is_stopped boolean
)
  RETURNS jsonb
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    return to_jsonb(array(
        select jsonb_build_object('stopped', is_stopped) || violation from jsonb_array_elements(violations) as violation
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.find_call_violations (
  rules    aether.rule[],
  subjects aether.subject[]
)
  RETURNS SETOF aether.violation
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_nestloop TO 'off'
  SET enable_mergejoin TO 'off'
  SET jit TO 'off'
  AS $function$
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
end $function$;

CREATE OR REPLACE FUNCTION aether.get_assessment (
  p_workflow bigint,
  p_run_id   text
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    assessment aether.assessments;
begin
    select * into assessment from aether.assessments where workflow = p_workflow and run_id = p_run_id;
    if assessment.position is null then
        return jsonb_build_object(
            'run_id', aether.get_run_id(p_run_id), 'assessed', false,
            'reason', coalesce('set aside after an error: ' || assessment.error, 'waiting for its turn')
        );
    end if;
    return jsonb_build_object(
        'run_id', aether.get_run_id(p_run_id), 'assessed', true,
        'risk_score', assessment.risk_score, 'severity', assessment.severity,
        'baseline_run_count', assessment.baseline_run_count, 'lag', assessment.lag,
        'signals', coalesce(assessment.signals, '[]'), 'graph_explanations', coalesce(assessment.explanations, '[]'),
        'guardrail_result', assessment.guardrail_result || jsonb_build_object('stopped', assessment.guardrail_stopped)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.mark_stopped_violations (
  violations       jsonb,
  calls            jsonb,
  check_violations jsonb,
  match_names      boolean DEFAULT true
)
  RETURNS jsonb
  LANGUAGE plpgsql
  IMMUTABLE
  STRICT
  SET search_path TO ''
  AS $function$
declare
    name_kinds constant text := '^(blocked_|approval_required|(action|function|tool)_guardrail)';
    call_kinds constant text := '^(function_contract|argument_|required_order|(call|sum)_limit|decision_)';
begin
    return to_jsonb(array(
        select violation || jsonb_build_object('stopped', coalesce(
            (
                select bool_and((call ->> 'status' in ('blocked', 'paused')) is true)
                from jsonb_array_elements(case
                    when match_names and violation ->> 'kind' ~ name_kinds
                        then jsonb_path_query_array(calls, '$[*] ? (@.names[*] == $value)', violation)
                    when violation ? 'step_id' and violation ->> 'kind' ~ (name_kinds || '|' || call_kinds)
                        then jsonb_path_query_array(calls, '$[*] ? (@.step == $step_id)', violation)
                end) as call
            ),
            check_violations @> jsonb_build_array(jsonb_build_object('rule', violation -> 'rule', 'stopped', true))
        ))
        from jsonb_array_elements(violations) as violation
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.rank_violations (
  violations jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
begin
    return to_jsonb(array(
        select violation from (
            select distinct on (
                violation -> 'source', violation -> 'rule', violation -> 'value', violation -> 'verdict'
            ) violation, violation_index
            from jsonb_array_elements(violations) with ordinality as violation_list (violation, violation_index)
            order by violation -> 'source', violation -> 'rule', violation -> 'value', violation -> 'verdict',
                violation -> 'stopped', violation_index
        ) as distinct_violations
        order by array_position('{block,warn,pass}', violation ->> 'verdict'), violation -> 'stopped', violation_index
        limit 100
    ));
end $function$;

CREATE OR REPLACE FUNCTION aether.record_incident (
  p_workflow         bigint,
  p_environment      text,
  subject_row        aether.subject,
  policies           aether.policy[],
  p_violations       jsonb,
  stopped_call_count integer
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    incident aether.incidents;
    previous_verdict text := 'pass';
    was_stopped boolean := false;
    worst_violation jsonb := p_violations -> 0;
begin
    insert into aether.incidents (
        workflow, policy_version, stopped_calls, run_id, environment, policy_id, mode, verdict, violations, stopped
    )
    values (
        p_workflow, coalesce((policies[1]).version, 0), stopped_call_count, subject_row.run_id, p_environment,
        worst_violation ->> 'policy_id', worst_violation ->> 'mode', worst_violation ->> 'verdict', p_violations,
        (worst_violation -> 'stopped')::boolean
    )
    on conflict (workflow, run_id, policy_version) do nothing returning * into incident;
    if not found then -- an earlier check or evaluation of this run created the incident
        select * into incident from aether.incidents
        where workflow = p_workflow and run_id = subject_row.run_id
            and policy_version = coalesce((policies[1]).version, 0) for update;
        previous_verdict := incident.verdict;
        was_stopped := coalesce(incident.stopped, incident.stopped_calls > 0);
        incident.violations := aether.rank_violations(
            aether.fill_stopped_flags(incident.violations, was_stopped) || p_violations
        );
        worst_violation := incident.violations -> 0;
        update aether.incidents
        set violations = incident.violations, stopped_calls = stopped_calls + stopped_call_count,
            policy_id = worst_violation ->> 'policy_id', stopped = (worst_violation -> 'stopped')::boolean,
            mode = worst_violation ->> 'mode', verdict = worst_violation ->> 'verdict'
        where workflow = p_workflow and id = incident.id;
    end if;
    -- Imported runs trigger no webhook.
    if (
        worst_violation ->> 'verdict' <> previous_verdict
        or previous_verdict <> 'pass' and was_stopped and worst_violation -> 'stopped' = 'false'
    ) and not aether.is_imported(
        greatest(
            subject_row.started_at,
            (select finished_at from aether.runs where workflow = p_workflow and run_id = subject_row.run_id)
        ),
        now()
    ) then
        perform aether.enqueue_webhook_event(
            p_workflow, 'incident',
            case worst_violation -> 'stopped' when 'true' then 'Stopped: ' else 'Violated, not stopped: ' end
            || (worst_violation ->> 'summary'),
            subject_row.run_id,
            jsonb_build_object(
                'incident_id', incident.id, 'verdict', worst_violation -> 'verdict', 'rule', worst_violation -> 'rule',
                'policy_version', (policies[1]).version, 'environment', p_environment,
                'stopped', worst_violation -> 'stopped'
            )
        );
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.serialize_attempts (
  p_workflow bigint,
  p_run_id   text
)
  RETURNS json
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select json_agg(summary order by summary.started_at) from (
        select attempt.attempt_id, attempt.started_at, r.status, a.guardrail_verdict, a.guardrail_stopped
        from aether.list_attempts(p_workflow, p_run_id) as attempt
        cross join lateral (
            select status from aether.runs where workflow = p_workflow and run_id = attempt.attempt_id offset 0
        ) as r
        left join lateral (
            select guardrail_verdict, guardrail_stopped from aether.assessments
            where workflow = p_workflow and run_id = attempt.attempt_id offset 0
        ) as a on true
        where attempt.is_stored
    ) as summary;
$function$;

CREATE OR REPLACE FUNCTION aether.update_rollups (
  p_workflow bigint,
  run_ids    text[],
  sign       integer
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    with batch as materialized (
        select assessed_run.* from unnest(run_ids) as requested (id), lateral (
            select
                r.started_at, r.environment, r.status, r.simulated, r.step_count, r.latency_ms, r.cost_usd, r.user_id,
                r.input_tokens + r.output_tokens as tokens, r.model_usage, a.severity, a.guardrail_verdict,
                a.guardrail_stopped
            from aether.runs as r inner join aether.assessments as a using (workflow, run_id)
            where workflow = p_workflow and run_id = requested.id and a.position is not null
            offset 0
        ) as assessed_run
    ),
    upserted_rollups as (
        insert into aether.rollups as total
        select
            p_workflow, grain, date_trunc(grain, started_at, 'UTC'), environment,
            sign * count(*),
            sign * count(*) filter (where status = 'success'),
            sign * count(*) filter (where status = 'failed'),
            sign * count(*) filter (where severity in ('medium', 'high', 'critical')),
            sign * count(*) filter (where guardrail_verdict = 'warn'),
            sign * count(*) filter (where guardrail_verdict = 'block'),
            sign * count(*) filter (where simulated),
            sign * sum(step_count),
            sign * count(latency_ms), sign * coalesce(sum(latency_ms), 0),
            sign * count(tokens), sign * coalesce(sum(tokens), 0),
            sign * count(cost_usd), sign * coalesce(sum(cost_usd), 0),
            sign * count(*) filter (where guardrail_stopped and guardrail_verdict <> 'pass')
        from batch, unnest(array['hour', 'day']) as grain
        group by 2, 3, 4
        on conflict (workflow, grain, period, environment) do update set
            runs = total.runs + excluded.runs,
            successes = total.successes + excluded.successes,
            failures = total.failures + excluded.failures,
            flagged = total.flagged + excluded.flagged,
            warned = total.warned + excluded.warned,
            stopped = total.stopped + excluded.stopped,
            blocked = total.blocked + excluded.blocked,
            simulated = total.simulated + excluded.simulated,
            steps = total.steps + excluded.steps,
            runs_with_latency = total.runs_with_latency + excluded.runs_with_latency,
            latency_ms = total.latency_ms + excluded.latency_ms,
            runs_with_tokens = total.runs_with_tokens + excluded.runs_with_tokens,
            tokens = total.tokens + excluded.tokens,
            priced_runs = total.priced_runs + excluded.priced_runs,
            cost_usd = total.cost_usd + excluded.cost_usd
    )
    insert into aether.daily_usage as total
    select
        p_workflow, (started_at at time zone 'UTC')::date, environment, model_totals.model, coalesce(user_id, ''),
        sign * sum(model_totals.calls), sign * sum(model_totals.unpriced_calls), sign * sum(model_totals.input_tokens),
        sign * sum(model_totals.output_tokens), sign * sum(model_totals.cached_input_tokens),
        sign * sum(model_totals.cost_usd)
    from batch, jsonb_to_recordset(model_usage) as model_totals (
        model text, calls bigint, unpriced_calls bigint, input_tokens bigint, output_tokens bigint,
        cached_input_tokens bigint, cost_usd float8
    )
    group by 2, 3, 4, 5
    on conflict (workflow, day, environment, model, user_id) do update set
        calls = total.calls + excluded.calls,
        unpriced_calls = total.unpriced_calls + excluded.unpriced_calls,
        input_tokens = total.input_tokens + excluded.input_tokens,
        output_tokens = total.output_tokens + excluded.output_tokens,
        cached_input_tokens = total.cached_input_tokens + excluded.cached_input_tokens,
        cost_usd = total.cost_usd + excluded.cost_usd;
end $function$;

CREATE OR REPLACE VIEW "public"."aether_experiments" WITH (security_invoker=true) AS  SELECT w.tenant_id,
    w.workflow_id,
    totals.runs,
    totals.success_rate,
    totals.flagged_runs,
    totals.violating_runs,
    totals.mean_latency_ms,
    totals.cost_usd,
    totals.priced_runs,
    totals.simulated,
    ( SELECT max(r.started_at) AS max
           FROM aether.runs r
          WHERE (r.workflow = w.id)) AS last_seen_at,
    ( SELECT count(*) AS count
           FROM aether.alerts a
          WHERE ((a.workflow = w.id) AND (a.closed_at IS NULL) AND (a.state = 'open'::text))) AS open_alerts,
    w.id AS workflow_key,
    totals.stopped_runs
   FROM (aether.workflows w
     CROSS JOIN LATERAL ( SELECT (COALESCE(sum(d.runs), (0)::numeric))::bigint AS runs,
            ((sum(d.successes))::double precision / (NULLIF(sum(d.runs), (0)::numeric))::double precision) AS success_rate,
            (COALESCE(sum(d.flagged), (0)::numeric))::bigint AS flagged_runs,
            (COALESCE(sum((d.warned + d.blocked)), (0)::numeric))::bigint AS violating_runs,
            (COALESCE(sum(d.stopped), (0)::numeric))::bigint AS stopped_runs,
            (sum(d.latency_ms) / (NULLIF(sum(d.runs_with_latency), (0)::numeric))::double precision) AS mean_latency_ms,
                CASE
                    WHEN (sum(d.priced_runs) > (0)::numeric) THEN sum(d.cost_usd)
                    ELSE NULL::double precision
                END AS cost_usd,
            (COALESCE(sum(d.priced_runs), (0)::numeric))::bigint AS priced_runs,
            COALESCE((sum(d.simulated) > (0)::numeric), false) AS simulated
           FROM aether.rollups d
          WHERE ((d.workflow = w.id) AND (d.grain = 'day'::text))) totals)
  WHERE (w.workflow_id <> ''::text);

CREATE OR REPLACE VIEW "public"."aether_incidents" WITH (security_invoker=true) AS  SELECT w.tenant_id,
    w.workflow_id,
    i.environment,
    i.run_id,
    i.id,
    i.created_at,
    i.policy_id,
    NULLIF(i.policy_version, 0) AS policy_version,
    i.mode,
    i.verdict,
    i.stopped_calls,
    i.violations,
    (i.violations #>> '{0,summary}'::text[]) AS summary,
    i.accepted_at,
    i.accepted_by,
    i.note,
    COALESCE(i.stopped, (i.stopped_calls > 0)) AS stopped
   FROM (aether.workflows w
     JOIN aether.incidents i ON ((w.id = i.workflow)));

CREATE OR REPLACE VIEW "public"."aether_observations" WITH (security_invoker=true) AS  SELECT w.tenant_id,
    w.workflow_id,
    r.environment,
    r.run_id,
    r.agent_name,
    r.workflow_version,
    r.session_id,
    r.user_id,
    r.tags,
    r.status,
    r.started_at,
    r.finished_at,
    r.received_at,
    r.step_count,
    r.latency_ms,
    r.payload_bytes,
    r.input_tokens,
    r.output_tokens,
    r.cost_usd,
    r.incomplete,
    r.simulated,
    (a."position" IS NOT NULL) AS assessed,
    a.risk_score,
    a.severity,
    a.baseline_run_count,
    a.signal_kinds,
    a.signals,
    a.guardrail_verdict,
    a.guardrail_result,
    a.error AS assessment_error,
    r.body AS run,
    r.workflow AS workflow_key,
    regexp_replace(r.run_id, '~attempt-[0-9]{8}T[0-9]{12}Z$'::text, ''::text) AS original_run_id,
    a.guardrail_stopped
   FROM ((aether.workflows w
     JOIN aether.runs r ON ((w.id = r.workflow)))
     LEFT JOIN aether.assessments a ON (((r.workflow = a.workflow) AND (r.run_id = a.run_id))));

CREATE INDEX incidents_to_backfill ON aether.incidents USING btree (workflow, id)
  WHERE (stopped IS NULL);

COMMENT ON VIEW "public"."aether_experiments" IS 'One row for each workflow, with totals over its assessed runs.';

COMMENT ON VIEW "public"."aether_incidents" IS 'One row for each run that violated a rule, per policy version.';

COMMENT ON VIEW "public"."aether_observations" IS 'One row for each attempt of a run, with its assessment.';

comment on column public.aether_experiments.stopped_runs is 'The violating runs that were stopped. The others were violated and not stopped.';
comment on column public.aether_incidents.stopped is 'True if its worst violation was stopped; false if it was violated and not stopped.';
comment on column public.aether_observations.guardrail_stopped is 'True if its worst violation was stopped, false if it was not; null with no violation.';

insert into aether.jobs ("name", "run_interval", "remaining", "last_run_at", "last_error") values ('backfill_stopped_flags', '01:00:00', '0', '2000-01-01 00:00:00+00', NULL);

-- The first batches, so that a small database needs no job run.
select aether.backfill_stopped_flags() from generate_series(1, 10);

select aether.apply_access_rules();
