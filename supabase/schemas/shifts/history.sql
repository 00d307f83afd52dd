-- Building and combining feature histories (aether.feature_history).

-- Returns the runs at `positions`; run_index is the index in that array. Deleted runs are skipped, and only the first
-- 2,000 facts of a run are returned.
create function aether.get_runs_at_positions(baseline_row aether.baselines, positions bigint[])
returns table (
    run_index integer, run_id text, started_at timestamptz, workflow_version text, facts text[], measures jsonb
)
language plpgsql stable set search_path = '' as $$
begin
    return query
    select requested.run_index::integer, run.*
    from unnest(positions) with ordinality as requested (position, run_index), lateral (
        select
            r.run_id::text collate "default", r.started_at, r.workflow_version, r.facts[:2000] collate "default",
            r.measures || jsonb_strip_nulls(jsonb_build_object(
                'steps', r.step_count, 'latency_ms', r.latency_ms, 'input_tokens', r.input_tokens,
                'output_tokens', r.output_tokens, 'cost_usd', r.cost_usd
            ))
        from aether.runs as r
        where r.workflow = baseline_row.workflow and r.run_id = (
            select a.run_id from aether.assessments as a
            where a.baseline = baseline_row.id and a.position = requested.position
        )
        limit 1
    ) as run;
end $$;

-- Reads the runs at `positions` once, for shift detection and for canary analysis.
create function aether.read_run_features(baseline_row aether.baselines, positions bigint[]) returns aether.run_features
language plpgsql stable set search_path = '' as $$
declare
    levels_per_doubling constant integer := 3;
    zero_level constant integer := -9999; -- the level of a measure that is not positive
    history aether.feature_history;
    variant_history aether.feature_history;
begin
    with sampled_runs as materialized (
        select
            positions[run_index] as position, measures,
            facts || (e'workflow_version\t\t' || coalesce(workflow_version, '')) as facts,
            set_bit(repeat('0', (count(*) over ())::integer)::varbit, (row_number() over ())::integer - 1, 1) as run_bit
        from aether.get_runs_at_positions(baseline_row, positions)
    ),
    run_features as (
        select unnest(facts) as feature, 0 as level, run_bit from sampled_runs
        union all
        select
            case
                when strpos(key, e'\t') = 0 then e'measure\t\t' || key
                -- Hashed, because an answer can start with a person's name and a history outlives its runs.
                when key ^@ e'opening\t' then e'opening\t\t' || left(md5(key), 8)
                else key
            end,
            case when strpos(key, e'\t') > 0 then 0 else coalesce(floor(
                levels_per_doubling * ln(nullif(greatest((measures -> key)::float8, 0), 0)) / ln(2::float8) + 1e-9
            )::integer, zero_level) end,
            run_bit
        from (select jsonb_object_keys(measures) as key, measures, run_bit from sampled_runs) as run_measures
    ),
    features as (
        select feature, level, bit_or(run_bit)::varbit as bitmap,
            split_part(feature, e'\t', 1) in (select dimension from aether.feature_dimensions) as is_monitored,
            split_part(feature, e'\t', 1) in ('workflow_version', 'model', 'prompt') as is_variant
        from run_features group by feature, level offset 0
    )
    select
        array(select position from sampled_runs), array_agg(feature) filter (where is_monitored),
        array_agg(level) filter (where is_monitored), array_agg(bitmap) filter (where is_monitored),
        array_agg(feature) filter (where is_variant), array_agg(bitmap) filter (where is_variant)
    into history.positions, history.features, history.levels, history.bitmaps, variant_history.features,
        variant_history.bitmaps
    from features;
    variant_history.positions := history.positions;
    return row(history, variant_history)::aether.run_features;
end $$;

-- Builds a history from the runs at `positions`.
create function aether.build_feature_history(baseline_row aether.baselines, positions bigint[])
returns aether.feature_history
language plpgsql stable set search_path = '' as $$
begin
    return (aether.read_run_features(baseline_row, positions)).history;
end $$;

-- Returns the number of runs in a history.
create function aether.get_history_length(history aether.feature_history) returns integer
language plpgsql immutable set search_path = '' as $$
begin
    return coalesce(cardinality(history.positions), 0);
end $$;

-- Concatenates two histories, drops the last `dropped_runs` runs and keeps the last `max_runs` of the rest. Beyond
-- max_features, the least frequent features are dropped.
create function aether.concat_histories(
    older aether.feature_history, newer aether.feature_history, max_runs integer, dropped_runs integer default 0
) returns aether.feature_history
language plpgsql immutable set search_path = '' as $$
declare
    older_zeros constant varbit := repeat('0', aether.get_history_length(older))::varbit;
    newer_zeros constant varbit := repeat('0', aether.get_history_length(newer))::varbit;
    last_kept constant integer := length(older_zeros || newer_zeros) - dropped_runs;
    first_kept constant integer := greatest(1, last_kept - max_runs + 1);
    max_features constant integer := 2000;
    history aether.feature_history;
begin
    select (older.positions || newer.positions)[first_kept:last_kept],
        array_agg(feature), array_agg(level), array_agg(bitmap)
    into history
    from (
        select feature, level, substring(
            coalesce(older_feature.bitmap, older_zeros) || coalesce(newer_feature.bitmap, newer_zeros)
            from first_kept for last_kept - first_kept + 1
        )::varbit as bitmap
        from (
            select unnest(older.features), unnest(older.levels), unnest(older.bitmaps)
        ) as older_feature (feature, level, bitmap)
        full join (
            select unnest(newer.features), unnest(newer.levels), unnest(newer.bitmaps)
        ) as newer_feature (feature, level, bitmap) using (feature, level)
        offset 0
    ) as joined
    where bit_count(bitmap) > 0;
    if cardinality(history.levels) > max_features then
        select history.positions, array_agg(feature), array_agg(level), array_agg(bitmap) into history
        from (
            select * from unnest(history.features, history.levels, history.bitmaps) as stored (feature, level, bitmap)
            order by bit_count(bitmap) desc, feature, level limit max_features
        ) as most_frequent;
    end if;
    return history;
end $$;
