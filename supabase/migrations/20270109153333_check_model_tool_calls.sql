select aether.begin_migration();

SET local check_function_bodies = off;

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
    policies constant aether.policy[] := aether.omit_inapplicable_rules(
        aether.get_effective_policies(v_workflow, args -> 'guardrail_policy', args -> 'settings', actions => names),
        names, args
    );
    rules constant aether.rule[] := array(
        select unnest(compiled_policy.rules) from unnest(policies) as compiled_policy
    );
    run_started_at constant timestamptz := (args ->> 'run_started_at')::timestamptz;
    is_contended boolean;
    evaluated_subject aether.subject;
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
    evaluated_subject := subject_row;
    if args ? 'standalone' then -- the run is one call, so a limit per run cannot be evaluated
        evaluated_subject.run_id := null;
    end if;
    violations := coalesce(
        (
            select evaluation.violations
            from aether.evaluate_policies(
                v_workflow, policies, array[evaluated_subject], args -> 'reported', is_preview
            ) as evaluation
        ), '[]'
    );
    if is_contended or violations <> '[]' then -- any other check writes nothing
        perform aether.register_attempt(v_workflow, subject_row.run_id, run_started_at);
    end if;
    -- The earlier check of a counted call consumed the approval of its action, but not one under another name.
    if subject_row.approved is not null and not violations @> '[{"verdict": "block"}]' and exists (
        select from unnest(names) as name, unnest(rules) as rule_row
        where rule_row.rule_type = 'approval' and rule_row.spec -> 'pinned' ? name
            and name is distinct from args ->> 'counted_action'
    ) then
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
        if args ? 'counted_action' and subject_row.approved is not null then
            perform aether.extend_used_approval(v_workflow, args);
        end if;
        perform aether.record_limit_usage(v_workflow, rules, array[subject_row], args -> 'reported');
        if violations <> '[]' then
            perform aether.record_incident(v_workflow, args ->> 'environment', subject_row, policies, violations, 0);
        end if;
    end if;
    return response;
end $function$;

CREATE OR REPLACE FUNCTION aether.extend_used_approval (
  p_workflow bigint,
  args       jsonb
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    tool_arguments constant jsonb := args #> '{proposals,0,arguments}';
begin
    update aether.approvals set used_arguments = tool_arguments
    where workflow = p_workflow and id = (
        select min(id) from aether.approvals as approval
        where workflow = p_workflow and outcome_run_id = args ->> 'run_id' and state = 'used'
            and action = args ->> 'counted_action' and used_arguments <> tool_arguments and not exists (
                select from jsonb_each_text(approval.used_arguments)
                where value is distinct from tool_arguments ->> key
            )
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.omit_inapplicable_rules (
  policies aether.policy[],
  names    text[],
  args     jsonb
)
  RETURNS aether.policy[]
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    is_structured_output boolean;
    compiled_policy aether.policy;
    applicable_policies aether.policy[] := '{}'::aether.policy[];
begin
    if not args ?| '{counted_action,forced}' then
        return policies;
    end if;
    is_structured_output := args ? 'forced' and not exists (
        select from unnest(policies) as policy_row, unnest(policy_row.rules) as rule_row
        where rule_row.rule_type in ('contract', 'condition', 'order', 'limit') and rule_row.target = any(names)
            or rule_row.target in ('action', 'function', 'tool') and rule_row.spec -> 'pinned' ?| names
    );
    foreach compiled_policy in array policies loop
        compiled_policy.rules := array(
            select rule_row from unnest(compiled_policy.rules) as rule_row
            where not is_structured_output
                and (rule_row.rule_type = 'limit' and rule_row.target = args ->> 'counted_action') is not true
        );
        applicable_policies := applicable_policies || compiled_policy;
    end loop;
    return applicable_policies;
end $function$;

select aether.apply_access_rules();
