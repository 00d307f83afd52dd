-- Tombstones reject records that were deleted or have expired, so that a late retry does not restore them.

-- A tombstone's key. It is a digest, so that the deleted ids are not stored.
create function aether.compute_tombstone_digest(variadic ids text[]) returns uuid
language plpgsql stable set search_path = '' as $$
begin
    return left(encode(sha256(convert_to(to_json(ids)::text, 'utf8')), 'hex'), 32)::uuid;
end $$;

-- Whether a record belongs to a deleted run, user or tenant, or is older than its tenant's retention.
create function aether.is_tombstoned(
    p_tenant_id text, p_workflow_id text, p_run_id text, p_user_id text, record_time timestamptz
) returns boolean
language plpgsql stable set search_path = '' as $$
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
end $$;

-- is_tombstoned for a new row. It is volatile so that it sees a workflow that the same statement created.
create function aether.is_row_tombstoned(p_workflow bigint, p_run_id text, p_user_id text, record_time timestamptz)
returns boolean
language plpgsql set search_path = '' as $$
begin
    if not exists (select from aether.tombstones) and not exists (select from aether.retention) then
        return false;
    end if;
    return (
        select aether.is_tombstoned(tenant_id, workflow_id, p_run_id, p_user_id, record_time)
        from aether.workflows where id = p_workflow
    );
end $$;

-- The error message for a tombstoned record.
create function aether.get_tombstone_message() returns text
language sql immutable set search_path = '' as $$
    select 'run_id: this was deleted, or is older than the tenant''s retention';
$$;

-- Trigger: raises record_deleted or, with the argument `skip`, only discards the row.
create function aether.reject_tombstoned_row() returns trigger
language plpgsql set search_path = '' as $$
begin
    if tg_nargs = 0 then
        perform aether.raise_api_error(410, 'record_deleted', aether.get_tombstone_message());
    end if;
    return null;
end $$;

create trigger reject_tombstoned before insert on aether.runs for each row
when (aether.is_row_tombstoned(new.workflow, new.run_id, new.user_id, new.started_at))
execute function aether.reject_tombstoned_row();
create trigger reject_tombstoned before insert on aether.open_runs for each row
when (aether.is_row_tombstoned(new.workflow, new.run_id, null, new.started_at))
execute function aether.reject_tombstoned_row();
create trigger reject_tombstoned before insert on aether.scores for each row
when (aether.is_row_tombstoned(new.workflow, new.run_id, null, new.scored_at))
execute function aether.reject_tombstoned_row();
create trigger reject_tombstoned before insert on aether.decisions for each row
when (aether.is_row_tombstoned(new.workflow, new.run_id, null, new.decided_at))
execute function aether.reject_tombstoned_row();
create trigger reject_tombstoned before insert on aether.traces for each row
when (aether.is_row_tombstoned(new.workflow, new.run_id, null, now()))
execute function aether.reject_tombstoned_row();
create trigger reject_tombstoned before insert on aether.approvals for each row
when (aether.is_row_tombstoned(new.workflow, new.run_id, null, now()))
execute function aether.reject_tombstoned_row();
-- A deleted run that is still in progress gets its verdicts as before, but they are not stored.
create trigger reject_tombstoned before insert on aether.incidents for each row
when (aether.is_row_tombstoned(new.workflow, new.run_id, null, now()))
execute function aether.reject_tombstoned_row('skip');

-- Returns the tombstoned records of a rejected batch as {index, reason, code}. A decision, score or incident is related
-- to a user only through its run, so rejecting a deleted user's late run also deletes those.
create function aether.api_turn_away(batch text) returns jsonb
language plpgsql set search_path = '' as $$
declare
    submitted record;
    rejections jsonb[] := array[]::jsonb[];
begin
    for submitted in
        select record_fields.*, record_time
        from jsonb_to_recordset(aether.parse_batch_records(batch)) as record_fields (
            index integer, tenant_id text, workflow_id text, run_id text, user_id text, started_at timestamptz,
            scored_at timestamptz, decided_at timestamptz
        ), coalesce(started_at, scored_at, decided_at, now()) as record_time
        where aether.is_tombstoned(tenant_id, coalesce(workflow_id, ''), run_id, user_id, record_time)
    loop
        rejections := rejections
            || aether.build_rejection(submitted.index, 'record_deleted', aether.get_tombstone_message());
        if not aether.is_tombstoned(
            submitted.tenant_id, coalesce(submitted.workflow_id, ''), submitted.run_id, null, submitted.record_time
        ) then
            perform aether.delete_unstored_runs(
                aether.ensure_workflow(submitted.tenant_id, submitted.workflow_id), array[submitted.run_id]
            );
        end if;
    end loop;
    return to_jsonb(rejections);
end $$;
