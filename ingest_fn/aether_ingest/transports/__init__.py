"""The two implementations of `Database`. Only the configured one's client library is imported."""

from aether_ingest.database import Database
from aether_ingest.settings import Settings
lazy from aether_ingest.transports.postgres import PostgresDatabase
lazy from aether_ingest.transports.supabase import SupabaseDatabase


def connect_database(settings: Settings) -> Database:
    return PostgresDatabase(settings) if settings.database_url else SupabaseDatabase(settings)
