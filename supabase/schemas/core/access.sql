-- Grants and row-level security, derived from the catalog so that they cover every object that exists.

create function aether.list_tables_without_row_security() returns setof regclass
language sql stable set search_path = '' as $$
    select oid::regclass from pg_class
    where relnamespace = 'aether'::regnamespace and relkind in ('r', 'p') and not relrowsecurity;
$$;

-- Aether's public and private views, with each private table that they read. A project's own view may be named aether_*
-- too, but it reads the public views.
create function aether.list_view_sources() returns table (view_oid regclass, table_oid regclass)
language sql stable set search_path = '' as $$
    select distinct own_view.oid::regclass, source.oid::regclass
    from pg_class as own_view
    inner join pg_rewrite as rule on rule.ev_class = own_view.oid
    inner join pg_depend as dependency on dependency.classid = 'pg_rewrite'::regclass and dependency.objid = rule.oid
    inner join pg_class as source on source.oid = dependency.refobjid
    where own_view.relkind = 'v' and source.relnamespace = 'aether'::regnamespace and (
        own_view.relnamespace = 'aether'::regnamespace
        or own_view.relnamespace = 'public'::regnamespace and own_view.relname ~ '^aether_'
    ) and source.relkind in ('r', 'p');
$$;

-- Lets Supabase's roles read the public views. A view runs with its reader's privileges, so the reader needs access to
-- the underlying tables. Without usage on the schema aether, a reader still cannot name those tables.
create function aether.grant_view_access(views regclass[]) returns void
language plpgsql set search_path = '' as $$
declare
    relation regclass;
begin
    execute format('grant select on %s to authenticated, service_role', array_to_string(views, ', '));
    grant select on aether.members to authenticated;
    if not exists (select from pg_policy where polrelid = 'aether.members'::regclass) then
        create policy own_memberships on aether.members for select to authenticated
        using (user_id = (nullif((select current_setting('request.jwt.claims', true)), '')::jsonb ->> 'sub')::uuid);
    end if;
    for relation in select distinct table_oid from aether.list_view_sources() loop
        execute format('grant select on %s to authenticated, service_role', relation);
        if not exists (select from pg_policy where polrelid = relation and polname = 'members_read') then
            execute format(
                'create policy members_read on %s for select to authenticated using (%s)', relation,
                case relation
                    when 'aether.workflows'::regclass then 'tenant_id in (select tenant_id from aether.members)'
                    else 'workflow in (select id from aether.workflows)'
                end
            );
        end if;
    end loop;
end $$;

-- The last statement of every migration. It revokes everything from Supabase's roles, whatever the project's default
-- privileges granted, and then grants what each role needs. Calling it again changes nothing.
create function aether.apply_access_rules() returns void
language plpgsql set search_path = '' as $$
declare
    -- Plain Postgres has none of these roles, and there only the owner has access.
    api_roles constant text[] := array(
        select rolname from pg_roles where rolname in ('anon', 'authenticated', 'service_role')
    );
    grantees constant text := array_to_string('public'::text || api_roles, ', ');
    views constant regclass[] := array(
        select view_oid from aether.list_view_sources()
        union
        select oid from pg_class where relnamespace = 'aether'::regnamespace and relkind = 'v'
    );
    public_functions constant text := (
        select string_agg(oid::regprocedure::text, ', ') from pg_proc
        where pronamespace = 'public'::regnamespace and proname ~ '^aether_'
            and case when prokind = 'f' then pg_get_functiondef(oid) ~ '\maether\.' end
    );
    relation regclass;
begin
    execute format('revoke all on all tables in schema aether from %s', grantees);
    execute format('revoke all on all sequences in schema aether from %s', grantees);
    execute format('revoke all on all routines in schema aether from %s', grantees);
    execute format('revoke all on function %s from %s', public_functions, grantees);
    execute format('revoke all on %s from %s', array_to_string(views, ', '), grantees);
    for relation in select * from aether.list_tables_without_row_security() loop
        execute format('alter table %s enable row level security', relation);
    end loop;
    for relation in
        select oid from pg_class
        where oid = any(views) and not coalesce('security_invoker=true' = any(reloptions), false)
    loop
        execute format('alter view %s set (security_invoker = true)', relation);
    end loop;
    if cardinality(api_roles) = 3 then
        execute format('grant execute on function %s to service_role', public_functions);
        grant execute on function public.aether_search, aether.search_workflow to authenticated, service_role;
        perform aether.grant_view_access(views);
    end if;
end $$;

-- Job: covers tables that are created between migrations, such as partitions, which do not inherit row-level security.
create function aether.secure_new_tables() returns integer
language plpgsql set search_path = '' as $$
begin
    if exists (select from aether.list_tables_without_row_security()) then
        perform aether.apply_access_rules();
    end if;
    return 0;
end $$;
