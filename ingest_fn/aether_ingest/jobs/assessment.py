"""Assesses waiting runs. Where pg_cron runs, it calls the same SQL."""

from aether_ingest.database import Database


def process_batch(db: Database) -> int:
    return int(db.call("assess_waiting"))
