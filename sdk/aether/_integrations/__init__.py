"""Instrumentation of other libraries."""
