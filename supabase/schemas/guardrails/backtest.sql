-- Backtests: evaluating a draft policy on stored runs without storing the result.

-- Compiles a draft policy and trains its allowlists on the clean runs before run_ids[1]. If those do not complete the
-- warm-up, the first passing runs of `run_ids` are added.
create function aether.build_backtest_rules(p_workflow bigint, draft jsonb, run_ids text[]) returns aether.rule[]
language plpgsql stable set search_path = '' as $$
declare
    max_training_runs constant integer := 1000;
    rules constant aether.rule[] := aether.compile_and_validate_policy(draft);
    settings constant jsonb := draft -> 'dynamic_baseline';
    warm_up constant integer := coalesce((settings -> 'observations_before_guardrails')::integer, 3);
    since constant timestamptz := (
        select started_at from aether.runs where workflow = p_workflow and run_id = run_ids[1]
    );
    training_subjects aether.subject[];
    first_runs aether.subject[];
begin
    if not exists (select from unnest(rules) where spec ? 'learns') then
        return rules;
    end if;
    training_subjects := aether.select_training_runs(
        p_workflow, rules, aether.select_clean_run_ids(p_workflow, null, since, max_training_runs, false)
    );
    if cardinality(training_subjects) < warm_up then
        first_runs := aether.load_subjects(p_workflow, run_ids[:500 + 5 * warm_up]);
        training_subjects := training_subjects || array(
            select first_runs[run_index] from (
                select generate_subscripts(first_runs, 1)
                except select subject_index from aether.find_violations(p_workflow, rules, first_runs)
            ) as passing (run_index)
            where (first_runs[run_index]).status <> 'blocked' order by run_index
            limit warm_up - cardinality(training_subjects)
        );
    end if;
    return aether.apply_learned_allowlists(rules, array(
        select aether.train_allowlist((p_workflow, target, 0, 0, null, '{}'), training_subjects) from unnest(rules)
        where spec ? 'learns'
    ), settings, true);
end $$;

-- Evaluates every sixth chunk of `run_ids`, starting at chunk `partition_index`. Chunking bounds memory use.
-- `run_offset` is the number of runs before the chunk. Charges for period limits are returned unevaluated, because
-- those limits span chunks.
create function aether.backtest_partition(
    p_workflow bigint, rules aether.rule[], run_ids text[], partition_index integer
) returns table (run_offset integer, violations aether.violation[], period_charges aether.limit_charge[])
language plpgsql stable parallel safe cost 1000000 set search_path = '' as $$
declare
    chunk_size constant integer := 1000;
    partition_count constant integer := 6;
    period_rule_indexes constant bigint[] := array(
        select ordinality from unnest(rules) with ordinality where spec ? 'period_seconds'
    );
    subjects aether.subject[];
    run_charges aether.limit_charge[];
begin
    for chunk_start in chunk_size * partition_index..cardinality(run_ids) - 1 by chunk_size * partition_count loop
        run_offset := chunk_start;
        subjects := aether.load_subjects(p_workflow, run_ids[chunk_start + 1:chunk_start + chunk_size]);
        select array_agg(charge) filter (where charge.rule_index = any(period_rule_indexes)),
            array_agg(charge) filter (where charge.rule_index <> all(period_rule_indexes))
        into period_charges, run_charges from unnest(aether.compute_charges(p_workflow, rules, subjects)) as charge;
        violations := array(
            select violation from aether.find_violations(p_workflow, rules, subjects) as violation
            where not violation.is_approved
            union all
            select violation from aether.find_limit_violations(rules, run_charges) as violation
        );
        return next;
    end loop;
end $$;

-- Evaluates all six partitions. They are branches of a union so that Postgres can assign them to parallel workers.
create function aether.backtest_all_partitions(p_workflow bigint, rules aether.rule[], run_ids text[])
returns table (run_offset integer, violations aether.violation[], period_charges aether.limit_charge[])
language plpgsql stable set search_path = '' as $$
begin
    return query
    select * from aether.backtest_partition(p_workflow, rules, run_ids, 0)
    union all select * from aether.backtest_partition(p_workflow, rules, run_ids, 1)
    union all select * from aether.backtest_partition(p_workflow, rules, run_ids, 2)
    union all select * from aether.backtest_partition(p_workflow, rules, run_ids, 3)
    union all select * from aether.backtest_partition(p_workflow, rules, run_ids, 4)
    union all select * from aether.backtest_partition(p_workflow, rules, run_ids, 5);
end $$;

-- Counts the stored runs that violate each rule of a draft policy, with the latest five as examples.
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
    ) as latest_runs;
    rules := aether.build_backtest_rules(v_workflow, args -> 'policy', run_ids);
    return (
        with chunks as materialized (select * from aether.backtest_all_partitions(v_workflow, rules, run_ids)),
        all_violations as (
            select rule_index, subject_index + run_offset as subject_index, summary from chunks, unnest(violations)
            where fact is distinct from 'untraced'
            union all
            select rule_index, subject_index, summary from aether.find_limit_violations(rules, array(
                select (
                    subject_index + run_offset, rule_index, call_index, step_id, scope_id, called_at, amount,
                    is_consumed
                )::aether.limit_charge
                from chunks, unnest(period_charges)
            ))
        ),
        violating_runs as materialized (
            select (rules[rule_index]).id, subject_index, min(summary collate "C") as summary from all_violations
            group by 1, subject_index
        ),
        rule_counts as (
            select id, count(*) as run_count,
                (array_agg(subject_index order by subject_index desc))[:5] as latest_indexes
            from violating_runs group by id
        ),
        examples as (
            select id, run_count,
                jsonb_agg(
                    jsonb_build_object('run_id', run_ids[subject_index], 'summary', summary) order by subject_index desc
                ) as examples
            from (
                select id, run_count, unnest(latest_indexes) as subject_index from rule_counts
            ) as example_runs inner join violating_runs using (id, subject_index)
            group by id, run_count
        )
        select jsonb_build_object(
            'mode', mode, 'runs', cardinality(run_ids), 'since', since, 'until', until, 'violating', violating_count,
            'warned', case mode when 'warn' then violating_count else 0 end,
            'blocked', case mode when 'block' then violating_count else 0 end,
            'untraced', (
                select count(distinct subject_index + run_offset) from chunks, unnest(violations)
                where fact = 'untraced'
            ),
            'rules', array(
                select jsonb_build_object(
                    'rule', id, 'kind', kind, 'runs', coalesce(run_count, 0), 'examples', coalesce(examples, '[]')
                )
                from (select distinct id, kind from unnest(rules)) as distinct_rules left join examples using (id)
                order by run_count desc nulls last, id
            )
        )
        from (select count(distinct subject_index) from violating_runs) as total (violating_count)
    );
end $$;
