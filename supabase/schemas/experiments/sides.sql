-- Finding an experiment, and the results that it is compared with.

-- The experiment that args' `name` names in args' workflow.
create function aether.get_experiment(args jsonb) returns aether.experiments
language plpgsql stable set search_path = '' as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    experiment_row aether.experiments;
begin
    select * into experiment_row from aether.experiments where workflow = v_workflow and name = args ->> 'name';
    if not found then
        perform aether.raise_api_error(
            404, 'not_found', format('name: this workflow has no experiment %s', args -> 'name')
        );
    end if;
    return experiment_row;
end $$;

-- The keys of the results and scores on each side of an experiment's comparison. Side a is the baseline.
create function aether.list_experiment_sides(experiment_row aether.experiments)
returns table (side text, workflow bigint, experiment bigint, is_recorded boolean)
language sql immutable rows 2 set search_path = '' as $$
    values
        (
            'a', experiment_row.workflow, coalesce(experiment_row.baseline_experiment, experiment_row.id),
            experiment_row.baseline_experiment is null
        ),
        ('b', experiment_row.workflow, experiment_row.id, false);
$$;
