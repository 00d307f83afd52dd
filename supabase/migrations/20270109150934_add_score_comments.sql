select aether.begin_migration();

SET local check_function_bodies = off;

ALTER TABLE "aether"."scores"
  ADD COLUMN "comment" text;

CREATE OR REPLACE FUNCTION aether.api_export (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_records constant integer := 500;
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
        select jsonb_build_array(run_id) as key, body from aether.runs
        where workflow = workflow_row.id and run_id > coalesce(cursor_key ->> 1, '') order by run_id limit max_records;
    elsif args ->> 'list' = 'scores' then
        open record_cursor for
        select jsonb_build_array(run_id, name) as key, json_strip_nulls(json_build_object(
            'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id, 'run_id', run_id,
            'name', name, 'value', coalesce(to_json(label), to_json(value)), 'scored_at', scored_at, 'comment', comment
        )) as body
        from aether.scores
        where workflow = workflow_row.id
            and (run_id, name) > (coalesce(cursor_key ->> 1, ''), coalesce(cursor_key ->> 2, ''))
        order by run_id, name limit max_records;
    else
        open record_cursor for
        select jsonb_build_array(id) as key, (body || jsonb_build_object('tenant_id', tenant_id))::json as body
        from aether.decisions
        where workflow = workflow_row.id and id > coalesce((cursor_key ->> 1)::bigint, 0) order by id limit max_records;
    end if;
    loop
        fetch record_cursor into item;
        exit when not found;
        page_bytes := page_bytes + octet_length(item.body::text);
        exit when page_bytes > max_page_bytes and last_key is not null;
        items := items || item.body;
        last_key := item.key;
    end loop;
    close record_cursor;
    return json_build_object(
        'items', items,
        'next', coalesce(jsonb_build_array(workflow_row.id) || last_key, jsonb_build_array(workflow_row.id + 1))::text
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_run (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    stored_run aether.runs;
begin
    select * into stored_run from aether.runs
    where workflow = aether.find_workflow(args) and run_id = args ->> 'run_id';
    if not found then
        perform aether.raise_api_error(
            404, 'not_found', format('run_id: this workflow has no run %s', args -> 'run_id')
        );
    end if;
    return json_build_object(
        'run', stored_run.body,
        'assessment', aether.get_assessment(stored_run.workflow, stored_run.run_id),
        'decisions', aether.list_run_decisions(stored_run.workflow, stored_run.run_id),
        'scores', (
            select coalesce(json_object_agg(name, coalesce(to_json(label), to_json(value))), '{}')
            from aether.scores where workflow = stored_run.workflow and run_id = stored_run.run_id
        ),
        'score_comments', (
            select coalesce(json_object_agg(name, comment), '{}') from aether.scores
            where workflow = stored_run.workflow and run_id = stored_run.run_id and comment is not null
        ),
        'measures', json_build_object(
            'step_count', stored_run.step_count, 'latency_ms', stored_run.latency_ms,
            'payload_bytes', stored_run.payload_bytes, 'input_tokens', stored_run.input_tokens,
            'output_tokens', stored_run.output_tokens, 'cost_usd', stored_run.cost_usd,
            'step_costs', stored_run.step_costs, 'model_usage', coalesce(stored_run.model_usage, '[]')
        )
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_store_scores (
  batch jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    insert into aether.scores as existing
    select distinct on (1, 2, 3)
        aether.ensure_workflow(tenant_id, workflow_id), run_id, name, value, label, coalesce(scored_at, now()), comment
    from jsonb_to_recordset(batch) as (
        index integer, tenant_id text, workflow_id text, run_id text, name text, value float8, label text,
        scored_at timestamptz, comment text
    )
    order by 1, 2, 3, 6 desc, index desc
    on conflict (workflow, run_id, name) do update
    set value = excluded.value, label = excluded.label, scored_at = excluded.scored_at, comment = excluded.comment
    where excluded.scored_at >= existing.scored_at;
    select '[]'::jsonb;
$function$;

CREATE OR REPLACE VIEW "public"."aether_scores" WITH (security_invoker=true) AS  SELECT w.tenant_id,
    w.workflow_id,
    s.run_id,
    s.name,
    s.value,
    s.label,
    s.scored_at,
    s.comment
   FROM (aether.workflows w
     JOIN aether.scores s ON ((w.id = s.workflow)));

COMMENT ON VIEW "public"."aether_scores" IS 'The latest value of each score of a run.';

comment on column public.aether_scores.comment is 'The explanation that was sent with the value.';

select aether.apply_access_rules();
