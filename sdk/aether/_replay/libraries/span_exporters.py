"""Discards OpenTelemetry spans, which Aether's OTLP endpoint would store as production runs."""

from typing import Any

from aether._replay.case_playback import CasePlayback


def install_patches(export: Any, _playback: CasePlayback) -> None:
    export.SimpleSpanProcessor.on_end = export.BatchSpanProcessor.on_end = lambda *_: None
