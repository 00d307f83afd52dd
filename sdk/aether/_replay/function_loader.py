"""Imports the user's function from a reference such as `agent.py:answer`."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from aether._serialization.serializer import describe_error
from aether.exceptions import ReplayError


def import_function(reference: str) -> Callable[..., Any]:
    """Return the function that `FILE.py:FUNCTION` or `MODULE:FUNCTION` names. Raises ReplayError."""
    location, _, function_name = reference.rpartition(":")
    if not location or not function_name:
        raise ReplayError(f"expected MODULE:FUNCTION or FILE.py:FUNCTION, not {reference!r}")
    sys.path.insert(0, str(Path.cwd()))
    try:
        module = _import_file(Path(location)) if location.endswith(".py") else import_module(location)
        function: Callable[..., Any] = attrgetter(function_name)(module)
    except (Exception, SystemExit) as error:
        raise ReplayError(f"cannot load {reference}: {describe_error(error)}") from error
    if not callable(function):
        raise ReplayError(f"{reference} is not a function")
    return function


def get_function_name(function: Callable[..., Any] | str) -> str:
    if isinstance(function, str):
        return function.rpartition(":")[2]
    return getattr(function, "__qualname__", type(function).__name__)


def _import_file(path: Path) -> ModuleType:
    """Another module may have the file's name, as with `old/agent.py` and `new/agent.py`."""
    path = path.resolve(strict=True)
    sys.path.insert(0, str(path.parent))
    for name in (path.stem, str(path.with_suffix(""))):
        if (module := sys.modules.get(name)) is None:
            break
        if Path(getattr(module, "__file__", None) or "").resolve() == path:
            return module
    spec = spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
