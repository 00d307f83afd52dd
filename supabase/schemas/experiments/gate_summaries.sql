-- Reduces trials to the sufficient statistics that the gate tests. The trials of one case form one cluster.

-- Each trial with the number of its cluster. The variants are paired if their common cases cover most of one variant.
-- Production inputs also coincide by chance, so inputs must cover more than case ids, and must vary. In an unpaired
-- comparison, only a case id makes a cluster.
create function aether.assign_clusters(trials aether.compared_trial[])
returns table (trial aether.compared_trial, cluster_id bigint, is_paired boolean)
language sql immutable set search_path = '' as $$
    with thresholds (min_case_coverage, min_input_coverage, min_input_count) as (values (0.5, 0.8, 10)),
    keys as materialized (
        select is_b, case_key collate "C" as case_key, ordinality as trial_index, case_key ^@ 'case:' as has_case_id,
            case_key is not null and bool_or(is_b) over same_case and bool_or(not is_b) over same_case as is_common
        from unnest(trials) with ordinality window same_case as (partition by case_key collate "C")
    ),
    coverage as (
        select avg((is_common and has_case_id)::integer) >= min_case_coverage
            or avg(is_common::integer) >= min_input_coverage
                and count(distinct case_key) filter (where is_common) >= min_input_count as is_sufficient
        from keys, thresholds group by is_b, min_case_coverage, min_input_coverage, min_input_count
    ),
    clusters as (
        select trial_index, is_paired,
            dense_rank() over (
                order by coalesce(case when is_paired or has_case_id then case_key end, trial_index::text)
            ) as cluster_id
        from keys, (select bool_or(is_sufficient) from coverage) as pairing (is_paired)
    )
    select trial, cluster_id, is_paired
    from (select unnest(trials), generate_subscripts(trials, 1)) as indexed (trial, trial_index)
    inner join clusters using (trial_index);
$$;

-- One row for each outcome, measure and frequent fact or label, and for each of required_metrics.
create function aether.summarize_trials(
    p_workflow bigint, trials aether.compared_trial[], options jsonb, required_metrics text[]
) returns setof aether.metric_summary
language sql stable set search_path = '' set enable_nestloop = off set enable_sort = off set jit = off as $$
    with thresholds (min_indicator_count, max_indicator_rows, min_coverage_ratio, min_coverage_z, min_sample_size)
        as not materialized (values (5, 200, 0.9, 2, 10)),
    clustered as materialized (
        select (trial).*, cluster_id, is_paired,
            1::float8 / count(*) over (partition by (trial).is_b, cluster_id) as weight
        from aether.assign_clusters(trials)
    ),
    totals as materialized (
        select count(*) filter (where not is_b and is_success) as successes_a,
            count(*) filter (where is_b and is_success) as successes_b, bool_or(is_paired) as is_paired
        from clustered
    ),
    score_values as materialized (
        select is_b, cluster_id, is_success, key as name, jsonb_typeof(value) = 'null' as is_error,
            case jsonb_typeof(value)
                when 'number' then value::float8 when 'boolean' then value::boolean::integer
            end as number,
            case when jsonb_typeof(value) = 'string' then value #>> '{}' end as label
        from clustered, jsonb_each(scores)
    ),
    label_directions as materialized (
        select name, label, aether.get_label_direction(p_workflow, name, label) as label_direction
        from (select distinct name, label from score_values where label is not null) as labels
    ),
    -- The scores that have a numeric value. A label has one if some label of its score is good or bad.
    numeric_scores as materialized (
        select name, bool_and(number in (0, 1)) is not false as is_binary, case
            when options -> 'lower_is_better' ? name then -1
            else coalesce(nullif(aether.get_score_direction(p_workflow, name), 0), max(abs(label_direction)), 0)
        end as direction
        from score_values left join label_directions using (name, label)
        group by name having count(number) > 0 or bool_or(label_direction <> 0) or bool_and(is_error)
            or bool_or(is_error) and 'score: ' || name = any(required_metrics)
    ),
    samples (is_b, cluster_id, "group", metric, direction, x) as (
        select is_b, cluster_id, 'outcome', outcome_metric.* from clustered, lateral (
            values
            ('success_rate', 1, is_success::integer::float8), ('steps', -1, step_count),
            ('latency_ms', -1, latency_ms), ('tokens', -1, tokens), ('cost_usd', -1, cost_usd)
        ) as outcome_metric
        union all
        -- A label that is neither good nor bad is half-way between them.
        select is_b, cluster_id, 'outcome', 'score: ' || name, direction,
            coalesce(number, (1 + direction * label_direction) / 2.0)
        from score_values inner join numeric_scores using (name) left join label_directions using (name, label)
        union all
        select is_b, cluster_id, 'outcome', 'score: ' || name, direction, (1 - direction) / 2
        from clustered, numeric_scores
        where options @> '{"is_experiment": true}' and not is_success and is_binary and direction <> 0
            and not coalesce(scores ? name, false)
        union all
        select is_b, cluster_id, 'behaviour', key, 0, value::float8 from clustered, jsonb_each(measures)
        where strpos(key, E'\t') = 0
    ),
    cluster_means as materialized (
        select "group", metric, direction, bool_and(x in (0, 1)) as is_binary,
            avg(x) filter (where not is_b) as a, avg(x) filter (where is_b) as b,
            count(*) filter (where not is_b) as runs_a, count(*) filter (where is_b) as runs_b
        -- Rounded, because squaring a very small number raises an underflow error.
        from (select is_b, cluster_id, "group", metric, direction, round(x * 1e15) / 1e15 as x from samples) as rounded
        where x is not null group by "group", metric, direction, cluster_id
    ),
    -- A sparse score, such as people's feedback, stays unpaired if few cases have it in both variants.
    metric_pairing as (
        select "group", metric, avg(b) as overall_mean_b,
            (select is_paired from totals) and 2 * count(a + b) >= greatest(least(count(a), count(b)), 1) as is_paired
        from cluster_means group by "group", metric
    ),
    numeric_summaries as (
        select "group", metric, direction,
            bool_and(is_binary) and (metric = 'success_rate' or metric ^@ 'score: ') as is_share,
            sum(runs_a)::bigint as runs_a, sum(runs_b)::bigint as runs_b, count(a) as n_a, count(b) as n_b,
            avg(a) as mean_a, avg(b) as mean_b, var_samp(a) as variance_a, var_samp(b) as variance_b,
            case when is_paired then coalesce(covar_samp(a, b), 0) end as covariance, overall_mean_b
        from cluster_means inner join metric_pairing using ("group", metric)
        where not is_paired or a + b is not null group by "group", metric, direction, is_paired, overall_mean_b
    ),
    score_counts as (
        select 'score: ' || name as metric,
            count(*) filter (where not is_b and not is_error) as scored_a,
            count(*) filter (where is_b and not is_error) as scored_b,
            count(*) filter (where not is_b and is_success and not is_error)::float8 as covered_a,
            count(*) filter (where is_b and is_success and not is_error)::float8 as covered_b,
            greatest(avg(is_error::integer) filter (where is_b), avg(is_error::integer) filter (where not is_b))
                as error_share
        from score_values inner join numeric_scores using (name) group by name
    ),
    -- A score is missing if its scorer often failed, if only a has enough of it for a test, or if significantly fewer
    -- of b's successful runs have it. The scores that remain may be those of the easy cases.
    missing_scores (metric) as materialized (
        select metric from score_counts, totals, thresholds,
            cast(covered_a / nullif(successes_a, 0) as float8) as coverage_a,
            cast(covered_b / nullif(successes_b, 0) as float8) as coverage_b,
            cast((covered_a + covered_b) / nullif(successes_a + successes_b, 0) as float8) as pooled
        where error_share > 1 - min_coverage_ratio
            or scored_a >= min_sample_size and scored_b < min_sample_size and coverage_b < coverage_a
            or coverage_b = 0 and coverage_a = 1
            or coverage_b < min_coverage_ratio * coverage_a and coverage_a - coverage_b > min_coverage_z
                * sqrt(pooled * (1 - pooled) * (1.0 / nullif(successes_a, 0) + 1.0 / nullif(successes_b, 0)))
    ),
    -- Binary indicators: a fact in the population of all runs, or a label in that of the runs with that score.
    label_weights as materialized (
        select is_b, cluster_id, name, label, 1::float8 / count(*) over (partition by is_b, cluster_id, name) as weight
        from score_values where not is_error
    ),
    indicator_sums as (
        select indicator, population, count(*) as cluster_count, sum(a) as sum_a, sum(b) as sum_b,
            sum(a * a) as squares_a, sum(b * b) as squares_b, sum(a * b) as products
        from (
            select indicator, population, coalesce(sum(weight) filter (where not is_b), 0) as a,
                coalesce(sum(weight) filter (where is_b), 0) as b
            from (
                select fact collate "C", '', is_b, cluster_id, weight from clustered, unnest(facts) as fact
                where split_part(fact, E'\t', 1)
                    in ('tool', 'action', 'function', 'decision', 'tool_failure', 'tool_transition')
                union all
                select format('score: %s = %s', name, label), name, is_b, cluster_id, weight
                from label_weights where label is not null
            ) as occurrences (indicator, population, is_b, cluster_id, weight)
            group by indicator, population, cluster_id
        ) as cluster_shares
        group by indicator, population
    ),
    population_sizes as (
        select population, count(*) filter (where not is_b) as runs_a, count(*) filter (where is_b) as runs_b,
            count(distinct cluster_id) filter (where not is_b) as n_a,
            count(distinct cluster_id) filter (where is_b) as n_b,
            (select is_paired from totals) and 2 * count(distinct cluster_id) = count(distinct (is_b, cluster_id))
                as is_paired
        from (select '', is_b, cluster_id from clustered union all select name, is_b, cluster_id from label_weights)
            as members (population, is_b, cluster_id)
        group by population
    ),
    -- One call is often recorded as an action, a function and a tool. Only the tool's row is kept.
    indicators as (
        select distinct on (substring(metric from ': (.*)'), sum_a, sum_b) indicator_sums.*, metric
        from indicator_sums, thresholds, cast(case when population <> '' then indicator else replace(
            regexp_replace(indicator, E'\t+', ': '), E'\t',
            case when indicator ^@ 'decision' then ' = ' else ' → ' end
        ) end as text) as metric
        where sum_a + sum_b >= min_indicator_count
        order by substring(metric from ': (.*)'), sum_a, sum_b, metric desc
    )
    select numeric_summaries.*, metric in (select metric from missing_scores) from numeric_summaries
    union all
    select 'outcome', metric, 1, false, 0, 0, 0, 0, null, null, null, null, null, null, true
    from (
        select unnest(required_metrics) union select metric from missing_scores
        except select metric from numeric_summaries
    ) as absent (metric)
    union all (
        select 'behaviour', metric, 0, true, runs_a, runs_b, n_a, n_b, sum_a / nullif(n_a, 0), sum_b / nullif(n_b, 0),
            case when n_a > 1 then (squares_a - sum_a ^ 2 / n_a) / (n_a - 1) end,
            case when n_b > 1 then (squares_b - sum_b ^ 2 / n_b) / (n_b - 1) end,
            case when is_paired and n_a > 1 then (products - sum_a * sum_b / n_a) / (n_a - 1) end, null, false
        from indicators inner join population_sizes using (population)
        where sum_a + sum_b < n_a + n_b - 1e-6
        order by sum_a + sum_b desc, metric limit (select max_indicator_rows from thresholds)
    );
$$;
