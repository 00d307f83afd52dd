"""Observes the spans of every tracer provider of `opentelemetry-sdk`.

A span processor would miss a provider that is created later and a span that is not sampled, so the classes
are patched instead.
"""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk import trace as sdk_trace

from aether._integrations.layers import client_call_variable
from aether._integrations.otel import recording
from aether._integrations.otel.instrumentors import remove_captured_content
from aether._integrations.patching import install_patch, is_patch_active, uninstall_patch
from aether._integrations.session import suppress_internal_errors


def install() -> None:
    install_patch(sdk_trace.Tracer, "start_span", _wrap_start_span)
    install_patch(sdk_trace.Span, "end", _wrap_end)


def uninstall() -> None:
    for factory in (_wrap_start_span, _wrap_end):
        uninstall_patch(factory)


def _wrap_start_span(start_span: Callable[..., trace.Span]) -> Callable[..., trace.Span]:
    parameter_names = list(signature(start_span).parameters)[1:]

    @wraps(start_span)
    def start_and_record_span(tracer: Any, *args: Any, **kwargs: Any) -> trace.Span:
        span = start_span(tracer, *args, **kwargs)
        if is_patch_active(_wrap_start_span):
            with suppress_internal_errors():
                arguments = dict(zip(parameter_names, args, strict=False)) | kwargs
                parent = trace.get_current_span(arguments.get("context"))
                if not span.is_recording() and _should_replace_span(tracer, span, parent):
                    span = _create_unexported_span(tracer, span, arguments)
                if isinstance(span, sdk_trace.Span):
                    recording.record_start(span, parent)
        return span

    return start_and_record_span


def _should_replace_span(tracer: Any, span: trace.Span, parent: trace.Span) -> bool:
    """A disabled tracer returns the parent's context, whereas a span that is not sampled has its own."""
    return (
        span.get_span_context() != parent.get_span_context()
        and client_call_variable.get() is None
        and recording.should_record(tracer._instrumentation_scope.name, parent)
    )


def _create_unexported_span(tracer: Any, span: trace.Span, arguments: dict[str, Any]) -> trace.Span:
    """Return a recording span with the context of `span`. It has no processor, so no exporter receives it."""
    replacement = sdk_trace._Span(
        arguments["name"],
        span.get_span_context(),
        resource=tracer.resource,
        attributes=arguments.get("attributes"),
        links=arguments.get("links") or (),
        instrumentation_scope=tracer._instrumentation_scope,
    )
    replacement.start(arguments.get("start_time"))
    return replacement


def _wrap_end(end: Callable[..., None]) -> Callable[..., None]:
    @wraps(end)
    def end_and_record_span(span: sdk_trace.Span, *args: Any, **kwargs: Any) -> None:
        if not span.is_recording():
            return end(span, *args, **kwargs)
        content: dict[str, Any] = {}
        with suppress_internal_errors():
            content = remove_captured_content(span)
            recording.mark_recorded(span)
        try:
            return end(span, *args, **kwargs)
        finally:
            with suppress_internal_errors():
                recording.record_end(span, content)

    return end_and_record_span
