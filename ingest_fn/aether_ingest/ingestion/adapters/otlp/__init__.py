"""The OpenTelemetry adapter.

`decoding` parses spans, `aether.normalization.spans` converts each to a step, and `runs` assembles the steps.
"""

from typing import Any

from aether_ingest.ingestion.adapters.otlp.decoding import ExportRequest, TracePart
from aether_ingest.ingestion.adapters.otlp.runs import assemble_run, get_tenant_id, is_agent_trace
from aether_ingest.ingestion.adapters.otlp.standalone_spans import decode_standalone_span


def to_runs(documents: list[Any], tenant_id: str | None) -> list[Any]:
    """Return one run per agent trace. `documents` are OTLP/JSON requests or standalone spans."""
    parts_by_trace: dict[tuple[str, str], list[TracePart]] = {}
    for document_number, document in enumerate(documents, 1):
        try:
            export = decode_standalone_span(document) or ExportRequest.from_json(document)
        except ValueError as error:
            raise ValueError(f"document {document_number}: {error}") from None
        if export.record_errors:
            raise ValueError(f"document {document_number}: {export.record_errors[0]}")
        for part in export.parts:
            parts_by_trace.setdefault((get_tenant_id(part, tenant_id), part["trace_id"]), []).append(part)
    return [
        assemble_run(tenant, parts) for (tenant, _), parts in parts_by_trace.items() if is_agent_trace(parts)
    ]
