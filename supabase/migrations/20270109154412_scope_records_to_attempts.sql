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
end $function$;

CREATE OR REPLACE FUNCTION aether.api_export (
  args jsonb
)
  RETURNS json
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  AS $function$
declare
    max_records constant integer := 500;
    max_page_bytes constant integer := 3000000;
    cursor_key constant jsonb := coalesce(args ->> 'cursor', '[0]')::jsonb;
    workflow_row aether.workflows;
    record_cursor refcursor;
    item record;
    items json[] := array[]::json[];
    page_bytes bigint := 0;
    last_key jsonb;
begin
    select * into workflow_row from aether.workflows
    where tenant_id = args ->> 'tenant_id' and workflow_id = coalesce(args ->> 'workflow_id', workflow_id)
        and id >= (cursor_key -> 0)::bigint
    order by id limit 1;
    if not found then
        return json_build_object('items', items, 'next', null);
    elsif args ->> 'list' = 'runs' then
        open record_cursor for
        select jsonb_build_array(run_id) as key, body from aether.runs
        where workflow = workflow_row.id and run_id > coalesce(cursor_key ->> 1, '') order by run_id limit max_records;
    elsif args ->> 'list' = 'scores' then
        open record_cursor for
        select jsonb_build_array(run_id, name) as key, json_strip_nulls(json_build_object(
            'tenant_id', workflow_row.tenant_id, 'workflow_id', workflow_row.workflow_id,
            'run_id', aether.get_run_id(run_id),
            'run_started_at', aether.get_attempt_start(workflow, run_id),
            'name', name, 'value', coalesce(to_json(label), to_json(value)), 'scored_at', scored_at, 'comment', comment
        )) as body
        from aether.scores
        where workflow = workflow_row.id
            and (run_id, name) > (coalesce(cursor_key ->> 1, ''), coalesce(cursor_key ->> 2, ''))
        order by run_id, name limit max_records;
    elsif args ->> 'list' = 'approvals' then
        open record_cursor for
        select * from aether.export_approvals(workflow_row, (cursor_key ->> 1)::bigint, max_records);
    elsif args ->> 'list' = 'waived_rules' then
        open record_cursor for
        select * from aether.export_waived_rules(workflow_row, (cursor_key ->> 1)::bigint, max_records);
    elsif args ->> 'list' = 'replays' then
        open record_cursor for select * from aether.export_replays(workflow_row, cursor_key, max_records);
    else
        open record_cursor for
        select jsonb_build_array(id) as key, (
            jsonb_build_object('timestamp', extract(epoch from decided_at)) || body
            || jsonb_build_object('tenant_id', tenant_id)
        )::json as body
        from aether.decisions
        where workflow = workflow_row.id and id > coalesce((cursor_key ->> 1)::bigint, 0) order by id limit max_records;
    end if;
    loop
        fetch record_cursor into item;
        exit when not found;
        page_bytes := page_bytes + octet_length(item.body::text);
        exit when page_bytes > max_page_bytes and last_key is not null;
        items := items || item.body;
        last_key := item.key;
    end loop;
    close record_cursor;
    return json_build_object(
        'items', items,
        'next', coalesce(jsonb_build_array(workflow_row.id) || last_key, jsonb_build_array(workflow_row.id + 1))::text
    );
end $function$;

CREATE OR REPLACE FUNCTION aether.api_store_scores (
  batch jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  SET search_path TO ''
  AS $function$
    insert into aether.scores as existing
    select distinct on (1, 2, 3)
        workflow,
        case
            when run_started_at is null then run_id else aether.resolve_scored_attempt(workflow, run_id, run_started_at)
        end,
        name, value, label, coalesce(scored_at, now()), comment
    from jsonb_to_recordset(batch) as (
        index integer, tenant_id text, workflow_id text, run_id text, name text, value float8, label text,
        scored_at timestamptz, comment text, run_started_at timestamptz
    ), aether.ensure_workflow(tenant_id, workflow_id) as workflow
    order by 1, 2, 3, 6 desc, index desc
    on conflict (workflow, run_id, name) do update
    set value = excluded.value, label = excluded.label, scored_at = excluded.scored_at, comment = excluded.comment
    where excluded.scored_at >= existing.scored_at;
    select '[]'::jsonb;
$function$;

CREATE OR REPLACE FUNCTION aether.change_attempt_start (
  p_workflow bigint,
  p_run_id   text,
  old_start  timestamp with time zone,
  new_start  timestamp with time zone
)
  RETURNS void
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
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
end $function$;

CREATE OR REPLACE FUNCTION aether.delete_runs (
  p_workflow        bigint,
  requested_run_ids text[],
  is_permanent      boolean
)
  RETURNS integer
  LANGUAGE plpgsql
  SET search_path TO ''
  SET plan_cache_mode TO 'force_custom_plan'
  AS $function$
declare
    max_batch_bytes constant integer := 50000000;
    workflow_row aether.workflows;
    workflow_keys bigint[] := array[p_workflow];
    run_ids text[];
    run_days date[];
    stored_count integer;
    relation regclass;
begin
    select * into workflow_row from aether.workflows where id = p_workflow;
    if not found then
        return 0;
    end if;
    perform from aether.baselines where workflow = p_workflow order by id for no key update;
    select array_agg(id), count(*) filter (where is_stored) into run_ids, stored_count
    from (
        select id, exists (select from aether.list_attempts(p_workflow, id) as attempt where attempt.is_stored),
            sum(pg_column_size(body)) over (order by n rows unbounded preceding exclude current row)
        from (
            select case when is_permanent then aether.get_run_id(id) else id end, min(n)
            from unnest(requested_run_ids) with ordinality as attempt (id, n)
            group by 1
        ) as requested (id, n)
        left join aether.runs on workflow = p_workflow and run_id = id
    ) as sized_runs (id, is_stored, preceding_bytes)
    where coalesce(preceding_bytes, 0) < max_batch_bytes;
    select run_ids || array_agg(distinct attempt_id) filter (where attempt_id <> id) into run_ids
    from unnest(run_ids) as id, aether.list_attempts(p_workflow, id);
    select array_agg(distinct (started_at at time zone 'UTC')::date) into run_days
    from aether.runs where workflow = p_workflow and run_id = any(run_ids);

    perform aether.update_rollups(p_workflow, run_ids, -1);
    delete from aether.rollups where workflow = p_workflow and runs = 0;
    delete from aether.daily_usage where workflow = p_workflow and day = any(run_days) and calls = 0;
    perform aether.remove_runs_from_facts(p_workflow, run_ids);
    perform aether.remove_runs_from_notifications(p_workflow, run_ids);
    update aether.approvals set outcome_run_id = null where workflow = p_workflow and outcome_run_id = any(run_ids);
    if is_permanent then
        -- Spans and decisions may have no workflow_id, so the run is deleted from the unnamed workflow too.
        workflow_keys := workflow_keys || aether.find_workflow(to_jsonb(workflow_row) || '{"workflow_id": ""}');
        insert into aether.tombstones
        select distinct
            aether.compute_tombstone_digest(workflow_row.tenant_id, tombstone_workflow_id, aether.get_run_id(run_id)),
            'infinity'::timestamptz
        from unnest(run_ids) as run_id, unnest(array[workflow_row.workflow_id, '']) as tombstone_workflow_id
        on conflict do nothing;
    end if;
    -- Limit usage is exempt from retention, or a short retention would weaken limits over a longer period.
    for relation in
        select * from aether.list_tables_with_column('run_id') as run_table
        where is_permanent or run_table <> 'aether.limit_usage'::regclass
    loop
        execute format('delete from %s where workflow = any($1) and run_id = any($2)', relation)
        using workflow_keys, run_ids;
    end loop;
    -- Decisions keep the run_id, so those of expired attempts are the ones before the first remaining attempt.
    delete from aether.decisions as decision
    using (
        select id, (select min(started_at) from aether.list_attempts(p_workflow, id) where is_stored) as first_start
        from (
            select distinct aether.get_run_id(attempt_id) from unnest(run_ids) as attempt_id
            where attempt_id <> aether.get_run_id(attempt_id)
        ) as retried (id)
        offset 0
    ) as remaining
    where decision.workflow = p_workflow and decision.run_id = remaining.id
        and decision.decided_at < remaining.first_start;
    return stored_count;
end $function$;

CREATE OR REPLACE FUNCTION aether.evaluate_run_group (
  baseline_row aether.baselines,
  policies     aether.policy[],
  run_ids      text[]
)
  RETURNS TABLE (
    run_id  text,
    verdict text,
    result  jsonb
  )
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    subjects constant aether.subject[] := aether.load_subjects(baseline_row.workflow, run_ids, true);
    rules constant aether.rule[] := array(
        select unnest(compiled_policy.rules) from unnest(policies) as compiled_policy
    );
    pass_result constant jsonb := aether.build_guardrail_result(policies, '[]');
    clean_subjects aether.subject[] := '{}'::aether.subject[];
    excluded_count integer := 0;
    evaluated_run record;
    all_violations jsonb;
begin
    -- check_violations come from the run's pre-action checks, and may not be visible in its steps.
    for evaluated_run in
        select run_index, evaluation.violations, (
            select jsonb_agg(violation order by incident.id)
            from aether.incidents as incident, jsonb_array_elements(
                aether.fill_stopped_flags(incident.violations, coalesce(incident.stopped, incident.stopped_calls > 0))
            ) as violation
            where incident.workflow = baseline_row.workflow and incident.run_id = run_ids[run_index]
        ) as check_violations
        from generate_subscripts(run_ids, 1) as run_index
        left join aether.evaluate_policies(baseline_row.workflow, policies, subjects, null) as evaluation
            on evaluation.subject_index = run_index
        order by run_index
    loop
        if evaluated_run.violations <> '[]' then
            evaluated_run.violations := aether.rank_violations(aether.mark_stopped_violations(
                evaluated_run.violations, (subjects[evaluated_run.run_index]).calls,
                coalesce(evaluated_run.check_violations, '[]')
            ));
            -- Checks count the calls that they stop. An imported run's checks were made in another deployment.
            perform aether.record_incident(
                baseline_row.workflow, baseline_row.environment, subjects[evaluated_run.run_index], policies,
                evaluated_run.violations,
                case when evaluated_run.check_violations is null and evaluated_run.violations @> '[{"stopped": true}]'
                    then jsonb_array_length(jsonb_path_query_array(
                        (subjects[evaluated_run.run_index]).calls, '$[*] ? (@.status == "blocked")'
                    ))
                    else 0
                end
            );
        end if;
        all_violations := coalesce(
            evaluated_run.violations || evaluated_run.check_violations, evaluated_run.violations,
            evaluated_run.check_violations
        );
        if all_violations is null then
            result := pass_result;
        else
            result := aether.build_guardrail_result(policies, aether.rank_violations(all_violations));
        end if;
        if all_violations is null and (subjects[evaluated_run.run_index]).status <> 'blocked' then
            clean_subjects := clean_subjects || subjects[evaluated_run.run_index];
        elsif (all_violations @> '[{"source": "stored"}]') is not true then
            excluded_count := excluded_count + 1;
        end if;
        run_id := run_ids[evaluated_run.run_index];
        verdict := result ->> 'verdict';
        return next;
    end loop;
    perform aether.record_limit_usage(baseline_row.workflow, rules, subjects, null);
    update aether.learned_allowlists as allowlist
    set
        (training_run_count, latest_run_epoch, last_seen_by_fact) = (
            select training_run_count, latest_run_epoch, last_seen_by_fact
            from aether.train_allowlist(allowlist, clean_subjects)
        ),
        excluded_run_count = excluded_run_count + excluded_count
    where workflow = baseline_row.workflow and cardinality(clean_subjects) + excluded_count > 0
        and dimension = any(array(select target from unnest(rules) where spec ? 'learns'));
end $function$;

CREATE OR REPLACE FUNCTION aether.insert_runs (
  records jsonb,
  bodies  text[]
)
  RETURNS integer[]
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    stored_indexes integer[];
begin
    with incoming as materialized (
        select * from rows from (jsonb_to_recordset(records) as (
            index integer, tenant_id text, workflow_id text, environment text, run_id text,
            started_at timestamptz, finished_at timestamptz, latency_ms float8, input_tokens bigint,
            output_tokens bigint, cost_usd float8, step_count integer, payload_bytes integer, incomplete boolean,
            simulated boolean, status text, agent_name text, workflow_version text, session_id text, user_id text,
            tags text[], observations_before_guardrails integer, max_observations integer,
            sliding_window_days float8, inline_policy jsonb, facts text[], fact_steps text[], measures jsonb,
            calls jsonb, model_usage jsonb, step_costs float8[], terms text[], scores jsonb
        )) with ordinality
    ),
    target_baselines as materialized (
        select distinct_names.*, b.workflow, b.id as baseline
        from (select distinct tenant_id, workflow_id, environment from incoming order by 1, 2, 3) as distinct_names,
            aether.ensure_baseline(aether.ensure_workflow(tenant_id, workflow_id), environment) as b
    ),
    inserted_runs as (
        insert into aether.runs (
            workflow, baseline, started_at, finished_at, latency_ms, input_tokens, output_tokens, cost_usd,
            step_count, payload_bytes, incomplete, simulated, run_id, environment, status, agent_name,
            workflow_version, session_id, user_id, tags, observations_before_guardrails, max_observations,
            sliding_window_days, inline_policy, facts, fact_steps, measures, calls, model_usage, step_costs,
            terms, body
        )
        select
            workflow, baseline, started_at, finished_at, latency_ms, input_tokens, output_tokens, cost_usd,
            step_count, payload_bytes, incomplete, simulated, run_id, environment, status, agent_name,
            workflow_version, session_id, user_id, tags, observations_before_guardrails, max_observations,
            sliding_window_days, inline_policy, facts, fact_steps, measures, calls, model_usage, step_costs,
            array_to_tsvector(terms || ('workflow=' || workflow)), bodies[ordinality]::json
        from incoming inner join target_baselines using (tenant_id, workflow_id, environment)
        where (
            select checked.started_at <> incoming.started_at from aether.checked_attempts as checked
            where checked.workflow = target_baselines.workflow and checked.run_id = incoming.run_id
        ) is not true
        order by workflow, run_id collate "C", index
        on conflict do nothing
        returning workflow, baseline, run_id, started_at, cardinality(facts) + step_count as weight
    ),
    accepted_runs as (
        select distinct on (inserted_runs.workflow, inserted_runs.run_id)
            inserted_runs.*, incoming.index, incoming.scores
        from incoming
        inner join target_baselines using (tenant_id, workflow_id, environment)
        inner join inserted_runs
            on inserted_runs.baseline = target_baselines.baseline and inserted_runs.run_id = incoming.run_id
                and inserted_runs.started_at = incoming.started_at
        order by inserted_runs.workflow, inserted_runs.run_id, incoming.index
    ),
    inserted_queue_entries as (
        insert into aether.assessment_queue (workflow, baseline, weight, run_id)
        select workflow, baseline, weight, run_id from accepted_runs order by index
    ),
    inserted_scores as (
        -- A score that was sent separately takes precedence, whichever arrived first.
        insert into aether.scores
        select accepted_runs.workflow, accepted_runs.run_id, score.name, score.value, score.label, score.scored_at,
            score.comment
        from accepted_runs, jsonb_populate_recordset(null::aether.scores, scores) as score
        on conflict do nothing
    )
    select array(select index from accepted_runs) into stored_indexes;
    return stored_indexes;
end $function$;

CREATE OR REPLACE FUNCTION aether.is_redaction_of (
  redacted text,
  original text
)
  RETURNS boolean
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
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
end $function$;

CREATE OR REPLACE FUNCTION aether.is_same_content (
  stored jsonb,
  resent jsonb
)
  RETURNS boolean
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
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
end $function$;

CREATE OR REPLACE FUNCTION aether.is_same_text (
  stored text,
  resent text
)
  RETURNS boolean
  LANGUAGE plpgsql
  IMMUTABLE
  SET search_path TO ''
  AS $function$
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
end $function$;

CREATE OR REPLACE FUNCTION aether.list_expired_runs (
  p_workflow bigint,
  cutoff     timestamp with time zone,
  max_runs   integer
)
  RETURNS text[]
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select array(
        select run_id from aether.runs where workflow = p_workflow and started_at < cutoff
        order by started_at limit max_runs
    );
$function$;

CREATE OR REPLACE FUNCTION aether.resolve_scored_attempt (
  p_workflow   bigint,
  p_run_id     text,
  p_started_at timestamp with time zone
)
  RETURNS text
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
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
end $function$;

CREATE OR REPLACE FUNCTION aether.store_runs (
  records jsonb,
  bodies  text[]
)
  RETURNS jsonb
  LANGUAGE plpgsql
  SET search_path TO ''
  AS $function$
declare
    stored_indexes integer[];
    submitted record;
    rejection jsonb;
    rejections jsonb[] := array[]::jsonb[];
    has_new_attempt boolean := false;
begin
    if records @? '$[*].checked_started_at' then
        perform aether.change_attempt_start(
            aether.ensure_workflow(tenant_id, workflow_id), run_id, checked_started_at, started_at
        )
        from jsonb_to_recordset(records) as (
            tenant_id text, workflow_id text, run_id text, started_at timestamptz, checked_started_at timestamptz
        )
        where checked_started_at is not null;
    end if;
    stored_indexes := aether.insert_runs(records, bodies);
    if cardinality(stored_indexes) = jsonb_array_length(records) then
        return '[]'::jsonb;
    end if;
    -- Separate statements, so that their snapshots include a duplicate that a concurrent sender has just committed.
    for submitted in
        select index, run_id, started_at, ordinality::integer,
            aether.ensure_workflow(tenant_id, workflow_id) as workflow
        from rows from (jsonb_to_recordset(records) as (
            index integer, tenant_id text, workflow_id text, run_id text, started_at timestamptz
        )) with ordinality
        where index <> all(stored_indexes) order by workflow, index
    loop
        -- A duplicate takes no lock. A new attempt is looked up again once it has the locks, which keep assessments and
        -- other senders from using an id while it moves.
        for has_locks in 0..1 loop
            rejection := aether.reject_stored_attempt(
                submitted.workflow, submitted.run_id, submitted.started_at, bodies[submitted.ordinality],
                submitted.index
            );
            exit when rejection is not null or has_locks = 1;
            perform from aether.baselines where workflow = submitted.workflow order by id for no key update;
        end loop;
        if rejection is not null then
            rejections := rejections || rejection;
            continue;
        end if;
        has_new_attempt := true;
        stored_indexes := stored_indexes || aether.insert_runs(
            jsonb_build_array(records -> (submitted.ordinality - 1) || jsonb_build_object(
                'run_id', aether.allocate_attempt_id(submitted.workflow, submitted.run_id, submitted.started_at)
            )),
            array[bodies[submitted.ordinality]]
        );
        -- A concurrent sender or check took the id. The batch must be sent again, not reported as stored.
        if submitted.index <> all(stored_indexes) then
            raise serialization_failure using message = 'run_id: another attempt was stored concurrently';
        end if;
    end loop;
    if has_new_attempt then
        perform aether.restore_queue_order(records, stored_indexes);
    end if;
    return to_jsonb(rejections);
end $function$;

select aether.apply_access_rules();
