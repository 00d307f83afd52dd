-- The runs from which the function builds a transcript.

-- The attempt ids of a session's runs that started in a period, oldest first.
create function aether.api_session_attempts(args jsonb) returns json
language plpgsql stable set search_path = '' as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    v_session_id constant text := args ->> 'session_id';
begin
    if not exists (select from aether.runs where workflow = v_workflow and session_id = v_session_id) then
        perform aether.raise_api_error(
            404, 'not_found', format('session_id: this workflow has no session %s', args -> 'session_id')
        );
    end if;
    return to_json(array(
        select run_id from aether.runs
        where workflow = v_workflow and session_id = v_session_id
            and started_at >= coalesce((args ->> 'since')::timestamptz, '-infinity')
            and started_at < coalesce((args ->> 'until')::timestamptz, 'infinity')
        order by started_at, run_id
        limit (args ->> 'limit')::integer
    ));
end $$;

-- The first attempts in attempt_ids, up to the one that reaches max_bytes, as {runs, blocks}. Each block is returned
-- once, because each run of a session can refer to the whole history. An attempt that is not stored has a null body.
create function aether.api_attempt_contents(args jsonb) returns json
language plpgsql stable set search_path = '' as $$
declare
    max_bytes constant integer := 4000000;
    v_workflow constant bigint := aether.find_workflow(args);
    attempt record;
    block record;
    runs json[] := array[]::json[];
    blocks text[] := array[]::text[];
    returned_block_ids bigint[] := array[]::bigint[];
    byte_count bigint := 0;
begin
    for attempt in
        select requested.attempt_id, stored.*
        from jsonb_array_elements_text(args -> 'attempt_ids') with ordinality as requested (attempt_id, position)
        left join lateral (
            select coalesce(aether.serialize_archive_pointer(archive_frame), body) as body, marker, block_ids,
                slice_starts, slice_ends
            from aether.runs
            where workflow = v_workflow and run_id = requested.attempt_id collate "C" offset 0
        ) as stored on true
        order by requested.position
    loop
        runs := array_append(runs, to_json(attempt));
        byte_count := byte_count + coalesce(octet_length(attempt.body::text), 0);
        for block in
            select id, array_to_string(texts, ',', 'null') as joined_texts from aether.message_blocks
            where workflow = v_workflow
                and id = any(array(select unnest(attempt.block_ids) except select unnest(returned_block_ids)))
        loop
            blocks := array_append(blocks, '"' || block.id || '":[' || block.joined_texts || ']');
            returned_block_ids := array_append(returned_block_ids, block.id);
            byte_count := byte_count + octet_length(block.joined_texts);
        end loop;
        exit when byte_count >= max_bytes;
    end loop;
    return json_build_object('runs', runs, 'blocks', ('{' || array_to_string(blocks, ',') || '}')::json);
end $$;
