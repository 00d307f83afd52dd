-- Generated from schemas/00_foundation.sql

-- The private schema, and the one door through which the ingest function reaches it.

create schema aether;

-- Ends the call; the API answers with this HTTP status and message.
create function aether.refuse(status integer, message text) returns void
language plpgsql set search_path = '' as $$
begin
    raise exception using errcode = 'AE' || status, message = message;
end $$;

-- Shapes a list's answer from up to limit + 1 items; the extra one only shows that a next page exists.
create function aether.page(items jsonb[], args jsonb, cursor_key text default 'id') returns jsonb
language sql immutable set search_path = '' as $$
    select jsonb_build_object(
        'items', coalesce(items[:size], '{}'),
        'next', case when cardinality(items) > size then items[size] ->> cursor_key end
    )
    from cast(args ->> 'limit' as integer) as size;
$$;

-- Comments on a public view and its columns. Columns that many views share are described here.
create function aether.document(view_name text, purpose text, column_notes jsonb) returns void
language plpgsql set search_path = '' as $$
declare
    notes constant jsonb := jsonb_build_object(
        'tenant_id', 'The tenant that owns the workflow.',
        'workflow_id', 'The workflow, as the agent names it.',
        'environment', 'Where the run happened, such as prod. Each environment has its own baseline.',
        'run_id', 'The run, unique within its workflow.'
    ) || column_notes;
    column_name text;
begin
    execute format('comment on view public.%I is %L', view_name, purpose);
    for column_name in
        select attname from pg_attribute where attrelid = format('public.%I', view_name)::regclass
    loop
        execute format('comment on column public.%I.%I is %L', view_name, column_name, notes ->> column_name);
    end loop;
end $$;

-- Runs aether.api_<operation> on a JSON document. Text in and text out suits both transports, and a
-- single value is never cut short by the Data API's row limit. A refused call is rolled back.
create function public.aether_call(operation text, args text) returns text
language plpgsql security definer
set search_path = '' set timezone = 'UTC' set jit = off set work_mem = '32MB' as $$
declare
    argument text;
    answer text;
begin
    select '$1::' || proargtypes[0]::regtype into argument
    from pg_proc
    where pronamespace = 'aether'::regnamespace and proname = ('api_' || operation)::name;
    if not found then
        perform aether.refuse(503, format('the database has no %s; run aether-observer db migrate', operation));
    end if;
    execute format('select aether.%I(%s)::text', 'api_' || operation, argument) into answer using args;
    return coalesce(answer, 'null');
exception when others then
    -- Besides aether.refuse, a bad value (22) or one past a limit of Postgres (54) is the request's fault.
    if left(sqlstate, 2) not in ('AE', '22', '54') then
        raise;
    end if;
    return json_build_object('refusal', json_build_array(
        coalesce(substring(sqlstate from '^AE(.*)'), '422')::integer, sqlerrm
    ))::text;
end $$;

-- Generated from schemas/01_workflows.sql

-- Workflows, and the baseline that each keeps for every environment it runs in.

create table aether.workflows (
    id bigint generated always as identity primary key,
    tenant_id text not null,
    workflow_id text not null,
    created_at timestamptz not null default now(),
    unique (tenant_id, workflow_id)
);

-- Whoever assesses a baseline's runs holds the lock on its row, so they are judged strictly in turn.
create table aether.baselines (
    id bigint generated always as identity primary key,
    workflow bigint not null,
    environment text not null,
    assessed_runs bigint not null default 0,
    assessed_at timestamptz,
    unique (workflow, environment)
) with (fillfactor = 50);

-- The workflow named by args' tenant_id and workflow_id, or null.
create function aether.find_workflow(args jsonb) returns bigint
language plpgsql stable set search_path = '' as $$
begin
    return (
        select id from aether.workflows
        where tenant_id = args ->> 'tenant_id' and workflow_id = args ->> 'workflow_id'
    );
end $$;

-- The workflow with these names, created on first use.
create function aether.ensure_workflow(p_tenant_id text, p_workflow_id text) returns bigint
language plpgsql set search_path = '' as $$
declare
    found_id bigint;
begin
    loop
        select id into found_id from aether.workflows where tenant_id = p_tenant_id and workflow_id = p_workflow_id;
        exit when found;
        insert into aether.workflows (tenant_id, workflow_id) values (p_tenant_id, p_workflow_id)
        on conflict do nothing;
    end loop;
    return found_id;
end $$;

-- The workflow's baseline for this environment, created on first use.
create function aether.ensure_baseline(p_workflow bigint, p_environment text) returns aether.baselines
language plpgsql set search_path = '' as $$
declare
    b aether.baselines;
begin
    loop
        select * into b from aether.baselines where workflow = p_workflow and environment = p_environment;
        exit when found;
        insert into aether.baselines (workflow, environment) values (p_workflow, p_environment)
        on conflict do nothing;
    end loop;
    return b;
end $$;

-- Generated from schemas/02_keys.sql

-- Who is calling: keys, sessions, rate limits, and the record of what they changed.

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

-- Devices that have signed in with the admin password. Each has its own count of failures.
create table aether.admin_devices (
    device_hash text primary key,
    expires_at timestamptz not null
);

-- Unlogged, so counting a request waits for no disk; a crash forgets at most one minute's counts.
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

-- Records a change. args names the actor, and the tenant_id and workflow_id where there is one.
create function aether.audit(args jsonb, p_action text, p_detail jsonb default '{}') returns void
language sql set search_path = '' as $$
    insert into aether.audit_log (tenant_id, workflow_id, actor, action, detail)
    values (args ->> 'tenant_id', args ->> 'workflow_id', args ->> 'actor', p_action, p_detail);
$$;

-- Adds to the subject's count for this minute and returns the count.
create function aether.count_hits(p_subject text, p_hits integer) returns integer
language plpgsql set search_path = '' as $$
declare
    total integer;
begin
    insert into aether.rate_counters as counter values (p_subject, date_trunc('minute', now()), p_hits)
    on conflict (subject) do update set
        hits = excluded.hits + case when counter.minute >= excluded.minute then counter.hits else 0 end,
        minute = greatest(counter.minute, excluded.minute)
    returning hits into total;
    return total;
end $$;

-- Names the caller, or says why not. It never raises, because the counts must be committed.
-- Only the admin password can be guessed, so only it is refused while its address is throttled:
-- no stranger can lock out a valid key, a session, or a device that has signed in with that password.
create function aether.api_authenticate(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    failures_allowed constant integer := 20;
    by_session constant boolean := args ->> 'token_hash' is not null;
    v_username text := args ->> 'username';
    guesses_admin constant boolean := not by_session and v_username = 'admin';
    caller jsonb;
    device text;
begin
    if by_session then
        select username into v_username from aether.sessions
        where token_hash = args ->> 'token_hash' and expires_at > now();
    end if;
    if v_username = 'admin' and (by_session or (args -> 'is_admin_password')::boolean) then
        caller := '{"username": "admin", "name": "admin", "role": "admin", "tenant_id": null}';
    else
        select jsonb_build_object('username', username, 'name', name, 'role', role, 'tenant_id', tenant_id)
        into caller from aether.keys
        where username = v_username and revoked_at is null and (by_session or secret_hash = args ->> 'secret_hash');
    end if;
    if args ->> 'device_hash' is not null then
        select device_hash into device from aether.admin_devices
        where device_hash = args ->> 'device_hash' and expires_at > now();
    end if;
    if (caller is null or guesses_admin) and aether.count_hits(
        concat_ws(' ', 'failed', guesses_admin, coalesce(device, args ->> 'address')), (caller is null)::integer
    ) > failures_allowed then
        return '{"status": 429, "detail": "too many failed sign-ins from here; wait a minute, or use a key"}'::jsonb;
    elsif caller is null then
        return jsonb_build_object(
            'status', 401,
            'detail', case when by_session then 'the session has ended' else 'wrong username or password' end
        );
    elsif aether.count_hits('key ' || v_username, 1) > (args -> 'rate_limit')::integer then
        return jsonb_build_object(
            'status', 429, 'detail', format('this key is limited to %s requests a minute', args -> 'rate_limit')
        );
    end if;
    return jsonb_build_object('caller', caller);
end $$;

-- Rolls the call back if the key that the function took on trust is revoked or over its rate. It comes last,
-- because the key's counter stays locked until the commit.
create function aether.confirm_key(args jsonb) returns void
language plpgsql set search_path = '' as $$
declare
    answer constant jsonb := aether.api_authenticate(args -> 'unconfirmed');
begin
    if not answer ? 'caller' then
        perform aether.refuse((answer -> 'status')::integer, answer ->> 'detail');
    end if;
end $$;

-- Starts a 12-hour session. One opened from another session ends no later than that one.
create function aether.api_open_session(args jsonb) returns jsonb
language sql set search_path = '' as $$
    insert into aether.admin_devices
    select args ->> 'device_hash', now() + interval '1 year'
    where args ->> 'device_hash' is not null and args ->> 'username' = 'admin' and args ->> 'parent' is null
    on conflict (device_hash) do update set expires_at = excluded.expires_at;
    insert into aether.sessions values (
        args ->> 'token_hash',
        args ->> 'username',
        least(now() + interval '12 hours', (select expires_at from aether.sessions where token_hash = args ->> 'parent'))
    )
    returning to_jsonb(expires_at);
$$;

-- Signs out.
create function aether.api_close_session(args jsonb) returns jsonb
language sql set search_path = '' as $$
    delete from aether.sessions where token_hash = args ->> 'token_hash' returning 'null'::jsonb;
$$;

-- Stores a new key's hash.
create function aether.api_create_key(args jsonb) returns jsonb
language sql set search_path = '' as $$
    select aether.audit(args, 'key.create', args - '{secret_hash,actor,tenant_id}'::text[]);
    insert into aether.keys (username, secret_hash, name, role, tenant_id, created_by)
    values (
        args ->> 'username', args ->> 'secret_hash', args ->> 'name', args ->> 'role', args ->> 'tenant_id',
        args ->> 'actor'
    )
    returning to_jsonb(keys) - 'secret_hash';
$$;

-- Lists keys: the tenant's, or all when tenant_id is null.
create function aether.api_keys(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.page(array(
        select to_jsonb(keys) - 'secret_hash' from aether.keys
        where (args ->> 'tenant_id' is null or tenant_id = args ->> 'tenant_id')
            and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
        order by id desc limit (args -> 'limit')::integer + 1
    ), args);
$$;

-- Ends a key, and with it every session that it opened.
create function aether.api_revoke_key(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    revoked jsonb;
begin
    update aether.keys set revoked_at = coalesce(revoked_at, now())
    where username = args ->> 'username' and (args ->> 'tenant_id' is null or tenant_id = args ->> 'tenant_id')
    returning to_jsonb(keys) - 'secret_hash' into revoked;
    if not found then
        perform aether.refuse(404, format('username: there is no key %s', args -> 'username'));
    end if;
    perform aether.audit(args || revoked, 'key.revoke', jsonb_build_object('username', revoked -> 'username'));
    return revoked;
end $$;

-- Lists changes: the tenant's, or all when tenant_id is null.
create function aether.api_audit_log(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.page(array(
        select to_jsonb(entry) from aether.audit_log as entry
        where (args ->> 'tenant_id' is null or tenant_id = args ->> 'tenant_id')
            and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
        order by id desc limit (args -> 'limit')::integer + 1
    ), args);
$$;

-- Job: drops ended sessions, forgotten devices and old counts.
create function aether.forget_sign_ins() returns integer
language sql set search_path = '' as $$
    delete from aether.sessions where expires_at < now();
    delete from aether.admin_devices where expires_at < now();
    delete from aether.rate_counters where minute < now() - interval '2 minutes';
    select 0;
$$;

-- Generated from schemas/03_jobs.sql

-- Periodic work. pg_cron, the local timer and POST /jobs/run all take it from here, a piece at a time.

-- A job is a function aether.<name>() that does a bounded piece of work and returns how much is left.
create table aether.jobs (
    name text primary key,
    every interval not null check (every >= '1 second'),
    remaining integer not null default 0,
    last_run_at timestamptz not null default '2000-01-01Z',
    last_error text
) with (fillfactor = 10);

insert into aether.jobs (name, every) values ('forget_sign_ins', '10 minutes');

-- Runs one piece of the due job that has waited longest, and returns how much work is left or due.
-- A job that another caller is running is skipped, and one that throws waits for its next turn.
create function aether.api_work() returns integer
language plpgsql set search_path = '' set timezone = 'UTC' set jit = off as $$
declare
    job aether.jobs;
    v_remaining integer;
    v_error text;
begin
    select * into job from aether.jobs where remaining > 0 or last_run_at + every <= now()
    order by last_run_at limit 1 for no key update skip locked;
    if found then
        begin
            execute format('select aether.%I()', job.name) into v_remaining;
        exception
            when deadlock_detected then
                v_remaining := 1;
            -- `others` leaves out a timeout, and a job that is never noted as run would stay first in line.
            when query_canceled or others then
                v_error := sqlerrm;
        end;
        update aether.jobs
        set remaining = coalesce(v_remaining, 0), last_run_at = clock_timestamp(), last_error = v_error
        where name = job.name;
    end if;
    return (select sum(greatest(remaining, (last_run_at + every <= now())::integer)) from aether.jobs);
end $$;

-- Generated from schemas/04_outbox.sql

-- Webhooks, and the outbox in which an event waits until it has really been delivered.

create table aether.webhooks (
    id bigint generated always as identity primary key,
    tenant_id text not null,
    workflow_id text, -- null: every workflow of the tenant
    url text not null,
    format text not null check (format in ('json', 'slack')),
    events text[] not null,
    secret text not null,
    created_by text not null,
    created_at timestamptz not null default now()
);
create index on aether.webhooks (tenant_id);

-- One message to one webhook. Events join it until its first attempt, which is how a burst is grouped.
create table aether.deliveries (
    id bigint generated always as identity primary key,
    workflow bigint not null,
    webhook bigint not null references aether.webhooks on delete cascade,
    kind text not null,
    events jsonb not null, -- the first ten
    event_count integer not null default 1,
    state text not null default 'pending' check (state in ('pending', 'delivered', 'failed')),
    attempts integer not null default 0,
    next_attempt_at timestamptz not null,
    log jsonb not null default '[]',
    created_at timestamptz not null default now()
);
create index on aether.deliveries (workflow, webhook, kind, id);
create index on aether.deliveries (webhook, id);
create index deliveries_due on aether.deliveries (next_attempt_at) where state = 'pending';

-- Queues an event for every webhook that wants it, in the transaction that caused it.
-- Kinds: shift, shift_resolved, silence, silence_resolved, incident, approval_request.
create function aether.announce(
    p_workflow bigint, p_kind text, p_summary text, p_run_id text default null, p_detail jsonb default '{}'
) returns void
language plpgsql set search_path = '' as $$
declare
    event constant jsonb := jsonb_build_array(jsonb_build_object(
        'summary', p_summary, 'run_id', p_run_id, 'detail', p_detail, 'occurred_at', now()
    ));
    v_webhook bigint;
begin
    for v_webhook in
        select hook.id from aether.workflows as w inner join aether.webhooks as hook using (tenant_id)
        where w.id = p_workflow and coalesce(hook.workflow_id, w.workflow_id) = w.workflow_id
            and p_kind = any(hook.events)
    loop
        -- Skipping a locked message starts a second one, which is better than making a check wait.
        update aether.deliveries
        set event_count = event_count + 1, events = case when event_count < 10 then events || event else events end
        where id = (
            select id from aether.deliveries
            where state = 'pending' and attempts = 0 and id = (
                select max(id) from aether.deliveries where webhook = v_webhook and workflow = p_workflow and kind = p_kind
            )
            for update skip locked
        );
        if not found then
            -- The first incident goes out at once, and those that follow it once a minute.
            insert into aether.deliveries (workflow, webhook, kind, events, next_attempt_at)
            values (p_workflow, v_webhook, p_kind, event, greatest(now(), (
                select coalesce((log #>> '{0,at}')::timestamptz, created_at) + interval '1 minute' from aether.deliveries
                where webhook = v_webhook and workflow = p_workflow and kind = p_kind and p_kind = 'incident'
                order by id desc limit 1
            )));
        end if;
    end loop;
end $$;

-- Generated from schemas/10_runs.sql

-- Finished runs, the queue in which they wait, and the assessment that each gets once.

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
    fact_steps text[] not null, -- the step that first showed each fact
    measures jsonb not null, -- behaviour as numbers, for shift detection
    calls jsonb not null, -- what guardrail rules read, in step order
    model_usage jsonb, -- tokens and cost by model
    step_costs double precision[],
    terms tsvector not null, -- what filters and search match
    -- json, not jsonb: it keeps the order of keys, compresses better and is cheaper to write.
    body json not null
);
alter table aether.runs
alter column facts set compression lz4, alter column fact_steps set compression lz4,
alter column measures set compression lz4, alter column calls set compression lz4,
alter column terms set compression lz4, alter column body set compression lz4;
create index runs_by_start on aether.runs (workflow, started_at, run_id);
-- Every search reads the pending list, and whoever fills it waits while it is merged, so it is kept short.
create index runs_by_term on aether.runs using gin (terms, (array[(started_at at time zone 'UTC')::date]))
with (gin_pending_list_limit = 512);
-- Until a table has statistics, its indexes tie and the planner takes the newest. Made first, the key would
-- lose to runs_by_start, and each lookup of a run would read its whole workflow.
alter table aether.runs add primary key (workflow, run_id);

create table aether.waiting (
    workflow bigint not null,
    baseline bigint not null,
    arrival bigint generated always as identity,
    weight integer not null, -- facts and steps, which bound the work of one transaction
    run_id text collate "C" not null,
    primary key (workflow, baseline, arrival)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);

create table aether.assessments (
    workflow bigint not null,
    baseline bigint not null,
    position bigint, -- 1 for a baseline's first run; null for a run that was set aside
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
    error text, -- why the run was set aside
    primary key (workflow, run_id)
);
alter table aether.assessments
alter column signals set compression lz4, alter column explanations set compression lz4,
alter column guardrail_result set compression lz4;
-- For the same reason, each of these can serve only the queries that it is meant for. Look up a position
-- by baseline alone: with the workflow named too, the primary key would tie with this index.
create unique index assessments_in_turn on aether.assessments (baseline, position)
where position is not null;
create index assessments_by_severity on aether.assessments (workflow, severity, started_at, run_id)
where severity is not null;
create index assessments_by_verdict on aether.assessments (workflow, guardrail_verdict, started_at, run_id)
where guardrail_verdict is not null;
create index assessments_set_aside on aether.assessments (workflow) where error is not null;

-- A number (true and false count as 1 and 0) or a label. It may arrive before its run.
create table aether.scores (
    workflow bigint not null,
    run_id text collate "C" not null,
    name text not null,
    value double precision,
    label text,
    scored_at timestamptz not null,
    primary key (workflow, run_id, name)
);

-- Runs that an SDK reported as going for long. The finished run replaces the report.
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

-- Records that an SDK could not deliver.
create table aether.losses (
    workflow bigint not null,
    loss_id text not null,
    reason text not null,
    count bigint not null,
    reported_at timestamptz not null default now(),
    primary key (workflow, loss_id)
);

-- Generated from schemas/11_ingest.sql

-- Storing what agents send. Each function takes an array of records and answers with those it did not
-- store, as {index, reason}; a null reason is a harmless duplicate.

-- The records of a batch, which are its first line.
create function aether.records_of(batch text) returns jsonb
language sql immutable set search_path = '' as $$
    select split_part(batch, e'\n', 1)::jsonb;
$$;

-- In a batch of runs, a line follows for each one's body. Within the records, a body would be parsed three
-- times, which doubles the time that reading a batch takes.
create function aether.bodies_of(batch text) returns text[]
language sql immutable set search_path = '' as $$
    select (string_to_array(batch, e'\n'))[2:];
$$;

-- Stores reduced runs and queues them in the order of their index. They are inserted in the order of
-- their keys, so that overlapping batches cannot deadlock.
create function aether.store_runs(records jsonb, bodies text[]) returns jsonb
language plpgsql set search_path = '' as $$
declare
    stored_indexes integer[];
    batch_size integer;
begin
    with incoming as materialized (
        select * from rows from (jsonb_to_recordset(records) as (
            index integer, tenant_id text, workflow_id text, environment text, run_id text,
            started_at timestamptz, finished_at timestamptz, latency_ms float8, input_tokens bigint,
            output_tokens bigint, cost_usd float8, step_count integer, payload_bytes integer, incomplete boolean,
            simulated boolean, status text, agent_name text, workflow_version text, session_id text, user_id text,
            tags text[], observations_before_guardrails integer, max_observations integer,
            sliding_window_days float8, inline_policy jsonb, facts text[], fact_steps text[], measures jsonb,
            calls jsonb, model_usage jsonb, step_costs float8[], terms text[], scores jsonb
        )) with ordinality
    ),
    homes as materialized (
        select named.*, b.workflow, b.id as baseline
        from (select distinct tenant_id, workflow_id, environment from incoming order by 1, 2, 3) as named,
            aether.ensure_baseline(aether.ensure_workflow(tenant_id, workflow_id), environment) as b
    ),
    stored as (
        insert into aether.runs (
            workflow, baseline, started_at, finished_at, latency_ms, input_tokens, output_tokens, cost_usd,
            step_count, payload_bytes, incomplete, simulated, run_id, environment, status, agent_name,
            workflow_version, session_id, user_id, tags, observations_before_guardrails, max_observations,
            sliding_window_days, inline_policy, facts, fact_steps, measures, calls, model_usage, step_costs,
            terms, body
        )
        select
            workflow, baseline, started_at, finished_at, latency_ms, input_tokens, output_tokens, cost_usd,
            step_count, payload_bytes, incomplete, simulated, run_id, environment, status, agent_name,
            workflow_version, session_id, user_id, tags, observations_before_guardrails, max_observations,
            sliding_window_days, inline_policy, facts, fact_steps, measures, calls, model_usage, step_costs,
            array_to_tsvector(terms || ('workflow=' || workflow)), bodies[ordinality]::json
        from incoming inner join homes using (tenant_id, workflow_id, environment)
        order by workflow, run_id collate "C", index
        on conflict do nothing
        returning workflow, baseline, run_id, cardinality(facts) + step_count as weight
    ),
    arrivals as (
        select distinct on (stored.workflow, stored.run_id) stored.*, incoming.index, incoming.scores
        from incoming
        inner join homes using (tenant_id, workflow_id, environment)
        inner join stored on stored.baseline = homes.baseline and stored.run_id = incoming.run_id
        order by stored.workflow, stored.run_id, incoming.index
    ),
    queued as (
        insert into aether.waiting (workflow, baseline, weight, run_id)
        select workflow, baseline, weight, run_id from arrivals order by index
    ),
    scored as (
        -- A score sent on its own is the later word, whichever arrived first.
        insert into aether.scores
        select arrivals.workflow, arrivals.run_id, score.name, score.value, score.label, score.scored_at
        from arrivals, jsonb_populate_recordset(null::aether.scores, scores) as score
        on conflict do nothing
    )
    select array(select index from arrivals), (select count(*) from incoming) into stored_indexes, batch_size;

    if cardinality(stored_indexes) = batch_size then
        return '[]'::jsonb;
    end if;
    -- A new statement, so that it sees a copy that another sender committed a moment ago.
    return (
        select jsonb_agg(jsonb_build_object('index', index, 'reason', case
            when not exists (
                select from aether.runs
                where runs.workflow = aether.ensure_workflow(tenant_id, workflow_id) and runs.run_id = sent.run_id
                    and (runs.body::text = bodies[ordinality] or runs.body::jsonb = bodies[ordinality]::jsonb)
            ) then format('run_id: %s is already stored with a different body', to_json(run_id))
        end))
        from rows from (
            jsonb_to_recordset(records) as (index integer, tenant_id text, workflow_id text, run_id text)
        ) with ordinality as sent
        where index <> all(stored_indexes)
    );
end $$;

-- Stores a batch of runs.
create function aether.api_store_runs(batch text) returns jsonb
language plpgsql set search_path = '' as $$
begin
    return aether.store_runs(aether.records_of(batch), aether.bodies_of(batch));
end $$;

-- Stores scores; of two for the same run and name, the later scored_at wins.
create function aether.api_store_scores(batch jsonb) returns jsonb
language sql set search_path = '' as $$
    insert into aether.scores as earlier
    select distinct on (1, 2, 3)
        aether.ensure_workflow(tenant_id, workflow_id), run_id, name, value, label, coalesce(scored_at, now())
    from jsonb_to_recordset(batch) as (
        index integer, tenant_id text, workflow_id text, run_id text, name text, value float8, label text,
        scored_at timestamptz
    )
    order by 1, 2, 3, 6 desc, index desc
    on conflict (workflow, run_id, name) do update
    set value = excluded.value, label = excluded.label, scored_at = excluded.scored_at
    where excluded.scored_at >= earlier.scored_at;
    select '[]'::jsonb;
$$;

-- Notes runs that are still going.
create function aether.api_store_open_runs(batch jsonb) returns jsonb
language sql set search_path = '' as $$
    insert into aether.open_runs as earlier (workflow, run_id, environment, started_at, step_count, last_step)
    select distinct on (1, 2)
        aether.ensure_workflow(tenant_id, workflow_id), run_id, environment, started_at, step_count, last_step
    from jsonb_to_recordset(batch) as (
        tenant_id text, workflow_id text, run_id text, environment text, started_at timestamptz, step_count bigint,
        last_step text
    )
    order by 1, 2, step_count desc
    on conflict (workflow, run_id) do update
    set step_count = excluded.step_count, last_step = excluded.last_step, reported_at = now()
    where excluded.step_count >= earlier.step_count;
    select '[]'::jsonb;
$$;

-- Notes what an SDK could not deliver.
create function aether.api_store_losses(batch jsonb) returns jsonb
language sql set search_path = '' as $$
    insert into aether.losses (workflow, loss_id, reason, count)
    select aether.ensure_workflow(tenant_id, workflow_id), loss_id, reason, count
    from jsonb_to_recordset(batch) as (tenant_id text, workflow_id text, loss_id text, reason text, count bigint)
    order by 1, 2
    on conflict do nothing;
    select '[]'::jsonb;
$$;

-- Job: drops the reports of runs that have since finished. Until then, readers pass over them.
create function aether.forget_finished_runs() returns integer
language sql set search_path = '' as $$
    delete from aether.open_runs as report
    where (select true from aether.runs where runs.workflow = report.workflow and runs.run_id = report.run_id);
    select 0;
$$;

insert into aether.jobs (name, every) values ('forget_finished_runs', '1 minute');

-- Generated from schemas/12_assess.sql

-- Assessing runs: each once, in arrival order, one baseline to a transaction.

-- Takes runs through every stage. The caller holds the baseline's lock; the n-th run has position
-- b.assessed_runs + n.
create function aether.assess_in_turn(b aether.baselines, run_ids text[], p_lag integer) returns void
language plpgsql set search_path = '' as $$
begin
    perform aether.discount_approval_waits(b.workflow, run_ids);
    with verdicts as materialized (select * from aether.judge_runs(b, run_ids)),
    drift as materialized (select * from aether.detect_signals(b, run_ids))
    insert into aether.assessments (
        workflow, baseline, position, started_at, run_id, lag, risk_score, severity, baseline_run_count,
        signal_kinds, signals, explanations, guardrail_verdict, guardrail_result
    )
    select
        b.workflow, b.id, b.assessed_runs + turn.n,
        (select started_at from aether.runs where runs.workflow = b.workflow and runs.run_id = turn.run_id),
        run_id, p_lag, drift.risk_score, drift.severity, drift.baseline_run_count,
        array(select distinct signal ->> 'kind' from jsonb_array_elements(drift.signals) as signal order by 1),
        nullif(drift.signals, '[]'), nullif(drift.explanations, '[]'), verdicts.verdict, verdicts.result
    from unnest(run_ids) with ordinality as turn (run_id, n)
    left join drift using (run_id)
    left join verdicts using (run_id);

    perform aether.detect_shifts(b, run_ids);
    perform aether.raise_run_alerts(b, run_ids);
    perform aether.roll_up(b.workflow, run_ids, 1);
    perform aether.settle_decisions_of(b.workflow, run_ids);
    update aether.baselines set assessed_runs = assessed_runs + cardinality(run_ids), assessed_at = clock_timestamp()
    where id = b.id;
end $$;

-- Assesses runs, halving a batch that throws until the run at fault is alone and can be set aside.
create function aether.assess_or_set_aside(p_baseline bigint, run_ids text[], p_lag integer) returns void
language plpgsql set search_path = '' as $$
declare
    b aether.baselines;
    half constant integer := cardinality(run_ids) / 2;
begin
    select * into b from aether.baselines where id = p_baseline;
    perform aether.assess_in_turn(b, run_ids, p_lag);
exception
    -- These are the database's trouble, not the run's: it stays in the queue.
    when transaction_rollback or insufficient_resources or lock_not_available or system_error then
        raise;
    when others then
        if half > 0 then
            perform aether.assess_or_set_aside(p_baseline, run_ids[:half], p_lag);
            perform aether.assess_or_set_aside(p_baseline, run_ids[half + 1:], p_lag);
        else
            insert into aether.assessments (workflow, baseline, started_at, run_id, error)
            select workflow, baseline, started_at, run_id, sqlerrm
            from aether.runs where workflow = b.workflow and run_id = run_ids[1];
        end if;
end $$;

-- Assesses the head of a baseline's queue, at most 200 runs, and returns how many that was.
create function aether.assess_baseline(p_baseline bigint) returns integer
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    weight_limit constant integer := 30000;
    b aether.baselines;
    run_ids text[];
begin
    select * into b from aether.baselines where id = p_baseline for no key update;
    with head as (
        select ctid, sum(weight) over (order by arrival) - weight as weight_ahead
        from aether.waiting where workflow = b.workflow and baseline = b.id
        order by arrival limit 200
    ),
    taken as (
        delete from aether.waiting where ctid = any(array(select ctid from head where weight_ahead < weight_limit))
        returning run_id, arrival
    )
    select array_agg(run_id order by arrival) into run_ids from taken;
    if run_ids is not null then
        perform aether.assess_or_set_aside(b.id, run_ids, 0);
    end if;
    return coalesce(cardinality(run_ids), 0);
end $$;

-- How many runs wait, counted up to 100,000.
create function aether.backlog() returns integer
language sql stable set search_path = '' as $$
    select count(*) from (select from aether.waiting limit 100000) as counted;
$$;

-- Gives one batch to the baseline that has waited longest, so a busy one cannot starve the others, and
-- returns the backlog. Callers that overlap take different baselines.
create function aether.api_assess_waiting() returns integer
language plpgsql set search_path = '' set timezone = 'UTC' set jit = off set work_mem = '32MB' as $$
declare
    next_baseline bigint;
begin
    select b.id into next_baseline from aether.baselines as b
    where (select true from aether.waiting where workflow = b.workflow and baseline = b.id order by arrival limit 1)
    order by b.assessed_at nulls first limit 1 for no key update skip locked;
    if found then
        begin
            perform aether.assess_baseline(next_baseline);
        exception when query_canceled then
            -- A batch that outlasts the statement timeout goes to the back, or it would stop every other.
            update aether.baselines set assessed_at = clock_timestamp() where id = next_baseline;
        end;
    end if;
    return aether.backlog();
end $$;

-- Puts runs that were set aside back in the queue, once the cause is mended.
create function aether.api_retry_set_aside(args jsonb) returns jsonb
language sql set search_path = '' as $$
    with released as (
        delete from aether.assessments
        where error is not null and workflow in (
            select id from aether.workflows where args ->> 'tenant_id' is null or tenant_id = args ->> 'tenant_id'
        )
        returning workflow, baseline, run_id, assessed_at
    ),
    queued as (
        insert into aether.waiting (workflow, baseline, weight, run_id)
        select workflow, baseline, 1000, run_id from released order by assessed_at
    )
    select to_jsonb(count(*)) from released;
$$;

-- Generated from schemas/13_observe.sql

-- Assessing a run while its sender waits for the answer.

-- A stored run's assessment, or why it has none.
create function aether.assessment_of(p_workflow bigint, p_run_id text) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    a aether.assessments;
begin
    select * into a from aether.assessments where workflow = p_workflow and run_id = p_run_id;
    if a.position is null then
        return jsonb_build_object(
            'run_id', p_run_id, 'assessed', false,
            'reason', coalesce('set aside after an error: ' || a.error, 'waiting for its turn')
        );
    end if;
    return jsonb_build_object(
        'run_id', p_run_id, 'assessed', true, 'risk_score', a.risk_score, 'severity', a.severity,
        'baseline_run_count', a.baseline_run_count, 'lag', a.lag, 'signals', coalesce(a.signals, '[]'),
        'graph_explanations', coalesce(a.explanations, '[]'), 'guardrail_result', a.guardrail_result
    );
end $$;

-- Assesses a stored run now. Behind a short queue it takes its turn; a long one it passes, and the
-- assessment says by how many runs.
create function aether.assess_now(p_workflow bigint, p_run_id text) returns jsonb
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    short_queue constant integer := 50;
    v_baseline bigint;
    queue_length integer;
begin
    select id into v_baseline from aether.baselines
    where id = (select baseline from aether.runs where workflow = p_workflow and run_id = p_run_id)
    for no key update;
    select count(*) into queue_length from aether.waiting where workflow = p_workflow and baseline = v_baseline;
    if queue_length <= short_queue then
        perform aether.assess_baseline(v_baseline);
    end if;
    delete from aether.waiting where workflow = p_workflow and baseline = v_baseline and run_id = p_run_id;
    if found then
        perform aether.assess_or_set_aside(v_baseline, array[p_run_id], queue_length - 1);
    end if;
    return aether.assessment_of(p_workflow, p_run_id);
end $$;

-- Stores and assesses the one run in the batch.
create function aether.api_observe(batch text) returns jsonb
language plpgsql set search_path = '' as $$
declare
    records constant jsonb := aether.records_of(batch);
    reason constant text := aether.store_runs(records, aether.bodies_of(batch)) #>> '{0,reason}';
begin
    if reason is not null then
        perform aether.refuse(409, reason);
    end if;
    return (
        select aether.assess_now(aether.ensure_workflow(tenant_id, workflow_id), run_id)
        from jsonb_to_recordset(records) as (tenant_id text, workflow_id text, run_id text)
    );
end $$;

-- Observes a run and rolls back, so the answer is the one that the run would get and nothing is stored.
create function aether.api_dry_run(batch text) returns jsonb
language plpgsql set search_path = '' as $$
declare
    answer jsonb;
begin
    answer := aether.api_observe(batch);
    raise sqlstate 'AEDRY';
exception when sqlstate 'AEDRY' then
    return answer;
end $$;

-- Assesses one batch from a queue that holds any of these runs. Once none waits, answers their assessments.
create function aether.api_await_assessments(args jsonb) returns jsonb
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    v_baseline bigint;
begin
    select stored.baseline into v_baseline
    from jsonb_array_elements(args -> 'runs') as sent, aether.find_workflow(sent) as home,
        lateral (select baseline from aether.runs as r where workflow = home and run_id = sent ->> 'run_id') as stored
    where not exists (select from aether.assessments where workflow = home and run_id = sent ->> 'run_id')
    limit 1;
    if found and aether.assess_baseline(v_baseline) > 0 then
        return null;
    end if;
    return (
        select coalesce(jsonb_agg(sent || aether.assessment_of(aether.find_workflow(sent), sent ->> 'run_id')), '[]')
        from jsonb_array_elements(args -> 'runs') as sent
    );
end $$;

-- Generated from schemas/14_rollups.sql

-- Totals that are kept as runs are assessed, so that no overview reads the runs themselves.

-- Each sum of a measure comes with the number of runs that had it: unknown is not zero.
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
    timed_runs bigint not null,
    latency_ms double precision not null,
    counted_runs bigint not null,
    tokens numeric not null,
    priced_runs bigint not null,
    cost_usd double precision not null,
    primary key (workflow, grain, period, environment)
) with (fillfactor = 80);

create table aether.daily_usage (
    workflow bigint not null,
    day date not null,
    environment text not null,
    model text not null,
    user_id text not null, -- empty when the run names no user
    calls bigint not null,
    unpriced_calls bigint not null,
    input_tokens numeric not null,
    output_tokens numeric not null,
    cached_input_tokens numeric not null,
    cost_usd double precision not null,
    primary key (workflow, day, environment, model, user_id)
) with (fillfactor = 80);

-- Adds assessed runs to the totals (sign 1) or takes them out again (sign -1).
create function aether.roll_up(p_workflow bigint, run_ids text[], sign integer) returns void
language plpgsql set search_path = '' as $$
begin
    with batch as materialized (
        select found.* from unnest(run_ids) as wanted (id), lateral (
            select
                r.started_at, r.environment, r.status, r.simulated, r.step_count, r.latency_ms, r.cost_usd, r.user_id,
                r.input_tokens + r.output_tokens as tokens, r.model_usage, a.severity, a.guardrail_verdict
            from aether.runs as r inner join aether.assessments as a using (workflow, run_id)
            where workflow = p_workflow and run_id = wanted.id and a.position is not null
            offset 0
        ) as found
    ),
    by_period as (
        insert into aether.rollups as total
        select
            p_workflow, grain, date_trunc(grain, started_at, 'UTC'), environment,
            sign * count(*),
            sign * count(*) filter (where status = 'success'),
            sign * count(*) filter (where status = 'failed'),
            sign * count(*) filter (where severity in ('medium', 'high', 'critical')),
            sign * count(*) filter (where guardrail_verdict = 'warn'),
            sign * count(*) filter (where guardrail_verdict = 'block'),
            sign * count(*) filter (where simulated),
            sign * sum(step_count),
            sign * count(latency_ms), sign * coalesce(sum(latency_ms), 0),
            sign * count(tokens), sign * coalesce(sum(tokens), 0),
            sign * count(cost_usd), sign * coalesce(sum(cost_usd), 0)
        from batch, unnest(array['hour', 'day']) as grain
        group by 2, 3, 4
        on conflict (workflow, grain, period, environment) do update set
            runs = total.runs + excluded.runs,
            successes = total.successes + excluded.successes,
            failures = total.failures + excluded.failures,
            flagged = total.flagged + excluded.flagged,
            warned = total.warned + excluded.warned,
            blocked = total.blocked + excluded.blocked,
            simulated = total.simulated + excluded.simulated,
            steps = total.steps + excluded.steps,
            timed_runs = total.timed_runs + excluded.timed_runs,
            latency_ms = total.latency_ms + excluded.latency_ms,
            counted_runs = total.counted_runs + excluded.counted_runs,
            tokens = total.tokens + excluded.tokens,
            priced_runs = total.priced_runs + excluded.priced_runs,
            cost_usd = total.cost_usd + excluded.cost_usd
    )
    insert into aether.daily_usage as total
    select
        p_workflow, (started_at at time zone 'UTC')::date, environment, used.model, coalesce(user_id, ''),
        sign * sum(used.calls), sign * sum(used.unpriced_calls), sign * sum(used.input_tokens),
        sign * sum(used.output_tokens), sign * sum(used.cached_input_tokens), sign * sum(used.cost_usd)
    from batch, jsonb_to_recordset(model_usage) as used (
        model text, calls bigint, unpriced_calls bigint, input_tokens bigint, output_tokens bigint,
        cached_input_tokens bigint, cost_usd float8
    )
    group by 2, 3, 4, 5
    on conflict (workflow, day, environment, model, user_id) do update set
        calls = total.calls + excluded.calls,
        unpriced_calls = total.unpriced_calls + excluded.unpriced_calls,
        input_tokens = total.input_tokens + excluded.input_tokens,
        output_tokens = total.output_tokens + excluded.output_tokens,
        cached_input_tokens = total.cached_input_tokens + excluded.cached_input_tokens,
        cost_usd = total.cost_usd + excluded.cost_usd;
end $$;

-- Generated from schemas/15_search.sql

-- Finding the newest runs that match some filters. The planner cannot know whether matches are common
-- among recent runs or rare in all of history, so this looks first and then chooses the way.

create type aether.filters as (
    since timestamptz,
    until timestamptz, -- with until_run_id, the key before which runs must lie
    until_run_id text,
    terms tsquery,
    severities text [],
    verdicts text []
);

-- The filters, ending at this key if they did not end sooner.
create function aether.ending_at(f aether.filters, until timestamptz, run_id text) returns aether.filters
language sql immutable set search_path = '' as $$
    select case
        when until < f.until then (f.since, until, run_id, f.terms, f.severities, f.verdicts)::aether.filters else f
    end;
$$;

-- Walks back in time over at most `budget` runs, matching terms alone. Quick when matches are common.
create function aether.walk_runs(p_workflow bigint, f aether.filters, size integer, budget integer) returns tid[]
language plpgsql stable set search_path = '' set enable_sort = off as $$
begin
    return array(
        select ctid from (
            select ctid, terms from aether.runs
            where workflow = p_workflow and started_at >= f.since and (started_at, run_id) < (f.until, f.until_run_id)
            order by started_at desc, run_id desc limit budget
        ) as r
        where f.terms is null or terms @@ f.terms
        limit size
    );
end $$;

-- Takes every run with the terms from their index. Null if there are more than `budget`.
create function aether.look_up_runs(p_workflow bigint, f aether.filters, size integer, budget integer) returns tid[]
language plpgsql stable set search_path = '' set enable_seqscan = off as $$
begin
    return (
        with termed as materialized (
            select ctid, started_at, run_id from aether.runs
            where terms @@ (f.terms && ('workflow=' || p_workflow)::tsquery) limit budget + 1
        )
        select array(
            select ctid from (
                select * from termed where started_at >= f.since and (started_at, run_id) < (f.until, f.until_run_id)
                order by started_at desc, run_id desc offset 0
            ) as r
            where coalesce(f.severities, f.verdicts) is null or (
                select (f.severities is null or severity = any(f.severities))
                    and (f.verdicts is null or guardrail_verdict = any(f.verdicts))
                from aether.assessments where workflow = p_workflow and run_id = r.run_id
            )
            limit size
        )
        where (select count(*) from termed) <= budget
    );
end $$;

-- The end of the last day on which a run had the terms, found by halving the days that had runs. A walk
-- that starts there passes over all that came after a value fell out of use, such as an old version.
create function aether.last_day_with(p_workflow bigint, f aether.filters) returns timestamptz
language plpgsql stable set search_path = '' set timezone = 'UTC' set enable_seqscan = off as $$
declare
    days date[] := array(
        with recursive ends (moment) as (
            select f.until + interval '1 microsecond'
            union all
            select (
                select date_trunc('day', max(started_at)) from aether.runs
                where workflow = p_workflow and started_at >= f.since and started_at < moment
            )
            from ends where moment is not null
        )
        select moment::date from ends where moment is not null offset 1
    );
    newer date[];
begin
    while cardinality(days) > 1 loop
        newer := days[:cardinality(days) / 2];
        days := case when exists (
            select from aether.runs
            where terms @@ (f.terms && ('workflow=' || p_workflow)::tsquery)
                and array[(started_at at time zone 'UTC')::date] && newer
        ) then newer else days[cardinality(newer) + 1:] end;
    end loop;
    return (days[1] + 1)::timestamptz;
end $$;

-- Walks back through the assessments with each wanted severity or verdict, whichever is rarer.
create function aether.walk_assessments(p_workflow bigint, f aether.filters, size integer) returns tid[]
language plpgsql stable set search_path = '' set enable_sort = off as $$
declare
    by_severity constant boolean := f.verdicts is null or coalesce('info' <> all(f.severities), false);
    found_runs tid[];
begin
    execute format($q$
        select array(
            select found.ctid from (select distinct unnest($4)) as wanted (value), lateral (
                select r.ctid, a.started_at, a.run_id
                from aether.assessments as a, lateral (
                    select ctid, terms from aether.runs where workflow = $1 and run_id = a.run_id offset 0
                ) as r
                where a.workflow = $1 and a.%I = value and a.started_at >= ($2).since
                    and (a.started_at, a.run_id) < (($2).until, ($2).until_run_id)
                    and coalesce(r.terms @@ ($2).terms, true)
                    and (($2).severities is null or a.severity = any(($2).severities))
                    and (($2).verdicts is null or a.guardrail_verdict = any(($2).verdicts))
                order by a.started_at desc, a.run_id desc limit $3
            ) as found
            order by found.started_at desc, found.run_id desc limit $3
        )
    $q$, case when by_severity then 'severity' else 'guardrail_verdict' end)
    into found_runs using p_workflow, f, size, case when by_severity then f.severities else f.verdicts end;
    return found_runs;
end $$;

-- The newest `size` matching runs, newest first, as row addresses that hold for the calling statement.
-- args has any of since, until, cursor, terms, severities and verdicts.
create function aether.find_runs(p_workflow bigint, args jsonb, size integer) returns tid[]
language plpgsql stable set search_path = '' as $$
declare
    -- Terms are common if at least this many of the newest 1,000 runs have them: then a walk is short.
    common constant integer := 5 + size / 200;
    f aether.filters := jsonb_populate_record(null::aether.filters, args);
    -- Any other form fails the cast, also one such as `today` that Postgres could read.
    cursor_time constant timestamptz := regexp_replace(args ->> 'cursor', '^(?:(\d{4}-\S+) )?.*', '\1')::timestamptz;
    found_runs tid[];
begin
    f.since := coalesce(f.since, '-infinity');
    f.until := least(f.until, 'infinity');
    f.until_run_id := '';
    f := aether.ending_at(f, cursor_time, substring(args ->> 'cursor' from ' (.*)'));
    if f.terms is not null and cardinality(aether.walk_runs(p_workflow, f, common, 1000)) < common then
        found_runs := aether.look_up_runs(p_workflow, f, size, greatest(3 * size, 5000));
        if found_runs is null and cardinality(aether.walk_runs(p_workflow, f, 1, 1000)) = 0 then
            f := aether.ending_at(f, aether.last_day_with(p_workflow, f), '');
        end if;
    end if;
    return case
        when found_runs is not null then found_runs
        when coalesce(f.severities, f.verdicts) is null then aether.walk_runs(p_workflow, f, size, null)
        else aether.walk_assessments(p_workflow, f, size)
    end;
end $$;

-- Generated from schemas/16_history.sql

-- Reading runs back: filtered lists, their totals, and one run whole.

-- A workflow's runs, newest first.
create function aether.api_history(args jsonb) returns json
language plpgsql stable set search_path = '' set enable_seqscan = off as $$
declare
    size constant integer := (args -> 'limit')::integer;
    found_runs constant tid[] := aether.find_runs(aether.find_workflow(args), args, size + 1);
begin
    return json_build_object(
        'items', (
            select coalesce(json_agg(item order by started_at desc, run_id desc), '[]') from (
                select
                    r.run_id, r.started_at, r.environment, r.status, r.agent_name, r.workflow_version, r.session_id,
                    r.user_id, r.tags, r.step_count, r.latency_ms, r.input_tokens, r.output_tokens, r.cost_usd,
                    r.incomplete, r.simulated, a.position is not null as assessed, a.risk_score, a.severity,
                    coalesce(a.signal_kinds, '{}') as signal_kinds, a.guardrail_verdict
                from aether.runs as r left join lateral (
                    select * from aether.assessments where workflow = r.workflow and run_id = r.run_id offset 0
                ) as a on true
                where r.ctid = any(found_runs[:size])
            ) as item
        ),
        'next', (
            select (to_json(started_at) #>> '{}') || ' ' || run_id from aether.runs
            where ctid = found_runs[size] and cardinality(found_runs) > size
        )
    );
end $$;

-- Totals over the newest 10,000 runs that match the filters; capped says that there are more.
create function aether.api_history_totals(args jsonb) returns json
language plpgsql stable set search_path = '' set enable_seqscan = off as $$
declare
    size constant integer := 10000;
    found_runs constant tid[] := aether.find_runs(aether.find_workflow(args), args, size + 1);
begin
    return (
        select to_json(totals) from (
            select
                count(*) as runs, cardinality(found_runs) > size as capped,
                count(*) filter (where status = 'success') as successes,
                count(*) filter (where severity in ('medium', 'high', 'critical')) as flagged,
                count(*) filter (where guardrail_verdict <> 'pass') as violating,
                percentile_cont(0.5) within group (order by latency_ms) as median_latency_ms,
                percentile_cont(0.95) within group (order by latency_ms) as p95_latency_ms,
                sum(cost_usd) as cost_usd, count(cost_usd) as priced_runs
            from aether.runs as r left join lateral (
                select severity, guardrail_verdict from aether.assessments
                where workflow = r.workflow and run_id = r.run_id offset 0
            ) as a on true
            where r.ctid = any(found_runs[:size])
        ) as totals
    );
end $$;

-- One run as it was sent, with everything that Aether knows about it.
create function aether.api_run(args jsonb) returns json
language plpgsql stable set search_path = '' as $$
declare
    r aether.runs;
begin
    select * into r from aether.runs where workflow = aether.find_workflow(args) and run_id = args ->> 'run_id';
    if not found then
        perform aether.refuse(404, format('run_id: this workflow has no run %s', args -> 'run_id'));
    end if;
    return json_build_object(
        'run', r.body,
        'assessment', aether.assessment_of(r.workflow, r.run_id),
        'decisions', aether.decisions_of(r.workflow, r.run_id),
        'scores', (
            select coalesce(json_object_agg(name, coalesce(to_json(label), to_json(value))), '{}')
            from aether.scores where workflow = r.workflow and run_id = r.run_id
        ),
        'measures', json_build_object(
            'step_count', r.step_count, 'latency_ms', r.latency_ms, 'payload_bytes', r.payload_bytes,
            'input_tokens', r.input_tokens, 'output_tokens', r.output_tokens, 'cost_usd', r.cost_usd,
            'step_costs', r.step_costs, 'model_usage', coalesce(r.model_usage, '[]')
        )
    );
end $$;

-- Generated from schemas/17_overview.sql

-- Overviews of workflows and of the deployment, read from rollups.

-- Liveness for anyone who asks, so nothing here is about a tenant.
create function aether.api_health() returns jsonb
language plpgsql stable set search_path = '' as $$
begin
    return jsonb_build_object(
        'schema_version', (select max(version) from supabase_migrations.schema_migrations),
        'jobs', jsonb_build_object(
            'seconds_since_run', (
                select round(extract(epoch from now() - max(last_run_at))) from aether.jobs
                where last_run_at > '2000-01-01Z'
            ),
            'failing', array(select name from aether.jobs where last_error is not null order by name),
            'waiting_runs', aether.backlog()
        )
    );
end $$;

-- Every workflow in reach with its totals, open alerts, and its last 14 days that had runs.
create function aether.api_workflows(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
begin
    return aether.page(array(
        select (to_jsonb(experiment) - 'workflow_key') || jsonb_build_object(
            'id', w.id,
            'environments', array(select environment from aether.baselines where workflow = w.id order by id),
            'waiting_runs', (select count(*) from (select from aether.waiting where workflow = w.id limit 10000) as c),
            'set_aside_runs', (select count(*) from aether.assessments where workflow = w.id and error is not null),
            'lost_records', (
                select coalesce(jsonb_object_agg(reason, lost), '{}')
                from (select reason, sum(count) as lost from aether.losses where workflow = w.id group by 1) as lost
            ),
            'open_runs', array(
                select to_jsonb(report) - 'workflow' from aether.open_runs as report
                where workflow = w.id
                    and not exists (select from aether.runs where workflow = w.id and run_id = report.run_id)
                order by started_at desc limit 20
            ),
            'trend', array(
                select to_jsonb(days) from (
                    select period, sum(runs) as runs, sum(flagged) as flagged from aether.rollups
                    where workflow = w.id and grain = 'day' group by period order by period desc limit 14
                ) as days order by period
            )
        )
        from aether.workflows as w, lateral (
            select * from public.aether_experiments as e
            where e.tenant_id = w.tenant_id and e.workflow_id = w.workflow_id offset 0
        ) as experiment
        where (args ->> 'tenant_id' is null or w.tenant_id = args ->> 'tenant_id')
            and (args ->> 'workflow_id' is null or w.workflow_id = args ->> 'workflow_id')
            and (args ->> 'cursor' is null or w.id < (args ->> 'cursor')::bigint)
        order by w.id desc limit (args -> 'limit')::integer + 1
    ), args);
end $$;

-- A workflow's totals over its latest 1,000 hours or days that had runs, oldest first.
create function aether.api_timeline(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    v_grain constant text := coalesce(args ->> 'grain', (
        select case when count(distinct period) > 7 then 'day' else 'hour' end from aether.rollups
        where workflow = v_workflow and grain = 'day'
            and period >= coalesce((args ->> 'since')::timestamptz, '-infinity')
    ));
begin
    return jsonb_build_object('grain', v_grain, 'items', array(
        select to_jsonb(periods) from (
            select
                period, sum(runs) as runs, sum(successes) as successes, sum(failures) as failures,
                sum(flagged) as flagged, sum(warned) as warned, sum(blocked) as blocked,
                sum(steps)::float8 / sum(runs) as mean_steps,
                sum(latency_ms) / nullif(sum(timed_runs), 0) as mean_latency_ms,
                sum(tokens)::float8 / nullif(sum(counted_runs), 0) as mean_tokens,
                sum(cost_usd) / nullif(sum(priced_runs), 0) as mean_cost_usd
            from aether.rollups
            where workflow = v_workflow and grain = v_grain and runs > 0
                and period >= coalesce(date_trunc(v_grain, (args ->> 'since')::timestamptz), '-infinity')
                and (args ->> 'environment' is null or environment = args ->> 'environment')
            group by period order by period desc limit 1000
        ) as periods order by period
    ));
end $$;

-- Tokens and cost by model, user or day; the 1,000 largest, or for days the latest.
create function aether.api_usage(args jsonb) returns jsonb
language plpgsql stable set search_path = '' set plan_cache_mode = force_custom_plan as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    v_by constant text := args ->> 'by';
    v_environment constant text := args ->> 'environment';
    since constant date := coalesce((args ->> 'since')::timestamptz::date, '-infinity');
begin
    return jsonb_build_object('by', v_by, 'items', array(
        select to_jsonb(totals) from (
            select
                nullif(case v_by when 'model' then model when 'user' then user_id else day::text end, '') as key,
                sum(calls) as calls, sum(unpriced_calls) as unpriced_calls, sum(input_tokens) as input_tokens,
                sum(output_tokens) as output_tokens, sum(cached_input_tokens) as cached_input_tokens,
                case when sum(calls) > sum(unpriced_calls) then sum(cost_usd) end as cost_usd
            from aether.daily_usage
            where workflow = v_workflow and calls > 0 and day >= since
                and (v_environment is null or environment = v_environment)
            group by 1
        ) as totals
        order by case when v_by = 'day' then key end desc, cost_usd desc nulls last, input_tokens desc
        limit 1000
    ));
end $$;
