-- Generated from schemas/70_webhooks.sql

-- Managing webhooks, and draining their outbox.

-- A webhook as users see it: without its secret, or the part of its URL that may be one.
create function aether.webhook_summary(hook aether.webhooks) returns jsonb
language sql stable set search_path = '' as $$
    select to_jsonb(hook) - 'secret' - 'url'
        || jsonb_build_object('host', substring(hook.url from '://(?:[^/]*@)?([^/]+)'));
$$;

-- The webhook with args' id, if it is in reach of args' tenant_id.
create function aether.webhook_in_reach(args jsonb) returns aether.webhooks
language plpgsql stable set search_path = '' as $$
declare
    hook aether.webhooks;
begin
    select * into hook from aether.webhooks
    where id = (args -> 'id')::numeric and tenant_id = coalesce(args ->> 'tenant_id', tenant_id);
    if not found then
        perform aether.refuse(404, format('webhook_id: there is no webhook %s', args -> 'id'));
    end if;
    return hook;
end $$;

-- Adds a webhook.
create function aether.api_create_webhook(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    hook aether.webhooks := jsonb_populate_record(null::aether.webhooks, args);
begin
    insert into aether.webhooks (tenant_id, workflow_id, url, format, events, secret, created_by)
    values (hook.tenant_id, hook.workflow_id, hook.url, hook.format, hook.events, hook.secret, args ->> 'actor')
    returning * into hook;
    perform aether.audit(args, 'webhook.create', aether.webhook_summary(hook));
    return aether.webhook_summary(hook);
end $$;

-- Lists webhooks: the tenant's, or all when tenant_id is null.
create function aether.api_webhooks(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.page(array(
        select aether.webhook_summary(hook) from aether.webhooks as hook
        where tenant_id = coalesce(args ->> 'tenant_id', tenant_id)
            and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
        order by id desc limit (args -> 'limit')::integer + 1
    ), args);
$$;

-- Removes a webhook with its outbox and log.
create function aether.api_delete_webhook(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    summary constant jsonb := aether.webhook_summary(aether.webhook_in_reach(args));
begin
    delete from aether.webhooks where id = (summary -> 'id')::bigint;
    perform aether.audit(args || summary, 'webhook.delete', summary);
    return summary;
end $$;

-- Queues a test message and claims it, before any job can. It belongs to no workflow.
create function aether.api_test_webhook(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    v_id bigint;
begin
    insert into aether.deliveries (workflow, webhook, kind, events, next_attempt_at)
    select 0, id, 'test', jsonb_build_array(jsonb_build_object(
        'summary', 'Aether can reach this webhook.', 'run_id', null, 'detail', '{}'::jsonb, 'occurred_at', now()
    )), now()
    from aether.webhook_in_reach(args)
    returning id into v_id;
    return aether.api_claim_deliveries(jsonb_build_object('id', v_id)) #> '{items,0}';
end $$;

-- A webhook's delivery log.
create function aether.api_deliveries(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    hook constant aether.webhooks := aether.webhook_in_reach(args);
begin
    return aether.page(array(
        select to_jsonb(d) - 'workflow' || jsonb_build_object('workflow_id', w.workflow_id)
        from aether.deliveries as d left join aether.workflows as w on w.id = d.workflow
        where d.webhook = hook.id and (args ->> 'cursor' is null or d.id < (args ->> 'cursor')::bigint)
        order by d.id desc limit (args -> 'limit')::integer + 1
    ), args);
end $$;

-- Takes up to eight due messages, first attempts first: any, the one with args' id, or the new approval
-- requests of args' workflow. The next attempt is booked before this one is made, so a sender that dies
-- loses nothing: after 30 seconds, doubling up to an hour.
create function aether.api_claim_deliveries(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    items jsonb;
begin
    with claimed as (
        update aether.deliveries set
            attempts = attempts + 1,
            next_attempt_at = now() + least(interval '30 seconds' * 2 ^ least(attempts, 7), interval '1 hour')
        where id = any(array(
            select id from aether.deliveries
            where state = 'pending' and next_attempt_at <= now() and id = coalesce((args -> 'id')::bigint, id) and (
                not args ? 'workflow_id'
                or (workflow, kind, attempts) = ((select aether.find_workflow(args)), 'approval_request', 0)
            )
            order by attempts, kind <> 'approval_request', id limit 8 for update skip locked
        ))
        returning *
    )
    select jsonb_agg(to_jsonb(claimed) || jsonb_build_object(
        'url', hook.url, 'format', hook.format, 'secret', hook.secret, 'tenant_id', hook.tenant_id,
        'workflow_id', coalesce(w.workflow_id, hook.workflow_id, '*')
    )) into items
    from claimed
    inner join aether.webhooks as hook on hook.id = claimed.webhook
    left join aether.workflows as w on w.id = claimed.workflow;
    return jsonb_build_object(
        'items', coalesce(items, '[]'),
        'remaining', (select count(*) from aether.deliveries where state = 'pending' and next_attempt_at <= now())
    );
end $$;

-- Logs an attempt. A message is given up after 30 attempts, about a day; a test after one.
create function aether.api_finish_delivery(args jsonb) returns jsonb
language sql set search_path = '' as $$
    update aether.deliveries set
        log = log || jsonb_build_array(args -> 'outcome' || jsonb_build_object('at', now())),
        state = case
            when (args #> '{outcome,delivered}')::boolean then 'delivered'
            when attempts >= 30 or kind = 'test' then 'failed'
            else state
        end
    where id = (args -> 'id')::bigint
    returning to_jsonb(state);
$$;

-- Generated from schemas/71_members.sql

-- Which signed-in Supabase users may read which tenants through the public views.

create table aether.members (
    id bigint generated always as identity primary key,
    user_id uuid not null,
    tenant_id text not null,
    added_at timestamptz not null default now(),
    unique (user_id, tenant_id)
);

-- Adds a member; adding one again changes nothing.
create function aether.api_add_member(args jsonb) returns jsonb
language sql set search_path = '' as $$
    select aether.audit(args, 'member.add', jsonb_build_object('user_id', args -> 'user_id'));
    insert into aether.members (user_id, tenant_id) values ((args ->> 'user_id')::uuid, args ->> 'tenant_id')
    on conflict (user_id, tenant_id) do update set added_at = members.added_at
    returning to_jsonb(members);
$$;

-- Removes a member, whose next query finds nothing of the tenant.
create function aether.api_remove_member(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    removed jsonb;
begin
    delete from aether.members where user_id = (args ->> 'user_id')::uuid and tenant_id = args ->> 'tenant_id'
    returning to_jsonb(members) into removed;
    if not found then
        perform aether.refuse(404, format('user_id: %s is no member of %s', args ->> 'user_id', args -> 'tenant_id'));
    end if;
    perform aether.audit(args, 'member.remove', jsonb_build_object('user_id', args -> 'user_id'));
    return removed;
end $$;

-- Lists members: the tenant's, or all when tenant_id is null.
create function aether.api_members(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.page(array(
        select to_jsonb(members) from aether.members
        where tenant_id = coalesce(args ->> 'tenant_id', tenant_id)
            and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
        order by id desc limit (args -> 'limit')::integer + 1
    ), args);
$$;

-- Generated from schemas/72_compare.sql

-- Experiments: two variants of a workflow, compared on outcomes and behaviour.

-- P(T > t) for Student's t and t >= 0, by Hill's transformation to a normal deviate.
create function aether.student_tail(t float8, freedom float8) returns float8
language sql immutable strict set search_path = '' as $$
    select aether.normal_tail(w + (w ^ 3 + 3 * w) / (48 * (freedom - 0.5) ^ 2))
    from sqrt((freedom - 0.5) * ln(1 + t * t / freedom)) as w;
$$;

-- The t with that upper tail, by bisection.
create function aether.student_quantile(tail float8, freedom float8) returns float8
language plpgsql immutable strict set search_path = '' as $$
declare
    t float8 := 32;
begin
    for i in 1..18 loop
        t := t + sign(aether.student_tail(t, freedom) - tail) * 32 / 2 ^ i;
    end loop;
    return t;
end $$;

-- A period written as start/end, where either may be empty.
create function aether.period_of(written text) returns tstzrange
language plpgsql stable set search_path = '' as $$
declare
    ends constant text[] := string_to_array(written, '/', '');
begin
    if cardinality(ends) <> 2 then
        raise data_exception;
    end if;
    return tstzrange(ends[1]::timestamptz, ends[2]::timestamptz);
exception when data_exception then
    perform aether.refuse(422, format('%s is not a period; write start/end, the earlier first', to_json(written)));
    return null;
end $$;

-- The newest runs of one variant that are not also of the other, such as a run that used both models.
create function aether.variant_runs(
    p_workflow bigint, p_by text, variant text, other text, p_environment text, size integer
) returns tid[]
language plpgsql stable set search_path = '' as $$
declare
    terms tsquery := case when p_environment is not null then aether.term('environment', p_environment) end;
    period tstzrange;
begin
    if p_by = 'period' then
        period := aether.period_of(variant);
        if period && aether.period_of(other) then
            perform aether.refuse(422, 'b: the two periods overlap');
        end if;
    elsif p_by in ('version', 'model', 'prompt', 'environment', 'tag') then
        terms := coalesce(terms, aether.term(p_by, variant)) && aether.term(p_by, variant)
            && !!aether.term(p_by, other);
    else
        perform aether.refuse(422, 'by: choose version, model, prompt, environment, tag or period');
    end if;
    return case when isempty(period) then '{}' else aether.find_runs(
        p_workflow, jsonb_build_object('since', lower(period), 'until', upper(period), 'terms', terms), size
    ) end;
end $$;

-- The query for runs whose field has this value. Terms are cut at 300 characters when they are stored.
create function aether.term(field text, value text) returns tsquery
language sql immutable set search_path = '' as $$
    select array_to_tsvector(array[left(field || '=' || value, 300)])::text::tsquery;
$$;

-- Compares variant b with variant a. Shares get the Agresti-Caffo interval and means Welch's, neither
-- narrower than the pooled one, since a small sample of something rare or skewed understates its own spread.
-- Outcomes and behaviour each get half of the error rate, shared among their rows (Bonferroni), so
-- all intervals hold together with the stated confidence.
create function public.aether_compare(
    tenant_id text, workflow_id text, by text, a text, b text, environment text default null,
    confidence float8 default 0.99, tolerance float8 default 0.02, lower_is_better text[] default '{}',
    max_runs integer default 2000
) returns table (
    "group" text, metric text, unit text, runs_a bigint, runs_b bigint, value_a float8, value_b float8,
    difference float8, low float8, high float8, p_value float8, verdict text
)
language sql stable security definer
set search_path = '' set timezone = 'UTC' set jit = off set work_mem = '32MB' as $$
    with sampled as materialized (
        select side.is_b, r.*
        from aether.find_workflow(jsonb_build_object('tenant_id', $1, 'workflow_id', $2)) as home,
            (values (false, a, b), (true, b, a)) as side (is_b, variant, other),
            aether.variant_runs(home, by, side.variant, side.other, $6, max_runs) as chosen,
            lateral (
                select workflow, run_id, status, step_count, latency_ms, input_tokens, output_tokens, cost_usd, facts,
                    measures
                from aether.runs where ctid = any(chosen) offset 0
            ) as r
    ),
    scored as materialized (
        select is_b, s.* from sampled, lateral (
            select * from aether.scores where workflow = sampled.workflow and run_id = sampled.run_id offset 0
        ) as s
    ),
    -- better is 1 where more is better, -1 where less is, and 0 where a change is neither.
    numbers (is_b, "group", metric, better, x) as (
        select is_b, 'outcome', m.* from sampled, lateral (
            values
            ('success_rate', 1, (status = 'success')::integer::float8), ('steps', -1, step_count),
            ('latency_ms', -1, latency_ms), ('tokens', -1, input_tokens + output_tokens), ('cost_usd', -1, cost_usd)
        ) as m
        union all
        select is_b, 'outcome', 'score: ' || name, case when name = any(lower_is_better) then -1 else 1 end, value
        from scored
        union all
        select is_b, 'behaviour', key, 0, value::float8 from sampled, jsonb_each(measures) where strpos(key, E'\t') = 0
    ),
    of_numbers as materialized (
        select "group", metric, better, count(x) filter (where not is_b) as n_a, count(x) filter (where is_b) as n_b,
            avg(x) filter (where not is_b) as mean_a, avg(x) filter (where is_b) as mean_b,
            var_samp(x) filter (where not is_b) as variance_a, var_samp(x) filter (where is_b) as variance_b,
            bool_and(x in (0, 1)) and (metric = 'success_rate' or metric like 'score: %') as is_share
        -- Rounded, since squaring a vanishingly small number is an underflow error.
        from (select is_b, "group", metric, better, round(x * 1e15) / 1e15 as x from numbers) as rounded
        where x is not null group by 1, 2, 3
    ),
    -- What runs show or not: a fact among all runs, a label among the runs with that score.
    marks (metric, among, k_a, k_b) as (
        select replace(
                regexp_replace(fact, E'\t+', ': '), E'\t', case when fact ^@ 'decision' then ' = ' else ' → ' end
            ), '', k_a, k_b
        from (
            select fact, count(*) filter (where not is_b) as k_a, count(*) filter (where is_b) as k_b
            from (select is_b, unnest(facts) as fact from sampled) as shown
            group by fact offset 0 -- so that each distinct fact is tested once
        ) as counted
        where split_part(fact, E'\t', 1)
            in ('tool', 'action', 'function', 'decision', 'tool_failure', 'tool_transition')
        union all
        select format('score: %s = %s', name, label), name,
            count(*) filter (where not is_b), count(*) filter (where is_b)
        from scored where label is not null group by name, label
    ),
    sizes (among, n_a, n_b) as (
        select '', count(*) filter (where not is_b), count(*) filter (where is_b) from sampled
        union all
        select name, count(*) filter (where not is_b), count(*) filter (where is_b) from scored group by name
    ),
    summaries as (
        select * from of_numbers
        union all (
            select 'behaviour', metric, 0, n_a, n_b, k_a::float8 / nullif(n_a, 0), k_b::float8 / nullif(n_b, 0),
                null, null, true
            -- One call often shows as an action, a function and a tool; the tool stands for all three.
            from (
                select distinct on (substring(metric from ': (.*)'), k_a, k_b) * from marks
                order by substring(metric from ': (.*)'), k_a, k_b, metric desc
            ) as marks
            inner join sizes using (among)
            where k_a + k_b >= 5 and k_a + k_b < n_a + n_b
            order by k_a + k_b desc, metric limit 200
        )
    ),
    estimates as (
        select summaries.*, e.*, 2 * count(*) over (partition by "group") as comparisons
        from summaries left join lateral (
            select p_b - p_a as centre, sqrt(greatest(
                p_a * (1 - p_a) / (n_a + 2) + p_b * (1 - p_b) / (n_b + 2),
                pooled * (1 - pooled) / (n_a + 2) + pooled * (1 - pooled) / (n_b + 2)
            )) as error, 1e6::float8 as freedom
            from cast((mean_a * n_a + 1) / (n_a + 2) as float8) as p_a,
                cast((mean_b * n_b + 1) / (n_b + 2) as float8) as p_b,
                cast((mean_a * n_a + mean_b * n_b + 2) / (n_a + n_b + 4) as float8) as pooled
            where is_share and least(n_a, n_b) >= 10
            union all
            select mean_b - mean_a,
                -- The floor keeps rounding from telling two constants apart.
                greatest(sqrt(u + v), sqrt(pooled / n_a + pooled / n_b), 1e-9 * abs(mean_a), 1e-30),
                coalesce((u + v) ^ 2 / nullif(u ^ 2 / (n_a - 1) + v ^ 2 / (n_b - 1), 0), n_a + n_b - 2)
            from cast(variance_a / n_a as float8) as u, cast(variance_b / n_b as float8) as v,
                cast((variance_a * (n_a - 1) + variance_b * (n_b - 1)) / greatest(n_a + n_b - 2, 1) as float8) as pooled
            where not is_share and least(n_a, n_b) >= 10
        ) as e on true
    ),
    tested as materialized (
        select estimates.*, error * aether.student_quantile((1 - confidence) / comparisons / 2, freedom) as margin,
            2 * comparisons * aether.student_tail(abs(centre) / error, freedom) as p
        from estimates
    )
    select "group", metric, case when is_share then 'share' else 'mean' end, n_a, n_b, mean_a, mean_b,
        mean_b - mean_a, centre - margin, centre + margin, case when p > 1 then 1 else p end,
        case
            when p is null then 'too_few_runs'
            when p >= 1 - confidence then 'no_difference'
            -- A share is set against its rarer side: from 99.9% to 98% is twenty times the failures.
            when abs(mean_b - mean_a) <= tolerance * least(abs(mean_a), case when is_share then 1 - mean_a end)
                then 'negligible'
            when better = 0 then 'changed'
            when better * centre > 0 then 'better'
            else 'worse'
        end
    from tested
    order by "group" desc, metric <> 'success_rate', case when "group" = 'behaviour' then p end, metric;
$$;

comment on function public.aether_compare is 'Compares variant b of a workflow with variant a.';

-- The comparison for the API.
create function aether.api_compare(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select coalesce(jsonb_agg(found), '[]')
    from jsonb_to_record(args) as asked (
        tenant_id text, workflow_id text, by text, a text, b text, environment text, confidence float8,
        tolerance float8, lower_is_better text[], max_runs integer
    ), public.aether_compare(
        tenant_id, workflow_id, by, a, b, environment, confidence, tolerance, lower_is_better, max_runs
    ) as found;
$$;

-- What there is to compare: each version, model, prompt, environment and tag of the newest 5,000 runs.
create function aether.api_variants(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    with newest as (
        select terms, started_at from aether.runs where workflow = (select aether.find_workflow(args))
        order by started_at desc limit 5000
    ),
    counted as (
        select split_part(term, '=', 1) as by, substring(term from '=(.*)') as value, count(*) as runs,
            min(started_at) as first_seen, max(started_at) as last_seen
        from newest, unnest(tsvector_to_array(terms)) as term
        group by term
        having split_part(term, '=', 1) in ('version', 'model', 'prompt', 'environment', 'tag')
        order by 3 desc, term limit 500
    )
    select jsonb_build_object('items', coalesce(jsonb_agg(counted order by first_seen, value), '[]')) from counted;
$$;

-- Generated from schemas/73_barring.sql

-- Keeping out what was deleted or has expired, so that a late retry does not bring it back.

-- What was deleted, by digest. Records that began before `before` stay out.
create table aether.tombstones (
    digest uuid primary key,
    before timestamptz not null
);

create table aether.retention (
    tenant_id text primary key,
    days integer not null check (days > 0)
);

-- Names a tombstone without keeping the names themselves.
create function aether.digest_of(variadic names text[]) returns uuid
language sql stable set search_path = '' as $$
    select left(encode(sha256(convert_to(to_json(names)::text, 'utf8')), 'hex'), 32)::uuid;
$$;

-- Whether a record belongs to something deleted, or is older than its tenant keeps records.
create function aether.is_barred(tenant text, p_workflow_id text, p_run_id text, p_user_id text, began timestamptz)
returns boolean
language plpgsql stable set search_path = '' as $$
begin
    return exists (
        select from aether.tombstones
        where began < before and digest = any(array[
            aether.digest_of(tenant), aether.digest_of(tenant, p_user_id),
            aether.digest_of(tenant, p_workflow_id, p_run_id)
        ])
    ) or exists (
        select from aether.retention where tenant_id = tenant and began < now() - make_interval(days => days)
    );
end $$;

-- The same for a new row. It is volatile in order to see a workflow that the same statement created.
create function aether.is_deleted(p_workflow bigint, p_run_id text, p_user_id text, began timestamptz) returns boolean
language plpgsql set search_path = '' as $$
begin
    if not exists (select from aether.tombstones) and not exists (select from aether.retention) then
        return false;
    end if;
    return (
        select aether.is_barred(tenant_id, workflow_id, p_run_id, p_user_id, began)
        from aether.workflows where id = p_workflow
    );
end $$;

-- What the sender of such a record is told.
create function aether.deleted_reason() returns text
language sql immutable set search_path = '' as $$
    select 'run_id: this was deleted, or is older than the tenant''s retention';
$$;

-- Trigger: refuses the call or, with the argument `quietly`, only drops the row.
create function aether.refuse_deleted() returns trigger
language plpgsql set search_path = '' as $$
begin
    if tg_nargs = 0 then
        perform aether.refuse(410, aether.deleted_reason());
    end if;
    return null;
end $$;

create trigger stay_deleted before insert on aether.runs for each row
when (aether.is_deleted(new.workflow, new.run_id, new.user_id, new.started_at))
execute function aether.refuse_deleted();
create trigger stay_deleted before insert on aether.open_runs for each row
when (aether.is_deleted(new.workflow, new.run_id, null, new.started_at)) execute function aether.refuse_deleted();
create trigger stay_deleted before insert on aether.scores for each row
when (aether.is_deleted(new.workflow, new.run_id, null, new.scored_at)) execute function aether.refuse_deleted();
create trigger stay_deleted before insert on aether.decisions for each row
when (aether.is_deleted(new.workflow, new.run_id, null, new.decided_at)) execute function aether.refuse_deleted();
create trigger stay_deleted before insert on aether.traces for each row
when (aether.is_deleted(new.workflow, new.run_id, null, now())) execute function aether.refuse_deleted();
create trigger stay_deleted before insert on aether.approvals for each row
when (aether.is_deleted(new.workflow, new.run_id, null, now())) execute function aether.refuse_deleted();
-- A deleted run that is still going gets its verdicts as before, and leaves no record of them.
create trigger stay_deleted before insert on aether.incidents for each row
when (aether.is_deleted(new.workflow, new.run_id, null, now())) execute function aether.refuse_deleted('quietly');

-- Names the barred records of a batch that was refused, as {index, reason}. Only its run ties a decision,
-- score or incident to a user, so the late run of a deleted user takes those with it.
create function aether.api_turn_away(batch text) returns jsonb
language plpgsql set search_path = '' as $$
declare
    sent record;
    barred jsonb[] := array[]::jsonb[];
begin
    for sent in
        select fields.*, began
        from jsonb_to_recordset(aether.records_of(batch)) as fields (
            index integer, tenant_id text, workflow_id text, run_id text, user_id text, started_at timestamptz,
            scored_at timestamptz, decided_at timestamptz
        ), coalesce(started_at, scored_at, decided_at, now()) as began
        where aether.is_barred(tenant_id, coalesce(workflow_id, ''), run_id, user_id, began)
    loop
        barred := barred || jsonb_build_object('index', sent.index, 'reason', aether.deleted_reason());
        if not aether.is_barred(sent.tenant_id, coalesce(sent.workflow_id, ''), sent.run_id, null, sent.began) then
            perform aether.erase_unstored_runs(aether.ensure_workflow(sent.tenant_id, sent.workflow_id), array[sent.run_id]);
        end if;
    end loop;
    return to_jsonb(barred);
end $$;

-- Generated from schemas/73_deletion.sql

-- Deleting a run, a user's runs or a tenant.

-- Deletions under way. Each is looked at once more after a minute, for records that were on their way
-- in when it began.
create table aether.deletions (
    id bigint generated always as identity primary key,
    tenant_id text not null,
    user_id text,
    run_id text, -- with neither, all of the tenant goes
    workflows bigint[] not null default '{}', -- the run's, or those taken from the tenant
    reached bigint not null default 0, -- the workflows before this one hold nothing more of the user's
    requested_at timestamptz not null default now(),
    due_at timestamptz not null default now()
);

-- The tables that have a workflow and this column, so that a new table cannot be forgotten.
create function aether.tables_with(column_name text) returns setof regclass
language sql stable set search_path = '' as $$
    select attrelid::regclass from pg_attribute inner join pg_class on pg_class.oid = attrelid
    where relnamespace = 'aether'::regnamespace and relkind = 'r' and attname in ('workflow', column_name)
    group by attrelid, relname having count(*) = case column_name when 'workflow' then 1 else 2 end
    -- Without their queue and baselines, no job writes more for a tenant that is being deleted.
    order by relname not in ('waiting', 'baselines'), relname;
$$;

-- Removes the first of these runs, about 50 MB of them, with all that hangs on them, and takes them out
-- of totals, facts and alerts. Returns how many had been stored.
create function aether.erase_runs(p_workflow bigint, wanted text[], for_good boolean) returns integer
language plpgsql set search_path = '' set plan_cache_mode = force_custom_plan as $$
declare
    w aether.workflows;
    homes bigint[] := array[p_workflow];
    run_ids text[];
    days date[];
    stored integer;
    relation regclass;
begin
    select * into w from aether.workflows where id = p_workflow;
    if not found then
        return 0;
    end if;
    perform from aether.baselines where workflow = p_workflow order by id for no key update;
    select array_agg(id), array_agg(distinct (started_at at time zone 'UTC')::date), count(started_at)
    into run_ids, days, stored
    from (
        select id, started_at, sum(pg_column_size(body)) over (order by n rows unbounded preceding exclude current row)
        from unnest(wanted) with ordinality as listed (id, n)
        left join aether.runs on workflow = p_workflow and run_id = id
    ) as sized (id, started_at, bytes_ahead)
    where coalesce(bytes_ahead, 0) < 50000000;

    perform aether.roll_up(p_workflow, run_ids, -1);
    delete from aether.rollups where workflow = p_workflow and runs = 0;
    delete from aether.daily_usage where workflow = p_workflow and day = any(days) and calls = 0;
    perform aether.forget_facts(p_workflow, run_ids);
    perform aether.forget_announced_runs(p_workflow, run_ids);
    update aether.approvals set answered_run_id = null where workflow = p_workflow and answered_run_id = any(run_ids);
    if for_good then
        -- Spans and decisions may name no workflow, so the run also leaves the one without a name.
        homes := homes || aether.find_workflow(to_jsonb(w) || '{"workflow_id": ""}');
        insert into aether.tombstones
        select distinct aether.digest_of(w.tenant_id, home, run_id), 'infinity'::timestamptz
        from unnest(run_ids) as run_id, unnest(array[w.workflow_id, '']) as home
        on conflict do nothing;
    end if;
    -- Limits over a period outlast retention, or a short one would weaken them.
    for relation in select * from aether.tables_with('run_id') as t where for_good or t <> 'aether.ledger'::regclass loop
        execute format('delete from %s where workflow = any($1) and run_id = any($2)', relation) using homes, run_ids;
    end loop;
    return stored;
end $$;

-- Deletes what runs that were never stored have left. A stored run with such an id is not theirs, and stays.
create function aether.erase_unstored_runs(p_workflow bigint, run_ids text[]) returns void
language sql set search_path = '' as $$
    select aether.erase_runs(p_workflow, array_agg(id), true) from unnest(run_ids) as id
    where not exists (select from aether.runs where workflow = p_workflow and run_id = id)
    having count(id) > 0;
$$;

-- Takes assessed runs out of the counts of their facts. A fact that only they showed goes. One that was
-- pruned and came back counts no run from before that.
create function aether.forget_facts(p_workflow bigint, run_ids text[]) returns void
language sql set search_path = '' as $$
    update aether.facts as known set
        run_count = known.run_count - (select count(*) from unnest(positions) as n where n >= known.first_position),
        first_run_id = case when known.first_run_id <> all(run_ids) then known.first_run_id end,
        step_id = case when known.first_run_id <> all(run_ids) then known.step_id end
    from (
        select r.baseline, hashtextextended(fact, 0) as key, array_agg(a.position) as positions
        from aether.runs as r inner join aether.assessments as a using (workflow, run_id), unnest(r.facts[:1000]) as fact
        where workflow = p_workflow and run_id = any(run_ids) and a.position is not null
        group by 1, 2
    ) as shown
    where known.workflow = p_workflow and known.baseline = shown.baseline and known.key = shown.key;
    delete from aether.facts where workflow = p_workflow and run_count <= 0;
$$;

-- Takes runs out of alerts and webhook messages. A run's own events go; an alert's stay, in its new words.
create function aether.forget_announced_runs(p_workflow bigint, run_ids text[]) returns void
language plpgsql set search_path = '' set plan_cache_mode = force_custom_plan as $$
declare
    earlier constant jsonb := (
        select jsonb_object_agg(id, summary) from aether.alerts where workflow = p_workflow and type = 'shift'
    );
    reworded jsonb;
    emptied bigint[];
begin
    perform aether.forget_alerted_runs(p_workflow, run_ids);
    select jsonb_object_agg(id, jsonb_build_object('summary', summary)) into reworded
    from aether.alerts where workflow = p_workflow and summary <> earlier ->> id::text;
    with mended as (
        update aether.deliveries set events = to_jsonb(array(
            select event || coalesce(reworded -> (event #>> '{detail,alert_id}'), '{}')
                || case when is_erased then '{"run_id": null}'::jsonb else '{}' end
            from jsonb_array_elements(events) as event, coalesce(event ->> 'run_id' = any(run_ids), false) as is_erased
            where not is_erased or event -> 'detail' ? 'alert_id'
        ))
        where workflow = p_workflow and exists (
            select from jsonb_array_elements(events) as event
            where event ->> 'run_id' = any(run_ids) or reworded ? (event #>> '{detail,alert_id}')
        )
        returning id, events
    )
    select array_agg(id) into emptied from mended where events = '[]';
    delete from aether.deliveries where id = any(emptied);
end $$;

-- Deletes one run. It need not have arrived yet.
create function aether.api_delete_run(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
begin
    if v_workflow is null then
        perform aether.refuse(404, format('workflow_id: there is no workflow %s', args -> 'workflow_id'));
    end if;
    insert into aether.deletions (tenant_id, workflows, run_id, due_at)
    values (args ->> 'tenant_id', array[v_workflow], args ->> 'run_id', now() + interval '1 minute');
    perform aether.audit(args, 'run.delete', jsonb_build_object('run_id', args -> 'run_id'));
    return jsonb_build_object('deleted', aether.erase_runs(v_workflow, array[args ->> 'run_id'], true), 'remaining', 0);
end $$;

-- Starts to delete a user's runs or, without a user_id, the tenant. A tenant is out of reach at once.
create function aether.api_request_deletion(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    tenant constant text := args ->> 'tenant_id';
    person constant text := args ->> 'user_id';
    v_id bigint;
begin
    insert into aether.tombstones values (aether.digest_of(variadic array_remove(array[tenant, person], null)), now())
    on conflict (digest) do update set before = excluded.before;
    insert into aether.deletions (tenant_id, user_id) values (tenant, person) returning id into v_id;
    if person is null then
        update aether.keys set revoked_at = coalesce(revoked_at, now()) where tenant_id = tenant;
        with taken as (delete from aether.workflows where tenant_id = tenant returning id)
        update aether.deletions set workflows = array(select id from taken) where id = v_id;
        delete from aether.webhooks where tenant_id = tenant;
        delete from aether.members where tenant_id = tenant;
        delete from aether.retention where tenant_id = tenant;
        delete from aether.audit_log where tenant_id = tenant;
    end if;
    -- The log must not keep the very id that was to be forgotten.
    perform aether.audit(args, case when person is null then 'tenant.delete' else 'user.delete' end);
    return to_jsonb(v_id);
end $$;

-- Deletes some of a user's runs and returns how many, or null once nothing was left.
create function aether.erase_user(job aether.deletions) returns integer
language plpgsql set search_path = '' as $$
declare
    v_workflow bigint;
    run_ids text[];
begin
    for v_workflow in select id from aether.workflows where tenant_id = job.tenant_id and id >= job.reached order by id loop
        run_ids := array(
            select run_id from aether.runs
            where terms @@ (aether.term('workflow', v_workflow::text) && aether.term('user', job.user_id))
                and workflow = v_workflow and user_id = job.user_id and least(started_at, received_at) < job.requested_at
            limit 500
        );
        if run_ids <> '{}' then
            update aether.deletions set reached = v_workflow where id = job.id;
            return aether.erase_runs(v_workflow, run_ids, true);
        end if;
        -- Checks name the user of a run that is still going, or that never arrived.
        with spent as (
            delete from aether.ledger where workflow = v_workflow and user_id = job.user_id and made_at < job.requested_at
            returning run_id
        ),
        asked as (
            delete from aether.approvals
            where workflow = v_workflow and user_id = job.user_id and requested_at < job.requested_at
            returning id, run_id
        ),
        announced as (
            delete from aether.deliveries using asked
            where workflow = v_workflow and asked.run_id is null
                and events @> jsonb_build_array(jsonb_build_object('detail', jsonb_build_object('approval_id', asked.id)))
        )
        select array(select run_id from spent union select run_id from asked where run_id is not null) into run_ids;
        perform aether.erase_unstored_runs(v_workflow, run_ids);
    end loop;
    return null;
end $$;

-- Deletes rows of these workflows for a second and returns how many were runs, or null if there were none left.
create function aether.erase_workflows(ids bigint[]) returns integer
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    deadline constant timestamptz := clock_timestamp() + interval '1 second';
    relation regclass;
    removed integer;
    runs integer;
begin
    perform from aether.baselines where workflow = any(ids) order by id for update;
    for relation in select aether.tables_with('workflow') loop
        loop
            execute format(
                'delete from %1$s where ctid = any(array(select ctid from %1$s where workflow = any($1) limit 200))', relation
            ) using ids;
            get diagnostics removed = row_count;
            exit when removed = 0;
            runs := coalesce(runs, 0) + removed * (relation = 'aether.runs'::regclass)::integer;
            if clock_timestamp() > deadline then
                return runs;
            end if;
        end loop;
    end loop;
    return runs;
end $$;

-- Deletes some of a tenant's rows, as erase_workflows does. A workflow that was being created when the deletion
-- began could not be taken then. It is now, unless new runs have come to it: then only the earlier ones go.
create function aether.erase_tenant(job aether.deletions) returns integer
language plpgsql set search_path = '' as $$
declare
    v_workflow bigint;
    run_ids text[];
begin
    with taken as (
        delete from aether.workflows as w
        where tenant_id = job.tenant_id and created_at < job.requested_at
            and not exists (select from aether.runs where workflow = w.id and started_at >= job.requested_at)
        returning id
    )
    update aether.deletions set workflows = workflows || array(select id from taken) where id = job.id
    returning workflows into job.workflows;
    for v_workflow in select id from aether.workflows where tenant_id = job.tenant_id loop
        run_ids := array(
            select run_id from aether.runs where workflow = v_workflow and started_at < job.requested_at limit 500
        );
        if run_ids <> '{}' then
            return aether.erase_runs(v_workflow, run_ids, true);
        end if;
    end loop;
    return aether.erase_workflows(job.workflows);
end $$;

-- One bounded piece of a deletion: how many runs went, and whether there may be more.
create function aether.api_continue_deletion(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    job aether.deletions;
    deleted integer;
begin
    select * into job from aether.deletions where id = (args -> 'id')::bigint for update;
    deleted := case
        when job.run_id is not null then nullif(aether.erase_runs(job.workflows[1], array[job.run_id], true), 0)
        when job.user_id is not null then aether.erase_user(job)
        else aether.erase_tenant(job)
    end;
    if deleted is null then
        delete from aether.deletions where id = job.id and due_at > requested_at and due_at <= now();
        update aether.deletions set due_at = requested_at + interval '1 minute', reached = 0 where id = job.id;
    end if;
    return jsonb_build_object('deleted', coalesce(deleted, 0), 'remaining', (deleted is not null)::integer);
end $$;

-- Job: carries on with a deletion, chosen at random so that a large one holds no other up. It also drops
-- traces that were set aside because their run is deleted.
create function aether.continue_deletions() returns integer
language plpgsql set search_path = '' as $$
begin
    perform aether.api_continue_deletion(jsonb_build_object('id', id))
    from (select id from aether.deletions where due_at <= now() order by random() limit 1) as next_due;
    with refused as (delete from aether.traces where error = aether.deleted_reason() returning workflow, run_id)
    delete from aether.trace_parts where (workflow, run_id) in (select * from refused);
    return (select count(*) from aether.deletions where due_at <= now());
end $$;

insert into aether.jobs (name, every) values ('continue_deletions', '1 minute');

-- Generated from schemas/74_retention.sql

-- Retention, which is off until a tenant sets it.

-- The tenant's retention in days, or null.
create function aether.api_retention(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select jsonb_build_object(
        'tenant_id', args -> 'tenant_id', 'days', (select days from aether.retention where tenant_id = args ->> 'tenant_id')
    );
$$;

-- Sets the retention; null keeps everything.
create function aether.api_set_retention(args jsonb) returns jsonb
language sql set search_path = '' as $$
    delete from aether.retention where tenant_id = args ->> 'tenant_id' and args ->> 'days' is null;
    insert into aether.retention select args ->> 'tenant_id', (args ->> 'days')::integer where args ->> 'days' is not null
    on conflict (tenant_id) do update set days = excluded.days;
    select aether.audit(args, 'retention.set', jsonb_build_object('days', args -> 'days'));
    select aether.api_retention(args);
$$;

-- The workflows of tenants that have a retention, and the time before which their records have expired.
-- That time moves by whole hours, or a busy workflow would always have one more expired run.
create function aether.expiries() returns table (workflow bigint, cutoff timestamptz)
language sql stable set search_path = '' as $$
    select w.id, date_trunc('hour', now()) - make_interval(days => days)
    from aether.retention inner join aether.workflows as w using (tenant_id);
$$;

-- Job: deletes up to 500 expired runs of one workflow, chosen at random so that none is starved. Once no
-- run has expired, it deletes old records that belong to no stored run.
create function aether.apply_retention() returns integer
language plpgsql set search_path = '' as $$
declare
    relation text;
    time_column text;
    removed bigint;
    more integer := 0;
begin
    perform aether.erase_runs(chosen.workflow, array(
        select run_id from aether.runs where workflow = chosen.workflow and started_at < cutoff
        order by started_at limit 500
    ), false)
    from (
        select * from aether.expiries() as e
        where (select min(started_at) from aether.runs where workflow = e.workflow) < cutoff
        order by random() limit 1
    ) as chosen;
    if found then
        return 1;
    end if;
    for relation, time_column in
        values ('scores', 'scored_at'), ('decisions', 'decided_at'), ('open_runs', 'reported_at'), ('losses', 'reported_at'),
            ('incidents', 'created_at'), ('approvals', 'expires_at'), ('deliveries', 'next_attempt_at'),
            ('alerts', 'closed_at'), ('traces', 'due_at')
    loop
        execute format($q$
            delete from aether.%1$I where ctid = any(array(
                select stale.ctid from aether.expiries() as e inner join aether.%1$I as stale using (workflow)
                where stale.%2$I < cutoff and %3$s limit 2000
            ))
        $q$, relation, time_column, case
            when format('aether.%I', relation)::regclass in (select aether.tables_with('run_id')) then
                'not exists (select from aether.runs where workflow = stale.workflow and run_id = stale.run_id)'
            else 'true'
        end);
        get diagnostics removed = row_count;
        more := more + (removed = 2000)::integer;
        if relation = 'traces' and removed > 0 then
            delete from aether.trace_parts as part
            where not exists (select from aether.traces where workflow = part.workflow and run_id = part.run_id);
        end if;
    end loop;
    return more;
end $$;

insert into aether.jobs (name, every) values ('apply_retention', '1 hour');

-- Generated from schemas/75_export.sql

-- Export: a tenant's records, as /api/ingest takes them back.

-- A page of runs, scores or decisions from one workflow: at most 500 records, and about 3 MB. The cursor
-- holds the workflow and the last key; an empty page may have one, to move on to the next workflow.
create function aether.api_export(args jsonb) returns json
language plpgsql stable set search_path = '' as $$
declare
    after constant jsonb := coalesce(args ->> 'cursor', '[0]')::jsonb;
    w aether.workflows;
    source refcursor;
    item record;
    items json[] := array[]::json[];
    bytes bigint := 0;
    last_key jsonb;
begin
    select * into w from aether.workflows
    where tenant_id = args ->> 'tenant_id' and workflow_id = coalesce(args ->> 'workflow_id', workflow_id)
        and id >= (after -> 0)::bigint
    order by id limit 1;
    if not found then
        return json_build_object('items', items, 'next', null);
    elsif args ->> 'list' = 'runs' then
        open source for
        select jsonb_build_array(run_id) as key, body from aether.runs
        where workflow = w.id and run_id > coalesce(after ->> 1, '') order by run_id limit 500;
    elsif args ->> 'list' = 'scores' then
        open source for
        select jsonb_build_array(run_id, name) as key, json_build_object(
            'tenant_id', w.tenant_id, 'workflow_id', w.workflow_id, 'run_id', run_id, 'name', name,
            'value', coalesce(to_json(label), to_json(value)), 'scored_at', scored_at
        ) as body
        from aether.scores
        where workflow = w.id and (run_id, name) > (coalesce(after ->> 1, ''), coalesce(after ->> 2, ''))
        order by run_id, name limit 500;
    else
        open source for
        select jsonb_build_array(id) as key, (body || jsonb_build_object('tenant_id', tenant_id))::json as body
        from aether.decisions where workflow = w.id and id > coalesce((after ->> 1)::bigint, 0) order by id limit 500;
    end if;
    loop
        fetch source into item;
        exit when not found;
        bytes := bytes + octet_length(item.body::text);
        exit when bytes > 3000000 and last_key is not null;
        items := items || item.body;
        last_key := item.key;
    end loop;
    close source;
    return json_build_object(
        'items', items, 'next', coalesce(jsonb_build_array(w.id) || last_key, jsonb_build_array(w.id + 1))::text
    );
end $$;

-- Generated from schemas/79_demo.sql

-- Seeding a workflow with simulated traffic.

-- Stores the demo's policy, unless the workflow holds anything real. Answers when the run first_run_id
-- started, if an earlier seeding stored it, so that seeding again can make the very same runs.
create function aether.api_begin_demo(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    v_workflow constant bigint := aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id');
begin
    perform aether.take_turn(v_workflow, 'learning'); -- as storing a policy does
    if exists (select from aether.runs where workflow = v_workflow and not simulated) then
        perform aether.refuse(409, 'workflow_id: this workflow holds real runs; seed another one');
    elsif exists (select from aether.policies where workflow = v_workflow and document <> args -> 'policy') then
        perform aether.refuse(409, 'workflow_id: this workflow has a real policy; seed another one');
    end if;
    perform aether.api_put_policy(args);
    perform aether.audit(args, 'demo.seed');
    return (
        select to_jsonb(started_at) from aether.runs where workflow = v_workflow and run_id = args ->> 'first_run_id'
    );
end $$;

-- Generated from schemas/80_views.sql

-- The public views of runs, for direct queries.

create view public.aether_observations with (security_invoker = true) as
select
    w.tenant_id, w.workflow_id, r.environment, r.run_id, r.agent_name, r.workflow_version, r.session_id, r.user_id,
    r.tags, r.status, r.started_at, r.finished_at, r.received_at, r.step_count, r.latency_ms, r.payload_bytes,
    r.input_tokens, r.output_tokens, r.cost_usd, r.incomplete, r.simulated, a.position is not null as assessed,
    a.risk_score, a.severity, a.baseline_run_count, a.signal_kinds, a.signals, a.guardrail_verdict,
    a.guardrail_result, a.error as assessment_error, r.body as run, r.workflow as workflow_key
from aether.workflows as w
inner join aether.runs as r on w.id = r.workflow
left join aether.assessments as a on r.workflow = a.workflow and r.run_id = a.run_id;

select aether.document('aether_observations', 'One row for each run, with its assessment.', '{
    "agent_name": "The agent that made the run.",
    "workflow_version": "The release of the workflow.",
    "session_id": "The conversation or job that the run belongs to.",
    "user_id": "The end user that the run served.",
    "tags": "The labels that the run was sent with.",
    "status": "success, warning, failed, cancelled, paused or blocked.",
    "started_at": "When the run began, by the clock of the agent.",
    "finished_at": "When the run ended, by the clock of the agent.",
    "received_at": "When Aether stored the run.",
    "step_count": "The number of steps.",
    "latency_ms": "The duration; null when unknown.",
    "payload_bytes": "The size of all inputs, outputs and arguments as JSON.",
    "input_tokens": "Input tokens, cached ones included; null when a model call reported none.",
    "output_tokens": "Output tokens; null when a model call reported none.",
    "cost_usd": "The cost in US dollars; null when a model call has no known price.",
    "incomplete": "True when some steps never arrived.",
    "simulated": "True for demo traffic.",
    "assessed": "False while the run waits, and when it was set aside.",
    "risk_score": "How unusual the run is for its workflow, from 0 to 1.",
    "severity": "info, low, medium, high or critical. From medium up, the run is flagged.",
    "baseline_run_count": "How many earlier runs it was compared with.",
    "signal_kinds": "The kinds of drift that it showed.",
    "signals": "The signals in full; null when there are none.",
    "guardrail_verdict": "pass, warn or block; null when no policy covered the run.",
    "guardrail_result": "The verdict with its violations.",
    "assessment_error": "Why the run was set aside.",
    "run": "The run as it was sent, with secrets masked and default values left out.",
    "workflow_key": "The key from aether_experiments. Filter by it to read a few runs in order of time or id."
}');

create view public.aether_steps with (security_invoker = true) as
select
    w.tenant_id, w.workflow_id, r.environment, r.run_id, r.started_at as run_started_at, item.position, s.step_id,
    s.parent_step_id, s.name, coalesce(s.kind, 'other') as kind, coalesce(s.status, 'success') as status, s.model,
    s.prompt_name, s.prompt_version, s.tool_name, s.decision_name, s.decision_value, s.selected_action, s.started_at,
    case when coalesce(s.measure_status ->> 'latency', '') <> 'unavailable' then
        coalesce(s.latency_ms, 1000 * extract(epoch from s.finished_at - s.started_at))
    end as latency_ms,
    case when coalesce(s.measure_status ->> 'tokens', '') <> 'unavailable' then s.input_tokens end as input_tokens,
    case when coalesce(s.measure_status ->> 'tokens', '') <> 'unavailable' then s.output_tokens end as output_tokens,
    r.step_costs[item.position] as cost_usd, s.error, item.step
from aether.workflows as w
inner join aether.runs as r on w.id = r.workflow
cross join json_array_elements(r.body -> 'steps') with ordinality as item (step, position)
cross join json_to_record(item.step) as s (
    step_id text, parent_step_id text, name text, kind text, status text, model text, prompt_name text,
    prompt_version text, tool_name text, decision_name text, decision_value text, selected_action text,
    started_at timestamptz, finished_at timestamptz, latency_ms double precision, input_tokens bigint,
    output_tokens bigint, error text, measure_status json
);

select aether.document('aether_steps', 'One row for each step. Filter by workflow and by run or time.', '{
    "run_started_at": "When the run began. Filters on it use an index.",
    "position": "The place of the step in its run, from 1.",
    "step_id": "The step, within its run.",
    "parent_step_id": "The step that this one ran inside.",
    "name": "The name that the agent gave the step.",
    "kind": "llm, tool, retrieval, handoff, guardrail, system or other.",
    "status": "success, warning, failed, cancelled, paused or blocked.",
    "model": "The model that was called.",
    "prompt_name": "The prompt that was used.",
    "prompt_version": "The version of that prompt.",
    "tool_name": "The tool that was called.",
    "decision_name": "The decision that was made.",
    "decision_value": "Its outcome.",
    "selected_action": "The action that was chosen.",
    "started_at": "When the step began.",
    "latency_ms": "The duration; null when unknown.",
    "input_tokens": "Input tokens as the step reported them. A parent may repeat those of its children.",
    "output_tokens": "Output tokens as the step reported them.",
    "cost_usd": "The cost counted for this step; null when unknown or counted in its children.",
    "error": "What went wrong.",
    "step": "The whole step."
}');

create view public.aether_scores with (security_invoker = true) as
select w.tenant_id, w.workflow_id, s.run_id, s.name, s.value, s.label, s.scored_at
from aether.workflows as w
inner join aether.scores as s on w.id = s.workflow;

select aether.document('aether_scores', 'The latest value of each score of a run.', '{
    "name": "The score.",
    "value": "Its number, with true as 1 and false as 0; null for a label.",
    "label": "Its text; null for a number.",
    "scored_at": "When the score was given."
}');

create view public.aether_usage with (security_invoker = true) as
select
    w.tenant_id, w.workflow_id, u.environment, u.day, nullif(u.model, '') as model, nullif(u.user_id, '') as user_id,
    u.calls, u.unpriced_calls, u.input_tokens, u.output_tokens, u.cached_input_tokens,
    case when u.calls > u.unpriced_calls then u.cost_usd end as cost_usd
from aether.workflows as w
inner join aether.daily_usage as u on w.id = u.workflow
where u.calls > 0;

select aether.document('aether_usage', 'Tokens and cost of assessed runs, by day, model and user.', '{
    "day": "The day in UTC on which the runs began.",
    "model": "The model; null for costs of other steps.",
    "user_id": "The end user.",
    "calls": "Steps that used tokens or cost money.",
    "unpriced_calls": "Those whose cost is unknown, and so is missing from cost_usd.",
    "input_tokens": "Input tokens, cached ones included.",
    "output_tokens": "Output tokens.",
    "cached_input_tokens": "Input tokens read from the cache of the provider.",
    "cost_usd": "The cost of the priced calls in US dollars; null when none was priced."
}');

create view public.aether_experiments with (security_invoker = true) as
select
    w.tenant_id, w.workflow_id, totals.runs, totals.success_rate, totals.flagged_runs, totals.violating_runs,
    totals.mean_latency_ms, totals.cost_usd, totals.priced_runs, totals.simulated,
    (
        select max(r.started_at) from aether.runs as r
        where r.workflow = w.id
    ) as last_seen_at,
    (
        select count(*) from aether.alerts as a
        where a.workflow = w.id and a.closed_at is null and a.state = 'open'
    ) as open_alerts,
    w.id as workflow_key
from aether.workflows as w
cross join lateral (
    select
        coalesce(sum(d.runs), 0)::bigint as runs,
        sum(d.successes)::double precision / nullif(sum(d.runs), 0) as success_rate,
        coalesce(sum(d.flagged), 0)::bigint as flagged_runs,
        coalesce(sum(d.warned + d.blocked), 0)::bigint as violating_runs,
        sum(d.latency_ms) / nullif(sum(d.timed_runs), 0) as mean_latency_ms,
        case when sum(d.priced_runs) > 0 then sum(d.cost_usd) end as cost_usd,
        coalesce(sum(d.priced_runs), 0)::bigint as priced_runs,
        coalesce(sum(d.simulated) > 0, false) as simulated
    from aether.rollups as d
    where d.workflow = w.id and d.grain = 'day'
) as totals
where w.workflow_id <> ''; -- that one only holds decisions that have not found their run

select aether.document('aether_experiments', 'One row for each workflow, with totals over its assessed runs.', '{
    "runs": "The number of assessed runs.",
    "success_rate": "The share with status success.",
    "flagged_runs": "Runs of severity medium or above.",
    "violating_runs": "Runs with the verdict warn or block.",
    "mean_latency_ms": "The mean duration of the runs that have one.",
    "cost_usd": "The cost of the priced runs in US dollars; null when none was priced.",
    "priced_runs": "Runs whose whole cost is known.",
    "simulated": "True when the workflow holds demo traffic.",
    "last_seen_at": "When the latest run began.",
    "open_alerts": "Alerts that nobody has acknowledged.",
    "workflow_key": "The number by which aether_observations and aether_decisions also know the workflow."
}');

-- Generated from schemas/85_schedule.sql

-- Hands the jobs to pg_cron. Without it, `serve` or a scheduled call to /jobs/run does the same work.

-- Schedules the jobs, or schedules them afresh. Call it if pg_cron is enabled after the migrations.
create function aether.schedule_jobs() returns void
language plpgsql set search_path = '' as $$
declare
    -- Each piece commits alone. pg_cron never starts a job while its last run is still going.
    work_through constant text := $job$
        do $loop$ begin
            while aether.%I() > 0 and clock_timestamp() < statement_timestamp() + interval '50 seconds' loop
                commit;
                perform pg_sleep(0.005);
            end loop;
        end $loop$
    $job$;
    -- Schedules in seconds came with pg_cron 1.5. A version may read 1.4-1.
    often constant text := (
        select case when regexp_split_to_array(extversion, '\D+')::integer[] >= '{1,5}' then '5 seconds' else '* * * * *' end
        from pg_extension where extname = 'pg_cron'
    );
    schedule constant text := 'select cron.schedule($1, $2, $3)';
begin
    if not exists (select from pg_namespace where nspname = 'cron' and has_schema_privilege(oid, 'usage')) then
        return;
    end if;
    -- A large migration overflows the queue through which pg_cron hears of new jobs, and it then never
    -- runs them. It catches up once a second.
    perform pg_sleep(2);
    execute schedule using 'aether-assess', often, format(work_through, 'api_assess_waiting');
    execute schedule using 'aether-jobs', often, format(work_through, 'api_work');
    -- pg_cron never prunes its own log.
    execute schedule using 'aether-prune-log', '17 * * * *', $job$
        delete from cron.job_run_details
        where end_time < now() - interval '1 day' and jobid in (select jobid from cron.job where jobname ~ '^aether-')
    $job$;
end $$;

-- Generated from schemas/90_access.sql

-- Who may read what directly. Everything is closed first, whatever the project's default grants were.

do $$
declare
    -- Plain Postgres has none of these roles; there, only the owner reads anything.
    api_roles constant text[] := array(
        select rolname from pg_roles where rolname in ('anon', 'authenticated', 'service_role')
    );
    everyone constant text := array_to_string('public'::text || api_roles, ', ');
    readers constant text := array_to_string(array_remove(api_roles, 'anon'), ', ');
    views constant regclass[] := array(
        select oid from pg_class where relnamespace = 'public'::regnamespace and relkind = 'v' and relname ~ '^aether_'
    );
    functions constant text := (
        select string_agg(oid::regprocedure::text, ', ') from pg_proc
        where pronamespace = 'public'::regnamespace and proname ~ '^aether_'
    );
    relation regclass;
begin
    execute format('revoke all on all tables in schema aether from %s', everyone);
    execute format('revoke all on all sequences in schema aether from %s', everyone);
    execute format('revoke all on all routines in schema aether from %s', everyone);
    execute format('revoke all on function %s from %s', functions, everyone);
    execute format('revoke all on %s from %s', array_to_string(views, ', '), everyone);
    for relation in select oid from pg_class where relnamespace = 'aether'::regnamespace and relkind = 'r' loop
        execute format('alter table %s enable row level security', relation);
    end loop;
    if cardinality(api_roles) < 3 then
        return;
    end if;

    execute format('grant execute on function %s to service_role', functions);
    execute format('grant select on %s to %s', array_to_string(views, ', '), readers);

    -- The views run as their reader, who therefore needs the tables behind them. Without usage on the
    -- schema, a reader still cannot name those tables.
    grant select on aether.members to authenticated;
    create policy own_memberships on aether.members for select to authenticated
    using (user_id = (nullif((select current_setting('request.jwt.claims', true)), '')::jsonb ->> 'sub')::uuid);
    for relation in
        select distinct dependency.refobjid from pg_rewrite as rule
        inner join pg_depend as dependency on dependency.classid = 'pg_rewrite'::regclass and dependency.objid = rule.oid
        inner join pg_class as used on used.oid = dependency.refobjid
        where rule.ev_class = any(views) and used.relnamespace = 'aether'::regnamespace and used.relkind = 'r'
    loop
        execute format('grant select on %s to %s', relation, readers);
        execute format(
            'create policy members_read on %s for select to authenticated using (%s)', relation,
            case relation
                when 'aether.workflows'::regclass then 'tenant_id in (select tenant_id from aether.members)'
                else 'workflow in (select id from aether.workflows)'
            end
        );
    end loop;
end $$;
