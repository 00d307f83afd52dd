"""Contains a replay's child process, and the processes that it starts. Nothing here runs in the host."""

import os
import subprocess
from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any

from aether._integrations.patching import install_patch
from aether._runtime import runtime

REPLAYING_VARIABLE = "AETHER_REPLAYING"


def contain_process() -> None:
    """Ensure that no tool executes in this process or its descendants, even with monitoring disabled."""
    runtime.replay.is_contained = True
    os.environ[REPLAYING_VARIABLE] = "true"
    install_patch(subprocess.Popen, "__init__", _wrap_popen_init)


def _wrap_popen_init(initialize: Callable[..., None]) -> Callable[..., None]:
    """Setting `os.environ` misses a subprocess that has its own `env`."""

    @wraps(initialize)
    def initialize_with_variable(*args: Any, **kwargs: Any) -> None:
        bound = signature(initialize).bind(*args, **kwargs)
        if (environment := bound.arguments.get("env")) is not None:
            bound.arguments["env"] = {**environment, REPLAYING_VARIABLE: "true"}
        return initialize(*bound.args, **bound.kwargs)

    return initialize_with_variable
