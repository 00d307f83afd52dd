-- Filtering runs by their scores.

-- The stored runs among run_ids that match the filters of find_runs_by_fields, newest first.
create function aether.filter_runs(p_workflow bigint, args jsonb, run_ids text[]) returns text[]
language plpgsql stable set search_path = '' set enable_seqscan = off set jit = off as $$
declare
    criteria constant aether.run_filter := aether.parse_run_filter(args);
begin
    return array(
        select r.run_id
        from (select distinct unnest(run_ids)) as candidate (id), lateral (
            select run_id, started_at, terms from aether.runs where workflow = p_workflow and run_id = id offset 0
        ) as r
        where r.started_at >= criteria.since and (r.started_at, r.run_id) < (criteria.until, criteria.until_run_id)
            and (criteria.terms is null or r.terms @@ criteria.terms)
            and (coalesce(criteria.severities, criteria.verdicts) is null or (
                select (criteria.severities is null or severity = any(criteria.severities))
                    and (criteria.verdicts is null or guardrail_verdict = any(criteria.verdicts))
                from aether.assessments where workflow = p_workflow and run_id = r.run_id
            ))
        order by r.started_at desc, r.run_id desc
    );
end $$;

-- The elements of run_ids whose scores meet every condition, in the same order, up to max_results.
create function aether.filter_runs_by_scores(
    p_workflow bigint, run_ids text[], conditions aether.score_condition[], max_results integer
) returns text[]
language plpgsql stable set search_path = '' set enable_seqscan = off set jit = off as $$
begin
    return array(
        select id from (
            select id, exists (select from aether.feedback where workflow = p_workflow and run_id = id offset 0)
            from unnest(run_ids) as id offset 0
        ) as candidate (id, has_feedback)
        where (
            select bool_and(condition.is_negated <> coalesce((
                select s.value between condition.low and condition.high or s.label = condition.label
                    or (condition.matches_any_label and s.label is not null)
                -- The view is several times slower than the table, and differs from it only for a run with feedback.
                from (
                    select value, label from public.aether_scores
                    where has_feedback and workflow_key = p_workflow and run_id = id and name = condition.name
                    union all
                    select value, label from aether.scores
                    where not has_feedback and workflow = p_workflow and run_id = id and name = condition.name
                ) as s
            ), false))
            from unnest(conditions) as condition
        )
        limit max_results
    );
end $$;

-- A superset of the runs that meet a condition that is not negated, from the score indexes. Returns null if there are
-- more than max_candidates.
create function aether.list_score_candidates(
    p_workflow bigint, condition aether.score_condition, max_candidates integer
) returns text[]
language plpgsql stable set search_path = '' set enable_seqscan = off set enable_bitmapscan = off as $$
declare
    run_ids constant text[] := array(
        select run_id from aether.scores
        where workflow = p_workflow and name = condition.name and value between condition.low and condition.high
        union all
        select run_id from aether.scores
        where workflow = p_workflow and name = condition.name and label is not null
            and left(label, 100) = left(condition.label, 100)
        union all
        select run_id from aether.scores
        where workflow = p_workflow and name = condition.name and label is not null and condition.matches_any_label
        union all
        select run_id from aether.feedback where workflow = p_workflow and scores ? condition.name
        limit max_candidates + 1
    );
begin
    return case when cardinality(run_ids) <= max_candidates then run_ids end;
end $$;

-- find_runs, with the conditions in args' scores too. It is unknown whether a score index or a scan of the newest runs
-- reaches the matches sooner, so it alternates between them with a growing batch_size. The total work is then within a
-- constant factor of the better one.
create function aether.find_scored_runs(p_workflow bigint, args jsonb, max_results integer) returns text[]
language plpgsql stable set search_path = '' as $$
declare
    -- Reading an index entry is much cheaper than reading a run and its scores.
    candidates_per_scanned_run constant integer := 4;
    conditions aether.score_condition[];
    condition aether.score_condition;
    batch_size integer := 4 * greatest(max_results, 25);
    batch text[];
    run_ids text[] := array[]::text[];
begin
    if jsonb_typeof(args -> 'scores') is distinct from 'array' then
        return aether.find_runs(p_workflow, args, max_results);
    end if;
    conditions := array(select jsonb_populate_recordset(null::aether.score_condition, args -> 'scores'));
    loop
        foreach condition in array conditions loop
            continue when condition.is_negated;
            batch := aether.list_score_candidates(p_workflow, condition, candidates_per_scanned_run * batch_size);
            if batch is not null then
                batch := aether.find_runs(p_workflow, args || jsonb_build_object('run_ids', batch), cardinality(batch));
                return run_ids
                    || aether.filter_runs_by_scores(p_workflow, batch, conditions, max_results - cardinality(run_ids));
            end if;
        end loop;
        batch := aether.find_runs(p_workflow, args, batch_size);
        run_ids := run_ids
            || aether.filter_runs_by_scores(p_workflow, batch, conditions, max_results - cardinality(run_ids));
        exit when cardinality(run_ids) = max_results or cardinality(batch) < batch_size;
        args := args || jsonb_build_object('cursor', aether.build_run_cursor(p_workflow, batch[batch_size]));
        batch_size := 2 * batch_size;
    end loop;
    return run_ids;
end $$;
