"""Display of JSON payloads. They are serialized on the server, because JavaScript rounds large integers."""

import json
import re
from base64 import b64encode
from contextlib import suppress
from typing import Any

import streamlit as st
from markupsafe import Markup

from aether.wire.policy import parse_policy_json
from aether_dashboard.components.formatting import truncate_text
from aether_dashboard.components.markup import build_tag, render_html

PREVIEW_CHARACTERS = 4_000
MAX_CHARACTERS = 500_000
_ONE_LINE_CHARACTERS = 200
_MAX_DEPTH = 6
# Zero-width, bidirectional and tag characters hide or reorder text for a reader but not for a model.
_INVISIBLE_CHARACTERS = re.compile("[\u200b\u202a-\u202e\u2066-\u2069\U000e0000-\U000e007f]")
_DOWNLOAD_SCRIPT = """<script>
window.saveAetherDownload ??= (event) => {
  const button = event.target.closest("button.download");
  if (!button) return;
  const bytes = Uint8Array.from(atob(button.dataset.base64), (character) => character.charCodeAt(0));
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([bytes], {type: "application/octet-stream"}));
  link.download = button.dataset.fileName;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 1000);
};
document.addEventListener("click", window.saveAetherDownload);
</script>"""


def format_value(value: object, indent: int | None = None) -> str:
    """Return a string as it is and any other value as JSON, with invisible characters escaped."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=indent)
    return _INVISIBLE_CHARACTERS.sub(lambda match: json.dumps(match[0])[1:-1], text)


def format_preview(value: object) -> str:
    """Summarize `value` on one line."""
    if isinstance(value, dict):
        text = ", ".join(f"{key}: {format_value(item)}" for key, item in value.items() if item is not None)
    else:
        text = "" if value is None else format_value(value)
    return truncate_text(text, _ONE_LINE_CHARACTERS)


def parse_json(text: str, field_name: str) -> Any:
    """Parse user input. A duplicate key is an error, because it would silently discard the earlier value."""
    try:
        return parse_policy_json(text.encode())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the {field_name} is not valid JSON: {error}") from None


def parse_container(text: str) -> Any:
    """Return the JSON object or array in `text`. Returns None for other text, and if a key is repeated."""
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return parse_policy_json(text.encode())
    return None


def _contains_object(value: object, max_depth: int) -> bool:
    """Whether `value` is an object, or has one within `max_depth` levels of nested lists."""
    if isinstance(value, list) and max_depth:
        return any(_contains_object(item, max_depth - 1) for item in value)
    return isinstance(value, dict)


def _build_tree(value: object, depth: int) -> Markup:
    if depth < _MAX_DEPTH and value and isinstance(value, dict):
        entries = [
            (build_tag("dt", format_value(key)), build_tag("dd", _build_tree(item, depth + 1)))
            for key, item in value.items()
        ]
        return build_tag("dl", entries)
    if depth < _MAX_DEPTH and isinstance(value, list) and _contains_object(value, _MAX_DEPTH - depth):
        return build_tag("div.items", [_build_tree(item, depth + 1) for item in value])
    return build_tag("div.text" if isinstance(value, str) else "div.text.mono", format_value(value))


def build_value_view(value: object, max_characters: int = PREVIEW_CHARACTERS) -> Markup:
    """Show `value` as a tree or, if it exceeds `max_characters`, as truncated text."""
    text = format_value(value)
    if len(text) <= max_characters:
        return build_tag("div.value", _build_tree(value, 0))
    truncation_note = build_tag("div.muted.small", f"… and {len(text) - max_characters:,} more characters")
    return build_tag("div.value", build_tag("div.text", text[:max_characters]), truncation_note)


def build_labeled_value(label: str, value: object, max_characters: int = PREVIEW_CHARACTERS) -> Markup:
    return build_tag("div", build_tag("h3", label), build_value_view(value, max_characters))


def render_download_button(label: str, text: str, file_name: str) -> None:
    """Send `text` over the session's WebSocket, and let the browser save it. The file has no URL.

    `st.download_button` would serve the file without authentication.
    """
    content = b64encode(text.encode(errors="backslashreplace")).decode()
    button = build_tag("button.download", label, type="button", data_file_name=file_name, data_base64=content)
    st.html(f"{build_tag('div.ae', button)}{_DOWNLOAD_SCRIPT}", unsafe_allow_javascript=True)


def render_json_toggle(value: object) -> None:
    if st.toggle("Show JSON"):
        text = format_value(value, indent=2)
        render_download_button("Download", text, "aether.json")
        render_html(build_tag("div.mono", build_value_view(text, MAX_CHARACTERS)))
