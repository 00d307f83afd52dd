-- Creating, listing, changing and deleting monitors.

create function aether.serialize_monitor(monitor aether.monitors) returns jsonb
language sql stable set search_path = '' as $$
    select to_jsonb(monitor) - array['workflow', 'breached_at', 'alert'] || jsonb_build_object(
        'alert_id', monitor.alert,
        'state', case
            when monitor.paused then 'paused'
            when monitor.breached_at is not null then 'firing'
            when monitor.value is null or monitor.sample_count < monitor.min_count then 'no_data'
            else 'ok'
        end
    );
$$;

-- The monitor with args' id, or raises not_found.
create function aether.get_monitor(args jsonb) returns aether.monitors
language plpgsql set search_path = '' as $$
declare
    monitor aether.monitors;
begin
    select * into monitor from aether.monitors
    where workflow = aether.find_workflow(args) and id = (args -> 'id')::bigint;
    if not found then
        perform aether.raise_api_error(
            404, 'not_found', format('monitor_id: this workflow has no monitor %s', args -> 'id')
        );
    end if;
    return monitor;
end $$;

create function aether.api_monitor(args jsonb) returns jsonb
language sql set search_path = '' as $$
    select aether.serialize_monitor(aether.get_monitor(args));
$$;

-- Lists a workflow's monitors, newest first.
create function aether.api_monitors(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.build_page(array(
        select aether.serialize_monitor(monitor) from aether.monitors as monitor
        where workflow = aether.find_workflow(args) and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
        order by id desc limit (args -> 'limit')::integer + 1
    ), args);
$$;

-- Raises conflict if another monitor has this one's name. The lock serializes changes to a workflow's monitors.
create function aether.require_unique_monitor_name(monitor aether.monitors) returns void
language plpgsql set search_path = '' as $$
begin
    perform aether.acquire_advisory_lock(monitor.workflow, 'monitors');
    if exists (
        select from aether.monitors
        where workflow = monitor.workflow and name = monitor.name and id is distinct from monitor.id
    ) then
        perform aether.raise_api_error(
            409, 'conflict', format('name: this workflow already has a monitor named %s', to_json(monitor.name))
        );
    end if;
end $$;

-- Audits a change to a monitor, evaluates it and returns it. While runs are queued, the job evaluates it instead.
create function aether.finish_monitor_change(args jsonb, action text, monitor aether.monitors) returns jsonb
language plpgsql set search_path = '' as $$
begin
    perform aether.write_audit_log(args, action, jsonb_strip_nulls(
        args -> 'definition' || jsonb_build_object('monitor_id', monitor.id)
    ));
    if not monitor.paused and not exists (select from aether.assessment_queue where workflow = monitor.workflow) then
        perform aether.evaluate_monitor(monitor);
    end if;
    return aether.api_monitor(args || jsonb_build_object('id', monitor.id));
end $$;

create function aether.api_create_monitor(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    max_monitors constant integer := 100;
    monitor aether.monitors := jsonb_populate_record(null::aether.monitors, args -> 'definition');
begin
    monitor.workflow := aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id');
    perform aether.require_unique_monitor_name(monitor);
    if (select count(*) from aether.monitors where workflow = monitor.workflow) >= max_monitors then
        perform aether.raise_api_error(
            409, 'conflict', format('this workflow has %s monitors, which is the limit', max_monitors)
        );
    end if;
    insert into aether.monitors (
        workflow, name, metric, operator, threshold, window_seconds, min_count, severity, environment, version, model,
        tool, label, paused
    ) values (
        monitor.workflow, monitor.name, monitor.metric, monitor.operator, monitor.threshold, monitor.window_seconds,
        monitor.min_count, monitor.severity, monitor.environment, monitor.version, monitor.model, monitor.tool,
        monitor.label, monitor.paused
    )
    returning * into monitor;
    return aether.finish_monitor_change(args, 'monitor.create', monitor);
end $$;

-- Replaces a monitor's definition. Any change but one of the name resolves its alert, which describes the old one.
create function aether.api_replace_monitor(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    monitor aether.monitors;
begin
    perform from aether.monitors where id = (select id from aether.get_monitor(args)) for update;
    monitor := aether.get_monitor(args);
    if not to_jsonb(monitor) @> ((args -> 'definition') - 'name') then
        perform aether.resolve_alert(monitor.workflow, monitor.alert);
        monitor := jsonb_populate_record(
            monitor, '{"evaluated_at": null, "value": null, "sample_count": null, "breached_at": null, "alert": null}'
        );
    end if;
    monitor := jsonb_populate_record(monitor, args -> 'definition');
    perform aether.require_unique_monitor_name(monitor);
    update aether.monitors set
        name = monitor.name, metric = monitor.metric, operator = monitor.operator, threshold = monitor.threshold,
        window_seconds = monitor.window_seconds, min_count = monitor.min_count, severity = monitor.severity,
        environment = monitor.environment, version = monitor.version, model = monitor.model, tool = monitor.tool,
        label = monitor.label, paused = monitor.paused, evaluated_at = monitor.evaluated_at, value = monitor.value,
        sample_count = monitor.sample_count, breached_at = monitor.breached_at, alert = monitor.alert
    where id = monitor.id;
    return aether.finish_monitor_change(args, 'monitor.update', monitor);
end $$;

-- Deletes a monitor and resolves its alert. Its past alerts stay.
create function aether.api_delete_monitor(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    monitor aether.monitors := aether.get_monitor(args);
begin
    perform aether.write_audit_log(
        args, 'monitor.delete', jsonb_build_object('monitor_id', monitor.id, 'name', monitor.name)
    );
    with deleted as (delete from aether.monitors where id = monitor.id returning alert)
    select alert into monitor.alert from deleted;
    perform aether.resolve_alert(monitor.workflow, monitor.alert);
    return aether.serialize_monitor(monitor);
end $$;
