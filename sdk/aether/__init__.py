"""Record agent runs, check their actions against a policy, and replay their decisions.

The public names are listed in `_exports` and are imported on first use, so `import aether` is fast.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

import aether._exports as _exports
from aether._import_lock import hold_import_lock

if TYPE_CHECKING:
    from aether._exports import *  # noqa: F403
else:  # A type checker that saw `__getattr__` would accept any misspelled name.
    __all__ = [name for name in dir(_exports) if not name.startswith("_")]
    _SUBMODULES = ("client", "evidence", "langgraph", "masking", "openai_agents", "scorers", "settings")

    def __dir__() -> list[str]:
        return sorted(__all__)

    def __getattr__(name: str) -> Any:
        # A `lazy from` in this module would be resolved without the lock that makes a fork safe.
        if name not in __all__ and name not in _SUBMODULES:
            raise AttributeError(f"module 'aether' has no attribute {name!r}")
        with hold_import_lock():
            value = getattr(_exports, name) if name in __all__ else import_module(f"aether.{name}")
        globals()[name] = value
        return value


if "AETHER_REPLAYING" in os.environ:  # A replay's handler started this process, so no tool may execute.
    from aether._replay.propagation import contain_process

    contain_process()
