"""The `aether-observer` command."""
