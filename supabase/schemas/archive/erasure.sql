-- Erasing from the archive what no run refers to: deleted runs, replaced bodies and uncommitted uploads.

-- Trigger: the run was deleted, or late spans have given it a new body.
create function aether.release_archive_frame() returns trigger
language plpgsql set search_path = '' as $$
begin
    with deleted_frame as (delete from aether.archive_frames where id = old.archive_frame returning object_id)
    insert into aether.archive_erasures (object_id) select object_id from deleted_frame;
    if tg_op = 'UPDATE' then
        new.archive_frame := null;
    end if;
    return new;
end $$;

create trigger release_deleted_frame after delete on aether.runs for each row
when (old.archive_frame is not null)
execute function aether.release_archive_frame();
create trigger release_replaced_frame before update of body on aether.runs for each row
when (old.archive_frame is not null)
execute function aether.release_archive_frame();

-- Leases an object that awaits erasure, or that has not been verified at args.location; null if there is none. The
-- frames and the erasures come from one snapshot, so a later deletion keeps its erasure.
create function aether.api_claim_archive_erasure(args jsonb) returns json
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    v_location constant text := args ->> 'location';
    claimed aether.archive_objects;
begin
    update aether.archive_frames set restored_body = null, restored_at = null
    where id = any(array(
        select id from aether.archive_frames where restored_at < now() - interval '5 minutes' for update skip locked
    ));
    select * into claimed from aether.archive_objects
    where leased_until <= now() and id = any(array(
        select object_id from aether.archive_erasures
        union
        select id from aether.archive_objects where location < v_location or location > v_location
    ))
    order by location <> v_location, leased_until limit 1 for no key update skip locked;
    if not found then
        return null;
    end if;
    update aether.archive_objects
    set lease = gen_random_uuid(), leased_until = now() + aether.get_archive_lease_duration()
    where id = claimed.id returning * into claimed;
    return json_build_object(
        'id', claimed.id, 'lease', claimed.lease, 'workflow', claimed.workflow_key, 'location', claimed.location,
        'key', claimed.key, 'byte_count', claimed.byte_count,
        'erasure_ids', array(select id from aether.archive_erasures where object_id = claimed.id),
        'frames', array(
            select json_build_object('byte_offset', byte_offset, 'byte_count', byte_count, 'digest', digest)
            from aether.archive_frames where object_id = claimed.id order by byte_offset
        )
    );
end $$;

-- Ends a lease, and returns whether it was still held. A job that lost it may have written the object after its
-- successor erased it, so the object is then erased again.
create function aether.release_archive_lease(args jsonb) returns boolean
language plpgsql set search_path = '' as $$
declare
    v_object_id constant uuid := (args ->> 'id')::uuid;
begin
    update aether.archive_objects set lease = null, leased_until = '-infinity', error = null, failed_at = null
    where id = v_object_id and lease = (args ->> 'lease')::uuid;
    if found then
        return true;
    end if;
    -- The update waits for a concurrent deletion of the row, and ends the successor's lease too.
    insert into aether.archive_objects (id, workflow_key, location, key)
    values (v_object_id, (args -> 'workflow')::bigint, args ->> 'location', args ->> 'key')
    on conflict (id) do update set lease = null;
    insert into aether.archive_erasures (object_id) values (v_object_id);
    return false;
end $$;

-- Records that an object has only args.run_count frames now, or is deleted if that is 0.
create function aether.api_finish_archive_erasure(args jsonb) returns boolean
language plpgsql set search_path = '' as $$
declare
    v_object_id constant uuid := (args ->> 'id')::uuid;
begin
    if not aether.release_archive_lease(args) then
        return false;
    end if;
    delete from aether.archive_erasures
    where object_id = v_object_id and id = any(aether.to_text_array(args -> 'erasure_ids')::bigint[]);
    update aether.archive_objects set run_count = (args -> 'run_count')::integer, location = args ->> 'location'
    where id = v_object_id;
    delete from aether.archive_objects where id = v_object_id and run_count = 0;
    return true;
end $$;

-- Records why an upload or an erasure failed. The delay also lets a request that timed out finish before the erasure.
create function aether.api_fail_archive_task(args jsonb) returns boolean
language plpgsql set search_path = '' as $$
begin
    if not aether.release_archive_lease(args) then
        return false;
    end if;
    update aether.archive_objects
    set error = args ->> 'error', failed_at = now(), leased_until = now() + interval '30 seconds'
    where id = (args ->> 'id')::uuid;
    update aether.archive_settings set last_error = args ->> 'error', failed_at = now()
    where tenant_id = (select tenant_id from aether.workflows where id = (args -> 'workflow')::bigint)
        and (select byte_count = 0 from aether.archive_objects where id = (args ->> 'id')::uuid);
    return true;
end $$;
