-- Deletion requests for a run, a user's runs or a tenant, and the job that completes them.

-- Deletes one run, which does not have to be stored yet.
create function aether.api_delete_run(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
begin
    if v_workflow is null then
        perform aether.raise_api_error(
            404, 'not_found', format('workflow_id: there is no workflow %s', args -> 'workflow_id')
        );
    end if;
    insert into aether.deletions (tenant_id, workflows, run_id, due_at)
    values (args ->> 'tenant_id', array[v_workflow], args ->> 'run_id', now() + interval '1 minute');
    perform aether.write_audit_log(args, 'run.delete', jsonb_build_object('run_id', args -> 'run_id'));
    return jsonb_build_object(
        'deleted', aether.delete_runs(v_workflow, array[args ->> 'run_id'], true), 'remaining', 0
    );
end $$;

-- Starts deleting a user's runs or, without a user_id, the tenant. A tenant becomes inaccessible immediately.
create function aether.api_request_deletion(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    v_tenant_id constant text := args ->> 'tenant_id';
    v_user_id constant text := args ->> 'user_id';
    deletion_id bigint;
begin
    insert into aether.tombstones
    values (aether.compute_tombstone_digest(variadic array_remove(array[v_tenant_id, v_user_id], null)), now())
    on conflict (digest) do update set cutoff = excluded.cutoff;
    insert into aether.deletions (tenant_id, user_id) values (v_tenant_id, v_user_id) returning id into deletion_id;
    if v_user_id is null then
        update aether.keys set revoked_at = coalesce(revoked_at, now()) where tenant_id = v_tenant_id;
        with deleted_workflows as (delete from aether.workflows where tenant_id = v_tenant_id returning id)
        update aether.deletions set workflows = array(select id from deleted_workflows) where id = deletion_id;
        delete from aether.webhooks where tenant_id = v_tenant_id;
        delete from aether.members where tenant_id = v_tenant_id;
        delete from aether.retention where tenant_id = v_tenant_id;
        delete from aether.archive_settings where tenant_id = v_tenant_id;
        delete from aether.audit_log where tenant_id = v_tenant_id;
    end if;
    -- The audit log must not contain the deleted user_id.
    perform aether.write_audit_log(args, case when v_user_id is null then 'tenant.delete' else 'user.delete' end);
    return to_jsonb(deletion_id);
end $$;

-- Deletes one batch of a user's runs. Returns its size, or null if none were left.
create function aether.delete_user_runs(deletion aether.deletions) returns integer
language plpgsql set search_path = '' as $$
declare
    batch_size constant integer := 500;
    v_workflow bigint;
    run_ids text[];
begin
    for v_workflow in
        select id from aether.workflows where tenant_id = deletion.tenant_id and id >= deletion.workflow_cursor
        order by id
    loop
        -- A case outlives its runs, so it is found by its own copy of the user_id.
        delete from aether.case_versions where workflow = v_workflow and source_user_ids @> array[deletion.user_id];
        run_ids := array(
            select run_id from aether.runs
            where terms @@ (
                aether.build_term_query('workflow', v_workflow::text)
                && aether.build_term_query('user', deletion.user_id)
            )
                and workflow = v_workflow and user_id = deletion.user_id
                and least(started_at, received_at) < deletion.requested_at
            limit batch_size
        );
        if run_ids <> '{}' then
            update aether.deletions set workflow_cursor = v_workflow where id = deletion.id;
            return aether.delete_runs(v_workflow, run_ids, true);
        end if;
        -- Guardrail checks store the user_id of runs that are in progress or were never stored.
        with deleted_usage as (
            delete from aether.limit_usage
            where workflow = v_workflow and user_id = deletion.user_id and called_at < deletion.requested_at
            returning run_id
        ),
        deleted_approvals as (
            delete from aether.approvals
            where workflow = v_workflow and user_id = deletion.user_id and requested_at < deletion.requested_at
            returning id, run_id
        ),
        deleted_deliveries as (
            delete from aether.deliveries using deleted_approvals
            where workflow = v_workflow and deleted_approvals.run_id is null
                and events @> jsonb_build_array(
                    jsonb_build_object('detail', jsonb_build_object('approval_id', deleted_approvals.id))
                )
        )
        select array(
            select run_id from deleted_usage union select run_id from deleted_approvals where run_id is not null
        ) into run_ids;
        perform aether.delete_unstored_runs(v_workflow, run_ids);
    end loop;
    return null;
end $$;

-- Deletes rows of these workflows until the deadline. Returns the number of deleted runs, or null if no rows were left.
create function aether.delete_workflow_rows(workflow_keys bigint[]) returns integer
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    batch_size constant integer := 200;
    deadline constant timestamptz := clock_timestamp() + interval '1 second';
    relation regclass;
    batch_row_count integer;
    deleted_run_count integer;
begin
    perform from aether.baselines where workflow = any(workflow_keys) order by id for update;
    for relation in select aether.list_tables_with_column('workflow') loop
        loop
            -- The tables have different keys, and (tableoid, ctid) identifies a row of any of them within a statement.
            -- `is true` makes the subquery a hashed filter. As a join, it could be planned as a quadratic nested loop.
            execute format($q$
                with batch as materialized (select tableoid, ctid from %1$s where workflow = any($1) limit $2)
                delete from %1$s
                where ctid = any(array(select ctid from batch)) and ((tableoid, ctid) in (select * from batch)) is true
            $q$, relation) using workflow_keys, batch_size;
            get diagnostics batch_row_count = row_count;
            exit when batch_row_count = 0;
            deleted_run_count := coalesce(deleted_run_count, 0)
                + batch_row_count * (relation = 'aether.runs'::regclass)::integer;
            if clock_timestamp() > deadline then
                return deleted_run_count;
            end if;
        end loop;
    end loop;
    return deleted_run_count;
end $$;

-- Deletes one batch of a tenant's rows, with the result of delete_workflow_rows. A workflow whose creation was
-- uncommitted when the deletion began is deleted now, unless it has newer runs: then only the older runs are.
create function aether.delete_tenant_rows(deletion aether.deletions) returns integer
language plpgsql set search_path = '' as $$
declare
    batch_size constant integer := 500;
    v_workflow bigint;
    run_ids text[];
begin
    with deleted_workflows as (
        delete from aether.workflows as w
        where tenant_id = deletion.tenant_id and created_at < deletion.requested_at
            and not exists (select from aether.runs where workflow = w.id and started_at >= deletion.requested_at)
        returning id
    )
    update aether.deletions set workflows = workflows || array(select id from deleted_workflows) where id = deletion.id
    returning workflows into deletion.workflows;
    for v_workflow in select id from aether.workflows where tenant_id = deletion.tenant_id loop
        run_ids := array(
            select run_id from aether.runs
            where workflow = v_workflow and started_at < deletion.requested_at limit batch_size
        );
        if run_ids <> '{}' then
            return aether.delete_runs(v_workflow, run_ids, true);
        end if;
    end loop;
    return aether.delete_workflow_rows(deletion.workflows);
end $$;

-- Processes one batch of a deletion. Returns the number of deleted runs, and whether more may remain.
create function aether.api_continue_deletion(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    deletion aether.deletions;
    deleted_count integer;
begin
    select * into deletion from aether.deletions where id = (args -> 'id')::bigint for update;
    deleted_count := case
        when deletion.run_id is not null
            then nullif(aether.delete_runs(deletion.workflows[1], array[deletion.run_id], true), 0)
        when deletion.user_id is not null then aether.delete_user_runs(deletion)
        else aether.delete_tenant_rows(deletion)
    end;
    if deleted_count is null then
        delete from aether.deletions where id = deletion.id and due_at > requested_at and due_at <= now();
        update aether.deletions set due_at = requested_at + interval '1 minute', workflow_cursor = 0
        where id = deletion.id;
    end if;
    return jsonb_build_object('deleted', coalesce(deleted_count, 0), 'remaining', (deleted_count is not null)::integer);
end $$;

-- Job: continues one deletion, chosen at random so that a large one does not starve the others. It also deletes traces
-- whose assembly failed because their run is deleted.
create function aether.continue_deletions() returns integer
language plpgsql set search_path = '' as $$
begin
    perform aether.api_continue_deletion(jsonb_build_object('id', id))
    from (select id from aether.deletions where due_at <= now() order by random() limit 1) as next_due;
    with deleted_traces as (
        delete from aether.traces where error = aether.get_tombstone_message() returning workflow, run_id
    )
    delete from aether.trace_parts where (workflow, run_id) in (select * from deleted_traces);
    return (select count(*) from aether.deletions where due_at <= now());
end $$;
