-- People's feedback on runs. The view aether_scores combines it with the scores that programs sent.

-- A run's value of each score, by name.
create function aether.serialize_scores(p_workflow bigint, attempt_id text) returns json
language plpgsql stable set search_path = '' set enable_seqscan = off set jit = off as $$
begin
    -- The view is several times slower than the table, and differs from it only for a run with feedback.
    if exists (select from aether.feedback where workflow = p_workflow and run_id = attempt_id) then
        return (
            select coalesce(json_object_agg(name, coalesce(to_json(label), to_json(value)) order by name), '{}')
            from public.aether_scores where workflow_key = p_workflow and run_id = attempt_id
        );
    end if;
    return (
        select coalesce(json_object_agg(name, coalesce(to_json(label), to_json(value)) order by name), '{}')
        from aether.scores where workflow = p_workflow and run_id = attempt_id
    );
end $$;

create function aether.serialize_feedback(entry aether.feedback) returns jsonb
language sql stable set search_path = '' as $$
    select to_jsonb(entry) - array['workflow', 'run_id'];
$$;

-- The key of args' workflow. Raises not_found unless args' run is stored. With has_lock, the run is neither deleted nor
-- superseded by a retry until the transaction ends.
create function aether.require_stored_run(args jsonb, has_lock boolean) returns bigint
language plpgsql set search_path = '' as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
begin
    if has_lock then
        perform from aether.baselines where workflow = v_workflow order by id for share;
    end if;
    if not exists (select from aether.runs where workflow = v_workflow and run_id = args ->> 'run_id') then
        perform aether.raise_api_error(
            404, 'not_found', format('run_id: this workflow has no run %s', args -> 'run_id')
        );
    end if;
    return v_workflow;
end $$;

-- Everyone's feedback on a run, newest first.
create function aether.api_feedback(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    v_workflow constant bigint := aether.require_stored_run(args, false);
begin
    return jsonb_build_object('next', null, 'items', array(
        select aether.serialize_feedback(entry) from aether.feedback as entry
        where workflow = v_workflow and run_id = args ->> 'run_id' order by scored_at desc, author
    ));
end $$;

-- Stores an author's feedback, unless the stored one is later. Returns the feedback that is then stored.
create function aether.store_feedback(p_workflow bigint, attempt_id text, fields jsonb, p_scored_at timestamptz)
returns jsonb
language sql set search_path = '' as $$
    insert into aether.feedback as existing (workflow, run_id, author, author_name, scores, comment, scored_at)
    values (
        p_workflow, attempt_id, fields ->> 'author', fields ->> 'author_name', fields -> 'scores',
        fields ->> 'comment', coalesce(p_scored_at, clock_timestamp())
    )
    on conflict (workflow, run_id, author) do update
    set author_name = excluded.author_name, scores = excluded.scores, comment = excluded.comment,
        scored_at = excluded.scored_at
    where p_scored_at is null or excluded.scored_at >= existing.scored_at;
    select aether.serialize_feedback(entry) from aether.feedback as entry
    where workflow = p_workflow and run_id = attempt_id and author = fields ->> 'author';
$$;

-- Replaces the author's feedback on a run.
create function aether.api_put_feedback(args jsonb) returns jsonb
language sql set search_path = '' as $$
    select aether.store_feedback(aether.require_stored_run(args, true), args ->> 'run_id', args, null::timestamptz);
$$;

-- Deletes the author's feedback on a run, if there is any.
create function aether.api_delete_feedback(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    v_workflow constant bigint := aether.require_stored_run(args, true);
begin
    delete from aether.feedback
    where workflow = v_workflow and run_id = args ->> 'run_id' and author = args ->> 'author';
    return '{}'::jsonb;
end $$;

-- A page of a workflow's feedback for api_export, after the key in cursor_key.
create function aether.export_feedback(workflow_row aether.workflows, cursor_key jsonb, max_records integer)
returns table (key jsonb, body json)
language sql stable set search_path = '' as $$
    select jsonb_build_array(entry.run_id, entry.author), (
        aether.serialize_feedback(entry) || jsonb_build_object(
            'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id,
            'run_id', aether.get_run_id(entry.run_id),
            'run_started_at',
            (select started_at from aether.runs where workflow = entry.workflow and run_id = entry.run_id)
        )
    )::json
    from aether.feedback as entry
    where entry.workflow = workflow_row.id
        and (entry.run_id, entry.author) > (coalesce(cursor_key ->> 1, ''), coalesce(cursor_key ->> 2, ''))
    order by entry.run_id, entry.author limit max_records;
$$;

-- Stores exported feedback with its authors and times. Returns the records whose run is not stored.
create function aether.api_import_feedback(batch jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    fields jsonb;
    v_workflow bigint;
    attempt_id text;
    rejections jsonb := '[]'::jsonb;
begin
    for fields in select jsonb_array_elements(batch) loop
        v_workflow := aether.find_workflow(fields);
        perform from aether.baselines where workflow = v_workflow order by id for share;
        attempt_id := aether.find_attempt(v_workflow, fields ->> 'run_id', (fields ->> 'run_started_at')::timestamptz);
        if exists (select from aether.runs where workflow = v_workflow and run_id = attempt_id) then
            perform aether.store_feedback(v_workflow, attempt_id, fields, (fields ->> 'scored_at')::timestamptz);
        else
            rejections := rejections || jsonb_build_object(
                'index', fields -> 'index', 'code', 'not_found',
                'reason', 'run_id: the run of this feedback is not stored'
            );
        end if;
    end loop;
    perform aether.write_audit_log(scope, 'feedback.import', jsonb_build_object('records', count(*)))
    from jsonb_to_recordset(batch) as imported (index integer, tenant_id text, workflow_id text, actor text),
        lateral (select to_jsonb(imported) - 'index') as audit (scope)
    where not rejections @> jsonb_build_array(jsonb_build_object('index', index))
    group by scope;
    return rejections;
end $$;
