select aether.begin_migration();

SET local check_function_bodies = off;

DROP FUNCTION "aether"."matches_json_path"(jsonb, text);

CREATE OR REPLACE FUNCTION aether.compile_comparison (
  left_operand   text,
  operator       text,
  right_operand  text,
  literal_number numeric
)
  RETURNS text
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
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
end $function$;

CREATE OR REPLACE FUNCTION aether.compile_json_path (
  path text
)
  RETURNS text
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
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
end $function$;

CREATE OR REPLACE FUNCTION aether.describe_rule_expectation (
  rule_row aether.rule
)
  RETURNS jsonb
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    max_length constant integer := 1000;
    settings constant jsonb := (rule_row.spec - '{action,armed,learns,pattern,compiled_path}'::text[]) || case
        when rule_row.spec ? 'learns' then jsonb_build_object('learned', aether.get_learned_names(rule_row)) else '{}'
    end;
begin
    return case
        when length(settings::text) > max_length then to_jsonb(left(settings::text, max_length) || '...')
        else settings
    end;
end $function$;

CREATE OR REPLACE FUNCTION aether.evaluate_json_path (
  arguments  jsonb,
  path       jsonpath,
  strictness integer
)
  RETURNS boolean
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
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
end $function$;

CREATE OR REPLACE FUNCTION aether.find_condition_violations (
  p_workflow bigint,
  rules      aether.rule[],
  subjects   aether.subject[]
)
  RETURNS SETOF aether.violation
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    redaction_pattern constant text := '\[(masked|truncated|uncaptured)\]';
    formatted_number_pattern constant text := aether.get_formatted_number_pattern();
    specs constant jsonb[] := array(select spec from unnest(rules));
    paths constant jsonpath[] := array(select (spec ->> 'compiled_path')::jsonpath from unnest(rules));
begin
    return query
    with evaluated_conditions as (
        select subject_index, rule_index, step_id, spec, value, arguments, case
            when spec ? 'error' then 'invalid_condition'
            when spec ? 'path' then case
                when arguments::text ~ redaction_pattern and exists (
                    select from jsonb_each_text(arguments) as argument
                    where argument.value ~ redaction_pattern
                        and (strpos(spec ->> 'path', argument.key) > 0 or spec ->> 'path' ~ '\$\.\*')
                ) then 'arguments_redacted'
                when not aether.matches_json_path(arguments, paths[rule_index]) then 'path_mismatch'
            end
            when value is null then case when spec -> 'optional' is distinct from 'true' then 'missing' end
            when jsonb_typeof(value) in ('object', 'array') then 'not_scalar'
            when jsonb_typeof(value) = 'string' and value #>> '{}' ~ redaction_pattern then 'value_redacted'
            when amount is null and spec ?| '{min,max}' then 'not_number'
            when amount > (spec -> 'max')::numeric then 'above_max'
            when amount < (spec -> 'min')::numeric then 'below_min'
            when not spec -> 'one_of' @> value and (spec -> 'one_of' @> to_jsonb(amount)) is not true
                and not spec -> 'one_of' ? (value #>> '{}') then 'not_allowed'
            when spec -> 'none_of' @> value or spec -> 'none_of' @> to_jsonb(amount)
                or spec -> 'none_of' ? (value #>> '{}') then 'forbidden'
            -- The list may spell the number differently, as "60.00" for 60. double() rounds, so it only preselects.
            when amount is not null and spec ? 'none_of' and amount in (
                select aether.parse_number(listed #>> '{}') from jsonb_path_query(
                    spec, '$.none_of[*] ? ((@.double() - $amount).abs() <= $amount.abs() * 1e-13)',
                    jsonb_build_object('amount', amount), true
                ) as listed
            ) then 'forbidden'
            -- "1,000" cannot be compared with a forbidden 1000, and no other text with a list of numbers only.
            when amount is null and spec @? '$.none_of[*] ? (exists(@.double()))' and (
                value #>> '{}' ~ formatted_number_pattern or not spec @? '$.none_of[*] ? (@.type() != "number")'
            ) then 'not_number'
            when value #>> '{}' !~ (spec ->> 'pattern') then 'pattern_mismatch'
        end as failure_code
        from aether.read_arguments(p_workflow, rules, 'condition', subjects),
            lateral (select specs[rule_index]) as rule_spec (spec)
        offset 0
    ),
    failures as (
        select *, case failure_code
            when 'invalid_condition' then 'cannot be tested: ' || (spec ->> 'error')
            when 'arguments_redacted' then 'are masked or cut short, so cannot be tested'
            when 'path_mismatch' then 'do not satisfy ' || substr(spec ->> 'path', length('strict ') + 1)
            when 'missing' then 'is missing'
            when 'not_scalar' then 'is not a single value'
            when 'value_redacted' then 'is masked, cut short or unreadable, so cannot be tested'
            when 'not_number' then 'is not a number'
            when 'above_max' then 'is above ' || trim_scale((spec -> 'max')::numeric)
            when 'below_min' then 'is below ' || trim_scale((spec -> 'min')::numeric)
            when 'not_allowed' then 'is not among the allowed values'
            when 'forbidden' then 'is among the forbidden values'
            when 'pattern_mismatch' then 'does not match ' || (spec ->> 'matches')
        end as message
        from evaluated_conditions where failure_code is not null
    )
    select
        subject_index, rule_index, step_id, coalesce(left(value #>> '{}', 100), message),
        coalesce(spec ->> 'argument', 'The arguments') || ' of ' || (spec ->> 'action')
        || coalesce(' (' || left(value #>> '{}', 100) || ') ', ' ') || message,
        null::text, false,
        -- is_missing_argument: the tool's default values may still supply the argument.
        failure_code = 'missing' or failure_code = 'path_mismatch' and exists (
            select from regexp_matches(spec ->> 'path', '\$\.(\w+)', 'g') as path_match
            where not arguments ? path_match[1]
        )
    from failures;
end $function$;

CREATE OR REPLACE FUNCTION aether.get_formatted_number_pattern()
  RETURNS text
  LANGUAGE sql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
    select '^\s*[-+]?([$€£¥₹]\s*[-+]?[0-9][0-9,.]*|[0-9][0-9,.]*\s*[$€£¥₹]|[0-9]+([,_][0-9]+)+(\.[0-9]*)?'
        '|[0-9]+(\.[0-9]+)+,[0-9]+|[0-9.]+[eE][-+]?0[0-9]+)\s*$';
$function$;

CREATE OR REPLACE FUNCTION aether.matches_json_path (
  arguments jsonb,
  path      jsonpath
)
  RETURNS boolean
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    long_number constant text := '(?<=[ []) "[ ]* (?:\+|(-))? (?=[0-9.]{16}) 0* ((?:0|[1-9][0-9]{0,99})'
        '(?:\.[0-9]{1,99})? (?:[eE][-+]?[0-9][0-9]?)?) [ ]*" (?!:)';
    result boolean;
begin
    if arguments::text ~ '[0-9.]{16}' and path::text ~ '\.double\(' and path::text !~ '\.type\(' then
        result := aether.evaluate_json_path(regexp_replace(arguments::text, long_number, '\1\2', 'gx')::jsonb, path, 2);
    end if;
    return coalesce(result, aether.evaluate_json_path(arguments, path, 1), false);
end $function$;

CREATE OR REPLACE FUNCTION aether.normalize_json_path (
  path text
)
  RETURNS text
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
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
end $function$;

CREATE OR REPLACE FUNCTION aether.parse_number (
  value text
)
  RETURNS numeric
  LANGUAGE plpgsql
  IMMUTABLE
  STRICT
  SET search_path TO ''
  AS $function$
begin
    return case
        when length(value) < 100 and value ~ '^ *[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9][0-9]?)? *$'
            then value::numeric
    end;
end $function$;

CREATE OR REPLACE FUNCTION aether.prepare_condition (
  condition jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    pattern constant text := regexp_replace(condition ->> 'matches', '^(\(\?[a-z]+\))?(.*)$', '\1^(?:\2)$');
    path constant text := regexp_replace(condition ->> 'path', '^\s*(strict |lax )?', 'strict ');
    parsed_path jsonpath;
    compiled_path text;
begin
    if path is null then
        perform aether.validate_pattern(condition ->> 'matches', true);
        perform '' ~ (condition ->> 'matches'), '' ~ pattern;
        return condition || jsonb_build_object('pattern', pattern);
    end if;
    -- Parsing compiles the patterns, so they are validated before it, and again without comments and escapes.
    perform aether.validate_path_patterns(path);
    parsed_path := path::jsonpath;
    perform aether.validate_path_patterns(parsed_path::text);
    if regexp_replace(parsed_path::text, '"(\\.|[^"\\])*"', '""', 'g') ~ '\$""' then
        raise exception 'a path has no variables; write $.name for an argument';
    end if;
    compiled_path := aether.compile_json_path(path);
    perform compiled_path::jsonpath;
    return condition || jsonb_build_object('path', path, 'compiled_path', compiled_path);
exception when others then
    return (condition - 'path') || jsonb_build_object('error', sqlerrm);
end $function$;

CREATE OR REPLACE FUNCTION aether.read_arguments (
  p_workflow  bigint,
  rules       aether.rule[],
  p_rule_type text,
  subjects    aether.subject[]
)
  RETURNS TABLE (
    subject_index bigint,
    rule_index    bigint,
    call_index    integer,
    step_id       text,
    status        text,
    arguments     jsonb,
    value         jsonb,
    amount        numeric
  )
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_nestloop TO 'off'
  SET enable_mergejoin TO 'off'
  SET jit TO 'off'
  AS $function$
#variable_conflict use_column
declare
    targets constant text[] := array(select target from unnest(rules) where rule_type = p_rule_type);
begin
    if targets = '{}' then
        return;
    end if;
    return query
    with argument_rules as materialized (
        select ordinality as rule_index, target, spec ? 'path' as reads_all_arguments, spec ->> 'argument' as argument,
            string_to_array(spec ->> 'argument', '.') as path
        from unnest(rules) with ordinality where rule_type = p_rule_type
    ),
    calls as materialized (select * from aether.select_calls_by_name(subjects, targets)),
    matched as not materialized (
        select subject_index, rule_index, call_index, step_id, status, argument, path, arguments, arguments_path,
            arguments_path is not null
                and (
                    reads_all_arguments or coalesce(arguments -> argument, arguments -> path[1]) = '{}'
                ) as needs_run_body
        from calls inner join argument_rules on name = target
    ),
    -- Values too long to store with the call are read from the run's body, which is parsed once per run.
    resolved_calls as (
        select subject_index, rule_index, call_index, step_id, status, argument, path, arguments from matched
        where needs_run_body is not true
        union all
        select matched_call.subject_index, matched_call.rule_index, matched_call.call_index, matched_call.step_id,
            matched_call.status, matched_call.argument, matched_call.path,
            stored.steps #> string_to_array(matched_call.arguments_path, ',')
        from (
            select subject_index, array_agg(matched) as pending_calls from matched where needs_run_body
            group by subject_index
        ) as by_run
        left join lateral (
            select (body -> 'steps')::jsonb as steps from aether.runs
            where workflow = p_workflow and run_id = (subjects[by_run.subject_index]).run_id offset 0
        ) as stored on true
        cross join unnest(by_run.pending_calls) as matched_call (
            subject_index bigint, rule_index bigint, call_index integer, step_id text, status text, argument text,
            path text[], arguments jsonb, arguments_path text, needs_run_body boolean
        )
    )
    select
        subject_index, rule_index, call_index, step_id, status,
        case when p_rule_type = 'condition' and path is null then arguments end, nullif(item, 'null'),
        case jsonb_typeof(item)
            when 'number' then item::numeric
            when 'string' then case when item #>> '{}' ~ '^[ +-]*[0-9.]' then aether.parse_number(item #>> '{}') end
        end
    from (
        select *, unnest(case
            when p_rule_type = 'limit' or path is null or jsonb_typeof(argument_value) <> 'array'
                then array[argument_value]
            -- An omitted argument is the common case and needs no recursive search.
            when argument_value is null and jsonb_typeof(arguments) = 'object'
                and not arguments ? path[1] and not arguments ? '[truncated]' then array[argument_value]
            else array(
                select jsonb_array_elements(coalesce(argument_value, aether.resolve_argument_path(arguments, path)))
            )
        end) as item
        from (
            select *, coalesce(arguments -> argument, arguments #> path) as argument_value from resolved_calls offset 0
        ) as argument_values
    ) as items;
end $function$;

CREATE OR REPLACE FUNCTION aether.validate_path_patterns (
  path text
)
  RETURNS void
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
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
end $function$;

CREATE OR REPLACE FUNCTION aether.validate_pattern (
  pattern     text,
  is_anchored boolean
)
  RETURNS void
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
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
end $function$;

select aether.apply_access_rules();
