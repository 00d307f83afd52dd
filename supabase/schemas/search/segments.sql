-- Storing and pruning aether.text_segments. As with message blocks, neither waits for the other: ingest stores a second
-- copy of a segment that is locked or uncommitted, and deletion leaves a locked one to the job prune_released_blocks.

-- The ids of these segments. It inserts those that the workflow does not have yet.
create function aether.store_segments(p_workflow bigint, segments jsonb) returns bigint[]
language plpgsql strict set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    segment aether.text_segments;
    segment_ids bigint[] := array[]::bigint[];
begin
    for segment in select * from jsonb_populate_recordset(null::aether.text_segments, segments) loop
        segment.digest := hash_array_extended(segment.word_hashes, hashtextextended(segment.word_sequence, p_workflow));
        -- `is true` keeps the planner from scanning the primary key.
        select id into segment.id from aether.text_segments
        where digest = segment.digest and (workflow = p_workflow) is true
            and word_hashes = segment.word_hashes and word_sequence = segment.word_sequence
        limit 1 for key share skip locked;
        if not found then
            insert into aether.text_segments (workflow, digest, signature, word_hashes, word_sequence)
            values (p_workflow, segment.digest, segment.signature, segment.word_hashes, segment.word_sequence)
            returning id into segment.id;
        end if;
        segment_ids := segment_ids || segment.id;
    end loop;
    return segment_ids;
end $$;

-- Those of these segments that no run uses. Only bitmap scans are allowed: expecting an early match, the planner would
-- otherwise scan all of run_texts_by_start for each unused segment.
create function aether.filter_unused_segments(p_segment_ids bigint[]) returns bigint[]
language plpgsql stable set search_path = '' set enable_seqscan = off set enable_indexscan = off
set plan_cache_mode = force_generic_plan as $$
begin
    return array(
        select segment_id from unnest(p_segment_ids) as segment_id
        where not exists (select from aether.run_texts where segment_ids @> array[segment_id] offset 0)
    );
end $$;

-- Deletes those of these segments that no run uses. The caller holds a lock on the workflow's baselines.
create function aether.prune_segments(p_workflow bigint, p_segment_ids bigint[]) returns void
language plpgsql set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    -- A segment that is in use is not locked, or ingest would store it again.
    unused_ids constant bigint[] := aether.filter_unused_segments(array(select distinct unnest(p_segment_ids)));
    locked_ids bigint[];
begin
    if unused_ids = '{}' then
        return;
    end if;
    locked_ids := array(
        select id from aether.text_segments where workflow = p_workflow and id = any(unused_ids) for update skip locked
    );
    if cardinality(locked_ids) < cardinality(unused_ids) then
        insert into aether.released_blocks (workflow, block_id)
        select workflow, id from aether.text_segments
        where workflow = p_workflow and id = any(unused_ids) and id <> all(locked_ids);
    end if;
    -- A run that uses a segment may have been committed before the lock was acquired.
    locked_ids := aether.filter_unused_segments(locked_ids);
    delete from aether.text_segments where workflow = p_workflow and id = any(locked_ids);
end $$;
