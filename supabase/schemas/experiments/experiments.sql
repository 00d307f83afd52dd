-- Creating, listing and deleting experiments.

create function aether.serialize_experiment(experiment_row aether.experiments) returns jsonb
language sql stable set search_path = '' as $$
    select to_jsonb(experiment_row) - '{workflow,id,baseline_experiment}'::text[] || jsonb_build_object(
        'baseline', (
            select name from aether.experiments
            where workflow = experiment_row.workflow and id = experiment_row.baseline_experiment
        ),
        'case_count', (
            select count(*) from aether.experiment_cases
            where workflow = experiment_row.workflow and experiment = experiment_row.id
        ),
        'result_count', coalesce(sum(result_count), 0), 'cost_usd', sum(cost_usd),
        'status_counts', coalesce(jsonb_object_agg(status, result_count), '{}')
    )
    from (
        select status, count(*) as result_count, sum(cost_usd) as cost_usd from aether.experiment_results
        where workflow = experiment_row.workflow and experiment = experiment_row.id and not is_recorded
        group by status
    ) as by_status;
$$;

create function aether.api_experiment(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.serialize_experiment(aether.get_experiment(args));
$$;

-- A workflow's experiments, newest first.
create function aether.api_experiments(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    with matching as (
        select e.id, e as experiment_row from aether.experiments as e
        where workflow = (select aether.find_workflow(args))
            and created_at <@ (select aether.get_time_range(args))
            and (args ->> 'dataset' is null or dataset = args ->> 'dataset')
    ),
    page as (
        select *, row_number() over (order by id desc) as n from matching
        where args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint
    )
    select jsonb_build_object(
        'items', array(
            select aether.serialize_experiment(experiment_row) from page where n <= page_size order by n
        ),
        'next', (select id::text from page where n = page_size and exists (select from page where n > page_size)),
        'total', (select count(*) from matching)
    )
    from cast(args ->> 'limit' as integer) as page_size;
$$;

-- Deletes the experiment args.name, if there is one, and gives its name and its dependents to args.staged_name.
create function aether.promote_staged_experiment(args jsonb) returns void
language plpgsql set search_path = '' as $$
declare
    staged constant aether.experiments := aether.get_experiment(
        args || jsonb_build_object('name', args -> 'staged_name')
    );
    replaced_id bigint;
begin
    delete from aether.experiments where workflow = staged.workflow and name = args ->> 'name' and id <> staged.id
    returning id into replaced_id;
    update aether.experiments set baseline_experiment = nullif(staged.id, id)
    where workflow = staged.workflow and baseline_experiment = replaced_id;
    update aether.experiments set name = args ->> 'name' where workflow = staged.workflow and id = staged.id;
end $$;

-- Creates an experiment with its dataset's current cases, or resumes or restarts the one with this name. An import has
-- created_at, and adds the cases itself.
create function aether.api_create_experiment(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    v_workflow constant bigint := aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id');
    baseline_id bigint;
    dataset_id bigint;
    experiment_row aether.experiments;
    is_resumed boolean;
begin
    perform aether.lock_collections(v_workflow);
    if args ->> 'staged_name' is not null then
        perform aether.promote_staged_experiment(args);
    end if;
    if args ->> 'baseline' = args ->> 'name' then
        perform aether.raise_api_error(422, 'invalid_request', 'baseline: an experiment cannot be its own baseline');
    elsif args ->> 'baseline' is not null then
        -- An import can have an experiment before its baseline. That gets a placeholder, which has no trials.
        insert into aether.experiments (workflow, trials, name, metadata, gate_options)
        select v_workflow, 0, args ->> 'baseline', '{}', '{}' where args ->> 'created_at' is not null
        on conflict do nothing;
        select id into baseline_id from aether.experiments where workflow = v_workflow and name = args ->> 'baseline';
        if not found then
            perform aether.raise_api_error(
                404, 'not_found', format('baseline: this workflow has no experiment %s', args -> 'baseline')
            );
        end if;
    end if;
    select * into experiment_row from aether.experiments where workflow = v_workflow and name = args ->> 'name';
    is_resumed := found and experiment_row.trials > 0 and not (args ->> 'restart')::boolean;
    if is_resumed and (
        (experiment_row.dataset, experiment_row.baseline_experiment) is distinct from (args ->> 'dataset', baseline_id)
        or experiment_row.trials > (args ->> 'trials')::integer
    ) then
        perform aether.raise_api_error(409, 'conflict', format(
            'name: experiment %s exists with another dataset or baseline, or more trials; restart it or use a new name',
            args -> 'name'
        ));
    end if;
    insert into aether.experiments as e (
        workflow, baseline_experiment, created_at, trials, name, dataset, created_by, metadata, gate_options
    )
    values (
        v_workflow, baseline_id, coalesce((args ->> 'created_at')::timestamptz, now()), (args ->> 'trials')::integer,
        args ->> 'name', args ->> 'dataset', args ->> 'created_by', args -> 'metadata', args -> 'gate_options'
    )
    on conflict (workflow, name) do update set
        baseline_experiment = excluded.baseline_experiment, dataset = excluded.dataset, trials = excluded.trials,
        metadata = excluded.metadata, gate_options = excluded.gate_options,
        created_at = case when is_resumed then e.created_at else excluded.created_at end,
        created_by = case when is_resumed then e.created_by else excluded.created_by end
    returning * into experiment_row;
    if not is_resumed then
        delete from aether.experiment_cases where workflow = v_workflow and experiment = experiment_row.id;
    end if;
    if args ->> 'dataset' is not null and args ->> 'created_at' is null and not exists (
        select from aether.experiment_cases where workflow = v_workflow and experiment = experiment_row.id
    ) then
        dataset_id := (aether.get_dataset(args || jsonb_build_object('name', args -> 'dataset'))).id;
        insert into aether.experiment_cases (workflow, experiment, version, case_id)
        select v_workflow, experiment_row.id, version, case_id from aether.dataset_cases
        where workflow = v_workflow and dataset = dataset_id order by position;
        perform aether.store_recorded_results(v_workflow, experiment_row.id);
    end if;
    return aether.serialize_experiment(experiment_row);
end $$;

-- Deletes an experiment, unless another one has it as its baseline.
create function aether.api_delete_experiment(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    experiment_row constant aether.experiments := aether.get_experiment(args);
    dependent_name text;
begin
    perform aether.lock_collections(experiment_row.workflow);
    select name into dependent_name from aether.experiments
    where workflow = experiment_row.workflow and baseline_experiment = experiment_row.id order by id limit 1;
    if found then
        perform aether.raise_api_error(409, 'conflict', format(
            'name: %s is the baseline of experiment %s; delete that first', args -> 'name', to_json(dependent_name)
        ));
    end if;
    delete from aether.experiments where workflow = experiment_row.workflow and id = experiment_row.id;
    perform aether.write_audit_log(args, 'experiment.delete', jsonb_build_object('name', args -> 'name'));
    return '{}'::jsonb;
end $$;
