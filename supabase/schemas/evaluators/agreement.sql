-- How well a judge agrees with people's feedback on the same runs.

-- The scores that people gave a run, by name.
create function aether.serialize_feedback_scores(p_workflow bigint, attempt_id text) returns jsonb
language plpgsql stable set search_path = '' set enable_seqscan = off set jit = off as $$
begin
    return (
        select coalesce(jsonb_object_agg(name, coalesce(to_jsonb(label), to_jsonb(value))), '{}')
        from public.aether_scores where workflow_key = p_workflow and run_id = attempt_id and author_count > 0
    );
end $$;

-- Compares the current judge's answers with people's thumbs, with their score of the same name, and with their label if
-- it is one of the judge's. A number counts as above or below the middle of its scale, and against thumbs an answer
-- counts as good or bad by the score's direction. A run on which either side is undecided is omitted.
-- Cohen's kappa is (observed - expected) / (1 - expected), where `expected` is the share of runs on which two
-- independent raters with these frequencies of each answer would agree.
create function aether.compute_agreements(evaluator_row aether.evaluators, time_range tstzrange) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    max_runs constant integer := 2000;
    definition constant jsonb := evaluator_row.definition;
    direction constant integer := aether.get_score_direction(evaluator_row.workflow, evaluator_row.name);
    midpoint constant numeric := case definition ->> 'output_type'
        when 'number' then ((definition -> 'min_value')::numeric + (definition -> 'max_value')::numeric) / 2
        else 0.5
    end;
    labels constant text[] := array(select lower(jsonb_array_elements_text(definition -> 'labels')));
begin
    return to_jsonb(array(
        with rated_runs as materialized (
            select
                run_id, case when labels <> '{}' then value #>> '{}' end as judge_label,
                case jsonb_typeof(value)
                    when 'boolean' then sign(value::boolean::integer - midpoint)::integer
                    when 'number' then sign(value::numeric - midpoint)::integer
                end as judge_side
            from aether.evaluations
            where workflow = evaluator_row.workflow and evaluator = evaluator_row.id and state = 'scored'
                and judge_version = evaluator_row.judge_version and updated_at <@ time_range
                and run_id in (select run_id from aether.feedback where workflow = evaluator_row.workflow)
            order by id desc limit max_runs
        ),
        answers as (
            select
                score.key as feedback_name,
                case
                    when score.key = 'thumbs' then coalesce(
                        judge_side * direction,
                        aether.get_label_direction(evaluator_row.workflow, evaluator_row.name, judge_label)
                    )::text
                    else coalesce(lower(judge_label), judge_side::text)
                end as judge_answer,
                case
                    when score.key <> 'thumbs' and labels <> '{}' then (
                        select label from unnest(labels) as label where label = lower(score.value #>> '{}') limit 1
                    )
                    when jsonb_typeof(score.value) <> 'number' or score.key = 'label' then null
                    when score.key = 'thumbs' then sign(score.value::numeric - 0.5)::integer::text
                    else sign(score.value::numeric - midpoint)::integer::text
                end as people_answer
            from rated_runs, jsonb_each(aether.serialize_feedback_scores(evaluator_row.workflow, run_id)) as score
            where score.key in ('thumbs', 'label', evaluator_row.name)
        ),
        pairs as (
            select * from answers
            where judge_answer is not null and people_answer is not null
                and ('0' not in (judge_answer, people_answer) or labels <> '{}' and feedback_name <> 'thumbs')
        ),
        people_counts as (select feedback_name, people_answer, count(*) as run_count from pairs group by 1, 2),
        totals as (
            select
                pairs.feedback_name, count(*) as run_count,
                count(*) filter (where judge_answer = pairs.people_answer) as agreed_count,
                coalesce(sum(people_counts.run_count), 0) / count(*) as expected_count
            from pairs left join people_counts
                on pairs.feedback_name = people_counts.feedback_name and judge_answer = people_counts.people_answer
            group by 1
        )
        select jsonb_build_object(
            'feedback_name', feedback_name, 'run_count', run_count, 'agreed_count', agreed_count,
            'kappa', ((agreed_count - expected_count) / nullif(run_count - expected_count, 0))::float8
        )
        from totals order by run_count desc, feedback_name
    ));
end $$;
