-- Reading an archived run. The database cannot reach the archive, so it returns a pointer for the function to resolve.

-- The first half of the SHA-256 of a body as it was sent.
create function aether.compute_body_digest(body text) returns uuid
language sql stable set search_path = '' as $$
    select left(encode(sha256(convert_to(body, 'utf8')), 'hex'), 32)::uuid;
$$;

-- What stands for an archived run's body. It has no field of a run, so it cannot be mistaken for an empty one.
create function aether.serialize_archive_pointer(frame_id bigint) returns json
language plpgsql stable strict set search_path = '' set enable_seqscan = off as $$
begin
    return (
        select json_build_object('archive_frame', json_build_object(
            'id', f.id, 'location', o.location, 'key', o.key, 'byte_offset', f.byte_offset,
            'byte_count', f.byte_count, 'body_bytes', f.body_bytes, 'digest', f.digest
        ))
        from aether.archive_frames as f inner join aether.archive_objects as o on f.object_id = o.id
        where f.id = frame_id
    );
end $$;

create function aether.is_archive_pointer(body json) returns boolean
language sql immutable set search_path = '' as $$
    select starts_with(body::text, '{"archive_frame" :');
$$;

-- The size of a result of read_run_body once the function has resolved it.
create function aether.measure_resolved_body(body json) returns integer
language sql immutable set search_path = '' as $$
    select case
        when aether.is_archive_pointer(body) then (body #>> '{archive_frame,body_bytes}')::integer
        else octet_length(body::text)
    end;
$$;

-- The body of an archived run, to compare it with a resent one. Unless the two are identical or the body is restored,
-- it raises content_archived with the pointer: the function then restores the body and repeats the operation.
create function aether.read_archived_body(frame_id bigint, resent_body text) returns json
language plpgsql stable set search_path = '' as $$
declare
    frame record;
begin
    select digest, restored_body into frame from aether.archive_frames where id = frame_id;
    if frame.digest = aether.compute_body_digest(resent_body) then
        return resent_body::json;
    elsif frame.restored_body is null then
        perform aether.raise_api_error(503, 'content_archived', aether.serialize_archive_pointer(frame_id)::text);
    end if;
    return frame.restored_body;
end $$;

-- Keeps a copy of an archived body for a few minutes.
create function aether.api_restore_archived_body(args jsonb) returns jsonb
language sql set search_path = '' as $$
    update aether.archive_frames set restored_body = (args ->> 'body')::json, restored_at = now()
    where id = (args -> 'id')::bigint;
    select '{}'::jsonb;
$$;

-- Returns the lease of a trace whose run could not be read from the archive. That does not count as an attempt.
create function aether.api_postpone_trace(args jsonb) returns jsonb
language sql set search_path = '' as $$
    update aether.traces
    set attempts = attempts - 1, lease = null,
        leased_until = now() + make_interval(secs => (args -> 'delay_seconds')::integer)
    where workflow = (args -> 'home')::bigint and run_id = args ->> 'run_id' and lease = (args ->> 'lease')::uuid;
    select '{}'::jsonb;
$$;
