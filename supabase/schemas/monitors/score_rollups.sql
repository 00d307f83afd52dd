-- Rollups of scores by minute. A change to a score or to feedback marks its run as stale, a job copies the run's values
-- from aether_scores to counted_scores, and triggers on that table keep score_rollups equal to its totals.

create function aether.mark_scores_stale() returns trigger
language plpgsql set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    insert into aether.stale_scores (workflow, run_id)
    select distinct coalesce(new.workflow, old.workflow), id from unnest(array[old.run_id, new.run_id]) as id
    -- The id of a run that is not stored must not outlive its scores.
    where id is not null
        and (tg_op <> 'DELETE' or exists (
            select from aether.runs where workflow = old.workflow and run_id = old.run_id
        ));
    return null;
end $$;

create trigger mark_stale after insert or update or delete on aether.scores for each row
execute function aether.mark_scores_stale();

create trigger mark_stale after insert or update or delete on aether.feedback for each row
execute function aether.mark_scores_stale();

-- What a score adds to a total: clamped and rounded, so that every mean is within the range of a float.
create function aether.clamp_score(value float8) returns numeric
language sql immutable set search_path = '' as $$
    select trim_scale(round(least(greatest(coalesce(value, 0), -1e300), 1e300)::numeric, 30));
$$;

-- Adds the inserted rows of counted_scores to score_rollups and score_periods, or subtracts the deleted ones.
create function aether.update_score_rollups() returns trigger
language plpgsql set search_path = '' as $$
declare
    sign constant integer := case tg_op when 'INSERT' then 1 else -1 end;
begin
    insert into aether.score_rollups as existing
    select
        workflow, minute, hashtextextended(row(label, environment, version, models)::text, 0), sign * count(*), name,
        sign * sum(aether.clamp_score(value)), label, environment, version, models
    from changed_scores group by workflow, name, minute, label, environment, version, models
    on conflict (workflow, name, minute, series) do update
    set score_count = existing.score_count + excluded.score_count, total = existing.total + excluded.total;
    insert into aether.score_periods as existing
    select
        workflow, date_bin('15 minutes', minute, 'epoch'), hashtextextended(row(label, environment)::text, 0),
        sign * count(*), name, sign * sum(aether.clamp_score(value)), label, environment
    from changed_scores group by workflow, name, 2, label, environment
    on conflict (workflow, name, period, series) do update
    set score_count = existing.score_count + excluded.score_count, total = existing.total + excluded.total;
    if sign = -1 then
        delete from aether.score_periods as total
        using (select distinct workflow, name, date_bin('15 minutes', minute, 'epoch') from changed_scores) as changed
        where (total.workflow, total.name, total.period) = (changed.workflow, changed.name, changed.date_bin)
            and total.score_count <= 0;
        delete from aether.score_rollups as total
        using (select distinct workflow, name, minute from changed_scores) as changed
        where (total.workflow, total.name, total.minute) = (changed.workflow, changed.name, changed.minute)
            and total.score_count <= 0;
    end if;
    return null;
end $$;

create trigger add_to_rollups after insert on aether.counted_scores
referencing new table as changed_scores for each statement execute function aether.update_score_rollups();

create trigger subtract_from_rollups after delete on aether.counted_scores
referencing old table as changed_scores for each statement execute function aether.update_score_rollups();

-- Job: counts a batch of stale scores again, in the workflow that has waited longest. A score belongs to the minute in
-- which it was given, so that one that arrives hours after its run is inside a monitor's window.
create function aether.count_stale_scores() returns integer
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    batch_size constant integer := 1000;
    max_label_length constant integer := 200;
    v_workflow constant bigint := (select workflow from aether.stale_scores order by id limit 1);
    run_ids text[];
begin
    if v_workflow is null then
        return 0;
    end if;
    -- Assessment, retries and deletion take the same locks.
    perform from aether.baselines where workflow = v_workflow order by id for no key update;
    with dequeued as (
        delete from aether.stale_scores
        where id = any(array(
            select id from aether.stale_scores where workflow = v_workflow order by id limit batch_size
        ))
        returning run_id
    )
    select array_agg(distinct run_id) into run_ids from dequeued;
    delete from aether.counted_scores where workflow = v_workflow and run_id = any(run_ids);
    insert into aether.counted_scores
    select
        v_workflow, date_bin('1 minute', given_at, 'epoch'), score.value, run.run_id, score.name,
        left(score.label, max_label_length), run.environment, run.version, run.models, given_at
    from aether.list_monitored_runs(v_workflow, run_ids) as run, lateral (
        select *, least(greatest(s.scored_at, run.ended_at), now()) as given_at from public.aether_scores as s
        where s.workflow_key = v_workflow and s.run_id = run.run_id collate "C" offset 0
    ) as score;
    -- pg_cron before 1.5 starts the jobs once a minute, and the monitors may have had their turn already.
    update aether.jobs set remaining = 1
    where name = (select name from aether.jobs where name = 'evaluate_monitors' for no key update skip locked)
        and exists (select from aether.monitors where workflow = v_workflow and starts_with(metric, 'score:'));
    return (exists (select from aether.stale_scores))::integer;
end $$;

-- The names of a workflow's counted scores, in order. Each takes one index lookup.
create function aether.list_counted_score_names(p_workflow bigint) returns setof text
language sql stable set search_path = '' as $$
    with recursive score_names (name) as (
        (select name from aether.score_rollups where workflow = p_workflow order by name limit 1)
        union all
        select (
            select total.name from aether.score_rollups as total
            where total.workflow = p_workflow and total.name > score_names.name order by total.name limit 1
        )
        from score_names where name is not null
    )
    select name from score_names where name is not null;
$$;

-- A page of scores in the order of their names, each with its count and mean by period. Each label has its own points.
create function aether.api_score_timelines(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    since constant timestamptz := aether.get_range_start(args);
    until constant timestamptz := aether.get_range_end(args);
    v_grain constant text := args ->> 'grain';
    v_environment constant text := args ->> 'environment';
    time_zone constant text := aether.get_period_zone(args, v_grain);
    -- The periods that the range cuts are read from the scores themselves.
    split_periods constant timestamptz[] := array(
        select distinct date_bin('15 minutes', bound, 'epoch') from unnest(array[since, until]) as bound
        where bound <> date_bin('15 minutes', bound, 'epoch')
    );
begin
    return aether.build_page(array(
        select jsonb_build_object('name', score_name, 'points', points)
        from aether.list_counted_score_names(v_workflow) as score_name, lateral (
            select jsonb_agg(point order by period, label) as points from (
                select date_trunc(v_grain, period, time_zone) as period, label, sum(score_count) as count,
                    case when label is null then (sum(total) / sum(score_count))::float8 end as mean
                from (
                    select period, label, environment, score_count, total from aether.score_periods
                    where workflow = v_workflow and name = score_name and period >= since and period < until
                        and period <> all(split_periods)
                    union all
                    select split_period, label, environment, 1, aether.clamp_score(value)
                    from unnest(split_periods) as split_period, lateral (
                        select * from aether.counted_scores
                        where workflow = v_workflow and name = score_name and minute >= split_period
                            and minute < split_period + interval '15 minutes'
                        offset 0
                    ) as period_scores
                    where coalesce(given_at, minute) >= since and coalesce(given_at, minute) < until
                ) as range_totals
                where environment = coalesce(v_environment, environment)
                    and score_name > coalesce(args ->> 'cursor', '')
                group by 1, 2
            ) as point
        ) as timeline
        where points is not null limit (args -> 'limit')::integer + 1
    ), args, 'name');
end $$;
