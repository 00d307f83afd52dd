-- Comparing a candidate variant's runs with the control runs that ran beside them.

-- Returns the variants of the runs at `positions`. A run without a workflow version has the empty version.
create function aether.get_run_variants(baseline_row aether.baselines, positions bigint[])
returns table (run_position bigint, key bigint, kind text, subject text, value text)
language plpgsql stable set search_path = '' as $$
begin
    return query
    select positions[run.run_index], hashtextextended(fact, 0), part[1], part[2], part[3]
    from aether.get_runs_at_positions(baseline_row, positions) as run, lateral (
        select e'workflow_version\t\t' || coalesce(run.workflow_version, '')
        union all
        select fact from (select unnest(run.facts) as fact) as run_facts
        where fact ^@ e'model\t' or fact ^@ e'prompt\t'
    ) as variant_facts (fact), string_to_array(fact, e'\t') as part;
end $$;

-- Returns a feature for each tool that the last `window_size` runs skip. A tool is skipped in a run that lacks it but
-- calls a tool that it accompanied in at least 98% of 10 or more earlier runs. The subject lists up to three of those.
create function aether.find_skipped_tools(history aether.feature_history, window_size integer) returns text[]
language sql immutable set search_path = '' as $$
    with tools as materialized (
        select split_part(feature, e'\t', 3) as tool, substring(bitmap for length(bitmap) - window_size) as bits_before,
            substring(bitmap from length(bitmap) - window_size + 1) as bits_after
        from unnest(history.features, history.bitmaps) as stored (feature, bitmap)
        where feature ^@ e'tool\t' and bit_count(substring(bitmap for length(bitmap) - window_size)) >= 10
    )
    select array(
        select concat_ws(e'\t', 'skipped_tool', array_to_string(
            (array_agg(dependent.tool order by skip_count desc, dependent.tool))[:3], ' or '
        ), prerequisite.tool)
        from tools as prerequisite, tools as dependent,
            bit_count(dependent.bits_after & ~prerequisite.bits_after) as skip_count
        where skip_count > 0
            and 50 * bit_count(dependent.bits_before & ~prerequisite.bits_before) <= bit_count(dependent.bits_before)
        group by prerequisite.tool
    );
$$;

-- Adds the bitmaps of `skipped_tools`, which are features from find_skipped_tools, to a history.
create function aether.add_skipped_tools(history aether.feature_history, skipped_tools text[])
returns aether.feature_history
language sql immutable set search_path = '' as $$
    select history.positions, history.features || array_agg(skipped_tool collate "C"), history.levels || array_agg(0),
        history.bitmaps || array_agg(skip_bits)
    from unnest(skipped_tools) as skipped_tool, string_to_array(skipped_tool, e'\t') as part, lateral (
        select (bit_or(bitmap) filter (where feature <> e'tool\t\t' || part[3]) & ~coalesce(
            bit_or(bitmap) filter (where feature = e'tool\t\t' || part[3]),
            repeat('0', aether.get_history_length(history))::varbit
        ))::varbit
        from unnest(history.features, history.bitmaps) as stored (feature, bitmap)
        where feature ^@ e'tool\t' and substring(feature from 7) = any(string_to_array(part[2], ' or ') || part[3])
    ) as derived (skip_bits)
    where skip_bits is not null;
$$;

-- Selects the control for a candidate: the older variant of its kind and subject that has most of the other runs at
-- `recent_positions` since `candidate_positions` began. A variant that the candidate's own runs also have is not one
-- that it replaces. Returns nulls if there are too few such runs, as after an immediate full rollout.
create function aether.select_control_runs(
    baseline_row aether.baselines, candidate aether.variants, candidate_positions bigint[], recent_positions bigint[],
    out control_name text, out control_positions bigint[]
)
language plpgsql stable set search_path = '' as $$
declare
    min_control_runs constant integer := 20;
    other_positions constant bigint[] := array(
        select run_position from unnest(recent_positions) as run_position
        where run_position > candidate_positions[1] and run_position <> all(candidate_positions)
    );
begin
    if cardinality(other_positions) < min_control_runs then
        return;
    end if;
    select aether.prefix_with_noun(control.subject, control.value),
        array_agg(run_position order by run_position) filter (where is_other)
    into control_name, control_positions
    from aether.get_run_variants(baseline_row, other_positions || candidate_positions) as observed
    inner join aether.variants as control using (key),
        lateral (select run_position <> all(candidate_positions)) as membership (is_other)
    where control.workflow = baseline_row.workflow and control.baseline = baseline_row.id
        and (control.kind, control.subject) = (candidate.kind, candidate.subject)
        and control.first_position < candidate.first_position
    group by control.subject, control.value
    having count(*) filter (where is_other) >= min_control_runs
        and 10 * count(*) filter (where not is_other) <= cardinality(candidate_positions)
    order by count(*) desc, control.value limit 1;
end $$;

create type aether.control_comparison as (
    control_name text,
    history aether.feature_history, -- the control runs followed by the candidate's
    report aether.shift_report -- null if they do not differ, or if the candidate's inputs explain the difference
);

-- Tests a candidate's latest runs against its control runs, with the G-test and effect sizes of shift detection.
-- Returns null if there is no control or no significant difference.
create function aether.compare_with_control(
    baseline_row aether.baselines, candidate aether.variants, recent_positions bigint[], threshold float8
) returns aether.control_comparison
language plpgsql stable set search_path = '' as $$
declare
    max_candidate_runs constant integer := 120;
    candidate_positions constant bigint[] :=
        candidate.positions[cardinality(candidate.positions) - max_candidate_runs + 1:];
    control_name text;
    control_positions bigint[];
    history aether.feature_history;
    report aether.shift_report;
    window_size integer;
    shifted_features aether.feature_contrast[];
    input_marker text;
begin
    select * into control_name, control_positions
    from aether.select_control_runs(baseline_row, candidate, candidate_positions, recent_positions);
    if control_positions is null then
        return null;
    end if;
    history := aether.build_feature_history(baseline_row, candidate_positions);
    window_size := aether.get_history_length(history);
    history := aether.concat_histories(
        aether.build_feature_history(baseline_row, control_positions), history,
        cardinality(control_positions) + window_size
    );
    history := aether.add_skipped_tools(history, aether.find_skipped_tools(history, window_size));
    shifted_features := array(
        select contrast from aether.find_significant_features(history, array[window_size], threshold) as contrast
    );
    if cardinality(shifted_features) = 0 then
        return null;
    end if;

    report := aether.build_shift_report(baseline_row, history, window_size, threshold, false);
    input_marker := jsonb_path_query_first(report.causes, '$[*] ? (@.kind == "input_mix")') ->> 'name';
    if input_marker is not null
        and aether.is_explained_by_inputs(baseline_row, history.positions, shifted_features, input_marker, threshold)
    then
        report := null;
    elsif report.window_size is not null then
        report.description := format(
            '%s %s differs from %s: %s', replace(candidate.kind, '_', ' '),
            aether.prefix_with_noun(candidate.subject, candidate.value),
            coalesce(nullif(control_name, ''), 'runs without a version'), report.description
        );
    end if;
    return row(control_name, history, report)::aether.control_comparison;
end $$;
