-- The changes, examples and description of a degradation's alert.

-- The runs with a test's latest hits. Those with the commonest error text of its tool come first.
create function aether.list_degraded_runs(baseline_row aether.baselines, test aether.degradation_tests)
returns table (run_id text, run_position bigint, error_text text)
language sql stable set search_path = '' as $$
    select r.run_id::text, hit_position, tool ->> 'error_text'
    from (select distinct unnest(((test.state).excursion).hit_positions)) as hits (hit_position), lateral (
        select run_id, outcomes from aether.runs
        where workflow = baseline_row.workflow and run_id = (
            select run_id from aether.assessments where baseline = baseline_row.id and position = hit_position
        )
        offset 0
    ) as r, jsonb_path_query_first(
        case when test.kind in ('tool_error', 'tool_outage') then outcomes end, '$.tools[*] ? (@.name == $name)',
        jsonb_build_object('name', test.subject)
    ) as tool
    -- Messages that differ only in their numbers are the same error.
    order by
        count(tool ->> 'error_text') over (partition by regexp_replace(tool ->> 'error_text', '\d+', '', 'g')) desc,
        hit_position desc;
$$;

-- A test's entry in alerts.changes.
create function aether.build_degradation_change(test aether.degradation_tests, error_text text) returns jsonb
language sql stable set search_path = '' as $$
    select jsonb_build_object(
        'dimension', test.kind, 'subject', test.subject, 'value', coalesce(test_kind.measure, test.label),
        'level', null, 'error_text', error_text,
        'label', format(test_kind.template, test.subject, case
            when test.kind = 'score_label' then test.label
            when state.samples || excursion.latest_values <@ '{-1,0,1}'
                and (test.kind, state.cutoff) in (('score_low', -1), ('score_high', 0))
                then (test.kind = 'score_high')::text
            when test.kind = 'score_low' then 'below ' || aether.format_number(-state.cutoff)
            when test.kind = 'score_high' then 'above ' || aether.format_number(state.cutoff)
        end),
        'before', state.reference_hits / greatest(state.reference_count, 1),
        'before_runs', round(state.reference_count),
        'after', excursion.hit_count::float8 / excursion.observation_count, 'after_runs', excursion.observation_count,
        'before_value', typical.before_value, 'after_value', typical.after_value,
        'p_value', 2 * aether.compute_normal_tail(sqrt(aether.compute_g_statistic(
            state.reference_hits, state.reference_count, excursion.hit_count, excursion.observation_count
        )))
    )
    from aether.degradation_kinds as test_kind, unnest(array[test.state]) as state,
        unnest(array[state.excursion]) as excursion,
        aether.compute_typical_values(test_kind, state, excursion) as typical
    where test_kind.kind = test.kind;
$$;

-- Merges two lists of changes, preferring `newer`. Degradations come first, and other changes are supporting evidence.
create function aether.merge_alert_changes(newer jsonb, older jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select to_jsonb(array(
        select change from (
            select distinct on (coalesce(measure, feature)) change, rank, change_number
            from jsonb_array_elements(newer || older) with ordinality as changes (change, change_number)
            left join aether.degradation_kinds on kind = change ->> 'dimension',
                lateral (select case
                    when change ->> 'dimension' = 'measure' then change ->> 'value'
                    when change ->> 'dimension' = 'tool_failure' then 'tool_error ' || (change ->> 'value') || ' '
                    else concat_ws(' ', change ->> 'dimension', change ->> 'subject', change ->> 'value')
                end) as keyed (feature)
            order by coalesce(measure, feature), rank, change_number
        ) as distinct_changes
        order by rank, case when rank is not null then change ->> 'label' end, change_number limit 8
    ));
$$;

-- Describes the first change, and the next that is another fault or a change in what the agent does.
create function aether.describe_degradation(changes jsonb) returns text
language sql stable set search_path = '' as $$
    with clauses as (
        select distinct on (coalesce(family, dimension), subject) change_number, error_text, case
            when family = 'cost' then format(
                'the typical %s is %s (was %s)', label, aether.format_usd(after_value), aether.format_usd(before_value)
            )
            when family = 'latency' then format(
                '%s%% of runs are slow (was %s%%): they take about %s, and a typical run took %s', round(100 * after),
                round(100 * before), aether.format_milliseconds(after_value), aether.format_milliseconds(before_value)
            )
            else format('%s in %s%% of %s', label, round(100 * after), case family
                when 'tool' then 'the runs that call it' when 'score' then 'scored runs' else 'runs'
            end) || case when before_runs >= 10 then format(' (was %s%%)', round(100 * before)) else '' end
        end as clause
        from rows from (jsonb_to_recordset(changes) as (
            dimension text, subject text, label text, before float8, after float8, before_runs float8,
            before_value float8, after_value float8, error_text text
        )) with ordinality as listed (
            dimension, subject, label, before, after, before_runs, before_value, after_value, error_text, change_number
        )
        left join aether.degradation_kinds on kind = dimension
        where kind is not null or dimension in ('tool', 'decision', 'action')
        order by coalesce(family, dimension), subject, change_number
    )
    select string_agg(clause || coalesce(', most often with "' || error_text || '"', ''), ', and ') || '. '
    from (select * from clauses order by change_number limit 2) as leading_clauses;
$$;

-- Adds `new_changes` to a degradation's alert, and renders its summary again.
create function aether.add_alert_changes(p_alert_id bigint, new_changes jsonb) returns aether.alerts
language sql set search_path = '' as $$
    update aether.alerts set (changes, shift_description, summary) = (
        select merged, description,
            aether.format_shift_summary(compared_with, onset_run_id, description, causes, severity)
        from aether.merge_alert_changes(new_changes, changes) as merged,
            aether.describe_degradation(merged) as description
    )
    where id = p_alert_id
    returning alerts;
$$;

-- Writes a test's change to its alert. The leading change also determines the causes and the example runs.
create function aether.store_degradation_report(
    baseline_row aether.baselines, test aether.degradation_tests, p_position bigint
) returns aether.alerts
language plpgsql set search_path = '' as $$
declare
    lookback_runs constant integer := 60;
    max_runs_after_onset constant integer := 160;
    onset constant bigint := ((test.state).excursion).onset_position;
    last_position constant bigint := least(greatest(p_position, onset), onset + max_runs_after_onset - 1);
    quoted_run record;
    change jsonb;
    alert_row aether.alerts;
    report aether.shift_report;
begin
    select * into quoted_run from aether.list_degraded_runs(baseline_row, test) limit 1;
    change := aether.build_degradation_change(test, quoted_run.error_text);
    update aether.alerts set severity = case
        when severity in ('high', 'critical') then severity
        when aether.get_hit_direction(test) = 0 then 'medium'
        else (select test_kind.severity from aether.degradation_kinds as test_kind where kind = test.kind)
    end
    where id = test.alert;
    alert_row := aether.add_alert_changes(test.alert, jsonb_build_array(change));
    if alert_row.changes -> 0 = change then
        -- Only the leading change quotes an error, because deletion finds the quoted run among the examples.
        report.changes := jsonb_build_array(change) || to_jsonb(array(
            select other - 'error_text' from jsonb_array_elements(alert_row.changes - 0) as other
        ));
        report.severity := alert_row.severity;
        report.description := aether.describe_degradation(report.changes);
        -- A run that fails early skips its later models and prompts, so their absence is not a cause.
        report.causes := jsonb_path_query_array(aether.find_shift_causes(
            baseline_row, array(select generate_series(greatest(onset - lookback_runs, 1), last_position)),
            (last_position - onset + 1)::integer, lookback_runs
        ), '$[*] ? (@.after > @.before)');
        alert_row := aether.store_shift_report(baseline_row, test.alert, null, report);
        insert into aether.alert_runs
        (
            select baseline_row.workflow, test.alert, run_id, run_position, true
            from aether.list_degraded_runs(baseline_row, test) limit 5
        )
        union all
        select baseline_row.workflow, test.alert, run_id, onset - run_index, false
        from aether.get_runs_at_positions(baseline_row, array[onset - 1, onset - 2, onset - 3]);
    elsif quoted_run.error_text is not null then
        alert_row := aether.add_alert_changes(test.alert, jsonb_build_array(change - 'error_text'));
    end if;
    return alert_row;
end $$;
