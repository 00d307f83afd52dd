-- Types, tables and indexes for authentication and authorization.

create table aether.keys (
    id bigint generated always as identity primary key,
    username text not null unique,
    secret_hash text not null,
    name text not null,
    role text not null check (role in ('agent', 'viewer', 'auditor', 'operator', 'admin')),
    tenant_id text, -- null: every tenant
    created_by text not null,
    created_at timestamptz not null default now(),
    revoked_at timestamptz
);

create table aether.sessions (
    token_hash text primary key,
    username text not null,
    expires_at timestamptz not null
);

-- Devices that have signed in with the admin password. Failed sign-ins are counted separately for each.
create table aether.admin_devices (
    device_hash text primary key,
    expires_at timestamptz not null
);

-- Unlogged, so that counting a request needs no WAL flush. A crash loses at most one minute's counts.
create unlogged table aether.rate_counters (
    subject text primary key,
    minute timestamptz not null,
    hits integer not null
) with (fillfactor = 30);

create table aether.audit_log (
    id bigint generated always as identity primary key,
    tenant_id text,
    workflow_id text,
    actor text not null,
    action text not null,
    detail jsonb not null,
    created_at timestamptz not null default now()
);
create index on aether.audit_log (tenant_id, id);

create table aether.members (
    id bigint generated always as identity primary key,
    user_id uuid not null,
    tenant_id text not null,
    added_at timestamptz not null default now(),
    unique (user_id, tenant_id)
);
