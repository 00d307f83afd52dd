-- Attributing a shift to a change in configuration or in the input mix.

-- Finds candidate causes of a shift by G-testing configuration and inputs between the last `window_size` runs and the
-- `lookback_runs` before them. Returns the strongest value of each kind. A value whose rate rose ranks before one
-- whose rate fell, and configuration ranks before inputs. Input words are numerous, so their threshold is higher.
--
-- The rate of a branch-specific model or prompt follows the rate of its branch, which is an effect and not a cause. A
-- previously seen value therefore counts only if it replaced another version or disappeared.
create function aether.find_shift_causes(
    baseline_row aether.baselines, positions bigint[], window_size integer, lookback_runs integer
) returns jsonb
language sql stable set search_path = '' as $$
    with sampled_runs as materialized (
        select *, run_index > cardinality(positions) - window_size as is_after_onset,
            run_index > cardinality(positions) - window_size - lookback_runs as is_in_lookback
        from aether.get_runs_at_positions(baseline_row, positions)
    ),
    run_attributes as (
        select run_index, run_id, is_after_onset, is_in_lookback, kind, subject, name from sampled_runs, lateral (
            select part[1], part[2], aether.prefix_with_noun(part[2], part[3])
            from (select unnest(facts) as fact) as run_facts, string_to_array(fact, e'\t') as part
            where split_part(fact, e'\t', 1) in ('model', 'prompt', 'dataset', 'dataset_schema', 'input_schema')
            union all
            select 'workflow_version', '', workflow_version where workflow_version is not null
            union all
            select distinct 'input', '', string_to_table(substring(key from 8), ' ')
            from jsonb_object_keys(measures) as key where key like e'input\t%'
        ) as recorded (kind, subject, name)
    ),
    attribute_counts as (
        select
            case when kind like 'input%' then 'input_mix' else replace(kind, '_schema', '') end as kind,
            kind as source, subject, name,
            count(*) filter (where is_in_lookback and not is_after_onset)::float8 as k0,
            count(*) filter (where is_after_onset)::float8 as k1,
            (select count(*)::float8 from sampled_runs where is_in_lookback and not is_after_onset) as n0,
            (select count(*)::float8 from sampled_runs where is_after_onset) as n1,
            -- A value is new if it first occurs after the 10th run and after the first half of the lookback.
            case
                when min(run_index) > greatest(10, cardinality(positions) - window_size - lookback_runs / 2)
                    then min(run_index)
            end as first_run_index
        from run_attributes group by run_attributes.kind, subject, name having count(*) >= 3
    ),
    with_displacement as (
        select *, sum(greatest(k0 / nullif(n0, 0) - k1 / nullif(n1, 0), 0))
            over (partition by source, subject) as displaced_rate
        from attribute_counts
    ),
    strongest_per_kind as (
        select distinct on (kind) with_displacement.*, g,
            (select run_id from sampled_runs where run_index = first_run_index) as first_run_id
        from with_displacement, aether.compute_g_statistic(k0, n0, k1, n1) as g,
            (values (10, 20)) as thresholds (min_g, min_input_word_g)
        where g >= case source when 'input' then min_input_word_g else min_g end and (
            kind = 'input_mix' or k0 = 0 or k1 = 0 or first_run_index is not null
            or k1 / nullif(n1, 0) - k0 / nullif(n0, 0) between 0 and 2 * displaced_rate
        )
        order by kind, k1 * n0 > k0 * n1 desc, g desc, length(name) desc, name collate "C"
    )
    select coalesce(jsonb_agg(jsonb_build_object(
        'kind', kind, 'name', name, 'before', k0 / n0, 'after', k1 / n1, 'first_run_id', first_run_id,
        'label', case when kind <> 'input_mix' and first_run_id is not null then noun || ' ' || name end,
        'summary', case
            when source = 'input' then format('Inputs changed: "%s" is %s.', name, rates)
            when source = 'input_schema' then format('Inputs changed: `%s` is %s.', name, rates)
            when first_run_id is not null then aether.format_first_appearance(noun || ' ' || name, first_run_id)
            else format('%s %s is used %s.', noun, name, rates)
        end
    ) order by kind = 'input_mix', g desc, array_position('{model,prompt,dataset}', kind)), '[]')
    from strongest_per_kind, aether.format_rate_change(k0, n0, k1, n1) as rates,
        concat(upper(left(source, 1)), replace(substring(source from 2), '_', ' ')) as noun;
$$;

-- Tests by stratification whether a change in the input mix explains the shifted features. Runs are grouped by input
-- if it repeats, and otherwise by whether they contain `input_marker`, the input word or field that shifted most. The
-- expected rate applies each group's earlier rate to the new mix. Returns false if, for some feature, over half of
-- the change and 75% of `threshold` remain; true if on average at least half is explained; otherwise null.
create function aether.is_explained_by_inputs(
    baseline_row aether.baselines, positions bigint[], shifted_features aether.feature_contrast[], input_marker text,
    threshold float8
) returns boolean
language sql stable set search_path = '' as $$
    with inputs as (
        select run_index, facts,
            (select key from jsonb_object_keys(measures) as key where key like e'input\t%') as input_signature
        from aether.get_runs_at_positions(baseline_row, positions)
    ),
    grouped_runs as materialized (
        select run_index, case
            when count(input_signature) over (partition by input_signature) > 1 then input_signature
            when input_marker = any(string_to_array(substring(input_signature from 8), ' ')) then 'marked'
            when e'input_schema\t\t' || input_marker = any(facts) then 'marked'
        end as input_group
        from inputs
    ),
    by_group as (
        select
            contrast.feature, contrast.k0, contrast.n0, contrast.k1, contrast.n1,
            count(*) filter (where is_after_onset) as run_count, coalesce(
                avg(get_bit(contrast.hit_bits, run_index - 1)) filter (where not is_after_onset),
                avg(get_bit(contrast.hit_bits, run_index - 1))
            ) as baseline_rate
        from unnest(shifted_features) as contrast, grouped_runs,
            lateral (select run_index > cardinality(positions) - contrast.window_size) as split (is_after_onset)
        where get_bit(contrast.observed_bits, run_index - 1) = 1
        group by contrast.feature, contrast.k0, contrast.n0, contrast.k1, contrast.n1, input_group
    ),
    adjusted as (
        select k0, n0, k1, n1, (sum(run_count * baseline_rate) / nullif(sum(run_count), 0))::float8 as expected
        from by_group group by feature, k0, n0, k1, n1
    )
    select case
        when bool_or(
            explained_share < 0.5 and aether.compute_g_statistic(expected * n0, n0, k1, n1) >= 0.75 * threshold
        ) then false
        when avg(explained_share) >= 0.5 then true
    end
    from adjusted, lateral (select (expected - k0 / n0) / (k1 / n1 - k0 / n0)) as attribution (explained_share);
$$;
