import asyncio

import pytest

from aether.exceptions import ApprovalPending, WorkflowGuardrailStop
from aether.normalization.status import get_exception_outcome
from aether_ingest.ingestion.adapters import convert_documents
from support.spans import make_export_request, make_span, to_otlp_json


@pytest.mark.parametrize(
    ("exception_class", "expected"),
    [
        (ApprovalPending, "paused"),
        (WorkflowGuardrailStop, "blocked"),
        (asyncio.CancelledError, "cancelled"),
        (GeneratorExit, "cancelled"),
        (KeyboardInterrupt, "cancelled"),
        (ValueError, "failed"),
    ],
)
def test_exception_has_the_same_status_in_the_sdk_and_in_a_span(exception_class, expected):
    attributes = {"exception.type": f"{exception_class.__module__}.{exception_class.__name__}"}
    span = make_span(1, status={"code": 2}, events=[("exception", attributes)])
    [run] = convert_documents("otlp", [to_otlp_json(make_export_request(span))], None)
    assert get_exception_outcome(exception_class("message"))["status"] == run["status"] == expected


def test_subclass_inherits_the_status_of_its_nearest_known_base():
    class RefundPending(ApprovalPending):
        pass

    assert get_exception_outcome(RefundPending("message")) == {"status": "paused"}


def test_exception_group_has_the_status_with_the_highest_precedence():
    group = ExceptionGroup("tasks", [ApprovalPending("refund"), ValueError("invalid")])
    assert get_exception_outcome(group) == {"status": "failed", "error": "ValueError: invalid"}
