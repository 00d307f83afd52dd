select aether.begin_migration();

SET local check_function_bodies = off;

CREATE OR REPLACE FUNCTION aether.evaluate_runs (
  baseline_row aether.baselines,
  run_ids      text[]
)
  RETURNS TABLE (
    run_id  text,
    verdict text,
    result  jsonb
  )
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
declare
    stored_document constant jsonb := (aether.get_current_policy(baseline_row.workflow)).document;
    inline_settings jsonb[]; -- each run's inline policy and baseline settings
    start_times timestamptz[];
    run_ids_without_policy text[] := '{}'::text[];
    policies aether.policy[];
    has_periods boolean;
    first_index integer := 1;
    last_index integer;
begin
    select
        array_agg(case when run.inline_policy is not null then jsonb_build_object(
            'policy', run.inline_policy, 'observations_before_guardrails', run.observations_before_guardrails,
            'max_observations', run.max_observations, 'sliding_window_days', run.sliding_window_days
        ) end),
        array_agg(run.started_at)
    into inline_settings, start_times
    from unnest(run_ids) as requested_run_id,
        lateral (
            select * from aether.runs where workflow = baseline_row.workflow and runs.run_id = requested_run_id offset 0
        ) as run;
    if stored_document is null and array_remove(inline_settings, null) = '{}' then
        return;
    end if;
    -- Environments share the learned allowlists and limit usage, so the baseline's lock is not sufficient.
    perform aether.acquire_advisory_lock(baseline_row.workflow, 'learning');
    perform aether.separate_concurrent_attempts(baseline_row.workflow, run_ids);
    while first_index <= cardinality(run_ids) loop
        last_index := first_index;
        if stored_document is null and inline_settings[first_index] is null then
            run_ids_without_policy := run_ids_without_policy || run_ids[first_index];
        else
            policies := aether.get_effective_policies(
                baseline_row.workflow, inline_settings[first_index] -> 'policy',
                inline_settings[first_index] - 'policy', run_ids_without_policy
            );
            has_periods := exists (
                select from unnest(policies) as compiled_policy, unnest(compiled_policy.rules) as rule_row
                where rule_row.spec ? 'period_seconds'
            );
            -- Extend the group while the rules are stable, the inline policy is the same and, for period limits,
            -- start times do not decrease.
            while last_index < cardinality(run_ids) and (policies[1]).is_stable and (policies[2]).is_stable is not false
                and inline_settings[last_index + 1] is not distinct from inline_settings[first_index]
                and (start_times[last_index + 1] >= start_times[last_index] or not has_periods)
            loop
                last_index := last_index + 1;
            end loop;
            return query
            select * from aether.evaluate_run_group(baseline_row, policies, run_ids[first_index:last_index]);
        end if;
        first_index := last_index + 1;
    end loop;
end $function$;

CREATE OR REPLACE FUNCTION aether.separate_concurrent_attempts (
  p_workflow bigint,
  run_ids    text[]
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
begin
    perform aether.move_guardrail_rows(p_workflow, id, own_id, 'infinity'::timestamptz)
    from unnest(run_ids) as id,
        lateral (
            select started_at from aether.checked_attempts where workflow = p_workflow and run_id = id offset 0
        ) as checked,
        aether.build_attempt_id(id, checked.started_at) as own_id
    where checked.started_at <> (select started_at from aether.runs where workflow = p_workflow and run_id = id)
        and aether.get_attempt_start(p_workflow, own_id) is null;
end $function$;

select aether.apply_access_rules();
