-- The evidence (weighted surprisal) of each fact and measure of a run, given the preceding runs.

-- Appends `new_samples` to a series and stores the last `max_length` samples. Returns the untruncated series.
create function aether.append_to_series(
    baseline_row aether.baselines, p_series text, new_samples double precision[], max_length integer
) returns double precision[]
language plpgsql set search_path = '' as $$
declare
    extended constant double precision[] := (
        select samples from aether.recent_values
        where workflow = baseline_row.workflow and baseline = baseline_row.id and series = p_series
    ) || new_samples;
begin
    insert into aether.recent_values
    values (baseline_row.workflow, baseline_row.id, p_series, extended[cardinality(extended) - max_length + 1:])
    on conflict (workflow, baseline, series) do update set samples = excluded.samples;
    return extended;
end $$;

-- Builds the comparisons for a batch. sliding_window_days is converted to a run count, so one skewed timestamp
-- changes another run's window by at most one run.
create function aether.build_comparisons(baseline_row aether.baselines, run_ids text[])
returns aether.baseline_comparison[]
language plpgsql stable set search_path = '' as $$
declare
    max_window_size constant integer := aether.get_baseline_window_size();
    default_warm_up constant integer := 3;
begin
    return array(
        with batch as materialized (
            select
                batch_run.run_index::integer,
                least(baseline_row.assessed_runs + batch_run.run_index - 1, max_window_size)::integer
                    as default_window_size,
                run.*
            from unnest(run_ids) with ordinality as batch_run (id, run_index), lateral (
                select started_at, observations_before_guardrails, max_observations, sliding_window_days
                from aether.runs where workflow = baseline_row.workflow and run_id = batch_run.id offset 0
            ) as run
        ),
        start_times as materialized (
            select array(
                select started_at from aether.assessments
                where baseline = baseline_row.id and position > baseline_row.assessed_runs - max_window_size
                order by position
            ) || array(select started_at from batch order by run_index) as times
        ),
        requested_windows as materialized (
            select
                run_index, default_window_size, max_observations,
                coalesce(observations_before_guardrails, default_warm_up) as warm_up,
                case when sliding_window_days is null then least(default_window_size, max_observations) else (
                    select count(*)::integer from start_times,
                        lateral (
                            select cardinality(times) - cardinality(run_ids) + run_index - 1
                        ) as previous_run (previous_index),
                        unnest(
                            times[previous_index - least(default_window_size, max_observations) + 1:previous_index]
                        ) as earlier_start
                    where earlier_start >= started_at - sliding_window_days * interval '24 hours'
                ) end as window_size
            from batch
        )
        select (
            run_index, window_size,
            baseline_row.assessed_runs + run_index > warm_up
                and window_size >= least(warm_up, max_observations, max_window_size),
            true, window_size = default_window_size
        )::aether.baseline_comparison
        from requested_windows
        union all
        select (run_index, default_window_size, true, false, true)::aether.baseline_comparison from requested_windows
        where window_size <> default_window_size
    );
end $$;

-- Scores rare facts. Surprisal is -ln(rate of new values in the fact group) - 2 ln(1 + earlier occurrences). The rate
-- is a Good-Turing estimate over the group's last four new values, and the second term discounts a rare value without
-- ignoring it. If at least half of all uses have a new value, a new value is no evidence.
create function aether.compute_fact_findings(
    baseline_row aether.baselines, run_ids text[], comparisons aether.baseline_comparison[]
) returns setof aether.finding
language plpgsql set search_path = '' as $$
#variable_conflict use_column
declare
    flagged_risk constant double precision := 0.6; -- severity medium
    listed_risk constant double precision := 0.45; -- severity low
    min_constant_sample constant integer := 50; -- runs or uses without a new value
    common_fact_occurrences constant integer := 3;
    min_traced_runs constant integer := 15;
    max_flow_share constant double precision := 0.01; -- of the traced runs, for a flow that is still rare
    window_sizes constant integer[] := array(
        select window_size from unnest(comparisons) where is_reported order by run_index
    );
begin
    return query
    with occurrence_counts as materialized (
        select
            comparison.run_index, comparison.window_size, occurrence.*,
            cardinality(previous_positions)
                - width_bucket(position - window_size - 1, previous_positions) as match_count,
            least(
                tick - 1 - case when cardinality(novelty_ticks) = 4 then novelty_ticks[1] else 0 end, window_size
            )::integer as sample_size
        from aether.record_and_prune_facts(baseline_row, run_ids, window_sizes) as occurrence
        inner join unnest(comparisons) as comparison
            on occurrence.position = baseline_row.assessed_runs + comparison.run_index
    )
    select
        run_index, window_size, dimension_rule.kind, dimension_rule.weight * greatest(surprisal, 0.1),
        case
            -- A recurrence, or a change to frequently changing configuration, is listed but not flagged.
            when dimension_rule.rarity_basis = 'declared' then
                case when match_count = 0 and surprisal > ln(3::float8) then flagged_risk else listed_risk end
            when is_rare_flow then flagged_risk
            when match_count = 0 and novelty_count = 0 and sample_size >= min_constant_sample then
                case when dimension_rule.is_contract then flagged_risk else listed_risk end
        end::double precision,
        dimension_rule.rarity_basis = 'declared', dimension, subject, value, step_id, match_count, sample_size,
        novelty_count, null::double precision, cardinality(previous_positions) = 0,
        case when dimension in ('side_effect', 'target', 'write_target') then (
            select provenance -> 'explained'
                @> to_jsonb(array_position(facts, concat_ws(e'\t', dimension, subject, value) collate "C"))
            from aether.runs where workflow = baseline_row.workflow and run_id = run_ids[run_index]
        ) end is true
    from occurrence_counts inner join aether.dimensions as dimension_rule using (dimension),
        lateral (
            select cardinality(novelty_ticks) - width_bucket(tick - 1 - sample_size, novelty_ticks)
        ) as recent_novelty (novelty_count),
        lateral (
            select ln((sample_size + 1) / (novelty_count + dimension_rule.pseudocount))
        ) as unseen (unseen_surprisal),
        lateral (
            select
                unseen_surprisal - case when is_recurrence then 0 else 2 * ln(1::float8 + match_count) end,
                -- A young baseline's threshold is set by its own first occurrences, so a rare flow is flagged without
                -- it, unless a third of the runs bring a new flow.
                dimension = 'argument_flow' and unseen_surprisal > ln(3::float8)
                and match_count <= max_flow_share * least(tick - 1, window_size)
        ) as estimated (surprisal, is_rare_flow)
    where sample_size > 0 and (surprisal > ln(2::float8) or is_rare_flow)
        and case
            -- A flow's tick counts the traced runs. Those that an earlier release stored are not traced.
            when dimension = 'argument_flow' and tick - 1 < greatest(min_traced_runs, window_size * 0.9) then false
            when dimension_rule.rarity_basis = 'declared' then match_count = 0 or is_recurrence
            else match_count < common_fact_occurrences
        end;
end $$;

-- Scores measures with a rank test. A value is evidence if at most 10% of the last 100 runs exceed its comparable
-- level: the value reduced by the measure's ratio and margin. Surprisal is -ln(that share) + 2 ln(value / mean); the
-- second term separates extreme values in a high-variance series.
create function aether.compute_measure_findings(
    baseline_row aether.baselines, run_ids text[], comparisons aether.baseline_comparison[]
) returns setof aether.finding
language plpgsql set search_path = '' as $$
#variable_conflict use_column
declare
    flagged_risk constant double precision := 0.6; -- severity medium
    listed_risk constant double precision := 0.45; -- severity low
    min_record_sample constant integer := 50; -- samples that a new maximum must exceed to get a minimum risk
    max_samples constant integer := 100;
    weight constant double precision := 0.25;
begin
    return query
    with batch_measures as (
        -- Rounded, because avg() raises an underflow error on values very close to zero.
        select measurement.measure,
            array_agg(round(measurement.amount * 1e9) / 1e9 order by batch_run.run_index) as amounts
        from unnest(run_ids) with ordinality as batch_run (id, run_index), lateral (
            select step_count, latency_ms, payload_bytes, input_tokens + output_tokens as tokens, cost_usd
            from aether.runs where workflow = baseline_row.workflow and run_id = batch_run.id offset 0
        ) as run, lateral (
            values ('step_count', step_count::float8), ('latency_ms', latency_ms), ('payload_bytes', payload_bytes),
            ('tokens', tokens), ('cost_usd', cost_usd)
        ) as measurement (measure, amount)
        group by measurement.measure
    ),
    series as materialized (
        select rule.*, aether.append_to_series(baseline_row, measure, amounts, max_samples) as amounts
        from batch_measures inner join aether.regression_thresholds as rule using (measure)
    ),
    candidates as materialized (
        select comparison.run_index, comparison.window_size, measure, kind, margin, amounts[i] as amount,
            comparable_level, earlier_amounts
        from series, unnest(comparisons) as comparison,
            lateral (select cardinality(amounts) - cardinality(run_ids) + comparison.run_index) as series_index (i),
            lateral (
                select least(amounts[i] / ratio, amounts[i] - margin),
                    amounts[i - least(comparison.window_size, max_samples):i - 1] offset 0
            ) as compared (comparable_level, earlier_amounts)
        where comparable_level >= any(earlier_amounts)
    )
    select
        run_index, window_size, kind,
        weight * (
            ln((sample_size + 1) / (match_count + 0.5::float8)) + 2
                * greatest(ln((amount + margin) / (mean + margin)), 0)
        ),
        case when sample_size >= min_record_sample and match_count = 0 then
            case when comparable_level > 2 * maximum then flagged_risk else listed_risk end
        end::float8,
        false, measure, '', amount::text, null, match_count, sample_size, null::integer, mean,
        comparable_level > 2 * maximum, false
    from candidates, lateral (
        select
            count(sample)::integer as sample_size,
            count(*) filter (where sample > comparable_level)::integer as match_count,
            avg(sample) as mean, max(sample) as maximum
        from (select unnest(earlier_amounts) as sample) as samples
    ) as sample_statistics
    where match_count * 10 <= sample_size and sample_size >= least(window_size, 3);
end $$;
