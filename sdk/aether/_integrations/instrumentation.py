"""`aether.instrument` and `aether.uninstrument`, and the list of libraries that they cover."""

import re
import sys
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple
lazy from importlib import metadata

from aether._import_lock import hold_import_lock
from aether._integrations import registry
from aether._integrations.import_hook import ImportHook
from aether._integrations.instrumented_run import DEFAULT_WORKFLOW_ID, InstrumentedWorkflow
from aether._integrations.otel import instrumentors
from aether._logging import log_internal_error, warn_once
from aether._runtime import runtime


class Library(NamedTuple):
    module_name: str
    """The module whose import installs the integration."""
    distribution_name: str
    integration_name: str
    """The module with `install()` and `uninstall()`. It may import the library."""
    min_version: tuple[int, ...]
    max_major_version: int


LIBRARIES = (
    Library("openai", "openai", "aether._integrations.clients.openai", (2, 8), 3),
    Library(
        "openai.lib.responses_tool_runner",
        "openai",
        "aether._integrations.clients.openai_tool_runner",
        (2, 8),
        3,
    ),
    Library("anthropic", "anthropic", "aether._integrations.clients.anthropic", (0, 75), 2),
    Library("agents", "openai-agents", "aether.openai_agents._instrumentation", (0, 30), 0),
    Library("langgraph.pregel", "langgraph", "aether._langgraph_patch", (1, 3), 1),
    Library(
        "langchain_core.language_models.chat_models",
        "langchain-core",
        "aether._integrations.langchain.models",
        (1, 9),
        1,
    ),
    Library("langchain_core.tools.base", "langchain-core", "aether._integrations.langchain.tools", (1, 9), 1),
    Library("mcp.client.session", "mcp", "aether._integrations.mcp", (2, 0), 2),
    Library("pydantic_ai", "pydantic-ai-slim", "aether._integrations.pydantic_ai", (2, 86), 2),
    Library(
        "opentelemetry.trace", "opentelemetry-api", "aether._integrations.otel.proxy_tracers", (1, 20), 1
    ),
    Library(
        "opentelemetry.sdk.trace", "opentelemetry-sdk", "aether._integrations.otel.sdk_tracers", (1, 20), 1
    ),
    Library("google.adk.telemetry.context", "google-adk", "aether._integrations.otel.google_adk", (2, 18), 2),
)
_MODULE_NAMES = (*dict.fromkeys(library.module_name for library in LIBRARIES), *instrumentors.INSTRUMENTORS)


def instrument(workflow_id: str | None = None, tenant_id: str | None = None) -> None:
    """Record the calls of every supported library, and check the tool calls that models request.

    A call inside a run joins it. A call outside one becomes a run of `workflow_id`. A library is patched now
    if it has been imported, and otherwise when it is. A second call changes nothing.
    """
    if not registry.should_install():
        return
    workflow = InstrumentedWorkflow(workflow_id or DEFAULT_WORKFLOW_ID, tenant_id)
    with hold_import_lock(), runtime.patch_lock:
        if (current_workflow := runtime.instrumented_workflow) is not None:
            if (workflow_id or tenant_id) and workflow != current_workflow:
                warn_once(
                    "instrument",
                    "instrument() was already called for workflow %r; call uninstrument() to change it",
                    current_workflow.workflow_id,
                )
            return
        runtime.instrumented_workflow = workflow
        runtime.import_hook = ImportHook(_MODULE_NAMES, _install_libraries)
        runtime.import_hook.install()
    registry.install_if_enabled()
    for module_name in _MODULE_NAMES:
        if sys.modules.get(module_name) is not None:
            _install_libraries(module_name)


def uninstrument() -> None:
    """Undo `instrument`. A call that is in progress is still recorded and checked."""
    with hold_import_lock(), runtime.patch_lock:
        if runtime.instrumented_workflow is None:
            return
        runtime.import_hook.uninstall()
        runtime.instrumented_workflow = runtime.import_hook = None
        instrumentors.unload_instrumentors()
        while runtime.library_integrations:
            try:
                runtime.library_integrations.pop().uninstall()
            except Exception as error:
                log_internal_error(error)


def _install_libraries(module_name: str) -> None:
    for library in LIBRARIES:
        if library.module_name == module_name:
            with hold_import_lock():
                _install_library(library)
    if module_name in instrumentors.INSTRUMENTORS:
        with hold_import_lock():
            instrumentors.load_instrumentor(module_name)


def _install_library(library: Library) -> None:
    """An unsupported version is patched if it can be, since otherwise its tool calls would go unchecked."""
    version, problem = _get_version(library), None
    try:
        # Imported without `patch_lock`, which a thread that is importing the library would wait for.
        integration = import_module(library.integration_name)
        with runtime.patch_lock:
            if runtime.instrumented_workflow is None or integration in runtime.library_integrations:
                return
            try:
                integration.install()
            except Exception:
                integration.uninstall()
                raise
            runtime.library_integrations.append(integration)
    except Exception as error:
        problem = f"its calls are neither recorded nor checked ({type(error).__name__}: {error})"
    if problem or not _is_supported(library, version):
        warn_once(
            f"version of {library.distribution_name}",
            "%s %s is not supported, so %s. Supported versions are %s to %d.x",
            library.distribution_name,
            version or "of unknown version",
            problem or "some of its calls may be neither recorded nor checked",
            ".".join(map(str, library.min_version)),
            library.max_major_version,
        )


def _get_version(library: Library) -> str | None:
    with suppress(Exception):
        module = import_module(library.module_name)  # Waits if another thread is importing it.
        return str(getattr(module, "__version__", None) or metadata.version(library.distribution_name))
    return None


def _is_supported(library: Library, version: str | None) -> bool:
    numbers = tuple(map(int, re.findall(r"\d+", version or "")[:3]))
    return not numbers or (numbers >= library.min_version and numbers[0] <= library.max_major_version)
