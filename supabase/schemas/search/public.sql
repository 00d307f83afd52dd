-- Text search for queries written in SQL. The tokenizer mirrors aether/text_search.py, and a test keeps the two equal.

-- The folded words of a text.
create function aether.split_words(source text) returns text[]
language plpgsql immutable strict set search_path = '' as $$
declare
    ignored constant text := '[\u00ad\u0300-\u036f'
        '\u0591-\u05bd\u05c1\u05c2\u064b-\u065f\u0670\u200c\u200d\ufe00-\ufe0f]';
    separator constant text := '[\u0001-/:-@\[-`{-\u00bf\u00d7\u00f7\u02bc\u05be\u060c\u061b\u061f\u06d4\u0964\u0965'
        '\u2000-\u25ff\u27c0-\u2bff\u2e00-\u2e7f\u3000-\u3004\u3008-\u303f\u30fb\ufe10-\ufe6f\ufeff\ufffd]';
    single_character_word constant text := '[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3041-\u30fa'
        '\u30fc-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff\uac00-\ud7a3\u2600-\u27bf\U0001f000-\U0001faff]';
    -- In a Turkish locale, lower() turns I into ı, which translate() then maps to i.
    folded text := lower(regexp_replace(normalize(source, nfkd), ignored, '', 'g'));
begin
    folded := translate(replace(replace(replace(folded, 'ß', 'ss'), 'æ', 'ae'), 'œ', 'oe'), 'ςıøłđ', 'σiold');
    folded := regexp_replace(normalize(folded, nfc), separator, ' ', 'g');
    return array_remove(string_to_array(regexp_replace(folded, single_character_word, ' \& ', 'g'), ' '), '');
end $$;

-- The `phrases` of a query: each quoted part, and each other part without spaces.
create function aether.parse_text_query(query text) returns jsonb
language sql immutable strict set search_path = '' as $$
    select coalesce(jsonb_agg(distinct to_jsonb(words)), '[]')
    from (values ('["“”„«»「」＂](.*?)["“”„«»「」＂]')) as pattern (quoted),
        lateral (
            select (regexp_matches(query, quoted, 'g'))[1]
            union all
            select regexp_split_to_table(
                regexp_replace(query, quoted, ' ', 'g'), '[ \t\r\n\u00a0\u3000\u3001\u3002\uff0c]'
            )
        ) as parts (part),
        aether.split_words(part) as words
    where cardinality(words) > 0;
$$;

-- The rows of aether_search for one workflow. Signed-in users may execute it, but only through aether_search: they
-- cannot name a function in this schema.
create function aether.search_workflow(
    p_workflow bigint, query text, since timestamptz, until timestamptz, max_runs integer
) returns table (run_id text, attempt_id text, started_at timestamptz, input_preview text, output_preview text)
language plpgsql stable security definer set search_path = '' set jit = off as $$
begin
    if length(query) > 500 or (max_runs between 1 and 10000) is not true then
        raise invalid_parameter_value
        using message = 'query must have at most 500 characters, and max_runs must be between 1 and 10000';
    end if;
    if p_workflow is null then
        return;
    end if;
    return query
    select aether.get_run_id(id), id, t.started_at, t.input_preview, t.output_preview
    from unnest(aether.find_runs_by_text(p_workflow, jsonb_build_object(
        'phrases', aether.parse_text_query(coalesce(query, '')), 'since', since, 'until', until
    ), max_runs)) as id,
        lateral (select * from aether.run_texts as r where r.workflow = p_workflow and r.run_id = id offset 0) as t;
end $$;

-- It runs as its caller, so the row-level security of aether.workflows decides which workflows it searches. The names
-- in a `begin atomic` body are resolved when it is created, so the caller needs no usage on the schema aether.
create function public.aether_search(
    tenant_id text, workflow_id text, query text, since timestamptz default null, until timestamptz default null,
    max_runs integer default 50
) returns table (run_id text, attempt_id text, started_at timestamptz, input_preview text, output_preview text)
language sql stable set search_path = ''
begin atomic
    select matched.run_id, matched.attempt_id, matched.started_at, matched.input_preview, matched.output_preview
    from aether.search_workflow((
        select w.id from aether.workflows as w
        where w.tenant_id = $1 and w.workflow_id = $2
    ), $3, $4, $5, $6) as matched;
end;
comment on function public.aether_search is 'The newest runs of a workflow whose content matches a text query.';
