select aether.begin_migration();

SET local check_function_bodies = off;

CREATE OR REPLACE FUNCTION aether.api_key_tenant (
  args jsonb
)
  RETURNS jsonb
  LANGUAGE sql
  STABLE
  SET search_path TO ''
  AS $function$
    select coalesce((select to_jsonb(tenant_id) from aether.keys where username = args ->> 'username'), 'null');
$function$;

select aether.apply_access_rules();
