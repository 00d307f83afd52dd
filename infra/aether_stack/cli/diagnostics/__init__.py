"""The checks that `aether-observer doctor` runs."""
