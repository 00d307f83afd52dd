"""Simulated traffic for `aether-observer demo`."""
