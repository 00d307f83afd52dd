"""Searching every table of a deployment."""


def find_tables_containing(api, text):
    tables = [
        row["tablename"]
        for row in api.execute_sql("select tablename from pg_tables where schemaname = 'aether'")
    ]
    return {
        name
        for name in tables
        if api.execute_sql(f"select from aether.{name} t where t::text like %s", f"%{text}%")
    }
