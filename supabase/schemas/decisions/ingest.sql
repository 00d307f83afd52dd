-- Storing decisions. A decision without a workflow_id is stored in its tenant's unnamed workflow (workflow_id '') until
-- it is linked to a run.

-- Stores decisions, and returns those that it did not store as {index, reason, code}. A null reason is a duplicate.
create function aether.api_store_decisions(batch jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    stored_indexes integer[];
begin
    with incoming as materialized (
        select distinct on (tenant_id, decision_id) *
        from jsonb_to_recordset(batch) as (
            index integer, tenant_id text, workflow_id text, decision_id text, run_id text, name text,
            decided_at timestamptz, chosen_action text, chosen_cost numeric, cheapest_alternative text,
            cheapest_cost numeric, opportunity_costs jsonb, facts text[], body jsonb
        )
        order by tenant_id, decision_id, index
    ),
    inserted_decisions as (
        insert into aether.decisions (
            workflow, decided_at, tenant_id, decision_id, run_id, name, chosen_action, chosen_cost,
            cheapest_alternative, cheapest_cost, opportunity_costs, body
        )
        select
            coalesce(
                -- A deleted run's decision must not be linked to another run with the same id. It goes to the unnamed
                -- workflow, whose tombstone rejects it.
                case when workflow_id is null and not aether.is_tombstoned(tenant_id, '', run_id, null, decided_at)
                    then aether.find_run_workflow(tenant_id, run_id)
                end,
                aether.ensure_workflow(tenant_id, coalesce(workflow_id, ''))
            ),
            decided_at, tenant_id, decision_id, run_id, name, chosen_action, chosen_cost, cheapest_alternative,
            cheapest_cost, opportunity_costs, body
        from incoming
        on conflict do nothing
        returning workflow, id, tenant_id, decision_id
    ),
    inserted_pending_decisions as (
        insert into aether.pending_decisions (workflow, decision, run_id, facts)
        select workflow, id, run_id, facts from inserted_decisions inner join incoming using (tenant_id, decision_id)
        where facts is not null
    )
    select array(select index from inserted_decisions inner join incoming using (tenant_id, decision_id))
    into stored_indexes;

    -- A separate statement, so that its snapshot includes a duplicate that a concurrent sender has just committed.
    return (
        select coalesce(jsonb_agg(case
            when not exists (
                select from aether.decisions as d
                where d.decision_id = submitted.decision_id and d.tenant_id = submitted.tenant_id
                    and (
                        aether.is_same_content(d.body, submitted.body)
                        -- An export adds the time of a decision that was sent without one.
                        or d.decided_at = submitted.decided_at
                            and aether.is_same_content(d.body, submitted.body - 'timestamp')
                    )
            ) then aether.build_rejection(
                index, 'already_exists',
                format('decision_id: %s is already stored with a different body', to_json(decision_id))
            )
            else aether.build_rejection(index, null, null)
        end), '[]')
        from jsonb_to_recordset(batch) as submitted (
            index integer, tenant_id text, decision_id text, decided_at timestamptz, body jsonb
        )
        where index <> all(stored_indexes)
    );
end $$;
