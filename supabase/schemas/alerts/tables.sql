-- Types, tables and indexes for alerts.

-- One row per shift, run, silence or monitor alert. An alert is live until closed_at is set.
create table aether.alerts (
    workflow bigint not null,
    id bigint generated always as identity unique,
    baseline bigint not null,
    environment text not null,
    type text not null check (type in ('shift', 'run', 'silence', 'monitor')),
    state text not null default 'open' check (state in ('open', 'acknowledged', 'snoozed', 'resolved', 'accepted')),
    severity text not null,
    summary text not null,
    onset_run_id text,
    onset_position bigint,
    onset_at timestamptz not null,
    detected_run_id text,
    detected_position bigint not null default 0,
    detected_at timestamptz not null,
    last_seen_at timestamptz not null,
    run_count bigint not null default 0,
    signal_kind text,
    signal_subject text,
    compared_with text check (compared_with in ('preceding', 'reference', 'pinned', 'concurrent')),
    changes jsonb not null default '[]',
    causes jsonb not null default '[]',
    imported boolean not null,
    snoozed_until timestamptz,
    changed_by text,
    note text,
    created_at timestamptz not null default now(),
    updated_at timestamptz not null default now(),
    closed_at timestamptz check ((closed_at is not null) = (state in ('resolved', 'accepted'))),
    -- The parts of a shift's summary that contain no run id, so that it can be rendered again after a deletion.
    shift_description text,
    cause_labels jsonb, -- by kind of cause, such as {"model": "Model small-2"}
    monitor_id bigint, -- a monitor's alert has the baseline 0, and an empty environment unless the monitor names one
    primary key (workflow, id)
);
create index alerts_by_time on aether.alerts (workflow, detected_at, detected_position, id);
create index alerts_not_closed on aether.alerts (workflow, baseline, type, signal_kind) where closed_at is null;

-- An alert's history of state changes.
create table aether.alert_actions (
    workflow bigint not null,
    alert bigint not null,
    id bigint generated always as identity,
    created_at timestamptz not null default now(),
    snoozed_until timestamptz,
    action text not null,
    actor text, -- null if Aether changed the state
    note text,
    primary key (workflow, alert, id),
    foreign key (workflow, alert) references aether.alerts on delete cascade
);

-- The detectors' state when an operator closed a shift alert. Each group of columns is null if it does not apply.
create table aether.alert_snapshots (
    workflow bigint not null,
    alert bigint not null,
    last_alert bigint not null, -- the workflow's highest alert id at that time
    recent_history aether.feature_history,
    previous_history aether.feature_history,
    reference_history aether.feature_history,
    variant_key bigint,
    variant_positions bigint[],
    variant_run_count bigint,
    pinned_period jsonb, -- a row of pinned_references, without its history
    pinned_history aether.feature_history,
    primary key (workflow, alert),
    foreign key (workflow, alert) references aether.alerts on delete cascade
);

create table aether.alert_test_snapshots (
    workflow bigint not null,
    alert bigint not null,
    test_digest uuid not null,
    is_initial boolean not null,
    has_alert boolean not null,
    state aether.cusum_state not null,
    primary key (workflow, alert, test_digest),
    foreign key (workflow, alert) references aether.alert_snapshots on delete cascade
);

-- The example runs of an alert (is_example), and typical earlier runs for comparison.
create table aether.alert_runs (
    workflow bigint not null,
    alert bigint not null,
    run_id text collate "C" not null,
    position bigint not null,
    is_example boolean not null,
    primary key (workflow, alert, run_id)
);

-- The periods in which a baseline had runs during the last 15 days, at 5-minute resolution. Continuous traffic is a
-- single range.
create table aether.activity (
    workflow bigint not null,
    baseline bigint not null,
    active_ranges tstzmultirange not null,
    monitored_since timestamptz not null default now(),
    check_at timestamptz, -- when the next silence check is due; null if none is due before the next run
    primary key (workflow, baseline)
);
create index activity_due on aether.activity (check_at);
