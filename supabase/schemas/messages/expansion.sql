-- Expanding the references in a run's body. Each is a JSON string: the run's marker, a letter, and 0-based indexes into
-- the run's shared values. aether.normalization.sharing defines them.

-- `fragment`, which is any part of a stored body, with each reference replaced by its values.
create function aether.expand_references(fragment text, marker text, shared_values text[]) returns text
language sql immutable set search_path = '' as $$
    select array_to_string(array(
        select case when part_number = 1 then part else
            case
                when kind in ('v', 't') then (
                    -- Adjacent strings become one when the quotes around their separator are removed.
                    select case kind when 'v' then joined else replace(joined, '"' || separator || '"', '') end
                    from array_to_string(array(
                        select array_to_string(shared_values[
                            split_part(bounds, '-', 1)::integer + 1:split_part(bounds, '-', -1)::integer + 1
                        ], separator)
                        from string_to_table(target, ',') as bounds
                    ), separator) as joined
                )
                else (
                    select case kind when 'p' then member::text else member #>> '{}' end
                    from string_to_array(target, '/') as path,
                        json_extract_path(shared_values[path[1]::integer + 1]::json, variadic path[2:]) as member
                )
            end || substr(part, length(target) + 3)
        end
        from (
            select part, part_number, left(part, 1) as kind, substr(split_part(part, '"', 1), 2) as target,
                case when starts_with(part, 't') then chr(30) else ',' end as separator
            from string_to_table(fragment, '"' || marker) with ordinality as split (part, part_number)
        ) as parts
        order by part_number
    ), '')
$$;

-- A reader of the public views may execute no function, so these two views include the query of expand_references.
-- Postgres evaluates shared_values once per run, and an expansion only if the query uses its column.
do $$
declare
    expansion_template constant text := (
        select '(select (' || prosrc || ') from (select %1$s::text, %2$s.marker, %2$s.shared_values)'
            || ' as arguments (fragment, marker, shared_values))::json'
        from pg_proc where oid = 'aether.expand_references'::regproc
    );
begin
    execute format($q$
        create view aether.run_contents with (security_invoker = true) as
        select r.workflow, r.run_id, r.environment, r.started_at, r.step_costs, content.*,
            case when content.marker is null then content.body else %s end as expanded_body, r.step_fields
        from aether.runs as r, lateral (
            select r.body, r.marker, case when r.marker is not null then array(
                select unnest(slices.slice) from (
                    select block.texts[r.slice_starts[slice_number]:r.slice_ends[slice_number]] as slice
                    from (select distinct unnest(r.block_ids)) as used (block_id),
                        -- [1:] decompresses the block once, however many slices the run has of it.
                        lateral (
                            select b.texts[1:] as texts from aether.message_blocks as b
                            where b.workflow = r.workflow and b.id = used.block_id offset 0
                        ) as block,
                        unnest(array_positions(r.block_ids, used.block_id)) as slice_number
                    order by slice_number
                ) as slices
            ) end as shared_values
            offset 0
        ) as content
    $q$, format(expansion_template, 'content.body', 'content'));
    execute format($q$
        create view aether.step_rows with (security_invoker = true) as
        select run.workflow, run.run_id, run.environment, run.started_at, run.step_costs, item.position,
            split.steps[item.position] as step,
            case when run.marker is null then split.steps[item.position] else %s end as expanded_step,
            item.fields
        from aether.run_contents as run,
            -- Evaluated only if the query uses a whole step.
            lateral (select array(select json_array_elements(run.body -> 'steps')) as steps offset 0) as split,
            jsonb_array_elements(coalesce(run.step_fields, (run.body -> 'steps')::jsonb))
                with ordinality as item (fields, position)
    $q$, format(expansion_template, 'split.steps[item.position]', 'run'));
end $$;
