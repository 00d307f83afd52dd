-- Whether a violation was stopped. The verdict block says what the policy requires, not what happened: a call that
-- sent no check has already executed when its run is evaluated.

-- Sets `stopped` on each violation of a recorded run. A violation by calls is stopped if none of them executed. One by
-- the whole run, such as a budget's, is stopped if a check stopped the run for that rule, which `check_violations`
-- shows. A list's violation names only the first step, so with `match_names` it covers every call of that name.
create function aether.mark_stopped_violations(
    violations jsonb, calls jsonb, check_violations jsonb, match_names boolean default true
) returns jsonb
language plpgsql immutable strict set search_path = '' as $$
declare
    name_kinds constant text := '^(blocked_|approval_required|(action|function|tool)_guardrail)';
    call_kinds constant text := '^(function_contract|argument_|required_order|(call|sum)_limit|decision_)';
begin
    return to_jsonb(array(
        select violation || jsonb_build_object('stopped', coalesce(
            (
                select bool_and((call ->> 'status' in ('blocked', 'paused')) is true)
                from jsonb_array_elements(case
                    when match_names and violation ->> 'kind' ~ name_kinds
                        then jsonb_path_query_array(calls, '$[*] ? (@.names[*] == $value)', violation)
                    when violation ? 'step_id' and violation ->> 'kind' ~ (name_kinds || '|' || call_kinds)
                        then jsonb_path_query_array(calls, '$[*] ? (@.step == $step_id)', violation)
                end) as call
            ),
            check_violations @> jsonb_build_array(jsonb_build_object('rule', violation -> 'rule', 'stopped', true))
        ))
        from jsonb_array_elements(violations) as violation
    ));
end $$;

-- Sets `stopped` on each violation that lacks it.
create function aether.fill_stopped_flags(violations jsonb, is_stopped boolean) returns jsonb
language plpgsql immutable set search_path = '' as $$
begin
    return to_jsonb(array(
        select jsonb_build_object('stopped', is_stopped) || violation from jsonb_array_elements(violations) as violation
    ));
end $$;

-- Job: sets `stopped` in one batch of the incidents that lack it, in their runs' assessments and in the rollups.
-- Returns 1 if more may remain, otherwise 0.
create function aether.backfill_stopped_flags() returns integer
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    batch_size constant integer := 200;
    v_workflow constant bigint := (select min(workflow) from aether.incidents where stopped is null);
    incident record;
    check_violations jsonb;
    is_counted boolean;
begin
    -- Assessment and deletion take the same locks before they change rollups.
    perform from aether.baselines where workflow = v_workflow order by id for no key update;
    for incident in
        select i.*, coalesce(run.calls, '[]') as calls, run.started_at, run.environment as run_environment, not exists (
            select from aether.approvals where workflow = v_workflow and outcome_run_id = i.run_id and state = 'used'
        ) as has_no_approved_call
        from (
            select * from aether.incidents where workflow = v_workflow and stopped is null
            order by id limit batch_size for no key update
        ) as i
        left join aether.runs as run on run.workflow = v_workflow and run.run_id = i.run_id
    loop
        check_violations := aether.fill_stopped_flags(incident.violations, incident.stopped_calls > 0);
        update aether.incidents set stopped = (aether.rank_violations(
            aether.mark_stopped_violations(violations, incident.calls, check_violations, incident.has_no_approved_call)
        ) #> '{0,stopped}')::boolean
        where workflow = v_workflow and id = incident.id;
        update aether.assessments set guardrail_stopped = (aether.rank_violations(aether.mark_stopped_violations(
            guardrail_result -> 'violations', incident.calls, check_violations, incident.has_no_approved_call
        )) #> '{0,stopped}')::boolean
        where workflow = v_workflow and run_id = incident.run_id and guardrail_stopped is null
        returning guardrail_stopped and guardrail_verdict <> 'pass' into is_counted;
        if is_counted then
            update aether.rollups set stopped = stopped + 1
            where workflow = v_workflow and environment = incident.run_environment and (grain, period) in (
                ('hour', date_trunc('hour', incident.started_at, 'UTC')),
                ('day', date_trunc('day', incident.started_at, 'UTC'))
            );
        end if;
    end loop;
    return (v_workflow is not null)::integer;
end $$;
