"""Vega-Lite specifications. Untrusted text is passed only as data, which Vega renders as plain text."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import streamlit as st

from aether_dashboard.components.formatting import format_clock_time
from aether_dashboard.components.time_axis import compute_ticks
from aether_dashboard.time_zone import get_time_zone

type VegaSpec = dict[str, Any]

# These colors are legible in both the light and the dark theme.
ACCENT = "#7b77ea"
WARNING = "#dd9a2e"
DANGER = "#e0556a"
SUCCESS = "#35a571"
MUTED = "#8a8ea0"


def _build_time_axis(layers: list[VegaSpec]) -> VegaSpec:
    timestamps = [
        datetime.fromisoformat(row[layer["encoding"][channel]["field"]])
        for layer in layers
        for channel in layer["encoding"].keys() & {"x", "x2"}
        for row in layer["data"]["values"]
    ]
    start, end = min(timestamps), max(timestamps)
    ticks = compute_ticks(start, end, get_time_zone()) or {start: format_clock_time(start)}
    labels = {f"{tick.timestamp() * 1000:.0f}": label for tick, label in ticks.items()}
    return {
        "values": [tick.isoformat() for tick in ticks],
        "labelExpr": f"{json.dumps(labels)}[toString(time(datum.value))]",
        "labelOverlap": True,
        "labelSeparation": 12,
        "grid": False,
    }


def render_chart(layers: list[VegaSpec], height: int) -> None:
    """Render `layers` over one time axis, which is labelled in the user's time zone."""
    axis = _build_time_axis(layers)
    for layer in layers:
        layer["encoding"]["x"]["axis"] = axis
    st.vega_lite_chart(spec={"layer": layers, "height": height})


def build_layer(rows: Sequence[Mapping[str, object]], mark: VegaSpec, **encoding: object) -> VegaSpec:
    return {"data": {"values": rows}, "mark": mark, "encoding": encoding}


def build_time_encoding(field: str) -> VegaSpec:
    """Encode `field`, an ISO 8601 time with an offset. `render_chart` adds the axis."""
    return {"field": field, "type": "temporal", "scale": {"type": "utc"}, "title": None}


def build_quantity_encoding(field: str, axis_format: str = ",~r", **overrides: object) -> VegaSpec:
    axis = {"format": axis_format, "tickCount": 3}
    return {"field": field, "type": "quantitative", "title": None, "axis": axis} | overrides


def build_color_encoding(field: str, palette: dict[str, str]) -> VegaSpec:
    scale = {"domain": list(palette), "range": list(palette.values())}
    legend = {"orient": "bottom", "title": None, "offset": 4}
    return {"field": field, "type": "nominal", "scale": scale, "legend": legend}


def build_tooltip_encoding(*fields: str) -> list[VegaSpec]:
    return [{"field": field, "type": "nominal"} for field in fields]
