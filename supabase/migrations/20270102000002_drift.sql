-- Generated from schemas/20_signal_rules.sql

-- What each dimension of fact and each measure is evidence for, and how to say it.

-- A new value is as surprising as new values have been rare. Rarity is counted:
--   runs      over all runs;
--   uses      over the runs that had the subject. A subject that is itself new says nothing here, since
--             the fact that names it (the tool, the function) already does;
--   declared  over all runs, for what a team changes on purpose. These are named whatever else varies.
-- Facts that show an agent changing something, or addressing someone, weigh four times as much as the rest.
create table aether.dimensions (
    dimension text primary key,
    kind text not null,
    rarity text not null check (rarity in ('runs', 'uses', 'declared')),
    weight double precision not null,
    prior double precision not null, -- new values assumed beyond those seen; more where a subject has few uses
    is_contract boolean not null, -- other code relies on it, so a first change is flagged whatever else varies
    named_by text check (named_by in ('subject', 'value')), -- the part that alerts are grouped by
    digested boolean not null, -- holds a digest, which no reader can use
    phrase text not null -- %1$s is the subject, %2$s the value and %3$s both as one name
);

insert into aether.dimensions values
('model', 'model_drift', 'declared', 1, 0.5, true, 'value', false, 'Model %2$s was used'),
('prompt', 'prompt_drift', 'declared', 1, 0.5, true, 'value', false, 'Prompt %3$s was used'),
('dataset', 'dataset_version_drift', 'declared', 1, 0.5, true, 'subject', false, 'Dataset %3$s was read'),
('dataset_schema', 'dataset_version_drift', 'declared', 1, 0.5, true, 'subject', false, 'Dataset %s had schema %s'),
('decision', 'decision_outcome_drift', 'runs', 0.25, 0.5, true, 'subject', false, 'Decision %s chose %s'),
('action', 'action_route_drift', 'runs', 0.25, 0.5, false, 'value', false, 'Action %2$s was taken'),
('action_transition', 'action_route_drift', 'uses', 0.25, 0.5, false, 'value', false, 'The route went from %s to %s'),
('candidate_action', 'action_route_drift', 'runs', 0.25, 0.5, false, 'value', false, 'Action %2$s was a candidate'),
('function', 'function_call_drift', 'runs', 0.25, 0.5, false, 'value', false, 'Function %2$s was called'),
('argument_shape', 'function_arguments_drift', 'uses', 0.25, 0.5, false, 'subject', false, '%s was called with (%s)'),
('tool', 'tool_sequence_drift', 'runs', 0.25, 0.5, false, 'value', false, 'Tool %2$s was called'),
('tool_transition', 'tool_sequence_drift', 'uses', 0.25, 0.5, false, 'value', false, 'Tool calls went from %s to %s'),
('input_schema', 'input_schema_drift', 'runs', 0.25, 0.5, true, null, false, 'The input had field %2$s'),
('input_shape', 'input_schema_drift', 'runs', 0.25, 0.5, true, null, false, 'The input consisted of (%2$s)'),
('output_schema', 'output_schema_drift', 'runs', 0.25, 0.5, true, null, false, 'The output had field %2$s'),
('output_shape', 'output_schema_drift', 'runs', 0.25, 0.5, true, null, false, 'The output consisted of (%2$s)'),
('result_shape', 'output_schema_drift', 'uses', 0.25, 0.5, true, 'subject', false, 'Tool %s returned fields (%s)'),
('status', 'status_drift', 'runs', 0.25, 0.5, false, 'value', false, 'The run ended with status %2$s'),
('tool_failure', 'tool_failure', 'runs', 0.25, 0.5, false, 'value', false, 'Tool %2$s failed'),
('loop', 'call_loop', 'runs', 0.25, 0.5, false, 'subject', false, '%s got the same arguments %s or more times'),
('argument_value', 'new_argument_value', 'uses', 0.25, 0.5, false, 'subject', true, 'Argument %s held a value'),
('side_effect', 'unusual_side_effect', 'runs', 1, 0.5, false, 'value', false, 'Tool %2$s, which may write, was called'),
(
    'request_side_effect', 'unusual_side_effect', 'uses', 1, 2, false, 'value', true,
    'A request like this one led to %2$s'
),
('target', 'new_target', 'uses', 1, 0.5, false, 'subject', true, 'Argument %s held a value not in the request'),
('write_target', 'new_target', 'uses', 1, 0.5, false, 'subject', true, 'Argument %s held a value not in the request');

-- A measure counts only when it exceeds earlier runs both by the ratio and by the margin.
create table aether.regressions (
    measure text primary key,
    kind text not null,
    ratio double precision not null,
    margin double precision not null,
    decimals integer not null,
    phrase text not null
);

insert into aether.regressions values
('step_count', 'step_count_regression', 1.25, 1, 1, 'The run took %s steps'),
('latency_ms', 'latency_regression', 1.5, 100, 0, 'The run took %s ms'),
('payload_bytes', 'payload_volume_drift', 1.5, 500, 0, 'Payloads came to %s bytes'),
('tokens', 'token_regression', 1.5, 100, 0, 'The run used %s tokens'),
('cost_usd', 'cost_regression', 1.5, 0.001, 6, 'The run cost $%s');

-- A name after its noun, unless it already starts with that: run 7, but run-7.
create function aether.named(noun text, name text) returns text
language plpgsql immutable set search_path = '' as $$
begin
    return case when starts_with(lower(name), lower(noun)) then name else trim(noun || ' ' || name) end;
end $$;

-- A fact in words, without a full stop: "Tool refund was called".
create function aether.describe_fact(p_dimension text, subject text, value text) returns text
language plpgsql stable set search_path = '' as $$
#variable_conflict use_column
begin
    return (
        select case
            when value = '' and dimension in ('input_shape', 'output_shape')
                then 'The run had no ' || replace(dimension, '_shape', '')
            else replace(format(phrase, subject, value, aether.named(subject, value)), '  ', ' ')
        end
        from aether.dimensions where dimension = p_dimension
    );
end $$;

-- The most runs that a run is compared with.
create function aether.baseline_window() returns integer
language sql immutable set search_path = '' as $$
    select 500;
$$;

-- Generated from schemas/21_facts.sql

-- The knowledge graph's memory: every fact that a baseline has shown, and when it last did.

create table aether.facts (
    workflow bigint not null,
    baseline bigint not null,
    topic bigint not null, -- a hash of dimension and subject
    key bigint not null, -- a hash of the whole fact
    run_count bigint not null,
    first_position bigint not null,
    first_seen timestamptz not null,
    last_seen timestamptz not null,
    latest bigint[] not null, -- positions of the last three runs that showed it, oldest first
    dimension text collate "C" not null,
    subject text collate "C" not null,
    value text collate "C" not null,
    first_run_id text,
    step_id text,
    primary key (workflow, baseline, topic, key)
) with (fillfactor = 70);

-- How often a dimension and subject brings a new value. Its clock ticks with each use or with each run.
create table aether.topics (
    workflow bigint not null,
    baseline bigint not null,
    topic bigint not null,
    uses bigint not null,
    novelties bigint[] not null, -- the clock at the last four new values, oldest first
    primary key (workflow, baseline, topic)
) with (fillfactor = 70);

-- A fact that a run showed and few runs before it did.
create type aether.sighting as (
    position bigint,
    dimension text,
    subject text,
    value text,
    step_id text,
    earlier bigint [], -- up to three positions at which it was seen before
    returned boolean, -- it is back after a gap that its former rate makes improbable
    clock bigint,
    novelties bigint [] -- of its topic, up to four, before this run
);

-- Records the facts of the runs that follow position `done`, and returns those seen fewer than three times
-- in the run's window. Each run gets what it would get alone, as both timelines are cut off at its position.
create function aether.record_facts(b aether.baselines, done bigint, run_ids text[], windows integer[])
returns setof aether.sighting
language plpgsql set search_path = '' as $$
#variable_conflict use_column
declare
    full_window constant integer := aether.baseline_window();
begin
    return query
    with shown as (
        select done + turn.n as position, r.seen_at, unnest(r.facts) as fact, unnest(r.steps) as step_id
        from unnest(run_ids) with ordinality as turn (id, n), lateral (
            select
                facts[:1000] as facts, fact_steps[:1000] as steps,
                -- A clock far ahead must not keep a fact current for ever.
                least(started_at, received_at + interval '1 year') as seen_at
            from aether.runs where workflow = b.workflow and run_id = turn.id offset 0
        ) as r
    ),
    distinct_facts as (
        select
            array_agg(position order by position) as positions, array_agg(step_id order by position) as steps,
            min(seen_at) as first_seen, max(seen_at) as last_seen,
            split_part(fact, e'\t', 1) as dimension, split_part(fact, e'\t', 2) as subject,
            split_part(fact, e'\t', 3) as value, hashtextextended(fact, 0) as key,
            hashtextextended(split_part(fact, e'\t', 1) || e'\t' || split_part(fact, e'\t', 2), 0) as topic
        from shown
        group by fact
    ),
    timelines as materialized (
        select f.*, d.rarity, coalesce(cardinality(known.latest), 0) as carried, known.latest || positions as timeline
        from distinct_facts as f
        inner join aether.dimensions as d using (dimension)
        left join lateral (
            select latest from aether.facts
            where workflow = b.workflow and baseline = b.id and topic = f.topic and key = f.key offset 0
        ) as known on true
    ),
    stored_facts as (
        insert into aether.facts as known
        select
            b.workflow, b.id, topic, key, cardinality(positions), positions[1], first_seen, last_seen,
            timeline[cardinality(timeline) - 2:], dimension, subject, value, run_ids[positions[1] - done], steps[1]
        from timelines
        on conflict (workflow, baseline, topic, key) do update set
            run_count = known.run_count + excluded.run_count, latest = excluded.latest,
            first_seen = least(known.first_seen, excluded.first_seen),
            last_seen = greatest(known.last_seen, excluded.last_seen)
    ),
    rare as materialized (
        select
            timeline[i] as position, topic, dimension, subject, value, steps[i - carried] as step_id,
            timeline[i - 3:i - 1] as earlier, coalesce(timeline[i] - timeline[i - 1] > full_window, true) as is_new,
            gap.returned
        from (select *, generate_series(carried + 1, cardinality(timeline)) as i from timelines) as occurrences,
            lateral (
                select rarity = 'declared' and timeline[i] - timeline[i - 1] > 30 * (timeline[i - 1] - timeline[i - 3])
            ) as gap (returned)
        where i <= 3 or timeline[i] - timeline[i - 3] > windows[timeline[i] - done] or gap.returned
    ),
    topic_events as (
        select
            topic, array_agg(distinct position order by position) filter (where not is_new) as used_at,
            array_agg(distinct position order by position) filter (where is_new) as new_at
        from (
            select topic, unnest(positions) as position, false as is_new from timelines where rarity = 'uses'
            union all
            select topic, position, is_new from rare where is_new
            union all
            select topic, null, null from rare
        ) as events
        group by topic
    ),
    clocks as materialized (
        select
            e.*, coalesce(known.uses, 0) as uses,
            known.novelties || array(
                select clock from unnest(new_at) as position,
                    coalesce(coalesce(known.uses, 0) + width_bucket(position, used_at), position) as clock
                where clock > 1
            ) as novelties
        from topic_events as e left join lateral (
            select uses, novelties from aether.topics
            where workflow = b.workflow and baseline = b.id and topic = e.topic offset 0
        ) as known on true
    ),
    stored_topics as (
        insert into aether.topics
        select b.workflow, b.id, topic, uses + coalesce(cardinality(used_at), 0), novelties[cardinality(novelties) - 3:]
        from clocks
        on conflict (workflow, baseline, topic) do update set uses = excluded.uses, novelties = excluded.novelties
    )
    select
        position, dimension collate "default", subject collate "default", value collate "default", step_id, earlier,
        coalesce(returned, false), clock, novelties[past - 3:past]
    from rare inner join clocks using (topic),
        lateral (select coalesce(uses + width_bucket(position, used_at), position)) as ticked (clock),
        lateral (select width_bucket(clock - 1, novelties)) as counted (past);
end $$;

-- Keeps the most recently seen facts: 200 for a subject, such as one argument, and 2,000 for a dimension.
create function aether.prune_facts(b aether.baselines) returns void
language plpgsql set search_path = '' as $$
begin
    with within_topic as (
        select
            ctid, dimension, key, latest[cardinality(latest)] as last_position,
            subject <> '' and row_number() over (
                partition by topic order by latest[cardinality(latest)] desc, key
            ) > 200 as surplus
        from aether.facts where workflow = b.workflow and baseline = b.id
    ),
    within_dimension as (
        select ctid, surplus, row_number() over (partition by dimension order by surplus, last_position desc, key)
        from within_topic
    )
    delete from aether.facts
    where ctid = any(array(select ctid from within_dimension where surplus or row_number > 2000));
    if found then
        delete from aether.topics as t
        where workflow = b.workflow and baseline = b.id and (
            select true from aether.facts where workflow = b.workflow and baseline = b.id and topic = t.topic limit 1
        ) is null;
    end if;
end $$;

-- Records a batch's facts. It prunes at fixed positions, so the outcome does not depend on how runs are batched.
create function aether.learn_facts(b aether.baselines, run_ids text[], windows integer[])
returns setof aether.sighting
language plpgsql set search_path = '' as $$
declare
    prune_every constant integer := 200;
    head integer := 1;
    tail integer;
begin
    while head <= cardinality(run_ids) loop
        tail := least(cardinality(run_ids), head + prune_every - 1 - (b.assessed_runs + head - 1) % prune_every);
        return query
        select * from aether.record_facts(b, b.assessed_runs + head - 1, run_ids[head:tail], windows[head:tail]);
        if (b.assessed_runs + tail) % prune_every = 0 then
            perform aether.prune_facts(b);
        end if;
        head := tail + 1;
    end loop;
end $$;

-- Generated from schemas/22_evidence.sql

-- How surprising each fact and measure of a run is, given the runs before it.

-- The last values of each measure, and of the runs' total evidence, in order of position. Null is unknown.
create table aether.recent_values (
    workflow bigint not null,
    baseline bigint not null,
    series text not null,
    recent double precision[] not null,
    primary key (workflow, baseline, series)
) with (fillfactor = 50);
alter table aether.recent_values alter column recent set compression lz4;

-- The n-th run of a batch is compared with the `size` runs before it. A run with baseline settings of its own
-- is compared twice: once for its answer, and once under the defaults for what later runs learn from it.
create type aether.comparison as (n integer, size integer, is_warm boolean, answers boolean, teaches boolean);

create type aether.finding as (
    n integer,
    size integer,
    kind text,
    evidence double precision,
    least_risk double precision, -- what it gives the run however much else varies
    declared boolean, -- it gives nothing more
    source text, -- a dimension or a measure
    subject text,
    value text,
    step_id text,
    seen integer, -- earlier runs that had this fact, or came near this measure
    span integer, -- earlier runs or uses over which the rest is counted
    novelties integer, -- new values in the span
    mean double precision -- of the measure
);

-- Appends a batch's values to a series. Returns the series with the batch at its end, before it is cut to `keep`.
create function aether.extend_series(b aether.baselines, p_series text, batch double precision[], keep integer)
returns double precision[]
language plpgsql set search_path = '' as $$
declare
    extended constant double precision[] := (
        select recent from aether.recent_values where workflow = b.workflow and baseline = b.id and series = p_series
    ) || batch;
begin
    insert into aether.recent_values values (b.workflow, b.id, p_series, extended[cardinality(extended) - keep + 1:])
    on conflict (workflow, baseline, series) do update set recent = excluded.recent;
    return extended;
end $$;

-- What each run is compared with. A window in days becomes a number of runs, so that one wrong clock
-- changes another run's window by one run at most.
create function aether.comparisons(b aether.baselines, run_ids text[]) returns aether.comparison[]
language plpgsql stable set search_path = '' as $$
declare
    full_window constant integer := aether.baseline_window();
    default_warm_up constant integer := 3;
begin
    return array(
        with batch as materialized (
            select turn.n::integer, least(b.assessed_runs + turn.n - 1, full_window)::integer as full_size, r.*
            from unnest(run_ids) with ordinality as turn (id, n), lateral (
                select started_at, observations_before_guardrails, max_observations, sliding_window_days
                from aether.runs where workflow = b.workflow and run_id = turn.id offset 0
            ) as r
        ),
        starts as materialized (
            select array(
                select started_at from aether.assessments
                where baseline = b.id and position > b.assessed_runs - full_window
                order by position
            ) || array(select started_at from batch order by n) as times
        ),
        own as materialized (
            select
                n, full_size, max_observations, coalesce(observations_before_guardrails, default_warm_up) as warm_up,
                case when sliding_window_days is null then least(full_size, max_observations) else (
                    select count(*)::integer from starts,
                        lateral (select cardinality(times) - cardinality(run_ids) + n - 1) as before (previous),
                        unnest(times[previous - least(full_size, max_observations) + 1:previous]) as earlier
                    where earlier >= started_at - sliding_window_days * interval '24 hours'
                ) end as size
            from batch
        )
        select (
            n, size, b.assessed_runs + n > warm_up and size >= least(warm_up, max_observations, full_window),
            true, size = full_size
        )::aether.comparison
        from own
        union all
        select (n, full_size, true, false, true)::aether.comparison from own where size <> full_size
    );
end $$;

-- Surprise is minus the log of the rate at which the topic brought new values (a Good-Turing estimate over
-- its last four), less 2 ln(1 + earlier sightings), so that a rare value still counts for something.
-- Where new values come in half of all uses or more, they are no evidence.
create function aether.fact_findings(b aether.baselines, run_ids text[], comparisons aether.comparison[])
returns setof aether.finding
language plpgsql set search_path = '' as $$
#variable_conflict use_column
declare
    windows constant integer[] := array(select size from unnest(comparisons) where answers order by n);
begin
    return query
    with counted as materialized (
        select
            c.n, c.size, s.*,
            cardinality(earlier) - width_bucket(position - size - 1, earlier) as seen,
            least(clock - 1 - case when cardinality(novelties) = 4 then novelties[1] else 0 end, size)::integer as span
        from aether.learn_facts(b, run_ids, windows) as s
        inner join unnest(comparisons) as c on s.position = b.assessed_runs + c.n
    )
    select
        n, size, d.kind, d.weight * surprise,
        case
            -- A return, or a change where changes are frequent, is named without being flagged.
            when d.rarity = 'declared' then case when seen = 0 and surprise > ln(3::float8) then 0.6 else 0.45 end
            when seen = 0 and brought = 0 and span >= 50 then case when d.is_contract then 0.6 else 0.45 end
        end::double precision,
        d.rarity = 'declared', dimension, subject, value, step_id, seen, span, brought, null::double precision
    from counted inner join aether.dimensions as d using (dimension),
        lateral (select cardinality(novelties) - width_bucket(clock - 1 - span, novelties)) as recently (brought),
        lateral (
            select ln((span + 1) / (brought + d.prior)) - case when returned then 0 else 2 * ln(1::float8 + seen) end
        ) as estimated (surprise)
    where span > 0 and surprise > ln(2::float8)
        and case when d.rarity = 'declared' then seen = 0 or returned else seen < 3 end;
end $$;

-- A measure is evidence when at most a tenth of the last 100 runs came near it. Its surprise is minus the log
-- of that share, plus twice the log of its ratio to their mean, so that an extreme value stands out of a noisy series.
create function aether.measure_findings(b aether.baselines, run_ids text[], comparisons aether.comparison[])
returns setof aether.finding
language plpgsql set search_path = '' as $$
#variable_conflict use_column
declare
    keep constant integer := 100;
    weight constant double precision := 0.25;
begin
    return query
    with measured as (
        -- Rounded, since averaging a vanishingly small number is an underflow error.
        select m.measure, array_agg(round(m.amount * 1e9) / 1e9 order by turn.n) as amounts
        from unnest(run_ids) with ordinality as turn (id, n), lateral (
            select step_count, latency_ms, payload_bytes, input_tokens + output_tokens as tokens, cost_usd
            from aether.runs where workflow = b.workflow and run_id = turn.id offset 0
        ) as r, lateral (
            values ('step_count', step_count::float8), ('latency_ms', latency_ms), ('payload_bytes', payload_bytes),
            ('tokens', tokens), ('cost_usd', cost_usd)
        ) as m (measure, amount)
        group by m.measure
    ),
    series as materialized (
        select rule.*, aether.extend_series(b, measure, amounts, keep) as amounts
        from measured inner join aether.regressions as rule using (measure)
    ),
    candidates as materialized (
        select c.n, c.size, measure, kind, margin, amounts[i] as amount, near, earlier
        from series, unnest(comparisons) as c,
            lateral (select cardinality(amounts) - cardinality(run_ids) + c.n) as placed (i),
            lateral (
                select least(amounts[i] / ratio, amounts[i] - margin), amounts[i - least(c.size, keep):i - 1] offset 0
            ) as compared (near, earlier)
        where near >= any(earlier)
    )
    select
        n, size, kind,
        weight * (ln((known + 1) / (as_high + 0.5::float8)) + 2 * greatest(ln((amount + margin) / (mean + margin)), 0)),
        case when known >= 50 and as_high = 0 then case when near > 2 * highest then 0.6 else 0.45 end end::float8,
        false, measure, '', amount::text, null, as_high, known, null::integer, mean
    from candidates, lateral (
        select
            count(other)::integer as known, count(*) filter (where other > near)::integer as as_high,
            avg(other) as mean, max(other) as highest
        from (select unnest(earlier) as other) as others
    ) as ranked
    where as_high * 10 <= known and known >= least(size, 3);
end $$;

-- Generated from schemas/23_explanations.sql

-- Signals in words: what the run did, what the baseline does, and the facts behind the difference.

create type aether.signal as (findings aether.finding [], score double precision);

-- A finding as a sentence about the run, and another about the baseline.
create function aether.describe_finding(f aether.finding, out claim text, out context text)
language plpgsql stable set search_path = '' as $$
declare
    rule aether.regressions;
    d aether.dimensions;
begin
    select * into rule from aether.regressions where measure = f.source;
    if found then
        claim := format(
            rule.phrase || ', against a mean of %s in the last %s runs.',
            trim_scale(round(f.value::numeric, rule.decimals)),
            trim_scale(round(f.mean::numeric, rule.decimals)), f.span
        );
        context := format('%s of those %s runs came near that.', coalesce(nullif(f.seen, 0)::text, 'None'), f.span);
        return;
    end if;
    select * into d from aether.dimensions where dimension = f.source;
    claim := aether.describe_fact(f.source, f.subject, f.value) || case
        -- Only the value is rare, and the sentence cannot show it.
        when d.digested and d.named_by = 'subject'
            then format(', seen in %s of the %s runs before.', coalesce('only ' || nullif(f.seen, 0), 'none'), f.size)
        when f.seen = 0 then format(' for the first time in %s runs.', f.size + 1)
        when f.declared then ' again after a long gap.'
        else format(' in this run and only %s of the %s before it.', f.seen, f.size)
    end;
    context := format(
        '%s of the last %s %s brought anything new here.',
        coalesce(nullif(f.novelties, 0)::text, 'None'), f.span,
        case d.rarity when 'uses' then 'comparable runs' else 'runs' end
    );
end $$;

-- The signals of the batch's n-th run and their explanations, strongest first. The baseline's state is read from
-- the 20 runs before it, because by now the facts table also counts the runs that follow it in the batch.
create function aether.explain_signals(b aether.baselines, run_ids text[], p_n integer, listed aether.signal[])
returns table (signals jsonb, explanations jsonb)
language plpgsql stable strict set search_path = '' as $$
declare
    sampled constant integer := least(20, listed[1].findings[1].size);
begin
    return query
    with ranked as materialized (
        select
            s.score, f, f.kind, f.source, f.subject, row_number() over (
                -- A write_target says which tool it was, which the same value as a target does not.
                partition by f.kind
                order by f.evidence desc, f.source = 'target', f.source, f.subject collate "C", f.value collate "C"
            ) as place
        from unnest(listed) as s, unnest(s.findings) as f
    ),
    told as materialized (
        select ranked.*, words.*, d.named_by, d.digested, d.dimension || e'\t' || subject || e'\t' as prefix
        from ranked left join aether.dimensions as d on ranked.source = d.dimension, aether.describe_finding(f) as words
        where place <= 5
    ),
    sample as (
        select run_id as id, false as is_current from aether.assessments
        where baseline = b.id and position >= b.assessed_runs + p_n - sampled
        union all
        select run_ids[n], n = p_n from generate_series(greatest(p_n - sampled, 1), p_n) as n
    ),
    peers as materialized (
        select
            fact, split_part(fact, e'\t', 3) as value, bool_or(is_current) as is_current,
            count(*) filter (where not is_current) as runs
        from sample, lateral (
            select unnest(facts[:1000]) as fact from aether.runs where workflow = b.workflow and run_id = id offset 0
        ) as r
        where fact ^@ any((select array_agg(prefix) from told where place = 1 and not digested)::text[])
        group by fact
    )
    select
        jsonb_agg(jsonb_build_object(
            'kind', kind, 'severity', aether.severity_of(score), 'score', round(score::numeric, 3),
            'summary', claim || coalesce(' ' || (
                select string_agg(claim, ' ' order by place) from told as other
                where other.kind = told.kind and place > 1 and (other.f).declared
            ), ''),
            'step_id', (f).step_id,
            'subject', nullif(case named_by when 'subject' then subject when 'value' then (f).value end, '')
        ) order by score desc, kind),
        jsonb_agg(jsonb_build_object(
            'signal_kind', kind,
            'current_state', jsonb_build_object(source, case
                when prefix is null then to_jsonb((f).value::float8)
                when digested then to_jsonb(array[(f).value])
                else to_jsonb(array(
                    select value from peers where is_current and fact ^@ prefix
                    order by value <> (f).value, fact limit 10
                ))
            end) || case when subject = '' then '{}' else jsonb_build_object('of', subject) end,
            'baseline_state', case
                when prefix is null
                    then jsonb_build_object('runs', (f).span, 'mean', (f).mean::real, 'runs_as_high', (f).seen)
                when digested then jsonb_build_object('uses', (f).span, 'uses_with_a_new_value', (f).novelties)
                else jsonb_build_object('runs', sampled, source, (
                    select coalesce(jsonb_object_agg(value, runs), '{}') from (
                        select * from peers where runs > 0 and fact ^@ prefix order by runs desc, fact limit 10
                    ) as usual
                ))
            end,
            'graph_facts', array[claim, context] || array(
                select aether.describe_fact(source, subject, value)
                    || format(' in %s of the last %s runs.', runs, sampled)
                from peers where runs > 0 and fact ^@ prefix order by runs desc, fact limit 2
            ) || array(select claim from told as other where other.kind = told.kind and place > 1 order by place)
        ) order by score desc, kind)
    from told where place = 1;
end $$;

-- Generated from schemas/24_signals.sql

-- Signals: a run's evidence, set against what the workflow's own recent runs had.

-- The evidence above which a run is flagged: what 1.5% of recent runs reach. Under 50 runs are too few for
-- that, and twice their upper quartile stands in.
create function aether.flag_threshold(recent double precision[]) returns double precision
language plpgsql immutable set search_path = '' as $$
declare
    size constant integer := cardinality(recent);
begin
    return (
        select case when size < 50 then 2 * evidence else evidence end
        from (select unnest(recent) as evidence) as earlier
        where evidence > 0 order by evidence desc
        offset case when size < 50 then size / 4 else round(0.015 * (size + 1)) - 1 end limit 1
    );
end $$;

-- The severity of a risk score. From medium up, a run is flagged.
create function aether.severity_of(risk double precision) returns text
language plpgsql immutable set search_path = '' as $$
begin
    return case
        when risk > 0.8 then 'critical' when risk > 0.65 then 'high' when risk > 0.5 then 'medium'
        when risk > 0.4 then 'low' else 'info'
    end;
end $$;

-- Says how unusual each run is for its baseline, and adds the runs to it. A run's evidence is the root of the
-- summed squares of each kind's strongest finding; its risk is evidence / (evidence + threshold).
create function aether.detect_signals(b aether.baselines, run_ids text[])
returns table (
    run_id text, risk_score real, severity text, baseline_run_count integer, signals jsonb, explanations jsonb
)
language plpgsql set search_path = '' set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_column
declare
    full_window constant integer := aether.baseline_window();
    comparisons constant aether.comparison[] := aether.comparisons(b, run_ids);
    findings constant aether.finding[] := array(
        select found from aether.fact_findings(b, run_ids, comparisons) as found
        union all
        select found from aether.measure_findings(b, run_ids, comparisons) as found
    );
begin
    return query
    with kinds as (
        select n, size, declared, max(evidence) as evidence, max(least_risk) as least_risk, array_agg(found) as found
        from unnest(findings) as found
        group by n, size, kind, declared
    ),
    totals as materialized (
        select
            c.*, t.strongest, t.least_risk,
            -- Rounded, so that the order of summing cannot decide a tie with the threshold.
            coalesce(round(sqrt(t.squares) * 1e4) / 1e4, 0) as evidence
        from unnest(comparisons) as c left join (
            select
                n, size, sum(evidence * evidence) filter (where not declared) as squares,
                max(evidence) filter (where not declared) as strongest, max(least_risk) as least_risk
            from kinds group by n, size
        ) as t using (n, size)
    ),
    -- A narrow window finds more that is new, so runs that ask for one must also stand out among their like.
    histories as materialized (
        select
            teaches, array_agg(n order by n) as members, aether.extend_series(
                b, case when teaches then 'evidence' else 'narrow_evidence' end,
                array_agg(evidence order by n), full_window
            ) as series
        from totals group by teaches
    ),
    judged as materialized (
        select totals.*, case when evidence = 0 then 0 else evidence / (evidence + (
            -- The floor is nine tenths of the evidence that one new value has where nothing has ever varied.
            select greatest(0.225 * ln(2::float8 * (size + 1)), max(aether.flag_threshold(series[i - size:i - 1])))
            from histories as h,
                lateral (select cardinality(series) - cardinality(members) + array_position(members, n)) as placed (i)
            where h.teaches or not totals.teaches
        )) end as risk
        from totals where answers
    ),
    reported as (
        -- The strongest kind carries the run's odds, and each other kind its share of them.
        select n, array_agg((found, greatest(kinds.least_risk, odds / (1 + odds)))::aether.signal) as listed
        from judged inner join kinds using (n, size),
            lateral (select risk / (1 - risk) * kinds.evidence / strongest * (not declared)::integer) as scaled (odds)
        where is_warm and (kinds.least_risk is not null or risk > 0.4)
        group by n
    )
    select
        run_ids[n], overall::real, aether.severity_of(overall), size,
        coalesce(told.signals, '[]'), coalesce(told.explanations, '[]')
    from judged left join reported using (n)
    left join lateral aether.explain_signals(b, run_ids, n, listed) as told on true,
        lateral (select case when is_warm then greatest(risk, least_risk) else 0 end) as combined (overall)
    where (select count(series) > 0 from histories); -- so that they are extended even if no run reads them
end $$;

-- Generated from schemas/25_graph.sql

-- Reading the knowledge graph: facts with their validity times, searched or drawn as paths.

-- A fact that came c times in a span of runs stays away for a further gap with probability
-- (span / (span + gap)) ^ (c - 1). Below one in a thousand, it has vanished.
create view public.aether_facts with (security_invoker = true) as
with known as (
    select
        f.*, b.environment,
        f.first_position > greatest(b.assessed_runs - 100, (b.assessed_runs + 1) / 2) as is_new,
        (f.run_count - 1) * ln(
            (b.assessed_runs - f.first_position + 1)::float8 / (f.latest[cardinality(f.latest)] - f.first_position + 1)
        ) > ln(1000::float8) as has_vanished
    from aether.baselines as b inner join aether.facts as f on b.workflow = f.workflow and b.id = f.baseline
)

select
    w.tenant_id, w.workflow_id, f.environment, int8xor(f.key, f.baseline) as fact_id, f.dimension, f.subject, f.value,
    f.run_count, f.first_seen, f.last_seen, case when f.has_vanished then f.last_seen end as valid_until,
    case when f.has_vanished then 'vanished' when f.is_new then 'new' else 'established' end as state,
    f.first_run_id, f.step_id
from aether.workflows as w inner join known as f on w.id = f.workflow;

select aether.document('aether_facts', 'One row for each fact that the runs of a workflow have shown.', '{
    "fact_id": "Identifies the fact within its workflow.",
    "dimension": "What sort of fact it is, such as model, tool or tool_transition.",
    "subject": "What it is about, such as the function or the tool that came before; often empty.",
    "value": "What was seen. Argument values are digests.",
    "run_count": "How many runs showed it.",
    "first_seen": "The start of the earliest run that showed it.",
    "last_seen": "The start of the latest run that showed it.",
    "valid_until": "last_seen once the fact has vanished, and null until then.",
    "state": "new (first seen in the last 100 runs, and in the later half of all), vanished or established.",
    "first_run_id": "The first run to arrive with it.",
    "step_id": "The step of that run that showed it; null for a fact about the whole run."
}');

-- A workflow's facts; with as_of, those that held at that time.
create function aether.facts_of(args jsonb) returns setof public.aether_facts
language sql stable set search_path = '' as $$
    select * from public.aether_facts
    where tenant_id = args ->> 'tenant_id' and workflow_id = args ->> 'workflow_id'
        and (args ->> 'environment' is null or environment = args ->> 'environment')
        and (args -> 'dimensions' = 'null' or args -> 'dimensions' ? dimension)
        and coalesce((args ->> 'as_of')::timestamptz between first_seen and coalesce(valid_until, 'infinity'), true);
$$;

-- Splits names such as claims_db and gpt-4o into words, which the search parser would keep whole.
create function aether.search_words(phrase text) returns tsvector
language sql immutable set search_path = '' as $$
    select to_tsvector('english', regexp_replace(phrase, '[!-/:-@[-`{-~]', ' ', 'g'));
$$;

-- Facts that have a word starting with each word of the query, newest first. Digests are left out unless
-- their dimension is asked for.
create function aether.api_facts(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    query constant tsquery := (
        select string_agg(array_to_tsvector(array[lexeme])::text || ':*', ' & ')::tsquery
        from unnest(aether.search_words(args ->> 'query'))
    );
begin
    return aether.page(array(
        select to_jsonb(f) || jsonb_build_object(
            'fact_id', fact_id::text, 'fact', aether.describe_fact(dimension, subject, value) || '.',
            'cursor', (to_json(first_seen) #>> '{}') || ' ' || fact_id
        )
        from (
            select f.* from aether.facts_of(args) as f inner join aether.dimensions as d using (dimension)
            where (not d.digested or args -> 'dimensions' <> 'null') and (
                args ->> 'cursor' is null or (first_seen, fact_id)
                < (split_part(args ->> 'cursor', ' ', 1)::timestamptz, split_part(args ->> 'cursor', ' ', 2)::bigint)
            )
            -- Sorted before the search, so that it stops once the page is full.
            order by first_seen desc, fact_id desc offset 0
        ) as f
        where args ->> 'query' = ''
            or query @@ aether.search_words(dimension || ' ' || aether.describe_fact(dimension, subject, value))
        limit (args -> 'limit')::integer + 1
    ), args, 'cursor');
end $$;

-- One environment's paths from tool to tool, or action to action: the most travelled edges, and their nodes.
create function aether.api_graph(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    node_dimension constant text := args ->> 'of';
    size constant integer := (args -> 'limit')::integer;
    b aether.baselines;
begin
    select * into b from aether.baselines
    where workflow = (select aether.find_workflow(args)) and environment = coalesce(args ->> 'environment', environment)
    order by assessed_runs desc, id limit 1;
    return (
        with known as materialized (
            select dimension, subject, value, run_count, jsonb_build_object(
                'run_count', run_count, 'first_seen', first_seen, 'last_seen', last_seen, 'valid_until', valid_until,
                'state', state, 'first_run_id', first_run_id
            ) as history
            from aether.facts_of(args || jsonb_build_object(
                'environment', b.environment, 'dimensions', array[node_dimension, node_dimension || '_transition']
            ))
            where b.id is not null
        ),
        edges as (
            select * from known where dimension <> node_dimension order by run_count desc, subject, value limit size
        ),
        ends as (
            select
                id, sum(run_count) as runs,
                min(history ->> 'first_seen') as first_seen, max(history ->> 'last_seen') as last_seen
            from edges, unnest(array[subject, value]) as id group by id
        )
        select jsonb_build_object(
            'environment', coalesce(b.environment, args ->> 'environment'), 'of', node_dimension,
            'runs', coalesce(b.assessed_runs, 0),
            'truncated', (select count(*) > size from known where dimension <> node_dimension),
            'edges', array(
                select history || jsonb_build_object('source', subject, 'target', value) from edges
                order by run_count desc, subject, value
            ),
            -- (start) and (end) are no facts of their own, so their edges speak for them.
            'nodes', array(
                select jsonb_build_object('id', id) || coalesce(history, jsonb_build_object(
                    'run_count', runs, 'first_seen', first_seen, 'last_seen', last_seen, 'valid_until', null,
                    'state', 'established', 'first_run_id', null
                ))
                from ends left join known on dimension = node_dimension and value = id
                order by coalesce(run_count, runs) desc, id
            )
        )
    );
end $$;

-- Generated from schemas/30_statistics.sql

-- Distribution functions and test statistics.

-- P(Z > z) for a standard normal Z: a power series near the centre, Laplace's continued fraction beyond.
create function aether.normal_tail(z float8) returns float8
language plpgsql immutable strict parallel safe set search_path = '' as $$
declare
    x constant float8 := abs(z);
    density float8;
    term float8 := x;
    total float8 := x;
    tail float8;
begin
    -- Postgres raises an error where a float would underflow.
    if x > 37 then
        return (z < 0)::integer;
    elsif x < 1e-16 then
        return 0.5;
    end if;
    density := exp(-x * x / 2) / sqrt(2 * pi());
    if x < 3 then
        for i in 1..60 loop
            term := term * x * x / (2 * i + 1);
            total := total + term;
            exit when term < total * 1e-17;
        end loop;
        tail := 0.5 - density * total;
    else
        for i in reverse 60..1 loop
            total := x + i / total;
        end loop;
        tail := density / total;
    end if;
    return case when z < 0 then 1 - tail else tail end;
end $$;

-- The G-test (twice the log likelihood ratio) that k1 of n1 and k2 of n2 have different rates. When they
-- have not, it is close to chi-squared with one degree of freedom.
create function aether.g_statistic(k1 float8, n1 float8, k2 float8, n2 float8) returns float8
language plpgsql immutable strict parallel safe set search_path = '' as $$
declare
    p constant float8 := (k1 + k2) / greatest(n1 + n2, 1);
begin
    return greatest(0, 2 * (
        case when k1 > 0 then k1 * ln(k1 / (n1 * p)) else 0 end
        + case when k2 > 0 then k2 * ln(k2 / (n2 * p)) else 0 end
        + case when k1 < n1 and p < 1 then (n1 - k1) * ln((n1 - k1) / (n1 * (1 - p))) else 0 end
        + case when k2 < n2 and p < 1 then (n2 - k2) * ln((n2 - k2) / (n2 * (1 - p))) else 0 end
    ));
end $$;

-- How many outcomes in a sequence are worth one independent outcome: (1 + r) / (1 - r), where r is the
-- correlation of neighbours. It is 1 unless r is significant at the 0.001 level.
create function aether.burstiness(outcomes varbit) returns float8
language plpgsql immutable strict parallel safe set search_path = '' as $$
declare
    n constant integer := length(outcomes);
    k constant float8 := bit_count(outcomes);
    r float8;
begin
    if k = 0 or k = n then
        return 1;
    end if;
    r := 1 - bit_count(substring(outcomes from 2) # substring(outcomes for n - 1)) / (2 * k * (n - k) / n);
    return case when r * sqrt(n) > 3.09 then (1 + r) / (1 - r) else 1 end;
end $$;

-- How much more a rate varies between eight stretches of a sequence than chance explains: Pearson's
-- chi-squared for each degree of freedom. It is 1 unless that is significant at the 0.001 level.
create function aether.dispersion(outcomes varbit, counted varbit) returns float8
language plpgsql immutable strict parallel safe set search_path = '' as $$
declare
    critical constant float8 := 24.32;
    size constant integer := length(outcomes);
    p constant float8 := bit_count(outcomes)::float8 / greatest(bit_count(counted), 1);
    chi_squared float8;
begin
    select sum((k - n * p) ^ 2 / (n * p * (1 - p))) into chi_squared
    from (
        select
            bit_count(substring(outcomes from i * size / 8 + 1 for (i + 1) * size / 8 - i * size / 8)) as k,
            bit_count(substring(counted from i * size / 8 + 1 for (i + 1) * size / 8 - i * size / 8)) as n
        from generate_series(0, 7) as i
    ) as stretches
    where n > 0 and p > 0 and p < 1;
    return case when chi_squared > critical then chi_squared / 7 else 1 end;
end $$;

-- Generated from schemas/31_alerts.sql

-- Alerts of every type, and what an operator can do with one.

create table aether.alerts (
    workflow bigint not null,
    id bigint generated always as identity unique,
    baseline bigint not null,
    environment text not null,
    type text not null check (type in ('shift', 'run', 'silence')),
    state text not null default 'open' check (state in ('open', 'acknowledged', 'snoozed', 'resolved', 'accepted')),
    severity text not null,
    summary text not null,
    onset_run_id text,
    onset_position bigint,
    onset_at timestamptz not null,
    detected_run_id text,
    detected_position bigint not null default 0,
    detected_at timestamptz not null,
    last_seen_at timestamptz not null,
    run_count bigint not null default 0,
    signal_kind text,
    signal_subject text,
    compared_with text check (compared_with in ('preceding', 'reference', 'pinned')),
    changes jsonb not null default '[]',
    causes jsonb not null default '[]',
    imported boolean not null,
    snoozed_until timestamptz,
    changed_by text,
    note text,
    created_at timestamptz not null default now(),
    updated_at timestamptz not null default now(),
    closed_at timestamptz check ((closed_at is not null) = (state in ('resolved', 'accepted'))),
    primary key (workflow, id)
);
create index alerts_by_time on aether.alerts (workflow, detected_at, detected_position, id);
create index alerts_live on aether.alerts (workflow, baseline, type, signal_kind) where closed_at is null;

-- Runs that show what an alert is about, and ordinary runs from before it.
create table aether.alert_runs (
    workflow bigint not null,
    alert bigint not null,
    run_id text collate "C" not null,
    position bigint not null,
    is_example boolean not null,
    primary key (workflow, alert, run_id)
);

create view public.aether_alerts with (security_invoker = true) as
select
    w.tenant_id, w.workflow_id, a.environment, a.id, a.type, a.state, a.severity, a.summary, a.onset_run_id,
    a.onset_at, a.detected_run_id, a.detected_at, a.last_seen_at, a.run_count, a.signal_kind, a.compared_with,
    a.changes, a.causes, a.imported, a.snoozed_until, a.changed_by, a.note, a.created_at, a.closed_at,
    array(
        select shown.run_id from aether.alert_runs as shown
        where shown.workflow = a.workflow and shown.alert = a.id and shown.is_example
        order by shown.position
    ) as example_run_ids,
    array(
        select shown.run_id from aether.alert_runs as shown
        where shown.workflow = a.workflow and shown.alert = a.id and not shown.is_example
        order by shown.position
    ) as before_run_ids
from aether.workflows as w
inner join aether.alerts as a on w.id = a.workflow;

select aether.document('aether_alerts', 'One row for each alert, however many runs it covers.', '{
    "id": "The alert, as routes and commands name it.",
    "type": "shift (the workflow behaves differently), run (flagged runs with one cause) or silence.",
    "state": "open, acknowledged, snoozed, resolved or accepted.",
    "severity": "low, medium, high or critical.",
    "summary": "What happened and why, in words.",
    "onset_run_id": "The first run that it covers, estimated for a shift; for silence, the last run before it.",
    "onset_at": "When that run started; for silence, when it ended.",
    "detected_run_id": "The run at which the alert was raised; null for silence.",
    "detected_at": "When that run started; for silence, when the alert was raised.",
    "last_seen_at": "When the latest run that it covers started.",
    "run_count": "How many runs it covers.",
    "signal_kind": "For a run alert, the kind of signal that its runs share.",
    "compared_with": "For a shift: the preceding runs, the automatic reference or the pinned one.",
    "changes": "For a shift, what moved most, with rates before and after.",
    "causes": "For a shift, what else changed at its onset, likeliest cause first.",
    "imported": "True when it was found in old history, so that no webhook was called.",
    "snoozed_until": "When a snoozed alert opens again.",
    "changed_by": "Who last changed its state; null when Aether did.",
    "note": "The latest note from an operator.",
    "created_at": "When Aether stored the alert.",
    "closed_at": "When it was resolved or accepted.",
    "example_run_ids": "Runs that show it.",
    "before_run_ids": "For a shift, ordinary runs from before it."
}');

-- Whether a run is old history. The margin leaves room for an SDK that is catching up after an outage, and for
-- an agent west of Greenwich that sends its local time as UTC, which would otherwise never page anyone.
create function aether.is_imported(ended_at timestamptz, received_at timestamptz) returns boolean
language plpgsql stable set search_path = '' as $$
begin
    return ended_at < received_at - interval '12 hours';
end $$;

-- Tells webhooks that a shift or a silence has opened or is resolved.
create function aether.announce_alert(a aether.alerts) returns void
language sql set search_path = '' as $$
    select aether.announce(
        a.workflow,
        a.type || case a.state when 'resolved' then '_resolved' else '' end,
        case a.state when 'resolved' then 'Resolved: ' else '' end || a.summary,
        coalesce(a.detected_run_id, a.onset_run_id),
        jsonb_build_object('alert_id', a.id, 'environment', a.environment, 'severity', a.severity)
    )
    where a.type <> 'run' and not a.imported;
$$;

-- Closes an alert whose cause has gone.
create function aether.resolve_alert(p_workflow bigint, p_id bigint) returns void
language plpgsql set search_path = '' as $$
declare
    a aether.alerts;
begin
    update aether.alerts set state = 'resolved', closed_at = now(), snoozed_until = null, changed_by = null
    where workflow = p_workflow and id = p_id and closed_at is null
    returning * into a;
    if found then
        perform aether.announce_alert(a);
    end if;
end $$;

-- One alert, as the public view shows it.
create function aether.api_alert(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    answer jsonb;
begin
    select to_jsonb(shown) into answer from public.aether_alerts as shown
    where tenant_id = args ->> 'tenant_id' and workflow_id = args ->> 'workflow_id' and id = (args -> 'id')::bigint;
    if not found then
        perform aether.refuse(404, format('alert_id: this workflow has no alert %s', args -> 'id'));
    end if;
    return answer;
end $$;

-- Alerts, newest first by the run that raised them, since ids depend on how runs were batched. A filter
-- that is null matches everything.
create function aether.api_alerts(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    size constant integer := (args -> 'limit')::integer + 1;
    previous record;
begin
    select detected_at, detected_position, id into previous from aether.alerts where id = (args ->> 'cursor')::bigint;
    if args ->> 'cursor' is null then
        select 'infinity'::timestamptz as detected_at, 0::bigint as detected_position, 0::bigint as id into previous;
    end if;
    return aether.page(array(
        select aether.api_alert(to_jsonb(newest))
        from (
            select w.tenant_id, w.workflow_id, matching.*
            from aether.workflows as w, lateral (
                select detected_at, detected_position, a.id from aether.alerts as a
                where a.workflow = w.id
                    and (detected_at, detected_position, a.id)
                    < (previous.detected_at, previous.detected_position, previous.id)
                    and type = coalesce(args ->> 'type', type)
                    and environment = coalesce(args ->> 'environment', environment)
                    and coalesce(args ->> 'state', state) in (state, case when closed_at is null then 'live' end)
                order by 1 desc, 2 desc, 3 desc limit size
            ) as matching
            where w.tenant_id = coalesce(args ->> 'tenant_id', w.tenant_id)
                and w.workflow_id = coalesce(args ->> 'workflow_id', w.workflow_id)
            order by detected_at desc, detected_position desc, matching.id desc limit size
        ) as newest
        order by detected_at desc, detected_position desc, id desc
    ), args);
end $$;

-- Moves an alert to the state that an operator asks for. A closed alert stays closed.
create function aether.api_change_alert(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    new_state constant text := args ->> 'state';
    a aether.alerts;
    answer jsonb;
begin
    update aether.alerts set
        state = new_state, changed_by = args ->> 'actor', note = coalesce(args ->> 'note', note),
        snoozed_until = case new_state when 'snoozed' then now() + (args -> 'hours')::float8 * interval '1 hour' end,
        closed_at = case when new_state in ('resolved', 'accepted') then now() end
    where workflow = aether.find_workflow(args) and id = (args -> 'id')::bigint and closed_at is null
    returning * into a;
    answer := aether.api_alert(args);
    if a.id is null then
        if answer ->> 'state' <> new_state then
            perform aether.refuse(409, format('alert_id: alert %s is already %s', args -> 'id', answer ->> 'state'));
        end if;
        return answer;
    end if;

    perform aether.audit(args, 'alert.' || (args ->> 'action'), jsonb_strip_nulls(
        jsonb_build_object('alert_id', a.id, 'note', args -> 'note', 'snoozed_until', a.snoozed_until)
    ));
    if new_state = 'resolved' then
        perform aether.announce_alert(a);
    elsif new_state = 'accepted' and a.type = 'shift' then
        -- The old normal, left pinned, would raise the same alert again.
        perform aether.api_unpin_reference(args || jsonb_build_object('environment', a.environment));
    end if;
    return answer;
end $$;

-- Job: opens alerts whose snooze has ended, and resolves run alerts that no run has joined for a day.
create function aether.age_alerts() returns integer
language plpgsql set search_path = '' as $$
declare
    piece constant integer := 500;
    a aether.alerts;
    done integer := 0;
begin
    for a in
        select * from aether.alerts
        where closed_at is null and coalesce(
            snoozed_until, case type when 'run' then updated_at + interval '1 day' end
        ) <= now()
        limit piece for no key update skip locked
    loop
        done := done + 1;
        if a.state = 'snoozed' then
            update aether.alerts set state = 'open', snoozed_until = null, changed_by = null
            where workflow = a.workflow and id = a.id
            returning * into a;
            perform aether.announce_alert(a);
        else
            perform aether.resolve_alert(a.workflow, a.id);
        end if;
    end loop;
    return (done = piece)::integer;
end $$;

insert into aether.jobs (name, every) values ('age_alerts', '1 minute');

-- Takes runs that are about to be deleted out of alerts: their ids, the summary that a run alert took from
-- its first run, and the input word that a shift took from its examples.
create function aether.forget_alerted_runs(p_workflow bigint, run_ids text[]) returns void
language plpgsql set search_path = '' as $$
declare
    a aether.alerts;
    cause record;
begin
    for a in
        select * from aether.alerts
        where workflow = p_workflow and (
            array[onset_run_id, detected_run_id] && run_ids
            or jsonb_path_query_array(causes, '$[*].first_run_id') ?| run_ids
            or id in (select alert from aether.alert_runs where workflow = p_workflow and run_id = any(run_ids))
        )
        for no key update
    loop
        for cause in
            select (n - 1)::text as index, listed ->> 'summary' as was, case listed ->> 'kind'
                when 'input_mix' then '{"name": null, "first_run_id": null, "summary": "The mix of inputs changed."}'
                else jsonb_build_object('first_run_id', null, 'summary', replace(
                    listed ->> 'summary', ' in ' || aether.named('run', listed ->> 'first_run_id') || '.',
                    ' in a deleted run.'
                ))
            end as mended
            from jsonb_array_elements(a.causes) with ordinality as causes (listed, n)
            where listed ->> 'kind' = 'input_mix' or listed ->> 'first_run_id' = any(run_ids)
        loop
            a.summary := replace(a.summary, cause.was, cause.mended ->> 'summary');
            a.causes := jsonb_set(a.causes, array[cause.index], (a.causes -> cause.index::integer) || cause.mended);
        end loop;
        update aether.alerts set
            causes = a.causes,
            summary = case
                when (onset_run_id = any(run_ids)) is not true or type = 'silence' then a.summary
                when type = 'run' then format('Runs were flagged for %s.', replace(signal_kind, '_', ' '))
                else replace(a.summary, 'Since ' || aether.named('run', onset_run_id) || ',', 'Since a deleted run,')
            end,
            onset_run_id = case when onset_run_id <> all(run_ids) then onset_run_id end,
            detected_run_id = case when detected_run_id <> all(run_ids) then detected_run_id end
        where workflow = p_workflow and id = a.id;
    end loop;
end $$;

-- Generated from schemas/32_run_alerts.sql

-- Alerts on single runs: flagged runs with the same strongest signal share one alert.

-- Adds each flagged run to the live alert for its cause, or opens one. Any run ends a silence.
create function aether.raise_run_alerts(b aether.baselines, run_ids text[]) returns void
language plpgsql set search_path = '' as $$
declare
    examples_kept constant integer := 10;
    severities constant text[] := array['medium', 'high', 'critical'];
    flagged record;
    v_alert bigint;
    v_count bigint;
begin
    for flagged in
        select
            run_id, a.position, least(a.started_at, now()) as started_at, a.severity,
            strongest.signal ->> 'kind' as kind,
            coalesce(strongest.signal ->> 'subject', '') as subject, strongest.signal ->> 'summary' as summary, (
                select aether.is_imported(coalesce(r.finished_at, r.started_at), r.received_at)
                from aether.runs as r where r.workflow = a.workflow and r.run_id = a.run_id
            ) as imported
        from unnest(run_ids) as id, lateral (
            select * from aether.assessments where workflow = b.workflow and run_id = id limit 1
        ) as a, lateral (
            select signal from jsonb_array_elements(a.signals) with ordinality as listed (signal, n)
            order by (signal -> 'score')::float8 desc, n limit 1
        ) as strongest
        where a.severity = any(severities)
        order by a.position
    loop
        update aether.alerts set
            run_count = run_count + 1, updated_at = now(), imported = imported and flagged.imported,
            last_seen_at = greatest(last_seen_at, flagged.started_at),
            severity = severities[
                greatest(array_position(severities, severity), array_position(severities, flagged.severity))
            ]
        where workflow = b.workflow and baseline = b.id and type = 'run' and closed_at is null
            and signal_kind = flagged.kind and signal_subject = flagged.subject
        returning id, run_count into v_alert, v_count;
        if not found then
            insert into aether.alerts (
                workflow, baseline, environment, type, severity, summary, onset_run_id, onset_at, detected_run_id,
                detected_position, detected_at, last_seen_at, run_count, signal_kind, signal_subject, imported
            ) values (
                b.workflow, b.id, b.environment, 'run', flagged.severity, flagged.summary, flagged.run_id,
                flagged.started_at, flagged.run_id, flagged.position, flagged.started_at, flagged.started_at, 1,
                flagged.kind, flagged.subject, flagged.imported
            )
            returning id, run_count into v_alert, v_count;
        end if;

        -- The examples are the latest runs; the first is the alert's onset.
        insert into aether.alert_runs values (b.workflow, v_alert, flagged.run_id, flagged.position, true)
        on conflict do nothing;
        if v_count > examples_kept then
            delete from aether.alert_runs
            where workflow = b.workflow and alert = v_alert and position <= (
                select position from aether.alert_runs where workflow = b.workflow and alert = v_alert
                order by position desc offset examples_kept limit 1
            );
        end if;
    end loop;
    perform aether.note_activity(b, run_ids);
end $$;

-- Generated from schemas/33_traits.sql

-- What shift detection remembers of a stretch of runs, and the tests that it makes on that.
--
-- A trait is something that a run has or lacks: a fact, a mark of its wording, or a measure that reaches
-- a level. Each trait has a string of bits, one for each run, so counting over any window is one operation.

-- The dimensions that count as behaviour, and how each reads given its subject and value. Models, prompts,
-- datasets and inputs are causes instead, and argument values are left out because dates and ids move on
-- every day. Weight brings what matters most to the front of a report; from 2 up, a trait always leads.
-- An echo is dropped when it only repeats a better trait, as an action repeats the tool of the same name.
create table aether.trait_dimensions (
    dimension text primary key,
    weight float8 not null,
    echo boolean not null,
    phrase text not null
);
insert into aether.trait_dimensions values
('tool_failure', 3.1, false, '`%2$s` fails'),
('status', 3, true, 'the status is %2$s'),
('tool', 2.3, false, '`%2$s` is called'),
('decision', 2.2, false, 'the decision `%s` is `%s`'),
('action', 2.1, true, 'the action `%2$s` is chosen'),
('function', 2, true, '`%2$s` is called'),
('loop', 1.6, true, '`%s` is repeated %s times'),
('measure', 1, false, '%2$s'),
('output_schema', 1.4, false, 'the output has `%2$s`'),
('result_shape', 1.35, true, '`%s` returns (%s)'),
('argument_shape', 1.3, true, '`%s` is called with (%s)'),
('tool_transition', 1.2, true, '`%2$s` is called after `%1$s`'),
('action_transition', 1.1, true, '`%2$s` is chosen after `%1$s`'),
('candidate_action', 1, true, '`%2$s` is considered'),
('opening', 0.9, true, 'the answer opens with "%2$s"'),
('ending', 0.8, true, 'the answer ends with "%2$s"'),
('mark', 0.7, true, 'the answer contains "%2$s"');

create type aether.history as (
    positions bigint [], -- of the runs, oldest first
    traits text [] collate "C", -- in the form of a fact; measures have the dimension measure
    levels integer [], -- a measure's value is from 2 ^ (level / 3) up to the next level; otherwise 0
    bits varbit []
);

-- How often a trait showed in the last runs of a history (k1 of n1), and in the runs before them (k0 of n0).
create type aether.contrast as (
    trait text collate "C",
    level integer, -- a measure shows when it is at this level or above
    size integer, -- of the window
    k0 float8,
    n0 float8,
    k1 float8,
    n1 float8,
    shown varbit,
    counted varbit, -- a run that lacks a measure counts neither way
    evidence float8
);

-- The runs at these positions, numbered by their place in the array. A deleted run is left out, and
-- so are a run's facts beyond the first 2,000.
create function aether.runs_at(b aether.baselines, positions bigint[])
returns table (
    n integer, run_id text, started_at timestamptz, workflow_version text, facts text[], measures jsonb
)
language plpgsql stable set search_path = '' as $$
begin
    return query
    select wanted.n::integer, run.*
    from unnest(positions) with ordinality as wanted (position, n), lateral (
        select
            r.run_id::text collate "default", r.started_at, r.workflow_version, r.facts[:2000] collate "default",
            r.measures || jsonb_strip_nulls(jsonb_build_object(
                'steps', r.step_count, 'latency_ms', r.latency_ms, 'input_tokens', r.input_tokens,
                'output_tokens', r.output_tokens, 'cost_usd', r.cost_usd
            ))
        from aether.runs as r
        where r.workflow = b.workflow and r.run_id = (
            select a.run_id from aether.assessments as a
            where a.baseline = b.id and a.position = wanted.position
        )
        limit 1
    ) as run;
end $$;

-- Reads runs into a history.
create function aether.history_of(b aether.baselines, positions bigint[]) returns aether.history
language plpgsql stable set search_path = '' as $$
declare
    h aether.history;
begin
    with sampled as materialized (
        select
            positions[n] as position, facts, measures,
            set_bit(repeat('0', (count(*) over ())::integer)::varbit, (row_number() over ())::integer - 1, 1) as own_bit
        from aether.runs_at(b, positions)
    ),
    borne as (
        select unnest(facts) as trait, 0 as level, own_bit from sampled
        union all
        select
            case
                when strpos(key, e'\t') = 0 then e'measure\t\t' || key
                -- An answer may open with a name, and a history outlasts the deletion of its runs.
                when key like e'opening\t%' then e'opening\t\t' || left(md5(key), 8)
                else key
            end,
            case
                when strpos(key, e'\t') > 0 then 0
                when value::float8 > 0 then floor(3 * ln(value::float8) / ln(2::float8) + 1e-9)::integer
                else -9999
            end,
            own_bit
        from sampled, jsonb_each(measures)
    )
    select array(select position from sampled), array_agg(trait), array_agg(level), array_agg(bits) into h
    from (
        select trait, level, bit_or(own_bit)::varbit as bits from borne group by trait, level offset 0
    ) as by_trait
    where split_part(trait, e'\t', 1) in (select dimension from aether.trait_dimensions);
    return h;
end $$;

-- How many runs a history holds.
create function aether.size_of(h aether.history) returns integer
language plpgsql immutable set search_path = '' as $$
begin
    return coalesce(cardinality(h.positions), 0);
end $$;

-- Lays two histories end to end and keeps the last runs of that, after dropping some from its end.
-- Beyond 2,000 traits the rarest are forgotten.
create function aether.splice(older aether.history, newer aether.history, keep integer, dropped integer default 0)
returns aether.history
language plpgsql immutable set search_path = '' as $$
declare
    never_older constant varbit := repeat('0', aether.size_of(older))::varbit;
    never_newer constant varbit := repeat('0', aether.size_of(newer))::varbit;
    last_kept constant integer := length(never_older || never_newer) - dropped;
    first_kept constant integer := greatest(1, last_kept - keep + 1);
    most_traits constant integer := 2000;
    h aether.history;
begin
    select (older.positions || newer.positions)[first_kept:last_kept],
        array_agg(trait), array_agg(level), array_agg(bits)
    into h
    from (
        select trait, level, substring(
            coalesce(o.bits, never_older) || coalesce(n.bits, never_newer)
            from first_kept for last_kept - first_kept + 1
        )::varbit as bits
        from unnest(older.traits, older.levels, older.bits) as o (trait, level, bits)
        full join unnest(newer.traits, newer.levels, newer.bits) as n (trait, level, bits) using (trait, level)
        offset 0
    ) as joined
    where bit_count(bits) > 0;
    if cardinality(h.levels) > most_traits then
        select h.positions, array_agg(trait), array_agg(level), array_agg(bits) into h
        from (
            select * from unnest(h.traits, h.levels, h.bits) as stored (trait, level, bits)
            order by bit_count(bits) desc, trait, level limit most_traits
        ) as commonest;
    end if;
    return h;
end $$;

-- The traits whose rate in one of these windows differs from their rate before it: by a G-test above the
-- bar, by at least five points, and by at least four runs.
create function aether.moved_traits(h aether.history, sizes integer[], bar float8) returns setof aether.contrast
language plpgsql immutable set search_path = '' as $$
declare
    total constant integer := aether.size_of(h);
    everyone constant varbit := repeat('1', total)::varbit;
begin
    return query
    with stored as (
        select *, trait like e'measure\t%' as is_measure
        from unnest(h.traits, h.levels, h.bits) as stored (trait, level, bits)
        where bit_count(bits) >= 4 or trait like e'measure\t%'
    ),
    indicators as (
        select trait, level, bits as shown, everyone as counted from stored where not is_measure
        union all
        select
            trait, level, bit_or(bits) over (partition by trait order by level desc)::varbit,
            bit_or(bits) over (partition by trait)::varbit
        from stored where is_measure
    ),
    varied as (
        select *, bit_count(shown)::float8 as k, bit_count(counted)::float8 as n from indicators
        where bit_count(shown) between 4 and bit_count(counted) - 4 offset 0
    ),
    windows as (
        select
            varied.*, size, bit_count(substring(shown from total - size + 1))::float8 as k1,
            case when n = total then size else bit_count(substring(counted from total - size + 1)) end::float8 as n1
        from varied, unnest(sizes) as size offset 0
    ),
    -- G is at most 2 ln 2 times Pearson's statistic, which is cheaper and rules out nearly everything.
    screened as (
        select trait, level, size, k - k1 as k0, n - n1 as n0, k1, n1, shown, counted from windows
        where 1.39::float8 * n * (k1 * n - k * n1) * (k1 * n - k * n1) > bar * k * (n - k) * n1 * (n - n1)
            and abs(k1 * n - k * n1) >= (n - n1) * greatest(4, 0.05::float8 * n1)
        offset 0
    )
    select screened.*, g from screened, aether.g_statistic(k0, n0, k1, n1) as g where g >= bar;
end $$;

-- The moved traits that still pass the bar once the workflow's own unsteadiness is allowed for, each in
-- its best window. Evidence is divided by the trait's burstiness or dispersion before the window; and where
-- the workflow's traits generally come in bursts, a change must involve more runs than a burst does.
create function aether.significant_traits(h aether.history, sizes integer[], bar float8)
returns setof aether.contrast
language plpgsql immutable set search_path = '' as $$
declare
    total constant integer := aether.size_of(h);
    moved constant aether.contrast[] := array(
        select m from aether.moved_traits(h, sizes, bar) as m order by evidence desc, trait, level, size limit 200
    );
begin
    if cardinality(moved) = 0 then
        return;
    end if;
    return query
    with steady as materialized (
        select trait, level, size, k0, n0, k1, n1, shown, counted, evidence / greatest(
            -- Gaps in a measure would make it look bursty.
            case when n0 = total - size then aether.burstiness(substring(shown for total - size)) end,
            aether.dispersion(substring(shown for total - size), substring(counted for total - size))
        ) as evidence
        from unnest(moved)
    ),
    bursts as materialized (
        select size, (
            select percentile_disc(0.75) within group (order by aether.burstiness(earlier))
            from unnest(h.traits, h.bits) as stored (trait, bits), substring(bits for total - size) as earlier
            where bit_count(earlier) between 0.1 * (total - size) and 0.9 * (total - size)
                and split_part(trait, e'\t', 1) not in ('measure', 'opening', 'ending', 'mark')
        ) as runs
        from steady where evidence >= bar group by size
    )
    select distinct on (trait) steady.* from steady inner join bursts using (size)
    where evidence >= bar and abs(k1 - n1 * k0 / n0) >= least(3 * coalesce(bursts.runs, 1), 60)
    order by trait, evidence desc, level, size;
end $$;

-- A trait's G-test with the window moved to this many runs.
create function aether.g_at(c aether.contrast, size integer) returns float8
language plpgsql immutable strict set search_path = '' as $$
declare
    k constant integer := bit_count(substring(c.shown from length(c.shown) - size + 1));
    n constant integer := bit_count(substring(c.counted from length(c.counted) - size + 1));
begin
    return aether.g_statistic(c.k0 + c.k1 - k, c.n0 + c.n1 - n, k, n);
end $$;

-- The number of runs since a change: the split at which these traits, together, differ most.
create function aether.runs_since_onset(moved aether.contrast[]) returns integer
language sql immutable set search_path = '' as $$
    select since from unnest(moved[:5]) as m, generate_series(4, least(160, length(m.shown) - 15)) as since
    group by since order by round(sum(aether.g_at(m, since))::numeric, 6) desc, since limit 1;
$$;

-- Generated from schemas/34_shift_reports.sql

-- Putting a shift into words: what moved, and what else changed when it began.

-- A measure before and after: its medians, or its means when the medians hide the change. No row when the
-- change is too small to matter, or when runs only became faster.
create function aether.material_change(name text, earlier float8[], later float8[], rose boolean)
returns table (before_value float8, after_value float8)
language sql immutable set search_path = '' as $$
    select was, now
    from (select percentile_cont(0.5) within group (order by x) as median, avg(x) from unnest(earlier) as x) as b,
        (select percentile_cont(0.5) within group (order by x) as median, avg(x) from unnest(later) as x) as a,
        lateral (values (1, b.median, a.median), (2, b.avg, a.avg)) as figures (rank, was, now)
    where case
        when name = 'latency_ms' then rose and now > 1.5 * was and now > was + 100
        when rose then now > 1.25 * was
        else was > 1.25 * now
    end
    order by rank limit 1;
$$;

-- A number with three significant digits.
create function aether.figure(x float8) returns text
language sql immutable set search_path = '' as $$
    select trim_scale(round(x::numeric, greatest(0, 2 - floor(log(greatest(abs(x), 1e-9)))::integer)))::text;
$$;

-- A share of runs before and after, in words.
create function aether.rate_phrase(k0 float8, n0 float8, k1 float8, n1 float8) returns text
language sql immutable set search_path = '' as $$
    select format('in %s%% of runs (was %s%%)', round(100 * k1 / n1), round(100 * k0 / n0));
$$;

-- What changed around the agent between the runs just before a window and the window: for each kind of
-- cause, the value that says most. A value that arrives says more than one that goes, and a change of
-- configuration more than one of inputs. There are many input words, so they face a higher bar.
-- A model or prompt that serves one branch is used as often as that branch is taken, which is an effect. So a
-- known value counts only if it took the place of another version, or has gone altogether.
create function aether.causes_of(b aether.baselines, positions bigint[], size integer, looking_back integer)
returns jsonb
language sql stable set search_path = '' as $$
    with sampled as materialized (
        select *, n > cardinality(positions) - size as later, n > cardinality(positions) - size - looking_back as near
        from aether.runs_at(b, positions)
    ),
    context as (
        select n, run_id, later, near, kind, subject, name from sampled, lateral (
            select part[1], part[2], aether.named(part[2], part[3])
            from (select unnest(facts) as fact) as every_fact, string_to_array(fact, e'\t') as part
            where split_part(fact, e'\t', 1) in ('model', 'prompt', 'dataset', 'dataset_schema', 'input_schema')
            union all
            select 'workflow_version', '', workflow_version where workflow_version is not null
            union all
            select distinct 'input', '', string_to_table(substring(key from 8), ' ')
            from jsonb_object_keys(measures) as key where key like e'input\t%'
        ) as recorded (kind, subject, name)
    ),
    counted as (
        select
            case when kind like 'input%' then 'input_mix' else replace(kind, '_schema', '') end as kind,
            kind as source, subject, name,
            count(*) filter (where near and not later)::float8 as k0, count(*) filter (where later)::float8 as k1,
            (select count(*)::float8 from sampled where near and not later) as n0,
            (select count(*)::float8 from sampled where later) as n1,
            -- New, if the runs that lack it reach back well before the window.
            case when min(n) > greatest(10, cardinality(positions) - size - looking_back / 2) then min(n) end as first_n
        from context group by context.kind, subject, name having count(*) >= 3
    ),
    rivalled as (
        select *, sum(greatest(k0 / nullif(n0, 0) - k1 / nullif(n1, 0), 0)) over (partition by source, subject) as freed
        from counted
    ),
    best as (
        select distinct on (kind) rivalled.*, g, (select run_id from sampled where n = first_n) as first_run_id
        from rivalled, aether.g_statistic(k0, n0, k1, n1) as g
        where g >= case source when 'input' then 20 else 10 end and (
            kind = 'input_mix' or k0 = 0 or k1 = 0 or first_n is not null
            or k1 / nullif(n1, 0) - k0 / nullif(n0, 0) between 0 and 2 * freed
        )
        order by kind, k1 * n0 > k0 * n1 desc, g desc, length(name) desc, name collate "C"
    )
    select coalesce(jsonb_agg(jsonb_build_object(
        'kind', kind, 'name', name, 'before', k0 / n0, 'after', k1 / n1, 'first_run_id', first_run_id,
        'summary', case
            when source = 'input' then format('Inputs changed: "%s" is %s.', name, rates)
            when source = 'input_schema' then format('Inputs changed: `%s` is %s.', name, rates)
            when first_run_id is not null
                then format('%s %s first appeared in %s.', noun, name, aether.named('run', first_run_id))
            else format('%s %s is used %s.', noun, name, rates)
        end
    ) order by kind = 'input_mix', g desc, array_position('{model,prompt,dataset}', kind)), '[]')
    from best, aether.rate_phrase(k0, n0, k1, n1) as rates,
        concat(upper(left(source, 1)), replace(substring(source from 2), '_', ' ')) as noun;
$$;

-- Whether a different mix of inputs accounts for these changes, each input being handled as before. Runs are
-- grouped by their input where it repeats, and otherwise by the input word or field that moved most. A change
-- is the agent's own when most of it, and three quarters of the bar, is left after each group is given its
-- earlier rate. Null when neither the agent nor the inputs can be blamed yet.
create function aether.follows_inputs(
    b aether.baselines, positions bigint[], moved aether.contrast[], marker text, bar float8
) returns boolean
language sql stable set search_path = '' as $$
    with inputs as (
        select n, facts, (select key from jsonb_object_keys(measures) as key where key like e'input\t%') as gist
        from aether.runs_at(b, positions)
    ),
    grouped as materialized (
        select n, case
            when count(gist) over (partition by gist) > 1 then gist
            when marker = any(string_to_array(substring(gist from 8), ' ')) then 'marked'
            when e'input_schema\t\t' || marker = any(facts) then 'marked'
        end as input_group
        from inputs
    ),
    by_group as (
        select
            m.trait, m.k0, m.n0, m.k1, m.n1, count(*) filter (where later) as runs, coalesce(
                avg(get_bit(m.shown, n - 1)) filter (where not later), avg(get_bit(m.shown, n - 1))
            ) as usual_rate
        from unnest(moved) as m, grouped, lateral (select n > cardinality(positions) - m.size) as half (later)
        where get_bit(m.counted, n - 1) = 1
        group by m.trait, m.k0, m.n0, m.k1, m.n1, input_group
    ),
    adjusted as (
        select k0, n0, k1, n1, (sum(runs * usual_rate) / nullif(sum(runs), 0))::float8 as expected
        from by_group group by trait, k0, n0, k1, n1
    )
    select case
        when bool_or(explained < 0.5 and aether.g_statistic(expected * n0, n0, k1, n1) >= 0.75 * bar) then false
        when avg(explained) >= 0.5 then true
    end
    from adjusted, lateral (select (expected - k0 / n0) / (k1 / n1 - k0 / n0)) as share (explained);
$$;

create type aether.shift_report as (
    size integer,
    by_inputs boolean, -- the mix of inputs accounts for it; null while that is unclear
    severity text,
    finding text,
    changes jsonb,
    causes jsonb,
    leading_change aether.contrast
);

-- Describes how the last runs of a history differ from the rest. Null when nothing material moved.
create function aether.report_shift(
    b aether.baselines, h aether.history, p_size integer, bar float8, abrupt boolean
) returns aether.shift_report
language plpgsql stable set search_path = '' as $$
declare
    total constant integer := aether.size_of(h);
    measure_names constant jsonb := '{
        "steps": "number of steps", "model_turns": "number of model turns", "tool_calls": "number of tool calls",
        "repeated_calls": "number of repeated calls", "failed_steps": "number of failed steps",
        "calls_per_turn": "number of calls per turn", "turns_with_text": "share of tool turns with text",
        "answer_lines": "number of lines in the answer", "latency_ms": "latency in ms", "cost_usd": "cost in USD",
        "input_tokens": "number of input tokens", "output_tokens": "number of output tokens"
    }'::jsonb;
    report aether.shift_report;
    moved aether.contrast[];
    clauses text[];
    input_cause jsonb;
    more_failures boolean;
    earlier_runs_kept boolean;
begin
    with sampled as materialized (select n, measures from aether.runs_at(b, h.positions)),
    material as materialized (
        select
            c, part[1] as dimension, part[2] as subject, part[3] as value, rose, amounts.*, echo,
            case
                when part[1] = 'measure' then coalesce(measure_names ->> part[3], replace(part[3], '_', ' '))
                when part[1] = 'opening' then format(phrase, '', coalesce((
                    select substring(key from 10) from sampled, jsonb_object_keys(measures) as key
                    where key like e'opening\t%' and left(md5(key), 8) = part[3] limit 1
                ), '(words from deleted runs)'))
                else format(phrase, part[2], part[3])
            end as label,
            row_number() over (
                order by weight >= 2 desc, round((weight * c.evidence)::numeric, 6) desc, rose desc, c.trait
            ) as rank
        from aether.significant_traits(h, array[p_size], bar) as c
        cross join string_to_array(c.trait, e'\t') as part
        cross join lateral (select c.k1 * c.n0 > c.k0 * c.n1) as direction (rose)
        inner join aether.trait_dimensions on dimension = part[1]
        left join lateral (
            select change.* from (
                select
                    array_agg((measures -> part[3])::float8) filter (where n <= total - p_size) as earlier,
                    array_agg((measures -> part[3])::float8) filter (where n > total - p_size) as later
                from sampled where part[1] = 'measure'
            ) as measured, aether.material_change(part[3], earlier, later, rose) as change
        ) as amounts on true
        where part[1] <> 'measure' or amounts.after_value is not null
    ),
    listed as (
        select *, first_value(dimension) over (order by rank) as leading_dimension from material as this
        where not (echo and exists (
            select from material as better
            where better.rank < this.rank and better.dimension <> 'measure'
                and (better.c).shown in ((this.c).shown, ~(this.c).shown)
        ))
        order by rank limit 8
    )
    select
        array_agg(c order by rank),
        array_agg(case dimension
            when 'measure' then format(
                'the typical %s is %s (was %s)', label, aether.figure(after_value), aether.figure(before_value)
            )
            else label || ' ' || aether.rate_phrase((c).k0, (c).n0, (c).k1, (c).n1)
        end order by rank) filter (where rank = 1 or dimension <> leading_dimension),
        bool_or(rose
            and (dimension = 'tool_failure' or (c).trait in (e'status\t\tfailed', e'measure\t\tfailed_steps'))),
        jsonb_agg(jsonb_build_object(
            'dimension', dimension, 'subject', subject, 'value', value, 'level', (c).level,
            'label', label || case
                when dimension = 'measure' then ' at least ' || aether.figure(2 ^ ((c).level / 3::float8)) else ''
            end,
            'before', (c).k0 / (c).n0, 'after', (c).k1 / (c).n1, 'before_runs', (c).n0, 'after_runs', (c).n1,
            'before_value', before_value, 'after_value', after_value,
            'p_value', 2 * aether.normal_tail(sqrt((c).evidence))
        ) order by rank),
        (select count(*) >= 10 from sampled where n <= total - p_size)
    into moved, clauses, more_failures, report.changes, earlier_runs_kept
    from listed;
    if moved is null then
        return null;
    end if;

    -- What changed long before an abrupt onset did not cause it.
    report.causes := aether.causes_of(b, h.positions, p_size, case when abrupt then 60 else total end);
    if more_failures then
        -- A run that fails early never reaches its later models and prompts.
        report.causes := jsonb_path_query_array(report.causes, '$[*] ? (@.kind == "input_mix" || @.after > 0)');
    end if;
    input_cause := jsonb_path_query_first(report.causes, '$[*] ? (@.kind == "input_mix")');
    report.by_inputs := earlier_runs_kept
        and not report.causes @? '$[*] ? (@.kind != "input_mix" && @.first_run_id != null)'
        and aether.follows_inputs(b, h.positions, moved, input_cause ->> 'name', bar);
    if report.by_inputs then
        report.causes := coalesce(
            input_cause,
            '{"kind": "input_mix", "name": null, "before": null, "after": null, "first_run_id": null,
              "summary": "The mix of inputs changed."}'
        ) || jsonb_path_query_array(report.causes, '$[*] ? (@.kind != "input_mix")');
    end if;
    report.size := p_size;
    report.leading_change := moved[1];
    report.severity := case when more_failures then 'high' when report.by_inputs then 'low' else 'medium' end;
    report.finding := array_to_string(clauses[:2], ', and ') || '. ' || coalesce(
        report.causes #>> '{0,summary}',
        case
            when earlier_runs_kept
            then 'Nothing recorded changed with it: no model, prompt, dataset, workflow version or mix of inputs.'
            else 'The earlier runs have been deleted, so the cause is unknown.'
        end
    );
    return report;
end $$;

-- Generated from schemas/35_shifts.sql

-- The life of a shift: deciding that it deserves an alert, and that it is over.

-- The strongest sign that behaviour is back to what it was before a shift. In a window since its detection,
-- its surest change, or its first if that has moved again, must be nearer the old rate than the new one,
-- and not clearly apart from the old. Evidence is the G-test against the new rate; none is needed after
-- 160 such runs, or when that very trait has moved again.
create function aether.sign_of_return(
    a aether.alerts, h aether.history, moved aether.contrast[], out size integer, out evidence float8
)
language plpgsql immutable set search_path = '' as $$
declare
    total constant integer := aether.size_of(h);
    since constant integer := (select count(*) from unnest(h.positions) as p where p > a.detected_position);
    nobody constant varbit := repeat('0', total)::varbit;
    c record;
    shown varbit;
    counted varbit;
begin
    select parts.*, concat_ws(e'\t', dimension, subject, value) as trait into c
    from jsonb_array_elements(a.changes) with ordinality as listed (change, n), jsonb_to_record(change) as parts (
        dimension text, subject text, value text, level integer, before float8, after float8, before_runs float8,
        after_runs float8, p_value float8
    )
    order by n = 1 and concat_ws(e'\t', dimension, subject, value) in (select trait from unnest(moved)) desc, p_value, n
    limit 1;
    select
        coalesce(bit_or(bits) filter (where level >= c.level), nobody),
        case c.dimension when 'measure' then coalesce(bit_or(bits), nobody) else ~nobody end
    into shown, counted
    from unnest(h.traits, h.levels, h.bits) as stored (trait, level, bits)
    where trait = c.trait;

    select runs, case
        when runs = 160 or runs >= 10 and c.trait in (select trait from unnest(moved)) then 'infinity'
        else aether.g_statistic(c.after * c.after_runs, c.after_runs, k, n)
    end
    into size, evidence
    from unnest(array[5, 10, 20, 40, 80, 160]) as runs,
        bit_count(substring(shown from total - runs + 1)) as k, bit_count(substring(counted from total - runs + 1)) as n
    where runs <= since and abs(k - n * c.before) < abs(k - n * c.after)
        and aether.g_statistic(c.before * c.before_runs, c.before_runs, k, n) < 10
    order by 2 desc, 1 limit 1;
end $$;

-- Writes a report into a shift's alert, with runs that show its leading change and earlier ones that do not.
create function aether.record_report(b aether.baselines, p_alert bigint, h aether.history, report aether.shift_report)
returns aether.alerts
language sql set search_path = '' as $$
    delete from aether.alert_runs where workflow = b.workflow and alert = p_alert;
    with telling as (
        select p, later, row_number() over (partition by later order by n desc) as recency
        from unnest(h.positions) with ordinality as runs (p, n), unnest(array[report.leading_change]) as c,
            lateral (select n > cardinality(h.positions) - report.size) as half (later)
        where get_bit(c.counted, n::integer - 1) = 1
            and (get_bit(c.shown, n::integer - 1) = 1) = (later = (c.k1 * c.n0 > c.k0 * c.n1))
    )
    insert into aether.alert_runs
    select b.workflow, p_alert, run_id, p, later from telling, aether.runs_at(b, array[p])
    where recency <= case when later then 5 else 3 end;
    update aether.alerts set
        severity = report.severity, changes = report.changes, causes = report.causes, summary = case compared_with
            when 'preceding' then format('Since %s, ', coalesce(aether.named('run', onset_run_id), 'a deleted run'))
            when 'pinned' then 'Compared with the pinned reference period, '
            else 'Compared with the reference period, '
        end || report.finding
    where workflow = b.workflow and id = p_alert
    returning alerts;
$$;

-- Opens and announces the alert for a shift that was found at this position. Whether it is old history is
-- settled by most of its last five runs, so that one wrong clock cannot keep it from webhooks.
create function aether.open_shift(
    b aether.baselines, h aether.history, report aether.shift_report, p_compared_with text, p_position bigint,
    p_at timestamptz
) returns bigint
language plpgsql set search_path = '' as $$
declare
    later constant bigint[] := h.positions[aether.size_of(h) - report.size + 1:];
    v_alert bigint;
begin
    insert into aether.alerts (
        workflow, baseline, environment, type, severity, summary, compared_with, onset_run_id, onset_position, onset_at,
        detected_run_id, detected_position, detected_at, last_seen_at, run_count, imported
    )
    select
        b.workflow, b.id, b.environment, 'shift', report.severity, report.finding, p_compared_with, onset.run_id,
        later[onset.n], least(onset.started_at, now()), detected.run_id, p_position, p_at, p_at,
        p_position - later[onset.n] + 1, (
            select mode() within group (order by (
                select aether.is_imported(coalesce(r.finished_at, r.started_at), r.received_at)
                from aether.runs as r where r.workflow = b.workflow and r.run_id = newest.run_id
            ))
            from aether.runs_at(b, later[cardinality(later) - 4:]) as newest
        )
    from (select * from aether.runs_at(b, later) order by n limit 1) as onset,
        aether.runs_at(b, array[p_position]) as detected
    returning id into v_alert;
    perform aether.announce_alert(aether.record_report(b, v_alert, h, report));
    return v_alert;
end $$;

-- Whether a change that only follows the inputs is news. It must have lasted 40 runs and be going on still,
-- after 90 runs of a steady mix; and one such alert a week is enough.
create function aether.is_new_mix(b aether.baselines, h aether.history, report aether.shift_report, at timestamptz)
returns boolean
language sql stable set search_path = '' as $$
    select report.size >= 40 and aether.size_of(h) - report.size >= 90
        and abs(k - n * c.k1 / c.n1) < abs(k - n * c.k0 / c.n0)
        and not exists (
            select from unnest(h.traits, h.bits) as stored (trait, bits),
                substring(bits for length(bits) - report.size) as earlier
            where split_part(trait, e'\t', 1) in ('tool', 'action', 'decision')
                and aether.dispersion(earlier, earlier | ~earlier) > 1
        )
        and not (report.severity = 'low' and exists (
            select from aether.alerts
            where workflow = b.workflow and baseline = b.id and type = 'shift' and severity = 'low'
                and detected_at > at - interval '7 days'
        ))
    from unnest(array[report.leading_change]) as c,
        bit_count(substring(c.shown from length(c.shown) - 9)) as k,
        bit_count(substring(c.counted from length(c.counted) - 9)) as n;
$$;

-- Moves a report's onset to the run in which its likeliest cause first appeared, if that run is within the
-- 99% confidence region of the estimated onset.
create function aether.align_with_cause(b aether.baselines, h aether.history, report aether.shift_report, bar float8)
returns aether.shift_report
language plpgsql stable set search_path = '' as $$
declare
    c constant aether.contrast := report.leading_change;
    since constant integer := aether.size_of(h) + 1 - array_position(h.positions, (
        select position from aether.assessments
        where workflow = b.workflow and run_id = report.causes #>> '{0,first_run_id}'
    ));
    aligned aether.shift_report;
begin
    if since <> c.size and aether.g_at(c, since) >= aether.g_at(c, c.size) - 10.6 then
        aligned := aether.report_shift(b, h, since, bar, true);
    end if;
    return case when aligned.size is null then report else aligned end;
end $$;

-- Reports the strongest of these moved traits that are worth an alert, or gives null. Traits that moved over
-- different windows are tried apart, so that a harmless change cannot hide another.
create function aether.confirm_shift(
    b aether.baselines, h aether.history, moved aether.contrast[], bar float8, abrupt boolean, at timestamptz
) returns aether.shift_report
language plpgsql stable set search_path = '' as $$
declare
    together aether.contrast[];
    report aether.shift_report;
begin
    for together in
        select array_agg(m order by evidence desc, trait) from unnest(moved) as m
        group by size order by max(evidence) desc, size
    loop
        report := aether.report_shift(
            b, h, case when abrupt then aether.runs_since_onset(together) else (together[1]).size end, bar, abrupt
        );
        continue when report.size is null or report.by_inputs is null;
        if not report.by_inputs or aether.is_new_mix(b, h, report, at) then
            return case when abrupt then aether.align_with_cause(b, h, report, bar) else report end;
        end if;
    end loop;
    return null;
end $$;

-- Whether a report only shows an alert going further: its cause spreading, as in a staged rollout, or its
-- changes growing slowly and for no new reason. More failures are always news.
create function aether.continues(report aether.shift_report, a aether.alerts) returns boolean
language sql immutable set search_path = '' as $$
    with directions as (
        select is_new, n, c ->> 'dimension' as dimension, c ->> 'subject' as subject, c ->> 'value' as value,
            c -> 'after' > c -> 'before' as rose
        from (values (true, report.changes), (false, a.changes)) as lists (is_new, changes),
            jsonb_array_elements(changes) with ordinality as listed (c, n)
    )
    select report.severity <> 'high' and case
        when report.causes @? '$[*] ? (@.kind != "input_mix")' then not exists (
            select c -> 'kind', c -> 'name', c -> 'after' > c -> 'before' from jsonb_array_elements(report.causes) as c
            except
            select c -> 'kind', c -> 'name', c -> 'after' > c -> 'before' from jsonb_array_elements(a.causes) as c
        )
        else report.size >= 30 and not exists (
            select dimension, subject, value, rose from directions where is_new and n <= 2
            except
            select dimension, subject, value, rose from directions where not is_new
        )
    end;
$$;

-- Generated from schemas/36_watches.sql

-- Watching a baseline for shifts. docs/drift.md explains the method.

-- Looks fall on positions that follow from earlier runs alone, so batching cannot change an alert.
create table aether.watches (
    workflow bigint not null,
    baseline bigint not null,
    looked_to bigint not null default 0, -- the position of the last look
    looked_at timestamptz, -- when the run there started
    block integer not null default 5, -- runs sampled for the next look
    stride integer not null default 1, -- one run in this many is sampled
    caution float8 not null default 0, -- added to the bar in a busy workflow
    sampled bigint not null default 0,
    latest_alert bigint,
    recent aether.history, -- since the last shift
    earlier aether.history, -- before latest_alert, to go back to when that is resolved
    reference aether.history, -- the first runs since the last shift
    primary key (workflow, baseline)
);
alter table aether.watches
alter column recent set compression lz4, alter column earlier set compression lz4,
alter column reference set compression lz4;

-- Resolves the shifts that behaviour has come back from, and notes those that an operator has closed. When
-- a change is suspected, a weak sign of return is enough. It gives the history to go on with while behaviour
-- is returning, so that the return is not taken for a new shift, and otherwise null.
create function aether.settle_shifts(
    b aether.baselines, h aether.history, moved aether.contrast[], here bigint, at timestamptz
) returns aether.history
language plpgsql set search_path = '' as $$
declare
    latest constant bigint := (select latest_alert from aether.watches where workflow = b.workflow and baseline = b.id);
    suspected constant boolean := cardinality(moved) > 0;
    settled aether.history;
    a aether.alerts;
    back record;
begin
    for a in
        select * from aether.alerts where workflow = b.workflow and id = any(latest || array(
            select id from aether.alerts
            where workflow = b.workflow and baseline = b.id and type = 'shift' and closed_at is null
            order by id desc limit 10
        ))
        order by id desc
    loop
        if a.closed_at is null then
            back := aether.sign_of_return(a, h, moved);
            if suspected and back.evidence >= 6 and settled.positions is null then
                settled := h;
            end if;
            update aether.alerts set run_count = here - onset_position + 1, last_seen_at = at
            where workflow = b.workflow and id = a.id and (back.evidence >= 6) is not true;
            continue when (back.size >= 10 and back.evidence >= case when suspected then 6 else 16 end) is not true;
            perform aether.resolve_alert(b.workflow, a.id);
        end if;

        -- What is remembered from before the latest shift is normal again, unless that shift was accepted
        -- or an older one ended since.
        if a.state <> 'accepted' then
            settled := coalesce(
                (select earlier from aether.watches
                    where workflow = b.workflow and baseline = b.id and latest_alert = a.id),
                aether.splice(h, null, 0)
            );
        end if;
        update aether.watches
        set latest_alert = null, earlier = null, reference = case a.state when 'accepted' then reference end
        where workflow = b.workflow and baseline = b.id;
    end loop;
    return settled;
end $$;

-- Describes the latest shift afresh, since its rates and causes become clearer with more runs.
create function aether.revise_latest_shift(b aether.baselines, since aether.history, bar float8) returns void
language plpgsql set search_path = '' as $$
declare
    v_alert bigint;
    abrupt boolean;
    h aether.history;
    report aether.shift_report;
begin
    select id, compared_with = 'preceding' into v_alert, abrupt
    from aether.watches as w inner join aether.alerts as a using (workflow, baseline)
    where workflow = b.workflow and baseline = b.id and id = latest_alert;
    if found then
        select (earlier).* into h from aether.watches where workflow = b.workflow and baseline = b.id;
        h := aether.splice(h, since, 480);
        report := aether.report_shift(b, h, aether.size_of(since), bar, abrupt);
        if report.size is not null then
            perform aether.record_report(b, v_alert, h, report);
        end if;
    end if;
end $$;

-- Alerts on the shift that these moved traits show, if they do. It gives the runs since the onset, which
-- become the history that later runs are compared with, so that a second shift is seen on its own.
create function aether.raise_shift(
    b aether.baselines, h aether.history, moved aether.contrast[], bar float8, compared_with text, here bigint,
    at timestamptz
) returns aether.history
language plpgsql set search_path = '' as $$
declare
    report constant aether.shift_report := aether.confirm_shift(b, h, moved, bar, compared_with = 'preceding', at);
    since aether.history;
    latest aether.alerts;
begin
    if report.size is null then
        return null;
    end if;
    since := aether.splice(h, null, report.size);
    select a.* into latest from aether.watches as w inner join aether.alerts as a using (workflow, baseline)
    where workflow = b.workflow and baseline = b.id and id = latest_alert;
    if found and aether.continues(report, latest) then
        perform aether.revise_latest_shift(b, since, bar);
        update aether.watches set reference = null where workflow = b.workflow and baseline = b.id;
    else
        latest.id := aether.open_shift(b, h, report, compared_with, here, at);
        update aether.watches
        set latest_alert = latest.id, earlier = aether.splice(h, null, 320, report.size), reference = null
        where workflow = b.workflow and baseline = b.id;
    end if;
    return since;
end $$;

-- Compares the latest runs with a period that does not move, which a slow drift cannot carry along. That is
-- the pinned period, or the first 160 runs since the last shift. A live shift already says that behaviour
-- has left the pinned period.
create function aether.check_reference(
    b aether.baselines, latest aether.history, bar float8, here bigint, at timestamptz
) returns aether.history
language plpgsql set search_path = '' as $$
declare
    period constant integer := 160;
    compared_with text := 'pinned';
    h aether.history;
    size integer;
begin
    update aether.watches set reference = aether.splice(latest, null, period, aether.size_of(latest) - period)
    where workflow = b.workflow and baseline = b.id
        and (reference).positions is null and aether.size_of(latest) >= period;
    select (history).* into h from aether.pinned_references
    where workflow = b.workflow and baseline = b.id and not exists (
        select from aether.alerts
        where workflow = b.workflow and baseline = b.id and type = 'shift' and closed_at is null
    );
    if not found then
        compared_with := 'reference';
        select (reference).* into h from aether.watches where workflow = b.workflow and baseline = b.id;
    end if;
    select least(period, count(*)) into size from unnest(latest.positions) as p
    where p > h.positions[cardinality(h.positions)];
    if size < (case compared_with when 'pinned' then 40 else period end) then
        return null;
    end if;
    h := aether.splice(h, aether.splice(latest, null, size), 480);
    return aether.raise_shift(
        b, h, array(select m from aether.significant_traits(h, array[size], bar) as m), bar, compared_with, here, at
    );
end $$;

-- Takes newly assessed runs into the baseline's history, and looks for a shift after every few of them.
create function aether.detect_shifts(b aether.baselines, run_ids text[]) returns void
language plpgsql set search_path = '' set plan_cache_mode = force_generic_plan set enable_seqscan = off as $$
declare
    newest constant bigint := b.assessed_runs + cardinality(run_ids);
    w record;
    positions bigint[];
    h aether.history;
    replacement aether.history;
    bar float8;
    moved aether.contrast[];
    at timestamptz;
    seconds_apart float8;
begin
    select looked_to, looked_at, block, stride, caution, sampled into w
    from aether.watches where workflow = b.workflow and baseline = b.id;
    if not found then
        insert into aether.watches (workflow, baseline, looked_to) values (b.workflow, b.id, b.assessed_runs)
        returning looked_to, looked_at, block, stride, caution, sampled into w;
    end if;
    if newest < w.looked_to + w.block * w.stride then
        return;
    end if;

    h := (select recent from aether.watches where workflow = b.workflow and baseline = b.id);
    while newest >= w.looked_to + w.block * w.stride loop
        -- A run from anywhere in each stride, so that traffic with a period is not sampled at one phase.
        positions := array(
            select p + abs(hashint8(p)::bigint) % w.stride
            from generate_series(w.looked_to + 1, w.looked_to + w.block * w.stride, w.stride) as p
        );
        w.looked_to := w.looked_to + w.block * w.stride;
        w.sampled := w.sampled + w.block;
        h := aether.splice(h, aether.history_of(b, positions), 320);
        select started_at into at from aether.assessments
        where baseline = b.id and position = w.looked_to;
        seconds_apart := abs(extract(epoch from at - coalesce(w.looked_at, at))) / (w.block * w.stride);
        w.looked_at := at;
        at := least(at, now()); -- a clock far ahead must not hold an alert at the top of the list

        bar := 22 + w.caution + 2 * ln(greatest(1, cardinality(h.traits) / 800::float8));
        moved := array(
            select m from aether.significant_traits(h, array(
                select size from unnest(array[5, 10, 20, 40, 80, 120]) as size
                where aether.size_of(h) - size >= greatest(20, size / 2)
            ), bar) as m
        );
        replacement := aether.settle_shifts(b, h, moved, w.looked_to, at);
        if replacement.positions is null and cardinality(moved) > 0 then
            replacement := aether.raise_shift(b, h, moved, bar, 'preceding', w.looked_to, at);
        end if;
        if replacement.positions is null and w.sampled % 40 < w.block then
            replacement := aether.check_reference(b, h, bar, w.looked_to, at);
        end if;
        if replacement.positions is not null then
            h := replacement;
        elsif exists (
            select from unnest(array[20, 40, 80]) as size where aether.size_of(h) - size between 0 and w.block - 1
        ) then
            perform aether.revise_latest_shift(b, h, bar);
        end if;

        -- A busy workflow is sampled about every 15 seconds and held to a higher bar, so that its false alarms
        -- follow the clock and not its volume. Both come in gradually, which leaves a short burst alone.
        seconds_apart := greatest(seconds_apart, 0.001);
        w.stride := greatest(1, floor(least(15 / seconds_apart, 1 + w.looked_to / 1000, 100)));
        w.block := case
            when w.looked_to < 400 or seconds_apart > 1800 then 5 when seconds_apart > 15 then 10 else 20
        end;
        w.caution := 2 * ln(greatest(1, least(600 / seconds_apart, w.looked_to / 300::float8, 100)));
    end loop;
    update aether.watches
    set looked_to = w.looked_to, looked_at = w.looked_at, block = w.block, stride = w.stride, caution = w.caution,
        sampled = w.sampled, recent = h
    where workflow = b.workflow and baseline = b.id;
end $$;

-- Generated from schemas/37_references.sql

-- The period that an operator has pinned as a baseline's normal behaviour.

-- It keeps the traits of its runs, so it outlasts their retention.
create table aether.pinned_references (
    workflow bigint not null,
    baseline bigint not null,
    environment text not null,
    since timestamptz not null,
    until timestamptz not null,
    runs bigint not null,
    pinned_by text not null,
    pinned_at timestamptz not null default now(),
    history aether.history not null,
    primary key (workflow, baseline)
);

-- A workflow's pinned periods, one for each environment at most.
create function aether.api_references(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select jsonb_build_object('items', coalesce(jsonb_agg(pinned order by environment), '[]'), 'next', null)
    from (
        select environment, since, until, runs, pinned_by, pinned_at from aether.pinned_references
        where workflow = aether.find_workflow(args) and environment = coalesce(args ->> 'environment', environment)
    ) as pinned;
$$;

-- Pins up to 320 runs, spread evenly over a period. Without a start, the period is the last 320 runs.
create function aether.api_pin_reference(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    fewest constant integer := 30;
    most constant integer := 320;
    v_workflow constant bigint := aether.find_workflow(args);
    v_since constant timestamptz := coalesce((args ->> 'since')::timestamptz, '-infinity');
    v_until constant timestamptz := coalesce((args ->> 'until')::timestamptz, 'infinity');
    environments constant text[] := array(
        select environment from aether.baselines
        where workflow = v_workflow and environment = coalesce(args ->> 'environment', environment) order by 1
    );
    b aether.baselines;
    period record;
    pinned jsonb;
begin
    if cardinality(environments) = 0 then
        perform aether.refuse(404, 'environment: this workflow has no runs there');
    elsif cardinality(environments) > 1 then
        perform aether.refuse(422, 'environment: name one of ' || array_to_string(environments, ', '));
    end if;
    b := aether.ensure_baseline(v_workflow, environments[1]);
    with inside as (
        select position, started_at from aether.assessments
        where baseline = b.id and position is not null
            and started_at >= v_since and started_at < v_until
        order by position desc limit case when args ->> 'since' is null then most end
    ),
    numbered as (select *, row_number() over (order by position) as n, count(*) over () as total from inside)
    select
        count(*) as runs, min(started_at) as since, max(started_at) as until,
        array_agg(position order by position) filter (where n * most / total > (n - 1) * most / total) as positions
    into period from numbered;
    if period.runs < fewest then
        perform aether.refuse(
            422, format('since: a reference needs %s runs, and that period has %s', fewest, period.runs)
        );
    end if;

    delete from aether.pinned_references where workflow = b.workflow and baseline = b.id;
    insert into aether.pinned_references values (
        b.workflow, b.id, b.environment, period.since, period.until, period.runs, args ->> 'actor', now(),
        aether.history_of(b, period.positions)
    )
    on conflict do nothing;
    pinned := aether.api_references(args) #> '{items,0}';
    perform aether.audit(args, 'reference.pin', pinned - '{pinned_by,pinned_at}'::text[]);
    return pinned;
end $$;

-- Goes back to the automatic reference, in one environment or in all, and gives how many pins that removed.
create function aether.api_unpin_reference(args jsonb) returns jsonb
language sql set search_path = '' as $$
    with removed as (
        delete from aether.pinned_references
        where workflow = aether.find_workflow(args) and environment = coalesce(args ->> 'environment', environment)
        returning environment
    )
    select jsonb_build_object('removed', count(*))
    from removed, aether.audit(args, 'reference.unpin', jsonb_build_object('environment', environment));
$$;

-- Generated from schemas/38_silence.sql

-- Silence: a workflow whose runs normally keep arriving has stopped.

-- When a baseline had runs over the last 15 days, to five minutes. Steady traffic is a single range.
create table aether.activity (
    workflow bigint not null,
    baseline bigint not null,
    active tstzmultirange not null,
    watched_since timestamptz not null default now(),
    check_at timestamptz, -- null: there is nothing to check until the next run
    primary key (workflow, baseline)
);
create index activity_due on aether.activity (check_at);

-- Notes when these runs came, and resolves a silence that they break. History counts when it ended: that is
-- imported runs, and whatever a baseline is sent in its first ten minutes. Other runs count when they arrive,
-- or an agent whose clock is behind, or that uploads in batches, would always look silent.
create function aether.note_activity(b aether.baselines, run_ids text[]) returns void
language plpgsql set search_path = '' as $$
declare
    remembered constant tstzrange := tstzrange(now() - interval '15 days', null);
    arrived tstzmultirange;
    is_live boolean;
    known tstzmultirange;
    live_from timestamptz;
begin
    select active, watched_since + interval '10 minutes' into known, live_from
    from aether.activity where workflow = b.workflow and baseline = b.id;
    select range_agg(tstzrange(slot, slot + interval '5 minutes')), bool_or(not aether.is_imported(slot, received_at))
    into arrived, is_live
    from (
        select max(received_at) as received_at, date_bin('5 minutes', case
            when received_at >= live_from and not aether.is_imported(ended_at, received_at) then received_at
            else least(ended_at, received_at)
        end, 'epoch') as slot
        from unnest(run_ids) as id, lateral (
            select coalesce(finished_at, started_at) as ended_at, received_at, simulated
            from aether.runs where workflow = b.workflow and run_id = id limit 1
        ) as run
        where not simulated group by 2
    ) as slots
    where remembered @> slot;
    if arrived is null or known @> arrived then
        return;
    end if;

    insert into aether.activity as before (workflow, baseline, active, check_at)
    values (b.workflow, b.id, arrived, case when is_live then upper(arrived) + interval '15 minutes' end)
    on conflict (workflow, baseline) do update set
        active = (before.active + arrived) * multirange(remembered),
        check_at = case when upper(arrived) > upper(before.active) then excluded.check_at else before.check_at end;
    if is_live and upper(arrived) > upper(known) then
        perform aether.resolve_alert(workflow, id) from aether.alerts
        where workflow = b.workflow and baseline = b.id and type = 'silence' and closed_at is null;
    end if;
end $$;

-- Why being quiet until this moment is out of character, or null when it is not. Either the quiet has lasted
-- three times the longest pause of a workflow with many pauses' worth of history, or these same hours
-- were busy on most of the last seven days, the same weekday included. The half hour at either end is
-- left out of those hours, since a working day does not start and end on the minute.
-- A workflow that rests at night is expected to rest on its first weekend too, in whichever time zone.
create function aether.why_silent(active tstzmultirange, at timestamptz) returns text
language sql stable set search_path = '' as $$
    with pauses as (
        select greatest(interval '5 minutes', max(upper(pause) - lower(pause))) as longest
        from unnest(multirange(range_merge(active)) - active) as pause
    ),
    earlier_days as (
        select days, coalesce((
            select sum(upper(busy) - lower(busy)) >= interval '30 minutes'
                and max(upper(busy)) - min(lower(busy)) >= interval '1 hour'
            from unnest(active * multirange(tstzrange(since, greatest(since, until)))) as busy
        ), false) as was_busy
        from generate_series(1, 7) as days, lateral (
            select
                upper(active) + interval '30 minutes' - days * interval '24 hours',
                at - interval '30 minutes' - days * interval '24 hours'
        ) as hours (since, until)
        where since >= lower(active)
    )
    select case
        when known_days < 7 and longest between interval '4 hours' and interval '24 hours'
            and extract(isodow from upper(active) at time zone 'UTC') in (5, 6)
            and extract(isodow from at at time zone 'UTC' + interval '4 hours') <> 5
            and at - upper(active) < longest + interval '50 hours' then null
        when at - upper(active) >= 3 * longest and upper(active) - lower(active) >= 5 * longest then format(
            'Its longest recent pause was under %s minutes.', round(extract(epoch from longest) / 60) + 10
        )
        when busy_days >= greatest(3, known_days - 2) and same_weekday is not false then format(
            'It was busy at these hours on %s of the last %s days.', busy_days, known_days
        )
    end
    from pauses, (
        select count(*) as known_days, count(*) filter (where was_busy) as busy_days,
            bool_and(was_busy) filter (where days = 7) as same_weekday
        from earlier_days
    ) as calendar;
$$;

-- Job: checks baselines that have been quiet for a quarter of an hour, and again every five minutes.
create function aether.detect_silence() returns integer
language plpgsql set search_path = '' as $$
declare
    piece constant integer := 200;
    quiet record;
    a aether.alerts;
    done integer := 0;
begin
    for quiet in
        select activity.*, b.environment, upper(active) - lower(active) < interval '24 hours' as is_first_day, case
            when b.assessed_runs >= 10 and not exists (
                select from aether.waiting where workflow = b.workflow and baseline = b.id
            ) then aether.why_silent(active, now())
        end as reason
        from (
            select * from aether.activity where check_at <= now()
            order by check_at limit piece for no key update skip locked
        ) as activity
        inner join aether.baselines as b on b.id = activity.baseline
    loop
        done := done + 1;
        update aether.activity
        set check_at = case
            when quiet.reason is null and upper(active) > now() - interval '15 days' then now() + interval '5 minutes'
        end
        where workflow = quiet.workflow and baseline = quiet.baseline;
        continue when quiet.reason is null;

        insert into aether.alerts (
            workflow, baseline, environment, type, severity, summary, onset_run_id, onset_at, detected_at,
            last_seen_at, imported
        )
        select
            quiet.workflow, quiet.baseline, quiet.environment, 'silence',
            case when quiet.is_first_day then 'low' else 'high' end,
            format(
                'No run has arrived since %s UTC. %s%s', to_char(ended_at at time zone 'UTC', 'YYYY-MM-DD HH24:MI'),
                quiet.reason,
                case when quiet.is_first_day then ' It has under a day of history, so this may be a usual rest.' end
            ),
            run_id, ended_at, now(), ended_at, false
        from (
            -- The run that arrived last may be a late one, or have a wrong clock.
            select run_id, greatest(
                least(coalesce(finished_at, started_at), received_at, upper(quiet.active)),
                upper(quiet.active) - interval '5 minutes'
            ) as ended_at
            from aether.runs
            where workflow = quiet.workflow and run_id = (
                select run_id from aether.assessments
                where baseline = quiet.baseline and position is not null
                order by position desc limit 1
            )
        ) as last_run
        returning * into a;
        if found then
            perform aether.announce_alert(a);
        end if;
    end loop;
    return (done = piece)::integer;
end $$;

insert into aether.jobs (name, every) values ('detect_silence', '1 minute');
