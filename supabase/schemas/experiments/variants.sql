-- Experiments: two variants of a workflow, compared on outcomes and behaviour.

-- Parses a period in the format start/end, where either bound may be empty.
create function aether.parse_period(period_text text) returns tstzrange
language plpgsql stable set search_path = '' as $$
declare
    bounds constant text[] := string_to_array(period_text, '/', '');
begin
    if cardinality(bounds) <> 2 then
        raise data_exception;
    end if;
    return tstzrange(bounds[1]::timestamptz, bounds[2]::timestamptz);
exception when data_exception then
    perform aether.raise_api_error(
        422, 'invalid_request', format('%s is not a period; write start/end, the earlier first', to_json(period_text))
    );
    return null;
end $$;

-- A fact of the dimension `prompt` as name:version, or as the one of the two that it has.
create function aether.format_prompt_fact(fact text) returns text
language sql immutable set search_path = '' as $$
    select concat_ws(':', nullif(split_part(fact, E'\t', 2), ''), nullif(split_part(fact, E'\t', 3), ''));
$$;

-- The facts that a prompt variant may stand for: a version, with its names in the newest runs, or name:version.
create function aether.find_prompt_facts(p_workflow bigint, variant text, max_runs integer) returns text[]
language sql stable set search_path = '' as $$
    select array(
        select fact
        from unnest(aether.find_runs(
                p_workflow, jsonb_build_object('terms', aether.build_term_query('prompt', variant)), max_runs
            )) as matched (id),
            unnest((select facts from aether.runs where workflow = p_workflow and run_id = id)) as fact
        where fact ^@ E'prompt\t' and split_part(fact, E'\t', 3) = variant
        union
        select E'prompt\t' || overlay(variant placing E'\t' from index)
        from generate_series(1, least(length(variant), 300)) as index where substr(variant, index, 1) = ':'
    );
$$;

-- The facts of the prompts that are named in prompt_facts, with this version, if any run has them.
create function aether.find_prompts_with_version(p_workflow bigint, prompt_facts text[], version text) returns text[]
language sql stable set search_path = '' as $$
    select array(
        select fact
        from unnest(prompt_facts) as named, concat_ws(E'\t', 'prompt', split_part(named, E'\t', 2), version) as fact
        where exists (
            select from aether.runs
            where workflow = p_workflow and terms @@ aether.build_term_query('prompt', version) and fact = any(facts)
        )
    );
$$;

create function aether.list_common_prompt_names(facts_a text[], facts_b text[]) returns text[]
language sql immutable set search_path = '' as $$
    select array(select split_part(unnest(facts_a), E'\t', 2) intersect select split_part(unnest(facts_b), E'\t', 2));
$$;

-- The ids of the newest runs with one prompt and not the other. A version without a name refers to the prompts that
-- have had both versions, if there are any, because another prompt of the same run may still be at the old version.
create function aether.find_prompt_runs(
    p_workflow bigint, variant text, other_variant text, p_environment text, max_runs integer, period tstzrange
) returns text[]
language plpgsql stable set search_path = '' set plan_cache_mode = force_custom_plan as $$
declare
    own_facts text[] := aether.find_prompt_facts(p_workflow, variant, max_runs);
    other_facts text[] := aether.find_prompt_facts(p_workflow, other_variant, max_runs);
    common_names text[] := aether.list_common_prompt_names(own_facts, other_facts);
    version_terms tsquery;
begin
    -- In the newest runs, only the unchanged prompt may still have the old version.
    if cardinality(common_names) = 0 then
        select own_facts || aether.find_prompts_with_version(p_workflow, other_facts, variant),
            other_facts || aether.find_prompts_with_version(p_workflow, own_facts, other_variant)
        into own_facts, other_facts;
        common_names := aether.list_common_prompt_names(own_facts, other_facts);
    end if;
    if cardinality(common_names) > 0 then
        own_facts := array(select f from unnest(own_facts) as f where split_part(f, E'\t', 2) = any(common_names));
        other_facts := array(select f from unnest(other_facts) as f where split_part(f, E'\t', 2) = any(common_names));
    elsif cardinality(own_facts) = 0 then
        return array[]::text[];
    end if;
    select string_agg(aether.build_term_query('prompt', split_part(fact, E'\t', 3))::text, ' | ')::tsquery
    into version_terms from unnest(own_facts) as fact;
    return array(
        select run_id from aether.runs
        where workflow = p_workflow and terms @@ version_terms and environment = coalesce(p_environment, environment)
            and facts && own_facts and not facts && other_facts and started_at <@ period
        order by started_at desc, run_id desc limit max_runs
    );
end $$;

-- The ids of the newest runs of one variant, excluding runs that match both, such as a run that used both models.
create function aether.find_variant_runs(
    p_workflow bigint, p_by text, variant text, other_variant text, p_environment text, max_runs integer,
    time_range tstzrange
) returns text[]
language plpgsql stable set search_path = '' as $$
declare
    terms tsquery := case when p_environment is not null then aether.build_term_query('environment', p_environment) end;
    period tstzrange := time_range;
begin
    if p_by = 'period' then
        period := aether.parse_period(variant);
        if period && aether.parse_period(other_variant) then
            perform aether.raise_api_error(422, 'invalid_request', 'b: the two periods overlap');
        end if;
        period := period * time_range;
    elsif p_by = 'prompt' then
        return aether.find_prompt_runs(p_workflow, variant, other_variant, p_environment, max_runs, period);
    elsif p_by in ('version', 'model', 'environment', 'tag') then
        terms := coalesce(terms, aether.build_term_query(p_by, variant))
            && aether.build_term_query(p_by, variant) && !!aether.build_term_query(p_by, other_variant);
    else
        perform aether.raise_api_error(
            422, 'invalid_request', 'by: choose version, model, prompt, environment, tag or period'
        );
    end if;
    return case when isempty(period) then '{}' else aether.find_runs(
        p_workflow, jsonb_build_object('since', lower(period), 'until', upper(period), 'terms', terms), max_runs
    ) end;
end $$;

-- What pairs a run with those of the other variant: its case_id, as a field or in its metadata, or else its input.
-- Only steps have references to shared values, so the body needs no expansion. An archived body has the key.
create function aether.get_case_key(body json) returns text
language sql immutable set search_path = '' as $$
    select coalesce(
        "aether.case_key", 'case:' || nullif(coalesce(case_id, metadata ->> 'case_id'), ''),
        'input:' || encode(sha256(convert_to(nullif(nullif(input_payload, '""'), '{}')::text, 'UTF8')), 'base64')
    )
    from json_to_record(body) as run ("aether.case_key" text, case_id text, metadata json, input_payload jsonb);
$$;

-- Compares two variants of a workflow. args has the fields of aether.wire.comparison.ComparisonQuery,
-- and optionally a time range.
create function aether.compare_variants(args jsonb) returns setof aether.metric_comparison
language sql stable set search_path = '' as $$
    select aether.compare_trials(workflow_key, array(
        select (
            side.is_b, aether.get_case_key(r.body), r.status = 'success', r.step_count, r.latency_ms,
            r.input_tokens + r.output_tokens, r.cost_usd, aether.serialize_scores(workflow_key, id), r.facts, r.measures
        )::aether.compared_trial
        from (values (false, query.a, query.b), (true, query.b, query.a)) as side (is_b, variant, other_variant),
            unnest(aether.find_variant_runs(
                workflow_key, query.by, side.variant, side.other_variant, query.environment, query.max_runs,
                aether.get_time_range(args)
            )) as matched (id),
            lateral (select * from aether.runs where workflow = workflow_key and run_id = matched.id offset 0) as r
    ), args)
    from aether.find_workflow(args) as workflow_key,
        jsonb_to_record(args) as query (by text, a text, b text, environment text, max_runs integer);
$$;

create function public.aether_compare(
    tenant_id text, workflow_id text, by text, a text, b text, environment text default null,
    confidence float8 default 0.95, tolerance float8 default 0.02, lower_is_better text[] default '{}',
    max_runs integer default 2000, allowance float8 default 0.2, min_score text[] default '{}',
    gate_on text[] default '{}', ignore text[] default '{}', strict boolean default false
) returns table (
    "group" text, metric text, unit text, runs_a bigint, runs_b bigint, value_a float8, value_b float8,
    difference float8, low float8, high float8, p_value float8, verdict text, gate text, paired_cases bigint,
    detectable_difference float8, threshold float8
)
language sql stable security definer
set search_path = '' set timezone = 'UTC' set jit = off set work_mem = '32MB' set extra_float_digits = 1 as $$
    select * from aether.compare_variants(jsonb_build_object(
        'tenant_id', tenant_id, 'workflow_id', workflow_id, 'by', by, 'a', a, 'b', b, 'environment', environment,
        'confidence', confidence, 'tolerance', tolerance, 'lower_is_better', lower_is_better, 'max_runs', max_runs,
        'allowance', allowance, 'min_score', min_score, 'gate_on', gate_on, 'ignore', ignore, 'strict', strict
    ));
$$;

comment on function public.aether_compare is 'Compares variant b of a workflow with variant a.';

create function aether.api_compare(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select coalesce(jsonb_agg(metric_row), '[]') from aether.compare_variants(args) as metric_row;
$$;

-- The available variants: each version, model, prompt, environment and tag of the newest 5,000 runs. A prompt is listed
-- as name:version where the workflow has several prompts.
create function aether.api_variants(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    with recent_runs as (
        select terms, facts, started_at from aether.runs where workflow = (select aether.find_workflow(args))
        order by started_at desc limit 5000
    ),
    prompts as (
        select fact, started_at from recent_runs, unnest(facts) as fact where fact ^@ E'prompt\t' and fact !~ '\t$'
    ),
    run_terms (term, started_at) as (
        select term, started_at from recent_runs, unnest(tsvector_to_array(terms)) as term where not term ^@ 'prompt='
        union all
        select 'prompt=' || case
            when (select count(distinct split_part(fact, E'\t', 2)) > 1 from prompts)
                then aether.format_prompt_fact(fact)
            else split_part(fact, E'\t', 3)
        end collate "default", started_at
        from prompts
    ),
    variant_counts as (
        select split_part(term, '=', 1) as by, substring(term from '=(.*)') as value, count(*) as runs,
            min(started_at) as first_seen, max(started_at) as last_seen
        from run_terms
        group by term
        having split_part(term, '=', 1) in ('version', 'model', 'prompt', 'environment', 'tag')
        order by 3 desc, term limit 500
    )
    select jsonb_build_object('items', coalesce(jsonb_agg(variant_counts order by first_seen, value), '[]'))
    from variant_counts;
$$;
