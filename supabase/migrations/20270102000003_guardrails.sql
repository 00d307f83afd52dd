-- Generated from schemas/40_rules.sql

-- A policy compiles to rows of rules. A few shared queries test them, before an action, after a run and
-- in a backtest alike.

create type aether.rule as (
    id text, -- what waivers and backtests call it
    kind text, -- the kind of its violations
    test text, -- allow, deny, approval, budget, contract, condition, order or limit
    target text, -- the dimension, measure or action that it is about
    allowed text [], -- learned facts, or a contract's keys
    required text [], -- a contract's keys, or the action that must come first
    spec jsonb -- the rest, as the policy has it
);

-- A policy as it judges now: its rules hold what has been learned.
create type aether.policy as (
    source text, -- stored or inline
    policy_id text,
    version integer,
    mode text,
    rules aether.rule [],
    approval_ttl interval,
    settled boolean -- whether a further clean run would leave its rules as they are
);

-- What rules judge: a finished run, or the calls that an open run proposes.
create type aether.subject as (
    run_id text,
    started_at timestamptz,
    status text,
    user_id text,
    session_id text,
    facts text [],
    fact_steps text [],
    calls jsonb,
    step_count numeric,
    latency_ms numeric,
    tokens numeric,
    cost_usd numeric,
    approved jsonb, -- for each name whose every call was approved, the names of those calls
    resumed text [], -- the paused runs that it continues
    succeeded text [] -- what succeeded before its first call
);

create type aether.violation as (
    subject bigint, -- its position among the subjects
    rule bigint, -- its position among the rules
    step_id text,
    value text, -- what broke the rule; a run breaks each rule once for each value
    summary text,
    fact text,
    cleared boolean, -- by an approval
    absent boolean -- nothing is wrong but that an argument is missing
);

-- A JSON array as text.
create function aether.texts(list jsonb) returns text[]
language plpgsql immutable strict set search_path = '' as $$
begin
    return array(select jsonb_array_elements_text(list));
end $$;

-- Anchors a condition's regular expression and makes its path strict, so that a missing value fails it.
-- What Postgres cannot compile becomes `error`: a stored policy is refused for it, an inline one violated.
create function aether.prepare_condition(condition jsonb) returns jsonb
language plpgsql immutable set search_path = '' as $$
declare
    pattern constant text := regexp_replace(condition ->> 'matches', '^(\(\?[a-z]+\))?(.*)$', '\1^(?:\2)$');
    path constant text := regexp_replace(condition ->> 'path', '^\s*(strict |lax )?', 'strict ');
begin
    perform '' ~ (condition ->> 'matches'), '' ~ pattern;
    if regexp_replace(path::jsonpath::text, '"(\\.|[^"\\])*"', '""', 'g') ~ '\$""' then
        raise exception 'a path has no variables; write $.name for an argument';
    end if;
    return condition || jsonb_strip_nulls(jsonb_build_object('pattern', pattern, 'path', path));
exception when others then
    return (condition - 'path') || jsonb_build_object('error', sqlerrm);
end $$;

-- The rules of a policy, in the order in which their violations are listed. Given `actions`, it leaves out
-- the rules about any other, so that a check of one tool does not pay for a hundred.
create function aether.compile(document jsonb, actions text[] default null) returns aether.rule[]
language plpgsql immutable set search_path = '' as $$
declare
    p constant jsonb := jsonb_strip_nulls(document);
begin
    return array(
        select (id, kind, test, target, null, null, jsonb_strip_nulls(spec))::aether.rule
        from (
            values
            ('allowed_decisions', 'decision_guardrail_violation', 'allow', 'decision'),
            ('allowed_actions', 'action_guardrail_violation', 'allow', 'action'),
            ('blocked_actions', 'blocked_action', 'deny', 'action'),
            ('require_approval_actions', 'approval_required_action', 'approval', 'action'),
            ('allowed_functions', 'function_guardrail_violation', 'allow', 'function'),
            ('blocked_functions', 'blocked_function', 'deny', 'function'),
            ('allowed_tools', 'tool_guardrail_violation', 'allow', 'tool'),
            ('blocked_tools', 'blocked_tool', 'deny', 'tool'),
            ('allowed_models', 'model_guardrail_violation', 'allow', 'model'),
            ('allowed_prompts', 'prompt_guardrail_violation', 'allow', 'prompt'),
            ('dataset_version_policies', 'dataset_version_violation', 'allow', 'dataset'),
            ('max_step_count', 'step_count_guardrail_violation', 'budget', 'steps'),
            ('max_latency_ms', 'latency_guardrail_violation', 'budget', 'ms'),
            ('max_tokens', 'token_budget_violation', 'budget', 'tokens'),
            ('max_cost_usd', 'cost_budget_violation', 'budget', 'USD')
        ) as catalog (id, kind, test, target),
        lateral (
            select test = 'allow' and (p -> 'dynamic_baseline' -> (target || 's_from_history')) = 'true'
        ) as history (learns),
        jsonb_build_object('learns', nullif(learns, false), 'pinned', case
            when learns and p -> id = '[]' then null
            -- A tool that needs approval is reported for that, not as an unknown tool as well.
            when id = 'allowed_tools' then (p -> id) || coalesce(p -> 'require_approval_actions', '[]')
            else p -> id
        end) as spec
        where p ? id or learns
    ) || array(
        select (
            'function_contracts.' || key, 'function_contract_violation', 'contract', key,
            case when not coalesce((value -> 'allow_additional_keys')::boolean, not value ? 'allowed_keys') then
                aether.texts(coalesce(value -> 'allowed_keys', '[]') || coalesce(value -> 'required_keys', '[]'))
            end,
            coalesce(aether.texts(value -> 'required_keys'), '{}'), value
        )::aether.rule
        from jsonb_each(p -> 'function_contracts') where actions is null or key = any(actions)
        union all
        select (
            concat_ws('.', 'argument_conditions', c ->> 'action', c ->> 'argument', left(md5(c ->> 'path'), 8)),
            'argument_condition_violation', 'condition', c ->> 'action', null, null,
            case when c ?| '{matches,path}' then aether.prepare_condition(c) else c end
        )::aether.rule
        from jsonb_array_elements(p -> 'argument_conditions') as c where actions is null or c ->> 'action' = any(actions)
        union all
        select (
            concat_ws('.', 'required_order', o ->> 'action', o ->> 'after'), 'required_order_violation', 'order',
            o ->> 'action', null, array[o ->> 'after'], o
        )::aether.rule
        from jsonb_array_elements(p -> 'required_order') as o where actions is null or o ->> 'action' = any(actions)
        union all
        select (
            concat_ws('.', 'limits', l ->> 'action', coalesce(argument, 'calls'), per, l ->> 'period_seconds'),
            kind, 'limit', l ->> 'action', null, null,
            jsonb_strip_nulls(jsonb_build_object(
                'argument', argument, 'max', ceiling, 'per', per, 'period_seconds', l -> 'period_seconds'
            ))
        )::aether.rule
        from jsonb_array_elements(p -> 'limits') as l, coalesce(l ->> 'per', 'run') as per, lateral (
            values
            ('call_limit_violation', null, l -> 'max_calls'),
            ('sum_limit_violation', l ->> 'argument', l -> 'max_sum')
        ) as measures (kind, argument, ceiling)
        where ceiling is not null and (actions is null or l ->> 'action' = any(actions))
    );
end $$;

-- Generated from schemas/41_arguments.sql

-- Rules that read the values of arguments.

-- The values that a dotted name reaches through objects and lists, as an array. One that is missing is null.
-- One that lies behind something masked, cut short or not an object is a marker, so `optional` cannot excuse it.
create function aether.reach(value jsonb, path text[]) returns jsonb
language plpgsql immutable set search_path = '' as $$
begin
    case
        when coalesce(value, 'null') = 'null' then
            return '[null]'::jsonb;
        when path = '{}' then
            return '[]' || value;
        when jsonb_typeof(value) = 'array' then
            return to_jsonb(array(
                select jsonb_array_elements(aether.reach(item, path)) from jsonb_array_elements(value) as item
            ));
        when jsonb_typeof(value) = 'object' and (value ? path[1] or not value ? '[truncated]') then
            return aether.reach(value -> path[1], path[2:]);
        else
            return '["[uncaptured]"]'::jsonb;
    end case;
end $$;

-- Whether arguments satisfy a path. Amounts often come as text (a Decimal does), where "500" sorts before "60",
-- so a path that compares sizes is first tried with such text as numbers.
create function aether.satisfies(arguments jsonb, path text) returns boolean
language plpgsql stable set search_path = '' as $$
declare
    quoted_number constant text := '(?<=[ []) " (-? (0|[1-9][0-9]{0,99}) (\.[0-9]{1,99})? (E[-+][0-9][0-9]?)?) " (?!:)';
    answer jsonb;
begin
    if path ~ '[<>]' then
        answer := jsonb_path_query_first_tz(
            regexp_replace(arguments::text, quoted_number, '\1', 'gx')::jsonb, path::jsonpath, '{}', true
        );
    end if;
    answer := coalesce(nullif(answer, 'null'), jsonb_path_query_first_tz(arguments, path::jsonpath, '{}', true));
    return coalesce(answer, 'null') not in ('null', 'false');
end $$;

-- The subjects' calls, once under each of their names that is among these. `place` is where in the run's steps
-- the arguments are, if some were too long to be kept with the call.
create function aether.calls_named(subjects aether.subject[], names text[])
returns table (subject bigint, turn integer, name text, step_id text, status text, arguments jsonb, place text)
language plpgsql stable set search_path = '' as $$
#variable_conflict use_column
declare
    wanted constant jsonb := jsonb_object(names, names); -- keys are found by halving, and items one by one
begin
    return query
    select subject, turn, name, call ->> 'step', call ->> 'status', call -> 'args', call ->> 'at'
    from (
        select *, unnest(array[call #>> '{names,0}', call #>> '{names,1}', call #>> '{names,2}']) as name
        from (
            select ordinality as subject, jsonb_array_elements(calls) as call,
                generate_series(1, jsonb_array_length(calls)) as turn
            from unnest(subjects) with ordinality
        ) as made
    ) as named
    where wanted ? name;
end $$;

-- Each call with each condition or limit that is about it, and the value which that reads; a condition reads
-- every item of a list, and a path all `arguments`. The planner takes any array for a few rows, so it is made
-- to hash: otherwise every call would meet every rule.
create function aether.read_arguments(p_workflow bigint, rules aether.rule[], p_test text, subjects aether.subject[])
returns table (
    subject bigint, rule bigint, turn integer, step_id text, status text, arguments jsonb, value jsonb, amount numeric
)
language plpgsql stable set search_path = '' set enable_nestloop = off set enable_mergejoin = off set jit = off as $$
#variable_conflict use_column
declare
    a_number constant text := '^ *[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9][0-9]?)? *$';
    targets constant text[] := array(select target from unnest(rules) where test = p_test);
begin
    if targets = '{}' then
        return;
    end if;
    return query
    with readers as materialized (
        select ordinality as rule, target, spec ? 'path' as reads_all, spec ->> 'argument' as argument,
            string_to_array(spec ->> 'argument', '.') as path
        from unnest(rules) with ordinality where test = p_test
    ),
    calls as materialized (select * from aether.calls_named(subjects, targets)),
    matched as not materialized (
        select subject, rule, turn, step_id, status, argument, path, arguments, place,
            place is not null and (reads_all or coalesce(arguments -> argument, arguments -> path[1]) = '{}') as is_long
        from calls inner join readers on name = target
    ),
    -- Values too long to be kept with the call are in the run's body, which is unpacked once a run.
    fetched as (
        select subject, rule, turn, step_id, status, argument, path, arguments from matched where is_long is not true
        union all
        select m.subject, m.rule, m.turn, m.step_id, m.status, m.argument, m.path,
            stored.steps #> string_to_array(m.place, ',')
        from (select subject, array_agg(matched) as needs from matched where is_long group by subject) as by_run
        left join lateral (
            select (body -> 'steps')::jsonb as steps from aether.runs
            where workflow = p_workflow and run_id = (subjects[by_run.subject]).run_id offset 0
        ) as stored on true
        cross join unnest(by_run.needs) as m (
            subject bigint, rule bigint, turn integer, step_id text, status text, argument text, path text[],
            arguments jsonb, place text, is_long boolean
        )
    )
    select
        subject, rule, turn, step_id, status,
        case when p_test = 'condition' and path is null then arguments end, nullif(item, 'null'),
        case jsonb_typeof(item)
            when 'number' then item::numeric
            when 'string' then
                case when length(item #>> '{}') < 100 and item #>> '{}' ~ a_number then (item #>> '{}')::numeric end
        end
    from (
        select *, unnest(case
            when p_test = 'limit' or path is null or jsonb_typeof(whole) <> 'array' then array[whole]
            -- An argument that was plainly left out is common, and needs no search.
            when whole is null and jsonb_typeof(arguments) = 'object'
                and not arguments ? path[1] and not arguments ? '[truncated]' then array[whole]
            else array(select jsonb_array_elements(coalesce(whole, aether.reach(arguments, path))))
        end) as item
        from (select *, coalesce(arguments -> argument, arguments #> path) as whole from fetched offset 0) as wholes
    ) as items;
end $$;

-- Conditions on the values of arguments. One that cannot be tested is not met.
create function aether.condition_violations(p_workflow bigint, rules aether.rule[], subjects aether.subject[])
returns setof aether.violation
language plpgsql stable set search_path = '' as $$
declare
    hidden constant text := '\[(masked|truncated|uncaptured)\]';
    specs constant jsonb[] := array(select spec from unnest(rules));
begin
    return query
    with conditions as (
        select subject, rule, step_id, spec, value, arguments, case
            when spec ? 'error' then 'cannot be tested: ' || (spec ->> 'error')
            when spec ? 'path' then case
                when arguments::text ~ hidden and exists (
                    select from jsonb_each_text(arguments) as a
                    where a.value ~ hidden and (strpos(spec ->> 'path', a.key) > 0 or spec ->> 'path' ~ '\$\.\*')
                ) then 'are masked or cut short, so cannot be tested'
                when not aether.satisfies(arguments, spec ->> 'path')
                    then 'do not satisfy ' || substr(spec ->> 'path', length('strict ') + 1)
            end
            when value is null then case when spec -> 'optional' is distinct from 'true' then 'is missing' end
            when jsonb_typeof(value) in ('object', 'array') then 'is not a single value'
            when jsonb_typeof(value) = 'string' and value #>> '{}' ~ hidden
                then 'is masked, cut short or unreadable, so cannot be tested'
            when amount is null and spec ?| '{min,max}' then 'is not a number'
            when amount > (spec -> 'max')::numeric then 'is above ' || trim_scale((spec -> 'max')::numeric)
            when amount < (spec -> 'min')::numeric then 'is below ' || trim_scale((spec -> 'min')::numeric)
            when not spec -> 'one_of' @> value and (spec -> 'one_of' @> to_jsonb(amount)) is not true
                and not spec -> 'one_of' ? (value #>> '{}') then 'is not among the allowed values'
            when spec -> 'none_of' @> value or spec -> 'none_of' @> to_jsonb(amount)
                or spec -> 'none_of' ? (value #>> '{}') then 'is among the forbidden values'
            when value #>> '{}' !~ (spec ->> 'pattern') then 'does not match ' || (spec ->> 'matches')
        end as problem
        from aether.read_arguments(p_workflow, rules, 'condition', subjects),
            lateral (select specs[rule]) as chosen (spec)
        offset 0
    )
    -- The last column says that only a missing argument is at fault, which a tool's defaults may yet supply.
    select
        subject, rule, step_id, coalesce(left(value #>> '{}', 100), problem),
        coalesce(spec ->> 'argument', 'The arguments') || ' of ' || (spec ->> 'action')
        || coalesce(' (' || left(value #>> '{}', 100) || ') ', ' ') || problem,
        null::text, false, problem = 'is missing' or problem like 'do not satisfy%' and exists (
            select from regexp_matches(spec ->> 'path', '\$\.(\w+)', 'g') as named where not arguments ? named[1]
        )
    from conditions where problem is not null;
end $$;

-- Generated from schemas/41_violations.sql

-- The shared queries that find violations. None of them writes.

-- Allow-lists, blocked names and approvals, over facts. Each distinct fact is tested once.
create function aether.name_violations(rules aether.rule[], subjects aether.subject[])
returns setof aether.violation
language plpgsql stable set search_path = '' as $$
declare
    -- A block or an approval holds whichever of these a step calls the name.
    roles constant text[] := '{action,tool,function}'::text[];
    patterns constant text[] := array(
        select target || e'\t%' from unnest(rules) where test = 'allow'
        union select unnest(roles) || e'\t%' from unnest(rules) where test in ('deny', 'approval')
    );
    approvable constant text[] := (select aether.texts(spec -> 'pinned') from unnest(rules) where test = 'approval');
    approvals constant jsonb[] := array(select approved from unnest(subjects));
begin
    return query
    with shown as materialized (
        select fact, array_agg(subject) as subjects, array_agg(step_id) as step_ids
        from (
            select s.ordinality as subject, unnest(s.facts) collate "C" as fact, unnest(s.fact_steps) as step_id
            from unnest(subjects) with ordinality as s where patterns <> '{}'
        ) as all_facts
        where fact like any(patterns)
        group by fact
    ),
    broken as materialized (
        select r.ordinality as rule, shown.*, name, value,
            r.test <> 'deny' and dimension = any(roles || '{decision}') as clearable, -- by an approval
            case r.test
                when 'allow' then format('%s %s is not allowed', initcap(dimension), value)
                when 'deny' then format('%s is blocked', value)
                else format('%s needs approval', value)
            end as summary
        from shown, split_part(fact, e'\t', 1) as dimension, split_part(fact, e'\t', 2) as owner,
            split_part(fact, e'\t', 3) as name, concat_ws(':', nullif(owner, ''), nullif(name, '')) as value,
            unnest(rules) with ordinality as r,
            -- Decisions and datasets may have a list for each name.
            lateral (
                select case jsonb_typeof(r.spec -> 'pinned')
                    when 'object' then r.spec -> 'pinned' -> owner else r.spec -> 'pinned'
                end
            ) as listed (pinned)
        where case
            when r.test in ('deny', 'approval') then dimension = any(roles) and pinned ? btrim(name)
            -- A list that is only learned waits until it is armed.
            when r.test = 'allow' and r.target = dimension and (pinned is not null or r.spec ? 'armed') then
                (fact = any(r.allowed) or pinned ? name or dimension = 'prompt' and pinned ?| array[owner, value])
                is not true
        end
    )
    select
        hit.subject, b.rule, hit.step_id, b.value, b.summary, b.fact,
        (b.clearable and approvals[hit.subject] -> b.name ?| approvable) is true, false
    from broken as b, unnest(b.subjects, b.step_ids) as hit (subject, step_id);
end $$;

-- Steps, time, tokens and cost. A figure that is unknown is not within its budget.
create function aether.budget_violations(rules aether.rule[], subjects aether.subject[])
returns setof aether.violation
language plpgsql stable set search_path = '' as $$
begin
    return query
    with budgets as materialized (
        select ordinality as rule, id, target, (spec -> 'pinned')::numeric as ceiling
        from unnest(rules) with ordinality where test = 'budget'
    )
    select
        s.ordinality, b.rule, null::text, b.id,
        coalesce('The run used ' || trim_scale(round(used, 6)) || ' ' || b.target, 'The run''s use is unknown')
        || '; ' || b.id || ' is ' || trim_scale(b.ceiling),
        null::text, false, false
    from budgets as b, unnest(subjects) with ordinality as s, lateral (
        select case b.target
            when 'steps' then s.step_count when 'ms' then s.latency_ms when 'tokens' then s.tokens else s.cost_usd
        end
    ) as spent (used)
    where (used <= b.ceiling) is not true;
end $$;

-- Contracts and required order, over the names and keys of calls. It hashes, as read_arguments does.
create function aether.call_violations(rules aether.rule[], subjects aether.subject[]) returns setof aether.violation
language plpgsql stable set search_path = '' set enable_nestloop = off set enable_mergejoin = off set jit = off as $$
declare
    names constant text[] := array(
        select target from unnest(rules) where test in ('contract', 'order')
        union all select required[1] from unnest(rules) where test = 'order'
    );
begin
    if names = '{}' then
        return;
    end if;
    return query
    with calls as materialized (select * from aether.calls_named(subjects, names)),
    contracts as materialized (select * from unnest(rules) with ordinality where test = 'contract'),
    orders as materialized (
        select ordinality as rule, target, required[1] as prerequisite, unnest(array[target, required[1]]) as name
        from unnest(rules) with ordinality where test = 'order'
    ),
    breaches as materialized (
        select c.subject, r.ordinality as rule, c.step_id, r.target,
            (select string_agg(key, ', ') from unnest(r.required) as key where not arguments ? key) as lacking,
            (select string_agg(key, ', ') from jsonb_object_keys(arguments - r.allowed) as key) as unwanted
        from calls as c inner join contracts as r on c.name = r.target
        where not arguments ?& r.required or arguments - r.allowed <> '{}'
    ),
    -- When each ordered action was first taken, and when its prerequisite first succeeded (so has no status).
    firsts as (
        select
            subject, rule, target, prerequisite, min(turn) filter (where name = target) as taken,
            min(turn) filter (where name = prerequisite and status is null) as prepared
        from calls inner join orders using (name)
        group by subject, rule, target, prerequisite
    )
    select subject, rule, step_id, problem, format('%s was called %s', target, problem), null::text, false,
        unwanted is null
    from breaches,
        concat_ws(' and ', 'without ' || lacking, 'with the unexpected ' || left(unwanted, 200)) as problem
    union all
    select
        subject, rule, (subjects[subject]).calls -> (taken - 1) ->> 'step', target,
        format('%s came before %s had succeeded', target, prerequisite), null, false, false
    from firsts
    where taken <= coalesce(prepared, taken) and (prerequisite = any((subjects[subject]).succeeded)) is not true;
end $$;

-- Every violation but those of limits, which also depend on other runs.
create function aether.violations(p_workflow bigint, rules aether.rule[], subjects aether.subject[])
returns setof aether.violation
language plpgsql stable set search_path = '' as $$
begin
    return query select * from aether.name_violations(rules, subjects);
    return query select * from aether.budget_violations(rules, subjects);
    return query select * from aether.call_violations(rules, subjects);
    return query select * from aether.condition_violations(p_workflow, rules, subjects);
end $$;

-- Generated from schemas/42_limits.sql

-- Limits on calls and summed amounts, and the ledger that lets them reach across checks and runs.

-- The n-th call of a limited action in a run. A check writes it before the call runs; calls that had
-- no check are added when their run is judged.
create table aether.ledger (
    workflow bigint not null,
    run_id text collate "C" not null,
    action text not null,
    argument text not null, -- what is summed; empty when calls are counted
    n bigint not null,
    amount numeric not null,
    run_total numeric not null, -- so that a check reads one row, however long the run
    user_id text,
    session_id text,
    checked boolean not null,
    made_at timestamptz not null,
    expires_at timestamptz not null,
    primary key (workflow, run_id, action, argument, n)
);
create index ledger_by_user on aether.ledger (workflow, action, argument, user_id, made_at) where user_id is not null;
create index ledger_by_session on aether.ledger (workflow, action, argument, session_id, made_at)
where session_id is not null;
create index ledger_by_expiry on aether.ledger (expires_at);

-- What one call takes from one limit.
create type aether.charge as (
    subject bigint, -- null for a charge made earlier, which only counts
    rule bigint,
    turn bigint,
    step_id text,
    holder text, -- the run, user or session
    made_at timestamptz,
    amount numeric, -- null when it cannot be read
    spent boolean -- false for a call that was stopped
);

-- The subjects' calls as charges. A negative amount would buy room under a sum, so it is unreadable.
create function aether.charges(p_workflow bigint, rules aether.rule[], subjects aether.subject[])
returns aether.charge[]
language plpgsql stable set search_path = '' as $$
declare
    scopes constant text[] := array(select spec ->> 'per' from unnest(rules));
    is_sum constant boolean[] := array(select spec ? 'argument' from unnest(rules));
begin
    return array(
        select (
            subject, rule, turn, step_id,
            case scopes[rule] when 'user' then (s).user_id when 'session' then (s).session_id else (s).run_id end,
            (s).started_at, case when not is_sum[rule] then 1 when amount >= 0 then amount end,
            (status in ('blocked', 'paused')) is not true
        )::aether.charge
        from aether.read_arguments(p_workflow, rules, 'limit', subjects),
            lateral (select subjects[subject]) as chosen (s)
    );
end $$;

-- Each subject's first charge that passes a limit, counting those before it. One window serves every limit:
-- time is counted in periods, so "1 preceding" is one period back, and its far decimals hold the order of runs
-- and calls. A limit per run has no period, so all its charges are within reach.
create function aether.limit_violations(rules aether.rule[], charges aether.charge[]) returns setof aether.violation
language plpgsql stable set search_path = '' as $$
declare
    ceilings constant numeric[] := array(select (spec -> 'max')::numeric from unnest(rules));
    periods constant numeric[] := array(select (spec -> 'period_seconds')::numeric from unnest(rules));
begin
    return query
    -- Most holders stay within a limit even over all time, and need no sorting.
    with crowded as (
        select c.rule, c.holder from unnest(charges) as c group by c.rule, c.holder
        having sum(c.amount) > ceilings[c.rule] or count(c.amount) < count(*)
    ),
    totals as (
        select c.*,
            case when c.spent then 0 else c.amount end + sum(c.amount) filter (where c.spent) over period as total
        from unnest(charges) as c
        where c.holder is null or (c.rule, c.holder) in (select * from crowded)
        window period as (
            partition by c.rule, c.holder collate "C"
            order by coalesce(round(extract(epoch from c.made_at) / periods[c.rule], 14), 0)
                + coalesce(c.subject * 1e-22 + c.turn * 1e-30, 0)
            range 1 preceding
        )
    )
    select distinct on (t.subject, t.rule) t.subject, t.rule, t.step_id, (r).target,
        case
            when t.holder is null then
                format('%s is limited per %s, but no %2$s_id was given', (r).target, (r).spec ->> 'per')
            when t.amount is null then
                format('%s of %s is limited, but is not a number from 0 up', (r).spec ->> 'argument', (r).target)
            else format(
                '%s of %s would reach %s for this %s%s; the limit is %s', coalesce((r).spec ->> 'argument', 'Calls'),
                (r).target, trim_scale(coalesce(t.total, t.amount)), (r).spec ->> 'per',
                ' in ' || periods[t.rule] || ' s', trim_scale(ceilings[t.rule])
            )
        end,
        null::text, false, t.holder is not null and t.amount is null
    from totals as t, lateral (select rules[t.rule]) as chosen (r)
    where t.subject is not null
        and (t.holder is null or t.amount is null or coalesce(t.total, t.amount) > ceilings[t.rule])
    order by t.subject, t.rule, t.amount is null, t.turn;
end $$;

-- What a run has taken from a limit so far: the ledger's count, or the agent's own if that is higher.
create function aether.run_tally(
    p_workflow bigint, p_run_id text, r aether.rule, reported jsonb, out calls bigint, out total numeric
)
language plpgsql stable set search_path = '' as $$
begin
    select n, run_total into calls, total from aether.ledger
    where workflow = p_workflow and run_id = p_run_id and action = r.target
        and argument = coalesce(r.spec ->> 'argument', '')
    order by n desc limit 1;
    calls := greatest(calls, (reported -> r.target -> 'calls')::bigint, 0);
    total := case
        when r.spec ? 'argument'
            then greatest(total, (reported -> r.target -> 'sums' -> (r.spec ->> 'argument'))::numeric, 0)
        else calls
    end;
end $$;

-- The ledger's charges that bear on these. `reported` is what an open run says it has done; it is null
-- for finished runs, whose own calls are all among the charges.
create function aether.earlier_charges(
    p_workflow bigint, rules aether.rule[], subjects aether.subject[], charges aether.charge[], reported jsonb
) returns aether.charge[]
language plpgsql stable set search_path = '' as $$
declare
    finished constant text[] := array(select run_id from unnest(subjects) where reported is null);
begin
    return array(
        with held as (
            select rule, holder, min(subject) as subject, min(made_at) as earliest, max(made_at) as latest
            from unnest(charges) where holder is not null group by rule, holder
        ),
        -- Materialized, or the starts would be worked out again for each row of the ledger.
        periods as materialized (
            select held.*, r, (subjects[subject]).resumed, coalesce((r).spec ->> 'argument', '') as summed,
                earliest - period as first_start, latest - period as last_start
            from held, lateral (select rules[rule]) as chosen (r),
                make_interval(secs => ((r).spec -> 'period_seconds')::integer) as period
        )
        select (null, rule, null, null, holder, moment, total, true)::aether.charge
        from periods, lateral (
            -- Those that fall in the period of every new charge can be one row.
            select case when made_at > last_start and made_at < earliest then earliest else made_at end, sum(amount)
            -- A branch for each scope, so that each has its index; the last is a run's paused parts.
            from (
                select made_at, amount from aether.ledger
                where (r).spec ->> 'per' = 'user' and workflow = p_workflow and action = (r).target
                    and argument = summed
                    and user_id = holder and made_at between first_start and latest and run_id <> all(finished)
                union all
                select made_at, amount from aether.ledger
                where (r).spec ->> 'per' = 'session' and workflow = p_workflow and action = (r).target
                    and argument = summed
                    and session_id = holder and made_at between first_start and latest and run_id <> all(finished)
                union all
                select null, (aether.run_tally(p_workflow, holder, r, reported)).total
                where (r).spec ->> 'per' = 'run' and reported is not null
                union all
                select null, (aether.run_tally(p_workflow, paused, r, null)).total
                from unnest(resumed) as paused where (r).spec ->> 'per' = 'run'
            ) as earlier
            group by 1
        ) as merged (moment, total)
    );
end $$;

-- Writes the subjects' calls to the ledger. Those of a finished run that a check wrote are there already.
create function aether.spend(p_workflow bigint, rules aether.rule[], subjects aether.subject[], reported jsonb)
returns void
language plpgsql set search_path = '' as $$
declare
    -- Limits that count the same thing share its rows.
    meters constant aether.rule[] := array(
        select distinct on ((r).target, (r).spec -> 'argument') r from (select unnest(rules)) as compiled (r)
        where (r).test = 'limit'
        order by (r).target, (r).spec -> 'argument', (r).spec -> 'period_seconds' desc nulls last
    );
begin
    if meters = '{}' then
        return;
    end if;
    insert into aether.ledger
    select
        p_workflow, coalesce(s.run_id, gen_random_uuid()::text), (r).target, coalesce((r).spec ->> 'argument', ''),
        coalesce(tally.calls, 0) + row_number() over so_far, coalesce(c.amount, 0),
        coalesce(tally.total, 0) + sum(coalesce(c.amount, 0)) over so_far, s.user_id, s.session_id,
        reported is not null, c.made_at,
        now() + greatest(make_interval(secs => ((r).spec -> 'period_seconds')::integer), '30 days')
    from unnest(aether.charges(p_workflow, meters, subjects)) as c
    inner join unnest(subjects) with ordinality as s on s.ordinality = c.subject
    cross join lateral (select meters[c.rule]) as chosen (r)
    left join lateral (
        select * from aether.run_tally(p_workflow, s.run_id, r, reported) where reported is not null
    ) as tally on true
    where c.spent
    window so_far as (partition by c.subject, c.rule order by c.turn)
    on conflict do nothing;
end $$;

-- Drops ledger rows that no period reaches any more.
create function aether.prune_ledger() returns integer
language sql set search_path = '' as $$
    with dropped as (
        delete from aether.ledger
        where ctid = any(array(select ctid from aether.ledger where expires_at < now() limit 10000))
        returning 1
    )
    select count(*) / 10000 from dropped;
$$;
insert into aether.jobs (name, every) values ('prune_ledger', '1 hour');

-- Generated from schemas/43_learning.sql

-- The dynamic baseline: what a workflow's clean runs have shown. It spans environments, or naming a new
-- one would start a new warm-up.

create table aether.learned (
    workflow bigint not null,
    dimension text not null,
    runs bigint not null default 0, -- the clean runs that have taught it
    -- Runs that the stored policy passed, but that their own status or inline policy kept from teaching. They
    -- count toward its warm-up, or an agent could put that off for ever.
    withheld bigint not null default 0,
    newest numeric, -- when the latest of them started, in epoch seconds
    seen jsonb not null default '{}', -- for each fact, the number and time of the last run that showed it
    primary key (workflow, dimension)
) with (fillfactor = 50);

-- Holds a workflow's lock of this name until the transaction ends.
create function aether.take_turn(p_workflow bigint, name text) returns void
language plpgsql set search_path = '' as $$
begin
    perform pg_advisory_xact_lock(hashtextextended('aether guardrails ' || name, p_workflow));
end $$;

-- A dimension's state after these clean runs. A clock that is ahead cannot age the other facts.
create function aether.taught(state aether.learned, subjects aether.subject[]) returns aether.learned
language plpgsql stable set search_path = '' as $$
begin
    state.seen := state.seen || coalesce((
        select jsonb_object_agg(
            fact, jsonb_build_array(state.runs + n, greatest(seen_at, (state.seen -> fact -> 1)::numeric))
        )
        from (
            select fact, max(s.ordinality) as n, extract(epoch from least(max(s.started_at), now())) as seen_at
            from unnest(subjects) with ordinality as s, unnest(s.facts) as fact
            where starts_with(fact, state.dimension || e'\t') group by fact
        ) as shown
    ), '{}');
    state.runs := state.runs + cardinality(subjects);
    state.newest := greatest(state.newest, (
        select max(extract(epoch from least(started_at, now()))) from unnest(subjects)
    ));
    return state;
end $$;

-- Gives rules what has been learned. Windows end at the latest clean run, so they never empty.
create function aether.with_learned(rules aether.rule[], states aether.learned[], settings jsonb, is_stored boolean)
returns aether.rule[]
language plpgsql stable set search_path = '' as $$
begin
    return array(
        select (
            r.id, r.kind, r.test, r.target,
            case when l.dimension is null then r.allowed else array(
                select key from jsonb_each(l.seen)
                where ((value -> 0)::bigint <= l.runs - (settings ->> 'max_observations')::bigint) is not true
                    and (
                        (value -> 1)::numeric < l.newest - 86400 * (settings ->> 'sliding_window_days')::numeric
                    ) is not true
            ) end,
            r.required,
            case
                when l.runs + case when is_stored then l.withheld else 0 end
                    >= coalesce((settings ->> 'observations_before_guardrails')::bigint, 3)
                    then r.spec || '{"armed": true}'
                else r.spec
            end
        )::aether.rule
        from unnest(rules) with ordinality as r
        left join unnest(states) as l on r.spec ? 'learns' and l.dimension = r.target
        order by r.ordinality
    );
end $$;

-- Up to `size` of the latest runs before a time that had no incident, or an accepted one; oldest first.
-- It looks at five times as many, so a long spell of incidents costs a bounded scan.
create function aether.clean_runs(
    p_workflow bigint, p_environment text, before timestamptz, size integer, unflagged boolean
) returns text[]
language plpgsql stable set search_path = '' as $$
begin
    return array(
        select run_id from (
            select r.run_id, r.started_at
            from (
                select run_id, started_at, status from aether.runs
                where workflow = p_workflow and started_at < before
                    and environment = coalesce(p_environment, environment)
                order by started_at desc, run_id desc limit size * 5
            ) as r, lateral (
                select from aether.assessments as a
                where a.workflow = p_workflow and a.run_id = r.run_id and a.position is not null
                    and (not unflagged or a.severity in ('info', 'low')) offset 0
            ) as assessed
            where coalesce(
                (
                    select bool_and(accepted_at is not null)
                    from aether.incidents where workflow = p_workflow and run_id = r.run_id
                ),
                r.status <> 'blocked'
            )
            order by r.started_at desc, r.run_id desc limit size
        ) as latest
        order by started_at, run_id
    );
end $$;

-- Those of these runs that can teach a new policy: they break none of its rules but the lists they extend.
create function aether.teachers(p_workflow bigint, rules aether.rule[], run_ids text[]) returns aether.subject[]
language plpgsql stable set search_path = '' as $$
declare
    subjects constant aether.subject[] := aether.subjects(p_workflow, run_ids);
    unfit constant bigint[] := array(
        select subject from aether.violations(p_workflow, rules, subjects) where not (rules[rule]).spec ? 'learns'
    );
begin
    return array(
        select s from (select unnest(subjects), generate_subscripts(subjects, 1)) as runs (s, n)
        where n <> all(unfit) and (s).approved is null
    );
end $$;

-- Starts each dimension that these rules learn, and that is not being learned yet, from the last 1,000
-- clean runs and from `unassessed`, clean runs of the batch in hand. The whole policy says which are clean.
create function aether.start_learning(p_workflow bigint, document jsonb, rules aether.rule[], unassessed text[])
returns void
language plpgsql set search_path = '' as $$
declare
    fresh constant text[] := array(
        select target from unnest(rules) where spec ? 'learns'
        except select dimension from aether.learned where workflow = p_workflow
    );
    history aether.subject[];
begin
    if fresh <> '{}' then
        perform aether.take_turn(p_workflow, 'learning');
        history := aether.teachers(
            p_workflow, aether.compile(document),
            aether.clean_runs(p_workflow, null, 'infinity', 1000, false) || unassessed
        );
        insert into aether.learned
        select state.*
        from unnest(fresh) as name, aether.taught((p_workflow, name, 0, 0, null, '{}'), history) as state
        on conflict do nothing;
    end if;
end $$;

-- What a rule has learned, as people would write it in a policy.
create function aether.learned_names(r aether.rule) returns text[]
language sql immutable set search_path = '' as $$
    select array(
        select btrim(replace(substr(fact, length(r.target) + 2), e'\t', ':'), ':') from unnest(r.allowed) as fact
    );
$$;

-- Generated from schemas/44_policies.sql

-- Stored policies, as versions that never change.

create table aether.policies (
    workflow bigint not null,
    version integer not null,
    document jsonb not null,
    created_by text not null,
    created_at timestamptz not null default now(),
    primary key (workflow, version)
);

-- Refuses any update.
create function aether.keep_version() returns trigger
language plpgsql set search_path = '' as $$
begin
    raise exception 'a policy version never changes; store a new one';
end $$;
create trigger immutable before update on aether.policies for each row execute function aether.keep_version();

-- The newest version, or null.
create function aether.current_policy(p_workflow bigint) returns aether.policies
language plpgsql stable set search_path = '' as $$
begin
    return (select p from aether.policies as p where workflow = p_workflow order by version desc limit 1);
end $$;

-- The stored policy and the inline one, where there are such. `settings` are a run's own, so they reach
-- only its inline policy. `actions` is as for `compile`.
create function aether.policies_in_force(
    p_workflow bigint, inline jsonb, settings jsonb, unassessed text[] default '{}', actions text[] default null
)
returns aether.policy[]
language plpgsql set search_path = '' as $$
declare
    stored constant aether.policies := aether.current_policy(p_workflow);
    documents constant jsonb[] := array[stored.document, jsonb_strip_nulls(nullif(inline, 'null'))];
    policies aether.policy[] := '{}'::aether.policy[];
    p aether.policy;
    baseline jsonb;
begin
    for i in 1..2 loop
        continue when documents[i] is null;
        p := (
            case i when 1 then 'stored' else 'inline' end, documents[i] ->> 'policy_id',
            case i when 1 then stored.version end,
            coalesce(documents[i] ->> 'mode', 'warn'), aether.compile(documents[i], actions),
            make_interval(secs => coalesce((documents[i] -> 'approval_ttl_seconds')::integer, 3600)), true
        );
        if documents[i] ? 'dynamic_baseline' then
            baseline := case i when 1 then '{}' else jsonb_strip_nulls(settings) end
                || (documents[i] -> 'dynamic_baseline');
            perform aether.start_learning(p_workflow, documents[i], p.rules, unassessed);
            p.rules := aether.with_learned(
                p.rules, array(select l from aether.learned as l where workflow = p_workflow), baseline, i = 1
            );
            p.settled := not baseline ?| '{max_observations,sliding_window_days}'
                and not exists (select from unnest(p.rules) where spec ? 'learns' and not spec ? 'armed');
        end if;
        policies := policies || p;
    end loop;
    return policies;
end $$;

-- The rules of a policy that a person sent, refused if Postgres cannot read one of them.
create function aether.compile_or_refuse(document jsonb) returns aether.rule[]
language plpgsql set search_path = '' as $$
declare
    rules constant aether.rule[] := aether.compile(document);
begin
    perform aether.refuse(422, id || ': ' || (spec ->> 'error')) from unnest(rules) where spec ? 'error';
    return rules;
end $$;

-- A version as answers show it.
create function aether.policy_json(p aether.policies) returns jsonb
language sql stable set search_path = '' as $$
    select p.document || jsonb_build_object(
        'version', p.version, 'created_by', p.created_by, 'created_at', p.created_at
    );
$$;

-- Stores a new version, unless it equals the current one. Its learned lists and its periods start from history.
create function aether.api_put_policy(args jsonb) returns jsonb
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    v_workflow constant bigint := aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id');
    rules constant aether.rule[] := aether.compile_or_refuse(args -> 'policy');
    p aether.policies;
    old_rules aether.rule[];
    new_limits aether.rule[];
    recent text[];
begin
    perform aether.take_turn(v_workflow, 'learning');
    p := aether.current_policy(v_workflow);
    if p.document = args -> 'policy' then
        return aether.policy_json(p);
    end if;
    old_rules := aether.compile(p.document);
    insert into aether.policies (workflow, version, document, created_by)
    values (v_workflow, coalesce(p.version, 0) + 1, args -> 'policy', args ->> 'actor') returning * into p;

    -- What only inline policies taught is the agent's own doing, so it is learned afresh.
    delete from aether.learned where workflow = v_workflow and dimension in (
        select target from unnest(rules) where spec ? 'learns'
        except select target from unnest(old_rules) where spec ? 'learns'
    );
    perform aether.start_learning(v_workflow, p.document, rules, '{}');

    -- A limit over a period starts with the calls already made in it.
    new_limits := array(
        select r from (select unnest(rules)) as compiled (r)
        where (r).spec ? 'period_seconds' and (r).id not in (select id from unnest(old_rules))
    );
    recent := array(
        select run_id from aether.runs
        where workflow = v_workflow and started_at > now() - (
            select make_interval(secs => max((spec -> 'period_seconds')::integer)) from unnest(new_limits)
        ) and exists (select from aether.assessments as a where a.workflow = v_workflow and a.run_id = runs.run_id)
        order by started_at desc limit 20000
    );
    for i in 1..cardinality(recent) by 500 loop
        perform aether.spend(v_workflow, new_limits, aether.subjects(v_workflow, recent[i:i + 499]), null);
    end loop;

    perform aether.audit(args, 'policy.put', jsonb_build_object('version', p.version, 'mode', p.document -> 'mode'));
    return aether.policy_json(p);
end $$;

-- The current version, or the one that args name.
create function aether.api_policy(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    p aether.policies;
begin
    select * into p from aether.policies
    where workflow = aether.find_workflow(args) and version = coalesce((args ->> 'version')::integer, version)
    order by version desc limit 1;
    if not found then
        perform aether.refuse(
            404, concat('workflow_id: ', args ->> 'workflow_id', ' has no policy', ' version ' || (args ->> 'version'))
        );
    end if;
    return aether.policy_json(p);
end $$;

-- A workflow's versions, newest first.
create function aether.api_policy_versions(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.page(array(
        select aether.policy_json(p) from aether.policies as p
        where workflow = aether.find_workflow(args) and (version >= (args ->> 'cursor')::integer) is not true
        order by version desc limit (args ->> 'limit')::integer + 1
    ), args, 'version');
$$;

-- The stored policy's mode, or none: all that an agent needs to know whether to ask before it acts.
create function aether.api_policy_mode(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
begin
    return jsonb_build_object(
        'mode', coalesce((aether.current_policy(aether.find_workflow(args))).document ->> 'mode', 'none')
    );
end $$;

-- The current policy's rules, with what each has learned.
create function aether.api_policy_rules(args jsonb) returns jsonb
language sql set search_path = '' as $$
    select jsonb_build_object('items', coalesce(jsonb_agg(
        jsonb_build_object('rule', r.id, 'kind', r.kind) || case when r.spec ? 'learns' then jsonb_build_object(
            'warming_up', not r.spec ? 'armed', 'learned', aether.learned_names(r)
        ) else '{}' end
    ), '[]'), 'next', null)
    from unnest(aether.policies_in_force(aether.find_workflow(args), null, null)) as p, unnest(p.rules) as r;
$$;

-- Generated from schemas/44_waivers.sql

-- Waivers: one rule of the stored policy neither warns nor blocks, for a reason, until a time.

create table aether.waivers (
    workflow bigint not null,
    id bigint generated always as identity,
    rule text not null,
    reason text not null,
    expires_at timestamptz not null,
    created_by text not null,
    created_at timestamptz not null default now(),
    revoked_by text,
    primary key (workflow, id)
);

-- The waiver that covers a rule now. An inline policy has none.
create function aether.waiver_of(p_workflow bigint, p aether.policy, r aether.rule) returns jsonb
language plpgsql stable set search_path = '' as $$
begin
    return (
        select jsonb_build_object('id', id, 'reason', reason, 'expires_at', expires_at) from aether.waivers
        where p.source = 'stored' and workflow = p_workflow and rule = r.id and expires_at > now()
        order by id desc limit 1
    );
end $$;

-- A waiver as answers show it.
create function aether.waiver_json(waiver aether.waivers) returns jsonb
language sql stable set search_path = '' as $$
    select (to_jsonb(waiver) - 'workflow') || jsonb_build_object('active', waiver.expires_at > now());
$$;

-- Waives a rule that the current policy has.
create function aether.api_create_waiver(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    known constant text[] := array(select id from unnest(aether.compile(aether.api_policy(args))));
    waiver aether.waivers;
begin
    if args ->> 'rule' <> all(known) then
        perform aether.refuse(422, 'rule: the policy has no such rule; it has ' || array_to_string(known[:30], ', '));
    elsif (args ->> 'expires_at')::timestamptz <= now() then
        perform aether.refuse(422, 'expires_at: must be in the future');
    end if;
    insert into aether.waivers (workflow, rule, reason, expires_at, created_by)
    values (v_workflow, args ->> 'rule', args ->> 'reason', (args ->> 'expires_at')::timestamptz, args ->> 'actor')
    returning * into waiver;
    perform aether.audit(args, 'waiver.create', aether.waiver_json(waiver));
    return aether.waiver_json(waiver);
end $$;

-- Ends a waiver now; it stays on record.
create function aether.api_revoke_waiver(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    waiver aether.waivers;
begin
    update aether.waivers set expires_at = now(), revoked_by = args ->> 'actor'
    where workflow = aether.find_workflow(args) and id = (args ->> 'id')::bigint and expires_at > now()
    returning * into waiver;
    if not found then
        perform aether.refuse(404, 'waiver_id: no such waiver is in force');
    end if;
    perform aether.audit(args, 'waiver.revoke', aether.waiver_json(waiver));
    return aether.waiver_json(waiver);
end $$;

-- A workflow's waivers, newest first.
create function aether.api_waivers(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.page(array(
        select aether.waiver_json(waiver) from aether.waivers as waiver
        where workflow = aether.find_workflow(args) and (id >= (args ->> 'cursor')::bigint) is not true
        order by id desc limit (args ->> 'limit')::integer + 1
    ), args);
$$;

-- Generated from schemas/45_incidents.sql

-- Incidents: the violations of one run under one version of the policy, from its checks and its verdict.

create table aether.incidents (
    workflow bigint not null,
    id bigint generated always as identity,
    policy_version integer not null, -- 0 when the workflow had no stored policy
    stopped_calls integer not null,
    created_at timestamptz not null default now(),
    run_id text collate "C", -- null for a check made outside any run
    environment text not null,
    policy_id text,
    mode text not null,
    verdict text not null,
    violations jsonb not null,
    accepted_at timestamptz,
    accepted_by text,
    note text,
    primary key (workflow, id),
    unique (workflow, run_id, policy_version)
);
create index incidents_by_verdict on aether.incidents (workflow, verdict, id);

create view public.aether_incidents with (security_invoker = true) as
select
    w.tenant_id, w.workflow_id, i.environment, i.run_id, i.id, i.created_at, i.policy_id,
    nullif(i.policy_version, 0) as policy_version, i.mode, i.verdict, i.stopped_calls, i.violations,
    i.violations #>> '{0,summary}' as summary, i.accepted_at, i.accepted_by, i.note
from aether.workflows as w inner join aether.incidents as i on w.id = i.workflow;

select aether.document('aether_incidents', 'One row for each run that broke a rule, and version that judged it.', '{
    "id": "The number of the incident.",
    "created_at": "When its first violation was found.",
    "policy_id": "The policy behind its worst violation.",
    "policy_version": "The version of the stored policy that judged it; null when there was only an inline one.",
    "mode": "The mode of the policy behind its worst violation.",
    "verdict": "block or warn; pass when every violation was waived or only observed.",
    "stopped_calls": "How many calls were stopped before they ran.",
    "violations": "Up to 100 violations, worst first.",
    "summary": "The worst violation, in a sentence.",
    "accepted_at": "When an operator accepted the run as normal.",
    "accepted_by": "Who accepted it.",
    "note": "Why it was accepted."
}');

-- Each violation once, worst first, so that the cap never hides the one that decides the verdict.
create function aether.worst_first(violations jsonb) returns jsonb
language plpgsql immutable set search_path = '' as $$
begin
    return to_jsonb(array(
        select v from (
            select distinct on (v -> 'source', v -> 'rule', v -> 'value', v -> 'verdict') v, n
            from jsonb_array_elements(violations) with ordinality as listed (v, n)
            order by v -> 'source', v -> 'rule', v -> 'value', v -> 'verdict', n
        ) as once
        order by array_position('{block,warn,pass}', v ->> 'verdict'), n limit 100
    ));
end $$;

-- The GuardrailResult for violations that are listed worst first.
create function aether.guardrail_result(policies aether.policy[], violations jsonb) returns jsonb
language plpgsql immutable set search_path = '' as $$
declare
    worst constant jsonb := violations -> 0;
begin
    return jsonb_build_object(
        'policy_id', case when worst is null then (policies[1]).policy_id else worst ->> 'policy_id' end,
        'policy_version', (policies[1]).version, 'mode', coalesce(worst ->> 'mode', (policies[1]).mode),
        'verdict', coalesce(worst ->> 'verdict', 'pass'), 'violations', violations,
        'graph_explanations', case when worst is null then '{}' else array(
            select jsonb_build_object(
                'signal_kind', v -> 'kind', 'current_state', v -> 'value', 'baseline_state', v -> 'expected',
                'graph_facts', array[concat('Step ' || (v ->> 'step_id') || ': ', v ->> 'summary')]
            )
            from jsonb_array_elements(violations) as v
        ) end
    );
end $$;

-- Opens the run's incident or adds to it, and announces it when it is new or worse.
create function aether.report(
    p_workflow bigint, p_environment text, s aether.subject, policies aether.policy[], p_violations jsonb,
    stopped integer
) returns void
language plpgsql set search_path = '' as $$
declare
    incident aether.incidents;
    previous_verdict text := 'pass';
    worst jsonb := p_violations -> 0;
begin
    insert into aether.incidents (
        workflow, policy_version, stopped_calls, run_id, environment, policy_id, mode, verdict, violations
    )
    values (
        p_workflow, coalesce((policies[1]).version, 0), stopped, s.run_id, p_environment, worst ->> 'policy_id',
        worst ->> 'mode', worst ->> 'verdict', p_violations
    )
    on conflict (workflow, run_id, policy_version) do nothing returning * into incident;
    if not found then -- An earlier check or verdict of this run opened it.
        select * into incident from aether.incidents
        where workflow = p_workflow and run_id = s.run_id
            and policy_version = coalesce((policies[1]).version, 0) for update;
        previous_verdict := incident.verdict;
        incident.violations := aether.worst_first(incident.violations || p_violations);
        worst := incident.violations -> 0;
        update aether.incidents
        set violations = incident.violations, stopped_calls = stopped_calls + stopped,
            policy_id = worst ->> 'policy_id',
            mode = worst ->> 'mode', verdict = worst ->> 'verdict'
        where workflow = p_workflow and id = incident.id;
    end if;
    -- Importing old history pages no one.
    if worst ->> 'verdict' <> previous_verdict and not aether.is_imported(
        greatest(s.started_at, (select finished_at from aether.runs where workflow = p_workflow and run_id = s.run_id)),
        now()
    ) then
        perform aether.announce(
            p_workflow, 'incident', case when stopped > 0 then 'Stopped: ' else '' end || (worst ->> 'summary'),
            s.run_id,
            jsonb_build_object(
                'incident_id', incident.id, 'verdict', worst -> 'verdict', 'rule', worst -> 'rule',
                'policy_version', (policies[1]).version, 'environment', p_environment, 'stopped', stopped > 0
            )
        );
    end if;
end $$;

-- The workflows that a list covers: one, a tenant's, or all.
create function aether.listed_workflows(args jsonb) returns bigint[]
language sql stable set search_path = '' as $$
    select array(
        select id from aether.workflows
        where tenant_id = coalesce(args ->> 'tenant_id', tenant_id)
            and workflow_id = coalesce(args ->> 'workflow_id', workflow_id)
    );
$$;

-- Incidents, newest first.
create function aether.api_incidents(args jsonb) returns jsonb
language plpgsql stable set search_path = '' set plan_cache_mode = force_custom_plan as $$
declare
    size constant integer := (args ->> 'limit')::integer + 1;
begin
    return aether.page(array(
        select (
            select to_jsonb(shown) from public.aether_incidents as shown
            where (shown.tenant_id, shown.workflow_id, shown.id) = (w.tenant_id, w.workflow_id, newest.id)
        )
        from (
            select i.* from unnest(aether.listed_workflows(args)) as listed, lateral (
                select workflow, id from aether.incidents
                where workflow = listed and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
                    and (args ->> 'verdict' is null or verdict = args ->> 'verdict')
                    and (args ->> 'run_id' is null or run_id = args ->> 'run_id')
                order by id desc limit size
            ) as i
            order by id desc limit size
        ) as newest
        inner join aether.workflows as w on newest.workflow = w.id
        order by newest.id desc
    ), args);
end $$;

-- Accepts an incident's run as normal: the learned lists allow what it did. Pinned rules and its verdict stay.
create function aether.api_accept_incident(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    incident aether.incidents;
    lessons text[];
begin
    perform aether.take_turn(v_workflow, 'learning');
    select * into incident from aether.incidents where workflow = v_workflow and id = (args ->> 'id')::bigint;
    if not found then
        perform aether.refuse(404, 'incident_id: no such incident');
    end if;
    update aether.incidents set accepted_at = now(), accepted_by = args ->> 'actor', note = args ->> 'note'
    where workflow = v_workflow and (id = incident.id or run_id = incident.run_id);
    -- The run itself may never have arrived.
    lessons := aether.texts(jsonb_path_query_array(incident.violations, '$[*].fact'))
        || (select facts from aether.runs where workflow = v_workflow and run_id = incident.run_id);
    update aether.learned set seen = seen || (
        select coalesce(jsonb_object_agg(fact, jsonb_build_array(runs, extract(epoch from now()))), '{}')
        from unnest(lessons) as fact where starts_with(fact, dimension || e'\t')
    )
    where workflow = v_workflow;
    perform aether.audit(
        args, 'incident.accept',
        jsonb_build_object('id', incident.id, 'run_id', incident.run_id, 'note', args -> 'note')
    );
    return (
        select to_jsonb(shown) from public.aether_incidents as shown
        where (tenant_id, workflow_id, id) = (args ->> 'tenant_id', args ->> 'workflow_id', incident.id)
    );
end $$;

-- Generated from schemas/46_approvals.sql

-- Approvals: a person allows one call, with exactly its arguments, once.

create table aether.approvals (
    workflow bigint not null,
    id bigint generated always as identity,
    requested_at timestamptz not null default now(),
    expires_at timestamptz not null, -- of the request; once it is approved, of the approval
    decided_at timestamptz,
    used_at timestamptz,
    told_at timestamptz, -- when an agent learned of the denial, or gave up; a later run may ask anew
    policy_version integer,
    state text not null default 'pending' check (state in ('pending', 'approved', 'denied', 'timed_out', 'used')),
    run_id text collate "C", -- the run that asked
    answered_run_id text collate "C", -- the run that used the approval, was told of the denial or gave up
    environment text not null,
    user_id text,
    action text not null,
    digest text not null, -- covers the arguments before masking, so no answer shows it
    arguments jsonb not null,
    used_arguments jsonb, -- with the tool's defaults, when a model's request was approved
    decided_by text,
    note text,
    primary key (workflow, id)
);
create index approvals_open on aether.approvals (workflow, digest) where state in ('pending', 'approved', 'denied');
create index approvals_pending on aether.approvals (workflow, expires_at) where state = 'pending';
create index approvals_answered on aether.approvals (workflow, answered_run_id);

create view public.aether_approvals with (security_invoker = true) as
select
    w.tenant_id, w.workflow_id, a.environment, a.run_id, a.id, a.user_id, a.action, a.arguments, a.policy_version,
    case when a.state in ('pending', 'approved') and a.expires_at <= now() then 'expired' else a.state end as state,
    a.requested_at, a.expires_at, a.decided_at, a.decided_by, a.note, a.used_at
from aether.workflows as w inner join aether.approvals as a on w.id = a.workflow;

select aether.document('aether_approvals', 'One row for each request to approve a call.', '{
    "id": "The number of the request.",
    "user_id": "The end user that the run served.",
    "action": "What the agent wants to do.",
    "arguments": "The arguments of the call, with secrets masked.",
    "policy_version": "The version of the stored policy when it asked.",
    "state": "pending, approved, used, denied, timed_out (the agent stopped waiting) or expired.",
    "requested_at": "When the agent first asked.",
    "expires_at": "When the request, or the approval, lapses.",
    "decided_at": "When an operator approved or denied it.",
    "decided_by": "Who approved or denied it.",
    "note": "What the operator wrote.",
    "used_at": "When the approved call was let through."
}');

-- A request as answers show it.
create function aether.approval_json(a aether.approvals) returns jsonb
language plpgsql stable set search_path = '' as $$
begin
    return (
        select to_jsonb(shown) from aether.workflows as w
        inner join public.aether_approvals as shown using (tenant_id, workflow_id)
        where w.id = a.workflow and shown.id = a.id
    );
end $$;

-- The request that answers one proposed call: an approval, else a refusal meant for this asker, else a
-- request that waits. `taken` are those that earlier calls of the same turn have.
create function aether.find_approval(p_workflow bigint, args jsonb, proposal jsonb, taken bigint[])
returns aether.approvals
language plpgsql set search_path = '' as $$
declare
    awaited constant bigint[] := aether.texts(args -> 'waiting_for')::bigint[];
    a aether.approvals;
begin
    select * into a from aether.approvals
    where workflow = p_workflow and digest = proposal ->> 'digest' and state in ('pending', 'approved', 'denied')
        and id <> all(taken) and (expires_at > now() or id = any(awaited))
        and (state <> 'denied' or told_at is null or answered_run_id = args ->> 'run_id' or id = any(awaited))
    order by expires_at <= now(), array_position('{approved,denied,pending}', state), id limit 1 for update;
    if a.state <> 'denied' and a.expires_at <= now() then
        a.state := 'expired';
    end if;
    return a;
end $$;

-- Opens a request and announces it. A workflow has at most 1,000 waiting; past that, none is returned.
create function aether.request_approval(p_workflow bigint, args jsonb, proposal jsonb, p aether.policy)
returns aether.approvals
language plpgsql set search_path = '' as $$
declare
    a aether.approvals;
begin
    insert into aether.approvals (
        workflow, expires_at, policy_version, run_id, environment, user_id, action, digest, arguments
    )
    select
        p_workflow, now() + p.approval_ttl, p.version, args ->> 'run_id', args ->> 'environment', args ->> 'user_id',
        proposal ->> 'action', proposal ->> 'digest', proposal -> 'shown'
    where (
        select count(*) from aether.approvals where workflow = p_workflow and state = 'pending' and expires_at > now()
    ) < 1000
    returning * into a;
    if found then
        perform aether.announce(
            p_workflow, 'approval_request', format('Request %s: %s %s', a.id, a.action, left(a.arguments::text, 300)),
            a.run_id,
            jsonb_build_object(
                'approval_id', a.id, 'action', a.action, 'environment', a.environment, 'expires_at', a.expires_at
            )
        );
    end if;
    return a;
end $$;

-- Takes the time in which these runs waited for a person out of their latency, so that neither a budget nor
-- drift blames the agent for it. Waits that overlap count once. Calling it again changes nothing.
create function aether.discount_approval_waits(p_workflow bigint, run_ids text[]) returns void
language plpgsql set search_path = '' as $$
begin
    update aether.runs as r
    set latency_ms = least(r.latency_ms, greatest(0, 1000 * extract(epoch from r.finished_at - r.started_at - (
        select sum(upper(span) - lower(span)) from unnest(waits.spans) as span
    ))))
    from (
        select run_id, range_agg(tstzrange(requested_at, greatest(requested_at, used_at, told_at), '[]')) as spans
        from aether.approvals
        where workflow = p_workflow and answered_run_id = any(run_ids) and run_id = answered_run_id
        group by run_id
    ) as waits
    where r.workflow = p_workflow and r.run_id = waits.run_id
        and r.finished_at is not null and r.latency_ms is not null;
end $$;

-- The names in a finished run whose every call either waited for approval or ran with one.
create function aether.approved_names(calls jsonb, used aether.approvals[]) returns jsonb
language plpgsql immutable set search_path = '' as $$
begin
    return (
        with made as (
            select call, name, (call ->> 'status' in ('blocked', 'paused')) is not true as ran
            from jsonb_array_elements(calls) as call, jsonb_array_elements_text(call -> 'names') as name
        ),
        -- Actions that ran no more often than they were approved.
        granted as (
            select action from (select action, count(*) as times from unnest(used) group by action) as grants
            where times >= (select count(*) from made where name = action and ran)
        ),
        -- A call's arguments must be the approved ones, as far as they were short enough to be kept with it.
        covered as (
            select name, call, call ->> 'status' = 'paused' or ran and exists (
                select from unnest(used) as a
                where call -> 'names' ? a.action and a.action in (select action from granted) and (
                    call #>> '{names,0}' <> a.action or not exists (
                        select from jsonb_each(call -> 'args')
                        where value <> '{}' and value is distinct from a.used_arguments -> key
                    )
                )
            ) as is_covered
            from made
        )
        select jsonb_object_agg(name, names) from (
            select name, (array_agg(call -> 'names'))[1] as names from covered
            group by name having bool_and(is_covered is true)
        ) as cleared
    );
end $$;

-- Requests, newest first.
create function aether.api_approvals(args jsonb) returns jsonb
language plpgsql stable set search_path = '' set plan_cache_mode = force_custom_plan as $$
declare
    size constant integer := (args ->> 'limit')::integer + 1;
    wanted constant text := args ->> 'state';
begin
    return aether.page(array(
        select aether.approval_json(a) from (
            select a from unnest(aether.listed_workflows(args)) as listed, lateral (
                select a, id from aether.approvals as a
                where workflow = listed and (args ->> 'cursor' is null or id < (args ->> 'cursor')::bigint)
                    and case
                        when wanted is null then true
                        when wanted = 'expired' then state in ('pending', 'approved') and expires_at <= now()
                        when wanted in ('pending', 'approved') then state = wanted and expires_at > now()
                        else state = wanted
                    end
                order by id desc limit size
            ) as newest
            order by id desc limit size
        ) as listed
    ), args);
end $$;

-- Approves a waiting request, or denies one that has not been used. Of two who decide at once, one is refused.
create function aether.api_decide_approval(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    decision constant text := args ->> 'state';
    a aether.approvals;
begin
    select * into a from aether.approvals
    where workflow = any(aether.listed_workflows(args)) and id = (args ->> 'id')::bigint for update;
    if not found then
        perform aether.refuse(404, 'approval_id: no such request');
    elsif a.expires_at <= now() or not (a.state = 'pending' or (a.state, decision) = ('approved', 'denied')) then
        perform aether.refuse(
            409, format('approval_id: request %s is already %s', a.id, aether.approval_json(a) ->> 'state')
        );
    end if;
    update aether.approvals
    set state = decision, decided_at = now(), decided_by = args ->> 'actor', note = args ->> 'note',
        expires_at = now() + (expires_at - coalesce(decided_at, requested_at))
    where workflow = a.workflow and id = a.id;
    perform aether.audit(
        args || aether.approval_json(a), case decision when 'approved' then 'approval.approve' else 'approval.deny' end,
        jsonb_build_object('id', a.id, 'action', a.action, 'run_id', a.run_id, 'note', args -> 'note')
    );
    return aether.approval_json(a);
end $$;

-- Generated from schemas/47_judge.sql

-- Verdicts: the rules of each policy in force, its mode and its waivers.

-- The paused runs that lead up to a run, latest first, and the names that succeeded in them.
create function aether.earlier_parts(p_workflow bigint, resumes text, out resumed text[], out succeeded text[])
language plpgsql stable strict set search_path = '' as $$
declare
    paused_calls jsonb;
begin
    while resumes is not null and (resumes = any(resumed) or cardinality(resumed) >= 100) is not true loop
        resumed := resumed || resumes;
        select calls into paused_calls from aether.runs where workflow = p_workflow and run_id = resumes;
        succeeded := succeeded || aether.texts(
            jsonb_path_query_array(paused_calls, '$[*] ? (!exists(@.status)).names[*]')
        );
        resumes := paused_calls -> 0 ->> 'resumes';
    end loop;
end $$;

-- Stored runs as subjects, in the order given.
create function aether.subjects(p_workflow bigint, run_ids text[], with_steps boolean default false)
returns aether.subject[]
language plpgsql stable set search_path = '' as $$
declare
    has_approvals constant boolean := exists (select from aether.approvals where workflow = p_workflow);
begin
    return array(
        select (
            r.run_id, r.started_at, r.status, r.user_id, r.session_id, r.facts,
            case when with_steps then r.fact_steps end,
            r.calls #> '{}', -- decompressed here, once for all rules
            r.step_count, r.latency_ms::numeric,
            case when r.model_usage is null then 0 else r.input_tokens + r.output_tokens end,
            case when r.model_usage is null then 0 else r.cost_usd end,
            case when has_approvals and (approvals.used is not null or r.calls @> '[{"status": "paused"}]') then
                aether.approved_names(r.calls, approvals.used)
            end,
            (r.earlier).resumed, (r.earlier).succeeded
        )::aether.subject
        from unnest(run_ids) as wanted, lateral (
            select *, aether.earlier_parts(workflow, calls -> 0 ->> 'resumes') as earlier
            from aether.runs where workflow = p_workflow and run_id = wanted offset 0
        ) as r, lateral (
            select array_agg(a) as used from aether.approvals as a
            where has_approvals and workflow = p_workflow and answered_run_id = wanted and state = 'used'
        ) as approvals
    );
end $$;

-- What a rule asks for, short enough to travel with each violation.
create function aether.expectation(r aether.rule) returns jsonb
language plpgsql immutable set search_path = '' as $$
declare
    stated constant jsonb := (r.spec - '{action,armed,learns,pattern}'::text[]) || case
        when r.spec ? 'learns' then jsonb_build_object('learned', aether.learned_names(r)) else '{}'
    end;
begin
    return case when length(stated::text) > 1000 then to_jsonb(left(stated::text, 1000) || '...') else stated end;
end $$;

-- A violation as answers show it.
create function aether.violation_json(p_workflow bigint, p aether.policy, v aether.violation) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    r constant aether.rule := p.rules[v.rule];
    waiver constant jsonb := aether.waiver_of(p_workflow, p, r);
begin
    return jsonb_strip_nulls(jsonb_build_object(
        'kind', r.kind, 'rule', r.id, 'summary', v.summary, 'step_id', v.step_id, 'value', v.value,
        'expected', aether.expectation(r), 'fact', case when r.spec ? 'learns' then v.fact end, 'source', p.source,
        'policy_id', p.policy_id, 'policy_version', p.version, 'mode', p.mode,
        'waived', waiver is not null, 'waiver', waiver,
        'verdict', case when waiver is not null or p.mode = 'observe' then 'pass' else p.mode end
    ));
end $$;

-- Judges subjects under each policy by itself. There is a row for each that must not teach, with the
-- violations that no approval cleared. `reported` comes with a check; `lenient` overlooks missing arguments.
create function aether.judge(
    p_workflow bigint, policies aether.policy[], subjects aether.subject[], reported jsonb,
    lenient boolean default false
) returns table (subject bigint, violations jsonb)
language plpgsql stable set search_path = '' as $$
#variable_conflict use_column
declare
    p aether.policy;
    charges aether.charge[];
    broken aether.violation[];
    found_subjects bigint[] := '{}'::bigint[];
    found_violations jsonb[] := '{}'::jsonb[];
begin
    foreach p in array policies loop
        broken := array(select v from aether.violations(p_workflow, p.rules, subjects) as v);
        charges := aether.charges(p_workflow, p.rules, subjects);
        if charges <> '{}' then
            broken := broken || array(
                select v from aether.limit_violations(
                    p.rules, charges || aether.earlier_charges(p_workflow, p.rules, subjects, charges, reported)
                ) as v, lateral (select p.rules[v.rule]) as chosen (r)
                -- Calls that were all checked were judged on the server's clock, which is the better one.
                where reported is not null or not (r).spec ? 'period_seconds' or (
                    select count(*) from aether.ledger
                    where workflow = p_workflow and run_id = (subjects[v.subject]).run_id and action = (r).target
                        and argument = coalesce((r).spec ->> 'argument', '') and checked
                ) < (
                    select greatest(count(*), 1) from unnest(charges) as c
                    where (c.subject, c.rule) = (v.subject, v.rule) and c.spent
                )
            );
        end if;
        continue when broken = '{}';
        -- An approved call is no violation, but one that an approval let past a list leaves a null: it must not teach.
        select
            found_subjects || array_agg(subject order by rule, n),
            found_violations || array_agg(
                case when not cleared then aether.violation_json(p_workflow, p, v) end order by rule, n
            )
        into found_subjects, found_violations
        from (
            select v, (v).subject, (v).rule, (v).cleared, n,
                row_number() over (partition by (v).subject, (v).rule order by (v).cleared, n) as nth
            from (select unnest(broken), generate_subscripts(broken, 1)) as listed (v, n)
        ) as numbered
        where nth <= 100 and not (lenient and (v).absent) and not (cleared and (p.rules[rule]).test = 'approval');
    end loop;
    return query
    select s, aether.worst_first(coalesce(jsonb_agg(v order by n) filter (where v is not null), '[]'))
    from unnest(found_subjects, found_violations) with ordinality as listed (s, v, n) group by s;
end $$;

-- Judges finished runs that share their policies, and writes what follows: incidents, the ledger, lessons.
create function aether.judge_together(b aether.baselines, policies aether.policy[], run_ids text[])
returns table (run_id text, verdict text, result jsonb)
language plpgsql set search_path = '' as $$
declare
    subjects constant aether.subject[] := aether.subjects(b.workflow, run_ids, true);
    rules constant aether.rule[] := array(select unnest(p.rules) from unnest(policies) as p);
    passed constant jsonb := aether.guardrail_result(policies, '[]');
    clean aether.subject[] := '{}'::aether.subject[];
    v_withheld integer := 0;
    judged record;
    every_violation jsonb;
begin
    -- `checked` is what the run's checks found before it ended, which its steps may not show.
    for judged in
        select n, found.violations, (
            select jsonb_agg(v order by i.id) from aether.incidents as i, jsonb_array_elements(i.violations) as v
            where i.workflow = b.workflow and i.run_id = run_ids[n]
        ) as checked
        from generate_subscripts(run_ids, 1) as n
        left join aether.judge(b.workflow, policies, subjects, null) as found on found.subject = n
        order by n
    loop
        if judged.violations <> '[]' then
            perform aether.report(b.workflow, b.environment, subjects[judged.n], policies, judged.violations, 0);
        end if;
        every_violation := coalesce(judged.violations || judged.checked, judged.violations, judged.checked);
        if every_violation is null then
            result := passed;
        else
            result := aether.guardrail_result(policies, aether.worst_first(every_violation));
        end if;
        if every_violation is null and (subjects[judged.n]).status <> 'blocked' then
            clean := clean || subjects[judged.n];
        elsif (every_violation @> '[{"source": "stored"}]') is not true then
            v_withheld := v_withheld + 1;
        end if;
        run_id := run_ids[judged.n];
        verdict := result ->> 'verdict';
        return next;
    end loop;
    perform aether.spend(b.workflow, rules, subjects, null);
    update aether.learned as l
    set (runs, newest, seen) = (select runs, newest, seen from aether.taught(l, clean)),
        withheld = withheld + v_withheld
    where workflow = b.workflow and cardinality(clean) + v_withheld > 0
        and dimension = any(array(select target from unnest(rules) where spec ? 'learns'));
end $$;

-- Judges a baseline's next runs. They go together for as long as no run can change the rules for the next,
-- so a batch gets the verdicts that its runs would get one by one.
create function aether.judge_runs(b aether.baselines, run_ids text[])
returns table (run_id text, verdict text, result jsonb)
language plpgsql set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    stored constant jsonb := (aether.current_policy(b.workflow)).document;
    inline jsonb[]; -- each run's policy and settings
    starts timestamptz[];
    uncovered text[] := '{}'::text[];
    policies aether.policy[];
    has_periods boolean;
    head integer := 1;
    tail integer;
begin
    select
        array_agg(case when r.inline_policy is not null then jsonb_build_object(
            'policy', r.inline_policy, 'observations_before_guardrails', r.observations_before_guardrails,
            'max_observations', r.max_observations, 'sliding_window_days', r.sliding_window_days
        ) end),
        array_agg(r.started_at)
    into inline, starts
    from unnest(run_ids) as wanted,
        lateral (select * from aether.runs where workflow = b.workflow and runs.run_id = wanted offset 0) as r;
    if stored is null and array_remove(inline, null) = '{}' then
        return;
    end if;
    -- Environments share what is learned and the ledger.
    perform aether.take_turn(b.workflow, 'learning');
    while head <= cardinality(run_ids) loop
        tail := head;
        if stored is null and inline[head] is null then
            uncovered := uncovered || run_ids[head];
        else
            policies := aether.policies_in_force(
                b.workflow, inline[head] -> 'policy', inline[head] - 'policy', uncovered
            );
            has_periods := exists (
                select from unnest(policies) as p, unnest(p.rules) as r where r.spec ? 'period_seconds'
            );
            -- The group grows while the rules are settled, the inline policy is the same and periods run forward.
            while tail < cardinality(run_ids) and (policies[1]).settled and (policies[2]).settled is not false
                and inline[tail + 1] is not distinct from inline[head]
                and (starts[tail + 1] >= starts[tail] or not has_periods)
            loop
                tail := tail + 1;
            end loop;
            return query select * from aether.judge_together(b, policies, run_ids[head:tail]);
        end if;
        head := tail + 1;
    end loop;
end $$;

-- Judges facts and calls that came apart from their run against the pinned lists, contracts and conditions;
-- given all of the stored run's calls, against its budgets, order and limits too.
-- A violation joins the run's incident; the run's own verdict stays. Calling it again changes nothing.
create function aether.judge_late(
    p_workflow bigint, p_run_id text, p_facts text[], p_fact_steps text[], p_calls jsonb
)
returns jsonb
language plpgsql set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    run record;
    s aether.subject;
    policies aether.policy[];
    p aether.policy;
    violations jsonb;
begin
    select environment, inline_policy, calls = p_calls as is_whole into run
    from aether.runs where workflow = p_workflow and run_id = p_run_id;
    foreach p in array aether.policies_in_force(p_workflow, run.inline_policy, '{}') loop
        -- A list that is only learned is left out: a late record could not have taught it.
        p.rules := array(
            select r from (select unnest(p.rules)) as compiled (r)
            where case when (r).test = 'allow' then (r).spec ? 'pinned'
                else run.is_whole or (r).test not in ('budget', 'order', 'limit') end
        );
        policies := policies || p;
    end loop;
    if policies is null then
        return null;
    end if;
    s := (aether.subjects(p_workflow, array[p_run_id]))[1];
    s.run_id := p_run_id;
    s.started_at := coalesce(s.started_at, now());
    s.facts := p_facts;
    s.fact_steps := p_fact_steps;
    s.calls := coalesce(p_calls, '[]');
    violations := coalesce(
        (select found.violations from aether.judge(p_workflow, policies, array[s], null) as found), '[]'
    );
    perform aether.spend(p_workflow, array(select unnest(each.rules) from unnest(policies) as each), array[s], null);
    if violations <> '[]' then
        perform aether.report(p_workflow, coalesce(run.environment, 'default'), s, policies, violations, 0);
    end if;
    return aether.guardrail_result(policies, violations);
end $$;

-- Generated from schemas/48_check.sql

-- The check before an action.

-- The calls of a check that need a person, each with the policy and rule that say so.
create function aether.needing_approval(p_workflow bigint, policies aether.policy[], proposals jsonb)
returns table (proposal jsonb, p aether.policy, rule bigint)
language plpgsql stable set search_path = '' as $$
begin
    return query
    select distinct on (call.n) call.value || jsonb_build_object('action', name), policies[i], j::bigint
    from generate_subscripts(policies, 1) as i, generate_subscripts((policies[i]).rules, 1) as j,
        lateral (select (policies[i]).rules[j]) as chosen (r),
        jsonb_array_elements(proposals) with ordinality as call (value, n),
        jsonb_array_elements_text(call.value -> 'names') as name
    where case when (r).test = 'approval' and (policies[i]).mode = 'block' and (r).spec -> 'pinned' ? name then
        aether.waiver_of(p_workflow, policies[i], r) is null
    end
    order by call.n, i;
end $$;

-- Finds or opens the request for each call that needs one. Answers the requests, and a violation for each
-- that was refused. Approvals are used up only if all are there and the calls are about to run.
create function aether.settle_approvals(
    p_workflow bigint, policies aether.policy[], args jsonb, out approvals jsonb, out refusals jsonb,
    out requested boolean
)
language plpgsql set search_path = '' as $$
declare
    need record;
    a aether.approvals;
    taken bigint[] := '{}'::bigint[];
    real_arguments jsonb[] := '{}'::jsonb[];
begin
    select '[]'::jsonb, '[]'::jsonb, false into approvals, refusals, requested;
    for need in select * from aether.needing_approval(p_workflow, policies, args -> 'proposals') loop
        a := aether.find_approval(p_workflow, args, need.proposal, taken);
        -- `give_up` is the agent's last question: it opens nothing and withdraws what still waits.
        if a.id is null and not (args -> 'give_up')::boolean then
            a := aether.request_approval(p_workflow, args, need.proposal, need.p);
            requested := true;
        elsif a.state = 'pending' and (args -> 'give_up')::boolean then
            a.state := 'timed_out';
            update aether.approvals set state = a.state, told_at = now(), answered_run_id = args ->> 'run_id'
            where workflow = p_workflow and id = a.id;
        elsif a.state = 'denied' and a.told_at is null then
            update aether.approvals set told_at = now(), answered_run_id = args ->> 'run_id'
            where workflow = p_workflow and id = a.id;
        end if;
        if a.id is not null then
            taken := taken || a.id;
            real_arguments := real_arguments || (need.proposal -> 'arguments');
            approvals := approvals || jsonb_build_object(
                'id', a.id, 'action', a.action, 'state', a.state, 'expires_at', a.expires_at
            );
        end if;
        if (a.state in ('pending', 'approved')) is not true then
            refusals := refusals || aether.violation_json(p_workflow, need.p, (
                1, need.rule, need.proposal ->> 'step', need.proposal ->> 'action', (need.proposal ->> 'action') || case
                    when a.state = 'denied' then concat(' was denied by ', a.decided_by, ': ' || a.note)
                    when a.id is null and requested then ' needs approval, and 1,000 requests are already waiting'
                    else ' was not approved in time'
                end, null, false, false
            )::aether.violation);
        end if;
    end loop;
    if refusals = '[]' and not approvals @> '[{"state": "pending"}]' and not (args -> 'preview')::boolean then
        update aether.approvals as granted
        set state = 'used', used_at = now(), answered_run_id = args ->> 'run_id', used_arguments = call.arguments
        from unnest(taken, real_arguments) as call (id, arguments)
        where granted.workflow = p_workflow and granted.id = call.id;
    end if;
end $$;

-- Judges proposed calls. If they may run, they take their share of each limit and use up their approvals
-- in the same transaction; a preview takes nothing.
create function aether.api_check(args jsonb) returns jsonb
language plpgsql set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v_workflow constant bigint := case
        when args ->> 'guardrail_policy' is null then aether.find_workflow(args)
        else aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id')
    end;
    s aether.subject := jsonb_populate_record(null::aether.subject, args);
    names constant text[] := aether.texts(jsonb_path_query_array(s.calls, '$[*].names[*]'));
    policies constant aether.policy[] := aether.policies_in_force(
        v_workflow, args -> 'guardrail_policy', args -> 'settings', actions => names
    );
    rules constant aether.rule[] := array(select unnest(p.rules) from unnest(policies) as p);
    preview constant boolean := (args -> 'preview')::boolean;
    violations jsonb;
    approvals jsonb := '[]'::jsonb;
    refusals jsonb;
    requested boolean := false;
    answer jsonb;
begin
    if policies = '{}' then
        return '{"mode": "none", "stored_mode": "none", "verdict": "pass"}'::jsonb;
    end if;
    -- Checks of an action that is limited or needs approval take turns, in one order, so none counts on stale figures.
    perform aether.take_turn(v_workflow, 'action ' || name) from (
        select distinct name from unnest(names) as name, unnest(rules) as r
        where r.test = 'limit' and r.target = name or r.test = 'approval' and r.spec -> 'pinned' ? name order by name
    ) as contended;

    -- A resumed run carries on the order and limits of its paused parts.
    if args ->> 'resumes_run_id' is not null then
        select earlier.resumed, s.succeeded || earlier.succeeded into s.resumed, s.succeeded
        from aether.earlier_parts(v_workflow, args ->> 'resumes_run_id') as earlier;
    end if;
    -- Judged as if approved, so that nobody is asked for a call that approval would not let through.
    s.approved := (
        select jsonb_object_agg(name, need.proposal -> 'names')
        from aether.needing_approval(v_workflow, policies, args -> 'proposals') as need,
            jsonb_array_elements_text(need.proposal -> 'names') as name
    );
    s.started_at := clock_timestamp();
    violations := coalesce(
        (
            select found.violations
            from aether.judge(v_workflow, policies, array[s], args -> 'reported', preview) as found
        ), '[]'
    );
    if s.approved is not null and not violations @> '[{"verdict": "block"}]' then
        select * into approvals, refusals, requested from aether.settle_approvals(v_workflow, policies, args);
        violations := aether.worst_first(refusals || violations);
    end if;

    answer := aether.guardrail_result(policies, violations) || jsonb_build_object(
        'stored_mode', case when (policies[1]).source = 'stored' then (policies[1]).mode else 'none' end,
        'approvals', approvals, 'requested', requested
    );
    if answer ->> 'verdict' = 'block' then
        perform aether.report(v_workflow, args ->> 'environment', s, policies, violations, jsonb_array_length(s.calls));
    elsif approvals @> '[{"state": "pending"}]' then
        return answer || '{"verdict": "block", "pending": true}';
    elsif not preview then
        perform aether.spend(v_workflow, rules, array[s], args -> 'reported');
        if violations <> '[]' then
            perform aether.report(v_workflow, args ->> 'environment', s, policies, violations, 0);
        end if;
    end if;
    return answer;
end $$;

-- A check and the test of its key in one trip, since an agent waits for both.
create function aether.api_confirmed_check(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    answer constant jsonb := aether.api_check(args);
begin
    perform aether.confirm_key(args);
    return answer;
end $$;

-- Generated from schemas/49_backtest.sql

-- What a draft policy would have done to stored runs.

-- A draft's rules with what it would have learned: from the clean runs before the first of these, and,
-- if those are too few, from the first of these that it passes.
create function aether.backtest_rules(p_workflow bigint, draft jsonb, run_ids text[]) returns aether.rule[]
language plpgsql stable set search_path = '' as $$
declare
    rules constant aether.rule[] := aether.compile_or_refuse(draft);
    settings constant jsonb := draft -> 'dynamic_baseline';
    warm_up constant integer := coalesce((settings -> 'observations_before_guardrails')::integer, 3);
    since constant timestamptz := (
        select started_at from aether.runs where workflow = p_workflow and run_id = run_ids[1]
    );
    history aether.subject[];
    first_runs aether.subject[];
begin
    if not exists (select from unnest(rules) where spec ? 'learns') then
        return rules;
    end if;
    history := aether.teachers(p_workflow, rules, aether.clean_runs(p_workflow, null, since, 1000, false));
    if cardinality(history) < warm_up then
        first_runs := aether.subjects(p_workflow, run_ids[:500 + 5 * warm_up]);
        history := history || array(
            select first_runs[n] from (
                select generate_subscripts(first_runs, 1)
                except select subject from aether.violations(p_workflow, rules, first_runs)
            ) as passing (n)
            where (first_runs[n]).status <> 'blocked' order by n limit warm_up - cardinality(history)
        );
    end if;
    return aether.with_learned(rules, array(
        select aether.taught((p_workflow, target, 0, 0, null, '{}'), history) from unnest(rules) where spec ? 'learns'
    ), settings, true);
end $$;

-- Judges a sixth of the runs, a thousand at a time, which bounds memory. `skipped` runs come before each
-- part. Charges that last for a period are passed on, since their limits reach across parts.
create function aether.backtest_share(p_workflow bigint, rules aether.rule[], run_ids text[], share integer)
returns table (skipped integer, violations aether.violation[], lasting aether.charge[])
language plpgsql stable parallel safe cost 1000000 set search_path = '' as $$
declare
    periodic constant bigint[] := array(
        select ordinality from unnest(rules) with ordinality where spec ? 'period_seconds'
    );
    subjects aether.subject[];
    per_run aether.charge[];
begin
    for head in 1000 * share..cardinality(run_ids) - 1 by 6000 loop
        skipped := head;
        subjects := aether.subjects(p_workflow, run_ids[head + 1:head + 1000]);
        select array_agg(c) filter (where c.rule = any(periodic)), array_agg(c) filter (where c.rule <> all(periodic))
        into lasting, per_run from unnest(aether.charges(p_workflow, rules, subjects)) as c;
        violations := array(
            select v from aether.violations(p_workflow, rules, subjects) as v where not v.cleared
            union all
            select v from aether.limit_violations(rules, per_run) as v
        );
        return next;
    end loop;
end $$;

-- Postgres gives the branches of a union to parallel workers, where it has them.
create function aether.backtest_parts(p_workflow bigint, rules aether.rule[], run_ids text[])
returns table (skipped integer, violations aether.violation[], lasting aether.charge[])
language plpgsql stable set search_path = '' as $$
begin
    return query
    select * from aether.backtest_share(p_workflow, rules, run_ids, 0)
    union all select * from aether.backtest_share(p_workflow, rules, run_ids, 1)
    union all select * from aether.backtest_share(p_workflow, rules, run_ids, 2)
    union all select * from aether.backtest_share(p_workflow, rules, run_ids, 3)
    union all select * from aether.backtest_share(p_workflow, rules, run_ids, 4)
    union all select * from aether.backtest_share(p_workflow, rules, run_ids, 5);
end $$;

-- Counts the runs that break each rule, with the latest five as examples.
create function aether.api_backtest(args jsonb) returns jsonb
language plpgsql stable set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    mode constant text := args #>> '{policy,mode}';
    run_ids text[];
    since timestamptz;
    until timestamptz;
    rules aether.rule[];
begin
    select coalesce(array_agg(run_id order by started_at, run_id), '{}'), min(started_at), max(started_at)
    into run_ids, since, until
    from (
        select run_id, started_at from aether.runs
        where workflow = v_workflow and (args ->> 'environment' is null or environment = args ->> 'environment')
            and started_at >= coalesce((args ->> 'since')::timestamptz, '-infinity')
            and started_at < coalesce((args ->> 'until')::timestamptz, 'infinity')
        order by started_at desc, run_id desc limit (args ->> 'runs')::integer
    ) as newest;
    rules := aether.backtest_rules(v_workflow, args -> 'policy', run_ids);
    return (
        with parts as materialized (select * from aether.backtest_parts(v_workflow, rules, run_ids)),
        found as (
            select rule, subject + skipped as subject, summary from parts, unnest(violations)
            union all
            select rule, subject, summary from aether.limit_violations(rules, array(
                select (subject + skipped, rule, turn, step_id, holder, made_at, amount, spent)::aether.charge
                from parts, unnest(lasting)
            ))
        ),
        broken as materialized (
            select (rules[rule]).id, subject, min(summary collate "C") as summary from found group by 1, subject
        ),
        counted as (
            select id, count(*) as runs, (array_agg(subject order by subject desc))[:5] as latest
            from broken group by id
        ),
        examples as (
            select id, runs,
                jsonb_agg(jsonb_build_object('run_id', run_ids[subject], 'summary', summary) order by subject desc)
                as examples
            from (
                select id, runs, unnest(latest) as subject from counted
            ) as chosen inner join broken using (id, subject)
            group by id, runs
        )
        select jsonb_build_object(
            'mode', mode, 'runs', cardinality(run_ids), 'since', since, 'until', until, 'violating', violating,
            'warned', case mode when 'warn' then violating else 0 end,
            'blocked', case mode when 'block' then violating else 0 end,
            'rules', array(
                select jsonb_build_object(
                    'rule', id, 'kind', kind, 'runs', coalesce(runs, 0), 'examples', coalesce(examples, '[]')
                )
                from (select distinct id, kind from unnest(rules)) as listed left join examples using (id)
                order by runs desc nulls last, id
            )
        )
        from (select count(distinct subject) from broken) as total (violating)
    );
end $$;

-- Generated from schemas/49_suggest.sql

-- A draft policy from a workflow's stable history.
--
-- A list of values is drafted only if it looks complete. The share of runs that brought a value which no
-- other run had estimates the chance that the next run brings a new one (Good-Turing); it must be at most
-- 5%. A ceiling is twice the most that was seen, and what was never negative gets a floor of zero.

-- Twice an amount, rounded up to two significant digits.
create function aether.headroom(most numeric) returns numeric
language sql immutable strict set search_path = '' as $$
    select case when most > 0 then trim_scale(ceil(2 * most / unit) * unit) else 0 end
    from power(10::numeric, floor(log(greatest(2 * most, 1e-9))) - 1) as unit;
$$;

-- The allow-lists and dataset versions.
create function aether.suggest_lists(subjects aether.subject[]) returns jsonb
language sql stable set search_path = '' as $$
    with shown as (
        select dimension, split_part(fact, e'\t', 2) as owner, split_part(fact, e'\t', 3) as name, count(*) as runs
        from unnest(subjects) as s, unnest(s.facts) as fact, split_part(fact, e'\t', 1) as dimension
        where dimension in ('action', 'tool', 'function', 'model', 'prompt', 'decision', 'dataset')
        group by dimension, fact
    ),

    plain as (
        select
            'allowed_' || dimension || 's' as key,
            jsonb_agg(concat_ws(':', nullif(owner, ''), nullif(name, '')) order by owner, name) as list
        from shown
        where dimension not in ('decision', 'dataset')
        group by dimension having count(*) <= 500
    ),

    by_name as (
        select dimension, owner, jsonb_agg(name order by name) as list
        from shown
        where dimension in ('decision', 'dataset')
        group by dimension, owner
        having count(*) <= 50 and sum(runs) >= 5 and count(*) filter (where runs = 1) <= 0.05 * sum(runs)
    )

    select coalesce(jsonb_object_agg(key, list), '{}') from (
        select key, list from plain
        union all
        select
            case dimension when 'decision' then 'allowed_decisions' else 'dataset_version_policies' end as key,
            jsonb_object_agg(owner, list) as list
        from by_name group by dimension having count(*) <= 500
    ) as lists;
$$;

-- Contracts, conditions and calls per run, for each of the 100 most used functions that five runs called.
create function aether.suggest_call_rules(subjects aether.subject[]) returns jsonb
language plpgsql stable set search_path = '' as $$
begin
    return (
        with calls as materialized (
            select s.ordinality as run, call #>> '{names,0}' as action, call -> 'names' as names,
                call -> 'args' as arguments
            from unnest(subjects) with ordinality as s, jsonb_array_elements(s.calls) as call
            where call ? 'args'
        ),
        -- A rule reaches every call that has its name, so it is drafted from all of them.
        named as materialized (
            select run, name as action, arguments from calls, jsonb_array_elements_text(names) as name
            where name in (
                select action from calls where arguments <> '{}'
                group by action having count(distinct run) >= 5 order by count(*) desc, action limit 100
            )
        ),
        functions as (
            select action, sum(calls) as calls, max(calls) as most_calls
            from (select action, count(*) as calls from named group by action, run) as per_run group by action
        ),
        seen as (
            select action, key, value, count(*) as calls, count(distinct run) as runs,
                case when jsonb_typeof(value) = 'number' then value::numeric end as number
            from named, jsonb_each(arguments) group by action, key, value
        ),
        keys as (
            select
                action, key, sum(seen.calls) = min(f.calls) as is_required, sum(runs) as runs,
                sum(seen.calls) filter (where value <> 'null') < min(f.calls) as is_optional,
                case
                    when sum(runs) filter (where value <> 'null') < 5 or length(key) not between 1 and 200 then null
                    -- An id is a number with no ceiling.
                    when bool_and(jsonb_typeof(value) in ('number', 'null'))
                        and key !~ '(^|_)[iI][dD]$|[a-z]I[dD]$' then
                        jsonb_build_object(
                            'max', aether.headroom(max(number)), 'min', case when min(number) >= 0 then 0 end
                        )
                    -- Prose, dates and masked values make no list.
                    when bool_and(
                        value = 'null' or jsonb_typeof(value) = 'string' and value #>> '{}' !~ '\s|\[|^\d{4}-\d\d-\d\d'
                    )
                        and count(*) <= 20 and count(*) filter (where runs = 1) <= 0.05 * sum(runs) then
                        jsonb_build_object('one_of', jsonb_agg(value order by value) filter (where value <> 'null'))
                end as test
            from seen inner join functions as f using (action) group by action, key
        )
        select jsonb_build_object(
            'function_contracts', (
                select jsonb_object_agg(action, contract) from (
                    select action, jsonb_build_object(
                        'required_keys', jsonb_agg(key order by key) filter (where is_required),
                        'allowed_keys', jsonb_agg(key order by key)
                    ) as contract
                    from keys group by action having count(*) <= 100 and min(runs) > 1 and max(length(key)) <= 500
                ) as contracts
            ),
            'argument_conditions', (
                select jsonb_agg(condition) from (
                    select test || jsonb_build_object(
                        'action', action, 'argument', key, 'optional', nullif(is_optional, false)
                    )
                    from keys where test is not null order by action, key limit 500
                ) as conditions (condition)
            ),
            'limits', (
                select jsonb_agg(jsonb_build_object('action', action, 'max_calls', 2 * most_calls) order by action)
                from functions
            )
        )
    );
end $$;

-- Drafts from the latest 2,000 runs that were neither flagged nor in an incident.
create function aether.api_suggest_policy(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
    subjects constant aether.subject[] := aether.subjects(v_workflow, aether.clean_runs(
        v_workflow, args ->> 'environment', coalesce((args ->> 'until')::timestamptz, 'infinity'), 2000, true
    ));
begin
    if cardinality(subjects) < 5 then
        perform aether.refuse(409, format('a suggestion needs 5 stable runs, and there are %s', cardinality(subjects)));
    end if;
    return jsonb_strip_nulls(aether.suggest_lists(subjects) || aether.suggest_call_rules(subjects) || (
        select jsonb_build_object(
            'mode', 'warn', 'description', format('Suggested from %s stable runs.', count(*)),
            'max_step_count', nullif(2 * max(step_count), 0),
            'max_latency_ms',
            case when count(latency_ms) = count(*) then greatest(aether.headroom(max(latency_ms)), 1000) end,
            'max_tokens', case when count(tokens) = count(*) then nullif(aether.headroom(max(tokens)), 0) end,
            'max_cost_usd', case when count(cost_usd) = count(*) then nullif(aether.headroom(max(cost_usd)), 0) end
        )
        from unnest(subjects)
    ));
end $$;
