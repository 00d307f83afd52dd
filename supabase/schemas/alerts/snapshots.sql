-- Saving the detectors' state when an operator closes a shift alert, and restoring it when the alert is reopened.
-- The caller holds the baseline's row lock.

-- Identifies a test without storing its label, which is deleted with the runs that have it.
create function aether.compute_test_digest(test aether.degradation_tests) returns uuid
language sql stable set search_path = '' as $$
    select md5(jsonb_build_array(test.kind, test.subject, test.label)::text)::uuid;
$$;

-- Saves what closing the alert discards, immediately or at the next assessment.
create function aether.store_alert_snapshot(alert_row aether.alerts) returns void
language sql set search_path = '' as $$
    insert into aether.alert_snapshots (
        workflow, alert, last_alert, recent_history, previous_history, reference_history, variant_key,
        variant_positions, variant_run_count, pinned_period, pinned_history
    )
    select
        alert_row.workflow, alert_row.id, (select max(id) from aether.alerts where workflow = alert_row.workflow),
        detector.recent_history, detector.previous_history, detector.reference_history, variant.key, variant.positions,
        variant.run_count, to_jsonb(pinned) - 'history', pinned.history
    from aether.baselines as b
    left join aether.shift_detector_state as detector
        on (detector.workflow, detector.baseline, detector.latest_alert) = (b.workflow, b.id, alert_row.id)
    left join aether.variants as variant
        on (variant.workflow, variant.baseline, variant.alert) = (b.workflow, b.id, alert_row.id)
    left join aether.pinned_references as pinned
        on (pinned.workflow, pinned.baseline) = (b.workflow, b.id) and alert_row.state = 'accepted'
    where b.id = alert_row.baseline;

    -- The tests that reset_tests_of_closed_alerts resets.
    insert into aether.alert_test_snapshots (workflow, alert, test_digest, is_initial, has_alert, state)
    select
        test.workflow, alert_row.id, aether.compute_test_digest(test), test.is_initial, test.alert is not null,
        test.state
    from aether.degradation_tests as test inner join aether.degradation_kinds as test_kind using (kind)
    where test.workflow = alert_row.workflow and test.baseline = alert_row.baseline
        and coalesce(test.alert = alert_row.id, true) and (test_kind.family, test.subject) in (
            select member_kind.family, member.subject
            from aether.degradation_tests as member inner join aether.degradation_kinds as member_kind using (kind)
            where member.workflow = alert_row.workflow and member.baseline = alert_row.baseline
                and member.alert = alert_row.id
        );
$$;

-- Restores and deletes the alert's snapshot, if it has one. The shift detector keeps the runs that have arrived since.
-- args has the actor for the audit log.
create function aether.restore_alert_snapshot(alert_row aether.alerts, args jsonb) returns void
language plpgsql set search_path = '' as $$
declare
    max_history_runs constant integer := 320;
    saved aether.alert_snapshots;
begin
    update aether.degradation_tests as test
    set state = saved_test.state, is_initial = saved_test.is_initial,
        alert = case when saved_test.has_alert then alert_row.id end
    from aether.alert_test_snapshots as saved_test
    where test.workflow = alert_row.workflow and test.baseline = alert_row.baseline
        and saved_test.workflow = alert_row.workflow and saved_test.alert = alert_row.id
        and saved_test.test_digest = aether.compute_test_digest(test)
        and not exists (select from aether.alerts where id = test.alert and closed_at is null);

    delete from aether.alert_snapshots where workflow = alert_row.workflow and alert = alert_row.id
    returning * into saved;
    if not found then
        return;
    end if;

    update aether.shift_detector_state set
        latest_alert = alert_row.id, previous_history = saved.previous_history,
        reference_history = saved.reference_history,
        recent_history = aether.concat_histories(saved.recent_history, aether.concat_histories(recent_history, null, (
            select count(*)::integer from unnest((recent_history).positions) as run_position
            where run_position > all(coalesce((saved.recent_history).positions, '{}'))
        )), max_history_runs)
    where workflow = alert_row.workflow and baseline = alert_row.baseline
        and (saved.previous_history).positions is not null;

    update aether.variants set
        alert = alert_row.id, closed_position = null, positions = saved.variant_positions,
        run_count = saved.variant_run_count
    where workflow = alert_row.workflow and baseline = alert_row.baseline and key = saved.variant_key;

    -- A period that was pinned in the meantime stays.
    insert into aether.pinned_references
    select workflow, baseline, environment, since, until, runs, pinned_by, pinned_at, saved.pinned_history
    from jsonb_populate_record(null::aether.pinned_references, saved.pinned_period)
    where saved.pinned_period is not null
    on conflict do nothing;
    if found then
        perform aether.write_audit_log(
            args, 'reference.pin', saved.pinned_period - '{workflow,baseline,pinned_by,pinned_at}'::text[]
        );
    end if;
end $$;
