-- Running the sequential tests of a baseline. The caller holds the baseline's row lock.

-- Creates the tests that `observations` need, in order of first occurrence and up to the limits.
create function aether.create_degradation_tests(baseline_row aether.baselines, observations aether.observation[])
returns void
language plpgsql set search_path = '' as $$
declare
    max_tests constant integer := 600;
    max_labels_per_score constant integer := 12;
    last_initial_position constant integer := 20;
    missing record;
begin
    for missing in
        select * from (
            select kind, subject, test_label as label, min(position) as position, min(first_number) as first_number
            from (
                select kind, subject, label, min(position) as position, min(sequence_number) as first_number
                from unnest(observations) group by 1, 2, 3
            ) as observed, unnest(array[nullif(label, ''), '']) as test_label
            where test_label is not null group by 1, 2, 3
        ) as required
        where (kind, subject, label) not in (
            select kind, subject, label from aether.degradation_tests
            where workflow = baseline_row.workflow and baseline = baseline_row.id
        )
        order by first_number, kind, subject, label
    loop
        insert into aether.degradation_tests (workflow, baseline, kind, subject, label, is_initial, state)
        select baseline_row.workflow, baseline_row.id, missing.kind, missing.subject, missing.label,
            missing.position <= last_initial_position,
            coalesce(
                (array_agg(state) filter (where is_same_subject and label = ''))[1], aether.create_cusum_state()
            )
        from aether.degradation_tests,
            lateral (select kind = missing.kind and subject = missing.subject) as compared (is_same_subject)
        where workflow = baseline_row.workflow and baseline = baseline_row.id
        having count(*) < max_tests and count(*) filter (where is_same_subject) <= max_labels_per_score;
    end loop;
end $$;

-- Advances the tests over the observations from first_number to last_number, and returns the first event's sequence
-- number and the events there. Nothing is stored if that is before last_number, because an event affects other tests.
create function aether.advance_degradation_tests(
    baseline_row aether.baselines, observations aether.observation[], first_number bigint, last_number bigint,
    out event_number bigint, out events jsonb
)
language plpgsql set search_path = '' as $$
begin
    with series as (
        select (observed).kind, (observed).subject, array_agg(observed order by (observed).sequence_number) as items
        from (select unnest(observations) as observed) as listed
        where (observed).sequence_number between first_number and last_number
        group by 1, 2
    ),
    advanced as materialized (
        select test.ctid as test_row, series.kind, series.subject, test.label, test_kind.rank, result.*
        from series inner join aether.degradation_kinds as test_kind using (kind),
            lateral (
                select ctid, label, is_initial, state, alert from aether.degradation_tests
                where workflow = baseline_row.workflow and baseline = baseline_row.id and kind = series.kind
                    and subject = series.subject offset 0
            ) as test,
            aether.advance_cusum(test_kind, test.is_initial, case when kind <> 'score_label' then items else array(
                select row(
                    item.kind, item.subject, item.label, item.sequence_number, item.position, item.started_at,
                    item.session_hash, (item.label = test.label and test.label <> '')::integer
                )::aether.observation
                from unnest(items) as item
            ) end, test.state) as result
        -- While a score is degraded its other tests pause, or they would detect its recovery.
        where test.alert is not null or test_kind.family <> 'score' or series.subject not in (
            select subject from aether.degradation_tests
            where workflow = baseline_row.workflow and baseline = baseline_row.id and alert is not null
                and kind like 'score%'
        )
    ),
    first_event as (
        select min((last_observation).sequence_number) as sequence_number from advanced where event is not null
    ),
    updated_tests as (
        update aether.degradation_tests as test
        set state = advanced.state, last_position = (last_observation).position, updated_at = now()
        from advanced
        -- By ctid, because a join by key is planned as a nested loop over all pairs of tests.
        where test.ctid = advanced.test_row
            and (select coalesce(sequence_number = last_number, true) from first_event)
    )
    select (select sequence_number from first_event), jsonb_agg(jsonb_build_object(
        'kind', kind, 'subject', subject, 'label', label, 'event', event, 'position', (last_observation).position
    ) order by event = 'recovered', rank, subject, label)
    into event_number, events
    from advanced where event is not null;
end $$;

-- Processes `observations` and applies their events in order. If they are those of `run_ids`, shift detection first
-- advances to each event's run, so that the two detectors see each other's alerts as they would run by run.
create function aether.process_observations(
    baseline_row aether.baselines, observations aether.observation[], run_ids text[]
) returns void
language plpgsql set search_path = '' as $$
declare
    max_number constant bigint := (select max(sequence_number) from unnest(observations));
    first_number bigint := 0;
    last_number bigint := max_number;
    progress record;
    occurrence record;
begin
    perform aether.create_degradation_tests(baseline_row, observations);
    while first_number <= max_number loop
        progress := aether.advance_degradation_tests(baseline_row, observations, first_number, last_number);
        if progress.event_number < last_number then
            last_number := progress.event_number;
            continue;
        end if;
        exit when progress.event_number is null;
        if run_ids is not null then
            perform aether.detect_shifts(baseline_row, run_ids[:last_number - baseline_row.assessed_runs - 1]);
        end if;
        for occurrence in
            select test, event, position
            from rows from (jsonb_to_recordset(progress.events) as (
                kind text, subject text, label text, event text, position bigint
            )) with ordinality
            inner join aether.degradation_tests as test using (kind, subject, label)
            where workflow = baseline_row.workflow and baseline = baseline_row.id
            order by ordinality
        loop
            case occurrence.event
                when 'degraded' then
                    perform aether.raise_degradation_alert(baseline_row, occurrence.test, occurrence.position);
                when 'revised' then
                    perform aether.store_degradation_report(baseline_row, occurrence.test, occurrence.position);
                else
                    perform aether.end_degradation(occurrence.test, occurrence.position);
            end case;
        end loop;
        first_number := last_number + 1;
        last_number := max_number;
    end loop;
end $$;

-- Tests the late scores of a baseline, and then a batch of newly assessed runs, which can be empty.
create function aether.detect_degradations(baseline_row aether.baselines, run_ids text[]) returns void
language plpgsql set search_path = '' set plan_cache_mode = force_generic_plan set enable_seqscan = off
set jit = off as $$
begin
    perform aether.reset_tests_of_closed_alerts(baseline_row);
    if exists (
        select from aether.late_scores where workflow = baseline_row.workflow and baseline = baseline_row.id
    ) then
        perform aether.process_observations(baseline_row, aether.dequeue_score_observations(baseline_row), null);
    end if;
    perform aether.process_observations(baseline_row, aether.list_run_observations(baseline_row, run_ids), run_ids);
    perform aether.extend_degradation_alert(baseline_row.id, alert, baseline_row.assessed_runs + cardinality(run_ids))
    from aether.degradation_tests
    where workflow = baseline_row.workflow and baseline = baseline_row.id and alert is not null
    group by alert;
end $$;

-- Job: tests the late scores of one baseline that has had no run since. Returns 1 if it found one, otherwise 0.
create function aether.assess_late_scores() returns integer
language plpgsql set search_path = '' as $$
declare
    baseline_row aether.baselines;
begin
    select * into baseline_row from aether.baselines
    where id in (select baseline from aether.late_scores limit 10000)
    order by assessed_at limit 1 for no key update skip locked;
    if not found then
        return 0;
    end if;
    perform aether.detect_degradations(baseline_row, array[]::text[]);
    return 1;
end $$;

-- Job: deletes the tests whose tool or score has gone from a baseline that still has runs, which also ends their
-- degradation. Returns 1 if more may be due, otherwise 0.
create function aether.expire_degradation_tests() returns integer
language plpgsql set search_path = '' as $$
declare
    batch_size constant integer := 200;
    min_runs_without_observation constant integer := 200;
    expired record;
    expired_count integer := 0;
begin
    for expired in
        select test, b.assessed_runs from aether.degradation_tests as test
        inner join aether.baselines as b on b.id = test.baseline
        where test.last_position < b.assessed_runs - min_runs_without_observation
            and test.updated_at < b.assessed_at
            - case when test.alert is null then interval '30 days' else interval '1 day' end
        limit batch_size for no key update of b skip locked
    loop
        expired_count := expired_count + 1;
        perform aether.end_degradation(expired.test, expired.assessed_runs);
        delete from aether.degradation_tests
        where (workflow, baseline, kind, subject, label) = (
            (expired.test).workflow, (expired.test).baseline, (expired.test).kind, (expired.test).subject,
            (expired.test).label
        );
    end loop;
    return (expired_count = batch_size)::integer;
end $$;
