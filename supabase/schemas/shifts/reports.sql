-- Shift reports: the features that changed, their effect sizes and the severity.

-- Returns a measure's medians before and after a shift, or its means if only those changed enough. Returns no row for
-- a change under 25%. Latency must increase, by 50% and 100 ms.
create function aether.compute_material_change(
    measure text, values_before float8[], values_after float8[], has_increased boolean
) returns table (before_value float8, after_value float8)
language sql immutable set search_path = '' as $$
    select old_value, new_value
    from (
        select percentile_cont(0.5) within group (order by sample) as median, avg(sample)
        from unnest(values_before) as sample
    ) as before_statistics,
        (
            select percentile_cont(0.5) within group (order by sample) as median, avg(sample)
            from unnest(values_after) as sample
        ) as after_statistics,
        lateral (
            values (1, before_statistics.median, after_statistics.median),
                (2, before_statistics.avg, after_statistics.avg)
        ) as candidates (rank, old_value, new_value),
        (values (1.25, 1.5, 100)) as thresholds (min_ratio, min_latency_ratio, min_latency_increase_ms)
    where case
        when measure = 'latency_ms' then has_increased
            and new_value > min_latency_ratio * old_value and new_value > old_value + min_latency_increase_ms
        when has_increased then new_value > min_ratio * old_value
        else old_value > min_ratio * new_value
    end
    order by rank limit 1;
$$;

-- Formats the rates before (k0 / n0) and after (k1 / n1) a shift.
create function aether.format_rate_change(k0 float8, n0 float8, k1 float8, n1 float8) returns text
language sql immutable set search_path = '' as $$
    select format('in %s%% of runs (was %s%%)', round(100 * k1 / n1), round(100 * k0 / n0));
$$;

-- Whether a tool's runs are nearly consecutive, as when one user retries, even if other runs have followed since.
create function aether.has_tool_burst(contrasts aether.feature_contrast[]) returns boolean
language sql immutable set search_path = '' as $$
    select exists (
        select from unnest(contrasts) as contrast
        where starts_with(contrast.feature, e'tool\t') and contrast.k0 = 0
            and contrast.k1 >= 0.8 * length(btrim(contrast.hit_bits::text, '0'))
    );
$$;

-- Whether some runs, at least 6, call a tool that none of 150 earlier runs did. That shows a new topic or capability,
-- and not a fluctuation in the mix of inputs. A burst of one task has the tool in nearly every run.
create function aether.has_new_tool(changes jsonb) returns boolean
language sql immutable set search_path = '' as $$
    select changes @? '$[*] ? (
        @.dimension == "tool" && @.before == 0 && @.before_runs >= 150 && @.after < 0.8 && @.after * @.after_runs > 5.5
    )';
$$;

-- Describes how the last `p_window_size` runs of `history` differ from the earlier ones. Returns null if no feature
-- has a significant change of sufficient size.
create function aether.build_shift_report(
    baseline_row aether.baselines, history aether.feature_history, p_window_size integer, threshold float8,
    is_abrupt boolean
) returns aether.shift_report
language plpgsql stable set search_path = '' as $$
declare
    abrupt_lookback_runs constant integer := 60;
    min_earlier_runs constant integer := 10; -- undeleted runs before the window, to attribute a cause
    run_count constant integer := aether.get_history_length(history);
    measure_labels constant jsonb := '{
        "steps": "number of steps", "model_turns": "number of model turns", "tool_calls": "number of tool calls",
        "repeated_calls": "number of repeated calls", "failed_steps": "number of failed steps",
        "calls_per_turn": "number of calls per turn", "turns_with_text": "share of tool turns with text",
        "answer_lines": "number of lines in the answer", "latency_ms": "latency", "cost_usd": "cost of a run",
        "input_tokens": "number of input tokens", "output_tokens": "number of output tokens"
    }'::jsonb;
    report aether.shift_report;
    shifted_features aether.feature_contrast[];
    clauses text[];
    input_cause jsonb;
    has_more_failures boolean;
    has_earlier_runs boolean;
begin
    with sampled_runs as materialized (
        select run_index, measures from aether.get_runs_at_positions(baseline_row, history.positions)
    ),
    material_changes as materialized (
        select
            contrast, part[1] as dimension, part[2] as subject, part[3] as value, has_increased, amounts.*,
            drop_if_redundant,
            case
                when part[1] = 'measure' then coalesce(measure_labels ->> part[3], replace(part[3], '_', ' '))
                when part[1] = 'opening' then format(template, '', coalesce((
                    select substring(key from 10) from sampled_runs, jsonb_object_keys(measures) as key
                    where key like e'opening\t%' and left(md5(key), 8) = part[3] limit 1
                ), '(words from deleted runs)'))
                else format(template, part[2], part[3])
            end as label,
            row_number() over (
                order by weight >= 2 desc,
                    -- What an operator can act on ranks before wording.
                    case
                        when part[1] = 'measure' and part[3] in ('cost_usd', 'latency_ms') then 1
                        when part[1] in ('opening', 'ending', 'mark') then 3
                        when part[1] = 'measure' and part[3] = 'answer_length' then 3
                        when part[1] = 'measure' and part[3] ~ '_length$|^answer_lines$|^turns_with_text$' then 4
                        else 2
                    end,
                    round((weight * contrast.evidence)::numeric, 6) desc, has_increased desc, contrast.feature
            ) as rank
        from aether.find_significant_features(history, array[p_window_size], threshold) as contrast
        cross join string_to_array(contrast.feature, e'\t') as part
        cross join lateral (select contrast.k1 * contrast.n0 > contrast.k0 * contrast.n1) as direction (has_increased)
        inner join aether.feature_dimensions on dimension = part[1]
        left join lateral (
            select change.* from (
                select
                    array_agg((measures -> part[3])::float8)
                        filter (where run_index <= run_count - p_window_size) as values_before,
                    array_agg((measures -> part[3])::float8)
                        filter (where run_index > run_count - p_window_size) as values_after
                from sampled_runs where part[1] = 'measure'
            ) as measured, aether.compute_material_change(part[3], values_before, values_after, has_increased) as change
        ) as amounts on true
        where part[1] <> 'measure' or amounts.after_value is not null
    ),
    reported_changes as (
        select *, first_value(dimension) over (order by rank) as leading_dimension from material_changes as candidate
        where not (drop_if_redundant and exists (
            select from material_changes as higher_ranked
            where higher_ranked.rank < candidate.rank and higher_ranked.dimension <> 'measure'
                and (higher_ranked.contrast).hit_bits in ((candidate.contrast).hit_bits, ~(candidate.contrast).hit_bits)
        ))
        order by rank limit 8
    )
    select
        array_agg(contrast order by rank),
        array_agg(case
            when dimension = 'measure' then format(
                'the typical %s is %s (was %s)', label, aether.format_measure(value, after_value),
                aether.format_measure(value, before_value)
            )
            else label || ' ' || aether.format_rate_change((contrast).k0, (contrast).n0, (contrast).k1, (contrast).n1)
        end order by rank) filter (where rank = 1 or dimension <> leading_dimension),
        bool_or(has_increased and (
            dimension = 'tool_failure' or (contrast).feature in (e'status\t\tfailed', e'measure\t\tfailed_steps')
        )),
        jsonb_agg(jsonb_build_object(
            'dimension', dimension, 'subject', subject, 'value', value, 'level', (contrast).level,
            'label', label || case
                when dimension = 'measure'
                    then ' at least ' || aether.format_measure(value, 2 ^ ((contrast).level / 3::float8))
                else ''
            end,
            'before', (contrast).k0 / (contrast).n0, 'after', (contrast).k1 / (contrast).n1,
            'before_runs', (contrast).n0, 'after_runs', (contrast).n1,
            'before_value', before_value, 'after_value', after_value,
            'p_value', 2 * aether.compute_normal_tail(sqrt((contrast).evidence))
        ) order by rank),
        (select count(*) >= min_earlier_runs from sampled_runs where run_index <= run_count - p_window_size)
    into shifted_features, clauses, has_more_failures, report.changes, has_earlier_runs
    from reported_changes;
    if shifted_features is null then
        return null;
    end if;

    -- A change long before an abrupt onset is not a candidate cause.
    report.causes := aether.find_shift_causes(
        baseline_row, history.positions, p_window_size, case when is_abrupt then abrupt_lookback_runs else run_count end
    );
    if report.causes = '[]' and aether.has_new_tool(report.changes) then
        -- In its first few runs, a new topic's word is significant only against the whole history.
        report.causes := jsonb_path_query_array(
            aether.find_shift_causes(baseline_row, history.positions, p_window_size, run_count),
            '$[*] ? (@.kind == "input_mix")'
        );
    end if;
    if has_more_failures then
        -- A run that fails early skips its later models and prompts, so their absence is not a cause.
        report.causes := jsonb_path_query_array(report.causes, '$[*] ? (@.kind == "input_mix" || @.after > 0)');
    end if;
    input_cause := jsonb_path_query_first(report.causes, '$[*] ? (@.kind == "input_mix")');
    report.is_input_driven := has_earlier_runs
        and not report.causes @? '$[*] ? (@.kind != "input_mix" && @.first_run_id != null)'
        and aether.is_explained_by_inputs(
            baseline_row, history.positions, shifted_features, input_cause ->> 'name', threshold
        );
    if report.is_input_driven then
        report.causes := coalesce(
            input_cause,
            '{"kind": "input_mix", "name": null, "before": null, "after": null, "first_run_id": null,
              "summary": "The mix of inputs changed."}'
        ) || jsonb_path_query_array(report.causes, '$[*] ? (@.kind != "input_mix")');
    end if;
    report.window_size := p_window_size;
    report.leading_change := shifted_features[1];
    report.severity := case when has_more_failures then 'high' when report.is_input_driven then 'low' else 'medium' end;
    report.description := array_to_string(clauses[:2], ', and ') || '. ' || case
        when report.causes <> '[]' then ''
        when has_earlier_runs
            then 'Nothing recorded changed with it: no model, prompt, dataset, workflow version or mix of inputs.'
        else 'The earlier runs have been deleted, so the cause is unknown.'
    end;
    return report;
end $$;
