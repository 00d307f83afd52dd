-- Seeding a workflow with simulated traffic.

-- Stores the demo's policy, unless the workflow has real runs or a real policy. Returns the start time of the run
-- first_run_id if it is already stored, so that seeding again generates identical runs.
create function aether.api_begin_demo(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    v_workflow constant bigint := aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id');
begin
    perform aether.acquire_advisory_lock(v_workflow, 'learning'); -- the lock that api_put_policy takes
    if exists (select from aether.runs where workflow = v_workflow and not simulated) then
        perform aether.raise_api_error(409, 'conflict', 'workflow_id: this workflow has real runs; seed another one');
    elsif exists (select from aether.policies where workflow = v_workflow and document <> args -> 'policy') then
        perform aether.raise_api_error(
            409, 'conflict', 'workflow_id: this workflow has a real policy; seed another one'
        );
    end if;
    perform aether.api_put_policy(args);
    perform aether.write_audit_log(args, 'demo.seed');
    return (
        select to_jsonb(started_at) from aether.runs where workflow = v_workflow and run_id = args ->> 'first_run_id'
    );
end $$;
