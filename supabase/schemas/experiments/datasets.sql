-- Datasets, and the runs from which cases are made.

-- The dataset that args' `name` names in args' workflow.
create function aether.get_dataset(args jsonb) returns aether.datasets
language plpgsql stable set search_path = '' as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    dataset_row aether.datasets;
begin
    select * into dataset_row from aether.datasets where workflow = v_workflow and name = args ->> 'name';
    if not found then
        perform aether.raise_api_error(
            404, 'not_found', format('name: this workflow has no dataset %s', args -> 'name')
        );
    end if;
    return dataset_row;
end $$;

create function aether.serialize_dataset(dataset_row aether.datasets) returns jsonb
language sql stable set search_path = '' as $$
    select to_jsonb(dataset_row) - 'workflow' - 'id' || jsonb_build_object('case_count', count(*))
    from aether.dataset_cases where workflow = dataset_row.workflow and dataset = dataset_row.id;
$$;

create function aether.api_dataset(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.serialize_dataset(aether.get_dataset(args));
$$;

-- A workflow's datasets, by name.
create function aether.api_datasets(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.build_page(array(
        select aether.serialize_dataset(d) from aether.datasets as d
        where workflow = v_workflow and (args ->> 'cursor' is null or name > args ->> 'cursor')
        order by name limit (args ->> 'limit')::integer + 1
    ), args, 'name') || jsonb_build_object('total', (select count(*) from aether.datasets where workflow = v_workflow))
    from aether.find_workflow(args) as v_workflow;
$$;

-- Creates a dataset. An existing one keeps its cases, and takes the description if there is one.
create function aether.api_create_dataset(args jsonb) returns jsonb
language sql set search_path = '' as $$
    insert into aether.datasets as d (workflow, name, description)
    values (
        aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id'), args ->> 'name', args ->> 'description'
    )
    on conflict (workflow, name) do update set description = coalesce(excluded.description, d.description)
    returning aether.serialize_dataset(d);
$$;

-- Deletes a dataset. Experiments keep the cases that they ran.
create function aether.api_delete_dataset(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    dataset_row constant aether.datasets := aether.get_dataset(args);
begin
    perform aether.lock_collections(dataset_row.workflow);
    delete from aether.datasets where workflow = dataset_row.workflow and id = dataset_row.id;
    perform aether.write_audit_log(args, 'dataset.delete', jsonb_build_object('name', args -> 'name'));
    return '{}'::jsonb;
end $$;

create function aether.api_delete_case(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    dataset_row constant aether.datasets := aether.get_dataset(args);
begin
    perform aether.lock_collections(dataset_row.workflow);
    delete from aether.dataset_cases
    where workflow = dataset_row.workflow and dataset = dataset_row.id and case_id = args ->> 'case_id';
    if not found then
        perform aether.raise_case_not_found(args);
    end if;
    update aether.datasets set updated_at = now() where workflow = dataset_row.workflow and id = dataset_row.id;
    return '{}'::jsonb;
end $$;

-- For each of args' run_ids, the attempts that its case would hold, oldest first, and their outcome. With
-- include_session, those are the latest attempts of the session's earlier runs too, up to max_runs + 1 in all.
create function aether.api_case_sources(args jsonb) returns json
language plpgsql stable set search_path = '' as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    collection_id constant bigint := case args ->> 'collection'
        when 'dataset' then (select id from aether.datasets where workflow = v_workflow and name = args ->> 'name')
        else (aether.get_experiment(args)).id
    end;
begin
    return to_json(array(
        select json_build_object(
            'attempt_id', requested.id,
            'is_case', exists (select from aether.select_collection_cases(args, collection_id, requested.id)),
            'is_in_case', exists (
                select from aether.case_versions as v
                where v.workflow = v_workflow and v.source_run_ids @> array[aether.get_run_id(requested.id)] and case
                    when args ->> 'collection' = 'dataset' then exists (
                        select from aether.dataset_cases where version = v.id and dataset = collection_id
                    )
                    else exists (
                        select from aether.experiment_cases where version = v.id and experiment = collection_id
                    )
                end
            ),
            'source', case when last_run.run_id is not null then json_build_object(
                'run_ids', totals.run_ids, 'user_ids', coalesce(totals.user_ids, '{}'),
                'session_id', last_run.session_id, 'started_at', totals.started_at, 'status', last_run.status,
                'scores', aether.serialize_scores(v_workflow, last_run.run_id), 'step_count', totals.step_count,
                'latency_ms', totals.latency_ms, 'input_tokens', totals.input_tokens,
                'output_tokens', totals.output_tokens, 'cost_usd', totals.cost_usd
            ) end
        )
        from jsonb_array_elements_text(args -> 'run_ids') with ordinality as requested (id, n)
        left join lateral (
            select * from aether.runs where workflow = v_workflow and run_id = requested.id offset 0
        ) as last_run on true
        cross join lateral (
            select
                array_agg(r.run_id order by r.started_at, r.run_id) as run_ids, min(r.started_at) as started_at,
                array_agg(distinct r.user_id) filter (where r.user_id is not null) as user_ids,
                sum(r.step_count) as step_count, sum(r.latency_ms) as latency_ms, sum(r.input_tokens) as input_tokens,
                sum(r.output_tokens) as output_tokens, sum(r.cost_usd) as cost_usd
            from (
                select last_run.*
                union all (
                    select * from aether.runs as earlier
                    where (args ->> 'include_session')::boolean and earlier.workflow = v_workflow
                        and earlier.session_id = last_run.session_id
                        and (earlier.started_at, earlier.run_id) < (last_run.started_at, last_run.run_id)
                        and earlier.run_id = aether.get_run_id(earlier.run_id)
                        and earlier.run_id <> aether.get_run_id(last_run.run_id)
                    limit (args ->> 'max_runs')::integer
                )
            ) as r
        ) as totals
        order by requested.n
    ));
end $$;
