"""Where a run had shown each argument of a tool call before the call."""

from aether.normalization.provenance.source_index import Source, SourceIndex, SourceKind
from aether.normalization.provenance.tracing import TracedArgument, trace_transcript

__all__ = ["Source", "SourceIndex", "SourceKind", "TracedArgument", "trace_transcript"]
