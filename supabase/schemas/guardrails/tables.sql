-- Types, tables and indexes for guardrails.

-- One compiled rule of a policy.
create type aether.rule as (
    id text, -- the name by which waivers and backtests refer to the rule
    kind text, -- the kind of its violations
    rule_type text, -- allow, deny, approval, budget, contract, condition, source, order or limit
    target text, -- the dimension, measure or action that the rule applies to
    allowed text [], -- learned facts, a contract's keys, or allowed sources
    required text [], -- a contract's keys, or the action that must come first
    spec jsonb -- the other settings; an allowlist can have 'pinned' values, 'learns' and, after warm-up, 'armed'
);

-- A compiled policy whose rules include their learned values.
create type aether.policy as (
    source text, -- stored or inline
    policy_id text,
    version integer,
    mode text,
    rules aether.rule [],
    approval_ttl interval,
    is_stable boolean -- true if another clean run cannot change the rules
);

-- The input to rule evaluation: a finished run, or the calls that an open run proposes. api_check populates it from
-- its JSON arguments by attribute name.
create type aether.subject as (
    run_id text,
    started_at timestamptz,
    status text,
    user_id text,
    session_id text,
    facts text [],
    fact_steps text [],
    calls jsonb,
    step_count numeric,
    latency_ms numeric,
    tokens numeric,
    cost_usd numeric,
    approved jsonb, -- maps each name whose calls were all approved to the names of those calls
    resumed text [], -- the ids of the paused runs that it resumes
    succeeded text [] -- the names that succeeded before its first call
);

-- One violation of a rule by a subject.
create type aether.violation as (
    subject_index bigint, -- in the evaluated subjects
    rule_index bigint, -- in the evaluated rules
    step_id text,
    value text, -- the offending value; violations are deduplicated by rule and value
    summary text,
    fact text,
    is_approved boolean, -- an approval overrides the violation
    is_missing_argument boolean -- the only cause is a missing argument
);

-- One row per call of a limited action, so that limits apply across checks and runs. A check inserts the row before
-- the call executes; unchecked calls are inserted when their run is evaluated.
create table aether.limit_usage (
    workflow bigint not null,
    run_id text collate "C" not null,
    action text not null,
    argument text not null, -- the summed argument; empty for a limit on the call count
    call_number bigint not null,
    amount numeric not null,
    run_total numeric not null, -- the running total, so that a check reads only the run's last row
    user_id text,
    session_id text,
    is_checked boolean not null,
    called_at timestamptz not null,
    expires_at timestamptz not null,
    is_in_user_totals boolean not null default false, -- counted in aether.limit_totals for its user
    is_in_session_totals boolean not null default false,
    primary key (workflow, run_id, action, argument, call_number)
);
create index limit_usage_by_user on aether.limit_usage
(workflow, action, argument, user_id, is_in_user_totals, called_at)
where user_id is not null;
create index limit_usage_by_session on aether.limit_usage
(workflow, action, argument, session_id, is_in_session_totals, called_at)
where session_id is not null;
create index limit_usage_by_expiry on aether.limit_usage (expires_at);

-- The sum of a user's or session's limit usage in one time bucket; see aether.list_time_buckets.
create table aether.limit_totals (
    workflow bigint not null,
    action text not null,
    argument text not null,
    scope text not null, -- user or session
    scope_id text not null,
    level integer not null,
    bucket bigint not null,
    call_count bigint not null,
    amount numeric not null,
    primary key (workflow, action, argument, scope, scope_id, level, bucket)
) with (fillfactor = 80);

-- The amount that one call consumes from one limit.
create type aether.limit_charge as (
    subject_index bigint, -- null for an earlier charge, which only contributes to totals
    rule_index bigint,
    call_index bigint,
    step_id text,
    scope_id text, -- the run, user or session id
    called_at timestamptz,
    amount numeric, -- null if the argument is not a non-negative number
    is_consumed boolean -- false for a blocked or paused call
);

-- The dynamic baseline: the facts of a workflow's clean runs (runs without a violation), by dimension. It spans
-- environments; otherwise a new environment name would restart the warm-up.
create table aether.learned_allowlists (
    workflow bigint not null,
    dimension text not null,
    training_run_count bigint not null default 0, -- the number of clean runs learned from
    -- Runs that passed the stored policy but were excluded from training by their status or inline policy. They count
    -- toward the stored policy's warm-up; otherwise an agent could extend it indefinitely.
    excluded_run_count bigint not null default 0,
    latest_run_epoch numeric, -- the start time of the latest training run, in epoch seconds
    -- maps each fact to [training run number, epoch seconds] of its last occurrence
    last_seen_by_fact jsonb not null default '{}',
    primary key (workflow, dimension)
) with (fillfactor = 50);

-- One immutable row per version of a workflow's stored policy.
create table aether.policies (
    workflow bigint not null,
    version integer not null,
    document jsonb not null,
    created_by text not null,
    created_at timestamptz not null default now(),
    primary key (workflow, version)
);

-- A waiver stops one rule of the stored policy from warning or blocking until expires_at.
create table aether.waivers (
    workflow bigint not null,
    id bigint generated always as identity,
    rule text not null,
    reason text not null,
    expires_at timestamptz not null,
    created_by text not null,
    created_at timestamptz not null default now(),
    revoked_by text,
    rule_digest text, -- of the rule that had the name; null if the waiver covers every rule that shares it
    primary key (workflow, id)
);

-- The waivers that applied to a run in the deployment that exported it.
create table aether.imported_waivers (
    workflow bigint not null,
    run_id text collate "C" not null,
    rule text not null,
    waiver jsonb not null,
    primary key (workflow, run_id, rule)
);

-- The attempt that the incidents, approvals and limit usage of a run_id belong to. Checks precede the stored run.
create table aether.checked_attempts (
    workflow bigint not null,
    run_id text collate "C" not null,
    started_at timestamptz not null,
    primary key (workflow, run_id)
);

-- The violations of one run under one policy version, from its checks and its final evaluation.
create table aether.incidents (
    workflow bigint not null,
    id bigint generated always as identity,
    policy_version integer not null, -- 0 when the workflow had no stored policy
    stopped_calls integer not null,
    created_at timestamptz not null default now(),
    run_id text collate "C", -- null for a check made outside any run
    environment text not null,
    policy_id text,
    mode text not null,
    verdict text not null,
    violations jsonb not null,
    accepted_at timestamptz,
    accepted_by text,
    note text,
    stopped boolean, -- of its worst violation; null until aether.backfill_stopped_flags has set it
    primary key (workflow, id) include (created_at), -- a list filters by time without reading the table
    unique (workflow, run_id, policy_version)
);
create index incidents_to_backfill on aether.incidents (workflow, id) where stopped is null;
-- The predicate keeps a lookup of one run's incidents from choosing this index before the table has statistics.
create index incidents_by_verdict on aether.incidents (workflow, verdict, id) include (created_at)
where verdict is not null;

-- An approval request. Once approved, it allows one call with exactly these arguments.
create table aether.approvals (
    workflow bigint not null,
    id bigint generated always as identity,
    requested_at timestamptz not null default now(),
    expires_at timestamptz not null, -- of the request; once it is approved, of the approval
    decided_at timestamptz,
    used_at timestamptz,
    notified_at timestamptz, -- when the agent received the denial or timed out; a later run can create a new request
    policy_version integer,
    state text not null default 'pending' check (state in ('pending', 'approved', 'denied', 'timed_out', 'used')),
    run_id text collate "C", -- the run that created the request
    outcome_run_id text collate "C", -- the run that used the approval, received the denial or timed out
    environment text not null,
    user_id text,
    action text not null,
    digest text not null, -- of the unmasked arguments, so it is never returned
    arguments jsonb not null,
    used_arguments jsonb, -- with the tool's defaults, when a model's request was approved
    decided_by text,
    note text,
    imported_id bigint, -- its id in the deployment that created it; null unless it was imported
    reason text, -- where an argument came from, if an argument_sources rule required the approval
    max_expires_at timestamptz, -- the policy's expiry; set while expires_at is the end of an agent's shorter wait
    primary key (workflow, id)
);
create unique index approvals_imported on aether.approvals (workflow, imported_id, requested_at)
where imported_id is not null;
create index approvals_by_run on aether.approvals (workflow, run_id) where run_id is not null;
create index approvals_open on aether.approvals (workflow, digest) where state in ('pending', 'approved', 'denied');
create index approvals_pending on aether.approvals (workflow, expires_at) where state = 'pending';
create index approvals_by_outcome_run on aether.approvals (workflow, outcome_run_id);
