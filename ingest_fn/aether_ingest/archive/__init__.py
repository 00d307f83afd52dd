"""Run content in object storage. docs/archive.md describes the format and the guarantees."""
