-- Types, tables and indexes for webhooks.

create table aether.webhooks (
    id bigint generated always as identity primary key,
    tenant_id text not null,
    workflow_id text, -- null: every workflow of the tenant
    url text not null,
    format text not null check (format in ('json', 'slack', 'pagerduty')),
    events text[], -- null: every kind, including those of later releases
    secret text not null,
    created_by text not null,
    created_at timestamptz not null default now(),
    name text,
    min_severity text not null default 'low',
    environments text[], -- null: every environment
    headers jsonb not null default '{}',
    routing_key text
);
create index on aether.webhooks (tenant_id);

-- The webhooks that a live alert was routed to, with its severity at that time.
create table aether.alert_recipients (
    workflow bigint not null,
    alert bigint not null,
    webhook bigint not null references aether.webhooks on delete cascade,
    severity text not null,
    notified_at timestamptz not null default now(),
    primary key (workflow, alert, webhook)
);
create index on aether.alert_recipients (webhook, notified_at);

-- The outbox: one message to one webhook. Events are appended to it until its first attempt, which batches a burst.
create table aether.deliveries (
    id bigint generated always as identity primary key,
    workflow bigint not null,
    webhook bigint not null references aether.webhooks on delete cascade,
    kind text not null,
    events jsonb not null, -- the first 10 events
    event_count integer not null default 1,
    state text not null default 'pending' check (state in ('pending', 'delivered', 'failed')),
    attempts integer not null default 0,
    next_attempt_at timestamptz not null,
    log jsonb not null default '[]',
    created_at timestamptz not null default now(),
    alert_ids bigint[] not null default '{}' -- the alerts of `events`
);
create index on aether.deliveries (workflow, webhook, kind, id);
create index on aether.deliveries (webhook, id);
create index deliveries_due on aether.deliveries (next_attempt_at) where state = 'pending';
create index deliveries_of_alerts on aether.deliveries (webhook, id) where state = 'pending' and alert_ids <> '{}';
