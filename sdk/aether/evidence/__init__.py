"""Compares the events that an agent reported with the records of an independent collector, the witness."""

from aether.evidence._compare import analyze
from aether.evidence._input import MAX_EVIDENCE_BYTES, Evidence, EvidenceError, Observation, read_evidence
from aether.evidence._report import Finding, Report
from aether.evidence._runs import evidence_of_run, resolve_field_name

__all__ = [
    "MAX_EVIDENCE_BYTES",
    "Evidence",
    "EvidenceError",
    "Finding",
    "Observation",
    "Report",
    "analyze",
    "evidence_of_run",
    "read_evidence",
    "resolve_field_name",
]
