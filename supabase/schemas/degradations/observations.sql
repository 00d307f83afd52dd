-- Reducing runs and scores to the observations of sequential tests.

-- Converts to real, which raises an error on overflow and underflow.
create function aether.clamp_to_real(x float8) returns real
language plpgsql immutable strict set search_path = '' as $$
begin
    return case when abs(x) < 1e-30 then 0 else least(greatest(x, -1e30), 1e30) end;
end $$;

-- The observations of a batch of runs, and of the scores that they already have. A tool is observed once per run,
-- because its retries are not independent.
create function aether.list_run_observations(baseline_row aether.baselines, run_ids text[])
returns aether.observation[]
language plpgsql stable set search_path = '' as $$
begin
    return array(
        select row(
            kind, subject, label, run_position, run_position, least(r.started_at, now()), hashtext(r.session_id), value
        )::aether.observation
        from unnest(run_ids) with ordinality as batch_run (id, run_number),
            lateral (select baseline_row.assessed_runs + run_number) as numbered (run_position),
            lateral (
                select started_at, session_id, status, outcomes #> '{}' as outcomes, -- decompressed once
                    aether.clamp_to_real(latency_ms) as latency, aether.clamp_to_real(cost_usd) as cost,
                    aether.clamp_to_real(cost_usd / nullif((measures -> 'model_turns')::integer, 0)) as call_cost
                from aether.runs where workflow = baseline_row.workflow and run_id = batch_run.id offset 0
            ) as r,
            -- Parallel arrays, because Postgres compiles the expressions of a `values` list again for every row.
            lateral (
                select unnest(array['run_failure', 'refusal', 'apology', 'latency', 'extreme_latency']), '', '',
                    unnest(array[
                        (status = 'failed')::integer, (outcomes -> 'refusal')::boolean::integer,
                        (outcomes -> 'apology')::boolean::integer, latency, latency
                    ])
                union all
                select unnest(array['cost', 'call_cost']), '', '', unnest(array[cost, call_cost])
                -- An outdated span mapping may have counted other tokens; see traces/mapping.sql.
                where run_position > baseline_row.muted_through_position
                union all
                select unnest(array['tool_error', 'tool_outage', 'tool_empty']), tool ->> 'name', '', unnest(array[
                    sign((tool -> 'errors')::integer), (tool ? 'outage')::integer, sign((tool -> 'empty')::integer)
                ]::real[])
                from (select jsonb_array_elements(outcomes -> 'tools')) as tools (tool)
                union all
                select score_value.* from public.aether_scores as s,
                    aether.list_score_values(s.name, s.value, s.label) as score_value
                where s.workflow_key = baseline_row.workflow and s.run_id = batch_run.id
            ) as observed (kind, subject, label, value)
        where value is not null and r.outcomes is not null
    );
end $$;

-- A number is observed by a test for each direction, and a label by the tests of all its score's labels.
create function aether.list_score_values(score_name text, score_value float8, score_label text)
returns table (kind text, subject text, label text, value real)
language plpgsql immutable rows 2 set search_path = '' as $$
begin
    if score_value is null then
        return query values ('score_label', score_name, left(score_label, 100), 1::real);
    else
        return query values ('score_low', score_name, '', aether.clamp_to_real(-score_value)),
            ('score_high', score_name, '', aether.clamp_to_real(score_value));
    end if;
end $$;

-- 1 if the test's hits are known to be bad, -1 if they are known to be good, and 0 if that is unknown. A score's
-- default direction, higher is better, counts as known only for a name that denotes a quality.
create function aether.get_hit_direction(test aether.degradation_tests) returns integer
language sql stable set search_path = '' as $$
    select case
        when test.kind = 'score_label' then -aether.get_label_direction(test.workflow, test.subject, test.label)
        when test.kind not in ('score_low', 'score_high') then 1
        when aether.infer_score_direction(test.subject) = 1
            and test.subject !~* (
                '(^|[\W_])(thumbs(?!.?down)|helpful|correct|accura|quality|relevan|faithful|grounded|resol|satisf|csat'
                '|nps|rating|stars|reward|success|pass|feedback|like|safe|valid|precision|recall|f1|coheren|complet)'
            )
            and not exists (
                select from aether.score_directions where workflow = test.workflow and name = test.subject
            ) then 0
        else aether.get_score_direction(test.workflow, test.subject)
            * case test.kind when 'score_low' then 1 else -1 end
    end;
$$;

-- Dequeues a batch of a baseline's late scores, oldest first, and returns their observations.
create function aether.dequeue_score_observations(baseline_row aether.baselines) returns aether.observation[]
language plpgsql set search_path = '' as $$
declare
    batch_size constant integer := 1000;
    observations aether.observation[];
begin
    with dequeued as (
        delete from aether.late_scores
        where workflow = baseline_row.workflow and baseline = baseline_row.id and (position, name) in (
            select position, name from aether.late_scores
            where workflow = baseline_row.workflow and baseline = baseline_row.id
            order by scored_at, position, name limit batch_size
        )
        returning position, name, scored_at
    )
    select array_agg(row(
        score_value.kind, score_value.subject, score_value.label, entry.sequence_number, entry.position,
        least(r.started_at, now()), hashtext(r.session_id), score_value.value
    )::aether.observation) into observations
    from (select *, row_number() over (order by scored_at, position, name) as sequence_number from dequeued) as entry,
        lateral (
            select run_id, started_at, session_id from aether.runs
            where workflow = baseline_row.workflow and run_id = (
                select run_id from aether.assessments where baseline = baseline_row.id and position = entry.position
            )
            offset 0
        ) as r,
        lateral (
            select value, label from public.aether_scores
            where workflow_key = baseline_row.workflow and run_id = r.run_id and name = entry.name offset 0
        ) as s,
        aether.list_score_values(entry.name, s.value, s.label) as score_value;
    return observations;
end $$;

-- Enqueues the scores of a run that is already assessed. Those of any other run are read when it is.
create function aether.enqueue_late_scores() returns trigger
language plpgsql set search_path = '' as $$
declare
    assessed record;
    names text[];
begin
    select baseline, position into assessed from aether.assessments
    where workflow = new.workflow and run_id = new.run_id;
    if assessed.position is null then
        return null;
    elsif tg_table_name = 'scores' then
        names := array[new.name];
    else
        names := array(select name from jsonb_object_keys(new.scores) as name where (old.scores ? name) is not true);
    end if;
    insert into aether.late_scores
    select new.workflow, assessed.baseline, assessed.position, unnest(names), new.scored_at
    on conflict do nothing;
    return null;
end $$;

create trigger enqueue_late_scores after insert on aether.scores for each row
execute function aether.enqueue_late_scores();
create trigger enqueue_late_scores after insert or update of scores on aether.feedback for each row
execute function aether.enqueue_late_scores();
