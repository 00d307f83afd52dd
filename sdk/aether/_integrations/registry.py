"""Installs the integrations when the first run opens. Importing a module never patches another library."""

from contextlib import suppress
from typing import Protocol

from aether._import_lock import hold_import_lock
from aether._integrations import thread_pool
from aether._logging import log_internal_error
from aether._runtime import runtime
from aether._tracing.replay_state import is_contained
from aether.settings import ConfigurationError, load_settings


class Integration(Protocol):
    """A module that patches one library. Both functions are idempotent."""

    def install(self) -> None: ...

    def uninstall(self) -> None: ...


_BUILT_IN_INTEGRATIONS: tuple[Integration, ...] = (thread_pool,)


def register_integration(integration: Integration) -> None:
    """Add the integration of an optional library. It is installed now if the others already are."""
    with hold_import_lock(), runtime.patch_lock:
        if integration not in runtime.integrations:
            runtime.integrations.append(integration)
        if runtime.are_integrations_installed:
            integration.install()


def install_if_enabled() -> None:
    """Install every integration, unless monitoring is disabled. Call this before opening a run."""
    if runtime.are_integrations_installed or not should_install():
        return
    # A fork waits for the import lock, so a child never inherits a held `patch_lock`.
    with hold_import_lock(), runtime.patch_lock:
        for integration in _list_integrations():
            try:
                integration.install()
            except Exception as error:
                log_internal_error(error)
        runtime.are_integrations_installed = True


def uninstall_integrations() -> None:
    """Remove every integration's patches. The next run that opens installs them again."""
    with hold_import_lock(), runtime.patch_lock:
        runtime.are_integrations_installed = False
        for integration in reversed(_list_integrations()):
            integration.uninstall()


def _list_integrations() -> list[Integration]:
    return [*_BUILT_IN_INTEGRATIONS, *runtime.integrations]


def should_install() -> bool:
    """A framework's tools are stopped by its integration, in a replay and when a setting is invalid."""
    with suppress(ConfigurationError):
        return load_settings().enabled or is_contained()
    return True
