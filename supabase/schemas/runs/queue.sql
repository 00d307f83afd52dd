-- Selecting the next batch to assess: round-robin over the tenants that have queued runs, and within a tenant over its
-- baselines. A selection reads a few index entries, whatever the number of tenants, baselines and queued runs.

create function aether.set_queue_tenant_hash() returns trigger
language plpgsql set search_path = '' as $$
begin
    new.tenant_hash := (select hashtextextended(tenant_id, 0) from aether.workflows where id = new.workflow);
    return new;
end $$;

create trigger set_tenant_hash before insert on aether.assessment_queue for each row
execute function aether.set_queue_tenant_hash();

-- The number of queued runs, up to max_count.
create function aether.count_queued_runs(max_count integer) returns integer
language sql stable set search_path = '' as $$
    select count(*) from (select from aether.assessment_queue limit max_count) as capped_queue;
$$;

-- Locks the tenant's next baseline that has queued runs and that no other transaction has locked. Null if none.
create function aether.lock_next_tenant_baseline(p_tenant_hash bigint) returns bigint
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    candidate bigint := (select baseline from aether.assessment_cursors where tenant_hash = p_tenant_hash);
    skipped_baselines bigint[] := '{}'::bigint[];
begin
    loop
        candidate := coalesce(
            (
                select baseline from aether.assessment_queue
                where tenant_hash = p_tenant_hash and baseline > candidate order by baseline limit 1
            ),
            (select baseline from aether.assessment_queue where tenant_hash = p_tenant_hash order by baseline limit 1)
        );
        exit when candidate is null or candidate = any(skipped_baselines);
        perform from aether.baselines where id = candidate for no key update skip locked;
        if found then
            return candidate;
        end if;
        skipped_baselines := skipped_baselines || candidate;
    end loop;
    return null;
end $$;

-- Locks the next baseline of the next tenant that has one available. next_baseline is null if no tenant has.
create function aether.lock_next_baseline(out next_tenant_hash bigint, out next_baseline bigint)
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    skipped_tenants bigint[] := '{}'::bigint[];
begin
    select last_value into next_tenant_hash from aether.assessment_tenant_cursor;
    loop
        next_tenant_hash := coalesce(
            (
                select tenant_hash from aether.assessment_queue
                where tenant_hash > next_tenant_hash order by tenant_hash limit 1
            ),
            (select tenant_hash from aether.assessment_queue where tenant_hash is not null order by tenant_hash limit 1)
        );
        exit when next_tenant_hash is null or next_tenant_hash = any(skipped_tenants);
        next_baseline := aether.lock_next_tenant_baseline(next_tenant_hash);
        if next_baseline is not null then
            perform setval('aether.assessment_tenant_cursor', next_tenant_hash);
            exit;
        end if;
        skipped_tenants := skipped_tenants || next_tenant_hash;
    end loop;
end $$;

-- Makes a baseline's next batches smaller. A run that still exceeds the timeout twice in a batch of its own is recorded
-- as failed, so that the runs behind it are assessed.
create function aether.record_assessment_timeout(p_baseline bigint) returns void
language plpgsql set search_path = '' set enable_seqscan = off as $$
declare
    baseline_row aether.baselines;
    v_run_id text;
begin
    select * into baseline_row from aether.baselines where id = p_baseline;
    if aether.get_max_batch_size(baseline_row.backoff_level - 1) > 1 then
        update aether.baselines set backoff_level = backoff_level + 1 where id = p_baseline;
        return;
    end if;
    delete from aether.assessment_queue
    where workflow = baseline_row.workflow and baseline = p_baseline and arrival = (
        select min(arrival) from aether.assessment_queue
        where workflow = baseline_row.workflow and baseline = p_baseline
    )
    returning run_id into v_run_id;
    perform aether.record_assessment_error(baseline_row.workflow, v_run_id, 'the assessment exceeded its timeout');
    update aether.baselines set backoff_level = backoff_level - 1 where id = p_baseline;
end $$;

-- Assesses one batch, and returns the number of queued runs up to max_reported_count: an exact count after each batch
-- would make the queue quadratic. Concurrent callers lock different baselines.
create function aether.api_assess_waiting() returns integer
language plpgsql set search_path = '' set timezone = 'UTC' set jit = off set work_mem = '32MB'
set extra_float_digits = 1 as $$
declare
    max_reported_count constant integer := 100;
    selection record;
    queued_count integer;
begin
    select * into selection from aether.lock_next_baseline();
    if selection.next_baseline is not null then
        begin
            perform aether.assess_baseline(selection.next_baseline);
        exception when query_canceled then
            perform aether.record_assessment_timeout(selection.next_baseline);
        end;
        -- Last, because the row stays locked until the commit.
        insert into aether.assessment_cursors values (selection.next_tenant_hash, selection.next_baseline)
        on conflict (tenant_hash) do update set baseline = excluded.baseline;
    end if;
    queued_count := aether.count_queued_runs(max_reported_count);
    if selection.next_baseline is null and queued_count = max_reported_count then
        -- Other workers have locked every baseline. The caller cannot infer that from a capped count, and would spin.
        perform pg_sleep(0.02);
    end if;
    return queued_count;
end $$;
