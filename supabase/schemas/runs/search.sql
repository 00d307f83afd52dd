-- Finding the newest runs that match a filter. The planner cannot know whether matches are common among recent runs
-- or rare in the whole history, so find_runs_by_fields samples first and then chooses the access path. Every
-- function here returns run ids of p_workflow, newest first.

-- The query for runs whose field has this value. It mirrors the encoding of stored terms in search_terms.py, which
-- truncates them to MAX_TERM_LENGTH.
create function aether.build_term_query(field text, value text) returns tsquery
language sql immutable strict set search_path = '' as $$
    select array_to_tsvector(array[left(field || '=' || value, 300)])::text::tsquery;
$$;

-- Lowers the filter's exclusive upper bound to (until, run_id), if that is earlier than the current bound.
create function aether.apply_upper_bound(criteria aether.run_filter, until timestamptz, run_id text)
returns aether.run_filter
language sql immutable set search_path = '' as $$
    select case
        when until < criteria.until then
            (criteria.since, until, run_id, criteria.terms, criteria.severities, criteria.verdicts)::aether.run_filter
        else criteria
    end;
$$;

-- The filter in args, with its cursor as the upper bound.
create function aether.parse_run_filter(args jsonb) returns aether.run_filter
language plpgsql stable set search_path = '' as $$
declare
    criteria aether.run_filter := jsonb_populate_record(null::aether.run_filter, args);
    -- A cursor in any other format fails the cast, including one such as `today` that Postgres could parse.
    cursor_time constant timestamptz := regexp_replace(args ->> 'cursor', '^(?:(\d{4}-\S+) )?.*', '\1')::timestamptz;
begin
    criteria.since := coalesce(criteria.since, '-infinity');
    criteria.until := least(criteria.until, 'infinity');
    criteria.until_run_id := '';
    return aether.apply_upper_bound(criteria, cursor_time, substring(args ->> 'cursor' from ' (.*)'));
end $$;

-- Scans at most max_scanned runs backwards in time, and filters them by terms only. Fast when matches are common.
create function aether.scan_recent_runs(
    p_workflow bigint, criteria aether.run_filter, max_results integer, max_scanned integer
) returns text[]
language plpgsql stable set search_path = '' set enable_sort = off as $$
begin
    return array(
        select run_id from (
            select run_id, terms from aether.runs
            where workflow = p_workflow and started_at >= criteria.since
                and (started_at, run_id) < (criteria.until, criteria.until_run_id)
            order by started_at desc, run_id desc limit max_scanned
        ) as recent_runs
        where criteria.terms is null or terms @@ criteria.terms
        limit max_results
    );
end $$;

-- `terms` without the words that many runs have, such as the prefix of an id, unless those are all its words. For a
-- word, which is a prefix query, the term index first lists every run of any workflow that has it.
create function aether.remove_common_words(p_workflow bigint, terms tsquery) returns tsquery
language plpgsql stable set search_path = '' as $$
declare
    sample_bytes constant integer := 200000;
    max_sample_size constant integer := 200;
    min_common_share constant float8 := 0.1;
    sample_percent constant real := 100.0 * sample_bytes / greatest(pg_relation_size('aether.runs'), sample_bytes);
    words constant tsquery[] := array(
        select word[1]::tsquery from regexp_matches(terms::text, $r$' [^']+':\*$r$, 'g') as word
    );
    common_words tsquery[];
    common_word tsquery;
begin
    if cardinality(words) < 2 then
        return terms;
    end if;
    common_words := array(
        select word from unnest(words) as word, (
            select runs.terms from aether.runs tablesample system (sample_percent) limit max_sample_size
        ) as sampled_runs
        group by word having avg((sampled_runs.terms @@ word)::integer) > min_common_share
    );
    if cardinality(common_words) < cardinality(words) then
        foreach common_word in array common_words loop
            terms := ts_rewrite(terms, common_word, aether.build_term_query('workflow', p_workflow::text));
        end loop;
    end if;
    return terms;
end $$;

-- Reads every run that has the terms from the term index. Returns null if there are more than max_scanned.
create function aether.search_term_index(
    p_workflow bigint, criteria aether.run_filter, max_results integer, max_scanned integer
) returns text[]
language plpgsql stable set search_path = '' set enable_seqscan = off as $$
declare
    -- The workflow is a term too. A predicate on its column would let the planner choose a B-tree index instead.
    term_query constant tsquery := aether.remove_common_words(p_workflow, criteria.terms)
        && aether.build_term_query('workflow', p_workflow::text);
begin
    return (
        with term_matches as materialized (
            select started_at, run_id from aether.runs where terms @@ term_query and (terms @@ criteria.terms) is true
            limit max_scanned + 1
        )
        select array(
            select run_id from (
                select * from term_matches
                where started_at >= criteria.since and (started_at, run_id) < (criteria.until, criteria.until_run_id)
                order by started_at desc, run_id desc offset 0
            ) as candidate
            where coalesce(criteria.severities, criteria.verdicts) is null or (
                select (criteria.severities is null or severity = any(criteria.severities))
                    and (criteria.verdicts is null or guardrail_verdict = any(criteria.verdicts))
                from aether.assessments where workflow = p_workflow and run_id = candidate.run_id
            )
            limit max_results
        )
        where (select count(*) from term_matches) <= max_scanned
    );
end $$;

-- Reads the matches of one day after another from the term index, and filters them by terms only. Fast when many are
-- needed, and a small share of each day's runs match. From a day with too many matches on, it scans instead.
create function aether.search_term_index_by_day(p_workflow bigint, criteria aether.run_filter, max_results integer)
returns text[]
language plpgsql stable set search_path = '' set timezone = 'UTC' set enable_seqscan = off as $$
declare
    term_query constant tsquery := criteria.terms && aether.build_term_query('workflow', p_workflow::text);
    day_start timestamptz := criteria.until + interval '1 microsecond';
    max_day_matches constant integer := 2 * max_results;
    day_ids text[];
    day_match_count integer;
    run_ids text[] := array[]::text[];
begin
    while cardinality(run_ids) < max_results loop
        select date_trunc('day', max(started_at)) into day_start from aether.runs
        where workflow = p_workflow and started_at >= criteria.since and started_at < day_start;
        exit when day_start is null;
        select count(*), array_agg(run_id order by started_at desc, run_id desc) filter (
            where started_at >= criteria.since and (started_at, run_id) < (criteria.until, criteria.until_run_id)
        ) into day_match_count, day_ids
        from (
            select started_at, run_id from aether.runs
            where terms @@ term_query and array[(started_at at time zone 'UTC')::date] && array[day_start::date]
            limit max_day_matches
        ) as day_matches;
        if day_match_count = max_day_matches then
            criteria := aether.apply_upper_bound(criteria, day_start + interval '24 hours', '');
            return run_ids || aether.scan_recent_runs(p_workflow, criteria, max_results - cardinality(run_ids), null);
        end if;
        run_ids := run_ids || day_ids;
    end loop;
    return run_ids[:max_results];
end $$;

-- The end of the last day on which a run had the terms, by binary search over the days that have runs. A scan that
-- starts there skips every run since a value, such as an old version, was last used.
create function aether.find_last_matching_day(p_workflow bigint, criteria aether.run_filter) returns timestamptz
language plpgsql stable set search_path = '' set timezone = 'UTC' set enable_seqscan = off as $$
declare
    term_query constant tsquery := criteria.terms && aether.build_term_query('workflow', p_workflow::text);
    candidate_days date[] := array(
        with recursive day_starts (day_start) as (
            select criteria.until + interval '1 microsecond'
            union all
            select (
                select date_trunc('day', max(started_at)) from aether.runs
                where workflow = p_workflow and started_at >= criteria.since and started_at < day_start
            )
            from day_starts where day_start is not null
        )
        select day_start::date from day_starts where day_start is not null offset 1
    );
    newer_half date[];
begin
    while cardinality(candidate_days) > 1 loop
        newer_half := candidate_days[:cardinality(candidate_days) / 2];
        candidate_days := case when exists (
            select from aether.runs
            where terms @@ term_query and array[(started_at at time zone 'UTC')::date] && newer_half
        ) then newer_half else candidate_days[cardinality(newer_half) + 1:] end;
    end loop;
    return (candidate_days[1] + 1)::timestamptz;
end $$;

-- Scans assessments backwards in time, once for each requested severity or verdict, whichever is more selective.
create function aether.scan_assessments(p_workflow bigint, criteria aether.run_filter, max_results integer)
returns text[]
language plpgsql stable set search_path = '' set enable_sort = off as $$
declare
    use_severity_index constant boolean := criteria.verdicts is null
        or coalesce('info' <> all(criteria.severities), false);
    run_ids text[];
begin
    execute format($q$
        select array(
            select matches.run_id from (select distinct unnest($4)) as requested (value), lateral (
                select a.started_at, a.run_id from aether.assessments as a
                where a.workflow = $1 and a.%I = value and a.started_at >= ($2).since
                    and (a.started_at, a.run_id) < (($2).until, ($2).until_run_id)
                    and (($2).severities is null or a.severity = any(($2).severities))
                    and (($2).verdicts is null or a.guardrail_verdict = any(($2).verdicts))
                    and (($2).terms is null or (
                        select terms @@ ($2).terms from aether.runs where workflow = $1 and run_id = a.run_id
                    ))
                order by a.started_at desc, a.run_id desc limit $3
            ) as matches
            order by matches.started_at desc, matches.run_id desc limit $3
        )
    $q$, case when use_severity_index then 'severity' else 'guardrail_verdict' end)
    into run_ids
    using p_workflow, criteria, max_results,
        case when use_severity_index then criteria.severities else criteria.verdicts end;
    return run_ids;
end $$;

-- The newest max_results matching runs. args has any of since, until, cursor, terms, severities, verdicts and run_ids.
create function aether.find_runs_by_fields(p_workflow bigint, args jsonb, max_results integer) returns text[]
language plpgsql stable set search_path = '' as $$
declare
    -- Terms are common, and a scan is short, if the newest sample_size runs include min_common_matches matches. With
    -- min_daily_matches, a large workflow has too many to read them all from the index.
    sample_size constant integer := 1000;
    min_common_matches constant integer := 5 + least(max_results / 60, 150);
    min_daily_matches constant integer := 15;
    criteria aether.run_filter := aether.parse_run_filter(args);
    -- A word is a prefix query, which would read all its runs again for each day.
    can_search_by_day constant boolean := max_results > sample_size and criteria.terms::text !~ $r$':\*$r$
        and coalesce(criteria.severities, criteria.verdicts) is null;
    max_index_matches constant integer := greatest(case when not can_search_by_day then 3 * max_results end, 5000);
    match_count integer;
    run_ids text[];
begin
    if args ? 'run_ids' then
        return (aether.filter_runs(p_workflow, args, aether.to_text_array(args -> 'run_ids')))[:max_results];
    end if;
    if criteria.terms is not null then
        match_count := cardinality(aether.scan_recent_runs(p_workflow, criteria, min_common_matches, sample_size));
    end if;
    if match_count < min_common_matches then
        if not can_search_by_day or match_count < min_daily_matches then
            run_ids := aether.search_term_index(p_workflow, criteria, max_results, max_index_matches);
        end if;
        if run_ids is null and can_search_by_day then
            run_ids := aether.search_term_index_by_day(p_workflow, criteria, max_results);
        elsif run_ids is null and match_count = 0 then
            criteria := aether.apply_upper_bound(criteria, aether.find_last_matching_day(p_workflow, criteria), '');
        end if;
    end if;
    return case
        when run_ids is not null then run_ids
        when coalesce(criteria.severities, criteria.verdicts) is null
            then aether.scan_recent_runs(p_workflow, criteria, max_results, null)
        else aether.scan_assessments(p_workflow, criteria, max_results)
    end;
end $$;
