-- Storing the results of handler replays.

-- Stores args' replay with its decision. Returns false if it is already stored.
create function aether.insert_replay(args jsonb, p_replayed_by text, p_replayed_at timestamptz) returns boolean
language plpgsql set search_path = '' as $$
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
end $$;

-- Stores the result of a handler replay. Idempotent.
create function aether.api_store_replay(args jsonb) returns jsonb
language sql set search_path = '' as $$
    select aether.insert_replay(args, args ->> 'actor', now());
    select jsonb_build_object('replay_id', args #> '{replay,replay_id}');
$$;

-- The replays after cursor_key, in the format that api_import_replays accepts.
create function aether.export_replays(workflow_row aether.workflows, cursor_key jsonb, max_records integer)
returns table (key jsonb, body json)
language sql stable set search_path = '' as $$
    select jsonb_build_array(decision, replay_id), json_build_object(
        'tenant_id', workflow_row.tenant_id, 'replay', body, 'replayed_at', replayed_at, 'replayed_by', replayed_by
    )
    from aether.replays
    where workflow = workflow_row.id
        and (decision, replay_id) > (coalesce((cursor_key ->> 1)::bigint, 0), coalesce(cursor_key ->> 2, ''))
    order by decision, replay_id limit max_records;
$$;

-- Stores exported replays, and returns those that it did not store as {index, reason, code}.
create function aether.api_import_replays(batch jsonb) returns jsonb
language plpgsql set search_path = '' as $$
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
end $$;
