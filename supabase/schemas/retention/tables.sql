-- Types, tables and indexes for deletion and retention.

-- Digests of deleted runs, users and tenants. A matching record that began before `cutoff` is rejected.
create table aether.tombstones (
    digest uuid primary key,
    cutoff timestamptz not null
);

create table aether.retention (
    tenant_id text primary key,
    days integer not null check (days > 0)
);

-- Deletions in progress. Each gets a second pass after a minute, for records that were in flight when it began.
create table aether.deletions (
    id bigint generated always as identity primary key,
    tenant_id text not null,
    user_id text,
    run_id text, -- if both user_id and run_id are null, the whole tenant is deleted
    workflows bigint[] not null default '{}', -- the run's workflow, or those removed from the tenant
    workflow_cursor bigint not null default 0, -- workflows with a lower key have no more data of the user
    requested_at timestamptz not null default now(),
    due_at timestamptz not null default now()
);
