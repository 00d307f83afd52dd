"""Pure functions that the SDK and the ingest function share."""
