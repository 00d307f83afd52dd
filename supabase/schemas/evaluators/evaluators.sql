-- Creating, reading, changing and deleting evaluators.

-- The evaluator with args' name. Raises not_found if there is none.
create function aether.require_evaluator(args jsonb) returns aether.evaluators
language plpgsql stable set search_path = '' as $$
declare
    evaluator_row aether.evaluators;
begin
    select * into evaluator_row from aether.evaluators
    where workflow = (select aether.find_workflow(args)) and name = args ->> 'name';
    if not found then
        perform aether.raise_api_error(
            404, 'not_found', format('name: this workflow has no evaluator %s', args -> 'name')
        );
    end if;
    return evaluator_row;
end $$;

-- `counts` and `agreements` cover the evaluations last updated in time_range.
create function aether.serialize_evaluator(evaluator_row aether.evaluators, time_range tstzrange default '(,)')
returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    max_counted_runs constant integer := 10000;
begin
    return evaluator_row.definition || jsonb_build_object(
        'updated_by', evaluator_row.updated_by, 'updated_at', evaluator_row.updated_at,
        'budget_exhausted', evaluator_row.exhausted_on is not distinct from current_date,
        'spent_today_usd', (
            select coalesce(sum(spent_usd + reserved_usd), 0) from aether.model_spending
            where workflow = evaluator_row.workflow and account = evaluator_row.name and day = current_date
        ),
        'counts', '{"pending": 0, "scored": 0, "failed": 0, "skipped": 0}'::jsonb || (
            select coalesce(jsonb_object_agg(state, run_count), '{}') from (
                select state, count(*) as run_count from (
                    select state from aether.evaluations
                    where workflow = evaluator_row.workflow and evaluator = evaluator_row.id and updated_at <@ time_range
                    order by id desc limit max_counted_runs
                ) as latest
                group by state
            ) as counts
        ),
        'agreements', aether.compute_agreements(evaluator_row, time_range)
    );
end $$;

create function aether.api_evaluators(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select jsonb_build_object('next', null, 'items', array(
        select aether.serialize_evaluator(evaluator_row, aether.get_time_range(args))
        from aether.evaluators as evaluator_row
        where workflow = (select aether.find_workflow(args)) order by name
    ));
$$;

create function aether.api_evaluator(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.serialize_evaluator(aether.require_evaluator(args));
$$;

create function aether.api_evaluator_definition(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select (aether.require_evaluator(args)).definition;
$$;

-- Makes an evaluator sample only the runs that are assessed from now on.
create function aether.reset_evaluator_cursors(evaluator_row aether.evaluators) returns void
language sql set search_path = '' as $$
    insert into aether.evaluator_cursors
    select workflow, evaluator_row.id, id, assessed_runs from aether.baselines where workflow = evaluator_row.workflow
    on conflict (workflow, evaluator, baseline) do update set position = excluded.position;
$$;

create function aether.api_create_evaluator(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    max_evaluators constant integer := 20;
    v_workflow constant bigint := aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id');
    evaluator_row aether.evaluators;
begin
    perform from aether.workflows where id = v_workflow for no key update;
    insert into aether.evaluators (workflow, name, definition, updated_by)
    values (v_workflow, args ->> 'name', args -> 'definition', args ->> 'actor')
    on conflict do nothing returning * into evaluator_row;
    if not found then
        perform aether.raise_api_error(
            409, 'already_exists', format('this workflow already has an evaluator %s', args -> 'name')
        );
    elsif (select count(*) from aether.evaluators where workflow = v_workflow) > max_evaluators then
        perform aether.raise_api_error(
            409, 'conflict', format('a workflow can have at most %s evaluators', max_evaluators)
        );
    end if;
    perform aether.reset_evaluator_cursors(evaluator_row);
    perform aether.write_audit_log(args, 'evaluator.create', args -> 'definition');
    return aether.serialize_evaluator(evaluator_row);
end $$;

create function aether.api_update_evaluator(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    sampling_keys constant text[] := array['sample_rate', 'environment', 'daily_budget_usd', 'paused'];
    previous constant aether.evaluators := aether.require_evaluator(args);
    evaluator_row aether.evaluators;
begin
    update aether.evaluators set
        judge_version = judge_version + (definition - sampling_keys <> (args -> 'definition') - sampling_keys)::integer,
        definition = args -> 'definition', exhausted_on = null, updated_by = args ->> 'actor', updated_at = now()
    where id = previous.id returning * into evaluator_row;
    if not found then -- deleted concurrently
        perform aether.require_evaluator(args);
    end if;
    if (previous.definition -> 'paused')::boolean then
        perform aether.reset_evaluator_cursors(evaluator_row);
    end if;
    perform aether.write_audit_log(args, 'evaluator.update', args -> 'definition');
    return aether.serialize_evaluator(evaluator_row);
end $$;

-- The scores that it gave stay with their runs.
create function aether.api_delete_evaluator(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    evaluator_row constant aether.evaluators := aether.require_evaluator(args);
begin
    delete from aether.evaluators where id = evaluator_row.id;
    delete from aether.evaluator_cursors where workflow = evaluator_row.workflow and evaluator = evaluator_row.id;
    delete from aether.evaluations where workflow = evaluator_row.workflow and evaluator = evaluator_row.id;
    perform aether.write_audit_log(args, 'evaluator.delete', jsonb_build_object('name', evaluator_row.name));
    return '{}'::jsonb;
end $$;

-- An evaluator's sampled runs, newest first.
create function aether.api_evaluations(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    evaluator_row constant aether.evaluators := aether.require_evaluator(args);
    state_filter constant text := args ->> 'state';
    time_range constant tstzrange := aether.get_time_range(args);
begin
    return aether.build_page(array(
        select to_jsonb(evaluation) - array['workflow', 'evaluator', 'lease', 'due_at', 'judge_version']
            || jsonb_build_object('feedback', aether.serialize_feedback_scores(workflow, run_id))
        from aether.evaluations as evaluation
        where workflow = evaluator_row.workflow and evaluator = evaluator_row.id and id = any(array(
            select id from aether.evaluations
            where workflow = evaluator_row.workflow and evaluator = evaluator_row.id
                and state = coalesce(state_filter, state) and updated_at <@ time_range
                and id < coalesce((args ->> 'cursor')::bigint, 9223372036854775807)
            order by id desc limit (args -> 'limit')::integer + 1
        ))
        order by id desc
    ), args);
end $$;

-- The runs on which to try a judge: those with the latest feedback, and then the newest.
create function aether.api_trial_runs(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    max_runs constant integer := (args -> 'limit')::integer;
begin
    return to_jsonb(array(
        with candidates as (
            (
                select run_id, started_at, true as has_feedback
                from aether.feedback inner join aether.runs using (workflow, run_id)
                where workflow = v_workflow and environment = coalesce(args ->> 'environment', environment)
                group by run_id, started_at order by max(scored_at) desc limit max_runs
            )
            union all
            (
                select run_id, started_at, false from aether.runs
                where workflow = v_workflow and environment = coalesce(args ->> 'environment', environment)
                order by started_at desc limit max_runs
            )
        )
        select jsonb_build_object('run_id', run_id, 'feedback', aether.serialize_feedback_scores(v_workflow, run_id))
        from candidates group by run_id order by bool_or(has_feedback) desc, max(started_at) desc limit max_runs
    ));
end $$;
