-- Listing sessions. A session is only the runs that have its id, so deletion, retention and retries maintain nothing.

-- The sessions that have a matching run, with the start of the latest such run, newest first. args has any of since,
-- until, user_id, session_id and cursor.
create function aether.find_sessions(p_workflow bigint, args jsonb, max_results integer)
returns table (id text, matched_at timestamptz)
language plpgsql stable set search_path = '' set enable_seqscan = off set enable_sort = off
set plan_cache_mode = force_custom_plan as $$
declare
    since constant timestamptz := aether.get_range_start(args);
    until constant timestamptz := aether.get_range_end(args);
    p_user_id constant text := args ->> 'user_id';
    p_session_id constant text := args ->> 'session_id';
    -- A cursor in any other format fails the cast, including one such as `today` that Postgres could parse.
    cursor_time constant timestamptz := regexp_replace(args ->> 'cursor', '^(?:(\d{4}-\S+) )?.*', '\1')::timestamptz;
    -- The index scan skips the other runs of these sessions, so that a long session costs one lookup.
    visited_ids text[] := array[]::text[];
    result_count integer := 0;
begin
    matched_at := least(cursor_time, until);
    id := case when cursor_time < until then substring(args ->> 'cursor' from ' (.*)') else '' end;
    while result_count < max_results loop
        select started_at, session_id into matched_at, id from aether.runs
        where workflow = p_workflow and session_id is not null and started_at >= since
            and (started_at, session_id) < (matched_at, id) and session_id <> all(visited_ids)
            and (p_user_id is null or user_id = p_user_id) and (p_session_id is null or session_id = p_session_id)
        order by started_at desc, session_id desc limit 1;
        exit when not found;
        visited_ids := visited_ids || id;
        -- A session with a later matching run was on an earlier page.
        continue when cursor_time is not null and exists (
            select from aether.runs
            where workflow = p_workflow and session_id = id and started_at > matched_at and started_at < until
                and (p_user_id is null or user_id = p_user_id)
        );
        result_count := result_count + 1;
        return next;
    end loop;
end $$;

-- The number of sessions among the newest max_runs matching runs, and whether more runs match.
create function aether.count_sessions(p_workflow bigint, args jsonb, out total bigint, out is_capped boolean)
language plpgsql stable set search_path = '' set enable_seqscan = off set plan_cache_mode = force_custom_plan as $$
declare
    max_runs constant integer := 50000;
    since constant timestamptz := aether.get_range_start(args);
    until constant timestamptz := aether.get_range_end(args);
    p_user_id constant text := args ->> 'user_id';
    p_session_id constant text := args ->> 'session_id';
begin
    select count(distinct session_id collate "C"), count(*) > max_runs and p_session_id is null into total, is_capped
    from (
        select session_id from aether.runs
        where workflow = p_workflow and session_id is not null and started_at >= since and started_at < until
            and (p_user_id is null or user_id = p_user_id) and (p_session_id is null or session_id = p_session_id)
        order by started_at desc limit max_runs + 1
    ) as matching_runs;
end $$;

-- The figures of a session, over its newest max_runs attempts. A superseded attempt adds only its cost.
create function aether.serialize_session(p_workflow bigint, p_session_id text) returns json
language plpgsql stable set search_path = '' set enable_seqscan = off set jit = off as $$
declare
    max_runs constant integer := 1000;
begin
    return (
        with fetched_attempts as materialized (
            select run_id, started_at, finished_at, user_id, cost_usd, model_usage from aether.runs
            where workflow = p_workflow and session_id = p_session_id
            order by started_at desc limit max_runs + 1
        ),
        attempts as materialized (
            select *, run_id = aether.get_run_id(run_id) as is_latest from fetched_attempts
            order by started_at desc limit max_runs
        ),
        latest_attempts as materialized (
            select attempts.run_id, attempts.started_at, texts.* from attempts
            left join lateral (
                select coalesce(output_preview, input_preview) as last_message, turn_count, user_message_count
                from aether.run_texts where workflow = p_workflow and run_id = attempts.run_id offset 0
            ) as texts on true
            where is_latest
        ),
        session_scores as (
            select name, coalesce(
                to_json((array_agg(label order by latest_attempts.started_at desc))[1]), to_json(avg(value))
            ) as value
            from latest_attempts, lateral (
                select name, value, label from public.aether_scores
                where workflow_key = p_workflow and run_id = latest_attempts.run_id offset 0
            ) as score
            group by name
        )
        select to_json(summary) from (
            select
                p_session_id as session_id,
                (array_agg(user_id order by started_at desc) filter (where user_id is not null))[1] as user_id,
                min(started_at) as started_at, max(greatest(started_at, finished_at)) as last_active_at,
                count(distinct aether.get_run_id(run_id)) as run_count,
                -- The second term covers history that a run received but no stored run answered.
                (select greatest(sum(turn_count), max(user_message_count)) from latest_attempts) as turn_count,
                sum(coalesce(cost_usd, aether.sum_priced_calls(model_usage))) as cost_usd,
                count(*) filter (where cost_usd is null) as unpriced_runs,
                (select coalesce(json_object_agg(name, value order by name), '{}') from session_scores) as scores,
                (
                    select last_message from latest_attempts where last_message is not null
                    order by started_at desc, run_id desc limit 1
                ) as last_message,
                (select count(*) > max_runs from fetched_attempts) as capped
            from attempts
        ) as summary
    );
end $$;

-- A page of a workflow's sessions, most recently active first.
create function aether.api_workflow_sessions(args jsonb) returns json
language plpgsql stable set search_path = '' as $$
declare
    page_size constant integer := (args -> 'limit')::integer;
    v_workflow constant bigint := aether.find_workflow(args);
begin
    return (
        with sessions as materialized (
            select * from aether.find_sessions(v_workflow, args, page_size + 1) with ordinality
        )
        select json_build_object(
            'items', (
                select coalesce(json_agg(aether.serialize_session(v_workflow, id) order by ordinality), '[]')
                from sessions where ordinality <= page_size
            ),
            'next', (
                select (to_json(matched_at) #>> '{}') || ' ' || id from sessions
                where ordinality = page_size and (select count(*) from sessions) > page_size
            ),
            'total', total, 'total_capped', is_capped
        )
        from aether.count_sessions(v_workflow, args)
    );
end $$;
