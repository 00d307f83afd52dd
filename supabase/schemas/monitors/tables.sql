-- Types, tables and indexes for monitors, the rollups by minute that they read, and the counters of /metrics.

create table aether.monitors (
    workflow bigint not null,
    id bigint generated always as identity unique,
    name text not null,
    metric text not null,
    operator text not null check (operator in ('>', '<')),
    threshold double precision not null,
    window_seconds integer not null,
    min_count integer not null,
    severity text not null,
    -- Filters. Null matches everything.
    environment text,
    version text,
    model text,
    tool text,
    label text,
    paused boolean not null,
    created_at timestamptz not null default now(),
    -- The result of the last evaluation.
    evaluated_at timestamptz,
    value double precision,
    sample_count bigint,
    breached_at timestamptz, -- the end of the last window that crossed the threshold; null once it has recovered
    alert bigint, -- the latest alert since it last recovered
    primary key (workflow, id),
    unique (workflow, name)
) with (fillfactor = 50);

-- Latencies in milliseconds, rounded up to three significant digits. The counts are cumulative, so the number of
-- latencies up to a threshold takes one binary search.
create type aether.latency_histogram as (
    bounds integer [],
    cumulative_counts integer []
);

-- Totals of the runs that ended in one minute, for each environment, version and set of models.
create table aether.minute_rollups (
    workflow bigint not null,
    minute timestamptz not null,
    series bigint not null, -- a hash of environment, version and models, which could exceed the size of an index entry
    runs integer not null,
    failures integer not null,
    tool_calls bigint not null,
    tool_errors bigint not null,
    environment text not null,
    version text,
    models text[] not null,
    cost_by_model jsonb not null,
    calls_by_tool jsonb not null,
    errors_by_tool jsonb not null,
    latencies aether.latency_histogram not null,
    primary key (workflow, minute, series)
) with (fillfactor = 90);

-- Runs whose scores may differ from those in counted_scores. A run may be listed more than once.
create table aether.stale_scores (
    workflow bigint not null,
    id bigint generated always as identity primary key,
    run_id text collate "C" not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
create index stale_scores_by_workflow on aether.stale_scores (workflow, id);

-- What each score contributes to score_rollups, so that a replaced or deleted score can be subtracted.
create table aether.counted_scores (
    workflow bigint not null,
    minute timestamptz not null,
    value double precision,
    run_id text collate "C" not null,
    name text not null,
    label text,
    environment text not null,
    version text,
    models text[] not null,
    given_at timestamptz -- the exact time within `minute`; null is its start
);
create index counted_scores_by_minute on aether.counted_scores (workflow, name, minute) where name is not null;
alter table aether.counted_scores add primary key (workflow, run_id, name);

-- Totals of the scores that were given in one minute. Each label has its own rows, and numbers have a null label.
create table aether.score_rollups (
    workflow bigint not null,
    minute timestamptz not null,
    series bigint not null, -- a hash of label, environment, version and models
    score_count integer not null,
    name text not null,
    total numeric not null,
    label text,
    environment text not null,
    version text,
    models text[] not null,
    primary key (workflow, name, minute, series)
) with (fillfactor = 90);

-- The same totals by quarter of an hour, for timelines. Every time zone's days consist of such periods.
create table aether.score_periods (
    workflow bigint not null,
    period timestamptz not null,
    series bigint not null, -- a hash of label and environment
    score_count integer not null,
    name text not null,
    total numeric not null,
    label text,
    environment text not null,
    primary key (workflow, name, period, series)
) with (fillfactor = 90);

-- Totals by name that only grow: deleting a run does not change them, or Prometheus would see a counter reset.
create table aether.counters (
    workflow bigint not null,
    environment text not null,
    totals jsonb not null,
    calls_by_tool jsonb not null,
    errors_by_tool jsonb not null,
    primary key (workflow, environment)
) with (fillfactor = 50);
