-- Types, tables and indexes for the private schema, workflows, baselines and jobs.

-- Function files load in alphabetical order, so a body may call a function that is created later.
set check_function_bodies = off;

create schema aether;

create table aether.workflows (
    id bigint generated always as identity primary key,
    tenant_id text not null,
    workflow_id text not null,
    created_at timestamptz not null default now(),
    unique (tenant_id, workflow_id)
);

-- A transaction that assesses a baseline's runs locks its row, so the runs are assessed strictly in order.
create table aether.baselines (
    id bigint generated always as identity primary key,
    workflow bigint not null,
    environment text not null,
    assessed_runs bigint not null default 0,
    assessed_at timestamptz,
    backoff_level integer not null default 0, -- raised by a batch that times out, and lowered by one that succeeds
    outdated_mapping_version integer, -- set until a newer span mapping is adopted; see traces/mapping.sql
    muted_through_position bigint not null default 0, -- runs up to this position raise no run alert
    unique (workflow, environment)
) with (fillfactor = 50);

-- A job is a function aether.<name>() that processes one bounded batch and returns the amount of remaining work.
create table aether.jobs (
    name text primary key,
    run_interval interval not null check (run_interval >= '1 second'),
    remaining integer not null default 0,
    last_run_at timestamptz not null default '2000-01-01Z',
    last_error text
) with (fillfactor = 10);
