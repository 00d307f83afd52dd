-- Querying decisions.

-- A decision as the API returns it.
create function aether.serialize_decision(d aether.decisions) returns jsonb
language plpgsql stable set search_path = '' as $$
begin
    return d.body || jsonb_build_object(
        'tenant_id', d.tenant_id,
        'workflow_id', (select nullif(workflow_id, '') from aether.workflows where id = d.workflow),
        'decided_at', d.decided_at,
        'timestamp', extract(epoch from d.decided_at),
        'opportunity_costs', d.opportunity_costs,
        'replay_count', (select count(*) from aether.replays where workflow = d.workflow and decision = d.id)
    );
end $$;

-- An attempt's decisions, oldest first, including those that will be linked to it when it is assessed.
create function aether.list_run_decisions(p_workflow bigint, attempt_id text) returns json
language plpgsql stable set search_path = '' as $$
declare
    workflow_keys constant bigint[] := p_workflow || array(
        select unnamed.id from aether.workflows as w inner join aether.workflows as unnamed using (tenant_id)
        where w.id = p_workflow and unnamed.workflow_id = ''
    );
begin
    return (
        select coalesce(json_agg(aether.serialize_decision(d) order by decided_at, id), '[]') from aether.decisions as d
        where workflow = any(workflow_keys) and run_id = aether.get_run_id(attempt_id)
            and aether.find_attempt_at(p_workflow, run_id, decided_at) = attempt_id
            and (workflow = p_workflow or aether.find_run_workflow(tenant_id, run_id) = p_workflow)
    );
end $$;

-- Lists decisions, newest first, without their replay payloads.
create function aether.api_decisions(args jsonb) returns jsonb
language plpgsql stable set search_path = '' set plan_cache_mode = force_custom_plan as $$
declare
    fetch_count constant integer := (args -> 'limit')::integer + 1;
    v_run_id constant text := args ->> 'run_id';
    v_name constant text := args ->> 'name';
    v_action constant text := args ->> 'action';
    since constant timestamptz := aether.get_range_start(args);
    until constant timestamptz := aether.get_range_end(args);
    before_time constant timestamptz := split_part(args ->> 'cursor', '_', 1)::timestamptz;
    before_id constant bigint := split_part(args ->> 'cursor', '_', 2)::bigint;
begin
    return aether.build_page(array(
        select aether.serialize_decision(d) - 'replay_payload'
            || jsonb_build_object('cursor', concat(to_char(d.decided_at, 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"_'), d.id))
        from (
            select workflow_page.* from aether.select_workflows(args) as w, lateral (
                select workflow, id, decided_at from aether.decisions
                where workflow = w.id and (v_run_id is null or run_id = v_run_id) and (v_name is null or name = v_name)
                    and (v_action is null or chosen_action = v_action) and decided_at >= since and decided_at < until
                    and (before_id is null or (decided_at, id) < (before_time, before_id))
                order by decided_at desc, id desc limit fetch_count
            ) as workflow_page
            order by workflow_page.decided_at desc, workflow_page.id desc limit fetch_count
        ) as page
        inner join aether.decisions as d using (workflow, id)
        order by d.decided_at desc, d.id desc
    ), args, 'cursor');
end $$;

-- The decision with args' decision_id in args' tenant_id. If that is null, exactly one tenant must have the id.
create function aether.find_decision(args jsonb) returns aether.decisions
language plpgsql stable set search_path = '' as $$
declare
    d aether.decisions;
begin
    select * into strict d from aether.decisions
    where decision_id = args ->> 'decision_id' and (args ->> 'tenant_id' is null or tenant_id = args ->> 'tenant_id');
    return d;
exception
    when no_data_found then
        perform aether.raise_api_error(
            404, 'not_found', format('decision_id: there is no decision %s', args -> 'decision_id')
        );
        return null;
    when too_many_rows then
        perform aether.raise_api_error(
            409, 'conflict', 'tenant_id: several tenants have a decision with this id; name one'
        );
        return null;
end $$;

create function aether.serialize_replay(replay aether.replays) returns jsonb
language sql stable set search_path = '' as $$
    select replay.body || jsonb_build_object('replayed_at', replay.replayed_at, 'replayed_by', replay.replayed_by);
$$;

-- A page of a decision's replays, newest first. With args' index, only those of that alternative.
create function aether.api_replays(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    d constant aether.decisions := aether.find_decision(args);
begin
    return (
        with matching_replays as materialized (
            select replay_id, replayed_at from aether.replays
            where workflow = d.workflow and decision = d.id
                and (args ->> 'index' is null or body -> 'index' = args -> 'index')
        )
        select aether.build_ranking_page(array(
            select aether.serialize_replay(replay)
            from (
                select replay_id from matching_replays order by replayed_at desc, replay_id
                offset aether.get_page_offset(args) limit (args -> 'limit')::integer
            ) as page
            inner join aether.replays as replay using (replay_id)
            where workflow = d.workflow and decision = d.id order by replayed_at desc, replay_id
        ), args, count(*))
        from matching_replays
    );
end $$;

-- One decision, the steps of its run, and its latest 20 replays.
create function aether.api_decision(args jsonb) returns json
language plpgsql stable set search_path = '' as $$
declare
    d constant aether.decisions := aether.find_decision(args);
    run_workflow constant bigint := (
        select case when workflow_id = '' then aether.find_run_workflow(tenant_id, d.run_id) else id end
        from aether.workflows where id = d.workflow
    );
    attempt_id constant text := aether.find_attempt_at(run_workflow, d.run_id, d.decided_at);
    run_body constant json := aether.read_run_body(run_workflow, attempt_id);
begin
    return json_build_object(
        'decision', aether.serialize_decision(d),
        'steps', run_body -> 'steps',
        'archived_run', case when aether.is_archive_pointer(run_body) then run_body end,
        'replays', array(
            select aether.serialize_replay(replay) from aether.replays as replay
            where workflow = d.workflow and decision = d.id order by replayed_at desc limit 20
        )
    );
end $$;
