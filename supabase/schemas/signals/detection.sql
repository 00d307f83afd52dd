-- Per-run anomaly detection: compares a run's evidence with that of the baseline's recent runs. See docs/signals.md.

-- Returns the evidence above which a run is flagged: the empirical 98.5th percentile of `recent_evidence`. A sample
-- that is too small for that percentile uses twice its upper quartile. Once three of its runs have had evidence, the
-- workflow is varied and not merely disturbed, so a run must also exceed them all.
create function aether.compute_flag_threshold(recent_evidence double precision[]) returns double precision
language plpgsql immutable set search_path = '' as $$
declare
    target_flag_rate constant numeric := 0.015;
    min_sample_size constant integer := 50;
    min_varied_runs constant integer := 3;
    sample_size constant integer := cardinality(recent_evidence);
    -- The next run is a record with probability 1 / (sample_size + 1), which is too likely in the first runs.
    record_margin constant double precision := case when sample_size < 16 then 1.3 else 1 end;
    ranked constant double precision[] := array(
        select evidence from (select unnest(recent_evidence) as evidence) as samples
        where evidence > 0 order by evidence desc limit min_sample_size / 4 + 1
    );
begin
    if sample_size >= min_sample_size then
        return ranked[round(target_flag_rate * (sample_size + 1))];
    end if;
    return greatest(
        2 * ranked[sample_size / 4 + 1],
        case when cardinality(ranked) >= min_varied_runs then record_margin * ranked[1] end
    );
end $$;

-- Limits a risk score to severity medium unless the run warrants a notification. A percentile says little about the
-- tail beyond it, so `high` also requires that the strongest finding is unprecedented. A small sample of a varied
-- workflow has not yet seen all that is normal, so it supports neither `high` nor `critical`.
create function aether.limit_risk(risk double precision, is_unprecedented boolean, recent_evidence double precision[])
returns double precision
language plpgsql immutable set search_path = '' as $$
declare
    max_medium_risk constant double precision := 0.64;
    min_sample_size constant integer := 50;
begin
    return case
        when cardinality(recent_evidence) < min_sample_size and 0 < any(recent_evidence)
            or not is_unprecedented and aether.get_severity(risk) <> 'critical' then least(risk, max_medium_risk)
        else risk
    end;
end $$;

-- Returns the minimum risk score of a run whose never-seen writing tools have a total surprisal of `surprisal`: high
-- for one such tool in a long-stable workflow or two in a younger one, and critical for two in a long-stable one.
create function aether.get_side_effect_risk(surprisal double precision) returns double precision
language sql immutable set search_path = '' as $$
    select case when surprisal >= 11 then 0.85 when surprisal >= 5.5 then 0.7 end::double precision;
$$;

-- Maps a risk score to a severity. A run with severity medium or higher is flagged.
create function aether.get_severity(risk double precision) returns text
language plpgsql immutable set search_path = '' as $$
begin
    return case
        when risk > 0.8 then 'critical' when risk > 0.65 then 'high' when risk > 0.5 then 'medium'
        when risk > 0.4 then 'low' else 'info'
    end;
end $$;

-- Scores each run against its baseline and adds the runs to the baseline. A run's evidence is the Euclidean norm of
-- the strongest finding of each signal kind. Its risk score is evidence / (evidence + threshold).
create function aether.detect_signals(baseline_row aether.baselines, run_ids text[])
returns table (
    run_id text, risk_score real, severity text, baseline_run_count integer, signals jsonb, explanations jsonb
)
language plpgsql set search_path = '' set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_column
declare
    threshold_floor_factor constant double precision := 0.225; -- 90% of the dimension weight 0.25
    explained_weight constant double precision := 0.25;
    min_listed_risk constant double precision := 0.4; -- severity low
    max_window_size constant integer := aether.get_baseline_window_size();
    comparisons constant aether.baseline_comparison[] := aether.build_comparisons(baseline_row, run_ids);
    findings constant aether.finding[] := array(
        select finding from aether.compute_fact_findings(baseline_row, run_ids, comparisons) as finding
        union all
        select finding from aether.compute_measure_findings(baseline_row, run_ids, comparisons) as finding
    );
begin
    return query
    with kind_totals as (
        select run_index, window_size, is_configuration, max(weighted_evidence) as evidence,
            max(evidence) as full_evidence,
            greatest(max(min_risk), aether.get_side_effect_risk(
                sum(weighted_evidence) filter (where source = 'side_effect' and is_unprecedented)
            )) as min_risk,
            max(weighted_evidence) filter (where is_unprecedented) as unprecedented_evidence,
            array_agg(finding) as kind_findings
        from unnest(findings) as finding,
            lateral (
                select evidence * case when is_explained then explained_weight else 1 end
            ) as weighted (weighted_evidence)
        group by run_index, window_size, kind, is_configuration
    ),
    run_totals as materialized (
        select
            comparison.*, total.max_evidence, total.min_risk,
            coalesce(total.unprecedented_evidence >= total.max_evidence, false) as is_unprecedented,
            -- Rounded, so that floating-point summation order cannot decide a tie with the threshold.
            coalesce(round(sqrt(total.sum_of_squares) * 1e4) / 1e4, 0) as evidence,
            coalesce(round(sqrt(total.full_sum_of_squares) * 1e4) / 1e4, 0) as full_evidence
        from unnest(comparisons) as comparison left join (
            select
                run_index, window_size, sum(evidence * evidence) filter (where not is_configuration) as sum_of_squares,
                sum(full_evidence * full_evidence) filter (where not is_configuration) as full_sum_of_squares,
                max(evidence) filter (where not is_configuration) as max_evidence, max(min_risk) as min_risk,
                max(unprecedented_evidence) filter (where not is_configuration) as unprecedented_evidence
            from kind_totals group by run_index, window_size
        ) as total using (run_index, window_size)
    ),
    -- More values are new in a narrow window, so narrow-window runs must also exceed their own series' threshold.
    -- A series has explained facts at full weight, or the threshold would fall until they were flagged again.
    evidence_series as materialized (
        select
            is_default_window, array_agg(run_index order by run_index) as run_indexes, aether.append_to_series(
                baseline_row, case when is_default_window then 'evidence' else 'narrow_evidence' end,
                array_agg(full_evidence order by run_index), max_window_size
            ) as series
        from run_totals group by is_default_window
    ),
    scored_runs as materialized (
        select run_totals.*, case when evidence = 0 then 0 else (
            -- The floor is 90% of the evidence of one new value in a constant baseline.
            select min(aether.limit_risk(evidence / (evidence + greatest(
                threshold_floor_factor * ln(2::float8 * (window_size + 1)),
                aether.compute_flag_threshold(recent_evidence)
            )), is_unprecedented, recent_evidence))
            from evidence_series as window_series,
                lateral (
                    select cardinality(series) - cardinality(run_indexes) + array_position(run_indexes, run_index)
                ) as series_index (i),
                lateral (select series[i - window_size:i - 1] offset 0) as earlier_runs (recent_evidence)
            where window_series.is_default_window or not run_totals.is_default_window
        ) end as risk
        from run_totals where is_reported
    ),
    reported_signals as (
        -- The strongest kind gets the run's odds; other kinds are scaled by their relative evidence.
        select run_index, array_agg(
            (kind_findings, greatest(kind_totals.min_risk, odds / (1 + odds)))::aether.signal
        ) as run_signals
        from scored_runs inner join kind_totals using (run_index, window_size),
            lateral (
                select risk / (1 - risk) * kind_totals.evidence / max_evidence * (not is_configuration)::integer
            ) as scaled (odds)
        where is_warm and (kind_totals.min_risk is not null or risk > min_listed_risk)
        group by run_index
    )
    select
        run_ids[run_index], overall_risk::real, aether.get_severity(overall_risk), window_size,
        coalesce(explained.signals, '[]'), coalesce(explained.explanations, '[]')
    from scored_runs left join reported_signals using (run_index)
    left join lateral aether.explain_signals(baseline_row, run_ids, run_index, run_signals) as explained on true,
        lateral (select case when is_warm then greatest(risk, min_risk) else 0 end) as combined (overall_risk)
    where (select count(series) > 0 from evidence_series); -- forces the series update even if no run reads it
end $$;
