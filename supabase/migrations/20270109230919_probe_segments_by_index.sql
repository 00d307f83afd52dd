select aether.begin_migration();

SET local check_function_bodies = off;

CREATE OR REPLACE FUNCTION aether.filter_unused_segments (
  p_segment_ids bigint[]
)
  RETURNS bigint[]
  LANGUAGE plpgsql
  STABLE
  SET search_path TO ''
  SET enable_seqscan TO 'off'
  SET enable_indexscan TO 'off'
  SET plan_cache_mode TO 'force_generic_plan'
  AS $function$
begin
    return array(
        select segment_id from unnest(p_segment_ids) as segment_id
        where not exists (select from aether.run_texts where segment_ids @> array[segment_id] offset 0)
    );
end $function$;

select aether.apply_access_rules();
