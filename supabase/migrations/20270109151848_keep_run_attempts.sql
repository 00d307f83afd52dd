select aether.begin_migration();

SET local check_function_bodies = off;

DROP FUNCTION "aether"."api_store_replay"(jsonb);

DROP FUNCTION "aether"."list_run_decisions"(bigint, text);

DROP FUNCTION "aether"."serialize_violation"(bigint, aether.policy, aether.violation);

CREATE TABLE "aether"."checked_attempts" (
  "workflow"   bigint                   NOT NULL,
  "run_id"     text                     COLLATE pg_catalog."C" NOT NULL,
  "started_at" timestamp with time zone NOT NULL,
  CONSTRAINT "checked_attempts_pkey" PRIMARY KEY (workflow, run_id)
);

CREATE TABLE "aether"."imported_waivers" (
  "workflow" bigint NOT NULL,
  "run_id"   text   COLLATE pg_catalog."C" NOT NULL,
  "rule"     text   NOT NULL,
  "waiver"   jsonb  NOT NULL,
  CONSTRAINT "imported_waivers_pkey" PRIMARY KEY (workflow, run_id, RULE)
);

ALTER TABLE "aether"."approvals"
  ADD COLUMN "imported_id" bigint;

CREATE OR REPLACE FUNCTION aether.allocate_attempt_id (
  p_workflow   bigint,
  p_run_id     text,
  p_started_at timestamp with time zone
)
  RETURNS text
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    own_id constant text := aether.build_attempt_id(p_run_id, p_started_at);
    previous_start constant timestamptz := aether.get_attempt_start(p_workflow, p_run_id);
    latest record;
    until timestamptz := 'infinity';
begin
    select started_at, received_at into latest from aether.runs where workflow = p_workflow and run_id = p_run_id;
    -- A check without started_at records under the run_id, so only its time tells which attempt made it.
    if not exists (
        select from aether.checked_attempts where workflow = p_workflow and run_id in (p_run_id, own_id)
    ) then
        until := greatest(p_started_at, latest.started_at);
        if latest.started_at > p_started_at then
            perform aether.move_guardrail_rows(p_workflow, p_run_id, own_id, until);
        elsif aether.is_imported(until, latest.received_at) then
            until := latest.received_at; -- the agent's times are not comparable with the server's
        end if;
    end if;
    if latest.started_at > p_started_at then
        return own_id;
    elsif latest.started_at is not null then
        perform aether.supersede_attempt(
            p_workflow, p_run_id, aether.build_attempt_id(p_run_id, latest.started_at), p_started_at
        );
    end if;
    if previous_start <> p_started_at then
        perform aether.move_guardrail_rows(
            p_workflow, p_run_id, aether.build_attempt_id(p_run_id, previous_start), until
        );
        if until = 'infinity' then
            perform aether.move_guardrail_rows(p_workflow, own_id, p_run_id, until);
        end if;
    end if;
    return p_run_id;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_accept_incident (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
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
        select to_jsonb(view_row) || aether.serialize_attempt_id(run_id) from public.aether_incidents as view_row
        where (tenant_id, workflow_id, id) = (args ->> 'tenant_id', args ->> 'workflow_id', incident.id)
    );
end $function$;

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

CREATE OR REPLACE FUNCTION aether.api_decision (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    d constant aether.decisions := aether.find_decision(args);
    run_workflow constant bigint := (
        select case when workflow_id = '' then aether.find_run_workflow(tenant_id, d.run_id) else id end
        from aether.workflows where id = d.workflow
    );
    attempt_id constant text := aether.find_attempt_at(run_workflow, d.run_id, d.decided_at);
begin
    return json_build_object(
        'decision', aether.serialize_decision(d),
        'steps', (select body -> 'steps' from aether.runs where workflow = run_workflow and run_id = attempt_id),
        'replays', array(
            select body || jsonb_build_object('replayed_at', replayed_at, 'replayed_by', replayed_by)
            from aether.replays where workflow = d.workflow and decision = d.id order by replayed_at desc limit 20
        )
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_export (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_records constant integer := 500;
    max_page_bytes constant integer := 3000000;
    cursor_key constant jsonb := coalesce(args ->> 'cursor', '[0]')::jsonb;
    workflow_row aether.workflows;
    record_cursor refcursor;
    item record;
    items json[] := array[]::json[];
    page_bytes bigint := 0;
    last_key jsonb;
begin
    select * into workflow_row from aether.workflows
    where tenant_id = args ->> 'tenant_id' and workflow_id = coalesce(args ->> 'workflow_id', workflow_id)
        and id >= (cursor_key -> 0)::bigint
    order by id limit 1;
    if not found then
        return json_build_object('items', items, 'next', null);
    elsif args ->> 'list' = 'runs' then
        open record_cursor for
        select jsonb_build_array(run_id) as key, body from aether.runs
        where workflow = workflow_row.id and run_id > coalesce(cursor_key ->> 1, '') order by run_id limit max_records;
    elsif args ->> 'list' = 'scores' then
        open record_cursor for
        select jsonb_build_array(run_id, name) as key, json_strip_nulls(json_build_object(
            'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id,
            'run_id', aether.get_run_id(run_id),
            'run_started_at',
            case when run_id <> aether.get_run_id(run_id) then aether.get_attempt_start(workflow, run_id) end,
            'name', name, 'value', coalesce(to_json(label), to_json(value)), 'scored_at', scored_at, 'comment', comment
        )) as body
        from aether.scores
        where workflow = workflow_row.id
            and (run_id, name) > (coalesce(cursor_key ->> 1, ''), coalesce(cursor_key ->> 2, ''))
        order by run_id, name limit max_records;
    elsif args ->> 'list' = 'approvals' then
        open record_cursor for
        select * from aether.export_approvals(workflow_row, (cursor_key ->> 1)::bigint, max_records);
    elsif args ->> 'list' = 'waived_rules' then
        open record_cursor for
        select * from aether.export_waived_rules(workflow_row, (cursor_key ->> 1)::bigint, max_records);
    elsif args ->> 'list' = 'replays' then
        open record_cursor for select * from aether.export_replays(workflow_row, cursor_key, max_records);
    else
        open record_cursor for
        select jsonb_build_array(id) as key, (
            jsonb_build_object('timestamp', extract(epoch from decided_at)) || body
            || jsonb_build_object('tenant_id', tenant_id)
        )::json as body
        from aether.decisions
        where workflow = workflow_row.id and id > coalesce((cursor_key ->> 1)::bigint, 0) order by id limit max_records;
    end if;
    loop
        fetch record_cursor into item;
        exit when not found;
        page_bytes := page_bytes + octet_length(item.body::text);
        exit when page_bytes > max_page_bytes and last_key is not null;
        items := items || item.body;
        last_key := item.key;
    end loop;
    close record_cursor;
    return json_build_object(
        'items', items,
        'next', coalesce(jsonb_build_array(workflow_row.id) || last_key, jsonb_build_array(workflow_row.id + 1))::text
    );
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
                    coalesce(a.signal_kinds, '{}') as signal_kinds, a.guardrail_verdict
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

CREATE OR REPLACE FUNCTION aether.api_import_approvals (
  batch jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    item jsonb;
    approval aether.approvals;
    rejections jsonb := '[]'::jsonb;
begin
    for item in select jsonb_array_elements(batch) loop
        approval := jsonb_populate_record(null::aether.approvals, item);
        if exists (
            select from unnest(array[approval.run_id, approval.outcome_run_id]) as run_id
            where aether.is_tombstoned(
                item ->> 'tenant_id', item ->> 'workflow_id', run_id, approval.user_id, approval.requested_at
            )
        ) then
            rejections := rejections
                || aether.build_rejection((item -> 'index')::integer, 'record_deleted', aether.get_tombstone_message());
            continue;
        end if;
        approval.workflow := aether.ensure_workflow(item ->> 'tenant_id', item ->> 'workflow_id');
        insert into aether.approvals (
            workflow, imported_id, requested_at, expires_at, decided_at, used_at, notified_at, policy_version, state,
            run_id, outcome_run_id, environment, user_id, action, digest, arguments, used_arguments, decided_by, note
        )
        select
            approval.workflow, approval.id, approval.requested_at,
            case
                when approval.state in ('pending', 'approved') then least(approval.expires_at, now())
                else approval.expires_at
            end,
            approval.decided_at, approval.used_at, approval.notified_at, approval.policy_version, approval.state,
            aether.register_imported_attempt(
                approval.workflow, approval.run_id, (item ->> 'run_started_at')::timestamptz
            ),
            aether.register_imported_attempt(
                approval.workflow, approval.outcome_run_id, (item ->> 'outcome_run_started_at')::timestamptz
            ),
            approval.environment, approval.user_id, approval.action, '', approval.arguments, approval.used_arguments,
            approval.decided_by, approval.note
        -- The deployment that exported the approval still has the original.
        where not exists (
            select from aether.approvals
            where workflow = approval.workflow and id = approval.id and requested_at = approval.requested_at
                and imported_id is null
        )
        on conflict do nothing;
        if found then
            perform aether.write_audit_log(
                item, 'approval.import',
                jsonb_build_object('action', approval.action, 'run_id', approval.run_id, 'state', approval.state)
            );
        else
            rejections := rejections || aether.build_rejection((item -> 'index')::integer, null, null);
        end if;
    end loop;
    return rejections;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_import_replays (
  batch jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    item jsonb;
    rejections jsonb := '[]'::jsonb;
begin
    for item in select jsonb_array_elements(batch) loop
        begin
            if not aether.insert_replay(
                item || jsonb_build_object('decision_id', item #> '{replay,decision_id}'), item ->> 'replayed_by',
                (item ->> 'replayed_at')::timestamptz
            ) then
                rejections := rejections || aether.build_rejection((item -> 'index')::integer, null, null);
            end if;
        exception when sqlstate 'AE404' then
            rejections := rejections || aether.build_rejection((item -> 'index')::integer, 'not_found', sqlerrm);
        end;
    end loop;
    return rejections;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_import_waived_rules (
  batch jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    item jsonb;
    v_workflow bigint;
    rejections jsonb := '[]'::jsonb;
begin
    for item in select jsonb_array_elements(batch) loop
        if aether.is_tombstoned(
            item ->> 'tenant_id', item ->> 'workflow_id', item ->> 'run_id', null,
            coalesce((item ->> 'run_started_at')::timestamptz, now())
        ) then
            rejections := rejections
                || aether.build_rejection((item -> 'index')::integer, 'record_deleted', aether.get_tombstone_message());
            continue;
        end if;
        v_workflow := aether.ensure_workflow(item ->> 'tenant_id', item ->> 'workflow_id');
        insert into aether.imported_waivers (workflow, run_id, rule, waiver)
        select
            v_workflow,
            aether.register_imported_attempt(v_workflow, item ->> 'run_id', (item ->> 'run_started_at')::timestamptz),
            key, value
        from jsonb_each(item -> 'waivers')
        on conflict do nothing;
        if found then
            perform aether.write_audit_log(item, 'waiver.import', jsonb_build_object('run_id', item -> 'run_id'));
        else
            rejections := rejections || aether.build_rejection((item -> 'index')::integer, null, null);
        end if;
    end loop;
    return rejections;
end $function$;

CREATE OR REPLACE FUNCTION aether.api_incidents (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    fetch_limit constant integer := (args ->> 'limit')::integer + 1;
begin
    return aether.build_page(array(
        select (
            select to_jsonb(view_row) || aether.serialize_attempt_id(run_id) from public.aether_incidents as view_row
            where (view_row.tenant_id, view_row.workflow_id, view_row.id) = (w.tenant_id, w.workflow_id, page_rows.id)
        )
        from (
            select i.* from unnest(aether.list_workflow_keys(args)) as matching_workflow, lateral (
                select workflow, id from aether.incidents
                where workflow = matching_workflow and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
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
end $function$;

CREATE OR REPLACE FUNCTION aether.api_run (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    stored_run aether.runs;
begin
    select * into stored_run from aether.runs
    where workflow = aether.find_workflow(args) and run_id = args ->> 'run_id';
    if not found then
        perform aether.raise_api_error(
            404, 'not_found', format('run_id: this workflow has no run %s', args -> 'run_id')
        );
    end if;
    return json_build_object(
        'run', stored_run.body,
        'attempt_id', stored_run.run_id,
        'attempts', aether.serialize_attempts(stored_run.workflow, aether.get_run_id(stored_run.run_id)),
        'assessment', aether.get_assessment(stored_run.workflow, stored_run.run_id),
        'decisions', aether.list_run_decisions(stored_run.workflow, stored_run.run_id),
        'scores', (
            select coalesce(json_object_agg(name, coalesce(to_json(label), to_json(value))), '{}')
            from aether.scores where workflow = stored_run.workflow and run_id = stored_run.run_id
        ),
        'score_comments', (
            select coalesce(json_object_agg(name, comment), '{}') from aether.scores
            where workflow = stored_run.workflow and run_id = stored_run.run_id and comment is not null
        ),
        'measures', json_build_object(
            'step_count', stored_run.step_count, 'latency_ms', stored_run.latency_ms,
            'payload_bytes', stored_run.payload_bytes, 'input_tokens', stored_run.input_tokens,
            'output_tokens', stored_run.output_tokens, 'cost_usd', stored_run.cost_usd,
            'step_costs', stored_run.step_costs, 'model_usage', coalesce(stored_run.model_usage, '[]')
        )
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_store_decisions (
  batch jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    stored_indexes integer[];
begin
    with incoming as materialized (
        select distinct on (tenant_id, decision_id) *
        from jsonb_to_recordset(batch) as (
            index integer, tenant_id text, workflow_id text, decision_id text, run_id text, name text,
            decided_at timestamptz, chosen_action text, chosen_cost numeric, cheapest_alternative text,
            cheapest_cost numeric, opportunity_costs jsonb, facts text[], body jsonb
        )
        order by tenant_id, decision_id, index
    ),
    inserted_decisions as (
        insert into aether.decisions (
            workflow, decided_at, tenant_id, decision_id, run_id, name, chosen_action, chosen_cost,
            cheapest_alternative, cheapest_cost, opportunity_costs, body
        )
        select
            coalesce(
                -- A deleted run's decision must not be linked to another run with the same id. It goes to the unnamed
                -- workflow, whose tombstone rejects it.
                case when workflow_id is null and not aether.is_tombstoned(tenant_id, '', run_id, null, decided_at)
                    then aether.find_run_workflow(tenant_id, run_id)
                end,
                aether.ensure_workflow(tenant_id, coalesce(workflow_id, ''))
            ),
            decided_at, tenant_id, decision_id, run_id, name, chosen_action, chosen_cost, cheapest_alternative,
            cheapest_cost, opportunity_costs, body
        from incoming
        on conflict do nothing
        returning workflow, id, tenant_id, decision_id
    ),
    inserted_pending_decisions as (
        insert into aether.pending_decisions (workflow, decision, run_id, facts)
        select workflow, id, run_id, facts from inserted_decisions inner join incoming using (tenant_id, decision_id)
        where facts is not null
    )
    select array(select index from inserted_decisions inner join incoming using (tenant_id, decision_id))
    into stored_indexes;

    -- A separate statement, so that its snapshot includes a duplicate that a concurrent sender has just committed.
    return (
        select coalesce(jsonb_agg(case
            when not exists (
                select from aether.decisions as d
                where d.decision_id = submitted.decision_id and d.tenant_id = submitted.tenant_id
                    and (
                        aether.is_same_content(d.body, submitted.body)
                        -- An export adds the time of a decision that was sent without one.
                        or d.decided_at = submitted.decided_at
                            and aether.is_same_content(d.body, submitted.body - 'timestamp')
                    )
            ) then aether.build_rejection(
                index, 'already_exists',
                format('decision_id: %s is already stored with a different body', to_json(decision_id))
            )
            else aether.build_rejection(index, null, null)
        end), '[]')
        from jsonb_to_recordset(batch) as submitted (
            index integer, tenant_id text, decision_id text, decided_at timestamptz, body jsonb
        )
        where index <> all(stored_indexes)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_store_open_runs (
  batch jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    insert into aether.open_runs as existing (workflow, run_id, environment, started_at, step_count, last_step)
    select distinct on (1, 2)
        aether.ensure_workflow(tenant_id, workflow_id), run_id, environment, started_at, step_count, last_step
    from jsonb_to_recordset(batch) as (
        tenant_id text, workflow_id text, run_id text, environment text, started_at timestamptz, step_count bigint,
        last_step text
    )
    order by 1, 2, started_at desc, step_count desc
    on conflict (workflow, run_id) do update
    set step_count = excluded.step_count, last_step = excluded.last_step, reported_at = now(),
        environment = excluded.environment, started_at = excluded.started_at
    where (excluded.started_at, excluded.step_count) >= (existing.started_at, existing.step_count);
    select '[]'::jsonb;
$function$;

CREATE OR REPLACE FUNCTION aether.api_store_replay (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    select aether.insert_replay(args, args ->> 'actor', now());
    select jsonb_build_object('replay_id', args #> '{replay,replay_id}');
$function$;

CREATE OR REPLACE FUNCTION aether.api_store_scores (
  batch jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    insert into aether.scores as existing
    select distinct on (1, 2, 3)
        workflow,
        case when run_started_at is null then run_id else aether.find_attempt(workflow, run_id, run_started_at) end,
        name, value, label, coalesce(scored_at, now()), comment
    from jsonb_to_recordset(batch) as (
        index integer, tenant_id text, workflow_id text, run_id text, name text, value float8, label text,
        scored_at timestamptz, comment text, run_started_at timestamptz
    ), aether.ensure_workflow(tenant_id, workflow_id) as workflow
    order by 1, 2, 3, 6 desc, index desc
    on conflict (workflow, run_id, name) do update
    set value = excluded.value, label = excluded.label, scored_at = excluded.scored_at, comment = excluded.comment
    where excluded.scored_at >= existing.scored_at;
    select '[]'::jsonb;
$function$;

CREATE OR REPLACE FUNCTION aether.apply_retention()
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    run_batch_size constant integer := 500;
    record_batch_size constant integer := 2000;
    relation text;
    time_column text;
    deleted_count bigint;
    unfinished_table_count integer := 0;
begin
    perform aether.delete_runs(workflow, aether.list_expired_runs(workflow, cutoff, run_batch_size), false)
    from (
        select * from aether.list_retention_cutoffs() as cutoffs
        where aether.list_expired_runs(workflow, cutoff, 1) <> '{}'
        order by random() limit 1
    ) as selected_workflow;
    if found then
        return 1;
    end if;
    for relation, time_column in
        values ('scores', 'scored_at'), ('decisions', 'decided_at'), ('open_runs', 'reported_at'),
            ('drop_reports', 'reported_at'), ('incidents', 'created_at'), ('approvals', 'expires_at'),
            ('deliveries', 'next_attempt_at'), ('alerts', 'closed_at'), ('traces', 'due_at'),
            ('checked_attempts', 'started_at')
    loop
        -- The tables have different keys, and (tableoid, ctid) identifies a row of any of them within a statement.
        -- `is true` makes the subquery a hashed filter. As a join, it could be planned as a quadratic nested loop.
        execute format($q$
            with batch as materialized (
                select expired.tableoid, expired.ctid
                from aether.list_retention_cutoffs() as cutoffs inner join aether.%1$I as expired using (workflow)
                where expired.%2$I < cutoff and %3$s limit $1
            )
            delete from aether.%1$I
            where ctid = any(array(select ctid from batch)) and ((tableoid, ctid) in (select * from batch)) is true
        $q$, relation, time_column, case
            when format('aether.%I', relation)::regclass in (select aether.list_tables_with_column('run_id')) then
                'not exists (select from aether.runs where workflow = expired.workflow and run_id = expired.run_id)'
            else 'true'
        end) using record_batch_size;
        get diagnostics deleted_count = row_count;
        unfinished_table_count := unfinished_table_count + (deleted_count = record_batch_size)::integer;
        if relation = 'traces' and deleted_count > 0 then
            delete from aether.trace_parts as part
            where not exists (select from aether.traces where workflow = part.workflow and run_id = part.run_id);
        end if;
    end loop;
    return unfinished_table_count;
end $function$;

CREATE OR REPLACE FUNCTION aether.build_attempt_id (
  p_run_id     text,
  p_started_at timestamp with time zone
)
  RETURNS text
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select p_run_id || '~attempt-' || to_char(p_started_at at time zone 'UTC', 'YYYYMMDD"T"HH24MISSUS"Z"');
$function$;

CREATE OR REPLACE FUNCTION aether.comment_on_view (
  view_name       text,
  view_comment    text,
  column_comments jsonb
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    all_column_comments constant jsonb := jsonb_build_object(
        'tenant_id', 'The tenant that owns the workflow.',
        'workflow_id', 'The workflow id that the agent sends.',
        'environment', 'Where the run happened, such as prod. Each environment has its own baseline.',
        'run_id', 'The run, unique within its workflow. An earlier attempt has ~attempt- and its start time appended.'
    ) || column_comments;
    column_name text;
begin
    execute format('comment on view public.%I is %L', view_name, view_comment);
    for column_name in
        select attname from pg_attribute where attrelid = format('public.%I', view_name)::regclass
    loop
        execute format(
            'comment on column public.%I.%I is %L', view_name, column_name, all_column_comments ->> column_name
        );
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.delete_runs (
  p_workflow        bigint,
  requested_run_ids text[],
  is_permanent      boolean
)
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    max_batch_bytes constant integer := 50000000;
    workflow_row aether.workflows;
    workflow_keys bigint[] := array[p_workflow];
    run_ids text[];
    run_days date[];
    stored_count integer;
    relation regclass;
begin
    select * into workflow_row from aether.workflows where id = p_workflow;
    if not found then
        return 0;
    end if;
    perform from aether.baselines where workflow = p_workflow order by id for no key update;
    select array_agg(id), count(*) filter (where is_stored) into run_ids, stored_count
    from (
        select id, exists (select from aether.list_attempts(p_workflow, id) as attempt where attempt.is_stored),
            sum(pg_column_size(body)) over (order by n rows unbounded preceding exclude current row)
        from (
            select aether.get_run_id(id), min(n) from unnest(requested_run_ids) with ordinality as attempt (id, n)
            group by 1
        ) as requested (id, n)
        left join aether.runs on workflow = p_workflow and run_id = id
    ) as sized_runs (id, is_stored, preceding_bytes)
    where coalesce(preceding_bytes, 0) < max_batch_bytes;
    select run_ids || array_agg(distinct attempt_id) filter (where attempt_id <> id),
        array_agg(distinct (started_at at time zone 'UTC')::date)
    into run_ids, run_days
    from unnest(run_ids) as id, aether.list_attempts(p_workflow, id);

    perform aether.update_rollups(p_workflow, run_ids, -1);
    delete from aether.rollups where workflow = p_workflow and runs = 0;
    delete from aether.daily_usage where workflow = p_workflow and day = any(run_days) and calls = 0;
    perform aether.remove_runs_from_facts(p_workflow, run_ids);
    perform aether.remove_runs_from_notifications(p_workflow, run_ids);
    update aether.approvals set outcome_run_id = null where workflow = p_workflow and outcome_run_id = any(run_ids);
    if is_permanent then
        -- Spans and decisions may have no workflow_id, so the run is deleted from the unnamed workflow too.
        workflow_keys := workflow_keys || aether.find_workflow(to_jsonb(workflow_row) || '{"workflow_id": ""}');
        insert into aether.tombstones
        select distinct
            aether.compute_tombstone_digest(workflow_row.tenant_id, tombstone_workflow_id, aether.get_run_id(run_id)),
            'infinity'::timestamptz
        from unnest(run_ids) as run_id, unnest(array[workflow_row.workflow_id, '']) as tombstone_workflow_id
        on conflict do nothing;
    end if;
    -- Limit usage is exempt from retention, or a short retention would weaken limits over a longer period.
    for relation in
        select * from aether.list_tables_with_column('run_id') as run_table
        where is_permanent or run_table <> 'aether.limit_usage'::regclass
    loop
        execute format('delete from %s where workflow = any($1) and run_id = any($2)', relation)
        using workflow_keys, run_ids;
    end loop;
    return stored_count;
end $function$;

CREATE OR REPLACE FUNCTION aether.delete_unstored_runs (
  p_workflow bigint,
  run_ids    text[]
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    select aether.delete_runs(p_workflow, array_agg(id), true) from unnest(run_ids) as id
    where not exists (select from aether.runs where workflow = p_workflow and run_id = aether.get_run_id(id))
    having count(id) > 0;
$function$;

CREATE OR REPLACE FUNCTION aether.enqueue_webhook_event (
  p_workflow bigint,
  p_kind     text,
  p_summary  text,
  p_run_id   text   DEFAULT NULL::text,
  p_detail   jsonb  DEFAULT '{}'::jsonb
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    max_stored_events constant integer := 10;
    incident_interval constant interval := interval '1 minute';
    event constant jsonb := jsonb_build_array(jsonb_build_object(
        'summary', p_summary, 'run_id', aether.get_run_id(p_run_id), 'detail', p_detail, 'occurred_at', now()
    ));
    v_webhook bigint;
begin
    for v_webhook in
        select endpoint.id from aether.workflows as w inner join aether.webhooks as endpoint using (tenant_id)
        where w.id = p_workflow and coalesce(endpoint.workflow_id, w.workflow_id) = w.workflow_id
            and p_kind = any(endpoint.events)
    loop
        -- Skipping a locked delivery creates a second one, which is preferable to blocking a guardrail check.
        update aether.deliveries
        set event_count = event_count + 1,
            events = case when event_count < max_stored_events then events || event else events end
        where id = (
            select id from aether.deliveries
            where state = 'pending' and attempts = 0 and id = (
                select max(id) from aether.deliveries
                where webhook = v_webhook and workflow = p_workflow and kind = p_kind
            )
            for update skip locked
        );
        if not found then
            -- The first incident is due immediately, and later ones once per incident_interval.
            insert into aether.deliveries (workflow, webhook, kind, events, next_attempt_at)
            values (p_workflow, v_webhook, p_kind, event, greatest(now(), (
                select coalesce((log #>> '{0,at}')::timestamptz, created_at) + incident_interval from aether.deliveries
                where webhook = v_webhook and workflow = p_workflow and kind = p_kind and p_kind = 'incident'
                order by id desc limit 1
            )));
        end if;
    end loop;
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
    return query
    select violating_index,
        aether.rank_violations(
            coalesce(jsonb_agg(violation order by violation_index) filter (where violation is not null), '[]')
        )
    from unnest(subject_indexes, serialized_violations)
        with ordinality as violation_list (violating_index, violation, violation_index)
    group by violating_index;
end $function$;

CREATE OR REPLACE FUNCTION aether.export_approvals (
  workflow_row aether.workflows,
  after_id     bigint,
  max_records  integer
)
  RETURNS TABLE (
    key  jsonb,
    body json
  )
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select jsonb_build_array(id), (
        to_jsonb(approval) - '{workflow,digest,imported_id}'::text[] || jsonb_build_object(
            'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id,
            'id', coalesce(imported_id, id), 'run_id', aether.get_run_id(run_id),
            'run_started_at', aether.get_attempt_start(workflow, run_id),
            'outcome_run_id', aether.get_run_id(outcome_run_id),
            'outcome_run_started_at', aether.get_attempt_start(workflow, outcome_run_id)
        )
    )::json
    from aether.approvals as approval
    where workflow = workflow_row.id and id > coalesce(after_id, 0) order by id limit max_records;
$function$;

CREATE OR REPLACE FUNCTION aether.export_replays (
  workflow_row aether.workflows,
  cursor_key   jsonb,
  max_records  integer
)
  RETURNS TABLE (
    key  jsonb,
    body json
  )
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select jsonb_build_array(decision, replay_id), json_build_object(
        'tenant_id', workflow_row.tenant_id, 'replay', body, 'replayed_at', replayed_at, 'replayed_by', replayed_by
    )
    from aether.replays
    where workflow = workflow_row.id
        and (decision, replay_id) > (coalesce((cursor_key ->> 1)::bigint, 0), coalesce(cursor_key ->> 2, ''))
    order by decision, replay_id limit max_records;
$function$;

CREATE OR REPLACE FUNCTION aether.export_waived_rules (
  workflow_row aether.workflows,
  after_id     bigint,
  max_records  integer
)
  RETURNS TABLE (
    key  jsonb,
    body json
  )
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select jsonb_build_array(id), json_build_object(
        'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id,
        'run_id', aether.get_run_id(run_id), 'run_started_at', aether.get_attempt_start(workflow, run_id),
        'waivers', waived.waivers
    )
    from aether.incidents, lateral (
        select jsonb_object_agg(violation ->> 'rule', violation -> 'waiver') as waivers
        from jsonb_array_elements(violations) as violation
        where violation ? 'waiver' and not violations @> jsonb_build_array(
            jsonb_build_object('rule', violation -> 'rule', 'source', 'stored', 'waived', false)
        )
    ) as waived
    where workflow = workflow_row.id and id > coalesce(after_id, 0) and run_id is not null
        and waived.waivers is not null
    order by id limit max_records;
$function$;

CREATE OR REPLACE FUNCTION aether.find_attempt (
  p_workflow   bigint,
  p_run_id     text,
  p_started_at timestamp with time zone
)
  RETURNS text
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    earlier_id constant text := aether.build_attempt_id(p_run_id, p_started_at);
begin
    return coalesce((select run_id from aether.runs where workflow = p_workflow and run_id = earlier_id), p_run_id);
end $function$;

CREATE OR REPLACE FUNCTION aether.find_attempt_at (
  p_workflow bigint,
  p_run_id   text,
  event_time timestamp with time zone
)
  RETURNS text
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return coalesce((
        select attempt_id from aether.list_attempts(p_workflow, p_run_id) where is_stored
        order by case when started_at <= event_time then started_at end desc nulls last, started_at limit 1
    ), p_run_id);
end $function$;

CREATE OR REPLACE FUNCTION aether.get_attempt_start (
  p_workflow bigint,
  attempt_id text
)
  RETURNS timestamp WITH time zone
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return coalesce(
        (select started_at from aether.checked_attempts where workflow = p_workflow and run_id = attempt_id),
        (select started_at from aether.runs where workflow = p_workflow and run_id = attempt_id)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.get_run_id (
  attempt_id text
)
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select regexp_replace(attempt_id, '~attempt-[0-9]{8}T[0-9]{12}Z$', '');
$function$;

CREATE OR REPLACE FUNCTION aether.has_finished (
  open_run aether.open_runs
)
  RETURNS boolean
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return exists (
        select from aether.runs
        where workflow = open_run.workflow and run_id = open_run.run_id
            and greatest(started_at, finished_at) >= open_run.started_at
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.insert_replay (
  args          jsonb,
  p_replayed_by text,
  p_replayed_at timestamp with time zone
)
  RETURNS boolean
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    d constant aether.decisions := aether.find_decision(args);
    replay constant jsonb := args -> 'replay';
begin
    if d.body #> array['alternatives', replay ->> 'index', 'action'] is distinct from replay -> 'action' then
        perform aether.raise_api_error(
            422, 'invalid_request', 'action: the decision has no such alternative at that index'
        );
    end if;
    insert into aether.replays (workflow, decision, replay_id, replayed_by, replayed_at, body)
    values (d.workflow, d.id, replay ->> 'replay_id', p_replayed_by, p_replayed_at, replay)
    on conflict do nothing;
    return found;
end $function$;

CREATE OR REPLACE FUNCTION aether.insert_runs (
  records jsonb,
  bodies  text[]
)
  RETURNS integer[]
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    stored_indexes integer[];
begin
    with incoming as materialized (
        select * from rows from (jsonb_to_recordset(records) as (
            index integer, tenant_id text, workflow_id text, environment text, run_id text,
            started_at timestamptz, finished_at timestamptz, latency_ms float8, input_tokens bigint,
            output_tokens bigint, cost_usd float8, step_count integer, payload_bytes integer, incomplete boolean,
            simulated boolean, status text, agent_name text, workflow_version text, session_id text, user_id text,
            tags text[], observations_before_guardrails integer, max_observations integer,
            sliding_window_days float8, inline_policy jsonb, facts text[], fact_steps text[], measures jsonb,
            calls jsonb, model_usage jsonb, step_costs float8[], terms text[], scores jsonb
        )) with ordinality
    ),
    target_baselines as materialized (
        select distinct_names.*, b.workflow, b.id as baseline
        from (select distinct tenant_id, workflow_id, environment from incoming order by 1, 2, 3) as distinct_names,
            aether.ensure_baseline(aether.ensure_workflow(tenant_id, workflow_id), environment) as b
    ),
    inserted_runs as (
        insert into aether.runs (
            workflow, baseline, started_at, finished_at, latency_ms, input_tokens, output_tokens, cost_usd,
            step_count, payload_bytes, incomplete, simulated, run_id, environment, status, agent_name,
            workflow_version, session_id, user_id, tags, observations_before_guardrails, max_observations,
            sliding_window_days, inline_policy, facts, fact_steps, measures, calls, model_usage, step_costs,
            terms, body
        )
        select
            workflow, baseline, started_at, finished_at, latency_ms, input_tokens, output_tokens, cost_usd,
            step_count, payload_bytes, incomplete, simulated, run_id, environment, status, agent_name,
            workflow_version, session_id, user_id, tags, observations_before_guardrails, max_observations,
            sliding_window_days, inline_policy, facts, fact_steps, measures, calls, model_usage, step_costs,
            array_to_tsvector(terms || ('workflow=' || workflow)), bodies[ordinality]::json
        from incoming inner join target_baselines using (tenant_id, workflow_id, environment)
        where (
            select checked.started_at <> incoming.started_at from aether.checked_attempts as checked
            where checked.workflow = target_baselines.workflow and checked.run_id = incoming.run_id
        ) is not true
        order by workflow, run_id collate "C", index
        on conflict do nothing
        returning workflow, baseline, run_id, started_at, cardinality(facts) + step_count as weight
    ),
    accepted_runs as (
        select distinct on (inserted_runs.workflow, inserted_runs.run_id)
            inserted_runs.*, incoming.index, incoming.scores
        from incoming
        inner join target_baselines using (tenant_id, workflow_id, environment)
        inner join inserted_runs
            on inserted_runs.baseline = target_baselines.baseline and inserted_runs.run_id = incoming.run_id
                and inserted_runs.started_at = incoming.started_at
        order by inserted_runs.workflow, inserted_runs.run_id, incoming.index
    ),
    inserted_queue_entries as (
        insert into aether.assessment_queue (workflow, baseline, weight, run_id)
        select workflow, baseline, weight, run_id from accepted_runs order by index
    ),
    inserted_scores as (
        -- A score that was sent separately takes precedence, whichever arrived first.
        insert into aether.scores
        select accepted_runs.workflow, accepted_runs.run_id, score.name, score.value, score.label, score.scored_at
        from accepted_runs, jsonb_populate_recordset(null::aether.scores, scores) as score
        on conflict do nothing
    )
    select array(select index from accepted_runs) into stored_indexes;
    return stored_indexes;
end $function$;

CREATE OR REPLACE FUNCTION aether.is_same_content (
  stored jsonb,
  resent jsonb
)
  RETURNS boolean
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    marker constant text := '\[(masked|truncated)\]';
    known_length integer;
begin
    if stored is not distinct from resent then
        return true;
    elsif stored is null or resent is null then
        return false;
    elsif jsonb_typeof(stored) = 'object' and jsonb_typeof(resent) = 'object' then
        return not exists (
            select from jsonb_each(stored) as a full join jsonb_each(resent) as b using (key)
            where case
                -- A key can be masked too, and then has no counterpart.
                when a.value is null or b.value is null
                    then not exists (select from jsonb_object_keys(stored || resent) as name where name ~ marker)
                else a.value <> b.value and not aether.is_same_content(a.value, b.value)
            end
        );
    elsif jsonb_typeof(stored) = 'array' and jsonb_typeof(resent) = 'array' then
        return not exists (
            select from rows from (jsonb_array_elements(stored), jsonb_array_elements(resent)) as pair (a, b)
            where a is distinct from b and not aether.is_same_content(a, b)
        );
    end if;
    select min(nullif(regexp_instr(value #>> '{}', marker), 0)) - 1 into known_length
    from unnest(array[stored, resent]) as value where jsonb_typeof(value) = 'string';
    return coalesce(left(stored #>> '{}', known_length) = left(resent #>> '{}', known_length), known_length = 0, false);
end $function$;

CREATE OR REPLACE FUNCTION aether.is_tombstoned (
  p_tenant_id   text,
  p_workflow_id text,
  p_run_id      text,
  p_user_id     text,
  record_time   timestamp with time zone
)
  RETURNS boolean
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return exists (
        select from aether.tombstones
        where record_time < cutoff and digest = any(array[
            aether.compute_tombstone_digest(p_tenant_id), aether.compute_tombstone_digest(p_tenant_id, p_user_id),
            aether.compute_tombstone_digest(p_tenant_id, p_workflow_id, aether.get_run_id(p_run_id))
        ])
    ) or exists (
        select from aether.retention where tenant_id = p_tenant_id and record_time < now() - make_interval(days => days)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.link_pending_decision (
  pending aether.pending_decisions
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    run_workflow constant bigint := (
        select case when workflow_id = '' then aether.find_run_workflow(tenant_id, pending.run_id) else id end
        from aether.workflows where id = pending.workflow
    );
    attempt_id constant text := (
        select aether.find_attempt_at(run_workflow, run_id, decided_at) from aether.decisions
        where workflow = pending.workflow and id = pending.decision
    );
begin
    if run_workflow <> pending.workflow then
        update aether.decisions set workflow = run_workflow where workflow = pending.workflow and id = pending.decision;
    end if;
    -- Only after the assessment, which writes to the same incident.
    if exists (select from aether.assessments where workflow = run_workflow and run_id = attempt_id) then
        delete from aether.pending_decisions where workflow = run_workflow and decision = pending.decision;
        perform aether.evaluate_late_calls(run_workflow, attempt_id, pending.facts, null, null);
    end if;
end $function$;

CREATE OR REPLACE FUNCTION aether.link_run_decisions (
  p_workflow bigint,
  run_ids    text[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    unnamed_workflow constant bigint := (
        select id from aether.workflows
        where workflow_id = '' and tenant_id = (select tenant_id from aether.workflows where id = p_workflow)
    );
    pending aether.pending_decisions;
begin
    for pending in
        select * from aether.pending_decisions
        where workflow in (p_workflow, unnamed_workflow)
            and run_id = any(array(select aether.get_run_id(id) from unnest(run_ids) as id))
        order by decision for update skip locked
    loop
        perform aether.link_pending_decision(pending);
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.list_attempts (
  p_workflow bigint,
  p_run_id   text
)
  RETURNS TABLE (
    attempt_id text,
    started_at timestamp with time zone,
    is_stored  boolean
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
begin
    return query
    select attempt.run_id::text collate "default", attempt.started_at, attempt.is_stored
    -- Two ranges of the primary key: the run_id, and the ids that extend it.
    from (values (p_run_id, p_run_id), (p_run_id || '~attempt-', p_run_id || '~attempt.')) as bounds (low, high),
        lateral (
            select r.run_id, r.started_at, true from aether.runs as r
            where r.workflow = p_workflow and r.run_id between low and high
            union all
            select c.run_id, c.started_at, false from aether.checked_attempts as c
            where c.workflow = p_workflow and c.run_id between low and high
            offset 0
        ) as attempt (run_id, started_at, is_stored)
    where aether.get_run_id(attempt.run_id) = p_run_id;
end $function$;

CREATE OR REPLACE FUNCTION aether.list_expired_runs (
  p_workflow bigint,
  cutoff     timestamp with time zone,
  max_runs   integer
)
  RETURNS text[]
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select array(
        select run_id from aether.runs as attempt
        where workflow = p_workflow and started_at < cutoff and (
            select started_at >= cutoff from aether.runs
            where workflow = p_workflow and run_id = aether.get_run_id(attempt.run_id)
        ) is not true
        order by started_at limit max_runs
    );
$function$;

CREATE OR REPLACE FUNCTION aether.list_run_decisions (
  p_workflow bigint,
  attempt_id text
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    workflow_keys constant bigint[] := p_workflow || array(
        select unnamed.id from aether.workflows as w inner join aether.workflows as unnamed using (tenant_id)
        where w.id = p_workflow and unnamed.workflow_id = ''
    );
begin
    return (
        select coalesce(json_agg(aether.serialize_decision(d) order by decided_at, id), '[]') from aether.decisions as d
        where workflow = any(workflow_keys) and run_id = aether.get_run_id(attempt_id)
            and aether.find_attempt_at(p_workflow, run_id, decided_at) = attempt_id
            and (workflow = p_workflow or aether.find_run_workflow(tenant_id, run_id) = p_workflow)
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.move_guardrail_rows (
  p_workflow bigint,
  old_id     text,
  new_id     text,
  until      timestamp with time zone
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    update aether.checked_attempts set run_id = new_id where workflow = p_workflow and run_id = old_id;
    update aether.imported_waivers set run_id = new_id where workflow = p_workflow and run_id = old_id;
    update aether.approvals set run_id = new_id
    where workflow = p_workflow and run_id = old_id and requested_at < until;
    update aether.approvals set outcome_run_id = new_id
    where workflow = p_workflow and outcome_run_id = old_id and coalesce(used_at, notified_at, requested_at) < until;
    -- An incident that the attempt's assessment includes is that attempt's, however late the assessment was.
    update aether.incidents set run_id = new_id
    where workflow = p_workflow and run_id = old_id and (
        created_at < until
        or created_at <= (select assessed_at from aether.assessments where workflow = p_workflow and run_id = new_id)
    );
    update aether.limit_usage set run_id = new_id
    where workflow = p_workflow and run_id = old_id and called_at < until;
    -- The remaining calls are numbered from 1 again, or their run's assessment would count them a second time. The
    -- numbers are negated first, because the primary key is checked after each row.
    update aether.limit_usage as remaining
    set call_number = moved.call_count - remaining.call_number, run_total = remaining.run_total - moved.total
    from (
        select action, argument, max(call_number) as call_count, max(run_total) as total from aether.limit_usage
        where workflow = p_workflow and run_id = new_id group by action, argument
    ) as moved
    where remaining.workflow = p_workflow and remaining.run_id = old_id and remaining.call_number > moved.call_count
        and (remaining.action, remaining.argument) = (moved.action, moved.argument);
    update aether.limit_usage set call_number = -call_number
    where workflow = p_workflow and run_id = old_id and call_number < 0;
end $function$;

CREATE OR REPLACE FUNCTION aether.prune_open_runs()
  RETURNS integer
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    delete from aether.open_runs as open_run
    where aether.has_finished(open_run);
    select 0;
$function$;

CREATE OR REPLACE FUNCTION aether.register_attempt (
  p_workflow   bigint,
  attempt_id   text,
  p_started_at timestamp with time zone
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
begin
    insert into aether.checked_attempts (workflow, run_id, started_at)
    select p_workflow, attempt_id, p_started_at
    where attempt_id is not null and p_started_at is not null
        and not aether.is_row_tombstoned(p_workflow, attempt_id, null, now())
    on conflict do nothing;
end $function$;

CREATE OR REPLACE FUNCTION aether.register_imported_attempt (
  p_workflow   bigint,
  p_run_id     text,
  p_started_at timestamp with time zone
)
  RETURNS text
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    attempt_id constant text := aether.resolve_attempt(p_workflow, p_run_id, p_started_at);
begin
    perform aether.register_attempt(p_workflow, attempt_id, p_started_at);
    return attempt_id;
end $function$;

CREATE OR REPLACE FUNCTION aether.reject_stored_attempt (
  p_workflow   bigint,
  p_run_id     text,
  p_started_at timestamp with time zone,
  resent_body  text,
  record_index integer
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    attempt_id constant text := aether.find_attempt(p_workflow, p_run_id, p_started_at);
    stored_body json;
begin
    -- Late spans can change the start time in the body of an assessed run, but not its column.
    select body into stored_body from aether.runs
    where workflow = p_workflow and run_id = attempt_id
        and (started_at = p_started_at or (body ->> 'started_at')::timestamptz = p_started_at);
    if not found then
        return null;
    elsif stored_body::text = resent_body or aether.is_same_content(stored_body::jsonb, resent_body::jsonb) then
        return aether.build_rejection(record_index, null, null);
    end if;
    return aether.build_rejection(
        record_index, 'already_exists',
        format('run_id: %s is already stored with this started_at and a different body', to_json(p_run_id))
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.resolve_attempt (
  p_workflow   bigint,
  p_run_id     text,
  p_started_at timestamp with time zone
)
  RETURNS text
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    if p_started_at <> aether.get_attempt_start(p_workflow, p_run_id) then
        return aether.build_attempt_id(p_run_id, p_started_at);
    end if;
    return p_run_id;
end $function$;

CREATE OR REPLACE FUNCTION aether.restore_queue_order (
  records        jsonb,
  stored_indexes integer[]
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    with stored_runs as materialized (
        select index, workflow, aether.find_attempt(workflow, run_id, started_at) as run_id
        from jsonb_to_recordset(records) as (
            index integer, tenant_id text, workflow_id text, run_id text, started_at timestamptz
        ), aether.ensure_workflow(tenant_id, workflow_id) as workflow
        where index = any(stored_indexes)
    ),
    dequeued as (
        delete from aether.assessment_queue as entry using stored_runs
        where entry.workflow = stored_runs.workflow and entry.run_id = stored_runs.run_id
        returning entry.*, stored_runs.index
    )
    insert into aether.assessment_queue (workflow, baseline, weight, run_id)
    select workflow, baseline, weight, run_id from dequeued order by index;
$function$;

CREATE OR REPLACE FUNCTION aether.serialize_approval (
  approval aether.approvals
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
begin
    return (
        select to_jsonb(view_row) || aether.serialize_attempt_id(view_row.run_id) from aether.workflows as w
        inner join public.aether_approvals as view_row using (tenant_id, workflow_id)
        where w.id = approval.workflow and view_row.id = approval.id
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.serialize_attempt_id (
  attempt_id text
)
  RETURNS jsonb
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select jsonb_build_object('run_id', aether.get_run_id(attempt_id), 'attempt_id', attempt_id);
$function$;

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
        select attempt.attempt_id, attempt.started_at, r.status, a.guardrail_verdict
        from aether.list_attempts(p_workflow, p_run_id) as attempt
        cross join lateral (
            select status from aether.runs where workflow = p_workflow and run_id = attempt.attempt_id offset 0
        ) as r
        left join lateral (
            select guardrail_verdict from aether.assessments
            where workflow = p_workflow and run_id = attempt.attempt_id offset 0
        ) as a on true
        where attempt.is_stored
    ) as summary;
$function$;

CREATE OR REPLACE FUNCTION aether.serialize_violation (
  p_workflow      bigint,
  compiled_policy aether.policy,
  violation       aether.violation,
  finished_run_id text             DEFAULT NULL::text
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    rule_row constant aether.rule := compiled_policy.rules[violation.rule_index];
    waiver constant jsonb := coalesce(
        (
            select imported.waiver from aether.imported_waivers as imported
            where compiled_policy.source = 'stored' and workflow = p_workflow and run_id = finished_run_id
                and rule = rule_row.id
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
end $function$;

CREATE OR REPLACE FUNCTION aether.store_runs (
  records jsonb,
  bodies  text[]
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    stored_indexes integer[] := aether.insert_runs(records, bodies);
    submitted record;
    rejection jsonb;
    rejections jsonb[] := array[]::jsonb[];
    has_new_attempt boolean := false;
begin
    if cardinality(stored_indexes) = jsonb_array_length(records) then
        return '[]'::jsonb;
    end if;
    -- Separate statements, so that their snapshots include a duplicate that a concurrent sender has just committed.
    for submitted in
        select index, run_id, started_at, ordinality::integer,
            aether.ensure_workflow(tenant_id, workflow_id) as workflow
        from rows from (jsonb_to_recordset(records) as (
            index integer, tenant_id text, workflow_id text, run_id text, started_at timestamptz
        )) with ordinality
        where index <> all(stored_indexes) order by workflow, index
    loop
        -- A duplicate takes no lock. A new attempt is looked up again once it has the locks, which keep assessments and
        -- other senders from using an id while it moves.
        for has_locks in 0..1 loop
            rejection := aether.reject_stored_attempt(
                submitted.workflow, submitted.run_id, submitted.started_at, bodies[submitted.ordinality],
                submitted.index
            );
            exit when rejection is not null or has_locks = 1;
            perform from aether.baselines where workflow = submitted.workflow order by id for no key update;
        end loop;
        if rejection is not null then
            rejections := rejections || rejection;
            continue;
        end if;
        has_new_attempt := true;
        stored_indexes := stored_indexes || aether.insert_runs(
            jsonb_build_array(records -> (submitted.ordinality - 1) || jsonb_build_object(
                'run_id', aether.allocate_attempt_id(submitted.workflow, submitted.run_id, submitted.started_at)
            )),
            array[bodies[submitted.ordinality]]
        );
        -- A concurrent sender or check took the id. The batch must be sent again, not reported as stored.
        if submitted.index <> all(stored_indexes) then
            raise serialization_failure using message = 'run_id: another attempt was stored concurrently';
        end if;
    end loop;
    if has_new_attempt then
        perform aether.restore_queue_order(records, stored_indexes);
    end if;
    return to_jsonb(rejections);
end $function$;

CREATE OR REPLACE FUNCTION aether.supersede_attempt (
  p_workflow      bigint,
  p_run_id        text,
  new_id          text,
  next_started_at timestamp with time zone
)
  RETURNS void
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    update aether.runs set run_id = new_id where workflow = p_workflow and run_id = p_run_id;
    update aether.assessments set run_id = new_id where workflow = p_workflow and run_id = p_run_id;
    update aether.assessment_queue set run_id = new_id where workflow = p_workflow and run_id = p_run_id;
    update aether.alert_runs set run_id = new_id where workflow = p_workflow and run_id = p_run_id;
    update aether.scores set run_id = new_id
    where workflow = p_workflow and run_id = p_run_id and scored_at < next_started_at;
$function$;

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
    regexp_replace(r.run_id, '~attempt-[0-9]{8}T[0-9]{12}Z$'::text, ''::text) AS original_run_id
   FROM ((aether.workflows w
     JOIN aether.runs r ON ((w.id = r.workflow)))
     LEFT JOIN aether.assessments a ON (((r.workflow = a.workflow) AND (r.run_id = a.run_id))));

CREATE INDEX approvals_by_run ON aether.approvals USING btree (workflow, run_id)
  WHERE (run_id IS NOT NULL);

CREATE UNIQUE INDEX approvals_imported ON aether.approvals USING btree (workflow, imported_id, requested_at)
  WHERE (imported_id IS NOT NULL);

COMMENT ON VIEW "public"."aether_observations" IS 'One row for each attempt of a run, with its assessment.';

comment on column public.aether_approvals.run_id is 'The run, unique within its workflow. An earlier attempt has ~attempt- and its start time appended.';
comment on column public.aether_incidents.run_id is 'The run, unique within its workflow. An earlier attempt has ~attempt- and its start time appended.';
comment on column public.aether_observations.run_id is 'The run, unique within its workflow. An earlier attempt has ~attempt- and its start time appended.';
comment on column public.aether_observations.original_run_id is 'The run_id that was sent, which all attempts of a run share.';
comment on column public.aether_scores.run_id is 'The run, unique within its workflow. An earlier attempt has ~attempt- and its start time appended.';
comment on column public.aether_steps.run_id is 'The run, unique within its workflow. An earlier attempt has ~attempt- and its start time appended.';

select aether.apply_access_rules();
