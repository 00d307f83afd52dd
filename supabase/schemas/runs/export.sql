-- Exporting a tenant's records in the format that /api/ingest accepts.

-- A page of one list of records from one workflow. The cursor contains the workflow key and the last record's
-- key. An empty page can have a cursor, which advances to the next workflow.
create function aether.api_export(args jsonb) returns json
language plpgsql stable set search_path = '' as $$
declare
    max_records constant integer := 500;
    max_collection_records constant integer := 50; -- these are built before the page's size is known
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
        select jsonb_build_array(run_id) as key, aether.read_run_body(workflow, run_id) as body from aether.runs
        where workflow = workflow_row.id and run_id > coalesce(cursor_key ->> 1, '') order by run_id limit max_records;
    elsif args ->> 'list' = 'scores' then
        open record_cursor for
        select jsonb_build_array(run_id, name) as key, json_strip_nulls(json_build_object(
            'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id,
            'run_id', aether.get_run_id(run_id),
            'run_started_at', aether.get_attempt_start(workflow, run_id),
            'name', name, 'value', coalesce(to_json(label), to_json(value)), 'scored_at', scored_at, 'comment', comment
        )) as body
        from aether.scores
        where workflow = workflow_row.id
            and (run_id, name) > (coalesce(cursor_key ->> 1, ''), coalesce(cursor_key ->> 2, ''))
        order by run_id, name limit max_records;
    elsif args ->> 'list' = 'feedback' then
        open record_cursor for select * from aether.export_feedback(workflow_row, cursor_key, max_records);
    elsif args ->> 'list' = 'approvals' then
        open record_cursor for
        select * from aether.export_approvals(workflow_row, (cursor_key ->> 1)::bigint, max_records);
    elsif args ->> 'list' = 'waived_rules' then
        open record_cursor for
        select * from aether.export_waived_rules(workflow_row, (cursor_key ->> 1)::bigint, max_records);
    elsif args ->> 'list' = 'replays' then
        open record_cursor for select * from aether.export_replays(workflow_row, cursor_key, max_records);
    elsif args ->> 'list' ~ '^(dataset|experiment)' then
        open record_cursor for
        select * from aether.export_collections(workflow_row, args ->> 'list', cursor_key, max_collection_records);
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
        page_bytes := page_bytes + case args ->> 'list'
            when 'runs' then aether.measure_resolved_body(item.body) else octet_length(item.body::text)
        end;
        exit when page_bytes > max_page_bytes and last_key is not null;
        items := items || item.body;
        last_key := item.key;
    end loop;
    close record_cursor;
    return json_build_object(
        'items', items,
        'next', coalesce(jsonb_build_array(workflow_row.id) || last_key, jsonb_build_array(workflow_row.id + 1))::text
    );
end $$;
