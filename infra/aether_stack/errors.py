"""The exception type of the CLI and the local stack."""


class StackError(Exception):
    """An expected failure. The CLI prints its message without a traceback."""
