-- Moving through a filtered list of runs from one of its runs.

-- The cursor with which find_runs continues after this run.
create function aether.build_run_cursor(p_workflow bigint, attempt_id text) returns text
language plpgsql stable set search_path = '' as $$
begin
    return (
        select (to_json(started_at) #>> '{}') || ' ' || run_id from aether.runs
        where workflow = p_workflow and run_id = attempt_id
    );
end $$;

-- The oldest run that matches the filters in args and is newer than the given one. Runs are searched newest first only,
-- so it bisects the time between the given run and the oldest match so far, until one batch covers it.
create function aether.find_newer_run(p_workflow bigint, args jsonb, attempt_id text) returns text
language plpgsql stable set search_path = '' as $$
declare
    batch_size constant integer := 100;
    origin_time constant timestamptz := (
        select started_at from aether.runs where workflow = p_workflow and run_id = attempt_id
    );
    low timestamptz := greatest(origin_time, (args ->> 'since')::timestamptz);
    middle timestamptz;
    oldest_id text;
    oldest_time timestamptz;
    bounds jsonb := '{}'::jsonb;
    match_count integer;
    last_id text;
    last_time timestamptz;
begin
    loop
        select count(*) over (), r.run_id, r.started_at into match_count, last_id, last_time
        from unnest(aether.find_scored_runs(p_workflow, args || bounds || jsonb_build_object('since', low), batch_size))
            as id,
            lateral (
                select run_id, started_at from aether.runs where workflow = p_workflow and run_id = id offset 0
            ) as r
        where (r.started_at, r.run_id) > (origin_time, attempt_id)
        order by r.started_at, r.run_id limit 1;
        if found then
            oldest_id := last_id;
            oldest_time := last_time;
        end if;
        exit when case when found then match_count < batch_size else middle is null end;
        if not found then
            low := middle;
        end if;
        -- Steps alternate between the earlier half of the interval and all of it, which advances through equal times.
        middle := case when middle is null then low + (oldest_time - low) / 2 end;
        bounds := case
            when middle is null then jsonb_build_object('cursor', aether.build_run_cursor(p_workflow, oldest_id))
            else jsonb_build_object('until', middle)
        end;
    end loop;
    return oldest_id;
end $$;

-- The runs before and after args' run in the list that the filters select. The run itself need not match them.
create function aether.api_adjacent_runs(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    v_workflow constant bigint := aether.require_stored_run(args, false);
    run_cursor constant text := aether.build_run_cursor(v_workflow, args ->> 'run_id');
begin
    return jsonb_build_object(
        'previous', aether.find_newer_run(v_workflow, args, args ->> 'run_id'),
        'next', (aether.find_scored_runs(v_workflow, args || jsonb_build_object('cursor', run_cursor), 1))[1]
    );
end $$;
