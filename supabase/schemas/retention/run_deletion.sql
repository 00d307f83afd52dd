-- Deleting runs and everything derived from them.

-- The tables that have a `workflow` column and column_name. They come from the catalog, so that deletion covers a new
-- table automatically.
create function aether.list_tables_with_column(column_name text) returns setof regclass
language sql stable set search_path = '' as $$
    select attrelid::regclass from pg_attribute inner join pg_class on pg_class.oid = attrelid
    where relnamespace = 'aether'::regnamespace and relkind in ('r', 'p') and not relispartition
        and attname in ('workflow', column_name)
    group by attrelid, relname having count(*) = case column_name when 'workflow' then 1 else 2 end
    -- The queue and baselines come first: without them, no job writes new rows for a tenant that is being deleted.
    order by relname not in ('assessment_queue', 'baselines'), relname;
$$;

-- Deletes a prefix of requested_run_ids, up to about max_batch_bytes, with all dependent rows, and removes those runs
-- from rollups, facts and alerts. Returns how many of them were stored. is_permanent also writes tombstones; retention
-- passes false. All attempts of a run are deleted together, and count as one. Only retention deletes an earlier attempt
-- alone, or a run_id that is reused forever would never expire.
create function aether.delete_runs(p_workflow bigint, requested_run_ids text[], is_permanent boolean) returns integer
language plpgsql set search_path = '' set plan_cache_mode = force_custom_plan as $$
declare
    max_batch_bytes constant integer := 50000000;
    workflow_row aether.workflows;
    workflow_keys bigint[] := array[p_workflow];
    run_ids text[];
    run_days date[];
    stored_count integer;
    relation regclass;
begin
    select * into workflow_row from aether.workflows where id = p_workflow;
    if not found then
        return 0;
    end if;
    perform from aether.baselines where workflow = p_workflow order by id for no key update;
    select array_agg(id) into run_ids
    from (
        select id, sum(content_bytes) over (order by n) - coalesce(content_bytes, 0)
        from (
            select case when is_permanent then aether.get_run_id(id) else id end, min(n)
            from unnest(requested_run_ids) with ordinality as attempt (id, n)
            group by 1
        ) as requested (id, n), aether.measure_run_content(p_workflow, id) as content_bytes
    ) as sized_runs (id, preceding_bytes)
    where coalesce(preceding_bytes, 0) < max_batch_bytes;
    select run_ids || array_agg(distinct attempt_id) filter (where attempt_id not in (select unnest(run_ids))),
        count(distinct id) filter (where is_stored)
    into run_ids, stored_count
    from unnest(run_ids) as id, aether.list_attempts(p_workflow, id);
    select array_agg(distinct (started_at at time zone 'UTC')::date) into run_days
    from aether.runs where workflow = p_workflow and run_id = any(run_ids);

    perform aether.update_rollups(p_workflow, run_ids, -1);
    perform aether.delete_empty_rollups(p_workflow, run_days);
    perform aether.remove_runs_from_facts(p_workflow, run_ids);
    perform aether.remove_runs_from_notifications(p_workflow, run_ids);
    update aether.approvals set outcome_run_id = null where workflow = p_workflow and outcome_run_id = any(run_ids);
    if is_permanent then
        -- Spans and decisions may have no workflow_id, so the run is deleted from the unnamed workflow too.
        workflow_keys := workflow_keys || aether.find_workflow(to_jsonb(workflow_row) || '{"workflow_id": ""}');
        insert into aether.tombstones
        select distinct
            aether.compute_tombstone_digest(workflow_row.tenant_id, tombstone_workflow_id, aether.get_run_id(run_id)),
            'infinity'::timestamptz
        from unnest(run_ids) as run_id, unnest(array[workflow_row.workflow_id, '']) as tombstone_workflow_id
        on conflict do nothing;
        delete from aether.case_versions where workflow = p_workflow and source_run_ids && run_ids;
        perform aether.delete_label_tests(p_workflow, run_ids);
    end if;
    perform aether.release_run_content(p_workflow, run_ids);
    -- Limit usage is exempt from retention, or a short retention would weaken limits over a longer period.
    for relation in
        select * from aether.list_tables_with_column('run_id') as run_table
        where run_table <> 'aether.runs'::regclass and (is_permanent or run_table <> 'aether.limit_usage'::regclass)
    loop
        execute format('delete from %s where workflow = any($1) and run_id = any($2)', relation)
        using workflow_keys, run_ids;
    end loop;
    -- Decisions keep the run_id, so those of expired attempts are the ones before the first remaining attempt.
    delete from aether.decisions as decision
    using (
        select id, (select min(started_at) from aether.list_attempts(p_workflow, id) where is_stored) as first_start
        from (
            select distinct aether.get_run_id(attempt_id) from unnest(run_ids) as attempt_id
            where attempt_id <> aether.get_run_id(attempt_id)
        ) as retried (id)
        offset 0
    ) as remaining
    where decision.workflow = p_workflow and decision.run_id = remaining.id
        and decision.decided_at < remaining.first_start;
    return stored_count;
end $$;

-- Deletes the dependent rows of runs that were never stored. A stored run with one of these ids is a different run, and
-- is kept.
create function aether.delete_unstored_runs(p_workflow bigint, run_ids text[]) returns void
language sql set search_path = '' as $$
    select aether.delete_runs(p_workflow, array_agg(id), true) from unnest(run_ids) as id
    where not exists (select from aether.runs where workflow = p_workflow and run_id = aether.get_run_id(id))
    having count(id) > 0;
$$;

-- Subtracts assessed runs from the counts of their facts, and deletes facts whose count reaches zero. A fact that was
-- pruned and then recorded again does not count the runs before its first_position.
create function aether.remove_runs_from_facts(p_workflow bigint, run_ids text[]) returns void
language sql set search_path = '' as $$
    update aether.facts as stored_fact set
        run_count = stored_fact.run_count - case
            when stored_fact.first_position <= all(positions) then cardinality(positions)
            else (select count(*) from unnest(positions) as n where n >= stored_fact.first_position)
        end,
        first_run_id = case when stored_fact.first_run_id <> all(run_ids) then stored_fact.first_run_id end,
        step_id = case when stored_fact.first_run_id <> all(run_ids) then stored_fact.step_id end
    from (
        select baseline, key, array_agg(position) as positions
        from unnest(run_ids) as requested (id), lateral (
            select r.baseline, hashtextextended(unnest(r.facts[:1000]), 0) as key, a.position
            from aether.runs as r inner join aether.assessments as a using (workflow, run_id)
            where workflow = p_workflow and run_id = requested.id and a.position is not null
        ) as occurrence
        group by baseline, key
    ) as deleted_occurrences
    where stored_fact.workflow = p_workflow and stored_fact.baseline = deleted_occurrences.baseline
        and stored_fact.key = deleted_occurrences.key;
    delete from aether.facts where workflow = p_workflow and run_count <= 0;
$$;

-- Removes runs from alerts and webhook deliveries. A run's own events are deleted. An alert's events are kept, with the
-- alert's new summary.
create function aether.remove_runs_from_notifications(p_workflow bigint, run_ids text[]) returns void
language plpgsql set search_path = '' set plan_cache_mode = force_custom_plan as $$
declare
    previous_summaries constant jsonb := (
        select jsonb_object_agg(id, summary) from aether.alerts where workflow = p_workflow
    );
    changed_summaries jsonb;
    empty_delivery_ids bigint[];
begin
    perform aether.remove_runs_from_alerts(p_workflow, run_ids);
    select jsonb_object_agg(id, jsonb_build_object('summary', summary)) into changed_summaries
    from aether.alerts where workflow = p_workflow and summary <> previous_summaries ->> id::text;
    with updated_deliveries as (
        update aether.deliveries set events = to_jsonb(array(
            select event || coalesce(changed_summaries -> (event #>> '{detail,alert_id}'), '{}')
                || case when is_deleted_run then '{"run_id": null}'::jsonb else '{}' end
            from jsonb_array_elements(events) as event,
                coalesce(event ->> 'run_id' = any(run_ids), false) as is_deleted_run
            where not is_deleted_run or event -> 'detail' ? 'alert_id'
        ))
        where workflow = p_workflow and exists (
            select from jsonb_array_elements(events) as event
            where event ->> 'run_id' = any(run_ids) or changed_summaries ? (event #>> '{detail,alert_id}')
        )
        returning id, events
    )
    select array_agg(id) into empty_delivery_ids from updated_deliveries where events = '[]';
    delete from aether.deliveries where id = any(empty_delivery_ids);
end $$;
