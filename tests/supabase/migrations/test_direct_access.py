"""What Supabase's roles can access, under the default privileges of a new project and of an old one."""

import json
import uuid

import psycopg
import pytest

from aether_stack.cli import main
from aether_stack.database.migrator import apply_migrations
from support.deployment import start_deployment
from support.runs import make_run

GRANT_EVERYTHING = "".join(
    f"alter default privileges grant all on {kind} to anon, authenticated, service_role;"
    for kind in ("tables", "functions", "sequences")
)
ACCESS_VIOLATIONS_QUERY = """
select format('%s may run %s', role, p.oid::regprocedure)
from pg_proc as p, unnest('{anon,authenticated}'::text[]) as role
where p.pronamespace::regnamespace::text in ('aether', 'public')
    and has_function_privilege(role, p.oid, 'execute')
    and (role, p.proname) not in (('authenticated', 'aether_search'), ('authenticated', 'search_workflow'))
union all
select format('%s has no pinned search_path', oid::regprocedure) from pg_proc
where pronamespace::regnamespace::text in ('aether', 'public')
    and not coalesce('search_path=""' = any(proconfig), false)
union all
select format('%s %s', c.oid::regclass, violation)
from pg_class as c, lateral (values
    ('is open to anon', has_table_privilege('anon', c.oid, 'select,insert,update,delete,truncate')),
    ('can be written', has_table_privilege('authenticated', c.oid, 'insert,update,delete,truncate')),
    ('has no primary key', relkind = 'r' and not relispartition
        and not exists (select from pg_constraint where conrelid = c.oid and contype = 'p')),
    ('has no row-level security', relkind in ('r', 'p') and not relrowsecurity),
    ('does not run as its reader',
        relkind in ('v', 'm') and not coalesce('security_invoker=true' = any(reloptions), false))
) as checks (violation, is_violated)
where is_violated and relkind in ('r', 'p', 'v', 'm')
    and relnamespace::regnamespace::text in ('aether', 'public')
union all
select format('%s may use the private schema', role) from unnest('{anon,authenticated}'::text[]) as role
where has_schema_privilege(role, 'aether', 'usage')
"""


@pytest.fixture(scope="module", params=["select", GRANT_EVERYTHING], ids=["new project", "old project"])
def project(request, postgres_17):
    url = postgres_17.get_url(postgres_17.create_database())
    with psycopg.connect(url) as connection:
        connection.execute(request.param)
    apply_migrations(url)
    with start_deployment(url) as api:
        for tenant in ("ours", "theirs"):
            api.post("/demo/seed", {"tenant_id": tenant, "workflow_id": "claims", "environment": "dev"})
            step = {"name": "plan", "model": "gpt-4o", "input_tokens": 10}
            api.ingest_runs([make_run(tenant, steps=[step], scores={"reward": 1})])
            api.put(f"/workflows/{tenant}/support/runs/run-0/feedback", {"scores": {"thumbs": True}})
            decision = {"chosen": {"action": "a", "cost": 2}, "alternatives": [{"action": "b", "cost": 1}]}
            decision |= {"decision_id": tenant, "run_id": "run-0", "context": {}}
            assert api.create_role_client("agent", tenant).post("/decisions", json=decision).is_success
        api.run_jobs()
        yield api


def query_as(api, role, query, user_id=None):
    with psycopg.connect(api.database_url) as connection:
        connection.execute(f"set local role {role}")
        connection.execute(
            "select set_config('request.jwt.claims', %s, true)", [json.dumps({"sub": user_id})]
        )
        return [row[0] for row in connection.execute(query)]


def list_views(api):
    return [
        row["viewname"]
        for row in api.execute_sql("select viewname from pg_views where schemaname = 'public'")
    ]


def test_the_catalog_has_no_access_violation(project):
    assert query_as(project, "postgres", ACCESS_VIOLATIONS_QUERY) == []


@pytest.mark.parametrize(
    "statement",
    [
        "create table aether.unprotected ()",
        "create view public.aether_unprotected as select * from aether.keys",
        "create function public.unprotected() returns int set search_path = '' return 1",
    ],
)
def test_the_catalog_check_detects_an_unprotected_object(project, statement):
    with psycopg.connect(project.database_url) as connection, connection.transaction(force_rollback=True):
        connection.execute(statement)
        assert any("unprotected" in violation for (violation,) in connection.execute(ACCESS_VIOLATIONS_QUERY))


NEW_OBJECTS_SQL = """
create table aether.notes (workflow bigint, text text) partition by hash (workflow);
create table aether.notes_0 partition of aether.notes for values with (modulus 1, remainder 0);
create function aether.count_notes() returns bigint set search_path = '' return 1;
create function public.aether_count_notes() returns bigint set search_path = '' return aether.count_notes();
create view public.aether_notes as select text from aether.notes;
insert into aether.notes select id, tenant_id from aether.workflows;
"""


@pytest.mark.parametrize("call", ["apply_access_rules", "secure_new_tables"])
def test_new_objects_get_row_security_and_grants(project, call):
    user_id = str(uuid.uuid4())
    with psycopg.connect(project.database_url) as connection, connection.transaction(force_rollback=True):
        connection.execute(NEW_OBJECTS_SQL)
        assert len(connection.execute(ACCESS_VIOLATIONS_QUERY).fetchall()) >= 7
        connection.execute(f"select aether.{call}()")
        assert connection.execute(ACCESS_VIOLATIONS_QUERY).fetchall() == []
        connection.execute("insert into aether.members (user_id, tenant_id) values (%s, 'ours')", [user_id])
        connection.execute("set local role authenticated")
        connection.execute(
            "select set_config('request.jwt.claims', %s, true)", [json.dumps({"sub": user_id})]
        )
        assert connection.execute("select distinct text from aether_notes").fetchall() == [("ours",)]


def test_text_search_is_limited_to_a_members_tenants(project):
    user_id = str(uuid.uuid4())
    project.ingest_runs(
        [make_run(tenant, 1, input_payload=f"hello {tenant}") for tenant in ("ours", "theirs")]
    )
    project.put(f"/tenants/ours/members/{user_id}")
    query = """
        select input_preview from unnest('{ours,theirs}'::text[]) as tenant,
            aether_search(tenant, 'support', 'hello')
    """
    assert query_as(project, "authenticated", query, user_id) == ["hello ours"]
    assert query_as(project, "authenticated", query, str(uuid.uuid4())) == []
    assert query_as(project, "service_role", query) == ["hello ours", "hello theirs"]
    for role, denied in (
        ("anon", query),
        ("authenticated", "select aether.search_workflow(1, 'a', null, null, 1)"),
    ):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            query_as(project, role, denied, user_id)
    project.admin.delete(f"/tenants/ours/members/{user_id}").raise_for_status()


def test_a_projects_own_objects_keep_their_grants(project):
    with psycopg.connect(project.database_url) as connection, connection.transaction(force_rollback=True):
        connection.execute(
            "create view aether_report as select count(*) from aether_observations;"
            "create function aether_total() returns bigint return (select count from aether_report);"
            "grant select on aether_report to anon; select aether.apply_access_rules()"
        )
        query = """
            select has_table_privilege('anon', oid, 'select'), reloptions,
                has_function_privilege('anon', 'aether_total()', 'execute')
            from pg_class where relname = 'aether_report'
        """
        assert connection.execute(query).fetchone() == (True, None, True)


def test_every_view_and_column_has_a_comment(project):
    assert not project.execute_sql(
        """
        select relname, attname from pg_class join pg_attribute on attrelid = pg_class.oid
        where relnamespace = 'public'::regnamespace and relkind = 'v'
            and (obj_description(attrelid, 'pg_class') is null or col_description(attrelid, attnum) is null)
        """
    )


def test_anon_reads_and_calls_nothing_and_a_user_calls_nothing(project):
    call = "select public.aether_call('health', '{}')"
    attempts = [("anon", f"select 1 from {view}") for view in list_views(project)]
    attempts += [("anon", call), ("authenticated", call), ("authenticated", "select 1 from aether.runs")]
    for role, query in attempts:
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            query_as(project, role, query)
    assert "schema_version" in query_as(project, "service_role", call)[0]


def test_a_user_reads_only_the_tenants_they_are_a_member_of(project, monkeypatch):
    for name, value in project.get_environment().items():
        monkeypatch.setenv(name, value)
    member, non_member = str(uuid.uuid4()), str(uuid.uuid4())

    def list_visible_tenants(role, user_id=None):
        query = "select distinct tenant_id from {} order by 1"
        return {view: query_as(project, role, query.format(view), user_id) for view in list_views(project)}

    all_tenants = list_visible_tenants("service_role")
    assert sum(tenants == ["ours", "theirs"] for tenants in all_tenants.values()) >= 9
    assert main.main(["members", "add", "ours", member]) == 0
    assert list_visible_tenants("authenticated", member) == {
        view: tenants[:1] for view, tenants in all_tenants.items()
    }
    assert not any(list_visible_tenants("authenticated", non_member).values())
    assert main.main(["members", "remove", "ours", member]) == 0
    assert not any(list_visible_tenants("authenticated", member).values())
