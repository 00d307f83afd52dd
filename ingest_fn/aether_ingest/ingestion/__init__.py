"""Validation, masking and storage of incoming records."""
