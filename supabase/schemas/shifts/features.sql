-- Significance tests and change-point estimation on a feature history.

-- Runs a G-test for each feature and window size, comparing the rate in the window with the rate before it. Returns
-- the contrasts that reach `threshold` and the minimum effect size.
create function aether.find_shifted_features(history aether.feature_history, window_sizes integer[], threshold float8)
returns setof aether.feature_contrast
language plpgsql immutable set search_path = '' as $$
declare
    min_run_difference constant integer := 4; -- between the observed and the expected hits in the window
    min_rate_difference constant float8 := 0.05;
    run_count constant integer := aether.get_history_length(history);
    all_runs constant varbit := repeat('1', run_count)::varbit;
begin
    return query
    with stored as (
        select *, feature ^@ e'measure\t' as is_measure
        from (
            select unnest(history.features), unnest(history.levels), unnest(history.bitmaps)
        ) as stored (feature, level, bitmap)
        where bit_count(bitmap) >= min_run_difference or feature ^@ e'measure\t'
    ),
    indicators as (
        select feature, level, bitmap as hit_bits, all_runs as observed_bits from stored where not is_measure
        union all
        select
            feature, level, bit_or(bitmap) over (partition by feature order by level desc)::varbit,
            bit_or(bitmap) over (partition by feature)::varbit
        from stored where is_measure
    ),
    varying_features as (
        select *, bit_count(hit_bits)::float8 as k, bit_count(observed_bits)::float8 as n from indicators
        where bit_count(hit_bits) between min_run_difference and bit_count(observed_bits) - min_run_difference
        offset 0
    ),
    window_counts as (
        select
            varying_features.*, window_size,
            bit_count(substring(hit_bits from run_count - window_size + 1))::float8 as k1,
            case
                when n = run_count then window_size
                else bit_count(substring(observed_bits from run_count - window_size + 1))
            end::float8 as n1
        from varying_features, unnest(window_sizes) as window_size offset 0
    ),
    -- G is at most 2 ln 2 (1.39) times Pearson's statistic, which is cheaper and eliminates almost all rows.
    prefiltered as (
        select feature, level, window_size, k - k1 as k0, n - n1 as n0, k1, n1, hit_bits, observed_bits
        from window_counts
        where 1.39::float8 * n * (k1 * n - k * n1) * (k1 * n - k * n1) > threshold * k * (n - k) * n1 * (n - n1)
            and abs(k1 * n - k * n1) >= (n - n1) * greatest(min_run_difference, min_rate_difference * n1)
        offset 0
    )
    select prefiltered.*, g from prefiltered, aether.compute_g_statistic(k0, n0, k1, n1) as g where g >= threshold;
end $$;

-- Returns the shifted features that still reach `threshold` after correcting for non-independent runs, each with its
-- strongest window. G is divided by the larger of the feature's burstiness and over-dispersion before the window. A
-- change must also affect more runs than the workflow's typical burst (the upper quartile over features).
create function aether.find_significant_features(
    history aether.feature_history, window_sizes integer[], threshold float8
) returns setof aether.feature_contrast
language plpgsql immutable set search_path = '' as $$
declare
    min_burst_multiple constant integer := 3;
    max_required_runs constant integer := 60;
    run_count constant integer := aether.get_history_length(history);
    shifted_features constant aether.feature_contrast[] := array(
        select contrast from aether.find_shifted_features(history, window_sizes, threshold) as contrast
        order by evidence desc, feature, level, window_size limit 200
    );
begin
    if cardinality(shifted_features) = 0 then
        return;
    end if;
    return query
    with corrected as materialized (
        select feature, level, window_size, k0, n0, k1, n1, hit_bits, observed_bits, evidence / greatest(
            -- Skipped for a measure with unknown values, which would inflate its autocorrelation.
            case
                when n0 = run_count - window_size
                    then aether.compute_burstiness(substring(hit_bits for run_count - window_size))
            end,
            aether.compute_dispersion(
                substring(hit_bits for run_count - window_size), substring(observed_bits for run_count - window_size)
            )
        ) as evidence
        from unnest(shifted_features)
    ),
    burst_lengths as materialized (
        select window_size, (
            select percentile_disc(0.75) within group (order by aether.compute_burstiness(bits_before))
            from unnest(history.features, history.bitmaps) as stored (feature, bitmap),
                substring(bitmap for run_count - window_size) as bits_before
            where bit_count(bits_before) between 0.1 * (run_count - window_size) and 0.9 * (run_count - window_size)
                and split_part(feature, e'\t', 1) not in ('measure', 'opening', 'ending', 'mark')
        ) as burst_length
        from corrected where evidence >= threshold group by window_size
    )
    select distinct on (feature) corrected.* from corrected inner join burst_lengths using (window_size)
    where evidence >= threshold
        and abs(k1 - n1 * k0 / n0)
            >= least(min_burst_multiple * coalesce(burst_lengths.burst_length, 1), max_required_runs)
    order by feature, evidence desc, level, window_size;
end $$;

-- Recomputes the G statistic of a contrast for another `window_size`.
create function aether.compute_window_g_statistic(contrast aether.feature_contrast, window_size integer) returns float8
language plpgsql immutable strict set search_path = '' as $$
declare
    k constant integer := bit_count(substring(contrast.hit_bits from length(contrast.hit_bits) - window_size + 1));
    n constant integer := bit_count(
        substring(contrast.observed_bits from length(contrast.observed_bits) - window_size + 1)
    );
begin
    return aether.compute_g_statistic(contrast.k0 + contrast.k1 - k, contrast.n0 + contrast.n1 - n, k, n);
end $$;

-- Estimates the change point by maximum likelihood: returns the window size, from 4 to 160 runs, that maximises the
-- summed G statistics of the first five features.
create function aether.estimate_runs_since_onset(shifted_features aether.feature_contrast[]) returns integer
language sql immutable set search_path = '' as $$
    select onset_window
    from unnest(shifted_features[:5]) as contrast,
        generate_series(4, least(160, length(contrast.hit_bits) - 15)) as onset_window
    group by onset_window
    order by round(sum(aether.compute_window_g_statistic(contrast, onset_window))::numeric, 6) desc, onset_window
    limit 1;
$$;
