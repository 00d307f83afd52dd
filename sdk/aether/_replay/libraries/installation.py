"""Patches each library that could act outside a case, when the task imports it."""

import os
import sys
from importlib import import_module

from aether._integrations.import_hook import ImportHook
from aether._replay.case_playback import CasePlayback
from aether._serialization.serializer import describe_error

_PATCH_BY_MODULE = {
    "httpx": "http_clients",
    "httpx2": "http_clients",
    "langchain_core.tools.base": "langchain",
    "agents": "openai_agents",
    "pydantic_ai": "pydantic_ai",
    "mcp.client.session": "mcp",
    "opentelemetry.sdk.trace.export": "span_exporters",
    "psycopg": "native_clients",
    "psycopg2": "native_clients",
    "grpc": "native_clients",
    "uvloop": "native_clients",
}
_TRACING_VARIABLES = ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2")
_API_KEY_VARIABLES = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "AZURE_OPENAI_API_KEY")


def set_placeholder_api_keys() -> list[str]:
    """Set each missing key, without which a model client cannot be created. Returns the variables' names."""
    names = [name for name in _API_KEY_VARIABLES if not os.environ.get(name)]
    os.environ |= dict.fromkeys(names, "replay")
    return names


def install_library_patches(playback: CasePlayback) -> None:
    def patch_library(module_name: str) -> None:
        try:
            patch = import_module(f"{__package__}.{_PATCH_BY_MODULE[module_name]}")
            patch.install_patches(sys.modules[module_name], playback)
        except Exception as error:
            playback.stop_case(f"this version of {module_name} cannot be contained ({describe_error(error)})")

    os.environ |= dict.fromkeys(_TRACING_VARIABLES, "false")  # An upload of a trace would stop the case.
    if playback.has_recorded_model:
        set_placeholder_api_keys()
    imported_names = [name for name in _PATCH_BY_MODULE if sys.modules.get(name)]
    ImportHook(list(_PATCH_BY_MODULE), patch_library).install()
    for module_name in imported_names:
        patch_library(module_name)
