"""Loads the inputs of a replay or an experiment, for a program whose only job is to run one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from aether._integrations.instrumentation import uninstrument
from aether._replay.api import load_decision
from aether._replay.function_loader import import_function
from aether._replay.libraries.installation import set_placeholder_api_keys
from aether._replay.network_guard import NetworkGuard
from aether._runtime import runtime
from aether.exceptions import ReplayError

__all__ = ["contain_import", "import_function", "load_decision"]


@contextmanager
def contain_import(allowed_hosts: Iterable[str] = (), recorded_model: bool = False) -> Iterator[None]:
    """Within the block, a tool call, a subprocess or a connection to another host raises ReplayError.

    Use it to import a file, such as one with scorers, that may also hold an agent's top-level code. With
    `recorded_model`, that code can create a model client without an API key.
    """

    def raise_violation(reason: str) -> NoReturn:
        raise ReplayError(reason)

    was_instrumented = runtime.instrumented_workflow is not None
    with NetworkGuard(allowed_hosts).activate_checks(raise_violation):
        runtime.replay.is_contained = True
        placeholder_names = set_placeholder_api_keys() if recorded_model else []
        try:
            yield
        finally:
            runtime.replay.is_contained = False
            for name in placeholder_names:
                os.environ.pop(name, None)
            if not was_instrumented:  # Otherwise a scorer's model calls would become production runs.
                uninstrument()
