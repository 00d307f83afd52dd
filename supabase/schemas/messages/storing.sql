-- Storing a run's shared values. Ingest never waits for a block: it takes a share lock on each one that it uses, skips
-- one that a deletion has locked, and does not see one that is uncommitted. Those values are stored a second time.

-- Stores the shared values that the sessions and workflows of these body lines do not have yet, and returns a row for
-- each line that has references. The arrays are parallel. The caller writes each row to a run in the same transaction,
-- or prunes its created_block_ids.
create function aether.store_contents(workflows bigint[], session_ids text[], body_lines text[])
returns table (
    line_number integer, body json, marker text, block_ids bigint[], slice_starts integer[], slice_ends integer[],
    created_block_ids bigint[]
)
language plpgsql set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_column
declare
    -- Bounds the work for a session_id that is used forever.
    max_searched_blocks constant integer := 256;
    -- A new value goes to the block of the longest line that has it, so that a session's turns share one large block.
    line_numbers constant integer[] := array(
        select number from generate_subscripts(body_lines, 1) as number where aether.has_references(body_lines[number])
        order by octet_length(body_lines[number]) desc, number
    );
begin
    if line_numbers = '{}' then
        return;
    end if;
    return query
    with incoming as materialized (
        select workflows[line_number] as workflow, line_rank, value_number, value, hashtext(value) as hash, case scope
            when 'w' then hashtextextended(value, 0) else hashtextextended(session_ids[line_number], 1)
        end as scope_key
        from (
            select line_number, line_rank, unnest(fields[4:]) as value, string_to_table(fields[2], null) as scope,
                generate_series(1, length(fields[2])) as value_number
            from unnest(line_numbers) with ordinality as line (line_number, line_rank),
                lateral (
                    select string_to_array(body_lines[line_number] collate "C", chr(30)) offset 0
                ) as split (fields)
        ) as sent
    ),
    candidate_blocks as materialized (
        select scopes.*, recent.id
        from (select distinct workflow, scope_key from incoming where scope_key is not null) as scopes, lateral (
            select id, text_hashes from aether.message_blocks
            where workflow = scopes.workflow and scope_key = scopes.scope_key order by id desc limit max_searched_blocks
        ) as recent
        -- `is true` makes the subquery a hashed filter.
        where exists (select from unnest(text_hashes) as hash where (hash in (select hash from incoming)) is true)
    ),
    -- Grouping compares the texts, so a hash collision is harmless. As a join, it could be a quadratic nested loop.
    matched as (
        select workflow, scope_key, value, min(hash) as hash, min(location) as location,
            min(array[line_rank, value_number]) as first_use,
            array_agg(line_rank) filter (where location is null) as line_ranks,
            array_agg(value_number) filter (where location is null) as value_numbers,
            case when min(location) is null then nextval('aether.message_blocks_id_seq') end as unused_id
        from (
            select *, null::bigint[] as location from incoming
            union all
            select workflow, null, null, stored.value, null, scope_key, array[id, stored.position]
            from candidate_blocks as candidate, lateral (
                select texts from aether.message_blocks where workflow = candidate.workflow and id = candidate.id
                for share skip locked
            ) as block, unnest(block.texts) with ordinality as stored (value, position)
        ) as all_values
        -- Without a scope, a value is not shared with another line.
        group by workflow, scope_key, case when scope_key is null then line_rank end, value
        having count(line_rank) > 0
    ),
    located as materialized (
        select *, coalesce(location[1], first_value(unused_id) over new_block) as block_id,
            coalesce(location[2], row_number() over new_block)::integer as position
        from matched window new_block as (partition by first_use[1], scope_key, location is null order by first_use[2])
    ),
    created_blocks as (
        insert into aether.message_blocks (workflow, id, scope_key, text_hashes, texts) overriding system value
        select workflow, block_id, scope_key, array_agg(hash), array_agg(value)
        from (
            select * from located where location is null order by block_id, workflow, scope_key, position
        ) as new_values
        group by block_id, workflow, scope_key
    ),
    -- A slice is a range of a line's values that have consecutive positions in one block.
    slices as (
        select line_numbers[line_rank] as line_number, block_id, is_created, position - value_number as position_offset,
            unnest(range_agg(int4range(value_number, value_number + 1))) as value_range
        from (
            select unnest(line_ranks) as line_rank, unnest(value_numbers) as value_number, block_id, position,
                location is null as is_created
            from located
        ) as uses
        group by 1, 2, 3, 4 order by line_number, value_range
    )
    select
        line_number, split_part(body_lines[line_number], chr(30), 3)::json,
        split_part(body_lines[line_number], chr(30), 1), array_agg(block_id),
        array_agg(lower(value_range) + position_offset), array_agg(upper(value_range) - 1 + position_offset),
        array_agg(block_id) filter (where is_created)
    from slices group by line_number;
end $$;
