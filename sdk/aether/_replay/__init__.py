"""Replay of a recorded decision or run against the user's code, in a child process."""
