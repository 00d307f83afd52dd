"""Fault injection: records calls on both sides, corrupts copies, and checks that each fault is detected."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any
from uuid import uuid4

from aether.evidence._compare import analyze
from aether.evidence._input import Evidence, Observation

DELAYS_MS = (0, 40)
_UNCERTAINTY_MS = 1.0
# Both sides use one monotonic clock, so their offset is zero even if the system clock is adjusted.
_CLOCK_START = datetime.now(UTC) - timedelta(seconds=time.perf_counter())


def _build_observation(ids: dict[str, Any], source_id: str, layer: str, outcome: str) -> Observation:
    now = _CLOCK_START + timedelta(seconds=time.perf_counter())
    clock_fields = {"timestamp": now, "clock_offset_ms": 0, "uncertainty_ms": _UNCERTAINTY_MS}
    event_fields = {"source_id": source_id, "layer": layer, "signal": "reference.effect", "outcome": outcome}
    return Observation.model_validate(ids | clock_fields | event_fields | {"value": 1, "unit": "count"})


@contextmanager
def _serve_reference_service(journal: list[Observation]) -> Iterator[int]:
    """Serve on a free loopback port, and append each effect to `journal` independently of the client."""

    class EffectHandler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            time.sleep(request["delay_ms"] / 1000)
            journal.append(_build_observation(request["ids"], "reference-service", "runtime", "success"))
            self.send_response(204)
            self.end_headers()

        def log_message(self, format: str, *args: Any) -> None:
            """Suppress the access log on stderr."""

    with HTTPServer(("127.0.0.1", 0), EffectHandler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
            thread.join()


def _capture_evidence(tenant_id: str) -> tuple[Evidence, list[dict[str, Any]]]:
    ids: dict[str, Any] = {"trace_id": str(uuid4()), "execution_id": str(uuid4())}
    observations: list[Observation] = []
    journal: list[Observation] = []
    calls = []
    with _serve_reference_service(journal) as port:
        for delay_ms in DELAYS_MS:
            ids |= {"parent_event_id": ids.get("event_id"), "event_id": str(uuid4())}
            start_time = time.perf_counter()
            with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
                connection.request("POST", "/effects", json.dumps({"ids": ids, "delay_ms": delay_ms}))
                outcome = "success" if connection.getresponse().status == 204 else "failure"
            duration_ms = round((time.perf_counter() - start_time) * 1000, 3)
            observations.append(_build_observation(ids, "reference-client", "agent", outcome))
            call = {"event_id": ids["event_id"], "delay_ms": delay_ms, "duration_ms": duration_ms}
            calls.append(call | {"measure_status": {"delay_ms": "synthetic", "duration_ms": "measured"}})
    return Evidence(tenant_id=tenant_id, run_id=uuid4(), observations=observations, witnesses=journal), calls


def run_exercise(tenant_id: str) -> tuple[Evidence, dict[str, Any]]:
    """Return the captured evidence, and the result of analyzing it and four corrupted copies."""
    evidence, calls = _capture_evidence(tenant_id)
    first, second = evidence.observations
    shifted_observation = second.model_copy(update={"timestamp": first.timestamp - timedelta(seconds=1)})
    null_calibration = {"clock_offset_ms": None, "uncertainty_ms": None}
    uncalibrated = [record.model_copy(update=null_calibration) for record in (first, second)]
    cases = {}
    for name, observations, expected_status, expected_kind in (
        ("unchanged", [first, second], "consistent", None),
        ("event_removed", [first], "inconsistent", "missing"),
        ("event_duplicated", [first, second, second], "inconsistent", "duplicate"),
        ("timestamp_shifted", [first, shifted_observation], "inconsistent", "reversed_order"),
        ("calibration_removed", uncalibrated, "inconclusive", "uncalibrated"),
    ):
        report = analyze(evidence.model_copy(update={"observations": observations}))
        has_expected_finding = expected_kind is None or any(
            finding.kind == expected_kind for finding in report.findings
        )
        cases[name] = {
            "expected_status": expected_status,
            "expected_finding": expected_kind,
            "passed": report.status == expected_status and has_expected_finding,
            "report": report.model_dump(mode="json"),
        }
    effect_count = len(evidence.witnesses)
    passed = effect_count == len(DELAYS_MS) and all(case["passed"] for case in cases.values())
    result = {"status": "passed" if passed else "failed", "effect_count": effect_count}
    return evidence, result | {"tenant_id": tenant_id, "calls": calls, "cases": cases}
