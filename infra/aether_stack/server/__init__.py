"""The local server: API, job scheduler and dashboard proxy."""
