-- The alerts of degradations. They have the type 'shift', and one incident has one alert for both detectors.

-- Whether sequential tests, and not shift detection, decide when the alert resolves.
create function aether.is_degradation_alert(p_workflow bigint, p_alert_id bigint) returns boolean
language sql stable set search_path = '' as $$
    select exists (select from aether.degradation_tests where workflow = p_workflow and alert = p_alert_id);
$$;

create function aether.store_degradation_test(test aether.degradation_tests) returns void
language sql set search_path = '' as $$
    update aether.degradation_tests set state = test.state, alert = test.alert
    where (workflow, baseline, kind, subject, label)
        = (test.workflow, test.baseline, test.kind, test.subject, test.label);
$$;

-- Applies operators' actions. After `accept` the tests of that fault learn a new reference, and after `resolve` they
-- keep the old one, so a fault that persists is raised again.
create function aether.reset_tests_of_closed_alerts(baseline_row aether.baselines) returns void
language plpgsql set search_path = '' as $$
declare
    closed record;
begin
    for closed in
        select test.subject, test.alert, test_kind.family, alert_row.state = 'accepted' as is_accepted
        from aether.degradation_tests as test
        inner join aether.degradation_kinds as test_kind using (kind)
        inner join aether.alerts as alert_row on alert_row.id = test.alert
        where test.workflow = baseline_row.workflow and test.baseline = baseline_row.id and test.alert is not null
            and alert_row.closed_at is not null
    loop
        update aether.degradation_tests set
            alert = null, is_initial = is_initial and not closed.is_accepted,
            state = case
                when closed.is_accepted then aether.create_cusum_state() else aether.discard_excursion(state)
            end
        where workflow = baseline_row.workflow and baseline = baseline_row.id and subject = closed.subject
            and kind in (select kind from aether.degradation_kinds where family = closed.family)
            and coalesce(alert = closed.alert, true);
    end loop;
end $$;

-- The alert that already reports the incident which `test` has detected at p_position, if any. That is a live alert
-- that began at about the same run, is about the same fault, or whose failing runs are those with this symptom. For
-- late scores it can also be a closed alert that covers the scored runs.
create function aether.find_incident_alert(test aether.degradation_tests, p_position bigint) returns aether.alerts
language sql stable set search_path = '' as $$
    select alert_row.*
    from (
        select * from aether.alerts
        where workflow = test.workflow and baseline = test.baseline and type = 'shift' and (
            closed_at is null or test.kind like 'score%' and state = 'resolved'
        )
    ) as alert_row, unnest(array[(test.state).excursion]) as excursion, aether.degradation_kinds as test_kind
    where test_kind.kind = test.kind and case
        when alert_row.closed_at is not null then
            excursion.hit_positions[1] - alert_row.onset_position between 0 and alert_row.run_count - 1
        -- A shift's onset can be long before its detection, and a fault that begins in between is another incident.
        else p_position >= alert_row.onset_position and excursion.onset_position <= case
            when aether.is_degradation_alert(test.workflow, alert_row.id) then alert_row.detected_position
            else alert_row.onset_position
        end + greatest(20, least(p_position - excursion.onset_position, 100))
        or exists (
            select from aether.degradation_tests as member
            inner join aether.degradation_kinds as member_kind using (kind)
            where member.workflow = test.workflow and member.baseline = test.baseline and member.alert = alert_row.id
                and (
                    (member_kind.family, member.subject) = (test_kind.family, test.subject)
                    or test_kind.is_symptom and member_kind.severity = 'high'
                    and cardinality(excursion.hit_positions) <= 2 * (
                        select count(*) from unnest(excursion.hit_positions) as hit_position
                        where hit_position = any(((member.state).excursion).hit_positions)
                    )
                )
        )
    end
    order by alert_row.closed_at is null desc, alert_row.id desc limit 1;
$$;

-- Makes a new alert the shift detector's latest, as if it had raised the alert itself: it compares later runs with
-- those since the onset, and returns to the earlier ones when the alert resolves.
create function aether.split_shift_history(alert_row aether.alerts) returns void
language sql set search_path = '' as $$
    update aether.shift_detector_state as detector set
        (recent_history, previous_history) = (
            select aether.concat_histories(history, null, runs_since_onset),
                aether.concat_histories(history, null, aether.get_history_length(history), runs_since_onset)
            from (
                select case
                    when (select state from aether.alerts where id = detector.latest_alert) = 'resolved'
                        then detector.previous_history
                    else detector.recent_history
                end
            ) as current_history (history), lateral (
                select count(*)::integer from unnest((history).positions) as run_position
                where run_position >= alert_row.onset_position
            ) as counted (runs_since_onset)
        ),
        latest_alert = alert_row.id, reference_history = null
    where workflow = alert_row.workflow and baseline = alert_row.baseline;
$$;

-- Opens an alert for a degradation, or adds it to the alert of the same incident. Webhooks are notified of a new alert
-- and of a higher severity.
create function aether.raise_degradation_alert(
    baseline_row aether.baselines, test aether.degradation_tests, p_position bigint
) returns void
language plpgsql set search_path = '' as $$
declare
    alert_row aether.alerts := aether.find_incident_alert(test, p_position);
begin
    if alert_row.closed_at is not null or aether.get_hit_direction(test) = -1 then
        test.state := aether.discard_excursion(test.state);
        -- An improvement becomes the reference.
        test.state := case when alert_row.closed_at is null then aether.create_cusum_state() else test.state end;
        perform aether.store_degradation_test(test);
        return;
    end if;
    if alert_row.id is null then
        insert into aether.alerts (
            workflow, baseline, environment, type, severity, summary, compared_with, onset_run_id, onset_position,
            onset_at, detected_run_id, detected_position, detected_at, last_seen_at, run_count, imported
        )
        select
            baseline_row.workflow, baseline_row.id, baseline_row.environment, 'shift', 'low', '', 'preceding',
            onset.run_id, first_position, least(coalesce(onset.started_at, detected.started_at), now()),
            detected.run_id, p_position, least(detected.started_at, now()), least(detected.started_at, now()),
            p_position - first_position + 1,
            aether.are_runs_imported(baseline_row, ((test.state).excursion).hit_positions[:5])
        from (select ((test.state).excursion).onset_position) as excursion (first_position)
        cross join aether.get_runs_at_positions(baseline_row, array[p_position]) as detected
        left join aether.get_runs_at_positions(baseline_row, array[first_position]) as onset on true
        returning * into alert_row;
        perform aether.split_shift_history(alert_row);
    end if;
    test.alert := alert_row.id;
    perform aether.store_degradation_test(test);
    perform aether.enqueue_alert_event(aether.store_degradation_report(baseline_row, test, p_position));
end $$;

-- Extends a live alert to the run at p_position.
create function aether.extend_degradation_alert(p_baseline bigint, p_alert_id bigint, p_position bigint) returns void
language sql set search_path = '' as $$
    update aether.alerts set
        run_count = p_position - onset_position + 1,
        last_seen_at = least(coalesce(
            (select started_at from aether.assessments where baseline = p_baseline and position = p_position),
            last_seen_at
        ), now())
    where id = p_alert_id and closed_at is null and p_position - onset_position + 1 > run_count;
$$;

-- Detaches a recovered test from its alert, and resolves the alert if it was the last.
create function aether.end_degradation(test aether.degradation_tests, p_position bigint) returns void
language plpgsql set search_path = '' as $$
declare
    v_alert_id constant bigint := test.alert;
begin
    test.alert := null;
    perform aether.store_degradation_test(test);
    if v_alert_id is null or aether.is_degradation_alert(test.workflow, v_alert_id) then
        return;
    end if;
    perform aether.extend_degradation_alert(test.baseline, v_alert_id, p_position);
    perform aether.resolve_alert(test.workflow, v_alert_id);
    -- The shift detector restores its history only for its latest alert. Any other history contains the incident.
    update aether.shift_detector_state
    set latest_alert = null, recent_history = null, previous_history = null, reference_history = null
    where workflow = test.workflow and baseline = test.baseline and latest_alert is distinct from v_alert_id;
end $$;

-- Whether a shift needs no alert of its own: failures have fallen, or it is the onset, growth or recovery of a live
-- degradation. It is a recovery unless its leading change also holds against the runs before that degradation.
create function aether.is_covered_by_degradation(
    baseline_row aether.baselines, history aether.feature_history, report aether.shift_report, threshold float8
) returns boolean
language sql stable set search_path = '' as $$
    select is_failure and not has_increased or exists (
        select from aether.degradation_tests as test
        inner join aether.degradation_kinds as test_kind using (kind)
        inner join aether.alerts as alert_row on alert_row.id = test.alert
        inner join aether.shift_detector_state as detector
            on detector.workflow = test.workflow and detector.baseline = test.baseline
        where test.workflow = baseline_row.workflow and test.baseline = baseline_row.id and (
            history.positions[aether.get_history_length(history) - report.window_size + 1]
                <= alert_row.detected_position + 20
            or contrast.feature in (e'tool_failure\t\t' || test.subject, e'measure\t\t' || test_kind.measure)
            or contrast.feature = e'status\t\tfailed' and test.kind = 'run_failure'
            or not exists (
                select from aether.find_shifted_features(
                    aether.concat_histories(
                        detector.previous_history, aether.concat_histories(history, null, report.window_size), 480
                    ), array[report.window_size], threshold / 2
                ) as earlier
                where earlier.feature = contrast.feature
                    and (earlier.k1 * earlier.n0 > earlier.k0 * earlier.n1) = has_increased
            )
        )
    )
    from unnest(array[report.leading_change]) as contrast, lateral (
        select (contrast.k1 * contrast.n0 > contrast.k0 * contrast.n1),
            contrast.feature like e'tool\\_failure\t%' or contrast.feature = e'status\t\tfailed'
    ) as direction (has_increased, is_failure);
$$;
