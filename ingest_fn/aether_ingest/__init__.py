"""The ingest function: Aether's HTTP API over Postgres."""
