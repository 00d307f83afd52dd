"""Records each message of a run once, and encodes the run in the shared form."""
