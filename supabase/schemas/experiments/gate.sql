-- The gate: statistical tests of variant b against variant a, for both `compare` and experiments.

-- One run of a variant, or one trial of an experiment's case.
create type aether.compared_trial as (
    is_b boolean,
    case_key text, -- `case:` and a case id, or `input:` and a hash of the input; null without either
    is_success boolean,
    step_count float8,
    latency_ms float8,
    tokens float8,
    cost_usd float8,
    scores jsonb, -- a number, boolean or label by name; JSON null where the scorer failed
    facts text [],
    measures jsonb
);

-- The sufficient statistics of one metric. n_a and n_b count clusters, and the means and variances are over clusters.
create type aether.metric_summary as (
    "group" text,
    metric text,
    direction integer, -- 1 if higher is better, -1 if lower is better, and 0 if a change is neutral
    is_share boolean,
    runs_a bigint,
    runs_b bigint,
    n_a bigint,
    n_b bigint,
    mean_a float8,
    mean_b float8,
    variance_a float8,
    variance_b float8,
    covariance float8, -- null unless the clusters are paired
    overall_mean_b float8, -- unlike mean_b, it includes the clusters that pairing leaves out
    is_missing boolean
);

create type aether.metric_comparison as (
    "group" text,
    metric text,
    unit text,
    runs_a bigint,
    runs_b bigint,
    value_a float8,
    value_b float8,
    difference float8,
    low float8,
    high float8,
    p_value float8,
    verdict text,
    gate text,
    paired_cases bigint,
    detectable_difference float8,
    threshold float8
);

-- Estimates mean_b - scale * mean_a, or returns no row if either variant has fewer than 10 clusters.
-- Paired shares get the Agresti-Min interval, which adds half a case to each cell so that a few discordant cases are
-- not significant, and paired means get Student's. Unpaired shares get the Agresti-Caffo interval and unpaired means
-- get Welch's. Both are widened to the pooled interval, because a small sample of a rare or skewed variable
-- underestimates its variance.
create function aether.estimate_difference(s aether.metric_summary, scale float8)
returns table (centre float8, standard_error float8, degrees_of_freedom float8)
language plpgsql immutable rows 1 set search_path = '' as $$
declare
    min_cluster_count constant integer := 10;
    scaled_variance_a constant float8 := scale ^ 2 * s.variance_a;
    difference_variance constant float8 := greatest(scaled_variance_a + s.variance_b - 2 * scale * s.covariance, 0);
    u float8;
    v float8;
    pooled float8;
begin
    if least(s.n_a, s.n_b) < min_cluster_count then
        return;
    end if;
    centre := s.mean_b - scale * s.mean_a;
    degrees_of_freedom := s.n_a - 1;
    if s.covariance is not null and s.is_share then
        u := difference_variance * (s.n_a - 1) + s.n_a * centre ^ 2 + 1;
        centre := centre * s.n_a / (s.n_a + 2);
        standard_error := sqrt(u - (s.n_a + 2) * centre ^ 2) / (s.n_a + 2);
    elsif s.covariance is not null then
        standard_error := sqrt(difference_variance / s.n_a);
    elsif s.is_share then
        u := (s.mean_a * s.n_a + 1) / (s.n_a + 2);
        v := (s.mean_b * s.n_b + 1) / (s.n_b + 2);
        pooled := (s.mean_a * s.n_a + s.mean_b * s.n_b + 2) / (s.n_a + s.n_b + 4);
        centre := v - u;
        standard_error := sqrt(greatest(
            u * (1 - u) / (s.n_a + 2) + v * (1 - v) / (s.n_b + 2),
            pooled * (1 - pooled) / (s.n_a + 2) + pooled * (1 - pooled) / (s.n_b + 2)
        ));
        degrees_of_freedom := 1e6;
    else
        u := scaled_variance_a / s.n_a;
        v := s.variance_b / s.n_b;
        pooled := (scaled_variance_a * (s.n_a - 1) + s.variance_b * (s.n_b - 1)) / (s.n_a + s.n_b - 2);
        standard_error := sqrt(greatest(u + v, pooled / s.n_a + pooled / s.n_b));
        degrees_of_freedom := coalesce(
            (u + v) ^ 2 / nullif(u ^ 2 / (s.n_a - 1) + v ^ 2 / (s.n_b - 1), 0), s.n_a + s.n_b - 2
        );
    end if;
    -- The lower bound prevents rounding errors from making two equal constants differ.
    standard_error := greatest(standard_error, 1e-9 * abs(s.mean_a), 1e-30);
    return next;
end $$;

-- The row of the metric that a user names: a measure's name, or a score's with or without the prefix `score:`.
create function aether.parse_metric_name(metric_name text) returns text
language sql immutable set search_path = '' as $$
    select case
        when metric_name in ('success_rate', 'steps', 'latency_ms', 'tokens', 'cost_usd') then metric_name
        else 'score: ' || regexp_replace(metric_name, '^score: ?', '')
    end;
$$;

-- Compares the trials of b with those of a. options has the fields of aether.wire.comparison.GateOptions, and:
--   is_experiment     a failed trial gets the worst value of each pass-or-fail score that it lacks, and fails the gate
--                     if a has no trial of its case
--   has_baseline      false if b is judged alone
--   latency_floor_ms  an increase in latency that is allowed on top of the allowance; the default covers jitter
-- Each gating row is tested one-sided, at the error rate divided by the number of gating rows (Bonferroni). The other
-- rows are tested two-sided and corrected among themselves, so they cost the gate no power.
create function aether.compare_trials(p_workflow bigint, trials aether.compared_trial[], options jsonb)
returns setof aether.metric_comparison
language sql stable set search_path = '' set jit = off set work_mem = '32MB' as $$
    -- A variant's runs share a provider's load at one time, which moves their mean latency however many there are.
    -- latency_drift is the standard deviation that is assumed for that, relative to the mean.
    with settings as materialized (
        select 0.05 as latency_drift, 1 - coalesce(confidence, 0.95) as error_rate,
            coalesce(tolerance, 0.02) as tolerance,
            coalesce(allowance, 0.2) as allowance, coalesce(latency_floor_ms, 5) as latency_floor_ms, min_score,
            array(select aether.parse_metric_name(unnest(gate_on))) as selected_metrics,
            array(select aether.parse_metric_name(unnest(ignore))) as ignored_metrics,
            "strict" is true as is_strict, has_baseline is not false as has_baseline, is_experiment and exists (
                select case_key from unnest(trials) where is_b and not is_success
                except select case_key from unnest(trials) where not is_b
            ) as has_unpaired_failure
        from jsonb_to_record(options) as given (
            confidence float8, tolerance float8, allowance float8, latency_floor_ms float8, min_score text[],
            gate_on text[], ignore text[], is_experiment boolean, has_baseline boolean,
            "strict" boolean
        )
    ),
    score_thresholds (metric, threshold) as (
        select aether.parse_metric_name(substring(entry from '^(.*)=')), max(substring(entry from '[^=]*$')::float8)
        from settings, unnest(min_score) as entry group by 1
    ),
    required_metrics (metric) as (
        select metric from score_thresholds union select unnest(selected_metrics) from settings
    ),
    summaries as materialized (
        select s as summary, s.*, is_gating, metric in (select metric from required_metrics) as is_required,
            metric in ('steps', 'latency_ms', 'tokens', 'cost_usd') as has_allowance,
            coalesce(threshold, case when is_strict and is_gating and is_share then (1 + direction) / 2 end)
                as threshold
        from aether.summarize_trials(p_workflow, trials, options, array(select metric from required_metrics)) as s
        left join score_thresholds using (metric)
        cross join settings
        cross join cast("group" = 'outcome' and direction <> 0 and metric <> all(ignored_metrics) and case
            when cardinality(selected_metrics) = 0 then metric <> 'steps' else metric = any(selected_metrics)
        end as boolean) as is_gating
    ),
    estimates as (
        select summaries.*, estimate.*,
            count(estimate.centre) over (partition by is_gating) * case when is_gating then 1 else 2 end as tail_count
        from summaries left join aether.estimate_difference(summary, 1) as estimate on true
    ),
    test_results as materialized (
        select estimates.*, critical_value,
            tail_count * aether.compute_student_tail(abs(centre) / standard_error, degrees_of_freedom) as p,
            -- A proportion's tolerance is relative to its rarer outcome: 99.9% to 98% is twenty times the failures.
            abs(mean_b - mean_a) <= tolerance * least(abs(mean_a), case when is_share then 1 - mean_a end)
                as is_negligible,
            coalesce(
                coalesce(nullif(direction, 0), 1) * (threshold - overall_mean_b) > 1e-9,
                metric = 'success_rate' and is_gating and has_unpaired_failure
            ) as is_below_minimum,
            not has_allowance or (
                select excess.centre - case when metric = 'latency_ms' then latency_floor_ms else 0 end
                    > sqrt(excess.standard_error ^ 2 + case
                        when metric = 'latency_ms' then least((latency_drift * mean_a) ^ 2, variance_a) else 0
                    end)
                    * aether.compute_student_quantile(error_rate / nullif(tail_count, 0), excess.degrees_of_freedom)
                from aether.estimate_difference(summary, 1 + allowance) as excess
            ) as exceeds_allowance
        from estimates, settings,
            aether.compute_student_quantile(error_rate / nullif(tail_count, 0), degrees_of_freedom) as critical_value
    )
    select "group", metric, case when is_share then 'share' else 'mean' end, runs_a, runs_b, mean_a,
        case when is_below_minimum then overall_mean_b else mean_b end,
        mean_b - mean_a,
        -- A difference of two proportions is from -1 to 1, which the approximate interval can exceed.
        case when is_share and centre - margin < -1 then -1 else centre - margin end,
        case when is_share and centre + margin > 1 then 1 else centre + margin end,
        case when p > 1 then 1 else p end, verdict,
        case
            when verdict = 'worse' then 'regressed'
            when is_below_minimum then 'below_minimum'
            when not (is_gating or is_required) then null
            when is_missing or is_required and runs_b = 0 then 'missing'
            when p is not null or threshold is not null then 'passed'
            -- Without a test, the success rate is judged only if a minimum shows that the user expects no test.
            when metric = 'success_rate' and overall_mean_b = 1
                and (not has_baseline or exists (select from score_thresholds)) then 'passed'
            when has_baseline and (metric = 'success_rate' or is_required) then 'too_few_runs'
        end,
        case when covariance is not null then n_a end,
        -- The difference that the test finds with 80% power. The observed variance of a share understates that under
        -- the alternative when few cases differ, so the second term is the bound for a sample with no noise.
        case when is_share and power_factor is not null then least(1, greatest(
            power_factor * standard_error, power_factor ^ 2 / (least(n_a, n_b) + power_factor ^ 2)
        )) else power_factor * standard_error end,
        threshold
    from test_results, settings,
        cast(critical_value * standard_error as float8) as margin,
        cast(critical_value + aether.compute_student_quantile(0.2, degrees_of_freedom) as float8) as power_factor,
        cast(case
            when p is null then 'too_few_runs'
            when p >= error_rate then 'no_difference'
            when is_negligible then 'negligible'
            when direction * centre > 0 then 'better'
            when is_gating and exceeds_allowance then 'worse'
            else 'changed'
        end as text) as verdict
    order by "group" desc, metric <> 'success_rate', has_allowance, case when "group" = 'behaviour' then p end, metric;
$$;
