-- Linking decisions to their runs, whichever arrives first.

-- The workflow of the tenant's only run with this id; null when there is none, or more than one.
create function aether.find_run_workflow(p_tenant_id text, p_run_id text) returns bigint
language plpgsql stable set search_path = '' as $$
begin
    return (
        select min(w.id) from aether.workflows as w
        where w.tenant_id = p_tenant_id and (select true from aether.runs where workflow = w.id and run_id = p_run_id)
        having count(*) = 1
    );
end $$;

-- Moves a pending decision to its run's workflow if the run is stored, and evaluates it once the run is assessed.
create function aether.link_pending_decision(pending aether.pending_decisions) returns void
language plpgsql set search_path = '' as $$
declare
    run_workflow constant bigint := (
        select case when workflow_id = '' then aether.find_run_workflow(tenant_id, pending.run_id) else id end
        from aether.workflows where id = pending.workflow
    );
    attempt_id constant text := (
        select aether.find_attempt_at(run_workflow, run_id, decided_at) from aether.decisions
        where workflow = pending.workflow and id = pending.decision
    );
begin
    if run_workflow <> pending.workflow then
        update aether.decisions set workflow = run_workflow where workflow = pending.workflow and id = pending.decision;
    end if;
    -- Only after the assessment, which writes to the same incident.
    if exists (select from aether.assessments where workflow = run_workflow and run_id = attempt_id) then
        delete from aether.pending_decisions where workflow = run_workflow and decision = pending.decision;
        perform aether.evaluate_late_calls(run_workflow, attempt_id, pending.facts, null, null);
    end if;
end $$;

-- Links the pending decisions of these runs, which have just been assessed.
create function aether.link_run_decisions(p_workflow bigint, run_ids text[]) returns void
language plpgsql set search_path = '' as $$
declare
    unnamed_workflow constant bigint := (
        select id from aether.workflows
        where workflow_id = '' and tenant_id = (select tenant_id from aether.workflows where id = p_workflow)
    );
    pending aether.pending_decisions;
begin
    for pending in
        select * from aether.pending_decisions
        where workflow in (p_workflow, unnamed_workflow)
            and run_id = any(array(select aether.get_run_id(id) from unnest(run_ids) as id))
        order by decision for update skip locked
    loop
        perform aether.link_pending_decision(pending);
    end loop;
end $$;

-- Job: links new decisions whose run arrived first. A decision and a run that commit concurrently are invisible to each
-- other, so the job rechecks with exponential backoff for recheck_period. After that, the run's assessment links the
-- decision.
create function aether.link_due_decisions() returns integer
language plpgsql set search_path = '' as $$
declare
    pending aether.pending_decisions;
    batch_size constant integer := 200;
    recheck_period constant interval := interval '1 minute';
    processed_count integer := 0;
begin
    for pending in
        select * from aether.pending_decisions where recheck_at <= now() order by recheck_at limit batch_size
        for update skip locked
    loop
        update aether.pending_decisions set recheck_at = (
            select now() + (now() - received_at) + interval '1 second' from aether.decisions
            where workflow = pending.workflow and id = pending.decision and received_at > now() - recheck_period
        )
        where workflow = pending.workflow and decision = pending.decision;
        perform aether.link_pending_decision(pending);
        processed_count := processed_count + 1;
    end loop;
    return case when processed_count = batch_size then processed_count else 0 end;
end $$;

-- Links decisions that were just stored, without waiting for the job.
create function aether.api_settle_decisions(args jsonb) returns integer
language sql set search_path = '' as $$
    select aether.link_due_decisions();
$$;
