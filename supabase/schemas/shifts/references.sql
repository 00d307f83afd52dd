-- API operations on pinned reference periods, which slow drift is measured against.

-- Lists a workflow's pinned reference periods, at most one per environment.
create function aether.api_references(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select jsonb_build_object('items', coalesce(jsonb_agg(pinned order by environment), '[]'), 'next', null)
    from (
        select environment, since, until, runs, pinned_by, pinned_at from aether.pinned_references
        where workflow = aether.find_workflow(args) and environment = coalesce(args ->> 'environment', environment)
    ) as pinned;
$$;

-- Pins a reference period, sampled evenly down to max_runs. Without args.since, the period is the last max_runs runs.
create function aether.api_pin_reference(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    min_runs constant integer := 30;
    max_runs constant integer := 320;
    v_workflow constant bigint := aether.find_workflow(args);
    v_since constant timestamptz := coalesce((args ->> 'since')::timestamptz, '-infinity');
    v_until constant timestamptz := coalesce((args ->> 'until')::timestamptz, 'infinity');
    environments constant text[] := array(
        select environment from aether.baselines
        where workflow = v_workflow and environment = coalesce(args ->> 'environment', environment) order by 1
    );
    baseline_row aether.baselines;
    period record;
    pinned jsonb;
begin
    if cardinality(environments) = 0 then
        perform aether.raise_api_error(404, 'not_found', 'environment: this workflow has no runs in that environment');
    elsif cardinality(environments) > 1 then
        perform aether.raise_api_error(
            422, 'invalid_request', 'environment: name one of ' || array_to_string(environments, ', ')
        );
    end if;
    baseline_row := aether.ensure_baseline(v_workflow, environments[1]);
    with period_runs as (
        select position, started_at from aether.assessments
        where baseline = baseline_row.id and position is not null
            and started_at >= v_since and started_at < v_until
        order by position desc limit case when args ->> 'since' is null then max_runs end
    ),
    numbered_runs as (
        select *, row_number() over (order by position) as run_number, count(*) over () as run_count from period_runs
    )
    select
        count(*) as runs, min(started_at) as since, max(started_at) as until,
        array_agg(position order by position)
            filter (where run_number * max_runs / run_count > (run_number - 1) * max_runs / run_count) as positions
    into period from numbered_runs;
    if period.runs < min_runs then
        perform aether.raise_api_error(
            422, 'invalid_request',
            format('since: a reference needs %s runs, and that period has %s', min_runs, period.runs)
        );
    end if;

    delete from aether.pinned_references where workflow = baseline_row.workflow and baseline = baseline_row.id;
    insert into aether.pinned_references values (
        baseline_row.workflow, baseline_row.id, baseline_row.environment, period.since, period.until, period.runs,
        args ->> 'actor', now(), aether.build_feature_history(baseline_row, period.positions)
    )
    on conflict do nothing;
    pinned := aether.api_references(args) #> '{items,0}';
    perform aether.write_audit_log(args, 'reference.pin', pinned - '{pinned_by,pinned_at}'::text[]);
    return pinned;
end $$;

-- Unpins the reference period of args.environment, or of all environments, which restores the automatic reference.
-- Returns the number removed.
create function aether.api_unpin_reference(args jsonb) returns jsonb
language sql set search_path = '' as $$
    with removed as (
        delete from aether.pinned_references
        where workflow = aether.find_workflow(args) and environment = coalesce(args ->> 'environment', environment)
        returning environment
    )
    select jsonb_build_object('removed', count(*))
    from removed, aether.write_audit_log(args, 'reference.unpin', jsonb_build_object('environment', environment));
$$;
