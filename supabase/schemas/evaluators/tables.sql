-- Tables and indexes for evaluators, their spending, and the embeddings of facts.

create table aether.evaluators (
    workflow bigint not null,
    id bigint generated always as identity unique,
    name text collate "C" not null,
    definition jsonb not null, -- an EvaluatorDefinition
    judge_version integer not null default 1, -- raised when the prompt or the output type changes
    exhausted_on date, -- the UTC day on which its budget last ran out
    updated_by text not null,
    updated_at timestamptz not null default now(),
    primary key (workflow, name)
);

-- The last position of a baseline that an evaluator has sampled. Positions commit in order, so no run is missed.
create table aether.evaluator_cursors (
    workflow bigint not null,
    evaluator bigint not null,
    baseline bigint not null,
    position bigint not null,
    primary key (workflow, evaluator, baseline)
) with (fillfactor = 50);

-- One sampled run of an evaluator. A pending row is a queue entry.
create table aether.evaluations (
    workflow bigint not null,
    evaluator bigint not null,
    id bigint generated always as identity,
    run_id text collate "C" not null,
    state text not null default 'pending' check (state in ('pending', 'scored', 'failed', 'skipped')),
    attempt_count integer not null default 0,
    lease uuid, -- only its holder may finish the row
    due_at timestamptz not null default now(), -- the end of the lease or of the backoff
    judge_version integer,
    value jsonb,
    reason text,
    error text,
    updated_at timestamptz not null default now(),
    primary key (workflow, evaluator, id) include (state, updated_at), -- lists and counts filter by these
    unique (workflow, run_id, evaluator)
);
create index evaluations_due on aether.evaluations (evaluator, due_at) where state = 'pending';

-- The cost of model calls by UTC day. `account` is an evaluator's name, or empty for explanations of alerts.
create table aether.model_spending (
    workflow bigint not null,
    account text collate "C" not null,
    day date not null,
    spent_usd numeric not null default 0,
    reserved_usd numeric not null default 0, -- the maximum cost of calls that have not reported theirs
    primary key (workflow, account, day)
) with (fillfactor = 50);

create table aether.fact_embeddings (
    workflow bigint not null,
    baseline bigint not null,
    group_key bigint not null,
    key bigint not null,
    model text not null,
    vector real[] not null, -- of unit length
    primary key (workflow, baseline, group_key, key),
    foreign key (workflow, baseline, group_key, key) references aether.facts on delete cascade
);
