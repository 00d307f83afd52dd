-- Loading stored runs as inputs to rule evaluation (aether.subject).

-- Follows the resume chain from `resumed_run_id`. Returns the paused runs, latest first, and the names that succeeded
-- in them. A run can resume an earlier attempt of itself, so each id means the attempt that preceded its resumption.
create function aether.get_resumed_runs(
    p_workflow bigint, resumed_run_id text, resumed_at timestamptz default 'infinity', out resumed text[],
    out succeeded text[]
)
language plpgsql stable strict set search_path = '' as $$
declare
    max_chain_length constant integer := 100;
    paused_calls jsonb;
begin
    while resumed_run_id is not null loop
        resumed_run_id := aether.find_attempt_at(p_workflow, resumed_run_id, resumed_at - interval '1 microsecond');
        exit when resumed_run_id = any(resumed) or cardinality(resumed) >= max_chain_length;
        resumed := resumed || resumed_run_id;
        select calls, started_at into paused_calls, resumed_at from aether.runs
        where workflow = p_workflow and run_id = resumed_run_id;
        succeeded := succeeded || aether.to_text_array(
            jsonb_path_query_array(paused_calls, '$[*] ? (!exists(@.status)).names[*]')
        );
        resumed_run_id := paused_calls -> 0 ->> 'resumes';
    end loop;
end $$;

-- Loads stored runs as subjects, in the order of `run_ids`.
create function aether.load_subjects(p_workflow bigint, run_ids text[], include_steps boolean default false)
returns aether.subject[]
language plpgsql stable set search_path = '' as $$
declare
    has_approvals constant boolean := exists (select from aether.approvals where workflow = p_workflow);
begin
    return array(
        select (
            run.run_id, run.started_at, run.status, run.user_id, run.session_id, run.facts,
            case when include_steps then run.fact_steps end,
            run.calls,
            run.step_count, run.latency_ms::numeric,
            case when run.model_usage is null then 0 else run.input_tokens + run.output_tokens end,
            case when run.model_usage is null then 0 else run.cost_usd end,
            case when has_approvals and (approvals.used is not null or run.calls @> '[{"status": "paused"}]') then
                aether.get_approved_names(run.calls, approvals.used)
            end,
            (run.resume_chain).resumed, (run.resume_chain).succeeded
        )::aether.subject
        from unnest(run_ids) as requested_run_id, lateral (
            select *, aether.get_resumed_runs(p_workflow, calls #>> '{0,resumes}', started_at) as resume_chain
            from (
                select
                    run_id, started_at, status, user_id, session_id, facts, fact_steps, step_count, latency_ms,
                    model_usage, input_tokens, output_tokens, cost_usd,
                    calls #> '{}' as calls -- forces one decompression for all rules
                from aether.runs where workflow = p_workflow and run_id = requested_run_id offset 0
            ) as stored
            offset 0
        ) as run, lateral (
            select array_agg(approval) as used from aether.approvals as approval
            where has_approvals and workflow = p_workflow and outcome_run_id = requested_run_id and state = 'used'
        ) as approvals
    );
end $$;
