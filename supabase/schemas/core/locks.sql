-- Advisory locks.

-- Acquires a workflow's named advisory lock until the transaction ends.
create function aether.acquire_advisory_lock(p_workflow bigint, lock_name text) returns void
language plpgsql set search_path = '' as $$
begin
    perform pg_advisory_xact_lock(hashtextextended('aether guardrails ' || lock_name, p_workflow));
end $$;

-- Like aether.acquire_advisory_lock, but returns false instead of waiting.
create function aether.try_advisory_lock(p_workflow bigint, lock_name text) returns boolean
language plpgsql set search_path = '' as $$
begin
    return pg_try_advisory_xact_lock(hashtextextended('aether guardrails ' || lock_name, p_workflow));
end $$;
