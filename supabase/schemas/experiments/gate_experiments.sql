-- The gate of an experiment against its baseline.

-- The trials of both sides. A score that was copied from production is left out, unless the task gave it too.
-- A trial that did not succeed has no usage, because it ended early and would count as a saving.
create function aether.list_experiment_trials(experiment_row aether.experiments) returns setof aether.compared_trial
language sql stable set search_path = '' as $$
    with candidate_scores as materialized (
        select distinct name from aether.experiment_scores
        where workflow = experiment_row.workflow and experiment = experiment_row.id and not is_recorded
    )
    select side = 'b', 'case:' || r.case_id, r.status = 'success', usage.step_count::float8, usage.latency_ms,
        (usage.input_tokens + usage.output_tokens)::float8, usage.cost_usd, (
            select jsonb_object_agg(s.name, coalesce(to_jsonb(s.value), to_jsonb(s.label), 'null'))
            from aether.experiment_scores as s
            where (s.workflow, s.experiment, s.case_id, s.is_recorded, s.trial)
                = (r.workflow, r.experiment, r.case_id, r.is_recorded, r.trial)
                and (not s.is_production or s.name in (select name from candidate_scores))
        ), null::text[], null::jsonb
    from aether.list_experiment_sides(experiment_row)
    inner join aether.experiment_results as r using (workflow, experiment, is_recorded)
    left join lateral (
        select r.step_count, r.latency_ms, r.input_tokens, r.output_tokens, r.cost_usd where r.status = 'success'
    ) as usage on true;
$$;

create function aether.api_gate_options(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select (aether.get_experiment(args)).gate_options;
$$;

-- Compares an experiment with its baseline, by the gate options in args' `options`.
create function aether.api_compare_experiment(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    min_recorded_cases constant integer := 10;
    -- Concurrent cases share a machine, so a task that takes milliseconds varies by far more than the allowance.
    latency_floor_ms constant integer := 250;
    experiment_row constant aether.experiments := aether.get_experiment(args);
    trials aether.compared_trial[] := array(select aether.list_experiment_trials(experiment_row));
    case_count constant integer := (
        select count(*) from aether.experiment_cases
        where workflow = experiment_row.workflow and experiment = experiment_row.id
    );
    baseline_trial_count constant integer := (select count(*) from unnest(trials) where not is_b);
    options constant jsonb := args -> 'options';
    baseline_name text;
begin
    if experiment_row.baseline_experiment is not null then
        select name into baseline_name from aether.experiments
        where workflow = experiment_row.workflow and id = experiment_row.baseline_experiment;
    elsif baseline_trial_count >= least(min_recorded_cases, greatest(case_count, 1) / 2.0) then
        baseline_name := 'the recorded runs';
        -- A replay skips the tools and runs on another machine, so its latency is not comparable.
        if not options -> 'gate_on' ? 'latency_ms' then
            trials := array(select jsonb_populate_record(trial, '{"latency_ms": null}') from unnest(trials) as trial);
        end if;
    else
        trials := array(select trial from unnest(trials) as trial where trial.is_b);
    end if;
    return jsonb_build_object(
        'baseline', baseline_name,
        'pending_count', case_count * experiment_row.trials - (select count(*) from unnest(trials) where is_b),
        'metrics', array(select to_jsonb(aether.compare_trials(experiment_row.workflow, trials, options
            || jsonb_build_object(
                'is_experiment', true, 'has_baseline', baseline_name is not null, 'latency_floor_ms', latency_floor_ms
            )
        )))
    );
end $$;
