-- Retention, which is disabled until a tenant sets it.

-- The tenant's retention in days, or null.
create function aether.api_retention(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select jsonb_build_object(
        'tenant_id', args -> 'tenant_id',
        'days', (select days from aether.retention where tenant_id = args ->> 'tenant_id')
    );
$$;

-- Sets the retention in days. Null disables it.
create function aether.api_set_retention(args jsonb) returns jsonb
language sql set search_path = '' as $$
    delete from aether.retention where tenant_id = args ->> 'tenant_id' and args ->> 'days' is null;
    insert into aether.retention
    select args ->> 'tenant_id', (args ->> 'days')::integer where args ->> 'days' is not null
    on conflict (tenant_id) do update set days = excluded.days;
    select aether.write_audit_log(args, 'retention.set', jsonb_build_object('days', args -> 'days'));
    select aether.api_retention(args);
$$;

-- The cutoff advances in whole hours, or a busy workflow would always have one more expired run.
create function aether.compute_retention_cutoff(days integer) returns timestamptz
language sql stable set search_path = '' as $$
    select date_trunc('hour', now()) - make_interval(days => days);
$$;

-- What a retention of args.days would delete first, and when. It counts at most args.max_runs runs.
create function aether.api_preview_retention(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select jsonb_build_object(
        'cutoff', cutoff, 'run_count', expired.run_count,
        'is_count_capped', expired.run_count = (args ->> 'max_runs')::integer,
        -- The job's next run, or else when the oldest run expires. Null if there is no run.
        'first_deletion_at', case
            when expired.run_count > 0 then greatest(now(), job.last_run_at + job.run_interval)
            else date_trunc('hour', oldest.started_at) + make_interval(days => days, hours => 1)
        end
    )
    from cast(args ->> 'days' as integer) as days, aether.compute_retention_cutoff(days) as cutoff,
        aether.jobs as job, lateral (
            select count(*) from (
                select from aether.workflows as w inner join aether.runs as r on r.workflow = w.id
                where w.tenant_id = args ->> 'tenant_id' and r.started_at < cutoff
                limit (args ->> 'max_runs')::integer
            ) as expired_runs
        ) as expired (run_count), lateral (
            select min((select min(started_at) from aether.runs where workflow = w.id))
            from aether.workflows as w where w.tenant_id = args ->> 'tenant_id'
        ) as oldest (started_at)
    where job.name = 'apply_retention';
$$;

-- The workflows of tenants with a retention, each with the time before which its records have expired.
create function aether.list_retention_cutoffs() returns table (workflow bigint, cutoff timestamptz)
language sql stable set search_path = '' as $$
    select w.id, aether.compute_retention_cutoff(days)
    from aether.retention inner join aether.workflows as w using (tenant_id);
$$;

-- The oldest attempts that began before the cutoff.
create function aether.list_expired_runs(p_workflow bigint, cutoff timestamptz, max_runs integer) returns text[]
language sql stable set search_path = '' as $$
    select array(
        select run_id from aether.runs where workflow = p_workflow and started_at < cutoff
        order by started_at limit max_runs
    );
$$;

-- Job: deletes one batch of expired runs of one workflow, chosen at random so that none is starved. Once no expired run
-- is left, it deletes expired records that belong to no stored run.
create function aether.apply_retention() returns integer
language plpgsql set search_path = '' as $$
declare
    run_batch_size constant integer := 1000;
    record_batch_size constant integer := 2000;
    relation text;
    time_column text;
    deleted_count bigint;
    unfinished_table_count integer := 0;
begin
    perform aether.delete_runs(workflow, aether.list_expired_runs(workflow, cutoff, run_batch_size), false)
    from (
        select * from (select * from aether.list_retention_cutoffs() order by random() offset 0) as cutoffs
        where aether.list_expired_runs(workflow, cutoff, 1) <> '{}' limit 1
    ) as selected_workflow;
    if found then
        return 1;
    end if;
    for relation, time_column in
        values ('scores', 'scored_at'), ('decisions', 'decided_at'), ('open_runs', 'reported_at'),
            ('drop_reports', 'reported_at'), ('incidents', 'created_at'), ('approvals', 'expires_at'),
            ('deliveries', 'next_attempt_at'), ('alerts', 'closed_at'), ('traces', 'due_at'),
            ('checked_attempts', 'started_at')
    loop
        -- The tables have different keys, and (tableoid, ctid) identifies a row of any of them within a statement.
        -- `case` looks up the run of an expired row only.
        -- `is true` makes the subquery a hashed filter. As a join, it could be planned as a quadratic nested loop.
        execute format($q$
            with batch as materialized (
                select expired.tableoid, expired.ctid
                from aether.list_retention_cutoffs() as cutoffs inner join aether.%1$I as expired using (workflow)
                where case when expired.%2$I < cutoff then %3$s end limit $1
            )
            delete from aether.%1$I
            where ctid = any(array(select ctid from batch)) and ((tableoid, ctid) in (select * from batch)) is true
        $q$, relation, time_column, case
            when format('aether.%I', relation)::regclass in (select aether.list_tables_with_column('run_id')) then
                'not exists (select from aether.runs where workflow = expired.workflow and run_id = expired.run_id
                    offset 0)'
            else 'true'
        end) using record_batch_size;
        get diagnostics deleted_count = row_count;
        unfinished_table_count := unfinished_table_count + (deleted_count = record_batch_size)::integer;
        if relation = 'traces' and deleted_count > 0 then
            delete from aether.trace_parts as part
            where not exists (select from aether.traces where workflow = part.workflow and run_id = part.run_id);
        end if;
    end loop;
    return unfinished_table_count;
end $$;
