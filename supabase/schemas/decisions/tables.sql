-- Types, tables and indexes for decisions.

create table aether.decisions (
    workflow bigint not null,
    id bigint generated always as identity,
    decided_at timestamptz not null,
    received_at timestamptz not null default now(),
    tenant_id text not null,
    decision_id text collate "C" not null,
    run_id text collate "C",
    name text not null,
    chosen_action text not null,
    chosen_cost numeric,
    cheapest_alternative text,
    cheapest_cost numeric,
    opportunity_costs jsonb not null,
    body jsonb not null,
    primary key (workflow, id),
    unique (decision_id, tenant_id)
);
alter table aether.decisions alter column body set compression lz4;
create index decisions_by_time on aether.decisions (workflow, decided_at, id);
create index decisions_by_action on aether.decisions (workflow, chosen_action, decided_at, id);
create index decisions_by_run on aether.decisions (workflow, run_id);

-- Decisions that were sent outside a run and are not yet evaluated against that run's policies.
create table aether.pending_decisions (
    workflow bigint not null,
    decision bigint not null,
    recheck_at timestamptz default now(),
    run_id text collate "C" not null,
    facts text[] not null,
    primary key (workflow, run_id, decision),
    foreign key (workflow, decision) references aether.decisions on delete cascade on update cascade,
    unique (workflow, decision)
);
create index pending_decisions_due on aether.pending_decisions (recheck_at) where recheck_at is not null;

-- The result of running a user's handler on an alternative.
create table aether.replays (
    workflow bigint not null,
    decision bigint not null,
    replayed_at timestamptz not null default now(),
    replay_id text not null,
    replayed_by text not null,
    body jsonb not null,
    primary key (workflow, decision, replay_id),
    foreign key (workflow, decision) references aether.decisions on delete cascade on update cascade
);

create table aether.decision_totals (
    workflow bigint not null,
    day date not null,
    choice_digest uuid not null, -- a digest of the three names, which together can be too long for a key
    name text not null,
    chosen_action text not null,
    cheapest_alternative text,
    decisions bigint not null,
    priced_decisions bigint not null,
    chosen_cost numeric not null,
    left_on_table numeric not null,
    primary key (workflow, day, choice_digest)
) with (fillfactor = 70);
create index decision_totals_empty on aether.decision_totals (workflow) where decisions <= 0;

create index decisions_by_name on aether.decisions (workflow, name, decided_at, id);
