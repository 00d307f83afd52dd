-- Types, tables and indexes for staged OpenTelemetry traces.

create table aether.traces (
    workflow bigint not null,
    tenant_id text collate "C" not null,
    run_id text collate "C" not null, -- the trace id
    received_at timestamptz not null default now(),
    idle_timeout interval not null, -- how long to wait after the latest new span before assembly
    due_at timestamptz not null,
    span_count integer not null,
    bytes integer not null,
    attempts integer not null default 0,
    lease uuid,
    leased_until timestamptz not null default '-infinity',
    error text, -- why assembly failed; the API reports such a trace as set aside
    primary key (workflow, run_id)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
create index traces_by_due_time on aether.traces (due_at) where error is null;

-- The spans of one trace from one request, masked.
create table aether.trace_parts (
    workflow bigint not null,
    run_id text collate "C" not null,
    digest uuid not null, -- of the body, so that an exporter's retry is deduplicated
    arrival bigint generated always as identity,
    span_count integer not null,
    bytes integer not null,
    body json not null,
    primary key (workflow, run_id, digest)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
alter table aether.trace_parts alter column body set compression lz4;

-- The content that a trace's spans repeat, masked: one row for each part that brought new values. A later part can
-- refer to any of them, so they are deleted only with the trace.
create table aether.trace_values (
    workflow bigint not null,
    run_id text collate "C" not null,
    arrival bigint generated always as identity,
    bytes integer not null,
    digests text[] not null, -- the keys of shared_values
    shared_values json not null,
    primary key (workflow, run_id, arrival),
    foreign key (workflow, run_id) references aether.traces on delete cascade
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
alter table aether.trace_values alter column shared_values set compression lz4;

-- A late span does not name its run's workflow. The predicate excludes other runs from this index without parsing their
-- bodies.
create index runs_by_trace on aether.runs (run_id)
where octet_length(run_id) = 32 and strpos(body::text, '"otel.trace_id"') > 0;

-- The ingest function's description of a trace part.
create type aether.submitted_trace_part as (
    index integer,
    tenant_id text collate "C",
    run_id text collate "C",
    digest uuid,
    quiet interval, -- the idle timeout
    span_count integer,
    bytes integer, -- of the body
    body json,
    value_digests text [],
    shared_values json,
    staging_workflow bigint
);

-- The ingest function's description of a run that it assembled from a trace.
create type aether.assembled_trace as (
    index integer,
    staging_workflow bigint,
    tenant_id text,
    run_id text collate "C",
    lease uuid,
    change text, -- new, extended, joined or none
    digests uuid [] -- of the trace parts that the run was assembled from
);
