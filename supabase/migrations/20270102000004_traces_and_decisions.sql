-- Generated from schemas/50_traces.sql

-- OpenTelemetry spans, staged until their trace has gone quiet. A trace's workflow is its root's, and the
-- root comes last, so spans wait in their tenant's unnamed workflow. They go once the run is stored.

create table aether.traces (
    workflow bigint not null,
    tenant_id text collate "C" not null,
    run_id text collate "C" not null, -- the trace id
    received_at timestamptz not null default now(),
    quiet interval not null, -- how long to wait after the latest new span
    due_at timestamptz not null,
    span_count integer not null,
    bytes integer not null,
    attempts integer not null default 0,
    lease uuid,
    leased_until timestamptz not null default '-infinity',
    error text, -- why the trace was set aside
    primary key (workflow, run_id)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
create index traces_in_turn on aether.traces (due_at) where error is null;

-- The spans of one trace from one request, masked.
create table aether.trace_parts (
    workflow bigint not null,
    run_id text collate "C" not null,
    digest uuid not null, -- of the body, so that an exporter's retry adds nothing
    arrival bigint generated always as identity,
    span_count integer not null,
    bytes integer not null,
    body json not null,
    primary key (workflow, run_id, digest)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
alter table aether.trace_parts alter column body set compression lz4;

-- A late span does not say which workflow its run is in. The condition spares other runs this index,
-- without parsing their bodies.
create index runs_by_trace on aether.runs (run_id)
where octet_length(run_id) = 32 and strpos(body::text, '"otel.trace_id"') > 0;

-- The workflow that already holds this trace's run, or null. An SDK's run with the same id does not count.
create function aether.trace_workflow(p_tenant_id text, p_run_id text) returns bigint
language plpgsql stable set search_path = '' as $$
begin
    return (
        select min(workflow) from aether.runs
        where run_id = p_run_id collate "C" and octet_length(run_id) = 32 and strpos(body::text, '"otel.trace_id"') > 0
            and (select tenant_id from aether.workflows where id = workflow) = p_tenant_id collate "default"
            and body #>> '{metadata,otel.trace_id}' = p_run_id
        group by run_id -- or the minimum would be sought by walking the primary key
    );
end $$;

-- Stages parts, and answers with those past a trace's limits as {index, reason}.
create function aether.api_store_trace_parts(batch json) returns jsonb
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    max_spans constant integer := 10000;
    max_bytes constant integer := 32000000;
    refused jsonb;
    rootless aether.traces[];
begin
    with incoming as materialized (
        select sent.*, home,
            coalesce(t.span_count, 0) + sum(sent.span_count) over so_far <= max_spans
            and coalesce(t.bytes, 0) + sum(sent.bytes) over so_far <= max_bytes as fits
        from json_to_recordset(batch) as sent (
            index integer, tenant_id text collate "C", run_id text collate "C", digest uuid, quiet interval,
            span_count integer, bytes integer, body json
        )
        cross join aether.ensure_workflow(sent.tenant_id collate "default", '') as home
        left join lateral (
            select span_count, bytes from aether.traces
            where workflow = home and run_id = sent.run_id offset 0
        ) as t on true
        where not exists (
            select from aether.trace_parts
            where workflow = home and run_id = sent.run_id and digest = sent.digest offset 0
        )
        window so_far as (partition by sent.tenant_id, sent.run_id order by sent.index)
    ),
    staged as (
        insert into aether.trace_parts (workflow, run_id, digest, span_count, bytes, body)
        select home, run_id, digest, span_count, bytes, body from incoming where fits
        order by tenant_id, run_id, digest
        on conflict do nothing
        returning workflow as home, run_id, digest
    ),
    noted as (
        insert into aether.traces as t (workflow, tenant_id, run_id, quiet, due_at, span_count, bytes)
        select home, tenant_id, run_id, min(quiet), now() + min(quiet), sum(span_count), sum(bytes)
        from staged inner join incoming using (home, run_id, digest)
        group by 1, 2, 3 order by 2, 3
        on conflict (workflow, run_id) do update set
            quiet = least(t.quiet, excluded.quiet),
            due_at = now() + least(t.quiet, excluded.quiet),
            span_count = t.span_count + excluded.span_count,
            bytes = t.bytes + excluded.bytes
        returning t
    )
    select
        array(select t from noted where (t).quiet > interval '10 seconds'),
        (
            select jsonb_agg(jsonb_build_object('index', index, 'reason', format(
                'trace %s: more than %s spans or %s bytes', run_id, max_spans, max_bytes
            )))
            from incoming where not fits
        )
    into rootless, refused;

    -- Late spans have no root to wait for. A new statement, so that it sees a run stored a moment ago.
    update aether.traces as t set quiet = '0', due_at = now()
    from unnest(rootless) as late
    where t.workflow = late.workflow and t.run_id = late.run_id
        and aether.trace_workflow(late.tenant_id, late.run_id) is not null;
    return coalesce(refused, '[]'::jsonb);
end $$;

-- Lists the traces that are not yet runs: the tenant's, or all when tenant_id is null.
create function aether.api_pending_traces(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.page(array(
        select jsonb_build_object(
            'id', position, 'tenant_id', tenant_id, 'trace_id', run_id, 'span_count', span_count,
            'received_at', received_at, 'due_at', due_at, 'error', error
        )
        from aether.traces, concat_ws(' ', to_char(received_at, 'YYYYMMDDHH24MISSUS'), run_id, tenant_id) as position
        where tenant_id = coalesce(args ->> 'tenant_id', tenant_id)
            and (args ->> 'cursor' is null or position < args ->> 'cursor')
        order by position desc limit (args -> 'limit')::integer + 1
    ), args);
$$;

-- Generated from schemas/51_trace_runs.sql

-- Turning staged traces into runs. The function leases some, assembles them, and stores each run in the
-- transaction that drops its spans. If it dies in between, the lease runs out and nothing has changed.

-- Leases up to 100 due traces or about 4 MB, with their spans and the run that late spans belong to.
-- A trace whose lease once ran out comes alone, so that one which kills its worker takes no others along.
create function aether.api_claim_traces() returns json
language plpgsql set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    max_bytes constant integer := 4000000;
    max_attempts constant integer := 5;
    t aether.traces;
    stored json;
    items json[] := '{}'::json[];
    bytes_taken bigint := 0;
begin
    for t in
        select * from aether.traces where error is null and due_at <= now() and leased_until <= now()
        order by due_at limit 100 for update skip locked
    loop
        exit when bytes_taken > max_bytes or (bytes_taken > 0 and t.attempts > 0);
        update aether.traces set
            attempts = attempts + 1, lease = gen_random_uuid(), leased_until = now() + interval '1 minute',
            error = case when attempts >= max_attempts then format('not stored after %s attempts', attempts) end
        where workflow = t.workflow and run_id = t.run_id
        returning * into t;
        continue when t.error is not null;
        select body into stored from aether.runs
        where workflow = (select aether.trace_workflow(t.tenant_id, t.run_id)) and run_id = t.run_id;
        items := items || (
            select json_build_object(
                'home', t.workflow, 'tenant_id', t.tenant_id, 'run_id', t.run_id, 'lease', t.lease, 'stored', stored,
                'digests', json_agg(digest), 'parts', json_agg(body order by arrival)
            )
            from aether.trace_parts where workflow = t.workflow and run_id = t.run_id
        );
        bytes_taken := bytes_taken + t.bytes + coalesce(octet_length(stored::text), 0);
        exit when t.attempts > 1;
    end loop;
    return json_build_object('items', items, 'remaining', (
        select count(*) from (
            select from aether.traces where error is null and due_at <= now() and leased_until <= now() limit 100000
        ) as counted
    ));
end $$;

-- Puts late spans on their run. Once it is assessed, its facts and measures stay as the baseline counted them.
create function aether.extend_run(p_workflow bigint, reduced jsonb, p_body json) returns void
language plpgsql set search_path = '' as $$
declare
    r constant aether.runs := jsonb_populate_record(null::aether.runs, reduced - 'terms');
    assessed boolean;
begin
    perform from aether.baselines
    where id = (select baseline from aether.runs where workflow = p_workflow and run_id = r.run_id)
    for no key update;
    assessed := exists (
        select from aether.assessments where workflow = p_workflow and run_id = r.run_id and position is not null
    );
    perform aether.roll_up(p_workflow, array[r.run_id], -1);
    update aether.runs set
        started_at = case when assessed then started_at else r.started_at end,
        facts = case when assessed then facts else r.facts end,
        fact_steps = case when assessed then fact_steps else r.fact_steps end,
        measures = case when assessed then measures else r.measures end,
        finished_at = r.finished_at, latency_ms = r.latency_ms, status = r.status, incomplete = r.incomplete,
        input_tokens = r.input_tokens, output_tokens = r.output_tokens, cost_usd = r.cost_usd,
        model_usage = r.model_usage, step_costs = r.step_costs, step_count = r.step_count,
        payload_bytes = r.payload_bytes, agent_name = r.agent_name, workflow_version = r.workflow_version,
        session_id = r.session_id, user_id = r.user_id, calls = r.calls, body = p_body,
        terms = array_to_tsvector(aether.texts(reduced -> 'terms') || ('workflow=' || p_workflow))
    where workflow = p_workflow and run_id = r.run_id;
    perform aether.roll_up(p_workflow, array[r.run_id], 1);
    if assessed then
        perform aether.judge_late(p_workflow, r.run_id, r.facts, r.fact_steps, r.calls);
    end if;
end $$;

-- What the function says of a run that it assembled. `change` is new, extended or none.
create type aether.assembly as (
    index integer, home bigint, tenant_id text, run_id text collate "C", lease uuid, change text, digests uuid []
);

-- Stores assembled runs and drops the spans they were made from. A run whose lease was lost is passed over.
create function aether.api_store_traces(batch text) returns jsonb
language plpgsql set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    records constant jsonb := aether.records_of(batch);
    bodies constant text[] := aether.bodies_of(batch);
    sent constant aether.assembly[] := array(
        select a from jsonb_populate_recordset(null::aether.assembly, records) as a
    );
    held aether.assembly[] := array(
        select a from unnest(sent) as a, lateral (
            select from aether.traces where workflow = a.home and run_id = a.run_id and lease = a.lease for update
        ) as locked
    );
    indexes constant integer[] := array(select index from unnest(sent));
    line integer;
    made aether.assembly;
    unstored jsonb := '[]'::jsonb;
begin
    for made in select * from unnest(held) where change = 'extended' loop
        line := array_position(indexes, made.index);
        begin
            perform aether.extend_run(
                aether.trace_workflow(made.tenant_id, made.run_id), records -> (line - 1), bodies[line]::json
            );
        exception
            -- These are the database's trouble, not the trace's: it is tried again.
            when transaction_rollback or insufficient_resources or lock_not_available or system_error then
                raise;
            when others then
                unstored := unstored || jsonb_build_object('index', made.index, 'reason', sqlerrm);
        end;
    end loop;
    unstored := unstored || (
        select aether.store_runs(coalesce(jsonb_agg(records -> (n - 1)), '[]'), array_agg(bodies[n]))
        from unnest(held), array_position(indexes, index) as n where change = 'new'
    );

    held := array(
        select a from unnest(held) as a where a.index not in (
            select index from jsonb_to_recordset(unstored) as refused (index integer, reason text)
            where reason is not null
        )
    );
    foreach made in array held loop
        delete from aether.trace_parts
        where workflow = made.home and run_id = made.run_id and digest = any(made.digests);
        -- Spans that came during assembly are late spans now.
        update aether.traces set
            span_count = rest.span_count, bytes = rest.bytes, quiet = '0', due_at = now(),
            attempts = 0, lease = null, leased_until = '-infinity'
        from (
            select sum(span_count) as span_count, sum(bytes) as bytes from aether.trace_parts
            where workflow = made.home and run_id = made.run_id having count(*) > 0
        ) as rest
        where workflow = made.home and run_id = made.run_id;
        if not found then
            delete from aether.traces where workflow = made.home and run_id = made.run_id;
        end if;
    end loop;
    return unstored;
end $$;

-- Keeps a trace that cannot become a run, with the reason.
create function aether.api_set_trace_aside(args jsonb) returns jsonb
language sql set search_path = '' as $$
    update aether.traces set error = args ->> 'error'
    where workflow = (args -> 'home')::bigint and run_id = args ->> 'run_id' and lease = (args ->> 'lease')::uuid
    returning 'true'::jsonb;
$$;

-- Gives traces that were set aside another try: the tenant's, or all when tenant_id is null.
create function aether.api_retry_traces(args jsonb) returns jsonb
language sql set search_path = '' as $$
    with released as (
        update aether.traces set error = null, attempts = 0, lease = null, leased_until = '-infinity'
        where error is not null and tenant_id = coalesce(args ->> 'tenant_id', tenant_id)
        returning run_id
    )
    select to_jsonb(count(*)) from released;
$$;

-- Generated from schemas/60_decisions.sql

-- Decisions, and how each finds its run whichever of the two arrives first.
-- One that names no workflow is kept in its tenant's workflow '' until a run claims it.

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

-- Decisions from outside a run that the run's rules have not judged yet.
create table aether.loose_decisions (
    workflow bigint not null,
    decision bigint not null,
    recheck_at timestamptz default now(),
    run_id text collate "C" not null,
    facts text[] not null,
    primary key (workflow, run_id, decision),
    foreign key (workflow, decision) references aether.decisions on delete cascade on update cascade,
    unique (workflow, decision)
);
create index loose_decisions_due on aether.loose_decisions (recheck_at) where recheck_at is not null;

-- What a user's handler did with an alternative.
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

-- The workflow of the tenant's only run with this id; null when there is none, or more than one.
create function aether.workflow_of_run(p_tenant_id text, p_run_id text) returns bigint
language plpgsql stable set search_path = '' as $$
begin
    return (
        select min(w.id) from aether.workflows as w
        where w.tenant_id = p_tenant_id and (select true from aether.runs where workflow = w.id and run_id = p_run_id)
        having count(*) = 1
    );
end $$;

-- Stores decisions and answers with those it did not store, as {index, reason}; null is a duplicate.
create function aether.api_store_decisions(batch jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    stored_indexes integer[];
begin
    with incoming as materialized (
        select distinct on (tenant_id, decision_id) *
        from jsonb_to_recordset(batch) as (
            index integer, tenant_id text, workflow_id text, decision_id text, run_id text, name text,
            decided_at timestamptz, chosen_action text, chosen_cost numeric, cheapest_alternative text,
            cheapest_cost numeric, opportunity_costs jsonb, facts text[], body jsonb
        )
        order by tenant_id, decision_id, index
    ),
    stored as (
        insert into aether.decisions (
            workflow, decided_at, tenant_id, decision_id, run_id, name, chosen_action, chosen_cost,
            cheapest_alternative, cheapest_cost, opportunity_costs, body
        )
        select
            coalesce(
                -- It may be a deleted run's, so it joins no namesake, and the workflow '' refuses it.
                case when workflow_id is null and not aether.is_barred(tenant_id, '', run_id, null, decided_at) then
                    aether.workflow_of_run(tenant_id, run_id)
                end,
                aether.ensure_workflow(tenant_id, coalesce(workflow_id, ''))
            ),
            decided_at, tenant_id, decision_id, run_id, name, chosen_action, chosen_cost, cheapest_alternative,
            cheapest_cost, opportunity_costs, body
        from incoming
        on conflict do nothing
        returning workflow, id, tenant_id, decision_id
    ),
    loose as (
        insert into aether.loose_decisions (workflow, decision, run_id, facts)
        select workflow, id, run_id, facts from stored inner join incoming using (tenant_id, decision_id)
        where facts is not null
    )
    select array(select index from stored inner join incoming using (tenant_id, decision_id)) into stored_indexes;

    -- A new statement, so that it sees a copy that another sender committed a moment ago.
    return (
        select coalesce(jsonb_agg(jsonb_build_object('index', index, 'reason', case
            when sent.body is distinct from (
                select d.body from aether.decisions as d
                where d.decision_id = sent.decision_id and d.tenant_id = sent.tenant_id
            ) then format('decision_id: %s is already stored with a different body', to_json(decision_id))
        end)), '[]')
        from jsonb_to_recordset(batch) as sent (index integer, tenant_id text, decision_id text, body jsonb)
        where index <> all(stored_indexes)
    );
end $$;

-- Moves a loose decision to its run, if that has come, and has it judged once the run is assessed.
create function aether.settle_decision(loose aether.loose_decisions) returns void
language plpgsql set search_path = '' as $$
declare
    home constant bigint := (
        select case when workflow_id = '' then aether.workflow_of_run(tenant_id, loose.run_id) else id end
        from aether.workflows where id = loose.workflow
    );
begin
    if home <> loose.workflow then
        update aether.decisions set workflow = home where workflow = loose.workflow and id = loose.decision;
    end if;
    -- Not before the assessment, which writes to the same incident.
    if exists (select from aether.assessments where workflow = home and run_id = loose.run_id) then
        delete from aether.loose_decisions where workflow = home and decision = loose.decision;
        perform aether.judge_late(home, loose.run_id, loose.facts, null, null);
    end if;
end $$;

-- Settles the decisions that were waiting for these runs, which have just been assessed.
create function aether.settle_decisions_of(p_workflow bigint, run_ids text[]) returns void
language plpgsql set search_path = '' as $$
declare
    homeless constant bigint := (
        select id from aether.workflows
        where workflow_id = '' and tenant_id = (select tenant_id from aether.workflows where id = p_workflow)
    );
    loose aether.loose_decisions;
begin
    for loose in
        select * from aether.loose_decisions where workflow in (p_workflow, homeless) and run_id = any(run_ids)
        order by decision for update skip locked
    loop
        perform aether.settle_decision(loose);
    end loop;
end $$;

-- Job: settles new decisions whose run came first. A decision and its run that commit together see
-- neither the other, so it looks again, ever less often, for a minute. After that the run does the finding.
create function aether.settle_decisions() returns integer
language plpgsql set search_path = '' as $$
declare
    loose aether.loose_decisions;
    taken integer := 0;
begin
    for loose in
        select * from aether.loose_decisions where recheck_at <= now() order by recheck_at limit 200
        for update skip locked
    loop
        update aether.loose_decisions set recheck_at = (
            select now() + (now() - received_at) + interval '1 second' from aether.decisions
            where workflow = loose.workflow and id = loose.decision and received_at > now() - interval '1 minute'
        )
        where workflow = loose.workflow and decision = loose.decision;
        perform aether.settle_decision(loose);
        taken := taken + 1;
    end loop;
    return case when taken = 200 then taken else 0 end;
end $$;

insert into aether.jobs (name, every) values ('settle_decisions', '5 seconds');

-- Settles decisions that were just stored, without waiting for the job.
create function aether.api_settle_decisions(args jsonb) returns integer
language sql set search_path = '' as $$
    select aether.settle_decisions();
$$;

-- Generated from schemas/61_opportunity_costs.sql

-- Where money is left on the table: what the chosen actions cost beyond the cheapest discarded ones.

create table aether.decision_totals (
    workflow bigint not null,
    day date not null,
    choice uuid not null, -- a digest of the three names, which together can be too long for a key
    name text not null,
    chosen_action text not null,
    cheapest_alternative text,
    decisions bigint not null,
    priced_decisions bigint not null,
    chosen_cost numeric not null,
    left_on_table numeric not null,
    primary key (workflow, day, choice)
) with (fillfactor = 70);
create index decision_totals_emptied on aether.decision_totals (workflow) where decisions <= 0;

-- Trigger: adds the changed decisions to the totals (argument 1) or takes them out (-1), so that moving
-- or deleting a decision needs no care of its own.
create function aether.total_decisions() returns trigger
language plpgsql set search_path = '' as $$
declare
    sign constant integer := tg_argv[0];
begin
    insert into aether.decision_totals as total
    select
        workflow, (decided_at at time zone 'UTC')::date,
        encode(substr(sha256(convert_to(array[name, chosen_action, cheapest_alternative]::text, 'UTF8')), 1, 16), 'hex')
        ::uuid,
        name, chosen_action, cheapest_alternative, sign * count(*), sign * count(chosen_cost - cheapest_cost),
        sign * coalesce(sum(chosen_cost) filter (where cheapest_cost is not null), 0),
        sign * sum(greatest(chosen_cost - cheapest_cost, 0))
    from changed
    group by 1, 2, name, chosen_action, cheapest_alternative
    order by 1, 2, 3
    on conflict (workflow, day, choice) do update set
        decisions = total.decisions + excluded.decisions,
        priced_decisions = total.priced_decisions + excluded.priced_decisions,
        chosen_cost = total.chosen_cost + excluded.chosen_cost,
        left_on_table = total.left_on_table + excluded.left_on_table;
    if sign < 0 then
        delete from aether.decision_totals where decisions <= 0 and workflow in (select workflow from changed);
    end if;
    return null;
end $$;

create trigger added after insert on aether.decisions referencing new table as changed
for each statement execute function aether.total_decisions('1');
create trigger removed after delete on aether.decisions referencing old table as changed
for each statement execute function aether.total_decisions('-1');
create trigger moved_from after update on aether.decisions referencing old table as changed
for each statement execute function aether.total_decisions('-1');
create trigger moved_to after update on aether.decisions referencing new table as changed
for each statement execute function aether.total_decisions('1');

create view public.aether_opportunity_costs with (security_invoker = true) as
select
    w.tenant_id, nullif(w.workflow_id, '') as workflow_id, t.day, t.name, t.chosen_action,
    sum(t.decisions)::bigint as decisions,
    sum(t.priced_decisions)::bigint as priced_decisions,
    sum(t.chosen_cost) filter (where t.priced_decisions > 0) as chosen_cost,
    sum(t.left_on_table) filter (where t.priced_decisions > 0) as left_on_table,
    (
        array_agg(t.cheapest_alternative order by t.left_on_table desc) filter (where t.left_on_table > 0)
    )[1] as cheapest_alternative,
    rank() over (partition by w.tenant_id, t.day order by sum(t.left_on_table) desc) as rank
from aether.workflows as w
inner join aether.decision_totals as t on w.id = t.workflow
group by w.tenant_id, w.workflow_id, t.day, t.name, t.chosen_action
order by sum(t.left_on_table) desc;

select aether.document(
    'aether_opportunity_costs', 'Money left on the table by workflow, decision, chosen action and day; most first.', '{
    "workflow_id": "The workflow; null for decisions that have joined no run and name none.",
    "day": "The day of the decisions, in UTC.",
    "name": "Which of the decisions of the agent this is.",
    "chosen_action": "The action that was taken.",
    "decisions": "How often it was chosen.",
    "priced_decisions": "How many of those had a cost for the chosen action and for an alternative.",
    "chosen_cost": "What the priced decisions cost; null when none was priced.",
    "left_on_table": "What always taking the cheapest option would have saved; null when none was priced.",
    "cheapest_alternative": "The discarded action that would have saved the most; null when none was cheaper.",
    "rank": "1 for the row that left the most on the table in its tenant that day."
}');

-- The same over a period: one item for each workflow, decision and chosen action, with its days.
create function aether.api_opportunity_costs(args jsonb) returns jsonb
language plpgsql stable set search_path = '' set plan_cache_mode = force_custom_plan as $$
declare
    homes constant bigint[] := array(select id from aether.workflows_in(args));
    since constant date := coalesce((args ->> 'since')::timestamptz::date, '-infinity');
    until constant timestamptz := coalesce((args ->> 'until')::timestamptz, 'infinity');
begin
    return jsonb_build_object('items', array(
        with in_period as not materialized (
            select * from aether.decision_totals where workflow = any(homes) and day >= since and day < until
        ),
        ranked as (
            select
                workflow, name, chosen_action, sum(decisions) as decisions, sum(priced_decisions) as priced_decisions,
                sum(chosen_cost) filter (where priced_decisions > 0) as chosen_cost,
                sum(left_on_table) filter (where priced_decisions > 0) as left_on_table
            from in_period group by 1, 2, 3
            order by left_on_table desc nulls last, decisions desc, 1, 2, 3 limit (args -> 'limit')::integer
        ),
        -- Only the listed choices need their days.
        totals as materialized (
            select * from in_period
            where workflow = any(array(select distinct workflow from ranked))
                and (workflow, name, chosen_action) in (select workflow, name, chosen_action from ranked)
        ),
        cheapest as (
            select distinct on (1, 2, 3) workflow, name, chosen_action, cheapest_alternative
            from totals where left_on_table > 0 group by 1, 2, 3, 4 order by 1, 2, 3, sum(left_on_table) desc, 4
        ),
        daily as (
            select workflow, name, chosen_action, jsonb_agg(figures order by day) as days
            from (
                select workflow, name, chosen_action, day, jsonb_build_object(
                    'day', day, 'decisions', sum(decisions),
                    'left_on_table', sum(left_on_table) filter (where priced_decisions > 0)
                ) as figures
                from totals group by 1, 2, 3, 4
            ) as each_day
            group by 1, 2, 3
        )
        select to_jsonb(item) - 'workflow' from (
            select * from ranked
            inner join (select id as workflow, tenant_id, nullif(workflow_id, '') as workflow_id from aether.workflows)
                as named using (workflow)
            inner join daily using (workflow, name, chosen_action)
            left join cheapest using (workflow, name, chosen_action)
        ) as item
        order by left_on_table desc nulls last, decisions desc, workflow, name, chosen_action
    ));
end $$;

-- Generated from schemas/62_reading_decisions.sql

-- Reading decisions back, and keeping the replays that users run.

-- The workflows that args' tenant_id and workflow_id allow; either may be null.
create function aether.workflows_in(args jsonb) returns setof aether.workflows
language sql stable rows 10 set search_path = '' as $$
    select * from aether.workflows
    where (args ->> 'tenant_id' is null or tenant_id = args ->> 'tenant_id')
        and (args ->> 'workflow_id' is null or workflow_id = args ->> 'workflow_id');
$$;

-- A decision as the API shows it.
create function aether.decision_item(d aether.decisions) returns jsonb
language plpgsql stable set search_path = '' as $$
begin
    return d.body || jsonb_build_object(
        'tenant_id', d.tenant_id,
        'workflow_id', (select nullif(workflow_id, '') from aether.workflows where id = d.workflow),
        'decided_at', d.decided_at,
        'timestamp', extract(epoch from d.decided_at),
        'opportunity_costs', d.opportunity_costs,
        'replay_count', (select count(*) from aether.replays where workflow = d.workflow and decision = d.id)
    );
end $$;

-- A run's decisions, oldest first, including those that will join it when it is assessed.
create function aether.decisions_of(p_workflow bigint, p_run_id text) returns json
language plpgsql stable set search_path = '' as $$
declare
    homes constant bigint[] := p_workflow || array(
        select homeless.id from aether.workflows as w inner join aether.workflows as homeless using (tenant_id)
        where w.id = p_workflow and homeless.workflow_id = ''
    );
begin
    return (
        select coalesce(json_agg(aether.decision_item(d) order by decided_at, id), '[]') from aether.decisions as d
        where workflow = any(homes) and run_id = p_run_id
            and (workflow = p_workflow or aether.workflow_of_run(tenant_id, run_id) = p_workflow)
    );
end $$;

create index decisions_by_name on aether.decisions (workflow, name, decided_at, id);

-- Lists decisions, newest first, without their replay payloads.
create function aether.api_decisions(args jsonb) returns jsonb
language plpgsql stable set search_path = '' set plan_cache_mode = force_custom_plan as $$
declare
    size constant integer := (args -> 'limit')::integer + 1;
    v_run_id constant text := args ->> 'run_id';
    v_name constant text := args ->> 'name';
    v_action constant text := args ->> 'action';
    before_time constant timestamptz := split_part(args ->> 'cursor', '_', 1)::timestamptz;
    before_id constant bigint := split_part(args ->> 'cursor', '_', 2)::bigint;
begin
    return aether.page(array(
        select aether.decision_item(d) - 'replay_payload'
            || jsonb_build_object('cursor', concat(to_char(d.decided_at, 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"_'), d.id))
        from (
            select newest.* from aether.workflows_in(args) as w, lateral (
                select workflow, id, decided_at from aether.decisions
                where workflow = w.id and (v_run_id is null or run_id = v_run_id) and (v_name is null or name = v_name)
                    and (v_action is null or chosen_action = v_action)
                    and (before_id is null or (decided_at, id) < (before_time, before_id))
                order by decided_at desc, id desc limit size
            ) as newest
            order by newest.decided_at desc, newest.id desc limit size
        ) as page
        inner join aether.decisions as d using (workflow, id)
        order by d.decided_at desc, d.id desc
    ), args, 'cursor');
end $$;

-- The decision with args' decision_id, in the tenant or, when that is null, in any one tenant.
create function aether.find_decision(args jsonb) returns aether.decisions
language plpgsql stable set search_path = '' as $$
declare
    d aether.decisions;
begin
    select * into strict d from aether.decisions
    where decision_id = args ->> 'decision_id' and (args ->> 'tenant_id' is null or tenant_id = args ->> 'tenant_id');
    return d;
exception
    when no_data_found then
        perform aether.refuse(404, format('decision_id: there is no decision %s', args -> 'decision_id'));
        return null;
    when too_many_rows then
        perform aether.refuse(409, 'tenant_id: several tenants have a decision with this id; name one');
        return null;
end $$;

-- One decision, the steps of its run, and its latest 20 replays.
create function aether.api_decision(args jsonb) returns json
language plpgsql stable set search_path = '' as $$
declare
    d constant aether.decisions := aether.find_decision(args);
    home constant bigint := (
        select case when workflow_id = '' then aether.workflow_of_run(tenant_id, d.run_id) else id end
        from aether.workflows where id = d.workflow
    );
begin
    return json_build_object(
        'decision', aether.decision_item(d),
        'steps', (select body -> 'steps' from aether.runs where workflow = home and run_id = d.run_id),
        'replays', array(
            select body || jsonb_build_object('replayed_at', replayed_at, 'replayed_by', replayed_by)
            from aether.replays where workflow = d.workflow and decision = d.id order by replayed_at desc limit 20
        )
    );
end $$;

-- Keeps a handler's replay with its decision. Sending it again changes nothing.
create function aether.api_store_replay(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    d constant aether.decisions := aether.find_decision(args);
    replay constant jsonb := args -> 'replay';
begin
    if d.body #> array['alternatives', replay ->> 'index', 'action'] is distinct from replay -> 'action' then
        perform aether.refuse(422, 'action: the decision has no such alternative at that index');
    end if;
    insert into aether.replays (workflow, decision, replay_id, replayed_by, body)
    values (d.workflow, d.id, replay ->> 'replay_id', args ->> 'actor', replay)
    on conflict do nothing;
    return jsonb_build_object('replay_id', replay -> 'replay_id');
end $$;

create view public.aether_decisions with (security_invoker = true) as
select
    w.tenant_id, nullif(w.workflow_id, '') as workflow_id, d.run_id, d.decision_id, d.name, d.decided_at,
    d.chosen_action, d.chosen_cost, d.cheapest_alternative, d.cheapest_cost, d.opportunity_costs, d.body as decision,
    case
        when d.chosen_cost > d.cheapest_cost then d.chosen_cost - d.cheapest_cost
        when d.chosen_cost <= d.cheapest_cost then 0
    end as left_on_table,
    d.workflow as workflow_key
from aether.workflows as w
inner join aether.decisions as d on w.id = d.workflow;

select aether.document('aether_decisions', 'One row for each decision.', '{
    "workflow_id": "The workflow; null while the decision has joined no run and names none.",
    "run_id": "The run that made the decision; null when it names none.",
    "decision_id": "The decision, unique within its tenant.",
    "name": "Which of the decisions of the agent this is.",
    "decided_at": "When it was made, by the clock of the agent.",
    "chosen_action": "The action that was taken.",
    "chosen_cost": "Its cost, in the unit that the agent uses; null when unknown.",
    "cheapest_alternative": "The discarded action with the lowest cost; null when none has a cost.",
    "cheapest_cost": "The cost of that alternative.",
    "opportunity_costs": "For each alternative: its action, its cost, and its cost minus the chosen cost.",
    "decision": "The whole record, with secrets masked.",
    "left_on_table": "How much more the chosen action cost than the cheapest option; null when a cost is unknown.",
    "workflow_key": "The key from aether_experiments. Filter by it to read a few decisions in order of time."
}');
