-- Finding runs by their content. Candidates come from the other filters if those are selective, from a scan backwards
-- in time if matches are common, and otherwise from the word index. Each candidate is then verified.

-- The first max_results verified runs of candidate_query, which selects rows of aether.run_texts, newest first. It and
-- filter_predicate can use p_workflow as $1, criteria as $2 and listed_ids as $3.
create function aether.verify_text_candidates(
    p_workflow bigint, criteria aether.run_filter, listed_ids text[], candidate_query text, filter_predicate text,
    phrase_predicate text, max_results integer
) returns text[]
language plpgsql stable set search_path = '' set enable_seqscan = off set enable_sort = off set jit = off as $$
declare
    run_ids text[];
begin
    execute format(
        'select array(select run_id from (%s offset 0) as candidate where case when %s then %s end limit $4)',
        candidate_query, filter_predicate, phrase_predicate
    )
    into run_ids using p_workflow, criteria, listed_ids, max_results;
    return run_ids;
end $$;

-- Whether candidate_query, as verify_text_candidates takes it, has more than row_count rows.
create function aether.has_more_candidates(
    p_workflow bigint, criteria aether.run_filter, candidate_query text, row_count integer
) returns boolean
language sql stable set search_path = '' as $$
    select aether.verify_text_candidates(
        p_workflow, criteria, null, format('select * from (%s offset %s) as remaining', candidate_query, row_count),
        'true', 'true', 1
    ) <> '{}';
$$;

-- The phrase whose words the fewest segments have, counted up to max_count.
create function aether.find_rarest_phrase(p_workflow bigint, phrases jsonb) returns jsonb
language plpgsql stable set search_path = '' set enable_seqscan = off as $$
declare
    max_count integer := 10000;
    rarest_phrase jsonb := phrases -> 0;
    phrase jsonb;
    segment_count integer;
begin
    for phrase in select jsonb_array_elements(phrases) where jsonb_array_length(phrases) > 1 loop
        execute format(
            'select count(*) from (select from aether.text_segments where %s limit $1) as matched',
            aether.build_word_predicate(p_workflow, phrase)
        )
        into segment_count using max_count;
        if segment_count < max_count then
            rarest_phrase := phrase;
            max_count := segment_count;
        end if;
    end loop;
    return rarest_phrase;
end $$;

-- The newest max_results runs that contain every phrase of args.phrases, and match the other filters in args.
create function aether.find_runs_by_text(p_workflow bigint, args jsonb, max_results integer) returns text[]
language plpgsql stable set search_path = '' set enable_seqscan = off as $$
declare
    max_listed_runs constant integer := greatest(1000, jsonb_array_length(args -> 'run_ids'));
    criteria aether.run_filter := aether.parse_run_filter(args);
    -- Matches are common if the newest sample_size runs include min_common_matches of them. For one page of
    -- results, a scan is faster than the word index down to a lower share.
    sample_size constant integer := case when max_results <= 250 then 400 else 100 end;
    min_common_matches constant integer := 4;
    max_scanned_runs constant integer := 0.6 * sample_size * max_results;
    range_predicate constant text :=
        'workflow = $1 and started_at >= ($2).since and (started_at, run_id) < (($2).until, ($2).until_run_id)';
    recent_query constant text := 'select * from aether.run_texts where segment_ids is not null and '
        || range_predicate || ' order by started_at desc, run_id desc ';
    phrase_predicate constant text := aether.build_run_predicate(args -> 'phrases');
    rarest_phrase jsonb;
    filter_predicate text := 'true';
    filtered_ids text[];
    run_ids text[];
begin
    if args -> 'phrases' = '[]' then
        return array[]::text[];
    end if;
    if num_nonnulls(criteria.terms, criteria.severities, criteria.verdicts, args -> 'run_ids') > 0 then
        filtered_ids := aether.find_runs_by_fields(p_workflow, args, max_listed_runs + 1);
        if cardinality(filtered_ids) <= max_listed_runs then
            return aether.verify_text_candidates(p_workflow, criteria, filtered_ids, $q$
                select listed.* from unnest($3) as id,
                    lateral (select * from aether.run_texts where workflow = $1 and run_id = id offset 0) as listed
            $q$, 'true', phrase_predicate, max_results);
        end if;
        criteria := aether.apply_upper_bound(criteria, (
            select started_at + interval '1 microsecond' from aether.runs
            where workflow = p_workflow and run_id = filtered_ids[1]
        ), '');
        filter_predicate := $q$
            (($2).terms is null or (
                select terms @@ ($2).terms from aether.runs where workflow = $1 and run_id = candidate.run_id
            ))
            and (coalesce(($2).severities, ($2).verdicts) is null or (
                select (($2).severities is null or severity = any(($2).severities))
                    and (($2).verdicts is null or guardrail_verdict = any(($2).verdicts))
                from aether.assessments where workflow = $1 and run_id = candidate.run_id
            ))
        $q$;
    end if;
    if cardinality(aether.verify_text_candidates(
        p_workflow, criteria, null, recent_query || 'limit ' || sample_size, 'true', phrase_predicate,
        min_common_matches
    )) = min_common_matches or not aether.has_more_candidates(p_workflow, criteria, recent_query, sample_size) then
        run_ids := aether.verify_text_candidates(
            p_workflow, criteria, null, recent_query || 'limit ' || max_scanned_runs, filter_predicate,
            phrase_predicate, max_results
        );
        if cardinality(run_ids) = max_results
            or not aether.has_more_candidates(p_workflow, criteria, recent_query, max_scanned_runs) then
            return run_ids;
        end if;
    end if;
    rarest_phrase := aether.find_rarest_phrase(p_workflow, args -> 'phrases');
    -- With the range inside the subquery, the planner could choose a B-tree index instead of run_texts_by_segment.
    return aether.verify_text_candidates(p_workflow, criteria, null, format(
        $q$
            select distinct on (started_at, run_id) indexed.*
            from (select id from aether.text_segments where %s and %s offset 0) as segment, lateral (
                select workflow, started_at, run_id, segment_ids from aether.run_texts
                where segment_ids @> array[segment.id] offset 0
            ) as indexed
            where %s order by started_at desc, run_id desc
        $q$,
        aether.build_word_predicate(p_workflow, rarest_phrase), aether.build_phrase_predicate(rarest_phrase),
        range_predicate
    ), filter_predicate, phrase_predicate, max_results);
end $$;

-- The newest max_results matching runs. args has the keys of find_runs_by_fields, and optionally `phrases`, or
-- `alternatives`: objects that each override some of those keys, and of which a run must match one.
create function aether.find_runs(p_workflow bigint, args jsonb, max_results integer) returns text[]
language plpgsql stable set search_path = '' set enable_seqscan = off as $$
begin
    if jsonb_typeof(args -> 'alternatives') = 'array' then
        return array(
            select id from (
                select distinct id collate "C"
                from jsonb_array_elements(args -> 'alternatives') as alternative,
                    unnest(aether.find_runs(p_workflow, args - 'alternatives' || alternative, max_results)) as id
            ) as matched
            order by (select started_at from aether.runs where workflow = p_workflow and run_id = id) desc, id desc
            limit max_results
        );
    elsif jsonb_typeof(args -> 'phrases') = 'array' then
        return aether.find_runs_by_text(p_workflow, args, max_results);
    end if;
    return aether.find_runs_by_fields(p_workflow, args, max_results);
end $$;

-- The content of a prefix of args.run_ids, up to about max_bytes, with null for a run that no longer exists.
create function aether.api_run_contents(args jsonb) returns json
language plpgsql stable set search_path = '' as $$
declare
    max_bytes constant integer := 4000000;
    v_workflow constant bigint := aether.find_workflow(args);
    contents text[] := array[]::text[];
    total_bytes bigint := 0;
    id text;
begin
    foreach id in array aether.to_text_array(args -> 'run_ids') loop
        contents := contents || coalesce(aether.read_run_content(v_workflow, id)::text, 'null');
        total_bytes := total_bytes + octet_length(contents[cardinality(contents)]);
        exit when total_bytes > max_bytes;
    end loop;
    return ('[' || array_to_string(contents, ',') || ']')::json;
end $$;

-- For each of args.run_ids, the JSON texts of the first shared values that contain any of args.words. Snippets are made
-- from these several times faster than from whole runs.
create function aether.api_matching_values(args jsonb) returns json
language plpgsql stable set search_path = '' as $$
declare
    max_values constant integer := 12;
    max_bytes_per_run constant integer := 4000000 / greatest(jsonb_array_length(args -> 'run_ids'), 1);
    v_workflow constant bigint := aether.find_workflow(args);
    patterns constant text[] := array(select '%' || jsonb_array_elements_text(args -> 'words') || '%');
begin
    return to_json(array(
        select to_json(array(
            select value from (
                select value, sum(octet_length(value)) over (rows unbounded preceding) as total_bytes
                from unnest((
                    select shared_values from aether.run_contents where workflow = v_workflow and run_id = id
                )) as value
                where lower(value collate "C") like any(patterns) limit max_values
            ) as matching
            where total_bytes <= max_bytes_per_run
        ))
        from unnest(aether.to_text_array(args -> 'run_ids')) as id
    ));
end $$;
