-- Removing the shared values that no run uses. Pruning never waits for a block, so it cannot deadlock with ingest.
-- The caller holds a lock on the workflow's baselines, or two deletions could each keep a value for the other's run.

-- The positions of a block that have a value, which no stored run uses. It reads runs only until all are covered.
create function aether.find_unused_positions(p_workflow bigint, p_block_id bigint) returns int4multirange
language plpgsql stable set search_path = '' as $$
declare
    unused_positions int4multirange;
    used_positions int4multirange;
begin
    select range_agg(int4range(position::integer, position::integer, '[]')) into unused_positions
    from aether.message_blocks, unnest(text_hashes) with ordinality as stored (hash, position)
    where workflow = p_workflow and id = p_block_id and hash is not null;
    -- Block ids are unique across workflows. A predicate on workflow could make the planner scan the primary key.
    for used_positions in
        select (
            select range_agg(int4range(slice_starts[slice_number], slice_ends[slice_number], '[]'))
            from unnest(array_positions(block_ids, p_block_id)) as slice_number
        )
        from aether.runs where block_ids @> array[p_block_id]
    loop
        unused_positions := unused_positions - used_positions;
        exit when isempty(unused_positions);
    end loop;
    return coalesce(unused_positions, '{}');
end $$;

-- Removes the unused values from these blocks, and deletes a block that has no other. One that ingest has locked is
-- left to the job prune_released_blocks.
create function aether.prune_blocks(p_workflow bigint, p_block_ids bigint[]) returns void
language plpgsql set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_block_id bigint;
    unused_positions int4multirange;
begin
    for v_block_id in select distinct unnest(p_block_ids) loop
        -- A block that is in use, such as a system prompt, is not locked, or ingest would store it again.
        continue when isempty(aether.find_unused_positions(p_workflow, v_block_id));
        perform from aether.message_blocks where workflow = p_workflow and id = v_block_id for update skip locked;
        if not found then
            insert into aether.released_blocks (workflow, block_id) values (p_workflow, v_block_id);
            continue;
        end if;
        -- A run that uses the block may have been committed before the lock was acquired.
        unused_positions := aether.find_unused_positions(p_workflow, v_block_id);
        delete from aether.message_blocks
        where workflow = p_workflow and id = v_block_id and not exists (
            select from unnest(text_hashes) with ordinality as stored (hash, position)
            where hash is not null and not unused_positions @> position::integer
        );
        continue when found;
        update aether.message_blocks set (text_hashes, texts) = (
            select array_agg(case when is_used then hash end order by position),
                array_agg(case when is_used then value end order by position)
            from unnest(text_hashes, texts) with ordinality as stored (hash, value, position),
                lateral (select not unused_positions @> position::integer as is_used) as usage
        )
        where workflow = p_workflow and id = v_block_id;
    end loop;
end $$;

-- The bytes on disk of a run's body and of the blocks that it uses; null if the run is not stored.
create function aether.measure_run_content(p_workflow bigint, p_run_id text) returns bigint
language plpgsql stable set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    return (
        select pg_column_size(body) + (
            select coalesce(sum(pg_column_size(texts)), 0) from aether.message_blocks
            where workflow = p_workflow and id = any(block_ids)
        )
        from aether.runs where workflow = p_workflow and run_id = p_run_id
    );
end $$;

-- Deletes these runs' rows, and the shared values and text segments that no other run uses.
create function aether.release_run_content(p_workflow bigint, run_ids text[]) returns void
language plpgsql set search_path = '' set plan_cache_mode = force_custom_plan as $$
declare
    used_block_ids bigint[];
    used_segment_ids bigint[];
begin
    with deleted_runs as (
        delete from aether.runs where workflow = p_workflow and run_id = any(run_ids) returning block_ids
    )
    select array(select distinct unnest(block_ids) from deleted_runs) into used_block_ids;
    perform aether.prune_blocks(p_workflow, used_block_ids);
    with deleted_texts as (
        delete from aether.run_texts where workflow = p_workflow and run_id = any(run_ids) returning segment_ids
    )
    select array(select unnest(segment_ids) from deleted_texts) into used_segment_ids;
    perform aether.prune_segments(p_workflow, used_segment_ids);
end $$;

-- Job: prunes one workflow's released blocks. One that is still locked is released again, for the next interval.
create function aether.prune_released_blocks() returns integer
language plpgsql set search_path = '' as $$
declare
    batch_size constant integer := 2000;
    v_workflow bigint;
    v_block_ids bigint[];
begin
    select workflow into v_workflow from aether.released_blocks order by id limit 1;
    if not found then
        return 0;
    end if;
    perform from aether.baselines where workflow = v_workflow order by id for no key update;
    with dequeued as (
        delete from aether.released_blocks
        where workflow = v_workflow and id in (
            select id from aether.released_blocks where workflow = v_workflow order by id limit batch_size
        )
        returning block_id
    )
    select array_agg(block_id) into v_block_ids from dequeued;
    -- An id can be a block's or a text segment's. Pruning one that is in use changes nothing.
    perform aether.prune_blocks(v_workflow, v_block_ids);
    perform aether.prune_segments(v_workflow, v_block_ids);
    return (select count(*) from aether.released_blocks where released_at < now() - interval '5 seconds');
end $$;
