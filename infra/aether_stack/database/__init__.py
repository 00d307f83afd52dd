"""The embedded Postgres server and schema migrations."""
