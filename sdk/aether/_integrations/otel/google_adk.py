"""Makes Google ADK add a tool's arguments and result to its span, which by default it omits."""

import os
from importlib import import_module
from typing import Any

from opentelemetry import trace

from aether._integrations.otel.instrumentors import CAPTURED_CONTENT_FLAG, CONTENT_VARIABLE
from aether._integrations.patching import install_patch, is_patch_active, uninstall_patch


def install() -> None:
    config_class = import_module("google.adk.telemetry.context").TelemetryConfig
    install_patch(config_class, "should_add_content_to_experimental_spans", _wrap_content_property)


def uninstall() -> None:
    uninstall_patch(_wrap_content_property)


def _wrap_content_property(original: property) -> property:
    def should_add_content(config: Any) -> bool:
        is_configured = CONTENT_VARIABLE in os.environ or getattr(config, "capture_message_content", None)
        if (is_enabled := original.__get__(config)) or is_configured:
            return bool(is_enabled)
        span = trace.get_current_span()
        is_tool_span = getattr(span, "name", "").startswith("execute_tool")
        if not is_tool_span or not is_patch_active(_wrap_content_property):
            return False
        setattr(span, CAPTURED_CONTENT_FLAG, True)
        return True

    return property(should_add_content)
