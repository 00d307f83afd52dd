-- Signal summaries and explanations: the run's state, the baseline's state and the supporting facts.

-- Formats a finding as two sentences: `run_summary` about the run and `baseline_summary` about the baseline.
-- `flow` is the run's detail of an argument flow.
create function aether.describe_finding(
    finding aether.finding, flow jsonb, out run_summary text, out baseline_summary text
)
language plpgsql stable set search_path = '' as $$
declare
    measure_rule aether.regression_thresholds;
    dimension_rule aether.dimensions;
begin
    select * into measure_rule from aether.regression_thresholds where measure = finding.source;
    if found then
        run_summary := format(
            measure_rule.template || ', against a mean of %s in the last %s runs.',
            aether.format_measure(finding.source, finding.value::float8),
            aether.format_measure(finding.source, finding.mean), finding.sample_size
        );
        baseline_summary := format(
            '%s of those %s runs came near that.', coalesce(nullif(finding.match_count, 0)::text, 'None'),
            finding.sample_size
        );
        return;
    end if;
    select * into dimension_rule from aether.dimensions where dimension = finding.source;
    run_summary := coalesce(flow ->> 'summary', aether.describe_fact(finding.source, finding.subject, finding.value));
    run_summary := run_summary || case
        when flow is not null then format(
            '. That flow is in %s of the %s runs before.', coalesce('only ' || nullif(finding.match_count, 0), 'none'),
            finding.window_size
        )
        -- The value is the rare part, and it is a digest that cannot be displayed.
        when dimension_rule.is_digest and dimension_rule.alert_group_by = 'subject'
            then format(
                ', seen in %s of the %s runs before.', coalesce('only ' || nullif(finding.match_count, 0), 'none'),
                finding.window_size
            )
        when finding.match_count = 0 then format(' for the first time in %s runs.', finding.window_size + 1)
        when finding.is_configuration then ' again after a long gap.'
        else format(' in this run and only %s of the %s before it.', finding.match_count, finding.window_size)
    end;
    baseline_summary := format(
        '%s of the last %s %s brought anything new here.',
        coalesce(nullif(finding.novelty_count, 0)::text, 'None'), finding.sample_size,
        case dimension_rule.rarity_basis when 'uses' then 'comparable runs' else 'runs' end
    );
end $$;

-- Builds the signals and explanations of the run at `p_run_index`, strongest first. The baseline state is read from
-- the 20 preceding runs, because aether.facts already includes the later runs of the batch.
create function aether.explain_signals(
    baseline_row aether.baselines, run_ids text[], p_run_index integer, run_signals aether.signal[]
) returns table (signals jsonb, explanations jsonb)
language plpgsql stable strict set search_path = '' as $$
declare
    sampled_run_count constant integer := least(20, run_signals[1].findings[1].window_size);
begin
    return query
    with ranked_findings as materialized (
        select
            signal.score, finding, finding.kind, finding.source, finding.subject, row_number() over (
                -- On a tie, write_target ranks before target, because it also identifies the tool.
                partition by finding.kind
                order by finding.is_explained, finding.evidence desc, finding.source = 'target', finding.source,
                    finding.subject collate "C", finding.value collate "C"
            ) as rank
        from unnest(run_signals) as signal, unnest(signal.findings) as finding
    ),
    described as materialized (
        select ranked_findings.*, summaries.*, flow, dimension_rule.alert_group_by, dimension_rule.is_digest,
            dimension_rule.dimension || e'\t' || subject || e'\t' as prefix
        from ranked_findings
        left join aether.dimensions as dimension_rule on ranked_findings.source = dimension_rule.dimension,
            lateral (
                select case when source = 'argument_flow' then (
                    select provenance -> 'flows' -> (finding).value from aether.runs
                    where workflow = baseline_row.workflow and run_id = run_ids[p_run_index]
                ) end
            ) as flow_detail (flow),
            aether.describe_finding(finding, flow) as summaries
        where rank <= 5
    ),
    sampled_runs as (
        select run_id as id, false as is_current from aether.assessments
        where baseline = baseline_row.id and position >= baseline_row.assessed_runs + p_run_index - sampled_run_count
        union all
        select run_ids[run_index], run_index = p_run_index
        from generate_series(greatest(p_run_index - sampled_run_count, 1), p_run_index) as run_index
    ),
    sampled_facts as materialized (
        select
            fact, split_part(fact, e'\t', 3) as value, bool_or(is_current) as is_current,
            count(*) filter (where not is_current) as run_count
        from sampled_runs, lateral (
            select unnest(facts[:1000]) as fact from aether.runs
            where workflow = baseline_row.workflow and run_id = id offset 0
        ) as run
        where fact ^@ any((select array_agg(prefix) from described where rank = 1 and not is_digest)::text[])
        group by fact
    )
    select
        jsonb_agg(jsonb_build_object(
            'kind', kind, 'severity', aether.get_severity(score), 'score', round(score::numeric, 3),
            'summary', run_summary || coalesce(' ' || (
                select string_agg(run_summary, ' ' order by rank) from described as other
                where other.kind = described.kind and rank > 1 and (other.finding).is_configuration
            ), ''),
            'step_id', (finding).step_id,
            'subject', nullif(case alert_group_by when 'subject' then subject when 'value' then (finding).value end, '')
        ) || jsonb_strip_nulls(jsonb_build_object('source_step_id', flow -> 'source_step_id')) order by score desc, kind),
        jsonb_agg(jsonb_build_object(
            'signal_kind', kind,
            'current_state', jsonb_build_object(source, case
                when prefix is null then to_jsonb((finding).value::float8)
                when is_digest then to_jsonb(array[(finding).value])
                else to_jsonb(array(
                    select value from sampled_facts where is_current and fact ^@ prefix
                    order by value <> (finding).value, fact limit 10
                ))
            end) || case when subject = '' then '{}' else jsonb_build_object('of', subject) end,
            'baseline_state', case
                when prefix is null then jsonb_build_object(
                    'runs', (finding).sample_size, 'mean', (finding).mean::real, 'runs_as_high', (finding).match_count
                )
                when is_digest then jsonb_build_object(
                    'uses', (finding).sample_size, 'uses_with_a_new_value', (finding).novelty_count
                )
                else jsonb_build_object('runs', sampled_run_count, source, (
                    select coalesce(jsonb_object_agg(value, run_count), '{}') from (
                        select * from sampled_facts where run_count > 0 and fact ^@ prefix order by run_count desc, fact
                        limit 10
                    ) as most_frequent
                ))
            end,
            'graph_facts', array[run_summary, baseline_summary] || array(
                select aether.describe_fact(source, subject, value)
                    || format(' in %s of the last %s runs.', run_count, sampled_run_count)
                from sampled_facts where run_count > 0 and fact ^@ prefix order by run_count desc, fact limit 2
            ) || array(
                select run_summary from described as other where other.kind = described.kind and rank > 1 order by rank
            )
        ) order by score desc, kind)
    from described where rank = 1;
end $$;
