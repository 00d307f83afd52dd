-- Approval requests: an operator allows one call with specific arguments.

-- Serialises an approval request as a row of public.aether_approvals.
create function aether.serialize_approval(approval aether.approvals) returns jsonb
language plpgsql stable set search_path = '' as $$
begin
    return (
        select to_jsonb(view_row) || aether.serialize_checked_run(w.id, view_row.run_id) from aether.workflows as w
        inner join public.aether_approvals as view_row using (tenant_id, workflow_id)
        where w.id = approval.workflow and view_row.id = approval.id
    );
end $$;

-- Finds and locks the request that matches a proposed call. It prefers an approved request, then a denial that
-- applies to this run, then a pending request. `claimed_ids` are the requests matched by earlier calls in the same
-- check.
create function aether.find_approval(p_workflow bigint, args jsonb, proposal jsonb, claimed_ids bigint[])
returns aether.approvals
language plpgsql set search_path = '' as $$
declare
    awaited_ids constant bigint[] := aether.to_text_array(args -> 'waiting_for')::bigint[];
    approval aether.approvals;
begin
    select * into approval from aether.approvals
    where workflow = p_workflow and digest = proposal ->> 'digest' and state in ('pending', 'approved', 'denied')
        and id <> all(claimed_ids) and (expires_at > now() or id = any(awaited_ids))
        and (state <> 'denied' or notified_at is null or outcome_run_id = args ->> 'run_id' or id = any(awaited_ids))
    order by expires_at <= now(), array_position('{approved,denied,pending}', state), id limit 1 for update;
    if approval.state <> 'denied' and coalesce(approval.max_expires_at, approval.expires_at) <= now() then
        approval.state := 'expired';
    end if;
    return approval;
end $$;

-- Makes a pending request expire when the agent stops waiting, if that is earlier. The first agent to give up ends the
-- request, so a longer wait replaces only one that has ended.
create function aether.limit_approval_wait(approval aether.approvals, wait_seconds double precision)
returns aether.approvals
language plpgsql set search_path = '' as $$
declare
    tolerance constant interval := interval '1 second'; -- so that network latency causes no write on each poll
    policy_expiry constant timestamptz := coalesce(approval.max_expires_at, approval.expires_at);
    deadline constant timestamptz := least(policy_expiry, now() + make_interval(secs => wait_seconds));
begin
    if approval.expires_at <= now() or deadline < approval.expires_at - tolerance then
        update aether.approvals set expires_at = deadline, max_expires_at = policy_expiry
        where workflow = approval.workflow and id = approval.id
        returning * into approval;
    end if;
    return approval;
end $$;

-- Creates an approval request and notifies webhooks. Returns null if the workflow is at max_pending_requests.
create function aether.request_approval(p_workflow bigint, args jsonb, proposal jsonb, compiled_policy aether.policy)
returns aether.approvals
language plpgsql set search_path = '' as $$
declare
    max_pending_requests constant integer := 1000;
    approval aether.approvals;
begin
    insert into aether.approvals (
        workflow, expires_at, policy_version, run_id, environment, user_id, action, digest, arguments, reason
    )
    select
        p_workflow, now() + compiled_policy.approval_ttl, compiled_policy.version, args ->> 'run_id',
        args ->> 'environment', args ->> 'user_id', proposal ->> 'action', proposal ->> 'digest', proposal -> 'shown',
        proposal #>> '{source_approval,reason}'
    where (
        select count(*) from aether.approvals where workflow = p_workflow and state = 'pending' and expires_at > now()
    ) < max_pending_requests
    returning * into approval;
    if found then
        approval := aether.limit_approval_wait(approval, (args ->> 'wait_seconds')::double precision);
        perform aether.enqueue_webhook_event(
            p_workflow, 'approval_request',
            format(
                'Request %s: %s %s%s', approval.id, approval.action, left(approval.arguments::text, 300),
                '. ' || left(approval.reason, 600)
            ),
            approval.run_id, jsonb_build_object(
                'approval_id', approval.id, 'action', approval.action, 'environment', approval.environment,
                'expires_at', approval.expires_at
            )
        );
    end if;
    return approval;
end $$;

-- Subtracts the time spent waiting for approvals from the runs' latency, so that it affects neither budgets nor drift
-- detection. Overlapping waits count once. Idempotent.
create function aether.subtract_approval_wait_time(p_workflow bigint, run_ids text[]) returns void
language plpgsql set search_path = '' as $$
begin
    update aether.runs as run
    set latency_ms = least(run.latency_ms, greatest(0, 1000 * extract(epoch from run.finished_at - run.started_at - (
        select sum(upper(wait_period) - lower(wait_period)) from unnest(waits.wait_periods) as wait_period
    ))))
    from (
        select run_id, range_agg(
            tstzrange(requested_at, greatest(requested_at, used_at, notified_at), '[]')
        ) as wait_periods
        from aether.approvals
        where workflow = p_workflow and outcome_run_id = any(run_ids) and run_id = outcome_run_id
        group by run_id
    ) as waits
    where run.workflow = p_workflow and run.run_id = waits.run_id
        and run.finished_at is not null and run.latency_ms is not null;
end $$;

-- Returns the names in a finished run whose calls were all either paused for approval or executed with one.
create function aether.get_approved_names(calls jsonb, used_approvals aether.approvals[]) returns jsonb
language plpgsql immutable set search_path = '' as $$
begin
    return (
        with named_calls as (
            select call, name, (call ->> 'status' in ('blocked', 'paused')) is not true as was_executed
            from jsonb_array_elements(calls) as call, jsonb_array_elements_text(call -> 'names') as name
        ),
        -- Actions with at least as many approvals as executions.
        approved_actions as (
            select action from (
                select action, count(*) as approval_count from unnest(used_approvals) group by action
            ) as approval_counts
            where approval_count >= (select count(*) from named_calls where name = action and was_executed)
        ),
        -- A call's arguments must equal the approved ones, except for values too long to store with the call.
        call_coverage as (
            select name, call, call ->> 'status' = 'paused' or was_executed and exists (
                select from unnest(used_approvals) as approval
                where call -> 'names' ? approval.action and approval.action in (select action from approved_actions)
                    and (
                        call #>> '{names,0}' <> approval.action or not exists (
                            select from jsonb_each(call -> 'args')
                            where value <> '{}' and value is distinct from approval.used_arguments -> key
                        )
                    )
            ) as is_covered
            from named_calls
        )
        select jsonb_object_agg(name, names) from (
            select name, (array_agg(call -> 'names'))[1] as names from call_coverage
            group by name having bool_and(is_covered is true)
        ) as fully_covered
    );
end $$;

-- Lists approval requests, newest first.
create function aether.api_approvals(args jsonb) returns jsonb
language plpgsql stable set search_path = '' set plan_cache_mode = force_custom_plan as $$
declare
    fetch_limit constant integer := (args ->> 'limit')::integer + 1;
    state_filter constant text := args ->> 'state';
    id_filter constant bigint[] := aether.to_text_array(nullif(args -> 'ids', 'null'))::bigint[];
begin
    return aether.build_page(array(
        select aether.serialize_approval(approval) from (
            select approval from unnest(aether.list_workflow_keys(args)) as matching_workflow, lateral (
                select approval, id from aether.approvals as approval
                where workflow = matching_workflow and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
                    and (id_filter is null or id = any(id_filter))
                    and requested_at <@ (select aether.get_time_range(args))
                    and ((state = 'pending' and expires_at > now()) <> (args ->> 'pending')::boolean) is not true
                    and case
                        when state_filter is null then true
                        when state_filter = 'expired' then state in ('pending', 'approved') and expires_at <= now()
                        when state_filter in ('pending', 'approved') then state = state_filter and expires_at > now()
                        else state = state_filter
                    end
                order by id desc limit fetch_limit
            ) as workflow_page
            order by id desc limit fetch_limit
        ) as page_rows
    ), args);
end $$;

-- Approves a pending request, or denies a pending or unused approved one. The row lock serialises concurrent
-- decisions, and a decision that no longer applies gets a 409 error.
create function aether.api_decide_approval(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    decision constant text := args ->> 'state';
    approval aether.approvals;
begin
    select * into approval from aether.approvals
    where workflow = any(aether.list_workflow_keys(args)) and id = (args ->> 'id')::bigint for update;
    if not found then
        perform aether.raise_api_error(404, 'not_found', 'approval_id: no such request');
    elsif approval.expires_at <= now()
        or not (approval.state = 'pending' or (approval.state, decision) = ('approved', 'denied')) then
        perform aether.raise_api_error(
            409, 'conflict', format(
                'approval_id: request %s is already %s', approval.id, aether.serialize_approval(approval) ->> 'state'
            )
        );
    end if;
    update aether.approvals
    set state = decision, decided_at = now(), decided_by = args ->> 'actor', note = args ->> 'note',
        expires_at = now() + (coalesce(max_expires_at, expires_at) - coalesce(decided_at, requested_at)),
        max_expires_at = null
    where workflow = approval.workflow and id = approval.id;
    perform aether.write_audit_log(
        args || aether.serialize_approval(approval),
        case decision when 'approved' then 'approval.approve' else 'approval.deny' end,
        jsonb_build_object(
            'id', approval.id, 'action', approval.action, 'run_id', approval.run_id, 'note', args -> 'note'
        )
    );
    return aether.serialize_approval(approval);
end $$;
