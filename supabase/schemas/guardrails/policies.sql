-- Storing policy versions, and loading the policies that apply to a run.

-- Trigger function that rejects every update.
create function aether.reject_policy_update() returns trigger
language plpgsql set search_path = '' as $$
begin
    raise exception 'policy versions are immutable: insert a new version instead of updating one';
end $$;
create trigger reject_update before update on aether.policies
for each row execute function aether.reject_policy_update();

-- Returns the latest policy version, or null if the workflow has none.
create function aether.get_current_policy(p_workflow bigint) returns aether.policies
language plpgsql stable set search_path = '' as $$
begin
    return (
        select policy_row from aether.policies as policy_row where workflow = p_workflow order by version desc limit 1
    );
end $$;

-- Compiles the stored policy and the inline policy, in that order, omitting any that is absent. `run_settings` apply
-- only to the inline policy. `actions` is passed to aether.compile_policy.
create function aether.get_effective_policies(
    p_workflow bigint, inline_document jsonb, run_settings jsonb, unassessed_run_ids text[] default '{}',
    actions text[] default null
) returns aether.policy[]
language plpgsql set search_path = '' as $$
declare
    default_approval_ttl_seconds constant integer := 3600;
    stored_policy constant aether.policies := aether.get_current_policy(p_workflow);
    documents constant jsonb[] := array[stored_policy.document, jsonb_strip_nulls(nullif(inline_document, 'null'))];
    policies aether.policy[] := '{}'::aether.policy[];
    compiled_policy aether.policy;
    baseline_settings jsonb;
begin
    for i in 1..2 loop
        continue when documents[i] is null;
        compiled_policy := (
            case i when 1 then 'stored' else 'inline' end, documents[i] ->> 'policy_id',
            case i when 1 then stored_policy.version end,
            coalesce(documents[i] ->> 'mode', 'warn'), aether.compile_policy(documents[i], actions),
            make_interval(
                secs => coalesce((documents[i] -> 'approval_ttl_seconds')::integer, default_approval_ttl_seconds)
            ), true
        );
        if documents[i] ? 'dynamic_baseline' then
            baseline_settings := case i when 1 then '{}' else jsonb_strip_nulls(run_settings) end
                || (documents[i] -> 'dynamic_baseline');
            perform aether.initialize_allowlists(p_workflow, documents[i], compiled_policy.rules, unassessed_run_ids);
            compiled_policy.rules := aether.apply_learned_allowlists(
                compiled_policy.rules,
                array(select allowlist from aether.learned_allowlists as allowlist where workflow = p_workflow),
                baseline_settings, i = 1
            );
            compiled_policy.is_stable := not baseline_settings ?| '{max_observations,sliding_window_days}'
                and not exists (select from unnest(compiled_policy.rules) where spec ? 'learns' and not spec ? 'armed');
        end if;
        policies := policies || compiled_policy;
    end loop;
    return policies;
end $$;

-- Compiles a policy document, and raises a 422 error if a regular expression or JSON path in it is invalid.
create function aether.compile_and_validate_policy(document jsonb) returns aether.rule[]
language plpgsql set search_path = '' as $$
declare
    rules constant aether.rule[] := aether.compile_policy(document);
begin
    perform aether.raise_api_error(422, 'invalid_request', id || ': ' || (spec ->> 'error')) from unnest(rules)
    where spec ? 'error';
    return rules;
end $$;

-- Serialises a policy version for API responses.
create function aether.serialize_policy(policy_row aether.policies) returns jsonb
language sql stable set search_path = '' as $$
    select policy_row.document || jsonb_build_object(
        'version', policy_row.version, 'created_by', policy_row.created_by, 'created_at', policy_row.created_at
    );
$$;

-- Stores a new policy version, unless it equals the current one. New learned allowlists and period limits are
-- initialised from stored runs. Raises 409 if args.expected_version is not the current version, which is 0 for none.
create function aether.api_put_policy(args jsonb) returns jsonb
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    backfill_batch_size constant integer := 500;
    v_workflow constant bigint := aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id');
    rules constant aether.rule[] := aether.compile_and_validate_policy(args -> 'policy');
    policy_row aether.policies;
    old_rules aether.rule[];
    new_limits aether.rule[];
    recent_run_ids text[];
begin
    perform aether.acquire_advisory_lock(v_workflow, 'learning');
    policy_row := aether.get_current_policy(v_workflow);
    if policy_row.document = args -> 'policy' then
        return aether.serialize_policy(policy_row);
    elsif (args ->> 'expected_version')::integer <> coalesce(policy_row.version, 0) then
        perform aether.raise_api_error(
            409, 'conflict', concat(
                'expected_version: the current version is ', coalesce(policy_row.version, 0),
                ', stored by ' || policy_row.created_by
            )
        );
    end if;
    old_rules := aether.compile_policy(policy_row.document);
    insert into aether.policies (workflow, version, document, created_by)
    values (v_workflow, coalesce(policy_row.version, 0) + 1, args -> 'policy', args ->> 'actor')
    returning * into policy_row;

    -- An allowlist that only inline policies trained is controlled by the agent, so it is retrained.
    delete from aether.learned_allowlists where workflow = v_workflow and dimension in (
        select target from unnest(rules) where spec ? 'learns'
        except select target from unnest(old_rules) where spec ? 'learns'
    );
    perform aether.initialize_allowlists(v_workflow, policy_row.document, rules, '{}');

    -- Backfill each new period limit with the calls already made in its period.
    new_limits := array(
        select rule_row from (select unnest(rules)) as compiled (rule_row)
        where (rule_row).spec ? 'period_seconds' and (rule_row).id not in (select id from unnest(old_rules))
    );
    recent_run_ids := array(
        select run_id from aether.runs
        where workflow = v_workflow and started_at > now() - (
            select make_interval(secs => max((spec -> 'period_seconds')::integer)) from unnest(new_limits)
        ) and exists (select from aether.assessments as a where a.workflow = v_workflow and a.run_id = runs.run_id)
        order by started_at desc limit 20000
    );
    for i in 1..cardinality(recent_run_ids) by backfill_batch_size loop
        perform aether.record_limit_usage(
            v_workflow, new_limits, aether.load_subjects(v_workflow, recent_run_ids[i:i + backfill_batch_size - 1]),
            null
        );
    end loop;

    perform aether.write_audit_log(
        args, 'policy.put', jsonb_build_object('version', policy_row.version, 'mode', policy_row.document -> 'mode')
    );
    return aether.serialize_policy(policy_row);
end $$;

-- Returns the policy version args.version, or the current one.
create function aether.api_policy(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    policy_row aether.policies;
begin
    select * into policy_row from aether.policies
    where workflow = aether.find_workflow(args) and version = coalesce((args ->> 'version')::integer, version)
    order by version desc limit 1;
    if not found then
        perform aether.raise_api_error(
            404, 'not_found', concat(
                'workflow_id: ', args ->> 'workflow_id', ' has no policy', ' version ' || (args ->> 'version')
            )
        );
    end if;
    return aether.serialize_policy(policy_row);
end $$;

-- Lists a workflow's policy versions, newest first.
create function aether.api_policy_versions(args jsonb) returns jsonb
language sql stable set search_path = '' as $$
    select aether.build_page(array(
        select aether.serialize_policy(policy_row) from aether.policies as policy_row
        where workflow = aether.find_workflow(args) and (version >= (args ->> 'cursor')::integer) is not true
        order by version desc limit (args ->> 'limit')::integer + 1
    ), args, 'version');
$$;

-- Returns the stored policy's mode, or 'none'. The SDK uses it to decide whether a tool call needs a check.
create function aether.api_policy_mode(args jsonb) returns jsonb
language plpgsql stable set search_path = '' as $$
begin
    return jsonb_build_object(
        'mode', coalesce((aether.get_current_policy(aether.find_workflow(args))).document ->> 'mode', 'none')
    );
end $$;

-- Lists the current policy's rules with their learned values.
create function aether.api_policy_rules(args jsonb) returns jsonb
language sql set search_path = '' as $$
    select jsonb_build_object('items', coalesce(jsonb_agg(
        jsonb_build_object('rule', rule_row.id, 'kind', rule_row.kind) || case
            when rule_row.rule_type in ('condition', 'source', 'limit') then jsonb_build_object(
                'settings',
                rule_row.spec - '{pattern,compiled_path}'::text[] || jsonb_build_object('action', rule_row.target)
            )
            when rule_row.spec ? 'learns' then jsonb_build_object(
                'warming_up', not rule_row.spec ? 'armed', 'learned', aether.get_learned_names(rule_row)
            )
            else '{}'
        end
    ), '[]'), 'next', null)
    from unnest(aether.get_effective_policies(aether.find_workflow(args), null, null)) as compiled_policy,
        unnest(compiled_policy.rules) as rule_row;
$$;
