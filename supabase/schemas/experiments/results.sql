-- Storing and reading the results of an experiment's cases.

-- Gives each case that has a source, and no recorded result yet, the outcome and the scores of its source runs.
create function aether.store_recorded_results(p_workflow bigint, p_experiment bigint) returns void
language sql set search_path = '' as $$
    with new_cases as (
        select c.case_id, v.source, v.source ->> 'status' in ('failed', 'cancelled', 'blocked') as has_failed
        from aether.experiment_cases as c
        inner join aether.case_versions as v on v.workflow = c.workflow and v.id = c.version
        where c.workflow = p_workflow and c.experiment = p_experiment and v.source is not null and not exists (
            select from aether.experiment_results as r
            where r.workflow = c.workflow and r.experiment = c.experiment and r.case_id = c.case_id and r.is_recorded
        )
    ),
    inserted_results as (
        insert into aether.experiment_results (
            workflow, experiment, case_id, is_recorded, trial, status, step_count, latency_ms, input_tokens,
            output_tokens, cost_usd, error, output
        )
        select
            p_workflow, p_experiment, case_id, true, 0, case when has_failed then 'failed' else 'success' end,
            s.step_count, s.latency_ms, s.input_tokens, s.output_tokens, s.cost_usd, s.error, s.output
        from new_cases, json_to_record(source) as s (
            step_count integer, latency_ms double precision, input_tokens bigint, output_tokens bigint,
            cost_usd double precision, error text, output json
        )
    )
    insert into aether.experiment_scores (
        workflow, experiment, case_id, is_recorded, trial, name, is_production, value, label
    )
    select
        p_workflow, p_experiment, case_id, true, 0, score.key, true,
        case when json_typeof(score.value) = 'number' then score.value::text::double precision end,
        case when json_typeof(score.value) = 'string' then score.value #>> '{}' end
    from new_cases, json_each(source -> 'scores') as score;
$$;

-- Adds or replaces scores of a result, if that result exists.
create function aether.store_result_scores(result aether.experiment_results, scores jsonb) returns void
language sql set search_path = '' as $$
    insert into aether.experiment_scores (
        workflow, experiment, case_id, is_recorded, trial, name, value, label, reason, error
    )
    select r.workflow, r.experiment, r.case_id, r.is_recorded, r.trial, s.*
    from aether.experiment_results as r,
        jsonb_to_recordset(scores) as s (name text, value double precision, label text, reason text, error text)
    where (r.workflow, r.experiment, r.case_id, r.is_recorded, r.trial)
        = (result.workflow, result.experiment, result.case_id, result.is_recorded, result.trial)
    on conflict (workflow, experiment, case_id, is_recorded, trial, name) do update set
        is_production = false, value = excluded.value, label = excluded.label, reason = excluded.reason,
        error = excluded.error;
$$;

-- Adds or replaces args' results. Their output and recording are JSON in a string.
create function aether.api_add_results(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    experiment_row constant aether.experiments := aether.get_experiment(args - 'results');
    item jsonb;
    result aether.experiment_results;
    skipped jsonb[] := array[]::jsonb[];
begin
    perform aether.lock_collections(experiment_row.workflow);
    for item in select jsonb_array_elements(args -> 'results') loop
        result := jsonb_populate_record(null::aether.experiment_results, item - 'output' - 'recording');
        select
            experiment_row.workflow, experiment_row.id, false, (item ->> 'output')::json, (item ->> 'recording')::json
        into result.workflow, result.experiment, result.is_recorded, result.output, result.recording;
        perform from aether.experiment_cases
        where workflow = result.workflow and experiment = result.experiment and case_id = result.case_id for key share;
        if not found then
            skipped := skipped || aether.describe_skipped_case(item, 'not_found', 'the experiment has no such case');
        elsif result.trial >= experiment_row.trials then
            skipped := skipped || aether.describe_skipped_case(
                item, 'invalid_request', format('trial: must be less than %s', experiment_row.trials)
            );
        else
            delete from aether.experiment_results
            where workflow = result.workflow and experiment = result.experiment and case_id = result.case_id
                and not is_recorded and trial = result.trial;
            insert into aether.experiment_results select (result).*;
            perform aether.store_result_scores(result, item -> 'scores');
            select true, 0 into result.is_recorded, result.trial;
            perform aether.store_result_scores(result, item -> 'recorded_scores');
        end if;
    end loop;
    return jsonb_build_object(
        'stored', jsonb_array_length(args -> 'results') - cardinality(skipped), 'skipped', skipped
    );
end $$;

-- A result's scores by name.
create function aether.serialize_result_scores(result aether.experiment_results, with_production boolean) returns json
language sql stable set search_path = '' as $$
    select coalesce(json_object_agg(name, json_build_object(
        'value', coalesce(to_json(label), to_json(value)), 'reason', reason, 'error', error
    ) order by name), '{}')
    from aether.experiment_scores
    where (workflow, experiment, case_id, is_recorded, trial)
        = (result.workflow, result.experiment, result.case_id, result.is_recorded, result.trial)
        and (with_production or not is_production);
$$;

create function aether.serialize_result(result aether.experiment_results, with_recording boolean) returns json
language sql stable set search_path = '' as $$
    select json_build_object(
        'case_id', result.case_id, 'trial', result.trial, 'status', result.status, 'output', result.output,
        'error', result.error, 'diverged_step_id', result.diverged_step_id,
        'scores', aether.serialize_result_scores(result, true), 'step_count', result.step_count,
        'latency_ms', result.latency_ms, 'input_tokens', result.input_tokens, 'output_tokens', result.output_tokens,
        'cost_usd', result.cost_usd, 'recording', case when with_recording then result.recording end
    );
$$;

-- A page of results, by case and trial. It ends early at max_page_bytes.
create function aether.api_results(args jsonb) returns json
language plpgsql stable set search_path = '' as $$
declare
    max_page_bytes constant integer := 3000000;
    experiment_row constant aether.experiments := aether.get_experiment(args);
    cursor_key constant jsonb := coalesce(args ->> 'cursor', '["", 0]')::jsonb;
    result aether.experiment_results;
    items json[] := array[]::json[];
    page_bytes bigint := 0;
    last_key text;
begin
    for result in
        select * from aether.experiment_results
        where workflow = experiment_row.workflow and experiment = experiment_row.id and not is_recorded
            and (case_id, trial) > (cursor_key ->> 0, (cursor_key ->> 1)::integer)
        order by case_id, trial limit (args ->> 'limit')::integer + 1
    loop
        if cardinality(items) = (args ->> 'limit')::integer or page_bytes > max_page_bytes then
            return json_build_object('items', items, 'next', last_key);
        end if;
        items := array_append(items, aether.serialize_result(result, false));
        page_bytes := page_bytes + octet_length(items[cardinality(items)]::text);
        last_key := jsonb_build_array(result.case_id, result.trial)::text;
    end loop;
    return json_build_object('items', items, 'next', null);
end $$;

-- One case with its results on both sides. On each side, only the result nearest to args' trial has its recording.
create function aether.api_case_detail(args jsonb) returns json
language sql stable set search_path = '' as $$
    with experiment_row as (select aether.get_experiment(args) as e),
    results as (
        select side, r.trial, aether.serialize_result(
            r, row_number() over (partition by side order by abs(r.trial - (args ->> 'trial')::integer), r.trial) = 1
        ) as item
        from experiment_row, aether.list_experiment_sides(e)
        inner join aether.experiment_results as r using (workflow, experiment, is_recorded)
        where r.case_id = args ->> 'case_id'
    )
    select json_build_object(
        'case', aether.api_case(args || '{"collection": "experiment"}'),
        'results', array(select item from results where side = 'b' order by trial),
        'baseline_results', array(select item from results where side = 'a' order by trial),
        'is_case_changed', (
            select count(distinct v.digest) > 1
            from experiment_row, aether.list_experiment_sides(e)
            inner join aether.experiment_cases as c using (workflow, experiment)
            inner join aether.case_versions as v on v.workflow = c.workflow and v.id = c.version
            where c.case_id = args ->> 'case_id'
        )
    );
$$;
