"""Activates the tracers of an application that has no global tracer provider.

Setting the global provider instead would keep the application from setting its own later.
"""

from functools import cache
from typing import Any

from opentelemetry import trace
lazy from opentelemetry.sdk.trace import TracerProvider

from aether._integrations.layers import client_call_variable
from aether._integrations.otel import recording
from aether._integrations.otel.instrumentors import is_module_available
from aether._integrations.patching import install_patch, is_patch_active, uninstall_patch
from aether._integrations.session import suppress_internal_errors
from aether._runtime import runtime

_INTEGRATED_SCOPE_NAMES = ("anthropic", "fastmcp", "mcp-python-sdk", "pydantic-ai")
"""Libraries that trace themselves. Their integrations record them, so their tracers are not activated."""


def install() -> None:
    if is_module_available("opentelemetry.sdk"):
        install_patch(trace.ProxyTracer, "_tracer", _wrap_tracer_property)
    runtime.on_run_open = recording.link_current_trace


def uninstall() -> None:
    runtime.on_run_open = None
    uninstall_patch(_wrap_tracer_property)


@cache
def _get_fallback_tracer(scope_name: str) -> trace.Tracer:
    return TracerProvider(shutdown_on_exit=False).get_tracer(scope_name)


def _should_activate(scope_name: str) -> bool:
    return (
        client_call_variable.get() is None
        and recording.should_record(scope_name, trace.get_current_span())
        and not any(name in scope_name for name in _INTEGRATED_SCOPE_NAMES)
    )


def _wrap_tracer_property(original: property) -> property:
    def get_tracer(proxy: Any) -> Any:
        tracer = original.__get__(proxy)
        if tracer is proxy._noop_tracer and is_patch_active(_wrap_tracer_property):
            with suppress_internal_errors():
                if _should_activate(scope_name := proxy._instrumenting_module_name or ""):
                    return _get_fallback_tracer(scope_name)
        return tracer

    return property(get_tracer)
