-- Types, tables and indexes for runs, their assessments and their rollups.

create table aether.runs (
    workflow bigint not null,
    baseline bigint not null,
    started_at timestamptz not null,
    finished_at timestamptz,
    received_at timestamptz not null default now(),
    latency_ms double precision,
    input_tokens bigint,
    output_tokens bigint,
    cost_usd double precision,
    step_count integer not null,
    payload_bytes integer not null,
    incomplete boolean not null,
    simulated boolean not null,
    run_id text collate "C" not null,
    environment text not null,
    status text not null,
    agent_name text,
    workflow_version text,
    session_id text,
    user_id text,
    tags text[] not null,
    observations_before_guardrails integer,
    max_observations integer,
    sliding_window_days double precision,
    inline_policy jsonb,
    facts text[] collate "C" not null, -- dimension, subject and value, joined by tabs
    fact_steps text[] not null, -- the first step that produced each fact
    measures jsonb not null, -- numeric behaviour metrics, for shift detection
    calls jsonb not null, -- the input of guardrail rules, in step order
    model_usage jsonb, -- tokens and cost by model
    step_costs double precision[],
    terms tsvector not null, -- search and filter terms
    -- json, not jsonb: it keeps the order of keys, compresses better and is cheaper to write.
    -- Its payloads can have references to shared values, so read them with aether.read_run_body.
    body json not null,
    marker text, -- the prefix of the references; null if there are none
    -- The shared values in order, as inclusive slices of aether.message_blocks.texts.
    block_ids bigint[],
    slice_starts integer[],
    slice_ends integer[],
    outcomes jsonb, -- tool errors, empty results and refusals; null if an earlier release stored the run
    provenance jsonb, -- argument flows and explained facts; null if it has none
    archive_frame bigint, -- set if the content is in the archive; body then has no steps and no payloads
    step_fields jsonb, -- the steps with only the columns of aether_steps; null if they must be parsed from body
    -- The names of the workflow. Postgres reads runs in index order only if a filter is on their own table, so a public
    -- view needs these copies. Null until the job backfill_run_names has reached a run of an earlier release.
    tenant_name text,
    workflow_name text
);
alter table aether.runs
alter column facts set compression lz4, alter column fact_steps set compression lz4,
alter column measures set compression lz4, alter column calls set compression lz4,
alter column terms set compression lz4, alter column body set compression lz4,
alter column model_usage set compression lz4, alter column step_costs set compression lz4,
alter column outcomes set compression lz4, alter column provenance set compression lz4,
alter column step_fields set compression lz4;
create index runs_by_start on aether.runs (workflow, started_at, run_id);
create index named_runs_by_start on aether.runs (tenant_name, workflow_name, started_at);
create index named_runs_by_id on aether.runs (tenant_name, workflow_name, run_id);
-- Every search reads the GIN pending list, and the insert that fills it blocks during the merge, so it is kept short.
create index runs_by_term on aether.runs using gin (terms, (array[(started_at at time zone 'UTC')::date]))
with (gin_pending_list_limit = 512);
-- Until a table has statistics, its indexes have equal cost and the planner chooses the newest. If the primary key were
-- created first, runs_by_start would be chosen, and each lookup of a run would scan its whole workflow.
alter table aether.runs add primary key (workflow, run_id);

create table aether.assessment_queue (
    workflow bigint not null,
    baseline bigint not null,
    arrival bigint generated always as identity,
    weight integer not null, -- the number of facts and steps, which bounds the work of one transaction
    run_id text collate "C" not null,
    tenant_hash bigint, -- set by a trigger
    enqueued_at timestamptz not null default now(),
    primary key (workflow, baseline, arrival)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
-- The predicate keeps the planner from scanning this whole index for a query by workflow and baseline.
create index assessment_queue_by_tenant on aether.assessment_queue (tenant_hash, baseline)
where tenant_hash is not null;

-- The tenant_hash of the batch that started last. A sequence, because concurrent workers see it before the commit.
create sequence aether.assessment_tenant_cursor minvalue -9223372036854775808 start 0;

-- The baseline of each tenant's last batch.
create table aether.assessment_cursors (
    tenant_hash bigint primary key,
    baseline bigint not null
) with (fillfactor = 50);

create table aether.assessments (
    workflow bigint not null,
    baseline bigint not null,
    position bigint, -- 1 for a baseline's first run; null if the assessment failed
    started_at timestamptz not null,
    assessed_at timestamptz not null default now(),
    risk_score real,
    baseline_run_count integer,
    lag integer not null default 0,
    run_id text collate "C" not null,
    severity text,
    signal_kinds text[] not null default '{}',
    guardrail_verdict text,
    signals jsonb,
    explanations jsonb,
    guardrail_result jsonb,
    error text, -- why the assessment failed; the API reports such a run as set aside
    guardrail_stopped boolean, -- whether its worst violation was stopped; null if it has none
    primary key (workflow, run_id)
);
alter table aether.assessments
alter column signals set compression lz4, alter column explanations set compression lz4,
alter column guardrail_result set compression lz4;
-- For the same reason as the key of runs, each partial index can serve only its intended queries. Look up a position by
-- baseline only: with a predicate on workflow too, the primary key would have the same cost as this index.
create unique index assessments_by_position on aether.assessments (baseline, position)
where position is not null;
create index assessments_by_severity on aether.assessments (workflow, severity, started_at, run_id)
where severity is not null;
create index assessments_by_verdict on aether.assessments (workflow, guardrail_verdict, started_at, run_id)
where guardrail_verdict is not null;
create index assessments_with_error on aether.assessments (workflow) where error is not null;

-- A number (true and false count as 1 and 0) or a label. It may arrive before its run.
create table aether.scores (
    workflow bigint not null,
    run_id text collate "C" not null,
    name text not null,
    value double precision,
    label text,
    scored_at timestamptz not null,
    comment text,
    primary key (workflow, run_id, name)
);

-- Long-running runs that an SDK reported as in progress. The finished run supersedes the report.
create table aether.open_runs (
    workflow bigint not null,
    run_id text collate "C" not null,
    environment text not null,
    started_at timestamptz not null,
    step_count bigint not null,
    last_step text,
    reported_at timestamptz not null default now(),
    primary key (workflow, run_id)
);

-- Counts of records that an SDK dropped.
create table aether.drop_reports (
    workflow bigint not null,
    loss_id text not null,
    reason text not null,
    count bigint not null,
    reported_at timestamptz not null default now(),
    primary key (workflow, loss_id)
);

-- Each sum of a metric is stored with the number of runs that had the metric, because unknown is not zero.
create table aether.rollups (
    workflow bigint not null,
    grain text not null check (grain in ('hour', 'day')),
    period timestamptz not null,
    environment text not null,
    runs bigint not null,
    successes bigint not null,
    failures bigint not null,
    flagged bigint not null,
    warned bigint not null,
    blocked bigint not null,
    simulated bigint not null,
    steps bigint not null,
    runs_with_latency bigint not null,
    latency_ms double precision not null,
    runs_with_tokens bigint not null,
    tokens numeric not null,
    priced_runs bigint not null,
    cost_usd double precision not null,
    stopped bigint not null default 0, -- the warned and blocked runs whose worst violation was stopped
    primary key (workflow, grain, period, environment)
) with (fillfactor = 80);

create table aether.daily_usage (
    workflow bigint not null,
    day date not null,
    environment text not null,
    model text not null,
    user_id text not null, -- empty when the run has no user_id
    calls bigint not null,
    unpriced_calls bigint not null,
    input_tokens numeric not null,
    output_tokens numeric not null,
    cached_input_tokens numeric not null,
    cost_usd double precision not null,
    primary key (workflow, day, environment, model, user_id)
) with (fillfactor = 80);

-- The same totals without users, who multiply the rows that a long range reads.
create table aether.usage_rollups (
    workflow bigint not null,
    grain text not null check (grain in ('hour', 'day')),
    period timestamptz not null,
    environment text not null,
    model text not null,
    calls bigint not null,
    unpriced_calls bigint not null,
    input_tokens numeric not null,
    output_tokens numeric not null,
    cached_input_tokens numeric not null,
    cost_usd double precision not null,
    primary key (workflow, grain, period, environment, model)
) with (fillfactor = 80);

-- Workflows with runs from before minute_rollups and usage_rollups existed. Those two do not yet count the runs that
-- started before counted_since.
create table aether.rollup_backfills (
    workflow bigint primary key,
    counted_since timestamptz not null default 'infinity'
);

-- An item of runs.model_usage.
create type aether.model_usage as (
    model text,
    calls bigint,
    unpriced_calls bigint,
    input_tokens bigint,
    output_tokens bigint,
    cached_input_tokens bigint,
    cost_usd double precision
);

create type aether.run_filter as (
    since timestamptz,
    until timestamptz, -- with until_run_id, the exclusive upper bound of (started_at, run_id)
    until_run_id text,
    terms tsquery,
    severities text [],
    verdicts text []
);
