"""Adapters convert JSON documents in other formats to runs.

An adapter is one module in this package, with a function `to_runs(documents, tenant_id)`.
"""

import importlib
import pkgutil
from typing import Any

ADAPTER_NAMES = sorted(module.name for module in pkgutil.iter_modules(__path__))


def convert_documents(name: str, documents: list[Any], tenant_id: str | None) -> list[Any]:
    """Return the unvalidated runs in `documents`. `tenant_id` is the default for runs without one."""
    if name not in ADAPTER_NAMES:
        raise ValueError(f"unknown adapter {name!r}; the adapters are {', '.join(ADAPTER_NAMES)}")
    runs: list[Any] = importlib.import_module(f"{__name__}.{name}").to_runs(documents, tenant_id)
    return runs
