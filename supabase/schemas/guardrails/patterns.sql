-- Validating regular expressions, so that matching takes time linear in the length of the value.

-- Raises an error unless Postgres matches `pattern` in linear time and compiles it quickly. A back-reference makes it
-- backtrack, a lookaround with a quantifier rescans the value at each position, and a bound such as {50} copies its
-- operand. `is_anchored` is true if the pattern is tried only at the start of the value.
create function aether.validate_pattern(pattern text, is_anchored boolean) returns void
language plpgsql immutable set search_path = '' as $$
declare
    max_size constant integer := 2500;
    -- Compile time grows faster with optional items and with constraints than with characters.
    optional_size constant integer := 7;
    constraint_size constant integer := 25;
    options constant text := coalesce(substring(pattern from '^(?:\*\*\*:)?\(\?([a-z]+)\)'), '');
    token_pattern constant text := concat_ws(
        '|', '\\c.|\\.', '\[\^?\]?(?:\[:[^]]*:\]|\[\.[^]]*\.\]|\[=[^]]*=\]|\\c.|\\.|[^]\\])*\]', '\(\?#[^)]*\)',
        '\(\?(?:[:=!]|<[=!])', '(?:[*+?]|\{[0-9,\s]+\})\??', case when options ~ 'x' then '#[^\n]*' end, '.'
    );
    token text;
    previous_token text := '';
    group_sizes numeric[] := '{0}'::numeric[]; -- a stack, with the innermost open group first
    item_size numeric := 0;
    added_size numeric;
    lookaround_depth integer; -- the stack depth inside the open lookaround
    -- A lookahead at the start of the value is evaluated once, so it may contain quantifiers.
    is_at_start boolean := is_anchored and options !~ '[mnw]';
begin
    if options ~ '[be]' then
        raise exception 'the regular expression options b and e are not supported';
    end if;
    for token in
        select (regexp_matches(regexp_replace(pattern, '^(\*\*\*:)?(\(\?[a-z]+\))?', ''), token_pattern, 'g'))[1]
    loop
        added_size := 0;
        if token ~ '^\\[1-9]' then
            raise exception 'the back-reference % is not allowed, because matching would not take linear time', token;
        elsif token in ('(', '(?:', '(?=', '(?!', '(?<=', '(?<!') then
            if token not in ('(', '(?:') and lookaround_depth is not null then
                raise exception 'nested lookarounds are not allowed, because matching would not take linear time';
            elsif token not in ('(', '(?:') then
                lookaround_depth := cardinality(group_sizes) + 1;
            end if;
            is_at_start := is_at_start and lookaround_depth is not null and token not in ('(?<=', '(?<!');
            group_sizes := 0::numeric || group_sizes;
        elsif token = ')' and cardinality(group_sizes) > 1 then
            item_size := group_sizes[1] + case
                when lookaround_depth = cardinality(group_sizes) then constraint_size
                when previous_token in ('|', '(', '(?:') then optional_size else 0
            end;
            added_size := item_size;
            lookaround_depth := nullif(lookaround_depth, cardinality(group_sizes));
            group_sizes := group_sizes[2:];
        elsif token ~ '^([*+?]|\{\s*[0-9])' then
            if lookaround_depth is not null and not is_at_start and token ~ '^[*+]|,\s*\}' then
                raise exception 'a lookaround may contain % only as a lookahead at the start of an anchored pattern, '
                    'because matching would not take linear time', token;
            end if;
            added_size := item_size * (greatest(substring(token from '([0-9]+)[\s,]*\}')::numeric, 1) - 1)
                + case when token ~ '^([*?]|\{\s*0)' then optional_size else 0 end;
        elsif not (token ~ '^\(\?#' or options ~ 'x' and token ~ '^[#\s]') then
            item_size := case
                when token ~ '^([$^]|\\[AmMyYZ]|\[\[:[<>]:\]\])$' then constraint_size
                when token = '|' and previous_token in ('|', '(', '(?:') then optional_size else 1
            end;
            added_size := item_size;
            is_at_start := is_at_start and (lookaround_depth is not null or token = '^');
        end if;
        group_sizes[1] := group_sizes[1] + added_size;
        if group_sizes[1] > max_size then
            raise exception 'the regular expression is too large once its bounds are expanded; use * or + instead';
        end if;
        previous_token := token;
    end loop;
end $$;

-- Validates the pattern of each like_regex in a JSON path. A pattern with the flag q is literal text.
create function aether.validate_path_patterns(path text) returns void
language plpgsql immutable set search_path = '' as $$
begin
    perform aether.validate_pattern(pattern, pattern ~ '^(\(\?i\))?\^' and flags !~ 'm')
    from (
        select parts[1]::jsonpath::text::jsonb #>> '{}' as pattern, coalesce(parts[2], '') as flags
        -- The last alternative skips other strings, which may contain the keyword.
        from regexp_matches(
            path, 'like_regex\s*("(?:\\.|[^"\\])*")(?:\s*flag\s*"([^"]*)")?|"(?:\\.|[^"\\])*"', 'gi'
        ) as parts
        where parts[1] is not null
    ) as path_patterns
    where flags !~ 'q';
end $$;
