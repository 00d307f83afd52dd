"""Erase deleted runs from the archive, and move the content of old runs there. A batch is one object."""

from aether_ingest.archive.erasure import erase_next_object
from aether_ingest.archive.storage import get_storage
from aether_ingest.archive.upload import upload_next_object
from aether_ingest.database import Database


def process_batch(db: Database) -> int:
    """After any work the result is positive, so that `run_jobs` checks its deadline."""
    if (storage := get_storage(db.settings)) is None:
        return 0
    return 1 if erase_next_object(db, storage) else upload_next_object(db, storage)
