"""Request and response models, shared by the SDK, the ingest function, the dashboard and the CLI."""
