"""Loads one instrumentor for each library that has no integration, unless the application has its own."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from aether._integrations.patching import install_patch, is_patch_active, uninstall_patch
from aether._integrations.session import suppress_internal_errors
from aether._logging import warn_once
from aether._runtime import runtime
from aether.normalization.spans import conventions

_BASE_MODULE_NAME = "opentelemetry.instrumentation.instrumentor"
CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
CAPTURED_CONTENT_FLAG = "_aether_captured_content"
"""A Python attribute of a span whose content only Aether asked for."""
_CONTENT_ATTRIBUTES = (
    *(*conventions.INPUT, *conventions.OUTPUT, *conventions.PROMPT_TEXT),
    *(*conventions.TOOL_ARGUMENTS, *conventions.TOOL_RESULT),
)


class Instrumentor(NamedTuple):
    module_name: str
    class_name: str
    library_pattern: str
    """Matches the module name of any instrumentor of the same library."""

    def is_same_library(self, instrumentor_class: type) -> bool:
        return re.search(self.library_pattern, instrumentor_class.__module__) is not None


INSTRUMENTORS = {
    "google.genai": Instrumentor(
        "opentelemetry.instrumentation.google_genai",
        "GoogleGenAiSdkInstrumentor",
        r"\.google_(genai|generativeai)\b",
    ),
    "botocore.client": Instrumentor(
        "opentelemetry.instrumentation.genai.bedrock", "BedrockInstrumentor", r"\.(bedrock|botocore)\b"
    ),
    "litellm": Instrumentor("opentelemetry.instrumentation.litellm", "LiteLLMInstrumentor", r"\.litellm\b"),
}
"""By the module whose import loads them. The entry point group is not used, because it has duplicates."""


def is_module_available(module_name: str) -> bool:
    with suppress(ImportError, ValueError):
        return find_spec(module_name) is not None
    return False


def load_instrumentor(library_module_name: str) -> None:
    """Never raises. A library version that the instrumentor does not support gives one warning."""
    instrumentor = INSTRUMENTORS[library_module_name]
    if not is_module_available(instrumentor.module_name) or _is_importing(instrumentor.module_name):
        return
    try:
        base_class = import_module(_BASE_MODULE_NAME).BaseInstrumentor
        if instrumentor in runtime.instrumentors or _is_instrumented(instrumentor, base_class):
            return
        runtime.instrumentors[instrumentor] = None  # Importing the instrumentor can call this function again.
        instance = getattr(import_module(instrumentor.module_name), instrumentor.class_name)()
        with _capture_content():
            instance.instrument(raise_exception_on_conflict=True)
        runtime.instrumentors[instrumentor] = instance
        install_patch(base_class, "instrument", _wrap_instrument)
    except Exception as error:
        warn_once(
            f"instrumentor of {library_module_name}",
            "%s could not be loaded, so calls of %s are not recorded (%s: %s)",
            *(instrumentor.module_name, library_module_name, type(error).__name__, error),
        )


def unload_instrumentors() -> None:
    uninstall_patch(_wrap_instrument)
    while runtime.instrumentors:
        if instance := runtime.instrumentors.popitem()[1]:
            with suppress_internal_errors():
                instance.uninstrument()


def _is_importing(module_name: str) -> bool:
    """The application's own import of an instrumentor imports the library, and it then instruments that."""
    spec = getattr(sys.modules.get(module_name), "__spec__", None)
    return bool(getattr(spec, "_initializing", False))


def _is_instrumented(instrumentor: Instrumentor, base_class: Any) -> bool:
    """An instrumentor class has at most one instance."""
    return any(
        (instrumentor.is_same_library(subclass) and _is_active(subclass._instance))
        or _is_instrumented(instrumentor, subclass)
        for subclass in base_class.__subclasses__()
    )


def _is_active(instance: Any) -> bool:
    return instance is not None and instance.is_instrumented_by_opentelemetry


def _wrap_instrument(instrument: Callable[..., Any]) -> Callable[..., Any]:
    """An instrumentor that the application loads later replaces ours, so that its options apply."""

    @wraps(instrument)
    def replace_and_instrument(instance: Any, **kwargs: Any) -> Any:
        if is_patch_active(_wrap_instrument):
            for instrumentor, loaded_instance in list(runtime.instrumentors.items()):
                if loaded_instance and instrumentor.is_same_library(type(instance)):
                    runtime.instrumentors[instrumentor] = None
                    with suppress_internal_errors():
                        loaded_instance.uninstrument()
        return instrument(instance, **kwargs)

    return replace_and_instrument


@contextmanager
def _capture_content() -> Iterator[None]:
    """The official instrumentors read this variable when they are loaded, and by default omit messages."""
    if CONTENT_VARIABLE in os.environ:
        yield
        return
    os.environ[CONTENT_VARIABLE] = "SPAN_ONLY"
    try:
        yield
    finally:
        del os.environ[CONTENT_VARIABLE]


def remove_captured_content(span: Any) -> dict[str, Any]:
    """Remove and return the messages that only Aether asked for, which other exporters must not receive."""
    scope_name = span.instrumentation_scope.name if span.instrumentation_scope else ""
    is_ours = hasattr(span, CAPTURED_CONTENT_FLAG) or any(
        instance and scope_name.startswith(instrumentor.module_name)
        for instrumentor, instance in list(runtime.instrumentors.items())
    )
    if not is_ours or CONTENT_VARIABLE in os.environ:
        return {}
    prefixes = (*conventions.INPUT_LISTS, *conventions.OUTPUT_LISTS)
    names = [name for name in span.attributes if name in _CONTENT_ATTRIBUTES or name.startswith(prefixes)]
    return {name: span._attributes.pop(name) for name in names}
