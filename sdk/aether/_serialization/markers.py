"""Strings that mark where a recorded value differs from the original."""

MASKED = "[masked]"
TRUNCATED = "[truncated]"
UNCAPTURED = "[uncaptured]"
"""Marks a value that has no JSON representation, such as a generator or a reference cycle."""
MASKED_NUMBER = f"{MASKED}number#"
"""Replaces a number. It keeps the type, so that masking a field does not change the payload's schema."""
