-- SQL predicates on aether.text_segments for a query. A phrase is a JSON array of folded words. The hashes and codes
-- mirror text_index.py. Only numbers are interpolated into the predicates.

-- The CRC-32 of a word's UTF-8 bytes, which Postgres provides only from version 18.
create function aether.hash_word(word text) returns bigint
language plpgsql immutable strict set search_path = '' as $$
declare
    encoded constant bytea := convert_to(word, 'UTF8');
    checksum bigint := 4294967295;
begin
    for byte_index in 0..length(encoded) - 1 loop
        checksum := checksum # get_byte(encoded, byte_index);
        for bit_index in 1..8 loop
            checksum := (checksum >> 1) # (3988292384 * (checksum & 1));
        end loop;
    end loop;
    return checksum # 4294967295;
end $$;

create function aether.list_phrase_words(phrase jsonb) returns table (word_index bigint, word text, word_hash integer)
language sql immutable set search_path = '' as $$
    select ordinality, value, aether.hash_word(value)::bit(32)::integer
    from jsonb_array_elements_text(phrase) with ordinality;
$$;

-- True for every segment that has the phrase, and for about 1% of the others for each word pair that they lack.
create function aether.build_signature_predicate(phrase jsonb) returns text
language sql immutable set search_path = '' as $$
    with pairs as (
        select aether.hash_word(lag(word) over (order by word_index) || word) as hash
        from aether.list_phrase_words(phrase)
    )
    select coalesce(string_agg(
        format('signature[1 + %s %% cardinality(signature)] & %2$L::bigint = %2$L::bigint', hash >> 12, mask), ' and '
    ), 'true')
    from pairs, lateral (
        select bit_or(1::bigint << (((hash & 4095) + 1) * multiplier % 65521 % 64)::integer) as mask
        from unnest(array[40503, 30011, 20929, 51787, 11689]) as multiplier
    ) as pattern
    where hash is not null;
$$;

-- True for the workflow's segments that have the words of the phrase. It uses the word index.
create function aether.build_word_predicate(p_workflow bigint, phrase jsonb) returns text
language sql immutable set search_path = '' as $$
    select format(
        '(word_hashes || (workflow %% 2147483647)::integer) @> %L::integer[]',
        array_agg(word_hash) || (p_workflow % 2147483647)::integer
    )
    from aether.list_phrase_words(phrase);
$$;

-- The exact test. The subquery fetches word_hashes from TOAST storage once, and only if the signature matches.
create function aether.build_phrase_predicate(phrase jsonb) returns text
language sql immutable set search_path = '' as $$
    select format(
        'case when %s then exists (select from (select word_hashes[:] as hashes offset 0) as fetched where %s) end',
        aether.build_signature_predicate(phrase),
        format(case when count(*) = 1 then '%s is not null' else 'strpos(word_sequence, %s) > 0' end, string_agg(
            format('chr(1 + array_position(hashes, %L::integer) %% 55000)', word_hash), ' || ' order by word_index
        ))
    )
    from aether.list_phrase_words(phrase);
$$;

-- True for a row of aether.run_texts, named candidate, if each phrase is in one of its segments.
create function aether.build_run_predicate(phrases jsonb) returns text
language sql immutable set search_path = '' as $$
    select string_agg(format($q$
        (select true from unnest(candidate.segment_ids) as segment_id, lateral (
            select * from aether.text_segments where workflow = candidate.workflow and id = segment_id offset 0
        ) as segment where %s limit 1)
    $q$, aether.build_phrase_predicate(phrase)), ' and ')
    from jsonb_array_elements(phrases) as phrase;
$$;
