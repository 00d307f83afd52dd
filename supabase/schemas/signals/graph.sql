-- API operations that search facts and return the transition graph.

-- Whether args has a time range with at most max_runs runs, in which case facts are counted from those runs.
create function aether.is_counted_in_range(args jsonb) returns boolean
language plpgsql stable set search_path = '' set enable_seqscan = off as $$
declare
    max_runs constant integer := 10000;
    since constant timestamptz := aether.get_range_start(args);
    until constant timestamptz := aether.get_range_end(args);
    v_workflow bigint;
begin
    if not (isfinite(since) or isfinite(until)) then
        return false;
    end if;
    v_workflow := (select id from aether.select_workflows(args));
    return (
        select true from aether.runs where workflow = v_workflow and started_at >= since and started_at < until
        order by started_at offset max_runs limit 1
    ) is null;
end $$;

-- Maps an environment and a fact, joined by a tab, to the number of runs in args' range that had it. Null unless
-- aether.is_counted_in_range.
create function aether.count_range_facts(args jsonb) returns jsonb
language plpgsql stable set search_path = '' set plan_cache_mode = force_custom_plan as $$
declare
    since constant timestamptz := aether.get_range_start(args);
    until constant timestamptz := aether.get_range_end(args);
    v_workflow bigint;
    dimension_names text[];
begin
    if not aether.is_counted_in_range(args) then
        return null;
    end if;
    v_workflow := (select id from aether.select_workflows(args));
    dimension_names := array(
        select dimension from aether.dimensions
        where case args -> 'dimensions' when 'null' then not is_digest else args -> 'dimensions' ? dimension end
    );
    return (
        select coalesce(jsonb_object_agg(environment || e'\t' || fact, run_count), '{}') from (
            select environment, fact, count(*) as run_count from (
                select environment, unnest(facts[:1000]) as fact from aether.runs
                where workflow = v_workflow and started_at >= since and started_at < until
            ) as run_facts
            where split_part(fact, e'\t', 1) = any(dimension_names)
            group by 1, 2
        ) as fact_counts
    );
end $$;

-- Returns a workflow's facts. With args.as_of, returns only those that were valid at that time. With a time range,
-- returns those that its runs had or, if it has too many to count, those whose first and last sightings overlap it.
create function aether.select_facts(args jsonb) returns setof public.aether_facts
language sql stable set search_path = '' as $$
    with range_counts as materialized (select aether.count_range_facts(args) as by_fact)

    select
        tenant_id, workflow_id, environment, fact_id, dimension, subject, value,
        coalesce(range_run_count, run_count), first_seen, last_seen, valid_until, state, first_run_id, step_id
    from public.aether_facts, lateral (
        select ((select by_fact from range_counts) -> concat_ws(e'\t', environment, dimension, subject, value))::bigint
    ) as fact_count (range_run_count)
    where tenant_id = args ->> 'tenant_id' and workflow_id = args ->> 'workflow_id'
        and (args ->> 'environment' is null or environment = args ->> 'environment')
        and (args -> 'dimensions' = 'null' or args -> 'dimensions' ? dimension)
        and ((select by_fact is null from range_counts) or range_run_count is not null)
        and tstzrange(least(first_seen, last_seen), last_seen, '[]') && (select aether.get_time_range(args))
        and coalesce((args ->> 'as_of')::timestamptz between first_seen and coalesce(valid_until, 'infinity'), true);
$$;

-- Builds a tsvector after splitting on punctuation, because the text search parser would treat names such as
-- claims_db and gpt-4o as single tokens.
create function aether.tokenize_search_text(source_text text) returns tsvector
language sql immutable set search_path = '' as $$
    select to_tsvector('english', regexp_replace(source_text, '[!-/:-@[-`{-~]', ' ', 'g'));
$$;

create function aether.serialize_fact(fact public.aether_facts) returns jsonb
language sql stable set search_path = '' as $$
    select to_jsonb(fact) || jsonb_build_object(
        'fact_id', fact.fact_id::text, 'fact', aether.describe_fact(fact.dimension, fact.subject, fact.value) || '.',
        'cursor', (to_json(fact.first_seen) #>> '{}') || ' ' || fact.fact_id
    );
$$;

-- Lists facts, newest first, in which every word of args.query is a prefix of some word. Digest dimensions are
-- excluded unless args.dimensions names them.
create function aether.api_facts(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    query constant tsquery := (
        select string_agg(array_to_tsvector(array[lexeme])::text || ':*', ' & ')::tsquery
        from unnest(aether.tokenize_search_text(args ->> 'query'))
    );
begin
    return aether.build_page(array(
        select aether.serialize_fact(fact_row::public.aether_facts)
        from (
            select fact_row.* from aether.select_facts(args) as fact_row
            inner join aether.dimensions as dimension_rule using (dimension)
            where (not dimension_rule.is_digest or args -> 'dimensions' <> 'null') and (
                args ->> 'cursor' is null or (first_seen, fact_id)
                < (split_part(args ->> 'cursor', ' ', 1)::timestamptz, split_part(args ->> 'cursor', ' ', 2)::bigint)
            )
            -- Sorted before the text match, so that matching stops when the page is full.
            order by first_seen desc, fact_id desc offset 0
        ) as fact_row
        where args ->> 'query' = ''
            or query @@ aether.tokenize_search_text(dimension || ' ' || aether.describe_fact(dimension, subject, value))
        limit (args -> 'limit')::integer + 1
    ), args, 'cursor') || jsonb_build_object('counted_in_range', aether.is_counted_in_range(args));
end $$;

-- Returns the tool or action transition graph of one environment: its most frequent edges and their nodes.
create function aether.api_graph(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    node_dimension constant text := args ->> 'of';
    max_edges constant integer := (args -> 'limit')::integer;
    baseline_row aether.baselines;
begin
    select * into baseline_row from aether.baselines
    where workflow = (select aether.find_workflow(args)) and environment = coalesce(args ->> 'environment', environment)
    order by assessed_runs desc, id limit 1;
    return (
        with graph_facts as materialized (
            select dimension, subject, value, run_count, jsonb_build_object(
                'run_count', run_count, 'first_seen', first_seen, 'last_seen', last_seen, 'valid_until', valid_until,
                'state', state, 'first_run_id', first_run_id
            ) as attributes
            from aether.select_facts(args || jsonb_build_object(
                'environment', baseline_row.environment,
                'dimensions', array[node_dimension, node_dimension || '_transition']
            ))
            where baseline_row.id is not null
        ),
        edges as (
            select * from graph_facts where dimension <> node_dimension order by run_count desc, subject, value
            limit max_edges
        ),
        endpoints as (
            select
                id, sum(run_count) as edge_run_count,
                min(attributes ->> 'first_seen') as first_seen, max(attributes ->> 'last_seen') as last_seen
            from edges, unnest(array[subject, value]) as id group by id
        )
        select jsonb_build_object(
            'environment', coalesce(baseline_row.environment, args ->> 'environment'), 'of', node_dimension,
            'runs', coalesce(baseline_row.assessed_runs, 0), 'counted_in_range', aether.is_counted_in_range(args),
            'truncated', (select count(*) > max_edges from graph_facts where dimension <> node_dimension),
            'edges', array(
                select attributes || jsonb_build_object('source', subject, 'target', value) from edges
                order by run_count desc, subject, value
            ),
            -- (start) and (end) have no facts, so their attributes are derived from their edges.
            'nodes', array(
                select jsonb_build_object('id', id) || coalesce(attributes, jsonb_build_object(
                    'run_count', edge_run_count, 'first_seen', first_seen, 'last_seen', last_seen, 'valid_until', null,
                    'state', 'established', 'first_run_id', null
                ))
                from endpoints left join graph_facts on dimension = node_dimension and value = id
                order by coalesce(run_count, edge_run_count) desc, id
            )
        )
    );
end $$;
