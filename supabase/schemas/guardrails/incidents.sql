-- Recording, listing and accepting incidents.

-- Deduplicates violations, sorts them by verdict severity and keeps the first 100. Sorting first ensures that the
-- violation that determines the verdict is kept. Within a verdict, one that was not stopped is the more severe.
create function aether.rank_violations(violations jsonb) returns jsonb
language plpgsql immutable set search_path = '' as $$
begin
    if jsonb_array_length(violations) <= 1 then
        return violations;
    end if;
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
end $$;

-- Builds a GuardrailResult from `violations`, which must be sorted most severe first.
create function aether.build_guardrail_result(policies aether.policy[], violations jsonb) returns jsonb
language plpgsql immutable set search_path = '' as $$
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
end $$;

-- Creates or updates the run's incident, and notifies webhooks if its verdict became more severe, or if a stopped
-- incident gained a violation that was not stopped.
create function aether.record_incident(
    p_workflow bigint, p_environment text, subject_row aether.subject, policies aether.policy[], p_violations jsonb,
    stopped_call_count integer
) returns void
language plpgsql set search_path = '' as $$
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
end $$;

-- The keys by which an incident or an approval request refers to its run. A check precedes the stored run.
create function aether.serialize_checked_run(p_workflow bigint, attempt_id text) returns jsonb
language plpgsql stable set search_path = '' as $$
begin
    return aether.serialize_attempt_id(attempt_id) || jsonb_build_object(
        'run_stored', exists (select from aether.runs where workflow = p_workflow and run_id = attempt_id)
    );
end $$;

-- Lists incidents, newest first.
create function aether.api_incidents(args jsonb) returns jsonb
language plpgsql stable set search_path = '' set plan_cache_mode = force_custom_plan as $$
declare
    fetch_limit constant integer := (args ->> 'limit')::integer + 1;
begin
    return aether.build_page(array(
        select (
            select to_jsonb(view_row) || aether.serialize_checked_run(w.id, run_id)
            from public.aether_incidents as view_row
            where (view_row.tenant_id, view_row.workflow_id, view_row.id) = (w.tenant_id, w.workflow_id, page_rows.id)
        )
        from (
            select i.* from unnest(aether.list_workflow_keys(args)) as matching_workflow, lateral (
                select workflow, id from aether.incidents
                where workflow = matching_workflow and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
                    and created_at <@ (select aether.get_time_range(args))
                    and (args ->> 'verdict' is null or verdict = args ->> 'verdict')
                    and (args ->> 'run_id' is null or run_id = any(array(
                        select args ->> 'run_id'
                        union select attempt_id from aether.list_attempts(matching_workflow, args ->> 'run_id')
                    )))
                order by id desc limit fetch_limit
            ) as i
            order by id desc limit fetch_limit
        ) as page_rows
        inner join aether.workflows as w on page_rows.workflow = w.id
        order by page_rows.id desc
    ), args);
end $$;

-- Accepts an incident: adds its run's facts to the learned allowlists. Pinned rules and the verdict do not change.
create function aether.api_accept_incident(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    incident aether.incidents;
    accepted_facts text[];
begin
    perform aether.acquire_advisory_lock(v_workflow, 'learning');
    select * into incident from aether.incidents where workflow = v_workflow and id = (args ->> 'id')::bigint;
    if not found then
        perform aether.raise_api_error(404, 'not_found', 'incident_id: no such incident');
    end if;
    update aether.incidents set accepted_at = now(), accepted_by = args ->> 'actor', note = args ->> 'note'
    where workflow = v_workflow and (id = incident.id or run_id = incident.run_id);
    -- The violations' facts are included because the run may never have been ingested.
    accepted_facts := aether.to_text_array(jsonb_path_query_array(incident.violations, '$[*].fact'))
        || (select facts from aether.runs where workflow = v_workflow and run_id = incident.run_id);
    update aether.learned_allowlists set last_seen_by_fact = last_seen_by_fact || (
        select coalesce(jsonb_object_agg(fact, jsonb_build_array(training_run_count, extract(epoch from now()))), '{}')
        from unnest(accepted_facts) as fact where starts_with(fact, dimension || e'\t')
    )
    where workflow = v_workflow;
    perform aether.write_audit_log(
        args, 'incident.accept',
        jsonb_build_object('id', incident.id, 'run_id', incident.run_id, 'note', args -> 'note')
    );
    return (
        select to_jsonb(view_row) || aether.serialize_checked_run(v_workflow, run_id)
        from public.aether_incidents as view_row
        where (tenant_id, workflow_id, id) = (args ->> 'tenant_id', args ->> 'workflow_id', incident.id)
    );
end $$;
