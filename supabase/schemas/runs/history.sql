-- Querying runs: filtered lists, their totals, and a single run.

-- A workflow's runs, newest first.
create function aether.api_history(args jsonb) returns json
language plpgsql stable set search_path = '' set enable_seqscan = off as $$
declare
    page_size constant integer := (args -> 'limit')::integer;
    v_workflow constant bigint := aether.find_workflow(args);
    run_ids constant text[] := aether.find_scored_runs(v_workflow, args, page_size + 1);
begin
    return json_build_object(
        'items', (
            select coalesce(json_agg(item order by started_at desc, attempt_id desc), '[]') from (
                select
                    aether.get_run_id(r.run_id) as run_id, r.run_id as attempt_id,
                    r.started_at, r.environment, r.status, r.agent_name, r.workflow_version, r.session_id,
                    r.user_id, r.tags, r.step_count, r.latency_ms, r.input_tokens, r.output_tokens, r.cost_usd,
                    r.incomplete, r.simulated, a.position is not null as assessed, a.risk_score, a.severity,
                    coalesce(a.signal_kinds, '{}') as signal_kinds, a.guardrail_verdict, a.guardrail_stopped,
                    t.input_preview, t.output_preview, null as snippet,
                    aether.serialize_scores(r.workflow, r.run_id) as scores
                from unnest(run_ids[:page_size]) as matched (id)
                cross join lateral (
                    select * from aether.runs where workflow = v_workflow and run_id = matched.id offset 0
                ) as r
                left join lateral (
                    select * from aether.assessments where workflow = r.workflow and run_id = r.run_id offset 0
                ) as a on true
                left join lateral (
                    select * from aether.run_texts where workflow = r.workflow and run_id = r.run_id offset 0
                ) as t on true
            ) as item
        ),
        'next', case
            when cardinality(run_ids) > page_size then aether.build_run_cursor(v_workflow, run_ids[page_size])
        end
    );
end $$;

-- The cost of a run's priced calls, or null if it has none. runs.cost_usd is null as soon as one call is unpriced.
create function aether.sum_priced_calls(model_usage jsonb) returns float8
language sql immutable strict set search_path = '' as $$
    select sum(cost_usd) from jsonb_to_recordset(model_usage) as (calls bigint, unpriced_calls bigint, cost_usd float8)
    where calls > unpriced_calls;
$$;

create function aether.count_unpriced_calls(model_usage jsonb) returns bigint
language sql immutable strict set search_path = '' as $$
    select sum(unpriced_calls) from jsonb_to_recordset(model_usage) as (unpriced_calls integer);
$$;

-- Totals over the newest max_runs runs that match the filters. `capped` is true if more runs match.
create function aether.api_history_totals(args jsonb) returns json
language plpgsql stable set search_path = '' set enable_seqscan = off as $$
declare
    max_runs constant integer := 10000;
    v_workflow constant bigint := aether.find_workflow(args);
    run_ids constant text[] := aether.find_scored_runs(v_workflow, args, max_runs + 1);
begin
    return (
        select to_json(totals) from (
            select
                count(*) as runs, cardinality(run_ids) > max_runs as capped,
                count(*) filter (where status = 'success') as successes,
                count(*) filter (where severity in ('medium', 'high', 'critical')) as flagged,
                count(*) filter (where guardrail_verdict <> 'pass') as violating,
                count(*) filter (where guardrail_verdict <> 'pass' and guardrail_stopped) as stopped,
                percentile_cont(0.5) within group (order by latency_ms) as median_latency_ms,
                percentile_cont(0.95) within group (order by latency_ms) as p95_latency_ms,
                sum(coalesce(cost_usd, aether.sum_priced_calls(model_usage))) as cost_usd,
                count(cost_usd) as priced_runs,
                coalesce(sum(aether.count_unpriced_calls(model_usage)) filter (where cost_usd is null), 0)
                    as unpriced_calls
            from unnest(run_ids[:max_runs]) as matched (id)
            cross join lateral (
                select * from aether.runs where workflow = v_workflow and run_id = matched.id offset 0
            ) as r
            left join lateral (
                select severity, guardrail_verdict, guardrail_stopped from aether.assessments
                where workflow = r.workflow and run_id = r.run_id offset 0
            ) as a on true
        ) as totals
    );
end $$;

-- One run as it was sent, with its assessment, decisions, scores and measures. If args' payloads is false, references
-- to shared messages stay unexpanded, for a caller that discards the payloads.
create function aether.api_run(args jsonb) returns json
language plpgsql stable set search_path = '' as $$
declare
    stored_run aether.runs;
begin
    select * into stored_run from aether.runs
    where workflow = aether.find_workflow(args) and run_id = args ->> 'run_id';
    if not found then
        perform aether.raise_api_error(
            404, 'not_found', format('run_id: this workflow has no run %s', args -> 'run_id')
        );
    end if;
    return json_build_object(
        'run', case
            when args ->> 'payloads' = 'false' and stored_run.archive_frame is null then stored_run.body
            else aether.read_run_body(stored_run.workflow, stored_run.run_id)
        end,
        'attempt_id', stored_run.run_id,
        'attempts', aether.serialize_attempts(stored_run.workflow, aether.get_run_id(stored_run.run_id)),
        'assessment', aether.get_assessment(stored_run.workflow, stored_run.run_id),
        'decisions', aether.list_run_decisions(stored_run.workflow, stored_run.run_id),
        'scores', aether.serialize_scores(stored_run.workflow, stored_run.run_id),
        'score_comments', (
            select coalesce(json_object_agg(name, comment), '{}') from public.aether_scores
            where workflow_key = stored_run.workflow and run_id = stored_run.run_id and comment is not null
        ),
        'measures', json_build_object(
            'step_count', stored_run.step_count, 'latency_ms', stored_run.latency_ms,
            'payload_bytes', stored_run.payload_bytes, 'input_tokens', stored_run.input_tokens,
            'output_tokens', stored_run.output_tokens, 'cost_usd', stored_run.cost_usd,
            'step_costs', stored_run.step_costs, 'model_usage', coalesce(stored_run.model_usage, '[]')
        )
    );
end $$;
