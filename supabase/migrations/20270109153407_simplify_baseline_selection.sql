select aether.begin_migration();

SET local check_function_bodies = off;

CREATE OR REPLACE FUNCTION aether.lock_next_tenant_baseline (
  p_tenant_hash bigint
)
  RETURNS bigint
  LANGUAGE plpgsql
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  AS $function$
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
end $function$;

select aether.apply_access_rules();
