"""Calls a function when the application imports a module, so that Aether never imports it first."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportHook:
    """A meta path finder that calls `on_import(name)` after each of `module_names` has been executed."""

    def __init__(self, module_names: Sequence[str], on_import: Callable[[str], None]) -> None:
        self._module_names, self._on_import = frozenset(module_names), on_import
        self._searched_names: set[str] = set()
        """Prevents recursion through another finder that also delegates to `sys.meta_path`."""

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def uninstall(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._module_names or name in self._searched_names:
            return None
        self._searched_names.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searched_names.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec, self._on_import)  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    def __init__(self, spec: ModuleSpec, on_import: Callable[[str], None]) -> None:
        self._spec, self._on_import = spec, on_import
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._on_import(self._spec.name)
