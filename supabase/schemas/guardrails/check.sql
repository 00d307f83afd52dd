-- Pre-action checks: evaluating proposed calls before they execute.

-- Returns the proposed calls that require approval, each with the policy and rule that require it.
create function aether.select_calls_requiring_approval(p_workflow bigint, policies aether.policy[], proposals jsonb)
returns table (proposal jsonb, compiled_policy aether.policy, rule_index bigint)
language plpgsql stable set search_path = '' as $$
begin
    return query
    select distinct on (call.call_index) call.value || jsonb_build_object('action', name), policies[policy_index],
        rule_number::bigint
    from generate_subscripts(policies, 1) as policy_index,
        generate_subscripts((policies[policy_index]).rules, 1) as rule_number,
        lateral (select (policies[policy_index]).rules[rule_number]) as candidate_rule (rule_row),
        jsonb_array_elements(proposals) with ordinality as call (value, call_index),
        jsonb_array_elements_text(call.value -> 'names') as name
    where case
        when (rule_row).rule_type = 'approval' and (policies[policy_index]).mode = 'block'
            and (rule_row).spec -> 'pinned' ? name
            then aether.find_active_waiver(p_workflow, policies[policy_index], rule_row) is null
        when (rule_row).rule_type = 'source' then call.value -> 'source_approval' @> jsonb_build_object(
            'policy_index', policy_index, 'rule_index', rule_number, 'action', name
        )
    end
    order by call.call_index, policy_index;
end $$;

-- Finds or creates the approval request for each call that requires one. Returns the requests, and a violation for
-- each that is neither pending nor approved. Approvals are consumed only if all are granted and the check is not a
-- preview.
create function aether.resolve_approvals(
    p_workflow bigint, policies aether.policy[], args jsonb, out approvals jsonb, out denial_violations jsonb,
    out has_new_request boolean
)
language plpgsql set search_path = '' as $$
declare
    requirement record;
    approval aether.approvals;
    claimed_ids bigint[] := '{}'::bigint[];
    call_arguments jsonb[] := '{}'::jsonb[];
begin
    select '[]'::jsonb, '[]'::jsonb, false into approvals, denial_violations, has_new_request;
    for requirement in
        select * from aether.select_calls_requiring_approval(p_workflow, policies, args -> 'proposals')
    loop
        approval := aether.find_approval(p_workflow, args, requirement.proposal, claimed_ids);
        -- give_up marks the agent's final poll: it creates no request and times out a pending one.
        if approval.id is null and not (args -> 'give_up')::boolean then
            approval := aether.request_approval(p_workflow, args, requirement.proposal, requirement.compiled_policy);
            has_new_request := true;
        elsif approval.state = 'pending' and (args -> 'give_up')::boolean then
            approval.state := 'timed_out';
            update aether.approvals set state = approval.state, notified_at = now(), outcome_run_id = args ->> 'run_id'
            where workflow = p_workflow and id = approval.id;
        elsif approval.state = 'pending' then
            approval := aether.limit_approval_wait(approval, (args ->> 'wait_seconds')::double precision);
        elsif approval.state = 'denied' and approval.notified_at is null then
            update aether.approvals set notified_at = now(), outcome_run_id = args ->> 'run_id'
            where workflow = p_workflow and id = approval.id;
        end if;
        if approval.id is not null then
            claimed_ids := claimed_ids || approval.id;
            call_arguments := call_arguments || (requirement.proposal -> 'arguments');
            approvals := approvals || jsonb_build_object(
                'id', approval.id, 'action', approval.action, 'state', approval.state, 'expires_at', approval.expires_at
            );
        end if;
        if (approval.state in ('pending', 'approved')) is not true then
            denial_violations := denial_violations || aether.serialize_violation(
                p_workflow, requirement.compiled_policy, (
                    1, requirement.rule_index, requirement.proposal ->> 'step', requirement.proposal ->> 'action',
                    (requirement.proposal ->> 'action') || case
                        when approval.state = 'denied'
                            then concat(' was denied by ', approval.decided_by, ': ' || approval.note)
                        when approval.id is null and has_new_request
                            then ' needs approval, and 1,000 requests are already waiting'
                        else ' was not approved in time'
                    end || coalesce('. ' || (requirement.proposal #>> '{source_approval,reason}'), ''),
                    null, false, false
                )::aether.violation
            );
        end if;
    end loop;
    if denial_violations = '[]' and not approvals @> '[{"state": "pending"}]' and not (args -> 'preview')::boolean then
        update aether.approvals as granted
        set state = 'used', used_at = now(), outcome_run_id = args ->> 'run_id', used_arguments = call.arguments
        from unnest(claimed_ids, call_arguments) as call (id, arguments)
        where granted.workflow = p_workflow and granted.id = call.id;
    end if;
end $$;

-- Omits the rules that do not apply to a check of the calls `names`. A call that an earlier check has counted is not
-- limited again. A forced call is structured output, to which no rule applies, unless a rule names it.
create function aether.omit_inapplicable_rules(policies aether.policy[], names text[], args jsonb)
returns aether.policy[]
language plpgsql immutable set search_path = '' as $$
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
        where rule_row.rule_type in ('contract', 'condition', 'source', 'order', 'limit')
                and rule_row.target = any(names)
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
end $$;

-- Adds the arguments that a tool received, beyond those that the model requested, to the approval that the check of
-- the model's request consumed. The finished run is compared with them.
create function aether.extend_used_approval(p_workflow bigint, args jsonb) returns void
language plpgsql set search_path = '' as $$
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
end $$;

-- Evaluates proposed calls. If they are allowed, their limit usage is recorded and their approvals are consumed in
-- the same transaction. A preview consumes neither.
create function aether.api_check(args jsonb) returns jsonb
language plpgsql set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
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
    has_source_rules constant boolean := exists (select from unnest(rules) where rule_type = 'source');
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
    if has_source_rules and args ? 'can_trace' then
        return aether.build_guardrail_result(policies, '[]') || jsonb_build_object(
            'verdict', 'block', 'needs_sources', true,
            'stored_mode', case when (policies[1]).source = 'stored' then (policies[1]).mode else 'none' end
        );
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
        where (rule_row.rule_type = 'limit' or rule_row.spec -> 'require_approval' = 'true') and rule_row.target = name
            or rule_row.rule_type = 'approval' and rule_row.spec -> 'pinned' ? name order by name
    ) as contended;
    is_contended := found;

    -- A resumed run inherits the call order and limit usage of the paused runs.
    if args ->> 'resumes_run_id' is not null then
        select resume_chain.resumed, subject_row.succeeded || resume_chain.succeeded
        into subject_row.resumed, subject_row.succeeded
        from aether.get_resumed_runs(v_workflow, args ->> 'resumes_run_id') as resume_chain;
    end if;
    if has_source_rules and is_contended then
        subject_row.started_at := clock_timestamp();
        args := args || jsonb_build_object(
            'proposals', aether.mark_source_approvals(v_workflow, policies, subject_row, args -> 'proposals')
        );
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
        where (
                rule_row.rule_type = 'approval' and rule_row.spec -> 'pinned' ? name
                or args -> 'proposals' @> jsonb_build_array(
                    jsonb_build_object('source_approval', jsonb_build_object('action', name))
                )
            )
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
end $$;

-- Runs a check and verifies the caller's key in one round trip, because the agent waits for both.
create function aether.api_confirmed_check(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    response constant jsonb := aether.api_check(args);
begin
    perform aether.confirm_key(args);
    return response;
end $$;
