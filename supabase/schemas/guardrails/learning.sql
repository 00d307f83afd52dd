-- Allowlists learned from clean runs (a policy's dynamic_baseline).

-- Returns `allowlist` updated with the clean runs in `subjects`. Start times are capped at now(), so that a future
-- timestamp cannot expire other facts.
create function aether.train_allowlist(allowlist aether.learned_allowlists, subjects aether.subject[])
returns aether.learned_allowlists
language plpgsql stable set search_path = '' as $$
begin
    allowlist.last_seen_by_fact := allowlist.last_seen_by_fact || coalesce((
        select jsonb_object_agg(
            fact, jsonb_build_array(
                allowlist.training_run_count + run_index,
                greatest(seen_at, (allowlist.last_seen_by_fact -> fact -> 1)::numeric)
            )
        )
        from (
            select fact, max(subject_row.ordinality) as run_index,
                extract(epoch from least(max(subject_row.started_at), now())) as seen_at
            from unnest(subjects) with ordinality as subject_row, unnest(subject_row.facts) as fact
            where starts_with(fact, allowlist.dimension || e'\t') group by fact
        ) as run_facts
    ), '{}');
    allowlist.training_run_count := allowlist.training_run_count + cardinality(subjects);
    allowlist.latest_run_epoch := greatest(allowlist.latest_run_epoch, (
        select max(extract(epoch from least(started_at, now()))) from unnest(subjects)
    ));
    return allowlist;
end $$;

-- Adds the learned values to `rules`, and marks the rules whose warm-up has ended as 'armed'. Expiry windows end at
-- the latest clean run, so an idle period expires nothing.
create function aether.apply_learned_allowlists(
    rules aether.rule[], allowlists aether.learned_allowlists[], settings jsonb, is_stored boolean
) returns aether.rule[]
language plpgsql stable set search_path = '' as $$
declare
    default_warm_up constant integer := 3;
begin
    return array(
        select (
            rule_row.id, rule_row.kind, rule_row.rule_type, rule_row.target,
            case when allowlist.dimension is null then rule_row.allowed else array(
                select key from jsonb_each(allowlist.last_seen_by_fact)
                where (
                    (value -> 0)::bigint <= allowlist.training_run_count - (settings ->> 'max_observations')::bigint
                ) is not true and (
                    (value -> 1)::numeric
                    < allowlist.latest_run_epoch - 86400 * (settings ->> 'sliding_window_days')::numeric
                ) is not true
            ) end,
            rule_row.required,
            case
                when allowlist.training_run_count + case when is_stored then allowlist.excluded_run_count else 0 end
                    >= coalesce((settings ->> 'observations_before_guardrails')::bigint, default_warm_up)
                    then rule_row.spec || '{"armed": true}'
                else rule_row.spec
            end
        )::aether.rule
        from unnest(rules) with ordinality as rule_row
        left join unnest(allowlists) as allowlist on rule_row.spec ? 'learns' and allowlist.dimension = rule_row.target
        order by rule_row.ordinality
    );
end $$;

-- Returns the ids of the latest `max_runs` runs before `started_before` that have no unaccepted incident, oldest
-- first. At most 5 * max_runs runs are scanned, which bounds the cost when most runs have incidents.
create function aether.select_clean_run_ids(
    p_workflow bigint, p_environment text, started_before timestamptz, max_runs integer, exclude_flagged boolean
) returns text[]
language plpgsql stable set search_path = '' as $$
begin
    return array(
        select run_id from (
            select run.run_id, run.started_at
            from (
                select run_id, started_at, status from aether.runs
                where workflow = p_workflow and started_at < started_before
                    and environment = coalesce(p_environment, environment)
                order by started_at desc, run_id desc limit max_runs * 5
            ) as run, lateral (
                select from aether.assessments as assessment
                where assessment.workflow = p_workflow and assessment.run_id = run.run_id
                    and assessment.position is not null
                    and (not exclude_flagged or assessment.severity in ('info', 'low')) offset 0
            ) as assessed
            where coalesce(
                (
                    select bool_and(accepted_at is not null)
                    from aether.incidents where workflow = p_workflow and run_id = run.run_id
                ),
                run.status <> 'blocked'
            )
            order by run.started_at desc, run.run_id desc limit max_runs
        ) as latest_runs
        order by started_at, run_id
    );
end $$;

-- Returns the runs in `run_ids` that can train a new policy: those that used no approval and violate no rule other
-- than the learned allowlists.
create function aether.select_training_runs(p_workflow bigint, rules aether.rule[], run_ids text[])
returns aether.subject[]
language plpgsql stable set search_path = '' as $$
declare
    subjects constant aether.subject[] := aether.load_subjects(p_workflow, run_ids);
    violating_indexes constant bigint[] := array(
        select subject_index from aether.find_violations(p_workflow, rules, subjects)
        where not (rules[rule_index]).spec ? 'learns'
    );
begin
    return array(
        select subject_row from (
            select unnest(subjects), generate_subscripts(subjects, 1)
        ) as runs (subject_row, run_index)
        where run_index <> all(violating_indexes) and (subject_row).approved is null
    );
end $$;

-- Initialises each allowlist that `rules` learn and that does not exist yet. It trains on the last 1,000 clean runs
-- and on `unassessed_run_ids` from the current batch. Training runs are selected with the full policy `document`.
create function aether.initialize_allowlists(
    p_workflow bigint, document jsonb, rules aether.rule[], unassessed_run_ids text[]
) returns void
language plpgsql set search_path = '' as $$
declare
    max_training_runs constant integer := 1000;
    new_dimensions constant text[] := array(
        select target from unnest(rules) where spec ? 'learns'
        except select dimension from aether.learned_allowlists where workflow = p_workflow
    );
    training_subjects aether.subject[];
begin
    if new_dimensions <> '{}' then
        perform aether.acquire_advisory_lock(p_workflow, 'learning');
        training_subjects := aether.select_training_runs(
            p_workflow, aether.compile_policy(document),
            aether.select_clean_run_ids(p_workflow, null, 'infinity', max_training_runs, false) || unassessed_run_ids
        );
        insert into aether.learned_allowlists
        select allowlist.*
        from unnest(new_dimensions) as name,
            aether.train_allowlist((p_workflow, name, 0, 0, null, '{}'), training_subjects) as allowlist
        on conflict do nothing;
    end if;
end $$;

-- Returns a rule's learned values in the syntax of a policy document.
create function aether.get_learned_names(rule_row aether.rule) returns text[]
language sql immutable set search_path = '' as $$
    select array(
        select btrim(replace(substr(fact, length(rule_row.target) + 2), e'\t', ':'), ':')
        from unnest(rule_row.allowed) as fact
    );
$$;
