-- Finding facts by meaning. The function embeds facts when they are first searched, and similarity is computed here.

-- The facts that a search by meaning considers, with the stored vector of args' model or else null.
create function aether.select_embeddable_facts(args jsonb) returns table (fact public.aether_facts, vector real[])
language plpgsql stable set search_path = '' as $$
declare
    max_facts constant integer := 1000;
    v_workflow constant bigint := aether.find_workflow(args);
begin
    return query
    with candidates as materialized (
        select fact_row from aether.select_facts(args) as fact_row
        inner join aether.dimensions as dimension_rule on fact_row.dimension = dimension_rule.dimension
        where not dimension_rule.is_digest order by fact_row.run_count desc, fact_row.fact_id limit max_facts
    )
    select fact_row, embedding.vector from candidates
    left join aether.fact_embeddings as embedding
        on embedding.workflow = v_workflow and embedding.model = args ->> 'model'
            and int8xor(embedding.key, embedding.baseline) = (fact_row).fact_id;
end $$;

create function aether.api_unembedded_facts(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select coalesce(jsonb_agg(jsonb_build_object(
        'fact_id', (fact).fact_id::text, 'text', aether.describe_fact((fact).dimension, (fact).subject, (fact).value)
    )), '[]')
    from aether.select_embeddable_facts(args) where vector is null;
$$;

-- Stores args' `vectors`, which are keyed by fact_id, for the facts that still exist.
create function aether.api_store_fact_embeddings(args jsonb) returns jsonb
language sql set search_path = '' as $$
    insert into aether.fact_embeddings
    select
        workflow, baseline, group_key, key, args ->> 'model',
        array(select jsonb_array_elements(args -> 'vectors' -> int8xor(key, baseline)::text)::real)
    from aether.facts
    where workflow = (select aether.find_workflow(args))
        and int8xor(key, baseline) = any(array(select jsonb_object_keys(args -> 'vectors')::bigint))
    order by baseline, group_key, key for key share skip locked
    on conflict (workflow, baseline, group_key, key) do update set model = excluded.model, vector = excluded.vector;
    select '{}'::jsonb;
$$;

-- The facts nearest to args' unit `vector`. Models differ in the cosine similarity of unrelated texts, so besides
-- passing min_similarity, a match must be nearer to the best one than to the median.
create function aether.api_similar_facts(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    min_similarity constant float8 := 0.25;
    query_vector constant real[] := array(select jsonb_array_elements(args -> 'vector')::real);
begin
    return to_jsonb(array(
        with similarities as materialized (
            select fact, (select sum(x::float8 * y) from unnest(vector, query_vector) as pair (x, y)) as similarity
            from aether.select_embeddable_facts(args - 'vector') where cardinality(vector) = cardinality(query_vector)
        )
        select aether.serialize_fact(fact) || jsonb_build_object('similarity', round(similarity::numeric, 3))
        from similarities
        where similarity >= (
            select greatest(
                min_similarity, (max(similarity) + percentile_cont(0.5) within group (order by similarity)) / 2
            )
            from similarities
        )
        order by similarity desc, (fact).fact_id limit (args -> 'limit')::integer
    ));
end $$;
