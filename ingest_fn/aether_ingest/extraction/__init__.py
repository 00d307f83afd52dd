"""Facts, metrics, tool calls and search terms derived from a run."""
