-- Reading a run's content. The ingest function sends a body as one line. If it has references, the line is its marker,
-- one scope letter per shared value, the body and the shared values, separated by chr(30), which JSON cannot contain.

-- A run's body as it was sent, or a pointer if it is archived; null if the run is not stored.
create function aether.read_run_body(p_workflow bigint, p_run_id text) returns json
language plpgsql stable set search_path = '' as $$
declare
    stored_run record;
begin
    select body, marker, archive_frame into stored_run from aether.runs
    where workflow = p_workflow and run_id = p_run_id;
    if stored_run.archive_frame is not null then
        return aether.serialize_archive_pointer(stored_run.archive_frame);
    elsif stored_run.marker is null then
        return stored_run.body;
    end if;
    return (select expanded_body from aether.run_contents where workflow = p_workflow and run_id = p_run_id);
end $$;

-- A run in the shared form that /api/ingest accepts, which has each message once, or a pointer if it is archived; null
-- if the run is not stored.
create function aether.read_run_content(p_workflow bigint, p_run_id text) returns json
language plpgsql stable set search_path = '' as $$
declare
    frame_id constant bigint := (
        select archive_frame from aether.runs where workflow = p_workflow and run_id = p_run_id
    );
begin
    if frame_id is not null then
        return aether.serialize_archive_pointer(frame_id);
    end if;
    return (
        select case when marker is null then body else (
            select json_object_agg(key, value) from (
                select key, value from json_each(body) where key <> 'steps'
                union all
                select 'steps', json_build_object(
                    'marker', marker, 'values', ('[' || array_to_string(shared_values, ',') || ']')::json,
                    'items', coalesce(body -> 'steps', '[]')
                )
            ) as fields
        ) end
        from aether.run_contents where workflow = p_workflow and run_id = p_run_id
    );
end $$;

-- Whether a body line has references. Any other line is a JSON object.
create function aether.has_references(body_line text) returns boolean
language plpgsql immutable set search_path = '' as $$
begin
    return starts_with(body_line, '@');
end $$;

-- The body that a line stands for.
create function aether.expand_body_line(body_line text) returns text
language plpgsql immutable set search_path = '' as $$
declare
    fields constant text[] := string_to_array(body_line, chr(30));
begin
    if aether.has_references(body_line) then
        return aether.expand_references(fields[3], fields[1], fields[4:]);
    end if;
    return body_line;
end $$;

-- Whether a line has exactly the body and shared values of a stored run. It expands neither.
create function aether.is_stored_line(p_workflow bigint, p_run_id text, body_line text) returns boolean
language plpgsql stable set search_path = '' as $$
declare
    fields constant text[] collate "C" := string_to_array(body_line, chr(30));
begin
    return exists (
        select from aether.run_contents
        where workflow = p_workflow and run_id = p_run_id and case
            when marker is null then body::text = body_line
            else marker = fields[1] and body::text = fields[3] and shared_values = fields[4:]
        end
    );
end $$;
