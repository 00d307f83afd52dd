-- Keeping aether.run_texts complete. A row without segment_ids is a run that the function's indexing job has yet to
-- index: one that predates the text index, or that an earlier version of the function stored.

-- Replaces a stored run's previews and index. A null text_index leaves the run to the indexing job.
create function aether.replace_run_text(p_workflow bigint, p_run_id text, text_index jsonb) returns void
language plpgsql set search_path = '' as $$
declare
    previous_segment_ids bigint[];
begin
    delete from aether.run_texts where workflow = p_workflow and run_id = p_run_id
    returning segment_ids into previous_segment_ids;
    insert into aether.run_texts
    select r.workflow, r.started_at, r.run_id, t.input_preview, t.output_preview, t.user_message_count, t.turn_count,
        aether.store_segments(p_workflow, text_index -> 'segments')
    from aether.runs as r, jsonb_populate_record(null::aether.run_texts, text_index) as t
    where r.workflow = p_workflow and r.run_id = p_run_id;
    perform aether.prune_segments(p_workflow, previous_segment_ids);
end $$;

-- Job: adds the missing rows for the next runs of one workflow, in one pass over all runs.
create function aether.backfill_run_texts() returns integer
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    batch_size constant integer := 2000;
    progress aether.text_backfill_progress;
    v_workflow bigint;
begin
    insert into aether.text_backfill_progress values (true, 0, '', false) on conflict do nothing;
    select * into progress from aether.text_backfill_progress;
    select workflow into v_workflow from aether.runs
    where not progress.is_complete and (workflow, run_id) > (progress.last_workflow, progress.last_run_id)
    order by workflow, run_id limit 1;
    if not found then
        update aether.text_backfill_progress set is_complete = true, last_run_id = '' where not is_complete;
        return 0;
    end if;
    -- Deleting, renaming and extending a run take the same locks. A tenant's deletion removes its baselines first.
    perform from aether.baselines where workflow = v_workflow order by id for no key update;
    with batch as materialized (
        select workflow, baseline, started_at, run_id from aether.runs
        where workflow = v_workflow
            and run_id > case when v_workflow = progress.last_workflow then progress.last_run_id else '' end
        order by run_id limit batch_size
    ),
    inserted_rows as (
        insert into aether.run_texts (workflow, started_at, run_id)
        select workflow, started_at, run_id from batch
        where baseline in (select id from aether.baselines where workflow = v_workflow)
        on conflict do nothing
    )
    update aether.text_backfill_progress
    set last_workflow = v_workflow, last_run_id = coalesce((select max(run_id) from batch), '')
    where is_singleton;
    return 1;
end $$;

-- The newest unindexed runs, up to about max_bytes. `version` changes when the run is renamed or extended.
create function aether.api_unindexed_runs() returns json
language plpgsql stable set search_path = '' set enable_seqscan = off as $$
declare
    max_runs constant integer := 100;
    max_bytes constant integer := 4000000;
    pending record;
    items json[] := array[]::json[];
    total_bytes bigint := 0;
begin
    for pending in
        select workflow, run_id, xmin::text as version from aether.run_texts where segment_ids is null
        order by started_at desc limit max_runs
    loop
        items := items || json_build_object(
            'workflow', pending.workflow, 'run_id', pending.run_id, 'version', pending.version,
            'content', aether.read_run_content(pending.workflow, pending.run_id)
        );
        total_bytes := total_bytes + octet_length(items[cardinality(items)]::text);
        exit when total_bytes > max_bytes;
    end loop;
    return to_json(items);
end $$;

-- Stores what the indexing job computed, and returns the number of unindexed runs, up to 100,000. It only updates
-- rows that are unchanged and not locked, so it cannot restore a deleted run's text or wait for a deletion.
create function aether.api_store_run_texts(batch jsonb) returns integer
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    item record;
begin
    for item in
        select * from jsonb_to_recordset(batch)
            as (workflow bigint, run_id text, version text, text_index jsonb, terms text[])
    loop
        perform from aether.runs where workflow = item.workflow and run_id = item.run_id for no key update skip locked;
        -- A row can outlive its run while a tenant is being deleted.
        continue when not found
            and exists (select from aether.runs where workflow = item.workflow and run_id = item.run_id);
        perform from aether.run_texts
        where workflow = item.workflow and run_id = item.run_id and xmin::text = item.version
        for no key update skip locked;
        continue when not found;
        update aether.run_texts set (input_preview, output_preview, user_message_count, turn_count, segment_ids) = (
            select t.input_preview, t.output_preview, t.user_message_count, t.turn_count,
                aether.store_segments(item.workflow, item.text_index -> 'segments')
            from jsonb_populate_record(null::aether.run_texts, item.text_index) as t
        )
        where workflow = item.workflow and run_id = item.run_id;
        update aether.runs set terms = terms || array_to_tsvector(item.terms)
        where workflow = item.workflow and run_id = item.run_id and not tsvector_to_array(terms) @> item.terms;
    end loop;
    return (select count(*) from (select from aether.run_texts where segment_ids is null limit 100000) as unindexed);
end $$;
