"""A workflow's transition graph in Graphviz's DOT language."""

import re
from collections import Counter

from aether.wire.facts import GraphEdge, GraphNode
from aether_dashboard.components.charts import DANGER, MUTED, SUCCESS
from aether_dashboard.components.formatting import format_count, truncate_text

_MAX_LINE_LENGTH = 22
_STATE_ATTRIBUTES = {
    "new": f'color="{SUCCESS}"',
    "vanished": f'color="{DANGER}" style="dashed,rounded"',
    "established": "",
}


def quote_dot_string(*lines: str) -> str:
    """Join `lines` into a quoted string. Graphviz interprets backslashes and HTML entities inside quotes."""
    printable = ("".join(char if char.isprintable() else " " for char in line) for line in lines)
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in printable)
    return '"' + "\\n".join(escaped) + '"'


def wrap_label(name: str) -> list[str]:
    """Truncate `name` and wrap it into lines, breaking after separators where possible."""
    lines = [""]
    text = truncate_text(name, 2 * _MAX_LINE_LENGTH + 12)
    for word in re.findall(rf"[^._ /-]{{1,{_MAX_LINE_LENGTH}}}[._ /-]?|.", text):
        if len(lines[-1] + word) > _MAX_LINE_LENGTH and lines[-1]:
            lines.append("")
        lines[-1] += word
    return lines


def select_edges(edges: list[GraphEdge], max_edges: int) -> list[GraphEdge]:
    """Return the most frequent edges, reserving up to a third of `max_edges` for new and vanished ones."""
    by_frequency = sorted(edges, key=lambda edge: -edge.run_count)
    reserved = [edge for edge in by_frequency if edge.state != "established"][: max_edges // 3]
    return [edge for edge in by_frequency if edge not in reserved][: max_edges - len(reserved)] + reserved


def _choose_rank_direction(edges: list[GraphEdge]) -> str:
    """Use top-to-bottom only for a long, narrow graph: more than five nodes do not fit in one row."""
    max_fan_out = max(Counter(edge.source for edge in edges).values())
    return "LR" if max_fan_out > 5 or len({edge.target for edge in edges}) <= 8 else "TB"


def build_dot_source(nodes: list[GraphNode], edges: list[GraphEdge]) -> str:
    names = dict.fromkeys(name for edge in edges for name in (edge.source, edge.target))
    node_ids = {name: f"n{index}" for index, name in enumerate(names)}
    node_attributes = {node.id: _STATE_ATTRIBUTES[node.state] for node in nodes}
    node_attributes |= dict.fromkeys(("(start)", "(end)"), "shape=plaintext")
    max_run_count = max(edge.run_count for edge in edges) or 1
    lines = [
        f"graph [bgcolor=transparent rankdir={_choose_rank_direction(edges)} nodesep=0.2 ranksep=0.25]",
        f'node [shape=box style=rounded color="{MUTED}" fontname=Helvetica fontsize=12 height=0.38]',
        f'edge [color="{MUTED}99" fontcolor="{MUTED}" fontname=Helvetica fontsize=11 arrowsize=0.6]',
    ]
    for name, node_id in node_ids.items():
        label, tooltip = quote_dot_string(*wrap_label(name)), quote_dot_string(name)
        lines.append(f"{node_id} [label={label} tooltip={tooltip} {node_attributes.get(name, '')}]")
    for edge in edges:
        tooltip = quote_dot_string(
            f"{edge.source} → {edge.target}: {format_count(edge.run_count, 'run')}, {edge.state}"
        )
        width = 1 + 2.5 * edge.run_count / max_run_count
        attributes = f"penwidth={width:.1f} {_STATE_ATTRIBUTES[edge.state].replace(',rounded', '')}"
        endpoints = f"{node_ids[edge.source]} -> {node_ids[edge.target]}"
        lines.append(f'{endpoints} [label=" {edge.run_count:,} " tooltip={tooltip} {attributes}]')
    return 'digraph "Behaviour" {\n' + "\n".join(lines) + "\n}"
