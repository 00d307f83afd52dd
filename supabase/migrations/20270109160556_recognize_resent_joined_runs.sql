select aether.begin_migration();

SET local check_function_bodies = off;

CREATE OR REPLACE FUNCTION aether.reject_stored_attempt (
  p_workflow   bigint,
  p_run_id     text,
  p_started_at timestamp with time zone,
  resent_body  text,
  record_index integer
)
  RETURNS jsonb
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    attempt_id constant text := aether.find_attempt(p_workflow, p_run_id, p_started_at);
    stored_body json;
begin
    -- Late spans can change the start time in the body of an assessed run, but not its column.
    select body into stored_body from aether.runs
    where workflow = p_workflow and run_id = attempt_id
        and (started_at = p_started_at or (body ->> 'started_at')::timestamptz = p_started_at);
    if not found then
        return null;
    elsif stored_body::text = resent_body or aether.is_same_content(stored_body::jsonb, resent_body::jsonb)
        or aether.is_same_content(
            aether.revert_joined_spans(stored_body::jsonb, resent_body::jsonb), resent_body::jsonb
        )
    then
        return aether.build_rejection(record_index, null, null);
    end if;
    return aether.build_rejection(
        record_index, 'already_exists',
        format('run_id: %s is already stored with this started_at and a different body', to_json(p_run_id))
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.revert_joined_spans (
  stored jsonb,
  resent jsonb
)
  RETURNS jsonb
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
declare
    max_steps constant integer := 10000;
    sdk_steps constant jsonb := (
        select jsonb_agg(
            case
                when step -> 'metadata' ? 'aether.replaced'
                    and resent_step @> jsonb_build_object('step_id', step -> 'step_id', 'status', 'cancelled')
                    then resent_step
                else step
            end order by step_index
        )
        from rows from (jsonb_array_elements(stored -> 'steps'), jsonb_array_elements(resent -> 'steps'))
            with ordinality as pair (step, resent_step, step_index)
        where step is not null and (step -> 'metadata' ? 'aether.joined') is not true
    );
    reverted jsonb := stored - 'steps';
begin
    if jsonb_array_length(stored -> 'steps') = max_steps and stored @? '$.steps[*].metadata."aether.joined"' then
        reverted := (reverted - 'incomplete')
            || jsonb_strip_nulls(jsonb_build_object('incomplete', resent -> 'incomplete'));
    end if;
    if sdk_steps is null and not resent ? 'steps' then
        return reverted;
    end if;
    return reverted || jsonb_build_object('steps', coalesce(sdk_steps, '[]'));
end $function$;

select aether.apply_access_rules();
