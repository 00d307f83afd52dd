"""Sessions, sign-in and request security."""
