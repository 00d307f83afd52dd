select aether.begin_migration();

SET local check_function_bodies = off;

CREATE OR REPLACE FUNCTION aether.allocate_attempt_id (
  p_workflow   bigint,
  p_run_id     text,
  p_started_at timestamp with time zone
)
  RETURNS text
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    own_id constant text := aether.build_attempt_id(p_run_id, p_started_at);
    previous_start constant timestamptz := aether.get_attempt_start(p_workflow, p_run_id);
    latest record;
    until timestamptz := 'infinity'::timestamptz;
begin
    select started_at, received_at into latest from aether.runs where workflow = p_workflow and run_id = p_run_id;
    -- A check without started_at records under the run_id, so only its time tells which attempt made it.
    if not exists (
        select from aether.checked_attempts where workflow = p_workflow and run_id in (p_run_id, own_id)
    ) then
        until := greatest(p_started_at, latest.started_at);
        if latest.started_at > p_started_at then
            perform aether.move_guardrail_rows(p_workflow, p_run_id, own_id, until);
        elsif aether.is_imported(until, latest.received_at) then
            until := latest.received_at; -- the agent's times are not comparable with the server's
        end if;
    end if;
    if latest.started_at > p_started_at then
        return own_id;
    elsif latest.started_at is not null then
        perform aether.supersede_attempt(
            p_workflow, p_run_id, aether.build_attempt_id(p_run_id, latest.started_at), p_started_at
        );
    end if;
    if previous_start <> p_started_at then
        perform aether.move_guardrail_rows(
            p_workflow, p_run_id, aether.build_attempt_id(p_run_id, previous_start), until
        );
        if until = 'infinity' then
            perform aether.move_guardrail_rows(p_workflow, own_id, p_run_id, until);
        end if;
    end if;
    return p_run_id;
end $function$;

select aether.apply_access_rules();
