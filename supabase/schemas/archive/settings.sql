-- A tenant's archive setting and status.

-- args.location is the function's archive; null if it has none. The objects of a tenant that has been deleted have no
-- workflow, and are found by args.key_prefix.
create function aether.api_archive_status(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    with tenant_workflows as (select id from aether.workflows where tenant_id = args ->> 'tenant_id'),
    objects as (select * from aether.archive_objects where workflow_key in (select id from tenant_workflows)),
    orphaned_objects as (
        select * from aether.archive_objects
        where starts_with(key, args ->> 'key_prefix') and workflow_key not in (select id from tenant_workflows)
    ),
    setting as (select * from aether.archive_settings where tenant_id = args ->> 'tenant_id'),
    last_failure as (
        select error, failed_at from objects where error is not null
        union all
        select error, failed_at from orphaned_objects where error is not null
        union all
        select last_error, failed_at from setting where last_error is not null
        order by failed_at desc limit 1
    )
    select jsonb_build_object(
        'tenant_id', args -> 'tenant_id', 'days', (select days from setting),
        'is_configured', args ->> 'location' is not null,
        'run_count', coalesce(sum(run_count), 0), 'byte_count', coalesce(sum(byte_count), 0),
        'backlog_run_count', (
            select count(*) from (
                select from setting, tenant_workflows as w, lateral (
                    select from aether.runs
                    where workflow = w.id and archive_frame is null
                        and started_at < aether.compute_retention_cutoff(setting.days)
                    offset 0
                ) as due_runs
                limit (args -> 'max_backlog')::integer
            ) as backlog
        ),
        'pending_erasure_count',
        count(*) filter (where run_count > 0 and id in (select object_id from aether.archive_erasures))
        + (select count(*) from orphaned_objects),
        'unverified_object_count', count(*) filter (where location is distinct from args ->> 'location'),
        'last_error', (select error from last_failure), 'last_error_at', (select failed_at from last_failure)
    )
    from objects;
$$;

-- Sets the age in days at which runs are archived. Null stops archiving; archived runs stay where they are.
create function aether.api_set_archive(args jsonb) returns jsonb
language sql set search_path = '' as $$
    delete from aether.archive_settings where tenant_id = args ->> 'tenant_id' and args ->> 'days' is null;
    insert into aether.archive_settings (tenant_id, days)
    select args ->> 'tenant_id', (args ->> 'days')::integer where args ->> 'days' is not null
    on conflict (tenant_id) do update set days = excluded.days;
    select aether.write_audit_log(args, 'archive.set', jsonb_build_object('days', args -> 'days'));
    select aether.api_archive_status(args);
$$;
