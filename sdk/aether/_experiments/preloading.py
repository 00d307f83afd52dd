"""Imports in the supervisor the libraries that a case imported lazily, so that later cases inherit them."""

import gc
import sys
import sysconfig
from collections.abc import Container, Iterable
from contextlib import suppress
from importlib import import_module
from types import ModuleType


def list_new_libraries(inherited_names: Container[str]) -> list[str]:
    """The user's own modules are omitted, because their top-level code belongs to each case."""
    directories = tuple(map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")))
    return [
        name
        for name, module in sys.modules.copy().items()
        if name not in inherited_names
        and type(module) is ModuleType
        and (name.startswith("aether.") or str(vars(module).get("__file__")).startswith(directories))
    ]


def import_libraries(module_names: Iterable[str]) -> None:
    for name in module_names:
        with suppress(Exception):
            import_module(name)
    gc.freeze()  # A collection in a case would otherwise copy every page that it inherits.
