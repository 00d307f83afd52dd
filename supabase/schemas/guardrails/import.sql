-- Exporting and importing the approvals and waivers that applied to runs. Imported ones affect only the evaluation of
-- finished runs: no check reads them.

-- Approvals after after_id, in the format that api_import_approvals accepts.
create function aether.export_approvals(workflow_row aether.workflows, after_id bigint, max_records integer)
returns table (key jsonb, body json)
language sql stable set search_path = '' as $$
    select jsonb_build_array(id), (
        to_jsonb(approval) - '{workflow,digest,imported_id,max_expires_at}'::text[] || jsonb_build_object(
            'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id,
            'id', coalesce(imported_id, id), 'run_id', aether.get_run_id(run_id),
            'run_started_at', aether.get_attempt_start(workflow, run_id),
            'outcome_run_id', aether.get_run_id(outcome_run_id),
            'outcome_run_started_at', aether.get_attempt_start(workflow, outcome_run_id)
        )
    )::json
    from aether.approvals as approval
    where workflow = workflow_row.id and id > coalesce(after_id, 0) order by id limit max_records;
$$;

-- For each incident after after_id, the rules whose violations were all waived, as api_import_waived_rules accepts.
create function aether.export_waived_rules(workflow_row aether.workflows, after_id bigint, max_records integer)
returns table (key jsonb, body json)
language sql stable set search_path = '' as $$
    select jsonb_build_array(id), json_build_object(
        'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id,
        'run_id', aether.get_run_id(run_id), 'run_started_at', aether.get_attempt_start(workflow, run_id),
        'waivers', waived.waivers
    )
    from aether.incidents, lateral (
        select jsonb_agg(distinct violation -> 'waiver' || jsonb_build_object('rule', violation -> 'rule')) as waivers
        from jsonb_array_elements(violations) as violation
        where violation ? 'waiver' and not violations @> jsonb_build_array(
            jsonb_build_object('rule', violation -> 'rule', 'source', 'stored', 'waived', false)
        )
    ) as waived
    where workflow = workflow_row.id and id > coalesce(after_id, 0) and run_id is not null
        and waived.waivers is not null
    order by id limit max_records;
$$;

-- The attempt id for an imported record, which may arrive before its run.
create function aether.register_imported_attempt(p_workflow bigint, p_run_id text, p_started_at timestamptz)
returns text
language plpgsql set search_path = '' as $$
declare
    attempt_id constant text := aether.resolve_attempt(p_workflow, p_run_id, p_started_at);
begin
    perform aether.register_attempt(p_workflow, attempt_id, p_started_at);
    return attempt_id;
end $$;

-- Stores exported approvals, and returns those that it did not store as {index, reason, code}. An imported approval has
-- no digest that a call can match, and has expired, so that nobody can decide it.
create function aether.api_import_approvals(batch jsonb) returns jsonb
language plpgsql set search_path = '' as $$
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
            run_id, outcome_run_id, environment, user_id, action, digest, arguments, used_arguments, decided_by, note,
            reason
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
            approval.decided_by, approval.note, approval.reason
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
end $$;

-- Stores the waivers that applied to exported runs, with the result of api_import_approvals.
create function aether.api_import_waived_rules(batch jsonb) returns jsonb
language plpgsql set search_path = '' as $$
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
            waiver ->> 'rule', waiver - 'rule'
        from jsonb_array_elements(item -> 'waivers') as waiver
        on conflict do nothing;
        if found then
            perform aether.write_audit_log(item, 'waiver.import', jsonb_build_object('run_id', item -> 'run_id'));
        else
            rejections := rejections || aether.build_rejection((item -> 'index')::integer, null, null);
        end if;
    end loop;
    return rejections;
end $$;
