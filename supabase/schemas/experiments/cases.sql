-- Storing and reading the cases of a collection, which is a dataset or an experiment. An operation's arguments name it
-- with `collection` ('dataset' or 'experiment') and `name`.

-- Serializes the changes to a workflow's collections, so that a version is never deleted while it gains a reference.
create function aether.lock_collections(p_workflow bigint) returns void
language sql set search_path = '' as $$
    select aether.acquire_advisory_lock(p_workflow, 'collections');
$$;

-- The key of the collection that args names. Raises 404 if it does not exist.
create function aether.get_collection_id(args jsonb) returns bigint
language sql stable set search_path = '' as $$
    select case args ->> 'collection'
        when 'dataset' then (aether.get_dataset(args)).id else (aether.get_experiment(args)).id
    end;
$$;

-- The cases of one collection, or only the one with p_case_id.
create function aether.select_collection_cases(args jsonb, collection_id bigint, p_case_id text default null)
returns table (workflow bigint, case_id text, "position" bigint, version bigint)
language plpgsql stable set search_path = '' set plan_cache_mode = force_custom_plan as $$
declare
    v_workflow constant bigint := aether.find_workflow(args);
begin
    return query
    select member.workflow, member.case_id::text collate "default", member.position, member.version
    from (
        select * from aether.dataset_cases where args ->> 'collection' = 'dataset'
        union all
        select * from aether.experiment_cases where args ->> 'collection' = 'experiment'
    ) as member
    where member.workflow = v_workflow and member.dataset = collection_id
        and (p_case_id is null or member.case_id = p_case_id);
end $$;

create function aether.serialize_case(p_case_id text, content aether.case_versions, with_recording boolean) returns json
language sql stable set search_path = '' as $$
    select json_build_object(
        'case_id', p_case_id, 'input', content.input, 'expected_output', content.expected_output,
        'turns', content.turns, 'metadata', content.metadata, 'source', content.source,
        'has_recording', content.recording is not null,
        'recording', case when with_recording then content.recording end
    );
$$;

-- Trigger: deletes a version when no collection refers to it any more.
create function aether.delete_unused_case_version() returns trigger
language plpgsql set search_path = '' as $$
begin
    delete from aether.case_versions
    where workflow = old.workflow and id = old.version
        and not exists (select from aether.dataset_cases where version = old.version)
        and not exists (select from aether.experiment_cases where version = old.version);
    return null;
end $$;

create trigger delete_unused_version after delete or update of version on aether.dataset_cases
for each row execute function aether.delete_unused_case_version();
create trigger delete_unused_version after delete on aether.experiment_cases
for each row execute function aether.delete_unused_case_version();

-- Whether one of a case's source runs or users was deleted. Unlike is_tombstoned, it ignores retention.
create function aether.is_source_deleted(args jsonb, content aether.case_versions) returns boolean
language sql stable set search_path = '' as $$
    select exists (
        select from aether.tombstones
        where content.source_started_at < cutoff and digest = any(array(
            select aether.compute_tombstone_digest(args ->> 'tenant_id')
            union all
            select aether.compute_tombstone_digest(args ->> 'tenant_id', user_id)
            from unnest(content.source_user_ids) as user_id
            union all
            select aether.compute_tombstone_digest(args ->> 'tenant_id', args ->> 'workflow_id', run_id)
            from unnest(content.source_run_ids) as run_id
        ))
    );
$$;

-- A version from a case's columns, in which each JSON value is a string, so that it keeps the order of its keys.
create function aether.parse_case_version(p_workflow bigint, item jsonb) returns aether.case_versions
language sql stable set search_path = '' as $$
    select
        p_workflow, null::bigint, (source ->> 'started_at')::timestamptz,
        array(select aether.get_run_id(json_array_elements_text(source -> 'run_ids'))),
        array(select json_array_elements_text(source -> 'user_ids')),
        null::uuid, item ->> 'input_preview', (item ->> 'input')::json,
        (item ->> 'expected_output')::json, (item ->> 'turns')::json, (item ->> 'metadata')::json, source,
        (item ->> 'recording')::json
    from cast(item ->> 'source' as json) as source;
$$;

-- Stores a version as the content of a collection's case. In an experiment, that discards the case's results.
create function aether.store_case(
    is_dataset boolean, collection_id bigint, p_case_id text, content aether.case_versions
) returns void
language plpgsql set search_path = '' as $$
begin
    insert into aether.case_versions overriding user value select (content).* returning id into content.id;
    if is_dataset then
        insert into aether.dataset_cases (workflow, dataset, version, case_id)
        values (content.workflow, collection_id, content.id, p_case_id)
        on conflict (workflow, dataset, case_id) do update set version = excluded.version;
    else
        delete from aether.experiment_cases
        where workflow = content.workflow and experiment = collection_id and case_id = p_case_id;
        insert into aether.experiment_cases (workflow, experiment, version, case_id)
        values (content.workflow, collection_id, content.id, p_case_id);
    end if;
end $$;

-- Adds or replaces args' cases. A dataset is created if necessary. With must_exist, a case that is absent is a 404.
create function aether.api_add_cases(args jsonb) returns jsonb
language plpgsql set search_path = '' as $$
declare
    scope constant jsonb := args - 'cases';
    is_dataset constant boolean := args ->> 'collection' = 'dataset';
    v_workflow constant bigint := aether.ensure_workflow(args ->> 'tenant_id', args ->> 'workflow_id');
    collection_id bigint;
    case_count bigint;
    item jsonb;
    content aether.case_versions;
    stored aether.case_versions;
    counts jsonb := '{"added": 0, "updated": 0, "unchanged": 0}'::jsonb;
    outcome text;
    skipped jsonb[] := array[]::jsonb[];
begin
    perform aether.lock_collections(v_workflow);
    if is_dataset and args ->> 'must_exist' is null then
        insert into aether.datasets (workflow, name) values (v_workflow, args ->> 'name') on conflict do nothing;
    end if;
    collection_id := aether.get_collection_id(scope);
    select count(*) into case_count from aether.select_collection_cases(scope, collection_id);
    for item in select jsonb_array_elements(args -> 'cases') loop
        content := aether.parse_case_version(v_workflow, item);
        select v.* into stored
        from aether.select_collection_cases(scope, collection_id, item ->> 'case_id') as member
        inner join aether.case_versions as v on v.workflow = member.workflow and v.id = member.version;
        -- A CSV file has no source and no recording, so importing an edited export keeps the stored ones.
        if is_dataset and content.source is null and stored.source is not null then
            content := aether.parse_case_version(
                v_workflow,
                item || jsonb_build_object('source', stored.source::text, 'recording', stored.recording::text)
            );
        end if;
        content.digest := left(encode(sha256(convert_to(json_build_array(
            content.input, content.expected_output, content.turns, content.metadata, content.source, content.recording
        )::text, 'utf8')), 'hex'), 32)::uuid;
        outcome := case
            when stored.id is null then 'added' when stored.digest = content.digest then 'unchanged' else 'updated'
        end;
        if aether.is_source_deleted(scope, content) then
            skipped := skipped || aether.describe_skipped_case(item, 'record_deleted', 'its run or user was deleted');
            continue;
        elsif outcome = 'added' and args ->> 'must_exist' is not null then
            perform aether.raise_case_not_found(scope || jsonb_build_object('case_id', item -> 'case_id'));
        elsif outcome = 'added' and case_count >= (args ->> 'max_cases')::integer then
            perform aether.raise_api_error(
                413, 'payload_too_large',
                format('cases: %s would have more than %s cases', args -> 'name', args -> 'max_cases')
            );
        elsif outcome <> 'unchanged' then
            perform aether.store_case(is_dataset, collection_id, item ->> 'case_id', content);
        end if;
        case_count := case_count + (outcome = 'added')::integer;
        counts := counts || jsonb_build_object(outcome, (counts ->> outcome)::integer + 1);
    end loop;
    if not is_dataset then
        perform aether.store_recorded_results(v_workflow, collection_id);
    elsif counts -> 'added' <> '0' or counts -> 'updated' <> '0' then
        update aether.datasets set updated_at = now() where workflow = v_workflow and id = collection_id;
    end if;
    return counts || jsonb_build_object('skipped', skipped);
end $$;

create function aether.describe_skipped_case(item jsonb, code text, reason text) returns jsonb
language sql stable set search_path = '' as $$
    select jsonb_build_object('case_id', item -> 'case_id', 'code', code, 'reason', reason);
$$;

create function aether.raise_case_not_found(args jsonb) returns void
language sql set search_path = '' as $$
    select aether.raise_api_error(
        404, 'not_found', format('case_id: %s has no case %s', args -> 'name', args -> 'case_id')
    );
$$;

-- A page of cases, in the order in which they were added. It ends early at max_page_bytes.
create function aether.api_cases(args jsonb) returns json
language plpgsql stable set search_path = '' as $$
declare
    max_page_bytes constant integer := 3000000;
    collection_id constant bigint := aether.get_collection_id(args);
    member record;
    item json;
    items json[] := array[]::json[];
    page_bytes bigint := 0;
    last_position bigint;
    next_cursor text;
begin
    for member in
        select * from aether.select_collection_cases(args, collection_id) as c
        where c.position > coalesce((args ->> 'cursor')::bigint, 0)
        order by c.position limit (args ->> 'limit')::integer + 1
    loop
        select aether.serialize_case(member.case_id, v, (args ->> 'recordings')::boolean) into item
        from aether.case_versions as v where v.workflow = member.workflow and v.id = member.version;
        page_bytes := page_bytes + octet_length(item::text);
        if cardinality(items) = (args ->> 'limit')::integer
            or page_bytes > max_page_bytes and cardinality(items) > 0
        then
            next_cursor := last_position::text;
            exit;
        end if;
        items := array_append(items, item);
        last_position := member.position;
    end loop;
    return json_build_object(
        'items', items, 'next', next_cursor,
        'total', (select count(*) from aether.select_collection_cases(args, collection_id))
    );
end $$;

-- One case, with its recording.
create function aether.api_case(args jsonb) returns json
language plpgsql stable set search_path = '' as $$
declare
    item json;
begin
    select aether.serialize_case(member.case_id, v, true) into item
    from aether.select_collection_cases(args, aether.get_collection_id(args), args ->> 'case_id') as member
    inner join aether.case_versions as v on v.workflow = member.workflow and v.id = member.version;
    if not found then
        perform aether.raise_case_not_found(args);
    end if;
    return item;
end $$;
