-- Exporting datasets and experiments.

-- Records of one of the five lists, with their keys. A key is the collection's id, then the position of a case, or the
-- case_id and trial of a result. cursor_key is the workflow's key, followed by the last record's.
create function aether.export_collections(
    workflow_row aether.workflows, list_name text, cursor_key jsonb, max_records integer
) returns table (key jsonb, body json)
language plpgsql stable set search_path = '' as $$
declare
    ids constant jsonb := jsonb_build_object(
        'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id
    );
    last_id constant bigint := coalesce((cursor_key ->> 1)::bigint, 0);
begin
    if list_name = 'datasets' then
        return query
        select jsonb_build_array(d.id), (ids || jsonb_build_object('name', d.name, 'description', d.description))::json
        from aether.datasets as d where d.workflow = workflow_row.id and d.id > last_id order by d.id limit max_records;
    elsif list_name = 'experiments' then
        return query
        select
            jsonb_build_array(e.id),
            (ids || aether.serialize_experiment(e) - '{case_count,result_count,status_counts,cost_usd}'::text[])::json
        from aether.experiments as e where e.workflow = workflow_row.id and e.id > last_id
        order by e.id limit max_records;
    elsif list_name = 'experiment_results' then
        return query
        select jsonb_build_array(r.experiment, r.case_id, r.trial), json_build_object(
            'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id, 'name', e.name,
            'result', aether.serialize_result(r, true),
            'recorded_scores', (
                select aether.serialize_result_scores(recorded, false) from aether.experiment_results as recorded
                where (recorded.workflow, recorded.experiment, recorded.case_id) = (r.workflow, r.experiment, r.case_id)
                    and recorded.is_recorded
            )
        )
        from aether.experiments as e
        inner join aether.experiment_results as r on r.workflow = e.workflow and r.experiment = e.id
        where e.workflow = workflow_row.id and not r.is_recorded and (r.experiment, r.case_id, r.trial)
            > (last_id, coalesce(cursor_key ->> 2, ''), coalesce((cursor_key ->> 3)::integer, 0))
        order by r.experiment, r.case_id, r.trial limit max_records;
    else
        return query
        select jsonb_build_array(collection.id, member.position), json_build_object(
            'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id, 'name', collection.name,
            'case', aether.serialize_case(member.case_id, v, true)
        )
        from (
            select 'dataset', id, name from aether.datasets where workflow = workflow_row.id
            union all
            select 'experiment', id, name from aether.experiments where workflow = workflow_row.id
        ) as collection (type, id, name)
        cross join aether.select_collection_cases(
            ids || jsonb_build_object('collection', collection.type), collection.id
        ) as member
        inner join aether.case_versions as v on v.workflow = member.workflow and v.id = member.version
        where list_name = collection.type || '_cases' and collection.id >= last_id
            and (collection.id, member.position) > (last_id, coalesce((cursor_key ->> 2)::bigint, 0))
        order by collection.id, member.position limit max_records;
    end if;
end $$;
