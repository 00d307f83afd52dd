-- Attempts: runs with the same run_id and different start times. The run_id column of every table holds an attempt id.
-- That is the run_id itself for the latest stored attempt, so a lookup by run_id finds the latest. Any other attempt
-- has its start time appended. Decisions always keep the run_id, and belong to an attempt by their time.

-- The id of an attempt that is not the latest.
create function aether.build_attempt_id(p_run_id text, p_started_at timestamptz) returns text
language sql stable set search_path = '' as $$
    select p_run_id || '~attempt-' || to_char(p_started_at at time zone 'UTC', 'YYYYMMDD"T"HH24MISSUS"Z"');
$$;

-- The run_id that an attempt was sent with.
create function aether.get_run_id(attempt_id text) returns text
language plpgsql immutable set search_path = '' as $$
begin
    return regexp_replace(attempt_id, '~attempt-[0-9]{8}T[0-9]{12}Z$', '');
end $$;

-- The keys by which an API response refers to an attempt.
create function aether.serialize_attempt_id(attempt_id text) returns jsonb
language sql immutable set search_path = '' as $$
    select jsonb_build_object('run_id', aether.get_run_id(attempt_id), 'attempt_id', attempt_id);
$$;

-- A run's attempts, including those that are known only from their checks.
create function aether.list_attempts(p_workflow bigint, p_run_id text)
returns table (attempt_id text, started_at timestamptz, is_stored boolean)
language plpgsql stable set search_path = '' set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    return query
    select attempt.run_id::text collate "default", attempt.started_at, attempt.is_stored
    -- Two ranges of the primary key: the run_id, and the ids that extend it.
    from (values (p_run_id, p_run_id), (p_run_id || '~attempt-', p_run_id || '~attempt.')) as bounds (low, high),
        lateral (
            select r.run_id, r.started_at, true from aether.runs as r
            where r.workflow = p_workflow and r.run_id between low and high
            union all
            select c.run_id, c.started_at, false from aether.checked_attempts as c
            where c.workflow = p_workflow and c.run_id between low and high
            offset 0
        ) as attempt (run_id, started_at, is_stored)
    where aether.get_run_id(attempt.run_id) = p_run_id;
end $$;

-- The id of the stored attempt with this start time. Defaults to the latest attempt.
create function aether.find_attempt(p_workflow bigint, p_run_id text, p_started_at timestamptz) returns text
language plpgsql stable set search_path = '' as $$
declare
    earlier_id constant text := aether.build_attempt_id(p_run_id, p_started_at);
begin
    return coalesce((select run_id from aether.runs where workflow = p_workflow and run_id = earlier_id), p_run_id);
end $$;

-- The id of the stored attempt that started last before event_time. Defaults to the first attempt.
create function aether.find_attempt_at(p_workflow bigint, p_run_id text, event_time timestamptz) returns text
language plpgsql stable set search_path = '' as $$
begin
    return coalesce((
        select attempt_id from aether.list_attempts(p_workflow, p_run_id) where is_stored
        order by case when started_at <= event_time then started_at end desc nulls last, started_at limit 1
    ), p_run_id);
end $$;

-- The start time of the attempt whose incidents, approvals and limit usage have this id; null if it is unknown.
create function aether.get_attempt_start(p_workflow bigint, attempt_id text) returns timestamptz
language plpgsql stable set search_path = '' as $$
begin
    return coalesce(
        (select started_at from aether.checked_attempts where workflow = p_workflow and run_id = attempt_id),
        (select started_at from aether.runs where workflow = p_workflow and run_id = attempt_id)
    );
end $$;

-- The id under which a check records its rows: the run_id, unless another attempt has it.
create function aether.resolve_attempt(p_workflow bigint, p_run_id text, p_started_at timestamptz) returns text
language plpgsql stable set search_path = '' as $$
begin
    if p_started_at <> aether.get_attempt_start(p_workflow, p_run_id) then
        return aether.build_attempt_id(p_run_id, p_started_at);
    end if;
    return p_run_id;
end $$;

-- Records which attempt the rows under attempt_id belong to. Call it before writing them.
create function aether.register_attempt(p_workflow bigint, attempt_id text, p_started_at timestamptz) returns void
language plpgsql set search_path = '' as $$
begin
    insert into aether.checked_attempts (workflow, run_id, started_at)
    select p_workflow, attempt_id, p_started_at
    where attempt_id is not null and p_started_at is not null
        and not aether.is_row_tombstoned(p_workflow, attempt_id, null, now())
    on conflict do nothing;
end $$;

-- The id under which a score is stored. One for a retry that has not arrived must not replace the stored attempt's.
create function aether.resolve_scored_attempt(p_workflow bigint, p_run_id text, p_started_at timestamptz) returns text
language plpgsql set search_path = '' as $$
declare
    attempt_id text := aether.find_attempt(p_workflow, p_run_id, p_started_at);
begin
    -- Late spans can change the start time in the body of an assessed run, but not its column.
    if exists (
        select from aether.runs
        where workflow = p_workflow and run_id = attempt_id
            and started_at <> p_started_at and (body ->> 'started_at')::timestamptz <> p_started_at
    ) then
        attempt_id := aether.build_attempt_id(p_run_id, p_started_at);
        perform aether.register_attempt(p_workflow, attempt_id, p_started_at);
    end if;
    return attempt_id;
end $$;

-- Moves the guardrail rows that were written before `until` to another attempt id.
create function aether.move_guardrail_rows(p_workflow bigint, old_id text, new_id text, until timestamptz) returns void
language plpgsql set search_path = '' as $$
begin
    update aether.checked_attempts set run_id = new_id where workflow = p_workflow and run_id = old_id;
    update aether.imported_waivers set run_id = new_id where workflow = p_workflow and run_id = old_id;
    update aether.approvals set run_id = new_id
    where workflow = p_workflow and run_id = old_id and requested_at < until;
    update aether.approvals set outcome_run_id = new_id
    where workflow = p_workflow and outcome_run_id = old_id and coalesce(used_at, notified_at, requested_at) < until;
    -- An incident that the attempt's assessment includes is that attempt's, however late the assessment was.
    update aether.incidents set run_id = new_id
    where workflow = p_workflow and run_id = old_id and (
        created_at < until
        or created_at <= (select assessed_at from aether.assessments where workflow = p_workflow and run_id = new_id)
    );
    update aether.limit_usage set run_id = new_id
    where workflow = p_workflow and run_id = old_id and called_at < until;
    -- The remaining calls are numbered from 1 again, or their run's assessment would count them a second time. The
    -- numbers are negated first, because the primary key is checked after each row.
    update aether.limit_usage as remaining
    set call_number = moved.call_count - remaining.call_number, run_total = remaining.run_total - moved.total
    from (
        select action, argument, max(call_number) as call_count, max(run_total) as total from aether.limit_usage
        where workflow = p_workflow and run_id = new_id group by action, argument
    ) as moved
    where remaining.workflow = p_workflow and remaining.run_id = old_id and remaining.call_number > moved.call_count
        and (remaining.action, remaining.argument) = (moved.action, moved.argument);
    update aether.limit_usage set call_number = -call_number
    where workflow = p_workflow and run_id = old_id and call_number < 0;
end $$;

-- Moves another attempt's checks away from the ids of these stored runs. A retry's first check and the previous
-- attempt's insert can both take the run_id, because neither sees the other before it commits.
create function aether.separate_concurrent_attempts(p_workflow bigint, run_ids text[]) returns void
language plpgsql set search_path = '' set enable_seqscan = off as $$
begin
    perform aether.move_guardrail_rows(p_workflow, id, own_id, 'infinity'::timestamptz)
    from unnest(run_ids) as id,
        lateral (
            select started_at from aether.checked_attempts where workflow = p_workflow and run_id = id offset 0
        ) as checked,
        aether.build_attempt_id(id, checked.started_at) as own_id
    where checked.started_at <> (select started_at from aether.runs where workflow = p_workflow and run_id = id)
        and aether.get_attempt_start(p_workflow, own_id) is null;
end $$;

-- Gives a run the rows that its checks recorded under an earlier value of its started_at. Idempotent.
create function aether.change_attempt_start(
    p_workflow bigint, p_run_id text, old_start timestamptz, new_start timestamptz
) returns void
language plpgsql set search_path = '' as $$
declare
    old_id text;
begin
    perform from aether.baselines where workflow = p_workflow order by id for no key update;
    if exists (
        select from aether.list_attempts(p_workflow, p_run_id)
        where started_at = new_start or started_at = old_start and is_stored
    ) then
        return;
    end if;
    old_id := aether.resolve_attempt(p_workflow, p_run_id, old_start);
    update aether.checked_attempts set started_at = new_start where workflow = p_workflow and run_id = old_id;
    if old_id <> p_run_id then
        perform aether.move_guardrail_rows(
            p_workflow, old_id, aether.build_attempt_id(p_run_id, new_start), 'infinity'::timestamptz
        );
    end if;
end $$;

-- Gives the latest stored attempt its own id, because an attempt that started at next_started_at is about to be stored.
create function aether.supersede_attempt(p_workflow bigint, p_run_id text, new_id text, next_started_at timestamptz)
returns void
language sql set search_path = '' as $$
    update aether.runs set run_id = new_id where workflow = p_workflow and run_id = p_run_id;
    update aether.run_texts set run_id = new_id where workflow = p_workflow and run_id = p_run_id;
    update aether.assessments set run_id = new_id where workflow = p_workflow and run_id = p_run_id;
    update aether.assessment_queue set run_id = new_id where workflow = p_workflow and run_id = p_run_id;
    update aether.alert_runs set run_id = new_id where workflow = p_workflow and run_id = p_run_id;
    update aether.feedback set run_id = new_id where workflow = p_workflow and run_id = p_run_id;
    -- An evaluator's score belongs to the attempt that it read, however late it was given.
    with moved_evaluations as (
        update aether.evaluations set run_id = new_id where workflow = p_workflow and run_id = p_run_id
        returning evaluator, state
    )
    update aether.scores set run_id = new_id
    where workflow = p_workflow and run_id = p_run_id and (scored_at < next_started_at or name in (
        select e.name collate "default" from aether.evaluators as e
        inner join moved_evaluations on e.id = evaluator where state = 'scored'
    ));
$$;

-- Returns the id under which a new attempt must be inserted, after moving other attempts' rows away from that id and
-- its own checks' rows to it. The caller holds the locks of the workflow's baselines.
create function aether.allocate_attempt_id(p_workflow bigint, p_run_id text, p_started_at timestamptz) returns text
language plpgsql set search_path = '' as $$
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
            with early_scores as (
                delete from aether.scores where workflow = p_workflow and run_id = own_id returning *
            )
            insert into aether.scores as existing
            select workflow, p_run_id, name, value, label, scored_at, comment from early_scores
            on conflict (workflow, run_id, name) do update
            set value = excluded.value, label = excluded.label, scored_at = excluded.scored_at,
                comment = excluded.comment
            where excluded.scored_at >= existing.scored_at;
        end if;
    end if;
    return p_run_id;
end $$;

-- The stored attempts of a run, oldest first, as the API returns them.
create function aether.serialize_attempts(p_workflow bigint, p_run_id text) returns json
language sql stable set search_path = '' as $$
    select json_agg(summary order by summary.started_at) from (
        select attempt.attempt_id, attempt.started_at, r.status, a.guardrail_verdict, a.guardrail_stopped
        from aether.list_attempts(p_workflow, p_run_id) as attempt
        cross join lateral (
            select status from aether.runs where workflow = p_workflow and run_id = attempt.attempt_id offset 0
        ) as r
        left join lateral (
            select guardrail_verdict, guardrail_stopped from aether.assessments
            where workflow = p_workflow and run_id = attempt.attempt_id offset 0
        ) as a on true
        where attempt.is_stored
    ) as summary;
$$;
