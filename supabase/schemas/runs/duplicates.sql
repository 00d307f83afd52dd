-- Recognizing a resent run. The stored body and the resent one may have been masked or truncated by different releases,
-- so they are compared by content. A digest would not survive that, and one of unmasked text would expose secrets.

-- Whether replacing parts of `original` with markers can give `redacted`.
create function aether.is_redaction_of(redacted text, original text) returns boolean
language plpgsql immutable set search_path = '' as $$
declare
    segments constant text[] := regexp_split_to_array(
        redacted, '\[masked\](?:number#)?| \[truncated\] \d+ characters in all$|\[truncated\]'
    );
    segment_count constant integer := cardinality(segments);
    remainder text := substr(original, length(segments[1]) + 1);
    segment text;
    segment_offset integer;
begin
    if segment_count < 2 or not starts_with(original, segments[1]) then
        return redacted = original;
    end if;
    foreach segment in array segments[2:segment_count - 1] loop
        segment_offset := strpos(remainder, segment);
        if segment_offset = 0 then
            return false;
        end if;
        remainder := substr(remainder, segment_offset + length(segment));
    end loop;
    return right(remainder, length(segments[segment_count])) = segments[segment_count];
end $$;

-- Whether two strings can be the same original string. Only a marker matches other text.
create function aether.is_same_text(stored text, resent text) returns boolean
language plpgsql immutable set search_path = '' as $$
declare
    marker constant text := '\[(?:masked|truncated)\]';
    length_note constant text := '\[truncated\] (\d+) characters in all$';
    stored_offset constant integer := regexp_instr(stored, marker);
    resent_offset constant integer := regexp_instr(resent, marker);
    prefix_length constant integer := least(stored_offset, resent_offset) - 1;
    suffix_length constant integer := least(
        length(split_part(stored, '[masked]', -1)), length(split_part(resent, '[masked]', -1))
    );
begin
    if substring(stored from length_note) <> substring(resent from length_note) then
        return false;
    elsif aether.is_redaction_of(stored, resent) or aether.is_redaction_of(resent, stored) then
        return true;
    elsif prefix_length < 0
        or stored_offset = resent_offset and regexp_count(stored, marker) = regexp_count(resent, marker)
    then
        return false; -- the markers do not explain the difference
    end if;
    -- Each string can have a marker where the other has text, and masking moves the offset of a truncation. Such
    -- strings are compared before their first marker and after their last.
    return left(stored, prefix_length) = left(resent, prefix_length) and (
        strpos(stored || resent, '[truncated]') > 0 or right(stored, suffix_length) = right(resent, suffix_length)
    );
end $$;

-- Whether two JSON values can be the same original value.
create function aether.is_same_content(stored jsonb, resent jsonb) returns boolean
language plpgsql immutable set search_path = '' as $$
declare
    marker constant text := '\[(masked|truncated)\]';
begin
    if stored is not distinct from resent then
        return true;
    elsif stored is null or resent is null then
        return false;
    elsif jsonb_typeof(stored) = 'object' and jsonb_typeof(resent) = 'object' then
        return not exists (
            select from jsonb_each(stored) as a full join jsonb_each(resent) as b using (key)
            where case
                -- A key can be masked too, and then has no counterpart.
                when a.value is null or b.value is null
                    then not exists (
                        select from jsonb_object_keys(stored || resent) as name
                        where name ~ marker and not (stored ? name and resent ? name)
                    )
                else a.value <> b.value and not aether.is_same_content(a.value, b.value)
            end
        );
    elsif jsonb_typeof(stored) = 'array' and jsonb_typeof(resent) = 'array' then
        return not exists (
            select from rows from (jsonb_array_elements(stored), jsonb_array_elements(resent)) as pair (a, b)
            where a is distinct from b and not aether.is_same_content(a, b)
        );
    elsif jsonb_typeof(stored) = 'string' and jsonb_typeof(resent) = 'string' then
        return aether.is_same_text(stored #>> '{}', resent #>> '{}');
    end if;
    -- A marker can replace a value of any type.
    return stored #>> '{}' ~ ('^' || marker) and jsonb_typeof(stored) = 'string'
        or resent #>> '{}' ~ ('^' || marker) and jsonb_typeof(resent) = 'string';
end $$;

-- The body of an SDK run before OTLP spans joined it. A cancelled step that a span replaced is not kept, so it is taken
-- from `resent`, as is `incomplete` if the run has reached max_steps.
create function aether.revert_joined_spans(stored jsonb, resent jsonb) returns jsonb
language plpgsql immutable set search_path = '' as $$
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
end $$;

-- The rejection of a run whose attempt is already stored; null if it is a new attempt.
create function aether.reject_stored_attempt(
    p_workflow bigint, p_run_id text, p_started_at timestamptz, resent_line text, record_index integer
) returns jsonb
language plpgsql stable set search_path = '' as $$
declare
    attempt_id constant text := aether.find_attempt(p_workflow, p_run_id, p_started_at);
    frame_id bigint;
    stored_body jsonb;
    resent_body jsonb;
begin
    -- Late spans can change the start time in the body of an assessed run, but not its column.
    select archive_frame into frame_id from aether.runs
    where workflow = p_workflow and run_id = attempt_id
        and (started_at = p_started_at or (body ->> 'started_at')::timestamptz = p_started_at);
    if not found then
        return null;
    elsif aether.is_stored_line(p_workflow, attempt_id, resent_line) then
        return aether.build_rejection(record_index, null, null);
    end if;
    stored_body := case
        when frame_id is null then aether.read_run_body(p_workflow, attempt_id)
        else aether.read_archived_body(frame_id, aether.expand_body_line(resent_line))
    end::jsonb;
    resent_body := aether.expand_body_line(resent_line)::jsonb;
    if aether.is_same_content(stored_body, resent_body)
        or aether.is_same_content(aether.revert_joined_spans(stored_body, resent_body), resent_body)
    then
        return aether.build_rejection(record_index, null, null);
    end if;
    return aether.build_rejection(
        record_index, 'already_exists',
        format('run_id: %s is already stored with this started_at and a different body', to_json(p_run_id))
    );
end $$;
