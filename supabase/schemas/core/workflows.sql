-- Looking up and creating workflows, and their baselines, of which each environment has one.

-- The key of the workflow with args' tenant_id and workflow_id, or null.
create function aether.find_workflow(args jsonb) returns bigint
language plpgsql stable set search_path = '' as $$
begin
    return (
        select id from aether.workflows
        where tenant_id = args ->> 'tenant_id' and workflow_id = args ->> 'workflow_id'
    );
end $$;

-- The key of the workflow with these ids, which is created on first use.
create function aether.ensure_workflow(p_tenant_id text, p_workflow_id text) returns bigint
language plpgsql set search_path = '' as $$
declare
    workflow_key bigint;
begin
    loop
        select id into workflow_key from aether.workflows where tenant_id = p_tenant_id and workflow_id = p_workflow_id;
        exit when found;
        insert into aether.workflows (tenant_id, workflow_id) values (p_tenant_id, p_workflow_id)
        on conflict do nothing;
    end loop;
    return workflow_key;
end $$;

-- The workflow's baseline for this environment, created on first use.
create function aether.ensure_baseline(p_workflow bigint, p_environment text) returns aether.baselines
language plpgsql set search_path = '' as $$
declare
    baseline_row aether.baselines;
begin
    loop
        select * into baseline_row from aether.baselines where workflow = p_workflow and environment = p_environment;
        exit when found;
        insert into aether.baselines (workflow, environment) values (p_workflow, p_environment)
        on conflict do nothing;
    end loop;
    return baseline_row;
end $$;

-- The keys of the workflows that a list operation covers: one workflow, one tenant's, or all.
create function aether.list_workflow_keys(args jsonb) returns bigint[]
language sql stable set search_path = '' as $$
    select array(
        select id from aether.workflows
        where tenant_id = coalesce(args ->> 'tenant_id', tenant_id)
            and workflow_id = coalesce(args ->> 'workflow_id', workflow_id)
    );
$$;

-- The workflows that match args' tenant_id and workflow_id. A null value matches all.
create function aether.select_workflows(args jsonb) returns setof aether.workflows
language sql stable rows 10 set search_path = '' as $$
    select * from aether.workflows
    where (args ->> 'tenant_id' is null or tenant_id = args ->> 'tenant_id')
        and (args ->> 'workflow_id' is null or workflow_id = args ->> 'workflow_id');
$$;

-- Job: copies the names of their workflow to a batch of runs that lack them. Returns 1 if more may remain, otherwise 0.
create function aether.backfill_run_names() returns integer
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    batch_size constant integer := 500;
begin
    update aether.runs set (tenant_name, workflow_name) = (
        select tenant_id, workflow_id from aether.workflows where id = workflow
    )
    where ctid = any(array(
        select ctid from aether.runs
        where tenant_name is null and workflow_name is null and (workflow in (select id from aether.workflows)) is true
        limit batch_size for no key update skip locked
    ));
    return found::integer;
end $$;
