-- Each case of an experiment against its baseline.

-- A page of cases, with the largest regression first. A change in the share of successes counts as it is, and one in
-- a score as a share of that score's range in this comparison, so that scores with different scales rank together. A
-- case with any loss has regressed, whatever it gained. The cursor is an offset.
create function aether.api_case_changes(args jsonb) returns json
language plpgsql stable set search_path = '' set plan_cache_mode = force_custom_plan set enable_nestloop = off as $$
declare
    experiment_row constant aether.experiments := aether.get_experiment(args);
    first_index constant integer := coalesce((args ->> 'cursor')::integer, 0);
    end_index constant integer := first_index + (args ->> 'limit')::integer;
begin
    return (
        with results as (
            select
                r.case_id,
                coalesce(array_agg(status order by trial) filter (where side = 'a'), '{}') as baseline_statuses,
                coalesce(array_agg(status order by trial) filter (where side = 'b'), '{}') as statuses,
                avg((status = 'success')::integer) filter (where side = 'a') as baseline_success,
                avg((status = 'success')::integer) filter (where side = 'b') as success,
                array_agg(md5(coalesce(output::text, 'null'))) filter (where side = 'b')
                <@ array_agg(md5(coalesce(output::text, 'null'))) filter (where side = 'a') as has_same_output
            from aether.list_experiment_sides(experiment_row)
            inner join aether.experiment_results as r using (workflow, experiment, is_recorded)
            group by r.case_id
        ),
        stored_scores as (
            select side, s.*, coalesce(s.label, '') as label_key from aether.list_experiment_sides(experiment_row)
            inner join aether.experiment_scores as s using (workflow, experiment, is_recorded)
        ),
        -- The oriented value of each label, and of the number 1.
        factors as materialized (
            select name, label_key, aether.orient_score(
                experiment_row.workflow, name, case label_key when '' then 1 end, nullif(label_key, '')
            ) as factor
            from stored_scores group by name, label_key
        ),
        scores as (
            select *, (factor * case when label is null then value else 1 end)::numeric as oriented
            from stored_scores inner join factors using (name, label_key)
        ),
        score_means as (
            select
                case_id, name,
                avg(oriented) filter (where side = 'b') - avg(oriented) filter (where side = 'a') as gain,
                avg(oriented) filter (where side = 'b') - min(min(oriented)) over by_name as level,
                nullif(max(max(oriented)) over by_name - min(min(oriented)) over by_name, 0) as span,
                coalesce(
                    to_json(avg(value) filter (where side = 'a')),
                    to_json(mode() within group (order by label) filter (where side = 'a'))
                ) as baseline,
                coalesce(
                    to_json(avg(value) filter (where side = 'b')),
                    to_json(mode() within group (order by label) filter (where side = 'b'))
                ) as candidate,
                count(error) filter (where side = 'b') as error_count,
                bool_or(bool_or(side = 'b')) over by_name as is_scored
            from scores
            group by case_id, name
            window by_name as (partition by name)
        ),
        score_changes as (
            select
                case_id, sum(least(gain / span, 0)) as loss, sum(greatest(gain / span, 0)) as gain,
                avg(level / span) as level,
                bool_or(error_count > 0 or baseline::text <> candidate::text) as has_changed,
                json_agg(json_build_object(
                    'name', name, 'baseline', baseline, 'candidate', candidate, 'error_count', error_count,
                    'direction', coalesce(sign(gain), 0)::integer
                ) order by name) as scores
            from score_means where is_scored group by case_id
        ),
        changes as (
            select
                c.case_id, c.position, c.version, r.success, s.level, totals.*, coalesce(s.scores, '[]') as scores,
                coalesce(r.statuses, '{}') as statuses, coalesce(r.baseline_statuses, '{}') as baseline_statuses,
                case
                    when r.success is null then 'pending'
                    when r.baseline_success is null then 'unpaired'
                    when totals.loss < 0 then 'regressed'
                    when totals.gain > 0 then 'improved'
                    when s.has_changed or not r.has_same_output then 'changed'
                    else 'unchanged'
                end as outcome
            from aether.experiment_cases as c
            left join results as r using (case_id)
            left join score_changes as s using (case_id)
            cross join lateral (
                select
                    least(r.success - r.baseline_success, 0) + coalesce(s.loss, 0) as loss,
                    greatest(r.success - r.baseline_success, 0) + coalesce(s.gain, 0) as gain
            ) as totals
            where c.workflow = experiment_row.workflow and c.experiment = experiment_row.id
        ),
        ranked as (
            select *, row_number() over (
                order by
                    array_position('{regressed,unpaired,changed,improved,unchanged,pending}', outcome),
                    loss, gain desc, success, level, position
            ) as rank
            from changes where outcome = coalesce(args ->> 'outcome', outcome)
        )
        select json_build_object(
            'items', array(
                select json_build_object(
                    'case_id', case_id, 'outcome', outcome, 'statuses', statuses,
                    'baseline_statuses', baseline_statuses, 'scores', scores,
                    'input_preview', (
                        select input_preview from aether.case_versions
                        where workflow = experiment_row.workflow and id = version
                    )
                )
                from ranked where rank > first_index and rank <= end_index order by rank
            ),
            'next', case when count(*) > end_index then end_index::text end,
            'total', count(*),
            'outcome_counts', (
                select coalesce(json_object_agg(outcome, case_count), '{}')
                from (select outcome, count(*) as case_count from changes group by outcome) as by_outcome
            )
        )
        from ranked
    );
end $$;
