-- Compiling and evaluating the JSON path of a condition. Amounts often arrive as text (a Decimal does), and Postgres
-- compares text alphabetically, so each comparison is rewritten to read its operands as numbers.

-- Matches text that denotes an amount but is not a plain number: "$500", "1,000.00", "1_000" or "1e001".
create function aether.get_formatted_number_pattern() returns text
language sql immutable set search_path = '' as $$
    select '^\s*[-+]?([$€£¥₹]\s*[-+]?[0-9][0-9,.]*|[0-9][0-9,.]*\s*[$€£¥₹]|[0-9]+([,_][0-9]+)+(\.[0-9]*)?'
        '|[0-9]+(\.[0-9]+)+,[0-9]+|[0-9.]+[eE][-+]?0[0-9]+)\s*$';
$$;

-- Returns a valid path without its mode, comments and optional whitespace, with quoted keys, and with a space on both
-- sides of each binary operator. Postgres's own output is not equivalent: it omits the parentheses of
-- ($.a - $.b).abs() < 1.
create function aether.normalize_json_path(path text) returns text
language plpgsql immutable set search_path = '' as $$
declare
    word_character constant text := '[^][?%$.{}()|&!=<>@#,*:+/\\" \t\n\r\f-]';
    token_pattern constant text := concat_ws(
        '|', '"(?:\\.|[^"\\])*"', '/\*(?:[^*]|\*+[^*/])*\*+/', '(?:[0-9][0-9_]*\.?|\.[0-9])[0-9_]*(?:[eE][-+]?[0-9]+)?',
        format('(?:%s|\\u\{\w+\}|\\.)+', word_character), '[=!<>]=|<>|&&|\|\||\*\*|[^ \t\n\r\f]'
    );
    tokens constant text[] := array(
        select parts[1] from regexp_matches(path, token_pattern, 'g') as parts where not starts_with(parts[1], '/*')
    );
    normalized text := '';
    expects_operand boolean;
begin
    for i in 2..cardinality(tokens) loop
        expects_operand := strpos(' ([{.,+-!', right(normalized, 1)) > 0;
        normalized := normalized || case
            when tokens[i] = '<>' then ' != '
            when tokens[i] in ('==', '!=', '<', '<=', '>', '>=', '&&', '||', '/', '%')
                or tokens[i] in ('+', '-', '*') and not expects_operand then ' ' || tokens[i] || ' '
            when tokens[i] ~ '^\.[0-9]' then '0' || tokens[i]
            when tokens[i] ~ '^[0-9_]+\.$' then tokens[i] || '0'
            when tokens[i] !~ ('^(\\|' || word_character || ')') then tokens[i]
            when tokens[i - 1] = '.' and tokens[i + 1] = '(' then lower(tokens[i])
            when tokens[i - 1] = '.' then '"' || tokens[i] || '"'
            when expects_operand then tokens[i]
            else ' ' || tokens[i]
        end;
    end loop;
    return normalized;
end $$;

-- Rewrites one comparison. Operands that cannot be compared make it unknown, which no negation turns into true.
-- `literal_number` is the number that a string literal among the operands spells.
create function aether.compile_comparison(left_operand text, operator text, right_operand text, literal_number numeric)
returns text
language plpgsql immutable set search_path = '' as $$
declare
    utc_time_pattern constant jsonb := to_jsonb('^[0-9]{4}-[0-9-]{5}T[0-9:]{8}(\.[0-9]+)?Z$'::text);
    unknown_predicate constant text := '1 == ""';
    operands constant text[] := array[left_operand, right_operand];
    is_equality constant boolean := operator in ('==', '!=');
    base_operator constant text := case when is_equality then '==' else operator end;
    as_written constant text := concat_ws(' ', left_operand, base_operator, right_operand);
    as_numbers constant text := regexp_replace(
        format('(%s).double() %s (%s).double()', left_operand, base_operator, right_operand),
        '\(("<[0-9]+>")\)', coalesce('(' || literal_number || ')', '\&')
    );
    either_matches constant text := '(exists((%s)?(@ like_regex %3$s)) || exists((%2$s)?(@ like_regex %3$s)))';
    negation constant text := case when operator = '!=' then '!' end;
    numeric_branch text := as_numbers;
    text_branch text;
begin
    if operands && '{true,false,null}' or as_written ~ '\.(date|time)\w*<[0-9]+>( |$)' then
        return concat_ws(' ', left_operand, operator, right_operand);
    elsif left_operand ~ '^[-+0-9]| ' or right_operand ~ '^[-+0-9]| ' then -- a number or an arithmetic expression
        return format('%s(%s)', negation, as_numbers);
    elsif not is_equality then
        -- ISO 8601 text is compared as times. Before Postgres 17, datetime() does not accept the suffix Z.
        text_branch := format(
            '%1$s && %2$s || !(%1$s) && (%3$s).datetime() %4$s (%5$s).datetime()',
            format(
                'exists((%s)?(@ like_regex %3$s)) && exists((%2$s)?(@ like_regex %3$s))',
                left_operand, right_operand, utc_time_pattern
            ),
            as_written, left_operand, operator, right_operand
        );
    else
        -- Text may be an identifier, so "007" is neither equal nor unequal to "7". The same holds for a string literal
        -- and another spelling of its number.
        numeric_branch := format(
            '%1$s && !((%1$s) is unknown) || %2$s && (%3$s)', as_written, as_numbers,
            concat_ws(' || ', unknown_predicate, case when literal_number is null then
                '!' || format(either_matches, left_operand, right_operand, '"^0[0-9e]"')
            end)
        );
        text_branch := format('%s || %s && %s', as_written, unknown_predicate, format(
            either_matches, left_operand, right_operand, to_jsonb(aether.get_formatted_number_pattern())
        ));
    end if;
    return format(
        '%s(!((%2$s) is unknown) && (%3$s) || (%2$s) is unknown && (%4$s))',
        negation, as_numbers, numeric_branch, text_branch
    );
end $$;

-- Rewrites a path so that comparisons and arithmetic read text as numbers. Strings and bracketed groups are replaced by
-- the placeholder <n>, innermost first, so that each group is a flat list of terms.
--
-- A filter drops an item for which its predicate is unknown. The variable $strictness makes it keep the item instead:
-- from 1 if the filter reads numbers, and at 2 in every filter.
create function aether.compile_json_path(path text) returns text
language plpgsql immutable set search_path = '' as $$
declare
    max_compiled_length constant integer := 200000;
    fragments text[] := '{}'::text[]; -- the text of each placeholder
    open_groups text[] := array['']; -- a stack, with the innermost open group first
    token text;
    fragment text;
    term text;
    operands text[];
    string_literal text;
begin
    for token in
        select (regexp_matches(
            '(' || aether.normalize_json_path(path) || ')', '"(?:\\.|[^"\\])*"|[][(){}]|[^][(){}"]+', 'g'
        ))[1]
    loop
        if token in ('(', '[', '{') then
            open_groups := token || open_groups;
            continue;
        elsif token not in (')', ']', '}') and not starts_with(token, '"') then
            open_groups[1] := open_groups[1] || token;
            continue;
        elsif starts_with(token, '"') then
            -- The quotes stay outside the placeholder, so that a string literal can be recognized.
            fragments := fragments || substr(token, 2, length(token) - 2);
            open_groups[1] := open_groups[1] || format('"<%s>"', cardinality(fragments));
            continue;
        end if;
        fragment := substr(open_groups[1], 2);
        if token = ')' then
            fragment := '';
            foreach term in array regexp_split_to_array(substr(open_groups[1], 2), ' (?=&&|\|\|)|(?<=&&|\|\|) ') loop
                term := regexp_replace(term, '\.(abs|floor|ceiling)<', '.double().\1<', 'g');
                term := regexp_replace(term, '([$@<][^ ]*)(?= [-+*/%] )', '\1.double()', 'g');
                term := regexp_replace(term, '( [-+*/%] -?|(?:^| )[-+])([$@<][^ ]*)', '\1\2.double()', 'g');
                operands := regexp_match(term, '^(.*) (==|!=|<=?|>=?) (.*)$');
                string_literal := fragments[substring(term from '(?:^| )"<([0-9]+)>"(?: |$)')::integer];
                fragment := concat(fragment, ' ', case
                    when operands is null then term
                    -- Equality with a string literal that has no digit is not about numbers.
                    when operands[2] in ('==', '!=') and string_literal !~ '[0-9]' then term
                    else aether.compile_comparison(
                        operands[1], operands[2], operands[3], aether.parse_number(string_literal)
                    )
                end);
            end loop;
        end if;
        fragment := (
            select string_agg(coalesce(fragments[parts[1]::integer], parts[2]), '' order by part_index)
            from regexp_matches(fragment, '<([0-9]+)>|(<|[^<]+)', 'g') with ordinality as split (parts, part_index)
        );
        if open_groups[2] like '%?' then
            -- After .** a filter also receives objects and arrays, which it cannot compare.
            fragment := format(
                '%1$s || $strictness >= %2$s && (%1$s) is unknown', fragment,
                case when strpos(fragment, '.double(') > 0 and open_groups[2] !~ '\*\*(<[0-9]+>)?\?$' then 1 else 2 end
            );
        end if;
        if length(fragment) > max_compiled_length then
            raise exception 'path has too many comparisons or nested filters; split it into several conditions';
        end if;
        fragments := fragments || concat(left(open_groups[1], 1), fragment, token);
        open_groups := open_groups[2:];
        open_groups[1] := open_groups[1] || format('<%s>', cardinality(fragments));
    end loop;
    return 'strict ' || fragments[cardinality(fragments)];
end $$;

-- Whether `arguments` satisfy a compiled path. Null if the path is unknown, or if its result depends on an item that a
-- filter cannot test.
create function aether.evaluate_json_path(arguments jsonb, path jsonpath, strictness integer) returns boolean
language plpgsql stable set search_path = '' as $$
declare
    without_untested constant jsonb := coalesce(
        jsonb_path_query_first_tz(arguments, path, '{"strictness": 0}', true), 'false'
    );
    with_untested constant jsonb := coalesce(
        jsonb_path_query_first_tz(arguments, path, jsonb_build_object('strictness', strictness), true), 'false'
    );
begin
    return case
        when 'null' not in (without_untested, with_untested)
            and (without_untested = 'false') = (with_untested = 'false') then with_untested <> 'false'
    end;
end $$;

-- Whether `arguments` satisfy a compiled path. double() rounds text to 15 digits but keeps a JSON number exact, so
-- longer numbers are unquoted first. If that leaves the result unknown, the path uses one of them as text.
create function aether.matches_json_path(arguments jsonb, path jsonpath) returns boolean
language plpgsql stable set search_path = '' as $$
declare
    long_number constant text := '(?<=[ []) "[ ]* (?:\+|(-))? (?=[0-9.]{16}) 0* ((?:0|[1-9][0-9]{0,99})'
        '(?:\.[0-9]{1,99})? (?:[eE][-+]?[0-9][0-9]?)?) [ ]*" (?!:)';
    result boolean;
begin
    if arguments::text ~ '[0-9.]{16}' and path::text ~ '\.double\(' and path::text !~ '\.type\(' then
        result := aether.evaluate_json_path(regexp_replace(arguments::text, long_number, '\1\2', 'gx')::jsonb, path, 2);
    end if;
    return coalesce(result, aether.evaluate_json_path(arguments, path, 1), false);
end $$;
