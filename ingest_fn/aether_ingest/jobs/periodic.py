"""Run the SQL jobs listed in `aether.jobs`. On a database with pg_cron, pg_cron calls the same SQL."""

from aether_ingest import operations
from aether_ingest.database import Database


def process_batch(db: Database) -> int:
    return db.execute(operations.RUN_DUE_JOB, {})
