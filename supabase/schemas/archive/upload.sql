-- Moving run content to the archive: claim runs, read them, upload and verify the object, and commit.

-- The oldest runs of a workflow that are due and began on one UTC day, each with its row version. There are none while
-- an object of the workflow awaits erasure, since it may have a copy of one of them.
create function aether.list_archivable_runs(p_workflow bigint, cutoff timestamptz, p_location text)
returns table (run_id text, version text, day date)
language sql stable set search_path = '' set enable_seqscan = off as $$
    with due_runs as (
        select r.run_id, r.xmin::text as version, (r.started_at at time zone 'UTC')::date as day, r.started_at
        from aether.runs as r
        where r.workflow = p_workflow and r.archive_frame is null and r.started_at < cutoff
            and (select true from aether.assessments as a where a.workflow = p_workflow and a.run_id = r.run_id)
            and (
                select segment_ids is null from aether.run_texts as t
                where t.workflow = p_workflow and t.run_id = r.run_id
            ) is not true
            and not exists (
                select from aether.archive_erasures as e inner join aether.archive_objects as o on e.object_id = o.id
                where o.workflow_key = p_workflow and o.location = p_location
            )
        order by r.started_at limit 500
    )
    select due_runs.run_id, due_runs.version, due_runs.day from due_runs
    where due_runs.day = (select min(earliest.day) from due_runs as earliest)
    order by due_runs.started_at;
$$;

-- How long a job may work on one object.
create function aether.get_archive_lease_duration() returns interval
language sql immutable set search_path = '' as $$
    select interval '2 minutes';
$$;

-- Chooses the runs of the next object; null if none are due. The workflow is random, so that none starves the others.
create function aether.api_find_archivable_runs(args jsonb) returns json
language plpgsql stable set search_path = '' as $$
declare
    candidate record;
    batch json;
begin
    for candidate in
        select w.id, w.tenant_id, w.workflow_id, cutoff
        from aether.archive_settings as s inner join aether.workflows as w using (tenant_id),
            aether.compute_retention_cutoff(s.days) as cutoff, lateral (
                select from aether.runs
                where workflow = w.id and archive_frame is null and started_at < cutoff order by started_at limit 1
            ) as due_run
        order by random()
    loop
        select json_build_object(
            'workflow', candidate.id, 'tenant_id', candidate.tenant_id, 'workflow_id', candidate.workflow_id,
            'day', min(day), 'runs', json_agg(json_build_object('run_id', run_id, 'version', version))
        ) into batch
        from aether.list_archivable_runs(candidate.id, candidate.cutoff, args ->> 'location') having count(*) > 0;
        exit when batch is not null;
    end loop;
    return batch;
end $$;

-- Records the intent to upload an object, as an erasure that its commit cancels. Returns {id, lease}, or null if
-- another job is uploading for this workflow.
create function aether.api_begin_archive_upload(args jsonb) returns json
language plpgsql set search_path = '' as $$
declare
    v_workflow constant bigint := (args -> 'workflow')::bigint;
    created aether.archive_objects;
begin
    perform from aether.archive_settings where tenant_id = args ->> 'tenant_id' for no key update;
    if not found or exists (
        select from aether.archive_erasures as e inner join aether.archive_objects as o on e.object_id = o.id
        where o.workflow_key = v_workflow and o.location = args ->> 'location'
    ) then
        return null;
    end if;
    insert into aether.archive_objects (workflow_key, location, key, lease, leased_until)
    values (
        v_workflow, args ->> 'location', args ->> 'key', gen_random_uuid(), now() + aether.get_archive_lease_duration()
    )
    returning * into created;
    insert into aether.archive_erasures (object_id) values (created.id);
    return json_build_object('id', created.id, 'lease', created.lease);
end $$;

-- The bodies of a prefix of args.runs as strings, up to about max_bytes, with null for a run that has changed.
create function aether.api_archivable_bodies(args jsonb) returns json
language plpgsql stable set search_path = '' as $$
declare
    max_bytes constant integer := 4000000;
    v_workflow constant bigint := (args -> 'workflow')::bigint;
    requested record;
    body text;
    bodies text[] := array[]::text[];
    total_bytes bigint := 0;
begin
    for requested in select * from jsonb_to_recordset(args -> 'runs') as (run_id text, version text) loop
        body := (
            select aether.read_run_body(workflow, run_id)::text from aether.runs
            where workflow = v_workflow and run_id = requested.run_id and xmin::text = requested.version
        );
        bodies := array_append(bodies, body);
        total_bytes := total_bytes + coalesce(octet_length(body), 0);
        exit when total_bytes > max_bytes;
    end loop;
    return to_json(bodies);
end $$;

-- What stays in runs.body: the fields that are not payloads or steps, and the key that pairs runs in a comparison.
create function aether.build_archived_body(body json) returns json
language sql immutable set search_path = '' as $$
    select json_object_agg(key, value) from (
        select key, value from json_each(body) where key not in ('steps', 'input_payload', 'output_payload')
        union all
        values ('archived', 'true'::json), ('aether.case_key', to_json(aether.get_case_key(body)))
    ) as fields;
$$;

-- The steps of a body, reduced to the fields that `calls` has a path to. A backtest reads long arguments from these.
create function aether.extract_call_steps(body json, calls jsonb) returns json
language sql immutable set search_path = '' as $$
    with paths as (
        select distinct (path[1])::integer as step_index, path[2] as field
        from jsonb_path_query(calls, '$[*].at') as encoded_path,
            string_to_array(encoded_path #>> '{}', ',') as path
    )
    select json_agg((
        select json_object_agg(field, step -> field) from paths where step_index = step_number - 1
    ) order by step_number)
    from json_array_elements(body -> 'steps') with ordinality as steps (step, step_number)
    where exists (select from paths);
$$;

-- Replaces the content of the runs in a verified object with their frames. A run that was deleted or changed since it
-- was read is left to the erasure. Returns the number of archived runs.
create function aether.api_commit_archive_upload(args jsonb) returns integer
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    v_workflow constant bigint := (args -> 'workflow')::bigint;
    v_object_id constant uuid := (args ->> 'id')::uuid;
    frame record;
    stored_run record;
    frame_id bigint;
    used_block_ids bigint[];
    archived_count integer := 0;
begin
    if not aether.release_archive_lease(args) then
        return 0;
    end if;
    perform from aether.baselines where workflow = v_workflow order by id for no key update;
    for frame in
        select * from jsonb_to_recordset(args -> 'frames')
            as (run_id text, version text, byte_offset integer, byte_count integer, body_bytes integer, digest uuid)
    loop
        select body, calls, block_ids into stored_run from aether.runs
        where workflow = v_workflow and run_id = frame.run_id and xmin::text = frame.version
        for no key update skip locked;
        continue when not found;
        insert into aether.archive_frames (object_id, byte_offset, byte_count, body_bytes, digest, call_steps)
        values (
            v_object_id, frame.byte_offset, frame.byte_count, frame.body_bytes, frame.digest,
            aether.extract_call_steps(stored_run.body, stored_run.calls)
        )
        returning id into frame_id;
        update aether.runs set
            archive_frame = frame_id, body = aether.build_archived_body(body), marker = null, block_ids = null,
            slice_starts = null, slice_ends = null, step_fields = null
        where workflow = v_workflow and run_id = frame.run_id;
        used_block_ids := used_block_ids || stored_run.block_ids;
        archived_count := archived_count + 1;
    end loop;
    perform aether.prune_blocks(v_workflow, used_block_ids);
    update aether.archive_objects set run_count = archived_count, byte_count = (args -> 'byte_count')::bigint
    where id = v_object_id;
    if archived_count > 0 and archived_count = jsonb_array_length(args -> 'frames') then
        delete from aether.archive_erasures where object_id = v_object_id;
    end if;
    update aether.archive_settings set last_error = null, failed_at = null
    where tenant_id = (select tenant_id from aether.workflows where id = v_workflow) and last_error is not null;
    return archived_count;
end $$;
